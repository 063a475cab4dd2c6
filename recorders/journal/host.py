"""What this machine knows of its clocks and processes."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping

#: `recorders run` sets it to its own pid and the `time.monotonic_ns()` of the launch.
LAUNCH_VARIABLE = "RECORDERS_LAUNCH"
_BUCKET_MOUNTS = ("gcsfuse", "mountpoint-s3", "s3fs", "goofys", "rclone", "blobfuse", "blobfuse2")
#: Indexes among the fields that `_stat` returns.
_STATE = 0
_START_TIME = 19


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def _namespace(kind: str) -> str:
    try:
        return str(os.stat(f"/proc/self/ns/{kind}").st_ino)
    except OSError:
        return ""


def clock() -> str:
    """Names this machine's monotonic clock, or is empty if it cannot be told from others'."""
    boot = _read("/proc/sys/kernel/random/boot_id")
    return boot and f"{boot}/{_namespace('time')}/{os.uname().nodename}"


def offset_ns() -> int:
    """Returns what turns the monotonic clock into epoch nanoseconds, now."""
    # The thread may be suspended between two readings, so take the closest of a few pairs.
    readings = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(3)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall - (before + after) // 2


def is_bucket_mount(path: str) -> bool:
    """Says whether the real path lies on object storage that is mounted as a file system."""
    kind = ""
    longest = -1
    for line in _read("/proc/self/mounts").splitlines():
        source, point, file_system = [*line.split(), "", "", ""][:3]
        point = point.replace("\\040", " ").rstrip("/")
        if len(point) >= longest and f"{path}/".startswith(f"{point}/"):
            kind = source if file_system == "fuse" else file_system.removeprefix("fuse.")
            longest = len(point)
    return kind in _BUCKET_MOUNTS


def _stat(pid: int) -> list[str]:
    """Returns the fields of /proc/PID/stat that follow the command's name."""
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def process_start_id(pid: int) -> str:
    """Returns what tells a process from a later one with its pid, or "" if that is unknown."""
    stat = _stat(pid)
    return f"{_namespace('pid')}/{stat[_START_TIME]}" if stat else ""


def process_state(pid: int, start_id: str) -> str | None:
    """Returns `alive`, `stopped` or `dead` for a local process, or None if it cannot be seen."""
    if not start_id or start_id.partition("/")[0] != _namespace("pid"):
        return None
    if not (stat := _stat(pid)):
        try:
            os.kill(pid, 0)  # /proc may hide other users' processes.
        except PermissionError:
            return None
        except (OSError, OverflowError):
            pass
        return "dead"
    if stat[_STATE] in "ZX" or stat[_START_TIME] != start_id.partition("/")[2]:
        return "dead"
    return "stopped" if stat[_STATE] in "Tt" else "alive"


def launch_time(environ: Mapping[str, str]) -> int | None:
    """Returns the monotonic time at which this process began, if `recorders run` started it."""
    wrapper, _, launched = environ.get(LAUNCH_VARIABLE, "").partition(":")
    if not (wrapper.isdecimal() and launched.isdecimal()):
        return None
    if int(wrapper) == os.getppid():
        return min(int(launched), time.monotonic_ns())
    # A launcher stands in between, and may have started this worker much later.
    if not (stat := _stat(os.getpid())):
        return None
    started = int(stat[_START_TIME]) * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.monotonic_ns() - max(0, time.clock_gettime_ns(time.CLOCK_BOOTTIME) - started)
