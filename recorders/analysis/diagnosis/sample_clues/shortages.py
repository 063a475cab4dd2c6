"""Clues from what ran out: the host's memory, an accelerator's, shared memory or a disk."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from recorders._text import printable, size
from recorders.analysis.diagnosis.evidence import Clue, Strength
from recorders.analysis.diagnosis.ranks import SECOND, RankAttempt
from recorders.analysis.diagnosis.sample_clues.scene import Scene, host_name, readings_of
from recorders.analysis.timeline.readings import Point

#: From this share of its limit on, memory is worth a sentence.
_HIGH_SHARE = 0.8
#: A kill is put down to memory that was growing from the first share on, or that was at the second.
_NEARLY_FULL_SHARE = 0.95
_FULL_SHARE = 0.99
#: It is also put down to memory that, at its latest pace, would be full by this long afterwards.
_SOON_NS = 5 * SECOND
#: Memory that last grew longer ago than this had settled.
_SETTLED_NS = 600 * SECOND
#: Growth is measured over this many of the latest points at most.
_GROWTH_POINTS = 8
#: A disk is full with less than both of these free.
_FULL_DISK_SHARE = 0.02
_FULL_DISK_BYTES = 10**9
_SHARED_MEMORY = "/dev/shm"
_KILLED_WORKER = re.compile(
    r"killed|SIGKILL|exited unexpectedly|terminated abruptly", re.IGNORECASE
)
_NO_SHARED_MEMORY = re.compile(r"bus error|shared memory|\bshm\b|</torch_", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class _Use:
    """How much of some memory was in use at the end."""

    limit_bytes: float
    #: The latest points, as far back as each is above the one before. The last is the end's.
    rising: Sequence[Point]

    @property
    def share(self) -> float:
        return self.rising[-1].value / self.limit_bytes

    def is_exhausted_by(self, mono_ns: int) -> bool:
        """Return whether it was full at that time, or heading there. Many jobs settle below."""
        if self.share >= _FULL_SHARE:
            return True
        if len(self.rising) < 2:
            return False
        before, last = self.rising[-2:]
        if self.share >= _NEARLY_FULL_SHARE and len(self.rising) > 2:
            # With no growth for far longer than between its last points, it had settled.
            return mono_ns - last.mono_ns <= min(_SETTLED_NS, _SOON_NS + self._gap_ns())
        rises_to_full = (self.limit_bytes - last.value) / (last.value - before.value)
        full_ns = last.mono_ns + rises_to_full * (last.mono_ns - before.mono_ns)
        is_recent = mono_ns - last.mono_ns <= _SOON_NS + self._gap_ns()
        return is_recent and full_ns <= mono_ns + _SOON_NS

    def _gap_ns(self) -> int:
        """Return the longest that growth at its latest pace would have gone unstored."""
        return 3 * (self.rising[-1].mono_ns - self.rising[-2].mono_ns)

    def words(self) -> str:
        """Return what the memory did, to follow its name."""
        level = f"{min(self.share, 1):.0%} of the limit of {size(self.limit_bytes)}"
        # What a job takes before its first step ends is no leak.
        stepping = [point for point in self.rising if point.steps > 0]
        steps = stepping[-1].steps - stepping[0].steps if stepping else 0
        if steps > 0 and len(stepping) > 2:
            growth = size((stepping[-1].value - stepping[0].value) / steps)
            return f"grew {growth} a step to {level}"
        if len(self.rising) > 1:
            return f"grew from {size(self.rising[0].value)} to {level}"
        return f"was at {level}"


def memory_shortage(scene: Scene) -> Iterator[Clue]:
    """Yield the kills for lack of memory on the culprit's host, and how its memory had grown."""
    culprit = scene.culprit
    reader = scene.host_reader()
    readings = readings_of(reader)
    was_killed = _was_killed(culprit)
    kills = scene.rise(reader, readings.get("oom_kills"))
    if kills > 0:
        sentence = (
            f"The kernel killed {kills} {'process' if kills == 1 else 'processes'} on "
            f"{host_name(reader)} for lack of memory."
        )
        # The count names no victim, so it does not explain an exception of the program's own.
        if was_killed:
            yield Clue(sentence, "host_out_of_memory", Strength.DIRECT)
        elif culprit.ended_by("error", "signal"):
            yield Clue(sentence)
        else:
            yield Clue(sentence, "host_out_of_memory", Strength.LIKELY)
    use = _use(scene, reader, "memory_used_bytes", "memory_limit_bytes")
    if use and (use.share >= _HIGH_SHARE or kills > 0):
        sentence = f"On {host_name(reader)}, memory {use.words()}."
        if was_killed and use.is_exhausted_by(scene.until_ns - reader.shift_ns):
            yield Clue(sentence, "host_out_of_memory", Strength.LIKELY)
        else:
            yield Clue(sentence)
    for device in readings_of(culprit).by_device("device_memory_bytes"):
        use = _use(scene, culprit, "device_memory_bytes", "device_memory_limit_bytes", device)
        if use and use.share >= _HIGH_SHARE:
            name = f"{printable(device)} on {host_name(culprit)}"
            yield Clue(f"The memory of {name} {use.words()}.")


