"""Finds one cause that ends attempt after attempt while the job gets no further."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from recorders._text import printable
from recorders.analysis.diagnosis.endings import Ending
from recorders.analysis.diagnosis.evidence import Detection
from recorders.analysis.diagnosis.phrases import common
from recorders.analysis.diagnosis.ranks import SECOND, RankAttempt
from recorders.analysis.diagnosis.root_causes.stderr import saved_by_supervisor
from recorders.summary.findings import ROOT_CAUSES, Finding

#: This many attempts in a row make a loop. Two may be chance.
LOOP_ATTEMPTS = 3
#: Another start, or another host, mends these however often they come.
_NEVER_LOOP = ("preempted", "host_lost", "gpu_hardware")
#: These may come from outside the job, and pass by themselves.
_OUTAGES = ("network", "storage")
#: Until an outage has lasted this long, quick restarts into it are no loop.
_OUTAGE_SECONDS = 600
_START_UP_NS = 600 * SECOND


@dataclass(frozen=True)
class _Failure:
    attempt: RankAttempt
    finding: Finding

    @property
    def signature(self) -> tuple[object, ...]:
        """What must be equal for two failures to count as the same."""
        details = self.finding.details
        names = (str(details.get(key)) for key in ("type", "signal", "code"))
        return self.finding.kind, self.finding.root_cause, *names


def find_crash_loops(
    endings: Sequence[Ending], findings: Mapping[Detection, Finding]
) -> list[Finding]:
    """Return one finding for each series of attempts that failed alike with no progress."""
    series: list[list[_Failure]] = []
    for ending in endings:
        failure = _Failure(ending.attempt, findings[ending.detection])
        if failure.finding.root_cause in _NEVER_LOOP or _was_interrupted(failure, ending):
            continue
        if series and _repeats(series[-1], failure, ending):
            series[-1].append(failure)
        else:
            series.append([failure])
    return [
        _finding(failures)
        for failures in series
        if len(failures) >= LOOP_ATTEMPTS and not _may_be_brief_outage(failures)
    ]


def _was_interrupted(failure: _Failure, ending: Ending) -> bool:
    """Return whether a job with no known fault was told to stop, as at a time limit."""
    if failure.finding.kind == "hang" or failure.finding.root_cause != "unknown":
        return False
    causes = [culprit.exit_cause for culprit in ending.detection.culprits]
    return bool(causes) and all(cause and cause.was_told_to_stop for cause in causes)


def _may_be_brief_outage(failures: list[_Failure]) -> bool:
    """Return whether each attempt failed as soon as it used a service, and only for a while."""
    first = failures[0].finding
    last = failures[-1]
    is_at_start = last.attempt.step in (None, last.attempt.ledger.state.first_step)
    seconds = (last.finding.time or 0) - (first.time or 0)
    return first.root_cause in _OUTAGES and is_at_start and seconds < _OUTAGE_SECONDS


def _repeats(earlier: list[_Failure], failure: _Failure, ending: Ending) -> bool:
    previous = earlier[-1]
    attempt = failure.attempt
    if previous.attempt.successor is not attempt or previous.signature != failure.signature:
        return False
    is_vague = failure.finding.root_cause == "peer_lost" or (
        failure.finding.root_cause == "unknown"
        and not ending.detection.culprits[0].ended_by("error")
    )
    if not attempt.ledger.state.numbered and attempt.step is not None:
        # Steps without numbers count from zero in every attempt, so they show no progress.
        return False
    if _may_have_trained(attempt) or _may_have_trained(previous.attempt):
        return False
    if is_vague:
        # Kills and lost peers may be a series of preemptions, but those do not pick one step.
        return attempt.step is not None and attempt.step == previous.attempt.step
    is_bare_exit = failure.finding.root_cause == "unknown" and "code" in failure.finding.details
    if is_bare_exit or failure.finding.root_cause in _OUTAGES:
        # A handler of SIGTERM may exit with any code, and an outage picks no step either.
        return attempt.step == previous.attempt.step
    if _last_step(attempt) <= max(_last_step(before.attempt) for before in earlier):
        return True
    ledger = attempt.ledger
    has_saved = ledger.end.saves > ledger.start.saves
    return not has_saved and _began_alike(attempt, previous.attempt)


def _may_have_trained(attempt: RankAttempt) -> bool:
    """Return whether a command that records nothing ran long enough to have made progress."""
    is_long = attempt.last_seen_ns - attempt.start_ns > _START_UP_NS
    return is_long and bool(saved_by_supervisor(attempt).get("recorded_nothing"))


def _began_alike(attempt: RankAttempt, previous: RankAttempt) -> bool:
    return attempt.ledger.state.first_step == previous.ledger.state.first_step


def _last_step(attempt: RankAttempt) -> int:
    return -1 if attempt.step is None else attempt.step


def _finding(failures: list[_Failure]) -> Finding:
    first = failures[0].finding
    last = failures[-1].finding
    furthest = max(_last_step(failure.attempt) for failure in failures)
    reach = "none began a step" if furthest < 0 else f"none got past step {furthest}"
    name = last.details.get("type") or last.details.get("signal")
    how = f"with {printable(name)}" if name else f"in a {last.kind}"
    observed = f"{len(failures)} attempts in a row ended {how}, and {reach}."
    message = observed
    if last.root_cause != "unknown":
        message += f" The cause was the same each time: {ROOT_CAUSES[last.root_cause]}."
    is_over = _got_past(failures[-1].attempt, furthest)
    if is_over:
        message += " A later attempt got further."
    return Finding(
        kind="crash_loop",
        id=f"crash_loop/{failures[0].attempt.id}",
        message=message,
        rank=common(failure.finding.rank for failure in failures),
        role=common(failure.finding.role for failure in failures),
        host=common(failure.finding.host for failure in failures),
        step=last.step,
        phase=common(failure.finding.phase for failure in failures),
        seconds=max(0.0, (last.time or 0) - (first.time or 0)),
        time=first.time,
        details={"findings": [failure.finding.id for failure in failures], "recovered": is_over},
        root_cause=last.root_cause,
        evidence=(observed, *last.evidence),
        action="none" if is_over else "stop",
    )


def _got_past(attempt: RankAttempt, step: int) -> bool:
    later = attempt.successor
    while later:
        if later.is_completed or _last_step(later) > step:
            return True
        later = later.successor
    return False
