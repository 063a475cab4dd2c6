"""What Linux says of this process. Elsewhere every answer is 0."""

from __future__ import annotations

import os
import sys
import time

#: Indices into the fields of a `stat` file that follow the command's name.
_USER_TICKS = 11
_SYSTEM_TICKS = 12
_START_TICKS = 19
_THREAD_CPU_CLOCK = 6


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _stat_seconds(directory: str, *indices: int) -> float:
    fields = _read(f"{directory}/stat").rpartition(")")[2].split()
    if len(fields) <= _START_TICKS:
        return 0.0
    return sum(int(fields[index]) for index in indices) / os.sysconf("SC_CLK_TCK")


def age_seconds() -> float:
    """Returns the time since the process was started."""
    started = _stat_seconds("/proc/self", _START_TICKS)
    if sys.platform != "linux" or not started:
        return 0.0
    return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - started)


def running_thread_cpu_seconds(native_thread_id: int) -> float:
    """Returns the CPU time of a thread that runs or is ready to, and 0 for one that sleeps."""
    if not _read(f"/proc/self/task/{native_thread_id}/stat").rpartition(")")[2].startswith(" R"):
        return 0.0
    try:
        # The id of its CPU clock. `pthread_getcpuclockid` crashes on a thread that has ended.
        return time.clock_gettime(~native_thread_id << 3 | _THREAD_CPU_CLOCK)
    except OSError:
        return 0.0


def cpu_seconds_with_children(native_thread_id: int) -> float:
    """Returns the CPU time of a thread and of the processes that it started, such as workers."""
    thread = f"/proc/self/task/{native_thread_id}"
    children = [f"/proc/{pid}" for pid in _read(f"{thread}/children").split()]
    return sum(_stat_seconds(path, _USER_TICKS, _SYSTEM_TICKS) for path in (thread, *children))
