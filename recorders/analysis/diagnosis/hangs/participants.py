"""Decides which ranks took part in a stall window, and collects their positions."""

from __future__ import annotations

from collections.abc import Sequence

from recorders.analysis.diagnosis.exit_cause import GAVE_UP, frozen_stacks
from recorders.analysis.diagnosis.hangs.positions import (
    WATCHDOG_FLUSHES,
    RankPosition,
    last_position,
    late_position,
    position_during,
    position_in_stall,
)
from recorders.analysis.diagnosis.hangs.windows import StallWindow
from recorders.analysis.diagnosis.ranks import GRACE, TOLERANCE, RankAttempt, tolerance_ns
from recorders.analysis.timeline.state import OTHER, STEP

#: How many ranks that did not stall are searched for the cause of a stall, by replaying records.
_SEARCHED = 16


def find_positions(window: StallWindow, world: Sequence[RankAttempt]) -> list[RankPosition]:
    """Return where each rank that took part was, the leader first.

    The list is empty if a wait that is over was for a rank in a long phase, or for a dead one.
    """
    peers = _peers(window, world)
    if window.is_recovered:
        others = _peers_in_recovered_stall(window, peers)
        if others is None:
            return []
    else:
        others = _peers_in_open_stall(window, peers)
    found = {position.attempt: position for position in others}
    for attempt, stall in window.stalled.items():
        found[attempt] = position_in_stall(attempt, stall) if stall else last_position(attempt)
    if not window.is_recovered:
        found.update({position.attempt: position for position in _late_arrivals(window, world)})
        _mark_frozen(window, list(found.values()))
    return sorted(found.values(), key=lambda rank: (not rank.attempt.job.leader, rank.attempt.key))


def _peers(window: StallWindow, world: Sequence[RankAttempt]) -> list[RankAttempt]:
    """Return the attempts that ran beside the stalled ones and did not stall."""
    began_ns = min(attempt.start_ns for attempt in window.stalled)
    since_ns = max(began_ns, window.start_ns - GRACE)
    keys = {attempt.key for attempt in window.stalled}
    return [
        attempt
        for attempt in world
        if attempt.key not in keys
        and attempt.is_current_at(window.middle_ns)
        and (attempt.last_seen_ns >= since_ns or attempt.is_running)
    ]


def _peers_in_open_stall(window: StallWindow, peers: list[RankAttempt]) -> list[RankPosition]:
    # A rank that went on taking steps has no part in it.
    found = {peer: last_position(peer) for peer in peers if peer.progress_ns <= window.middle_ns}
    # A long phase may just have ended, with the ranks that waited for it about to go on.
    flush_ns = max(attempt.flush_ns for attempt in window.stalled)
    recent_ns = window.end_ns - WATCHDOG_FLUSHES * flush_ns - TOLERANCE
    moved = [peer for peer in peers if peer.ledger.position.since + peer.shift_ns > recent_ns]
    for peer in moved[:_SEARCHED]:
        position = position_during(peer, window, None)
        if position and position.is_in_long_phase:
            found[peer] = position
    return list(found.values())


def _peers_in_recovered_stall(
    window: StallWindow, peers: list[RankAttempt]
) -> list[RankPosition] | None:
    """Return the peers that may have held up a step, or None if the wait was no hang."""
    spans = [stall.suspect for stall in window.stalled.values() if stall]
    labels = {span.label for span in spans}
    if STEP not in labels:
        return []
    if any(peer.ledger.ended_badly and peer.last_seen_ns <= window.middle_ns for peer in peers):
        return None
    searched = (position_during(peer, window, spans[0].step) for peer in peers[:_SEARCHED])
    found = [position for position in searched if position]
    if labels == {STEP} and any(position.is_in_long_phase for position in found):
        return None
    return found


def _late_arrivals(window: StallWindow, world: Sequence[RankAttempt]) -> list[RankPosition]:
    """Return the ranks that moved on only after others had given up waiting for them.

    Such a rank then finds its peers gone, so its own error looks like a victim's.
    """
    waiting = [attempt for attempt in window.stalled if attempt.ended_by("timeout", "aborted")]
    if not waiting:
        return []
    first = min(waiting, key=lambda attempt: attempt.last_seen_ns)
    wait = StallWindow(window.start_ns, first.last_seen_ns, window.stalled)
    seen_before = {attempt.key for attempt in world if _ran_beside(attempt, first)}
    late: dict[tuple[str, int], RankAttempt] = {}
    for attempt in world:
        if attempt.key == first.key or not _arrived_after(attempt, first):
            continue
        # A process that started late belongs to this attempt only if nothing was restarted.
        started_late = attempt.key not in seen_before and attempt.start_ns > wait.middle_ns
        if _ran_beside(attempt, first) or (started_late and _began_before_restart(attempt, first)):
            late.setdefault(attempt.key, attempt)
    searched = (late_position(attempt, wait) for attempt in list(late.values())[:_SEARCHED])
    return [position for position in searched if position]


def _ran_beside(attempt: RankAttempt, waiting: RankAttempt) -> bool:
    is_current = attempt.is_current_at(waiting.last_seen_ns)
    return is_current and attempt.last_seen_ns >= waiting.start_ns


def _began_before_restart(attempt: RankAttempt, waiting: RankAttempt) -> bool:
    if not attempt.ended_by(*GAVE_UP):
        return False
    return not waiting.successor or attempt.last_seen_ns < waiting.successor.start_ns


def _arrived_after(attempt: RankAttempt, waiting: RankAttempt) -> bool:
    """Return whether a rank entered the place where it last was after another had given up."""
    gave_up_ns = waiting.last_seen_ns
    if attempt.is_completed or attempt.ended_by("error"):
        return False
    ledger = attempt.ledger
    if not attempt.ended_by(*GAVE_UP):
        # A rank that is told to stop leaves its blocks too, so only a step shows an arrival.
        return ledger.state.end is None and attempt.progress_ns > gave_up_ns + TOLERANCE
    # Its exception closed the block that it was in, so the entry is found from the block's length.
    if attempt.phase == STEP:
        stay_ns = ledger.unfinished
    elif attempt.phase == OTHER:
        stay_ns = attempt.unlabelled_ns()
    elif attempt.phase == ledger.position.phase:
        stay_ns = ledger.end.time - ledger.position.since
    else:
        stay_ns = next(reversed(attempt.recent_lengths_ns(attempt.phase)), None)
    return stay_ns is not None and attempt.last_seen_ns - stay_ns > gave_up_ns + TOLERANCE


def _mark_frozen(window: StallWindow, positions: Sequence[RankPosition]) -> None:
    """Mark the ranks that are suspended, hold the GIL, or fell silent as the stall began."""
    attempts = [position.attempt for position in positions]
    margin_ns = 2 * max(attempt.flush_ns for attempt in attempts) + tolerance_ns(attempts)
    latest_ns = max(attempt.last_seen_ns for attempt in attempts)
    limits = [stall.limit for stall in window.stalled.values() if stall]
    limit_ns = min(limits, default=window.middle_ns - window.start_ns)
    # One that ended after the stall was plain to see did not cause it.
    noticed_ns = window.start_ns + max(margin_ns, limit_ns)
    for position in positions:
        attempt = position.attempt
        if attempt.is_completed:
            continue
        is_gone = (
            attempt.last_seen_ns <= noticed_ns and latest_ns - attempt.last_seen_ns > margin_ns
        )
        was_waiting = attempt.ended_by(*GAVE_UP, "aborted")
        is_stuck = attempt.is_suspended or bool(frozen_stacks(attempt.ledger))
        position.is_frozen = is_stuck or (is_gone and not was_waiting)