def _use(
    scene: Scene, attempt: RankAttempt, name: str, limit: str, device: str = ""
) -> _Use | None:
    readings = readings_of(attempt)
    points = scene.points(attempt, readings.get(name, device))
    # The sample after a kill no longer has the victim's memory in it.
    mono_ns = scene.until_ns - attempt.shift_ns
    end = max(1, sum(point.mono_ns <= mono_ns for point in points))
    while end < len(points) and points[end].value > points[end - 1].value:
        end += 1
    limits = readings.get(limit, device)
    limit_bytes = limits.at(points[end - 1].mono_ns) if limits and points else None
    if not limit_bytes or limit_bytes < 0:
        return None
    start = end - 1
    while start > max(0, end - _GROWTH_POINTS) and points[start - 1].value < points[start].value:
        start -= 1
    return _Use(limit_bytes=limit_bytes, rising=points[start:end])


def _was_killed(attempt: RankAttempt) -> bool:
    """Return whether the process, or a worker of its, ended as SIGKILL ends one."""
    cause = attempt.exit_cause
    if cause is None:
        return False
    if cause.kind == "no_trace" or cause.signal == "SIGKILL":
        return True
    return any(_KILLED_WORKER.search(error.message) for error in cause.errors)


def full_disks(scene: Scene) -> Iterator[Clue]:
    """Yield the directories of the culprit's host that had no room left."""
    reader = scene.host_reader()
    readings = readings_of(reader)
    mono_ns = scene.until_ns - reader.shift_ns
    for directory, series in readings.by_device("disk_free_bytes").items():
        points = scene.points(reader, series)
        sizes = readings.get("disk_size_bytes", directory)
        if not points or not sizes:
            continue
        # A failed writer often removes its file, so the sample before counts too.
        before = series.at(mono_ns)
        free_bytes = min(points[-1].value, points[-1].value if before is None else before)
        if free_bytes >= min(_FULL_DISK_BYTES, _FULL_DISK_SHARE * sizes.latest):
            continue
        name = "the working directory" if directory == "." else printable(directory)
        sentence = (
            f"On {host_name(reader)}, {name} was full, with {size(free_bytes)} of "
            f"{size(sizes.latest)} free."
        )
        if directory == _SHARED_MEMORY and _lacked_shared_memory(scene.culprit):
            yield Clue(sentence, "host_out_of_memory", Strength.DIRECT)
        else:
            yield Clue(sentence)


def _lacked_shared_memory(attempt: RankAttempt) -> bool:
    cause = attempt.exit_cause
    if cause is None:
        return False
    texts = (error.message for error in cause.errors)
    return cause.signal == "SIGBUS" or any(map(_NO_SHARED_MEMORY.search, texts))
