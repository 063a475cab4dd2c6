"""Makes one finding for each group of ranks that went down together."""

from __future__ import annotations

from functools import partial
from typing import Any

from recorders.analysis.diagnosis.crashes.failure_groups import Failure, failure_groups
from recorders.analysis.diagnosis.crashes.first_failure import find_first
from recorders.analysis.diagnosis.crashes.message import Crash, describe_crash, describe_early_end
from recorders.analysis.diagnosis.crashes.mismatch import explain_abort
from recorders.analysis.diagnosis.evidence import Detection, RunView
from recorders.analysis.diagnosis.exit_cause import GAVE_UP
from recorders.analysis.diagnosis.phrases import common
from recorders.analysis.diagnosis.ranks import RankAttempt, RankKey, finished_early, listing
from recorders.summary import Finding


def find_crashes(run: RunView) -> list[Detection]:
    """Return the crashes, leaving out the ends that a hang has explained."""
    hung: dict[RankAttempt, bool] = {}
    for detection in run.detections:
        hung.update(detection.ended)
    found = []
    for group in failure_groups(run.attempts):
        if any(failure.attempt in hung for failure in group):
            group = [failure for failure in group if _failed_by_itself(failure, hung)]
        if group:
            found.append(_early_end(group, run) or _crash(group, run))
    return found


def _failed_by_itself(failure: Failure, hung: dict[RankAttempt, bool]) -> bool:
    """Return whether a rank in a hung job had a failure that the hang does not explain."""
    # NCCL's watchdog ends a rank that waits too long with SIGABRT.
    if failure.cause.kind != "error" or failure.cause.signal == "SIGABRT":
        return False
    return bool(failure.cause.signal) or not hung.get(failure.attempt)


def _early_end(group: list[Failure], run: RunView) -> Detection | None:
    """Blame the ranks that completed while the others still needed them, if there are any."""
    victims = [failure.attempt for failure in group if failure.cause.kind in GAVE_UP]
    if not victims or group[0].attempt is not victims[0]:
        return None
    if any(failure.cause.kind in ("error", "aborted") for failure in group):
        return None
    first = victims[0]
    peers = [
        attempt
        for attempt in run.attempts
        if attempt.world == first.world and attempt.is_current_at(first.last_seen_ns)
    ]
    culprits = finished_early(peers, victims)
    if not culprits:
        return None
    details: dict[str, Any] = dict(group[0].cause.details)
    details["brought_down"] = listing(failure.attempt for failure in group)
    if len(culprits) > 1:
        details["suspects"] = listing(culprits)
    finding = Finding(
        kind="crash",
        id=f"crash/{culprits[0].id}",
        message="",
        rank=common(attempt.job.rank for attempt in culprits),
        role=common(attempt.job.role for attempt in culprits),
        host=common(attempt.job.host for attempt in culprits) or None,
        step=culprits[0].step,
        phase=common(attempt.phase for attempt in culprits),
        time=first.last_seen_ns / 1e9,
        details=details,
    )
    return Detection(
        finding=finding,
        describe=partial(describe_early_end, group, run),
        culprits=culprits,
        ended=dict.fromkeys(culprits, False) | {failure.attempt: True for failure in group},
    )


def _showing_order(failure: Failure) -> tuple[bool, bool, RankKey]:
    attempt = failure.attempt
    # A rank that raised before its launcher's signal reached it does not tell the job's outcome.
    has_raised = failure.cause.is_from_launcher and attempt.ledger.outcome == "failed"
    return has_raised, not attempt.job.leader, attempt.key


def _crash(group: list[Failure], run: RunView) -> Detection:
    first = find_first(group)
    if detection := explain_abort(group, first, run):
        return detection
    chosen = set(first)
    others = [failure for failure in group if failure not in chosen]
    # The lowest rank, so that the id does not depend on whose last records were read.
    shown = min(first, key=_showing_order)
    details: dict[str, Any] = dict(shown.cause.details)
    if shown.cause.kind in GAVE_UP:
        # The cause lies with a rank that left no evidence.
        details["suspects"] = {}
    elif len(first) > 1:
        details["suspects"] = listing(failure.attempt for failure in first)
    if others:
        details["brought_down"] = listing(failure.attempt for failure in others)
    finding = Finding(
        kind="crash",
        id=f"crash/{shown.attempt.id}",
        message="",
        rank=shown.attempt.job.rank if len(first) == 1 else None,
        role=common(failure.attempt.job.role for failure in first),
        host=common(failure.attempt.job.host for failure in first) or None,
        step=shown.attempt.step,
        phase=common(failure.cause.phase for failure in first),
        actor=common(failure.cause.actor for failure in first),
        endpoint=common(failure.cause.endpoint for failure in first),
        time=shown.aligned_ns / 1e9,
        details=details,
    )
    return Detection(
        finding=finding,
        describe=partial(describe_crash, Crash(first=first, shown=shown, others=others), run),
        culprits=[shown.attempt, *(failure.attempt for failure in first if failure is not shown)],
        ended={failure.attempt: failure not in chosen for failure in group},
    )
