"""Gathers the clues about a detection, and decides its root cause and action."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from recorders._text import printable
from recorders.analysis.diagnosis.evidence import Clue, Detection, RunView, Strength
from recorders.analysis.diagnosis.exit_cause import GAVE_UP, ExitCause, first_line, text_in
from recorders.analysis.diagnosis.hangs.stack_groups import innermost_user_line
from recorders.analysis.diagnosis.phrases import subject
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.diagnosis.root_causes.classify import classify
from recorders.analysis.diagnosis.root_causes.stderr import oom_kill_clues, stderr_clues
from recorders.analysis.diagnosis.sample_clues import sample_clues
from recorders.summary.findings import Action, RootCause

_SCHEDULER_CAUSES: dict[str, RootCause] = {
    "preempted": "preempted",
    "timed out": "preempted",
    "node failure": "host_lost",
    "out of memory": "host_out_of_memory",
}


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """The fields of a finding that say why it happened and what to do."""

    root_cause: RootCause
    evidence: tuple[str, ...]
    action: Action
    #: The clue that decided the root cause.
    clue: Clue


def explain(detection: Detection, run: RunView) -> Explanation:
    """Return the root cause of the strongest clue, with every clue as evidence."""
    clues = [clue for source in CLUE_SOURCES for clue in source(detection, run)]
    strongest = max(clues, key=lambda clue: clue.strength, default=Clue(""))
    return Explanation(
        root_cause=strongest.root_cause,
        evidence=tuple(dict.fromkeys(clue.sentence for clue in clues)),
        action=_action(detection, strongest, run),
        clue=strongest,
    )


def _action(detection: Detection, clue: Clue, run: RunView) -> Action:
    finding = detection.finding
    if finding.action != "none":
        # The detector has decided.
        return finding.action
    has_failed = any(attempt.ledger.ended_badly for attempt in detection.ended)
    if not has_failed and not (finding.ongoing and finding.stops_progress):
        return "none"
    if clue.blames_host and (clue.culprit.job.host if clue.culprit else finding.host):
        return "exclude_host"
    # Software that has trained before is not broken for good: a file server may have been away.
    if clue.is_permanent and all(attempt.step is None for attempt in run.attempts):
        return "stop"
    return "restart"


def _failed_culprit(detection: Detection) -> tuple[RankAttempt, ExitCause] | None:
    """Return the culprit and its exit cause, if that is part of this detection."""
    if not detection.culprits or not (detection.ended or detection.finding.ongoing):
        return None
    attempt = detection.culprits[0]
    cause = attempt.exit_cause
    if cause is None or not detection.finding.fatal:
        return None
    return attempt, cause


def _exit_clues(detection: Detection, run: RunView) -> Iterator[Clue]:
    """Yield how the culprit ended, and where in the user's code."""
    failed = _failed_culprit(detection)
    if not failed:
        return
    attempt, cause = failed
    who = subject([attempt.job], roles=run.has_roles)
    if cause.kind == "no_trace":
        yield Clue(f"{who} stopped without recording an exception, a signal or an exit code.")
    elif cause.first_line:
        yield Clue(f"{who} {cause.verb}: {cause.first_line.rstrip('.')}.")
    else:
        yield Clue(f"{who} {cause.verb}.")
    for error in cause.errors[1:]:
        text = f"{printable(error.type)}: {first_line(error.message)}".rstrip(":. ")
        yield Clue(f"Behind that was {text}.")
    line = text_in(cause.details, "user_line")
    line = line or innermost_user_line(text_in(cause.details, "stacks") or "")
    if line:
        yield Clue(f"The innermost line of your own code was {printable(line)}.")


def _error_clues(detection: Detection, run: RunView) -> Iterator[Clue]:
    """Yield what the table of rules makes of the culprit's exception."""
    failed = _failed_culprit(detection)
    if not failed:
        return
    attempt, cause = failed
    user_rules = attempt.ledger.timeline.header.root_cause_rules
    clue = classify(cause.errors, phase=cause.phase, user_rules=user_rules)
    if cause.kind not in GAVE_UP:
        yield from filter(None, [clue])
    elif clue and clue.strength >= Strength.DIRECT:
        # This rank was waiting for another, so the fault may well be on that one's host.
        yield replace(clue, blames_host=False)
    elif not any(map(detection.finding.details.get, ("waiting", "brought_down"))):
        sentence = "The error is about another rank, and no rank recorded a cause of its own."
        yield Clue(sentence, "peer_lost", Strength.SYMPTOM)


def _early_end_clues(detection: Detection, run: RunView) -> Iterator[Clue]:
    """Yield that the culprit took fewer steps than its peers, as with uneven shards."""
    if not detection.culprits or not detection.ended:
        return
    culprit = detection.culprits[0]
    furthest = max(attempt.step or 0 for attempt in detection.ended)
    if culprit.is_completed and culprit.step is not None and culprit.step < furthest:
        who = subject([culprit.job], roles=run.has_roles)
        sentence = f"{who} completed after step {culprit.step}, and others began step {furthest}."
        yield Clue(sentence, "data", Strength.LIKELY)


def _scheduler_clues(detection: Detection, run: RunView) -> Iterator[Clue]:
    """Yield the scheduler's word on how the attempt ended."""
    reason = detection.scheduler_reason
    if not reason:
        return
    sentence = f"Slurm says: {reason}."
    root_cause = _SCHEDULER_CAUSES.get(reason)
    # A time limit may end a hang, but is not its cause.
    if root_cause is None or (root_cause == "preempted" and detection.finding.kind == "hang"):
        yield Clue(sentence)
        return
    # Slurm does not say which node failed. It is known only if just one host left no trace.
    silent = {attempt.job.host for attempt in detection.ended if attempt.ended_by("no_trace")}
    is_known = silent == {detection.finding.host} and not detection.absence
    yield Clue(
        sentence, root_cause, Strength.DIRECT, blames_host=root_cause == "host_lost" and is_known
    )


def _detector_clues(detection: Detection, run: RunView) -> Iterable[Clue]:
    return detection.clues


def _absence_clues(detection: Detection, run: RunView) -> Iterator[Clue]:
    if detection.absence:
        yield Clue(detection.absence.sentence)


#: Where clues come from. Of equally strong clues, the first decides.
CLUE_SOURCES: tuple[Callable[[Detection, RunView], Iterable[Clue]], ...] = (
    _exit_clues,
    sample_clues,
    _error_clues,
    _scheduler_clues,
    oom_kill_clues,
    stderr_clues,
    _early_end_clues,
    _detector_clues,
    _absence_clues,
)
