"""Runs the detectors over every rank's attempts, and turns what they find into findings.

A training process runs this over its own rank at every export, so that case must stay cheap.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from recorders.analysis.diagnosis.absences import attach_absence, find_absences
from recorders.analysis.diagnosis.crash_loops import find_crash_loops
from recorders.analysis.diagnosis.crashes.detect import find_crashes
from recorders.analysis.diagnosis.crashes.failure_groups import mark_launcher_signals, mark_victims
from recorders.analysis.diagnosis.divergence import find_divergences
from recorders.analysis.diagnosis.endings import Ending, find_endings
from recorders.analysis.diagnosis.evidence import Detection, RunView, SchedulerFacts
from recorders.analysis.diagnosis.hangs.collective_waits import mark_timeouts
from recorders.analysis.diagnosis.hangs.detect import find_hangs
from recorders.analysis.diagnosis.ranks import RankKey, align_attempts
from recorders.analysis.diagnosis.recovered_waits import RecoveredWait, find_recovered_waits
from recorders.analysis.diagnosis.root_causes.explain import explain
from recorders.analysis.diagnosis.root_causes.stderr import saved_details
from recorders.analysis.diagnosis.slowdowns.detect import find_slow_steps, find_slowdowns
from recorders.analysis.goodput.attempts import RankLedger
from recorders.analysis.goodput.slow_steps import SlowSteps
from recorders.summary import Finding

#: A training process diagnoses only this many of its latest attempts. A reader diagnoses all.
LIVE_ATTEMPTS = 100


def _find_stragglers(run: RunView) -> list[Detection]:
    if run.is_alone:
        return []
    # It needs numpy, which a training process must not be made to import.
    from recorders.analysis.diagnosis.stragglers.detect import find_stragglers

    return find_stragglers(run)


#: They run in this order, and each sees what those before it found.
DETECTORS: tuple[Callable[[RunView], list[Detection]], ...] = (
    find_hangs,
    find_crashes,
    _find_stragglers,
    find_slowdowns,
    find_divergences,
)


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Everything that the diagnosis adds to a summary."""

    #: In order of time.
    findings: list[Finding]
    #: Sentences on what could not be told, and on who never reported.
    warnings: list[str]
    #: The leader's attempts that a crash or a hang ended.
    endings: list[Ending]
    #: The hangs between steps that the job came out of.
    recovered_waits: list[RecoveredWait]
    #: The finding that each detection became.
    finding_of: Mapping[Detection, Finding]
    #: The leader's steps that took longer than the healthy pace. Their losses can be added.
    slow_steps: list[SlowSteps]


def diagnose(
    ranks: Mapping[RankKey, RankLedger],
    leader: RankKey,
    facts: SchedulerFacts | None = None,
    *,
    is_routine: bool = False,
    finds_stragglers: bool = True,
) -> Diagnosis:
    """Return what went wrong in a run, why, and what to do about it.

    Args:
        ranks: The attempts of every rank that is in view.
        leader: The rank that owns goodput.
        facts: What the scheduler knows. A reader that sees every journal passes this, even if it
            is empty, and only then is a rank without a journal reported as missing.
        is_routine: See `build_summary`.
        finds_stragglers: See `build_summary`.
    """
    run = replace(_view(ranks, leader), is_routine=is_routine)
    for detector in DETECTORS:
        if finds_stragglers or detector is not _find_stragglers:
            run.detections += detector(run)
    recovered_waits = find_recovered_waits(run)
    endings = find_endings(run)
    if facts is not None and run.attempts:
        _add_scheduler_facts(run, endings, facts)
    finding_of = {detection: _finish(detection, run) for detection in run.detections}
    loops = find_crash_loops(endings, finding_of)
    hopeless = {
        name for loop in loops if loop.action == "stop" for name in loop.details["findings"]
    }
    for detection, finding in finding_of.items():
        if finding.id in hopeless:
            finding_of[detection] = replace(finding, action="stop")
    return Diagnosis(
        findings=sorted([*finding_of.values(), *loops], key=lambda finding: finding.time or 0),
        warnings=run.warnings,
        endings=endings,
        recovered_waits=recovered_waits,
        finding_of=finding_of,
        slow_steps=find_slow_steps(run),
    )


def _view(ranks: Mapping[RankKey, RankLedger], leader: RankKey) -> RunView:
    own = ranks[leader].attempts
    if len(own) > LIVE_ATTEMPTS and own[-1].timeline.bounded:
        ranks = {**ranks, leader: replace(ranks[leader], attempts=own[-LIVE_ATTEMPTS:])}
    attempts = align_attempts(ranks, leader)
    mark_timeouts(attempts)
    mark_launcher_signals(attempts)
    mark_victims(attempts)
    return RunView(
        attempts=attempts,
        leader=leader,
        has_roles=len({attempt.job.role for attempt in attempts}) > 1,
        is_alone=len({attempt.key for attempt in attempts}) <= 1,
    )


def _add_scheduler_facts(run: RunView, endings: list[Ending], facts: SchedulerFacts) -> None:
    for absence in find_absences(run, facts):
        run.warnings.append(absence.sentence)
        for detection in run.detections:
            attach_absence(detection, absence)
    for ending in endings:
        reason = facts.end_reasons.get(ending.attempt.ledger)
        if reason:
            ending.detection.scheduler_reason = reason


def _finish(detection: Detection, run: RunView) -> Finding:
    """Explain a detection, and word its message."""
    sentences = [detection.describe(detection)]
    details = {**detection.finding.details, **saved_details(detection)}
    if detection.absence:
        sentences.append(detection.absence.sentence)
    if detection.scheduler_reason:
        sentences.append(f"Slurm says: {detection.scheduler_reason}.")
        details = {**details, "reason": detection.scheduler_reason}
    explanation = explain(detection, run)
    finding = detection.finding
    clue = explanation.clue
    if clue.gpu:
        details = {**details, "gpu": clue.gpu}
    if clue.culprit and clue.culprit.key != (finding.role, finding.rank):
        job = clue.culprit.job
        finding = replace(finding, rank=job.rank, role=job.role, host=job.host or None)
        sentences.append(f"The cause lies with rank {job.rank}: {clue.sentence}")
    return replace(
        finding,
        message=" ".join(sentences),
        details=details,
        root_cause=explanation.root_cause,
        evidence=explanation.evidence,
        action=explanation.action,
    )
