"""The whole summary of a run from its processes' timelines, the same live and offline."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from recorders.analysis import counters
from recorders.analysis.diagnosis.detectors import Diagnosis, diagnose
from recorders.analysis.diagnosis.evidence import SchedulerFacts
from recorders.analysis.diagnosis.ranks import RankKey
from recorders.analysis.goodput import breakdown
from recorders.analysis.goodput.advice import advise
from recorders.analysis.goodput.attempts import AttemptLedger, RankLedger
from recorders.analysis.goodput.build import build_rank_ledger
from recorders.analysis.goodput.slow_steps import slow_step_seconds
from recorders.analysis.timeline.dropped import ESTIMATED_WARNING
from recorders.analysis.timeline.timeline import Timeline
from recorders.job.model import Job
from recorders.summary import Finding, Incident, Summary

_MAX_WARNINGS = 20
#: Two sums that mean the same instant may differ by this much as floats of epoch seconds.
_ROUNDING_SECONDS = 1e-6


def leader_of(timelines: Sequence[Timeline]) -> Job:
    """Return the latest process of the rank that owns goodput, or of the lowest rank there is."""

    def start(timeline: Timeline) -> int:
        return timeline.header.start_ns + timeline.header.offset_ns

    first = min(
        timelines,
        key=lambda t: (not t.state.attempts, not t.job.leader, t.job.rank, start(t), t.job.role),
    ).job
    same = [t for t in timelines if (t.job.role, t.job.rank) == (first.role, first.rank)]
    return max(same, key=start).job


def build_rank_ledgers(
    timelines: Sequence[Timeline], leader: Job, earlier_runs: int = 0
) -> dict[RankKey, RankLedger]:
    """Return every rank's attempts in the leader's run."""
    groups: defaultdict[RankKey, list[Timeline]] = defaultdict(list)
    for timeline in timelines:
        groups[timeline.job.role, timeline.job.rank].append(timeline)
    own = build_rank_ledger(groups.pop((leader.role, leader.rank), []), earlier_runs)
    ranks = {(leader.role, leader.rank): own}
    for rank, group in sorted(groups.items()):
        ranks[rank] = build_rank_ledger(group, within=own.period)
    return ranks


def build_summary(
    timelines: Sequence[Timeline],
    leader: Job,
    *,
    ranks: Mapping[RankKey, RankLedger] | None = None,
    since: int | None = None,
    until: int | None = None,
    rates: Mapping[str, float] | None = None,
    exclude: Sequence[tuple[int, int]] = (),
    facts: SchedulerFacts | None = None,
    warnings: Sequence[str] = (),
    is_routine: bool = False,
    finds_stragglers: bool = True,
) -> Summary:
    """Return the summary of a run.

    The diagnosis comes first, because it decides how each attempt of the whole job ended.

    Args:
        timelines: One for each process.
        leader: The process that owns goodput.
        ranks: The result of `build_rank_ledgers`, if the caller has it already.
        since: The start of a window, in epoch nanoseconds.
        until: Its end.
        rates: These replace the recorded rates.
        exclude: Intervals of epoch nanoseconds that count as no time at all.
        facts: What the scheduler knows. Only a reader of all journals gives it.
        warnings: The reader's own, which come first.
        is_routine: Whether it is for one of a training process's regular exports. The search for
            slowdowns, which costs more than all the rest, may then be up to a minute old.
        finds_stragglers: Whether to compare the ranks' steps, which is most of a reader's work.
    """
    ranks = ranks or build_rank_ledgers(timelines, leader)
    leader_key = (leader.role, leader.rank)
    diagnosis = diagnose(
        ranks, leader_key, facts, is_routine=is_routine, finds_stragglers=finds_stragglers
    )
    reasons = facts.end_reasons if facts else {}
    ledger = _job_ledger(ranks[leader_key], diagnosis, reasons)
    totals = breakdown.summarize(
        leader, ledger, since=since, until=until, rates=rates, exclude=exclude
    )
    findings = diagnosis.findings
    if since is not None or until is not None:
        findings = [finding for finding in findings if _is_within(finding, totals)]
    counts = counters.counters(_timelines_of(ranks.values()) or timelines)
    summary = replace(
        totals,
        whole_run=ledger.settled,
        incidents=_explained_incidents(totals, diagnosis, leader_key, reasons),
        findings=tuple(findings),
        slow_step_seconds=slow_step_seconds(
            ledger, diagnosis.slow_steps, since=since, until=until, exclude=exclude
        ),
        counters=counts,
        warnings=(
            *warnings,
            *_ledger_warnings(totals, ranks.values()),
            *counters.warnings(counts, _timelines_of([ledger])),
            *diagnosis.warnings,
        ),
    )
    if any(timeline.estimated_times for timeline in timelines):
        summary = replace(summary, warnings=(*summary.warnings, ESTIMATED_WARNING))
    # Advice is drawn from the finished summary, as any reader of it could.
    return replace(summary, advice=tuple(advise(summary)))


def _timelines_of(ledgers: Iterable[RankLedger]) -> list[Timeline]:
    return list(dict.fromkeys(attempt.timeline for rank in ledgers for attempt in rank.attempts))


def _ledger_warnings(totals: Summary, ledgers: Iterable[RankLedger]) -> list[str]:
    others = (warning for rank in ledgers for warning in rank.warnings)
    warnings = list(dict.fromkeys([*totals.warnings, *others]))
    if len(warnings) > _MAX_WARNINGS:
        warnings[_MAX_WARNINGS:] = [f"And {len(warnings) - _MAX_WARNINGS} more like these."]
    return warnings


def _is_within(finding: Finding, window: Summary) -> bool:
    if finding.time is None or not window.start or not window.end:
        return True
    stretches = [item for item in finding.details.get("stretches", ()) if "end_time" in item]
    if stretches:
        return any(s["time"] < window.end and s["end_time"] > window.start for s in stretches)
    return window.start - finding.seconds <= finding.time <= window.end


def _job_ledger(
    leader: RankLedger, diagnosis: Diagnosis, reasons: Mapping[AttemptLedger, str]
) -> RankLedger:
    """Return the leader's ledger, with each attempt's end and waits as the whole job's."""
    changed = {}
    for ending in diagnosis.endings:
        own = ending.attempt.ledger
        reason = reasons.get(own, ending.reason)
        if (ending.outcome, reason, ending.wait_ns) != (own.outcome, own.state.reason, 0):
            changed[own] = replace(
                own,
                outcome=ending.outcome,
                state=replace(own.state, reason=reason),
                final_wait_ns=ending.wait_ns,
            )
    for wait in diagnosis.recovered_waits:
        own = wait.leader.ledger
        latest = changed.get(own, own)
        changed[own] = replace(latest, recovered_waits=(*latest.recovered_waits, wait.span))
    if not changed:
        return leader
    return replace(leader, attempts=[changed.get(own, own) for own in leader.attempts])


