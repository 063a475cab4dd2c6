"""Puts the processes that were one rank in order, whatever their wall clocks say."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from recorders._dataclasses import light_dataclass
from recorders.analysis.timeline.timeline import Timeline

#: A wall clock that is off by less than this is not worth a word.
TOLERANCE_NS = 10**9
#: How late a dying process's last records may come, and how much two processes may seem to overlap.
_OVERLAP_NS = 5 * TOLERANCE_NS


@light_dataclass(frozen=True, kw_only=True)
class ProcessInterval:
    """The time for which one process counts as its rank."""

    timeline: Timeline
    #: Since the previous process was last seen. Never negative.
    gap: int
    #: The last part of the gap, in which this process was already starting up.
    launch_ns: int = 0
    #: How far it is accounted for, on its own monotonic clock.
    until: int
    running: bool = False
    #: It went on training after its successor had begun, and only counts until then.
    superseded: bool = False
    #: Another process trained as the same rank at the same time.
    had_rival: bool = False


def in_turn(timelines: Sequence[Timeline]) -> tuple[list[ProcessInterval], list[str]]:
    """Return the intervals of the processes that recorded anything, oldest first, and warnings."""
    intervals: list[ProcessInterval] = []
    warnings: list[str] = []
    for timeline in _sorted([timeline for timeline in timelines if timeline.state.attempts]):
        shift_ns = _clock_shift_ns(timeline)
        if abs(shift_ns) > TOLERANCE_NS:
            warnings.append(
                f"Clock skew: the wall clock of {timeline.job.host or 'a host'} jumped by "
                f"{shift_ns / 1e9:+.0f} s during an attempt. Durations are not affected."
            )
        if intervals:
            intervals[-1:] = _follow(intervals[-1], timeline, warnings)
        else:
            intervals.append(_whole(timeline))
    return intervals, warnings


def _follow(last: ProcessInterval, later: Timeline, warnings: list[str]) -> list[ProcessInterval]:
    """Return what counts of the last interval and of the process after it, and add warnings."""
    earlier = last.timeline
    job = later.job
    start_ns = _start_on_clock_of(earlier, later)
    until_ns = _end_ns(earlier)
    gap_ns = start_ns - until_ns
    if gap_ns < 0 and _overlap_is_real(earlier, later):
        warnings.append(
            f"Two processes claimed rank {job.rank} of role {job.role} at once: "
            + " and ".join(f"pid {t.job.pid} on {t.job.host}" for t in (earlier, later))
            + ". Each has its own journal; only one is counted at a time. Give each its "
            "own rank, or separate jobs their own run names."
        )
        if earlier.state.progress > start_ns:
            return [replace(one, had_rival=True) for one in _rivals(last, later, start_ns)]
        until_ns = max(earlier.state.last, start_ns)
    elif gap_ns < -TOLERANCE_NS or _clocks_disagree(earlier, later):
        warnings.append(
            f"Clock skew: the wall clock of {job.host or 'a host'} disagrees with that of "
            "the attempt before (or two processes claimed one rank), so the downtime "
            "between them may be wrong."
        )
    gap_ns = max(0, gap_ns)
    return [
        replace(last, until=until_ns, running=False),
        replace(_whole(later), gap=gap_ns, launch_ns=_launch_ns(earlier, later, gap_ns)),
    ]


def _launch_ns(earlier: Timeline, later: Timeline, gap_ns: int) -> int:
    """Return how much of the gap between two processes came after the later one was started."""
    header = later.header
    is_same_process = (earlier.job.host, earlier.job.pid) == (later.job.host, later.job.pid)
    if not header.process_age_seconds or (is_same_process and earlier.header.birth == header.birth):
        return 0
    age_ns = round(header.process_age_seconds * 1e9) + _start_ns(later) - header.start_ns
    # One that is older than the gap, such as a notebook or a spare, was waiting and not starting.
    return 0 if age_ns > gap_ns + _OVERLAP_NS else max(0, min(age_ns, gap_ns))


def _rivals(last: ProcessInterval, later: Timeline, start_ns: int) -> list[ProcessInterval]:
    """Return what counts of two that trained at once, given when the later one began."""
    alone_ns = start_ns - _start_ns(last.timeline)
    together_ns = _end_ns(last.timeline) - start_ns
    whole = _whole(later)
    if whole.until - _start_ns(later) <= last.until - start_ns + TOLERANCE_NS:
        return [last]
    if alone_ns < together_ns:
        return [replace(whole, gap=last.gap + max(0, alone_ns))]
    return [replace(last, until=start_ns, running=False, superseded=True), whole]


def _whole(timeline: Timeline) -> ProcessInterval:
    """Return the interval of a process that no other one follows."""
    attempt = timeline.open_attempt
    until_ns = _end_ns(timeline)
    if attempt and timeline.now is not None and attempt.verdict != "failed":
        until_ns = max(until_ns, timeline.now)
        return ProcessInterval(timeline=timeline, gap=0, until=until_ns, running=True)
    return ProcessInterval(timeline=timeline, gap=0, until=until_ns)


def _start_ns(timeline: Timeline) -> int:
    return timeline.state.attempts[0].start.time


def _end_ns(timeline: Timeline) -> int:
    """Return the end of its last attempt, or else when it was last seen."""
    end = timeline.state.attempts[-1].end
    return end.time if end else max(timeline.seen, timeline.last_seen_ns)


def _is_same_clock(one: Timeline, other: Timeline) -> bool:
    return bool(one.header.clock) and one.header.clock == other.header.clock


def _clock_shift_ns(timeline: Timeline) -> int:
    shift_ns = timeline.state.status.get("clock_shift_ns", 0)
    return shift_ns if isinstance(shift_ns, int) else 0


def _start_on_clock_of(earlier: Timeline, later: Timeline) -> int:
    """Return when the later one began, on the earlier one's clock."""
    apart_ns = later.header.offset_ns - earlier.header.offset_ns
    if _is_same_clock(earlier, later) and abs(apart_ns) > TOLERANCE_NS:
        return _start_ns(later)
    # If a wall clock jumped, it was wrong either before or after. A restart is short beside a
    # jump that matters, so take the reading that puts the two attempts closest.
    end_ns = _end_ns(earlier)
    jumps = itertools.product((0, _clock_shift_ns(earlier)), (0, _clock_shift_ns(later)))
    starts = [_start_ns(later) + apart_ns - before + after for before, after in jumps]
    return min(starts, key=lambda start_ns: abs(start_ns - end_ns))


