"""What only a reader outside the job can add: who never reported, and what Slurm says."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from recorders._text import printable
from recorders.analysis.diagnosis import ranks as lineup
from recorders.analysis.diagnosis.hangs.message import NONE_STANDS_OUT
from recorders.analysis.diagnosis.ranks import GRACE, RankAttempt
from recorders.analysis.goodput.attempts import AttemptLedger, RankLedger
from recorders.job.model import Job
from recorders.summary import Finding, Summary

_Ranks = Mapping[tuple[str, int], RankLedger]
_LISTED_HOSTS = 8
#: A world size beyond this is a mistake, and listing its absent ranks would take all memory.
_MOST_RANKS = 1 << 20


def complete(summary: Summary, ranks: _Ranks) -> Summary:
    """`ranks` has the leader first. For a Slurm job it asks Slurm, within a time limit."""
    if not summary.attempts:
        return summary
    return _with_reasons(_with_absent(summary, ranks), next(iter(ranks.values())).accounts)


def _on_slurm(job: Job) -> bool:
    return job.job_id.startswith("slurm://")


def _with_absent(summary: Summary, ranks: _Ranks) -> Summary:
    members = lineup.line_up(ranks, next(iter(ranks)))
    roles = len({member.job.role for member in members}) > 1
    worlds: defaultdict[int, list[RankAttempt]] = defaultdict(list)
    for member in members:
        worlds[member.world].append(member)
    attending = [_latest(world) for world in worlds.values()]
    reported = {member.job.host for present in attending for member in present}
    for present in attending:
        job = present[0].job
        if not _on_slurm(job):
            hosts = []
        else:
            from recorders.job.slurm.lookup import expected_hosts

            hosts = [host for host in expected_hosts(job) if host not in reported]
            reported.update(hosts)
        numbers = set(range(min(job.world_size, _MOST_RANKS))) - {m.job.rank for m in present}
        if numbers or hosts:
            summary = _note_absent(summary, present, sorted(numbers), hosts, roles=roles)
    return summary


def _latest(world: Sequence[RankAttempt]) -> list[RankAttempt]:
    """The ranks that took part in the world's latest attempt."""
    newest = max((m for m in world if not m.successor), key=lambda member: member.start)
    before = max((m.sign for m in world if m.successor is newest), default=-math.inf)
    return [
        member
        for member in world
        if not member.successor
        and (
            member.start > before
            or member.sign >= newest.start
            or member.account.outcome == "running"
        )
    ]


def _note_absent(
    summary: Summary,
    present: list[RankAttempt],
    numbers: list[int],
    hosts: list[str],
    *,
    roles: bool,
) -> Summary:
    # Where several roles are numbered together, nothing says which the absent rank had.
    role = lineup.common(member.job.role for member in present)
    names = lineup.name_ranks(((role or "", n) for n in numbers), roles=roles and bool(role))
    shown = ", ".join(map(printable, hosts[:_LISTED_HOSTS]))
    shown += f" and {len(hosts) - _LISTED_HOSTS} more" if hosts[_LISTED_HOSTS:] else ""
    who = " and ".join(filter(None, [names, shown and f"host{'s' * (len(hosts) > 1)} {shown}"]))
    running = any(member.account.outcome == "running" for member in present)
    sentence = f"{'Not reported yet' if running else 'Never reported'}: {who}."
    began = min(member.start for member in present) / 1e9
    first_step = present[0].account.state.first_step
    own_roles = {None, *(member.job.role for member in present)}

    def amend(finding: Finding) -> Finding:
        if finding.kind == "straggler" or finding.role not in own_roles:
            return finding
        if (finding.time or 0) < began:
            return finding
        details = {**finding.details, "never_reported": {role or "": numbers}}
        message = f"{finding.message.replace(NONE_STANDS_OUT, '')} {sentence}"
        finding = replace(finding, details=details, message=message)
        # Had the others taken steps, the absent rank would have been there, only not recording.
        if details.get("suspects") == {} and finding.step in (None, first_step):
            return replace(
                finding,
                rank=numbers[0] if len(numbers) == 1 else None,
                host=hosts[0] if len(hosts) == 1 else None,
            )
        return finding

    return replace(
        summary,
        findings=tuple(map(amend, summary.findings)),
        warnings=(*summary.warnings, sentence),
    )


def _with_reasons(summary: Summary, accounts: Sequence[AttemptLedger]) -> Summary:
    starts = [account.timeline.epoch(account.start.time) for account in accounts]
    index_of = {start: index for index, start in enumerate(starts)}
    attempts, incidents = list(summary.attempts), list(summary.incidents)
    findings = list(summary.findings)
    for number, attempt in enumerate(summary.attempts):
        index = index_of.get(attempt.start)
        if index is None or not accounts[index].ended_badly:
            continue
        if not _on_slurm(job := accounts[index].timeline.job):
            continue
        from recorders.job.slurm.lookup import end_reason

        next_start = starts[index + 1] if index + 1 < len(starts) else math.inf
        if not (reason := end_reason(job, attempt.start, attempt.end, next_start)):
            continue
        attempts[number] = replace(attempt, reason=reason)
        incidents = [
            replace(bill, cause=reason)
            if (bill.attempt, bill.kind) == (number, "restart")
            else bill
            for bill in incidents
        ]
        last = min(next_start, attempt.end + GRACE / 1e9)
        fatal = [
            (finding.time, place)
            for place, finding in enumerate(findings)
            if finding.kind != "straggler"
            and finding.time is not None
            and attempt.start <= finding.time < last
            and not finding.details.get("recovered")
        ]
        if fatal:
            finding = findings[place := max(fatal)[1]]
            findings[place] = replace(
                finding,
                message=f"{finding.message} Slurm says: {reason}.",
                details={**finding.details, "reason": reason},
            )
    return replace(
        summary, attempts=tuple(attempts), incidents=tuple(incidents), findings=tuple(findings)
    )
