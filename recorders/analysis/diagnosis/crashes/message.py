"""Words a crash, once it is known who failed first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from recorders.analysis.diagnosis.crashes.failure_groups import Failure, margin_ns
from recorders.analysis.diagnosis.crashes.first_failure import are_under_one_torchrun
from recorders.analysis.diagnosis.evidence import Detection, RunView
from recorders.analysis.diagnosis.exit_cause import GAVE_UP
from recorders.analysis.diagnosis.phrases import common, name_ranks, place, subject


@dataclass(frozen=True, kw_only=True)
class Crash:
    """A failure group, divided into cause and effect."""

    #: Those that may have failed first, and the one that stands for them.
    first: Sequence[Failure]
    shown: Failure
    others: Sequence[Failure]


def describe_crash(crash: Crash, run: RunView, detection: Detection) -> str:
    """Return the message of a crash."""
    message = _one_rank(crash, run) if len(crash.first) == 1 else _several_ranks(crash, run)
    if crash.others:
        message += f" Then {_names(crash.others, run)} went down too."
    return message


def describe_early_end(victims: Sequence[Failure], run: RunView, detection: Detection) -> str:
    """Return the message for ranks that completed while the others still needed them."""
    culprits = subject([attempt.job for attempt in detection.culprits], roles=run.has_roles)
    return (
        f"{culprits} finished at step {detection.finding.step}, while {_names(victims, run)} went "
        f"on to step {victims[0].attempt.step} and failed there for want of a peer."
    )


def _names(failures: Sequence[Failure], run: RunView) -> str:
    return name_ranks((failure.attempt.key for failure in failures), roles=run.has_roles)


def _one_rank(crash: Crash, run: RunView) -> str:
    attempt = crash.shown.attempt
    cause = crash.shown.cause
    where = place(attempt.step, cause.phase, cause.actor, cause.endpoint)
    message = f"{subject([attempt.job], roles=run.has_roles)} {cause.verb} {where}"
    if cause.first_line:
        message += f": {cause.first_line.rstrip('.')}"
    message += f".{_comment(crash.shown, run)}"
    if cause.kind == "no_trace" and _is_known_only_by_position(crash):
        message += " It is probably the first: it stopped while the others moved on."
    return message


def _is_known_only_by_position(crash: Crash) -> bool:
    if not crash.others or any(failure.cause.kind != "no_trace" for failure in crash.others):
        return False
    margin = margin_ns([crash.shown, *crash.others])
    return crash.others[0].aligned_ns <= crash.shown.aligned_ns + margin


def _comment(failure: Failure, run: RunView) -> str:
    has_peers = failure.attempt.job.world_size > 1
    if not failure.attempt.ledger.ended_badly:
        return " The exception was caught, and no step followed."
    if failure.cause.kind in GAVE_UP and has_peers:
        hint = ": `recorders report` compares them" if run.is_alone else ""
        return f" It was waiting for other ranks, so the cause is probably one of those{hint}."
    if failure.cause.is_unwinding:
        return " Its clean-up then never returned."
    if failure.cause.kind != "no_trace":
        return ""
    if run.is_alone and has_peers:
        return " It was killed, perhaps by the launcher after another rank had failed."
    return " It left no traceback: it was killed, or its host was lost."


def _several_ranks(crash: Crash, run: RunView) -> str:
    shown = crash.shown
    step = shown.attempt.step
    when = "before the first step" if step is None else f"at step {step}"
    who = subject([failure.attempt.job for failure in crash.first], roles=run.has_roles)
    if shown.cause.kind in GAVE_UP:
        return f"{who} lost contact with another rank {when}, and none shows a cause of its own."
    verb = common(failure.cause.verb for failure in crash.first) or "ended"
    if verb.startswith("was "):
        verb = verb.replace("was ", "were ", 1)
    failed = {failure.attempt for failure in crash.first}
    began_ns = min(failure.aligned_ns for failure in (*crash.first, *crash.others))
    survivors = [
        attempt
        for attempt in run.attempts
        if attempt not in failed
        and attempt.is_current_at(shown.aligned_ns)
        and (attempt.last_seen_ns >= began_ns or attempt.is_running)
    ]
    if not survivors:
        opening = f"All {len(failed)} ranks {verb} together {when}. No single rank can be blamed:"
        if shown.cause.kind == "no_trace" and are_under_one_torchrun(crash.first):
            return (
                f"{opening} the job was ended, or one was killed and torchrun ended the rest. "
                "With handle_sigterm, the journals tell these apart."
            )
        return f"{opening} it looks as if the whole job was ended from outside."
    host = common(attempt.job.host for attempt in failed)
    if host and all(attempt.job.host != host for attempt in survivors):
        return f"{who} {verb} together {when}, before any other host's: look at that host."
    return f"{who} {verb} together {when}. Which of them was first cannot be told."
