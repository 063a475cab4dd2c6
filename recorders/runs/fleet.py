"""Reduces a run to the facts that a fleet report needs."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone

from recorders._text import duration
from recorders.analysis.fleet.facts import AttemptFacts, HostUse, Loss, RunFacts, WeekUse
from recorders.analysis.fleet.periods import merge_periods
from recorders.analysis.metadata import flatten, value_text
from recorders.analysis.timeline.readings import gpus_in
from recorders.runs.period import Period
from recorders.runs.run import Run
from recorders.runs.scheduler_facts import queue_period
from recorders.summary import Attempt, Finding, Summary

_SLURM_LABELS = {
    "slurm.user": "SLURM_JOB_USER",
    "slurm.account": "SLURM_JOB_ACCOUNT",
    "slurm.partition": "SLURM_JOB_PARTITION",
    "slurm.job_name": "SLURM_JOB_NAME",
}
_WEEK = timedelta(weeks=1)
#: The libraries through which a fault of an accelerator or of the interconnect reaches a program.
_HARDWARE_LIBRARIES = re.compile(
    r"CUDA|CUBLAS|CUDNN|cuDNN|NCCL|RCCL|\bHIP\b|\bTPU\b|Xla|XLA|[Gg]loo|UCX|NET/|IBV_|ibv_|mlx5"
)
#: Signals that a user or a launcher sends.
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def facts_of_each_run(run: Run, period: Period) -> dict[int, RunFacts]:
    """Returns the facts about all runs that used one name, by how far back each one is."""
    found = {}
    while attempts := run.leader_ledger.attempts:
        if period.since is not None and period.since > attempts[-1].timeline.epoch(
            attempts[-1].until
        ):
            break
        if facts := run_facts(run, period):
            found[run.earlier_runs] = facts
        if run.leader_ledger.period[0] == -math.inf:
            break
        run = run.earlier()
    return found


def run_facts(run: Run, period: Period) -> RunFacts | None:
    """Returns the facts about a run that has been read, or None if it has no time in the period."""
    summary = period.summary(run)
    if summary.start is None or summary.end is None or not summary.attempts:
        return None
    labels = {key: value_text(value) for key, value in flatten(summary.metadata)}
    variables = run.leader_ledger.attempts[-1].timeline.job.variables
    for label, variable in _SLURM_LABELS.items():
        if variable in variables:
            labels[label] = variables[variable]
    return RunFacts(
        name=run.name,
        outcome=summary.outcome,
        start=summary.start,
        end=summary.end,
        labels=labels,
        weeks=tuple(_weeks(run, period, summary, summary.start, summary.end)),
        attempts=tuple(_attempts(run, period, summary, summary.start, summary.end)),
        losses=(*_incident_losses(run, summary), *_slowness_losses(run, period, summary)),
        hosts=tuple(_host_uses(run, period, summary.start, summary.end)),
        is_estimated=any(process.timeline.estimated_times for process in run.processes),
    )


def _weeks(run: Run, period: Period, whole: Summary, start: float, end: float) -> Iterator[WeekUse]:
    first_day = datetime.fromtimestamp(start, timezone.utc)
    monday = first_day.replace(hour=0, minute=0, second=0, microsecond=0)
    monday -= timedelta(days=monday.weekday())
    while monday.timestamp() < end:
        since = max(start, monday.timestamp())
        until = min(end, (monday + _WEEK).timestamp())
        part = whole if (since, until) == (start, end) else period.summary(run, since, until)
        productive_seconds = part.seconds.get("productive", 0.0)
        slow_share = part.slow_step_seconds / productive_seconds if productive_seconds else 0.0
        yield WeekUse(
            week=monday.date().isoformat(),
            accelerator_hours=part.accelerator_hours,
            productive_accelerator_hours=part.productive_accelerator_hours,
            slow_accelerator_hours=slow_share * part.productive_accelerator_hours,
        )
        monday += _WEEK


def _attempts(
    run: Run, period: Period, summary: Summary, start: float, end: float
) -> Iterator[AttemptFacts]:
    previous_end = start
    for attempt in summary.attempts:
        began = min(max(attempt.start, previous_end), end)
        job = run.leader_ledger.attempts[attempt.number - 1].timeline.job
        queued = queue_period(job, attempt.start, attempt.end) if previous_end < began else None
        queue_seconds = None
        if queued:
            queue_seconds = period.included_seconds(
                max(queued[0], previous_end), min(queued[1], began)
            )
        yield AttemptFacts(
            number=attempt.number,
            start=attempt.start,
            end=attempt.end,
            outcome=attempt.outcome,
            reason=attempt.reason,
            job_id=attempt.job_id,
            accelerators=attempt.accelerators,
            downtime_seconds=period.included_seconds(previous_end, began) - (queue_seconds or 0.0),
            queue_seconds=queue_seconds,
        )
        previous_end = max(attempt.end, previous_end)


def _incident_losses(run: Run, summary: Summary) -> Iterator[Loss]:
    findings = {finding.id: finding for finding in summary.findings}
    for incident in summary.incidents:
        if incident.kind == "pause":
            continue
        finding = findings.get(incident.finding_id or "")
        attempt = summary.attempts[incident.attempt]
        description = f"A {incident.kind} ({incident.cause}) cost {duration(incident.seconds)}."
        yield Loss(
            kind=incident.kind,
            time=incident.time,
            root_cause=incident.root_cause,
            host=_blamed_host(run, attempt, finding),
            gpu=_blamed_gpu(finding),
            seconds=incident.seconds,
            accelerator_hours=incident.accelerator_hours,
            is_incident=True,
            is_failure=incident.kind != "stall",
            is_software=finding is not None and _may_be_software(run, finding),
            message=finding.message if finding else description,
        )


def _slowness_losses(run: Run, period: Period, summary: Summary) -> Iterator[Loss]:
    for finding in summary.findings:
        if finding.kind not in ("straggler", "slowdown") or finding.time is None:
            continue
        share = _share_within(run, period, summary, finding)
        if not share:
            continue
        seconds = share * finding.seconds
        earlier = [attempt for attempt in summary.attempts if attempt.start <= finding.time]
        attempt = (earlier or summary.attempts[:1])[-1]
        yield Loss(
            kind=finding.kind,
            time=finding.time,
            root_cause=finding.root_cause,
            # A slowdown of the whole job is no one host's.
            host=_blamed_host(run, attempt, finding) if finding.kind == "straggler" else None,
            gpu=_blamed_gpu(finding),
            seconds=seconds,
            accelerator_hours=seconds * attempt.accelerators / 3600,
            is_incident=False,
            is_failure=False,
            is_software=_may_be_software(run, finding),
            message=finding.message,
        )


def _share_within(run: Run, period: Period, summary: Summary, finding: Finding) -> float:
    """Returns how much of a slowness finding, which covers the whole run, lies in the period."""
    if not period.is_window and not period.exclude:
        return 1.0
    stretches = [item for item in finding.details.get("stretches", ()) if "end_time" in item]
    if length := sum(item["end_time"] - item["time"] for item in stretches):
        start = summary.start or 0.0
        end = summary.end or 0.0
        inside = ((max(start, item["time"]), min(end, item["end_time"])) for item in stretches)
        return float(sum(period.included_seconds(*part) for part in inside) / length)
    whole_seconds = Period(rates=period.rates).summary(run).slow_step_seconds
    return summary.slow_step_seconds / whole_seconds if whole_seconds else 1.0


def _may_be_software(run: Run, finding: Finding) -> bool:
    """Returns whether the program or a service explains a finding that has no clearer cause."""
    if finding.action == "exclude_host" or finding.root_cause not in ("unknown", "network"):
        return False
    details = finding.details
    if finding.kind in ("hang", "straggler"):
        # The leader logs, evaluates and saves while the others wait.
        is_leader = (finding.role, finding.rank) == run.leader_key
        return finding.root_cause == "unknown" and is_leader and not details.get("whole_host")
    text = " ".join([str(details.get("message", "")), *finding.evidence])
    has_ended_itself = "type" in details or "code" in details
    is_stopped = details.get("signal") in _STOP_SIGNALS
    if details.get("signal") and not is_stopped:
        return False
    return (has_ended_itself or is_stopped) and not _HARDWARE_LIBRARIES.search(text)


def _blamed_host(run: Run, attempt: Attempt, finding: Finding | None) -> str | None:
    """Returns the finding's host if the evidence is against it, and not only seen from it.

    Whatever ends a job ends its leader too. So where the leader alone records, or all ranks share
    a host and none stands out, a failure says nothing about that host unless its cause does.
    """
    if finding is None or not finding.host:
        return None
    if finding.action == "exclude_host":
        return finding.host
    if finding.details.get("suspects") == {}:
        return None  # The ranks there only waited for one that left no evidence.
    if finding.root_cause == "gpu_hardware":
        return finding.host
    peer_hosts = {
        peer.timeline.job.host
        for ledger in run.ranks.values()
        for peer in ledger.attempts
        if not peer.timeline.job.leader
        and peer.timeline.epoch(peer.start.time) < attempt.end
        and peer.timeline.epoch(peer.until) > attempt.start
    }
    leader_host = run.leader_ledger.attempts[attempt.number - 1].timeline.job.host
    stands_out = finding.rank is not None or len({leader_host, *peer_hosts}) > 1
    return finding.host if peer_hosts and stands_out else None


def _blamed_gpu(finding: Finding | None) -> str | None:
    gpu = finding.details.get("gpu") if finding else None
    return gpu if isinstance(gpu, str) else None


def _host_uses(run: Run, period: Period, start: float, end: float) -> Iterator[HostUse]:
    """Yields each host's periods of use. The ranks that share a host make one period."""
    periods_by_host: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    gpus_by_host: defaultdict[str, list[tuple[float, list[str]]]] = defaultdict(list)
    for ledger in run.ranks.values():
        for attempt in ledger.attempts:
            timeline = attempt.timeline
            first = max(start, timeline.epoch(attempt.start.time))
            last = min(end, timeline.epoch(attempt.until))
            if timeline.job.host and first < last:
                periods_by_host[timeline.job.host].append((first, last))
                if gpus := gpus_in(timeline.state.status):
                    gpus_by_host[timeline.job.host].append((first, gpus))
    for host, periods in sorted(periods_by_host.items()):
        for first, last in merge_periods(periods):
            used = (gpus for since, gpus in gpus_by_host[host] if first <= since <= last)
            uuids = tuple(sorted(set().union(*used)))
            for since, until in period.included_parts(first, last):
                yield HostUse(host=host, start=since, end=until, gpus=uuids)
