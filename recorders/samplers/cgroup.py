"""The limits that the kernel sets on this process through cgroups, version 1 or 2."""

from __future__ import annotations

import posixpath
from typing import NamedTuple

from recorders.samplers.kernel_files import read_number, read_table, read_text

_KIB = 1024


class Memory(NamedTuple):
    """Memory in use, against the most that may be used."""

    #: Without the page cache, which the kernel frees before it kills anything.
    used_bytes: int
    limit_bytes: int


class _MemoryFiles(NamedTuple):
    """The names that one version of cgroups uses."""

    limit: str
    usage: str
    events: str
    page_cache: tuple[str, str]


_VERSION_1 = _MemoryFiles(
    limit="memory.limit_in_bytes",
    usage="memory.usage_in_bytes",
    events="memory.oom_control",
    page_cache=("total_active_file", "total_inactive_file"),
)
_VERSION_2 = _MemoryFiles(
    limit="memory.max",
    usage="memory.current",
    events="memory.events",
    page_cache=("active_file", "inactive_file"),
)


class Cgroups:
    """This process's memory and CPU groups.

    Args:
        root: A directory that stands for `/`.
    """

    def __init__(self, root: str = "") -> None:
        self._root = root
        memory_1 = self._directories("memory")
        unified = self._directories("")
        # A hybrid host has a version 2 tree too, while its controllers are on version 1.
        self._memory = memory_1 or unified
        self._files = _VERSION_1 if memory_1 else _VERSION_2
        self._cpu = self._directories("cpu") or unified

    def memory(self) -> Memory | None:
        """Returns the use of the limit that has least room: a group's, or the whole host's."""
        host = read_table(f"{self._root}/proc/meminfo")
        if "MemTotal" not in host or "MemAvailable" not in host:
            return None
        host_bytes = host["MemTotal"] * _KIB
        limits = [
            Memory(used_bytes=host_bytes - host["MemAvailable"] * _KIB, limit_bytes=host_bytes)
        ]
        # Slurm and Kubernetes often set the limit on a group above the process's own.
        for directory in self._memory:
            limit = read_number(f"{directory}/{self._files.limit}")
            if not limit or limit >= host_bytes:
                continue
            usage = read_number(f"{directory}/{self._files.usage}")
            if usage is None:
                continue
            stat = read_table(f"{directory}/memory.stat")
            cache = sum(stat.get(name, 0) for name in self._files.page_cache)
            limits.append(Memory(used_bytes=max(0, usage - cache), limit_bytes=limit))
        return min(limits, key=lambda memory: memory.limit_bytes - memory.used_bytes)

    def oom_kills(self) -> int | None:
        """Returns how many processes of this group the kernel has killed for lack of memory."""
        for directory in self._memory:
            events = read_table(f"{directory}/{self._files.events}")
            if "oom_kill" in events:
                return events["oom_kill"]
        return None

    def cpu_periods(self) -> tuple[int, int] | None:
        """Returns the throttled periods and all periods of the nearest group with a CPU quota."""
        for directory in self._cpu:
            stat = read_table(f"{directory}/cpu.stat")
            if stat.get("nr_periods"):
                return stat.get("nr_throttled", 0), stat["nr_periods"]
        return None

    def cpu_quota(self) -> float | None:
        """Returns how many CPUs' time the tightest quota allows, or None if there is no quota."""
        quotas = []
        for directory in self._cpu:
            words = read_text(f"{directory}/cpu.max").split() or [
                read_text(f"{directory}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
            ]
            # No quota is `max` in version 2, and -1 in version 1.
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                quotas.append(int(words[0]) / int(words[1]))
        return min(quotas, default=None)

    def _directories(self, controller: str) -> list[str]:
        """Returns the process's group and those above it. The controller "" is version 2's."""
        group = self._group(controller)
        if group is None:
            return []
        for line in read_text(f"{self._root}/proc/self/mountinfo").splitlines():
            mount, _, file_system = (part.split() for part in line.partition(" - "))
            if len(mount) < 5 or len(file_system) < 3:
                continue
            if controller:
                fits = file_system[0] == "cgroup" and controller in file_system[2].split(",")
            else:
                fits = file_system[0] == "cgroup2"
            # A container's mount shows only the groups below its own.
            inside = posixpath.relpath(group, mount[3]) if fits else ".."
            if not inside.startswith(".."):
                names = [] if inside == "." else inside.split("/")
                top = self._root + mount[4]
                return [posixpath.join(top, *names[:n]) for n in range(len(names), -1, -1)]
        return []

    def _group(self, controller: str) -> str | None:
        for line in read_text(f"{self._root}/proc/self/cgroup").splitlines():
            fields = line.split(":", 2)
            if len(fields) == 3 and controller in fields[1].split(","):
                return fields[2]
        return None
