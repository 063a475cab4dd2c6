"""Puts the processes that were one rank in order, whatever their wall clocks say."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from recorders.analysis.timeline.timeline import Timeline

#: A wall clock that is off by less than this is not worth a word.
TOLERANCE_NS = 10**9


@dataclass(frozen=True)
class ProcessInterval:
    """One process's turn as its rank."""

    timeline: Timeline
    #: Since the previous turn's last sign of life. Never negative.
    gap: int
    #: On its own clock: how far it is accounted for, and how far what it did is known.
    until: int
    seen: int
    running: bool
    #: It went on training after its successor had begun, and only counts until then.
    superseded: bool = False


def start_of(timeline: Timeline) -> int:
    return timeline.state.attempts[0].start.time


def _turn(timeline: Timeline, gap: int, cap: int | None = None) -> ProcessInterval:
    state = timeline.state
    if end := state.attempts[-1].end:
        return ProcessInterval(timeline, gap, end.time, end.time, False)
    seen = max(timeline.seen, state.alive, state.last)
    if cap is not None:
        seen = max(state.last, min(seen, cap))
    elif timeline.now is not None and state.attempts[-1].verdict != "failed":
        return ProcessInterval(timeline, gap, max(seen, timeline.now), seen, True)
    return ProcessInterval(timeline, gap, seen, seen, False)


def _end_of(timeline: Timeline) -> int:
    """Its last sign of life."""
    return _turn(timeline, 0).seen


def _same_clock(one: Timeline, other: Timeline) -> bool:
    return bool(one.header.clock) and one.header.clock == other.header.clock


def _shift(timeline: Timeline) -> int:
    shift = timeline.state.status.get("clock_shift_ns", 0)
    return shift if isinstance(shift, int) else 0


def _start_on_clock_of(earlier: Timeline, later: Timeline) -> int:
    """When the later one began, on the earlier one's clock."""
    apart = later.header.offset_ns - earlier.header.offset_ns
    if _same_clock(earlier, later) and abs(apart) > TOLERANCE_NS:
        return start_of(later)
    # If a wall clock jumped, it was wrong either before or after. A restart is short beside a
    # jump that matters, so take the reading that puts the two attempts closest.
    end = _end_of(earlier)
    jumps = itertools.product((0, _shift(earlier)), (0, _shift(later)))
    starts = [start_of(later) + apart - before + after for before, after in jumps]
    return min(starts, key=lambda start: abs(start - end))


def _sorted(timelines: Sequence[Timeline]) -> list[Timeline]:
    """By wall clock, except that each comes after the one it found in the run directory."""
    by_id = {timeline.header.id: timeline for timeline in timelines}
    places: dict[str, tuple[int, int]] = {}
    for timeline in timelines:
        chain, link = [], timeline
        while link.header.id not in places:
            places[link.header.id] = (start_of(link) + link.header.offset_ns, 0)
            chain.append(link)
            link = by_id.get(str(link.state.status.get("follows")), link)
        before = None if chain and link is chain[-1] else places[link.header.id]
        for link in reversed(chain):
            if before and places[link.header.id] <= before:
                places[link.header.id] = (before[0], before[1] + 1)
            before = places[link.header.id]
    return sorted(timelines, key=lambda timeline: (places[timeline.header.id], timeline.header.id))


def in_turn(timelines: Sequence[Timeline]) -> tuple[list[ProcessInterval], list[str]]:
    """The turns of those that recorded anything, oldest first, and warnings."""
    turns: list[ProcessInterval] = []
    warnings: list[str] = []
    for timeline in _sorted([timeline for timeline in timelines if timeline.state.attempts]):
        job, gap = timeline.job, 0
        if abs(shift := _shift(timeline)) > TOLERANCE_NS:
            warnings.append(
                f"Clock skew: the wall clock of {job.host or 'a host'} jumped by "
                f"{shift / 1e9:+.0f} s during an attempt. Durations are not affected."
            )
        if turns:
            previous = turns[-1].timeline
            start = _start_on_clock_of(previous, timeline)
            gap = start - _end_of(previous)
            overlapped = gap < 0 and _sure(previous, timeline)
            if overlapped:
                warnings.append(
                    f"Two processes claimed rank {job.rank} of role {job.role} at once: "
                    + " and ".join(f"pid {t.job.pid} on {t.job.host}" for t in (previous, timeline))
                    + ". Each has its own journal; only one is counted at a time. Give each its "
                    "own rank, or separate jobs their own run names."
                )
                if previous.state.progress > start:
                    turns[-1:] = _rivals(turns[-1], timeline, start)
                    continue
            elif gap < -TOLERANCE_NS or _disagree(previous, timeline):
                warnings.append(
                    f"Clock skew: the wall clock of {job.host or 'a host'} disagrees with that of "
                    "the attempt before (or two processes claimed one rank), so the downtime "
                    "between them may be wrong."
                )
            turns[-1] = _turn(previous, turns[-1].gap, start if overlapped else _end_of(previous))
        turns.append(_turn(timeline, max(0, gap)))
    return turns, warnings


def _rivals(turn: ProcessInterval, later: Timeline, start: int) -> list[ProcessInterval]:
    """What counts of two that trained at once. `start` is the later one's, on the other's clock."""
    alone, together = start - start_of(turn.timeline), _end_of(turn.timeline) - start
    if _turn(later, 0).until - start_of(later) <= turn.until - start + TOLERANCE_NS:
        return [turn]
    if alone < together:
        return [_turn(later, turn.gap + max(0, alone))]
    return [ProcessInterval(turn.timeline, turn.gap, start, start, False, True), _turn(later, 0)]


def _disagree(earlier: Timeline, later: Timeline) -> bool:
    apart = later.header.offset_ns - earlier.header.offset_ns - _shift(earlier)
    return _same_clock(earlier, later) and abs(apart) > TOLERANCE_NS


def _sure(earlier: Timeline, later: Timeline) -> bool:
    """Whether an overlap of the two is real, rather than a sign of skew."""
    if _same_clock(earlier, later):
        return True
    status = later.state.status
    if status.get("follows") == earlier.header.id:
        # It wrote more after the later one had read it: its last records aside, it was alive.
        read = status.get("follows_until")
        return isinstance(read, int) and earlier.state.alive - read > 5 * TOLERANCE_NS
    return "follows" in status
