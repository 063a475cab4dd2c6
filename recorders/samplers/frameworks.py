"""Asks the training framework about its accelerators, without importing or initialising it."""

from __future__ import annotations

import sys
from typing import NamedTuple


class Device(NamedTuple):
    """An accelerator that this process uses."""

    #: The framework's name for it, such as `cuda:0`.
    name: str
    #: Its number among the GPUs that CUDA shows to this process. None if it is no CUDA device.
    cuda_ordinal: int | None
    #: As NVML writes it, where the framework knows it.
    uuid: str | None = None
    allocated_bytes: int | None = None
    limit_bytes: int | None = None


def devices_in_use() -> list[Device]:
    """Returns the accelerators that PyTorch or JAX has already set up in this process."""
    return _torch_devices() or _jax_devices()


def _torch_devices() -> list[Device]:
    cuda = sys.modules.get("torch.cuda")
    # The training thread may be in the middle of importing it.
    if cuda is None or not hasattr(cuda, "memory_stats") or not cuda.is_initialized():
        return []
    is_nvidia = not getattr(sys.modules["torch"].version, "hip", None)
    devices = []
    # CUDA's current device is set for each thread, so it would be the wrong one on ours.
    for ordinal in range(cuda.device_count()):
        stats = cuda.memory_stats_as_nested_dict(ordinal)
        if not stats["reserved_bytes"]["all"]["peak"]:
            continue
        properties = cuda.get_device_properties(ordinal)
        uuid = getattr(properties, "uuid", None)
        devices.append(
            Device(
                name=f"cuda:{ordinal}",
                cuda_ordinal=ordinal if is_nvidia else None,
                uuid=f"GPU-{uuid}" if uuid else None,
                allocated_bytes=stats["allocated_bytes"]["all"]["current"],
                limit_bytes=properties.total_memory,
            )
        )
    return devices


def _jax_devices() -> list[Device]:
    bridge = sys.modules.get("jax._src.xla_bridge")
    is_initialized = getattr(bridge, "backends_are_initialized", None)
    if bridge is None or is_initialized is None or not is_initialized():
        return []
    devices = []
    for device in bridge.local_devices():
        if device.platform == "cpu":
            continue
        stats = device.memory_stats() or {}
        is_nvidia = "cuda" in device.client.platform_version.lower()
        devices.append(
            Device(
                name=f"{device.platform}:{device.local_hardware_id}",
                cuda_ordinal=device.local_hardware_id if is_nvidia else None,
                allocated_bytes=stats.get("bytes_in_use"),
                limit_bytes=stats.get("bytes_limit"),
            )
        )
    return devices