def _sorted(timelines: Sequence[Timeline]) -> list[Timeline]:
    """Sort by wall clock, except that each comes after the one it found in the run directory."""
    by_id = {timeline.header.id: timeline for timeline in timelines}
    places: dict[str, tuple[int, int]] = {}
    for timeline in timelines:
        chain = []
        link = timeline
        while link.header.id not in places:
            places[link.header.id] = (_start_ns(link) + link.header.offset_ns, 0)
            chain.append(link)
            link = by_id.get(str(link.state.status.get("follows")), link)
        before = None if chain and link is chain[-1] else places[link.header.id]
        for link in reversed(chain):
            if before and places[link.header.id] <= before:
                places[link.header.id] = (before[0], before[1] + 1)
            before = places[link.header.id]
    return sorted(timelines, key=lambda timeline: (places[timeline.header.id], timeline.header.id))


def _clocks_disagree(earlier: Timeline, later: Timeline) -> bool:
    apart_ns = later.header.offset_ns - earlier.header.offset_ns - _clock_shift_ns(earlier)
    return _is_same_clock(earlier, later) and abs(apart_ns) > TOLERANCE_NS


def _overlap_is_real(earlier: Timeline, later: Timeline) -> bool:
    """Return whether the two really ran at once, or only seem to through clock skew."""
    if _is_same_clock(earlier, later):
        return True
    status = later.state.status
    if status.get("follows") == earlier.header.id:
        # It wrote more after the later one had read it: its last records aside, it was alive.
        read_ns = status.get("follows_until")
        return isinstance(read_ns, int) and earlier.state.alive - read_ns > _OVERLAP_NS
    return "follows" in status
