"""Finds the periods in which some ranks of one world made no progress."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from recorders.analysis.diagnosis.exit_cause import frozen_ns
from recorders.analysis.diagnosis.hangs.collective_waits import idle_ns, pending_ns
from recorders.analysis.diagnosis.phrases import SYNC
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.goodput.attempts import Stall
from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.state import OTHER, STEP

#: A training process describes only this many of its latest stalls, so that an export's cost does
#: not grow. A reader describes them all.
LIVE_STALLS = 100


@dataclass
class StallWindow:
    """A time in which some ranks of one world made no progress, on the aligned clock."""

    start_ns: int
    end_ns: int
    #: None for a rank that is known to be stuck although it has not passed its stall limit.
    stalled: dict[RankAttempt, Stall | None] = field(default_factory=dict)

    @property
    def middle_ns(self) -> int:
        return (self.start_ns + self.end_ns) // 2

    @property
    def is_recovered(self) -> bool:
        return all(stall and stall.recovered for stall in self.stalled.values())

    @property
    def is_ongoing(self) -> bool:
        return any(
            attempt.is_running and not (stall and stall.recovered)
            for attempt, stall in self.stalled.items()
        )


class _Wait(NamedTuple):
    start_ns: int
    end_ns: int
    attempt: RankAttempt
    stall: Stall | None = None


def find_windows(world: Sequence[RankAttempt], *, alone: bool) -> list[StallWindow]:
    """Return the stall windows of one world in order. Waits that mostly overlap share one."""
    waits = [wait for attempt in world for wait in _waits_of(attempt, alone=alone)]
    if not alone:
        waits += _waits_between_steps(world)
    windows: list[StallWindow] = []
    for wait in sorted(waits, key=lambda wait: (wait.start_ns, wait.end_ns)):
        if not windows or not _overlaps(windows[-1], wait):
            windows.append(StallWindow(wait.start_ns, wait.end_ns))
        window = windows[-1]
        window.end_ns = max(window.end_ns, wait.end_ns)
        earlier = window.stalled.get(wait.attempt)
        if not earlier or (wait.stall and earlier.recovered >= wait.stall.recovered):
            window.stalled[wait.attempt] = wait.stall
    return windows


def _overlaps(window: StallWindow, wait: _Wait) -> bool:
    """Return whether they share half of the shorter one. Stalls that merely touch are two."""
    shared_ns = min(wait.end_ns, window.end_ns) - wait.start_ns
    return shared_ns >= min(wait.end_ns - wait.start_ns, window.end_ns - window.start_ns) // 2


def _waits_of(attempt: RankAttempt, *, alone: bool) -> Iterator[_Wait]:
    ledger = attempt.ledger
    stalls = ledger.stalls[-LIVE_STALLS:] if ledger.timeline.bounded else ledger.stalls
    for stall in stalls:
        span = stall.suspect
        yield _Wait(span.start + attempt.shift_ns, span.end + attempt.shift_ns, attempt, stall)
    if not all(stall.recovered for stall in stalls):
        return
    timed_out = attempt.ended_by("timeout") and not alone
    if timed_out or (ledger.ended_badly and _held_the_gil_too_long(attempt)):
        yield _Wait(min(attempt.progress_ns, attempt.last_seen_ns), attempt.last_seen_ns, attempt)


def _held_the_gil_too_long(attempt: RankAttempt) -> bool:
    ledger = attempt.ledger
    held_ns = frozen_ns(ledger)
    spans = [span for span in ledger.suspects if span.open] if held_ns else []
    if not spans:
        return False
    span = spans[-1]
    limits = ledger.timeline.header.limits
    return span.own + held_ns > stall_rule.limit(limits, span.label, span.earlier, span.first_step)


def _waits_between_steps(world: Sequence[RankAttempt]) -> list[_Wait]:
    """Return the waits between steps in which no rank has worked for longer than a step may take.

    Time between steps has a long limit because it may be an unmarked evaluation. When every rank
    waits or does nothing, no rank is evaluating.
    """
    waits = []
    for leader in world:
        if leader.key != world[0].key or not _has_waited_too_long(leader):
            continue
        peers = [attempt for attempt in world if attempt.is_current_at(leader.last_seen_ns)]
        if len(peers) >= leader.job.world_size and all(map(_has_not_worked, peers)):
            waits += [
                _Wait(attempt.moved_ns, attempt.ledger.end.time + attempt.shift_ns, attempt)
                for attempt in peers
            ]
    return waits


def _has_waited_too_long(attempt: RankAttempt) -> bool:
    """Return whether it is between steps, and in `sync` or a collective for too long."""
    ledger = attempt.ledger
    if attempt.is_completed or ledger.unfinished is not None:
        return False
    if ledger.position.phase == SYNC:
        return ledger.end.time - ledger.position.since > _limit_ns(attempt)
    waited_ns = pending_ns(attempt)
    return waited_ns > 0 and _is_unlabelled(attempt) and waited_ns > _limit_ns(attempt)


def _has_not_worked(attempt: RankAttempt) -> bool:
    if _has_waited_too_long(attempt):
        return True
    # A leader that uses no CPU may be writing a checkpoint to slow storage.
    if attempt.job.leader or attempt.is_completed or not _is_unlabelled(attempt):
        return False
    return attempt.is_suspended or idle_ns(attempt) > _limit_ns(attempt)


def _is_unlabelled(attempt: RankAttempt) -> bool:
    """Return whether it is outside steps and phases, which have limits of their own."""
    ledger = attempt.ledger
    is_in_phase = any(span.open and span.label != OTHER for span in ledger.suspects)
    return ledger.unfinished is None and not is_in_phase


def _limit_ns(attempt: RankAttempt) -> int:
    limits = attempt.ledger.timeline.header.limits
    configured_ns = stall_rule.configured_limit(limits, OTHER)
    if configured_ns is not None and attempt.ledger.position.phase != SYNC:
        return configured_ns
    usual = attempt.recent_lengths_ns(SYNC) if attempt.ledger.position.phase == SYNC else []
    return stall_rule.limit(
        limits, STEP, usual or attempt.recent_lengths_ns(STEP), first_step=False
    )
