"""The `host` sampler: memory, CPU, garbage collection, disks and InfiniBand."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Iterator

from recorders._threads.background import BackgroundThread, is_our_thread
from recorders.samplers.base import Reading, Sampler
from recorders.samplers.cgroup import Cgroups
from recorders.samplers.frameworks import devices_in_use
from recorders.samplers.gc_timer import GcTimer
from recorders.samplers.kernel_files import Counters, read_number, read_text

_MAX_THREADS = 8
_DISK_TIMEOUT_SECONDS = 1.0
#: Each InfiniBand counter is a request to the adapter's firmware, so most are read seldom.
_INFINIBAND_ERRORS_INTERVAL_NS = 60 * 10**9
_INFINIBAND_ERRORS = (
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "hw_counters/local_ack_timeout_err",
)


class HostSampler(Sampler):
    """Reads memory, CPU waiting, garbage collection, disk space and InfiniBand errors.

    Every rank reads what belongs to its process. The first rank of a host reads the rest. A ratio
    covers the time since the previous sample, and a count the time since the first.

    Args:
        disks: The directories whose free space is read.
        root: The directory that holds the host's `proc` and `sys`, if they are not in `/`.
    """

    def __init__(self, disks: tuple[str, ...] = ("/dev/shm", "/tmp", "."), root: str = "") -> None:
        self._disks = disks
        self._root = root.rstrip("/")
        self._counters = Counters()
        self._gc_timer: GcTimer | None = None
        self._cgroups: Cgroups | None = None
        self._disk_thread: BackgroundThread | None = None
        self._infiniband_errors_due_ns = 0

    def sample(self) -> Iterator[Reading]:
        yield from self._process_memory()
        yield from self._cpu_wait()
        yield from self._garbage_collection()
        if self.job.local_rank == 0:
            yield from self._cgroup_limits()
            yield from self._pressure()
            yield from self._infiniband()
            yield from self._disk_space()
        yield from _device_memory()

    def close(self) -> None:
        if self._gc_timer:
            self._gc_timer.close()

    def _process_memory(self) -> Iterator[Reading]:
        pages = read_number(f"{self._root}/proc/self/statm", column=1)
        if pages is not None:
            yield Reading("process_memory_bytes", pages * os.sysconf("SC_PAGE_SIZE"))

    def _cpu_wait(self) -> Iterator[Reading]:
        """Yields the share of time that the worst-off thread was ready to run and had no CPU."""
        threads = [thread for thread in threading.enumerate() if not is_our_thread(thread)]
        shares = []
        for thread in threads[:_MAX_THREADS]:
            path = f"{self._root}/proc/self/task/{thread.native_id}/schedstat"
            wait_ns = read_number(path, column=1)
            if wait_ns is not None:
                shares.append(self._counters.share(path, wait_ns, time.monotonic_ns()))
        known = [share for share in shares if share is not None]
        yield from _if_known("cpu_wait_ratio", max(known, default=None))

    def _garbage_collection(self) -> Iterator[Reading]:
        self._gc_timer = self._gc_timer or GcTimer()
        total_ns = self._gc_timer.total_ns()
        if total_ns is not None:
            share = self._counters.share("gc", total_ns, time.monotonic_ns())
            yield from _if_known("gc_ratio", share)

    def _cgroup_limits(self) -> Iterator[Reading]:
        self._cgroups = self._cgroups or Cgroups(self._root)
        if memory := self._cgroups.memory():
            yield Reading("memory_used_bytes", memory.used_bytes)
            yield Reading("memory_limit_bytes", memory.limit_bytes)
        kills = self._cgroups.oom_kills()
        if kills is not None:
            yield Reading("oom_kills", self._counters.rise("oom_kills", kills))
        if periods := self._cgroups.cpu_periods():
            yield from _if_known("cpu_throttled_ratio", self._counters.share("quota", *periods))

    def _pressure(self) -> Iterator[Reading]:
        """Yields the share of time in which some task of the host waited for each resource."""
        for resource in ("cpu", "memory", "io"):
            path = f"{self._root}/proc/pressure/{resource}"
            if found := re.match(r"some .*total=(\d+)", read_text(path)):
                share = self._counters.share(path, int(found[1]) * 1000, time.monotonic_ns())
                yield from _if_known(f"{resource}_pressure_ratio", share)

    def _infiniband(self) -> Iterator[Reading]:
        now_ns = time.monotonic_ns()
        errors_are_due = now_ns >= self._infiniband_errors_due_ns
        if errors_are_due:
            self._infiniband_errors_due_ns = now_ns + _INFINIBAND_ERRORS_INTERVAL_NS
        top = f"{self._root}/sys/class/infiniband"
        for adapter in _list(top):
            for port in _list(f"{top}/{adapter}/ports"):
                directory = f"{top}/{adapter}/ports/{port}"
                device = f"{adapter}/{port}"
                downs = self._total_rise(directory, ("counters/link_downed",))
                yield from _if_known("infiniband_link_downs", downs, device)
                if errors_are_due:
                    errors = self._total_rise(directory, _INFINIBAND_ERRORS)
                    yield from _if_known("infiniband_errors", errors, device)

    def _total_rise(self, directory: str, names: tuple[str, ...]) -> int | None:
        rises = []
        for name in names:
            count = read_number(f"{directory}/{name}")
            if count is not None:
                rises.append(self._counters.rise((directory, name), count))
        return sum(rises) if rises else None

    def _disk_space(self) -> list[Reading]:
        """Asks on another thread, so that a stalled mount does not end the other readings."""
        if self._disk_thread and self._disk_thread.is_alive():
            return []
        readings: list[Reading] = []
        self._disk_thread = BackgroundThread("disks", lambda: readings.extend(self._ask_disks()))
        self._disk_thread.try_start()
        self._disk_thread.join(_DISK_TIMEOUT_SECONDS)
        return readings.copy()

    def _ask_disks(self) -> Iterator[Reading]:
        for directory in self._disks:
            try:
                space = os.statvfs(directory)
            except OSError:
                continue
            if space.f_blocks:
                yield Reading("disk_free_bytes", space.f_bavail * space.f_frsize, directory)
                yield Reading("disk_size_bytes", space.f_blocks * space.f_frsize, directory)


def _device_memory() -> Iterator[Reading]:
    for device in devices_in_use():
        yield from _if_known("device_memory_bytes", device.allocated_bytes, device.name)
        yield from _if_known("device_memory_limit_bytes", device.limit_bytes, device.name)


def _if_known(name: str, value: float | None, device: str | None = None) -> list[Reading]:
    return [] if value is None else [Reading(name, value, device)]


def _list(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []
