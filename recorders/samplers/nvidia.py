"""The `nvidia` sampler: the health of this rank's own GPUs, from NVML."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from recorders.errors import ConfigError
from recorders.samplers.base import Reading, Sampler
from recorders.samplers.frameworks import Device, devices_in_use
from recorders.samplers.kernel_files import Counters
from recorders.samplers.registry import register_sampler

#: Bits of NVML's reasons for a lowered clock. Idling and a user's own setting are no faults.
_THROTTLE_BITS = {
    "gpu_thermal_throttled": 0x20 | 0x40,
    "gpu_power_capped": 0x4,
    "gpu_hardware_slowdown": 0x8 | 0x80,
}
#: A failing GPU can report Xids without end.
_MAX_XIDS_A_SAMPLE = 256


@register_sampler("nvidia")
class NvidiaSampler(Sampler):
    """Reads throttling, memory errors, Xids, temperature, power and energy of this rank's GPUs.

    It never initialises CUDA, and loads NVML only once the process uses a GPU. A reading's device
    is the GPU's UUID. A count covers the time since the first sample.

    Args:
        gpus: The UUIDs of the GPUs to read. By default, those that PyTorch or JAX uses.
    """

    def __init__(self, gpus: tuple[str, ...] = ()) -> None:
        for uuid in gpus:
            if not uuid.startswith("GPU-"):
                raise ConfigError(f"{uuid!r} is no GPU's UUID. `nvidia-smi -L` lists them.")
        self._chosen = gpus
        self._reads_all = False
        self._nvml: Any = None
        self._gpus: dict[str, _Gpu] = {}
        self._uuid_by_ordinal: dict[int | None, str | None] = {None: None}

    def sample(self) -> Iterator[Reading]:
        for uuid in self._own_uuids():
            if uuid not in self._gpus:
                self._gpus[uuid] = _Gpu(self._library(), uuid)
        for gpu in self._gpus.values():
            yield from gpu.read()

    def prepare_for_doctor(self) -> None:
        self._reads_all = True

    def close(self) -> None:
        for gpu in self._gpus.values():
            gpu.close()
        if self._nvml:
            # NVML counts its users, so this leaves the application's own use of it alone.
            with contextlib.suppress(self._nvml.NVMLError):
                self._nvml.nvmlShutdown()

    def _library(self) -> Any:
        if self._nvml is None:
            nvml = importlib.import_module("pynvml")
            nvml.nvmlInit()
            self._nvml = nvml
        return self._nvml

    def _own_uuids(self) -> list[str]:
        if self._chosen:
            return list(self._chosen)
        if self._reads_all:
            return list(self._names_by_uuid())
        for device in devices_in_use():
            if device.cuda_ordinal not in self._uuid_by_ordinal:
                self._uuid_by_ordinal[device.cuda_ordinal] = self._uuid_of(device)
        return [uuid for uuid in self._uuid_by_ordinal.values() if uuid]

    def _names_by_uuid(self) -> dict[str, str]:
        """Returns the model of every GPU that can be opened, in NVML's order."""
        nvml = self._library()
        names: dict[str, str] = {}
        for index in range(nvml.nvmlDeviceGetCount()):
            # A container may count GPUs that it is not allowed to open.
            with contextlib.suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                names[nvml.nvmlDeviceGetUUID(handle)] = nvml.nvmlDeviceGetName(handle)
        return names

    def _uuid_of(self, device: Device) -> str | None:
        """Returns the UUID of a CUDA device, or None if it cannot be told for certain."""
        names = self._names_by_uuid()
        if device.uuid:
            # A MIG instance has a UUID that is no whole GPU's.
            return device.uuid if device.uuid in names else None
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        items = visible.split(",") if visible else [str(index) for index in range(len(names))]
        if device.cuda_ordinal is None or device.cuda_ordinal >= len(items):
            return None
        item = items[device.cuda_ordinal].strip()
        if item.startswith("GPU-"):
            return next((uuid for uuid in names if uuid.startswith(item)), None)
        # NVML numbers GPUs by their bus. CUDA puts the fastest first, unless told otherwise.
        is_bus_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        is_same_order = is_bus_order or len(set(names.values())) == 1
        if is_same_order and item.isdecimal() and int(item) < len(names):
            return list(names)[int(item)]
        return None