def _explained_incidents(
    totals: Summary, diagnosis: Diagnosis, leader: RankKey, reasons: Mapping[AttemptLedger, str]
) -> tuple[Incident, ...]:
    """Return the incidents, each tied to the finding that explains it."""
    endings = {}
    for ending in diagnosis.endings:
        own = ending.attempt.ledger
        endings[own.timeline.epoch(own.start.time)] = ending
    hangs = sorted(
        (
            (finding.time or 0, detection.end_aligned_ns / 1e9, finding)
            for detection, finding in diagnosis.finding_of.items()
            if any(attempt.key == leader for attempt in detection.stalled)
        ),
        key=lambda hang: hang[0],
    )
    incidents = []
    for incident in totals.incidents:
        if incident.kind == "stall":
            index = bisect_right(hangs, incident.time + _ROUNDING_SECONDS, key=lambda hang: hang[0])
            if index and incident.time <= hangs[index - 1][1]:
                incident = _tied_to(incident, hangs[index - 1][2])
        elif incident.kind == "restart" and totals.attempts[incident.attempt].start in endings:
            ending = endings[totals.attempts[incident.attempt].start]
            finding = diagnosis.finding_of[ending.detection]
            incident = _tied_to(incident, finding)
            is_other_rank = finding.rank is not None and (finding.role, finding.rank) != leader
            if is_other_rank and ending.attempt.ledger not in reasons:
                incident = replace(incident, cause=f"{finding.kind} of rank {finding.rank}")
        incidents.append(incident)
    return tuple(incidents)


def _tied_to(incident: Incident, finding: Finding) -> Incident:
    return replace(
        incident, finding_id=finding.id, host=finding.host, root_cause=finding.root_cause
    )
