"""The `host` sampler: memory, CPU, garbage collection, disks and InfiniBand."""

from __future__ import annotations

import math
import os
import re
import threading
import time
from collections.abc import Iterator

from recorders._threads.background import is_our_thread
from recorders.samplers.base import Reading, Sampler
from recorders.samplers.cgroup import Cgroups, Memory
from recorders.samplers.disks import Disks
from recorders.samplers.frameworks import devices_in_use
from recorders.samplers.gc_timer import GcTimer
from recorders.samplers.kernel_files import Counters, read_number, read_text
from recorders.samplers.registry import register_sampler

_MAX_THREADS = 8
#: While memory grows, the next sample comes after this share of the time until it would be full.
_SHARE_OF_TIME_TO_FULL = 0.3
_SHORTEST_WAIT_SECONDS = 0.1
#: Each InfiniBand counter is a request to the adapter's firmware, so most are read seldom.
_INFINIBAND_ERRORS_INTERVAL_NS = 60 * 10**9
_INFINIBAND_ERRORS = (
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "hw_counters/local_ack_timeout_err",
)


@register_sampler("host")
class HostSampler(Sampler):
    """Reads memory, CPU waiting, garbage collection, disk space and InfiniBand errors.

    Every rank reads what belongs to its process. The first rank of a host reads the rest. A ratio
    covers the time since the previous sample, and a count the time since the first.

    Args:
        disks: The directories whose free space is read.
        root: The directory that holds the host's `proc` and `sys`, if they are not in `/`.
    """

    def __init__(self, disks: tuple[str, ...] = ("/dev/shm", "/tmp", "."), root: str = "") -> None:
        self._disks = Disks(disks)
        self._root = root.rstrip("/")
        self._counters = Counters()
        self._gc_timer: GcTimer | None = None
        self._cgroups: Cgroups | None = None
        #: The latest memory in use, with the `time.monotonic()` at which it was read.
        self._memory: tuple[Memory, float] | None = None
        self._seconds_to_full = math.inf
        self._infiniband_errors_due_ns = 0

    def sample(self) -> Iterator[Reading]:
        yield from self._process_memory()
        yield from self._cpu_wait()
        yield from self._garbage_collection()
        if self.job.local_rank == 0:
            yield from self._cgroup_limits()
            yield from self._pressure()
            yield from self._infiniband()
            yield from self._disks.read()
        yield from _device_memory()

    def next_sample_seconds(self, usual_seconds: float) -> float:
        """Samples sooner as memory runs out, since nothing can be read after the kill."""
        seconds = max(_SHORTEST_WAIT_SECONDS, _SHARE_OF_TIME_TO_FULL * self._seconds_to_full)
        return min(usual_seconds, seconds)

    def close(self) -> None:
        self._disks.close()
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
            self._follow_growth(memory)
            yield Reading("memory_used_bytes", memory.used_bytes)
            yield Reading("memory_limit_bytes", memory.limit_bytes)
        kills = self._cgroups.oom_kills()
        if kills is not None:
            yield Reading("oom_kills", self._counters.rise("oom_kills", kills))
        if periods := self._cgroups.cpu_periods():
            yield from _if_known("cpu_throttled_ratio", self._counters.share("quota", *periods))

    def _follow_growth(self, memory: Memory) -> None:
        now = time.monotonic()
        before, read_at = self._memory or (memory, now)
        self._memory = (memory, now)
        growth = memory.used_bytes - before.used_bytes
        if growth > 0 and memory.limit_bytes == before.limit_bytes:
            room = max(0, memory.limit_bytes - memory.used_bytes)
            self._seconds_to_full = (now - read_at) * room / growth
        else:
            # A leak grows once a step, and this sample may have come within the same one.
            self._seconds_to_full = 2 * max(self._seconds_to_full, _SHORTEST_WAIT_SECONDS)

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
