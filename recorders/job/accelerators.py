"""Counts the accelerators that a job holds for each of its ranks."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from recorders.job.launcher_env import Environ, LauncherInfo, env_str


def accelerators_per_rank(
    environ: Environ, launches: Sequence[LauncherInfo], placed: LauncherInfo, world_size: int
) -> float | None:
    """Returns the host's accelerators over its ranks, or None if either number is unknown.

    Args:
        environ: The process's environment.
        launches: The recognised launchers, outermost first.
        placed: The launcher that gave this process its rank.
        world_size: The number of ranks in the job.
    """
    allocator = next((launch for launch in launches if launch.host_accelerators), None)
    if allocator is None or allocator.host_accelerators is None:
        return _jax_local_devices()
    ranks = _ranks_on_host(allocator, placed, world_size)
    if ranks is None:
        return _jax_local_devices()
    share = allocator.host_accelerators / ranks
    # Separate trainings in one allocation are each shown only their own devices.
    if visible := env_str(environ, "CUDA_VISIBLE_DEVICES"):
        return min(share, float(len(visible.split(","))))
    return share


def _ranks_on_host(allocator: LauncherInfo, placed: LauncherInfo, world_size: int) -> float | None:
    tasks = allocator.world_size or 1
    tasks_on_host = max(1.0, tasks / (allocator.host_count or tasks))
    if placed.local_world_size:
        if world_size == tasks:  # A script has copied each task's variables into torchrun's.
            return max(placed.local_world_size, tasks_on_host)
        return placed.local_world_size * tasks_on_host
    if allocator.host_count:
        return max(tasks_on_host, world_size / allocator.host_count)
    return 1.0 if world_size == 1 or placed is allocator else None


def _jax_local_devices() -> float | None:
    """Returns JAX's count for this process, without ever starting its backend."""
    backend = getattr(sys.modules.get("jax._src.xla_bridge"), "_default_backend", None)
    try:
        if backend is not None and backend.platform != "cpu":
            return float(backend.local_device_count())
    except Exception:  # Another version's internals.
        pass
    return None
