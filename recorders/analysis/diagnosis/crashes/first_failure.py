"""The rules that tell the first failure of a group from those that it caused."""

from __future__ import annotations

from collections.abc import Sequence

from recorders.analysis.diagnosis.crashes.failure_groups import AT_ONCE_NS, Failure, margin_ns
from recorders.analysis.diagnosis.exit_cause import GAVE_UP
from recorders.analysis.diagnosis.phrases import SYNC
from recorders.analysis.diagnosis.ranks import RankAttempt, tolerance_ns
from recorders.analysis.timeline.histogram import median
from recorders.analysis.timeline.state import OTHER

#: Where the others had no time to get far, this share of its usual stay makes a rank overdue.
_PROMPT_SHARE = 0.8


def find_first(group: list[Failure]) -> list[Failure]:
    """Return those that may have failed first: one, where the evidence allows.

    Each rule is given the remaining candidates, and returns those that it keeps, or none if it has
    nothing to say.
    """
    candidates = [failure for failure in group if failure.cause.kind not in GAVE_UP]
    if not candidates:
        return group
    # The order in which a launcher ends its ranks says nothing about them.
    earliest = _earliest(candidates, group)
    if candidates[0].cause.is_from_launcher and not _own_error(earliest, group):
        return [failure for failure in candidates if failure.cause.is_from_launcher]
    for rule in (_earliest, _own_error, _killed, _before_lost_connection, _left_behind):
        candidates = rule(candidates, group) or candidates
        if len(candidates) == 1:
            break
    return candidates


def _earliest(candidates: list[Failure], group: list[Failure]) -> list[Failure]:
    """Keep those that failed too close to the earliest for their order to be known."""
    latest_ns = candidates[0].aligned_ns + margin_ns(group)
    return [failure for failure in candidates if failure.aligned_ns <= latest_ns]


def _own_error(candidates: list[Failure], group: list[Failure]) -> list[Failure]:
    """Keep the first exception, fault, exit code or abort."""
    errors = [failure for failure in candidates if failure.cause.kind in ("error", "aborted")]
    outside_sync = [failure for failure in errors if failure.cause.phase != SYNC]
    if outside_sync:
        return outside_sync[:1]
    # Several errors in `sync` beside a killed rank are about that rank, in unfamiliar words.
    has_killed = any(failure.was_killed and failure.cause.phase != SYNC for failure in candidates)
    return [] if has_killed and len(errors) > 1 else errors[:1]


def _killed(candidates: list[Failure], group: list[Failure]) -> list[Failure]:
    """Keep those that were killed, since a launcher sends SIGTERM because a rank has died."""
    return [failure for failure in candidates if failure.was_killed]


def _before_lost_connection(candidates: list[Failure], group: list[Failure]) -> list[Failure]:
    """Drop those that were still seen after another rank had reported a lost peer."""
    lost = _first_lost_connection(group)
    if not lost:
        return []
    latest_ns = lost.aligned_ns + tolerance_ns(failure.attempt for failure in group)
    return [
        failure
        for failure in candidates
        if failure.cause.kind != "no_trace" or failure.aligned_ns <= latest_ns
    ]


def _left_behind(candidates: list[Failure], group: list[Failure]) -> list[Failure]:
    """Keep those that stopped while the others moved on."""
    if len({failure.attempt.world for failure in candidates}) > 1:
        return []
    if not all(_has_last_events(failure.attempt) for failure in candidates):
        return []

    def progress(failure: Failure) -> tuple[int, bool, int]:
        attempt = failure.attempt
        return -1 if attempt.step is None else attempt.step, attempt.phase == SYNC, attempt.moved_ns

    last = min(candidates, key=progress).attempt
    behind = [
        failure
        for failure in candidates
        if (failure.attempt.step, failure.attempt.phase) == (last.step, last.phase)
    ]
    if _first_lost_connection(group) or (len(behind) == 1 and _is_overdue(behind[0], candidates)):
        return behind
    return []


def _first_lost_connection(group: list[Failure]) -> Failure | None:
    return next((failure for failure in group if failure.cause.kind == "peer_lost"), None)


def _is_overdue(last: Failure, candidates: list[Failure]) -> bool:
    """Return whether it should have moved on by the time that the others did, had it lived."""
    usual_ns = _usual_stay_ns(last.attempt)
    others = [failure for failure in candidates if failure is not last]
    if usual_ns is None or last.cause.phase == SYNC:
        return False
    if min(failure.attempt.moved_ns for failure in others) <= last.aligned_ns:
        return False
    stayed_ns = max(failure.aligned_ns for failure in others) - last.attempt.moved_ns
    if are_under_one_torchrun(candidates):
        return stayed_ns > _PROMPT_SHARE * usual_ns
    recorded = [failure.attempt for failure in candidates if failure.attempt.flush_ns]
    return stayed_ns > 2 * usual_ns + AT_ONCE_NS + tolerance_ns(recorded)


def are_under_one_torchrun(failures: Sequence[Failure]) -> bool:
    """Return whether one torchrun runs them all. It ends its other workers within 0.1 s."""
    jobs = [failure.attempt.job for failure in failures]
    return len({job.host for job in jobs}) == 1 and "torchrun" in jobs[0].launchers


def _has_last_events(attempt: RankAttempt) -> bool:
    """Return whether its last events are known, and not left in a ring on another host."""
    ledger = attempt.ledger
    return not attempt.flush_ns or bool(ledger.state.end) or ledger.timeline.liveness.is_recovered


def _usual_stay_ns(attempt: RankAttempt) -> int | None:
    """Return how long it usually stays where it was last seen."""
    ledger = attempt.ledger
    if ledger.position.phase == OTHER:
        return ledger.end.totals.get(OTHER, 0) // max(1, ledger.end.rows)
    lengths = attempt.recent_lengths_ns(ledger.position.phase)
    return median(lengths) if lengths else None
