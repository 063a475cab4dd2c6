"""The whole summary of a run from its processes' timelines, the same live and offline."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from recorders.analysis import counters as problems
from recorders.analysis.diagnosis.detectors import diagnose
from recorders.analysis.goodput import breakdown
from recorders.analysis.goodput.advice import advise
from recorders.analysis.goodput.attempts import RankLedger
from recorders.analysis.goodput.build import build_rank_ledger
from recorders.analysis.timeline.timeline import Timeline
from recorders.job.model import Job
from recorders.summary import Finding, Incident, Summary

#: A role and a rank.
Rank = tuple[str, int]
_MAX_WARNINGS = 20


def leader_of(timelines: Sequence[Timeline]) -> Job:
    """The latest process of the rank that owns goodput, or of the lowest rank there is."""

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
) -> dict[Rank, RankLedger]:
    """Every rank's attempts in the leader's run."""
    groups: defaultdict[Rank, list[Timeline]] = defaultdict(list)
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
    ranks: Mapping[Rank, RankLedger] | None = None,
    since: int | None = None,
    until: int | None = None,
    rates: Mapping[str, float] | None = None,
) -> Summary:
    """`since` and `until` are epoch nanoseconds. `ranks` saves judging them again."""
    ranks = ranks or build_rank_ledgers(timelines, leader)
    books = ranks[leader.role, leader.rank]
    summary = breakdown.summarize(leader, books, since=since, until=until, rates=rates)

    def processes(*of: RankLedger) -> list[Timeline]:
        return list(dict.fromkeys(a.timeline for found in of for a in found.accounts))

    counters = problems.counters(processes(*ranks.values()) or timelines)
    findings, notes = diagnose(ranks, (leader.role, leader.rank))
    if (since is not None or until is not None) and summary.start and summary.end:
        start, end = summary.start, summary.end
        findings = [f for f in findings if f.time is None or start - f.seconds <= f.time <= end]
    warnings = list(dict.fromkeys(w for found in ranks.values() for w in found.warnings))
    if len(warnings) > _MAX_WARNINGS:
        warnings[_MAX_WARNINGS:] = [f"And {len(warnings) - _MAX_WARNINGS} more like these."]
    summary = replace(
        summary,
        whole_run=books.settled,
        incidents=tuple(_blamed(summary, findings, leader)),
        findings=tuple(findings),
        counters=counters,
        warnings=(*warnings, *problems.warnings(counters, processes(books)), *notes),
    )
    return replace(summary, advice=tuple(advise(summary)))


def _blamed(summary: Summary, findings: Sequence[Finding], leader: Job) -> Iterator[Incident]:
    """Where another rank brought the leader down, the leader's own error is not the cause."""
    culprits = sorted(
        (finding.time or 0, f"{finding.kind} of rank {finding.rank}")
        for finding in findings
        if finding.rank is not None
        and leader.rank in finding.details.get("brought_down", {}).get(leader.role, ())
    )
    for bill in summary.incidents:
        if bill.kind == "restart":
            attempt = summary.attempts[bill.attempt]
            index = bisect_left(culprits, (attempt.start, ""))
            if index < len(culprits) and culprits[index][0] <= attempt.end:
                bill = replace(bill, cause=culprits[index][1])
        yield bill
