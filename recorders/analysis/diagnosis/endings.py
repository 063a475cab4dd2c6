"""How the whole job ended each time, which the leader's own journal may not show."""

from __future__ import annotations

from dataclasses import dataclass

from recorders.analysis.diagnosis.evidence import Detection, RunView
from recorders.analysis.diagnosis.exit_cause import GAVE_UP
from recorders.analysis.diagnosis.phrases import SYNC
from recorders.analysis.diagnosis.ranks import GRACE, RankAttempt
from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.state import OTHER, STEP
from recorders.summary import Outcome


@dataclass(frozen=True, kw_only=True)
class Ending:
    """The end of one of the leader's attempts, seen with all ranks in view."""

    attempt: RankAttempt
    detection: Detection
    outcome: Outcome
    #: An exception's type, a signal or an exit code.
    reason: str | None
    #: How long the leader had been waiting between steps when the attempt ended.
    wait_ns: int


def find_endings(run: RunView) -> list[Ending]:
    """Return the leader's attempts that a crash or a hang ended, in order."""
    fatal = [detection for detection in run.detections if detection.ended]
    fatal.sort(key=lambda detection: detection.finding.time or 0)
    # Where a rank crashed by itself at the end of a hang, the later finding ended the attempt.
    by_attempt = {attempt: detection for detection in fatal for attempt in detection.ended}
    endings = []
    for attempt in run.leader_attempts:
        detection = by_attempt.get(attempt)
        if attempt.is_completed and not detection:
            detection = next((found for found in fatal if _failed_beside(found, attempt)), None)
        if attempt.is_running or not detection:
            continue
        outcome, reason = _job_outcome(attempt, detection)
        if outcome != "completed":
            endings.append(
                Ending(
                    attempt=attempt,
                    detection=detection,
                    outcome=outcome,
                    reason=reason,
                    wait_ns=_final_wait_ns(attempt, detection),
                )
            )
    return endings


def _failed_beside(detection: Detection, leader: RankAttempt) -> bool:
    """Return whether a peer failed for good at the end of an attempt that the leader completed."""
    return any(
        peer.world == leader.world
        and peer.ledger.outcome == "failed"
        and leader.is_current_at(peer.last_seen_ns)
        and peer.is_current_at(leader.last_seen_ns)
        and leader.progress_ns <= peer.last_seen_ns + GRACE
        for peer in detection.ended
    )


def _job_outcome(leader: RankAttempt, detection: Detection) -> tuple[Outcome, str | None]:
    """Return the outcome and reason of the rank whose end was the job's."""
    culprit = detection.culprits[0]
    cause = culprit.exit_cause
    is_crash = detection.finding.kind == "crash"
    if cause and cause.is_unwinding and culprit.ledger.ended_badly:
        return "failed", cause.details.get("type")
    if is_crash and culprit.ledger.ended_badly:
        decisive = culprit
    elif leader.ledger.outcome == "failed":
        decisive = leader
    else:
        failed = (attempt for attempt in detection.ended if attempt.ledger.outcome == "failed")
        decisive = next(failed, leader)
    return decisive.ledger.outcome, decisive.ledger.state.reason


def _final_wait_ns(leader: RankAttempt, detection: Detection) -> int:
    """Return the unlabelled time at the leader's end that is known to have been a wait."""
    ledger = leader.ledger
    if leader.is_completed or ledger.unfinished is not None or leader.phase not in (OTHER, SYNC):
        return 0
    idle_ns = leader.unlabelled_ns()
    if leader.phase == SYNC and ledger.position.phase != SYNC:
        # The exception closed the section. A phase before it was no part of the wait.
        idle_ns = next(reversed(leader.recent_lengths_ns(SYNC)), 0)
    is_hang = detection.finding.kind == "hang"
    if is_hang and (leader.phase == SYNC or leader not in detection.culprits):
        return idle_ns
    if any(attempt.ended_by("timeout") for attempt in (detection.ended if is_hang else [leader])):
        return idle_ns
    # NCCL ends a wait that times out with SIGABRT, and Python sees no exception.
    signals = {attempt.exit_cause.signal for attempt in detection.ended if attempt.exit_cause}
    may_have_timed_out = leader.phase == SYNC or "SIGABRT" in signals
    is_long = idle_ns > stall_rule.floor(ledger.timeline.header.limits, STEP)
    if leader.job.world_size > 1 and may_have_timed_out and is_long:
        return idle_ns
    if leader.ended_by(*GAVE_UP):
        return max(0, min(idle_ns, leader.last_seen_ns - detection.culprits[0].last_seen_ns))
    return 0