class _Gpu:
    """One GPU. Models differ in what they support, so each query may fail alone."""

    def __init__(self, nvml: Any, uuid: str) -> None:
        self._nvml = nvml
        self._uuid = uuid
        self._handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
        self._index = nvml.nvmlDeviceGetIndex(self._handle)
        self._counters = Counters()
        self._xids: Counter[int] = Counter()
        self._events: Any = None
        # NVML delivers only the Xids that come after this.
        with contextlib.suppress(nvml.NVMLError):
            self._events = nvml.nvmlEventSetCreate()
            xid_errors = nvml.nvmlEventTypeXidCriticalError
            nvml.nvmlDeviceRegisterEvents(self._handle, xid_errors, self._events)

    def read(self) -> Iterator[Reading]:
        """Yields the readings, with Xids first: after some of them, every other query blocks."""
        yield Reading("gpu_index", self._index, self._uuid)
        queries = (
            self._xid_counts,
            self._throttling,
            self._ecc_errors,
            self._remapped_rows,
            self._temperature,
            self._power,
            self._energy,
            self._clock,
        )
        is_lost = False
        for query in queries:
            try:
                values = query()
            except self._nvml.NVMLError as error:
                is_lost = is_lost or error.value == self._nvml.NVML_ERROR_GPU_IS_LOST
                continue
            for name, value in values.items():
                yield Reading(name, float(value), self._uuid)
        yield Reading("gpu_lost", float(is_lost), self._uuid)

    def close(self) -> None:
        if self._events is not None:
            with contextlib.suppress(self._nvml.NVMLError):
                self._nvml.nvmlEventSetFree(self._events)

    def _xid_counts(self) -> dict[str, float]:
        if self._events is not None:
            # The wait raises once no event is left.
            with contextlib.suppress(self._nvml.NVMLError):
                for _ in range(_MAX_XIDS_A_SAMPLE):
                    self._xids[self._nvml.nvmlEventSetWait_v2(self._events, 0).eventData] += 1
        return {f"gpu_xid_{code}": count for code, count in self._xids.items()}

    def _throttling(self) -> dict[str, float]:
        try:
            reasons = self._nvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
        except (AttributeError, self._nvml.NVMLError_FunctionNotFound):
            reasons = self._nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
        return {name: bool(reasons & bits) for name, bits in _THROTTLE_BITS.items()}

    def _ecc_errors(self) -> dict[str, float]:
        nvml = self._nvml
        count = nvml.nvmlDeviceGetTotalEccErrors(
            self._handle, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        )
        return {"gpu_uncorrected_ecc_errors": self._counters.rise("ecc", count)}

    def _remapped_rows(self) -> dict[str, float]:
        corrected, uncorrected, pending, failed = self._nvml.nvmlDeviceGetRemappedRows(self._handle)
        return {
            "gpu_remapped_rows": self._counters.rise("rows", corrected + uncorrected),
            "gpu_remap_pending": bool(pending),
            "gpu_remap_failed": bool(failed),
        }

    def _temperature(self) -> dict[str, float]:
        nvml = self._nvml
        try:
            celsius = nvml.nvmlDeviceGetTemperatureV(self._handle, nvml.NVML_TEMPERATURE_GPU)
        except (AttributeError, nvml.NVMLError_FunctionNotFound):
            celsius = nvml.nvmlDeviceGetTemperature(self._handle, nvml.NVML_TEMPERATURE_GPU)
        return {"gpu_temperature_celsius": celsius}

    def _power(self) -> dict[str, float]:
        return {"gpu_power_watts": self._nvml.nvmlDeviceGetPowerUsage(self._handle) / 1000}

    def _energy(self) -> dict[str, float]:
        millijoules = self._nvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)
        return {"gpu_energy_joules": self._counters.rise("energy", millijoules) / 1000}

    def _clock(self) -> dict[str, float]:
        nvml = self._nvml
        return {"gpu_clock_mhz": nvml.nvmlDeviceGetClockInfo(self._handle, nvml.NVML_CLOCK_SM)}
