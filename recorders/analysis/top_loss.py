"""Ranks what cost a run its time: findings, incidents and categories on one scale."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from recorders.summary import CUSTOM, Finding, Incident, Summary

#: A category or an incident below this share of the elapsed time is not worth a headline.
_LEAST_SHARE = 0.01
#: Categories whose time the incidents explain, each with the field that holds it.
_INCIDENT_FIELDS = {
    "stall": "notice_seconds",
    "restart": "downtime_seconds",
    "checkpoint_restore": "restore_seconds",
    "wasted_progress": "redone_seconds",
}


@dataclass(frozen=True, kw_only=True)
class Loss:
    """One reason for lost time: findings with one cause, incidents with one, or a category."""

    seconds: float
    #: The costliest first, in both.
    findings: tuple[Finding, ...] = ()
    incidents: tuple[Incident, ...] = ()
    #: Set only if there are neither findings nor incidents.
    category: str | None = None


def top_loss(summary: Summary) -> Loss | None:
    """Return what cost the most, or None if nothing is worth a headline.

    What stops the job right now comes before all else, because its cost is still growing.
    """
    least_seconds = _LEAST_SHARE * summary.elapsed_seconds
    losses = [
        loss
        for loss in (*_of_findings(summary), *_of_incidents(summary), *_of_categories(summary))
        if loss.findings or loss.seconds > least_seconds
    ]

    def priority(loss: Loss) -> tuple[bool, float, int]:
        stops_job = any(map(is_urgent, loss.findings))
        # On a tie, a finding that sums up others says more than they do.
        summed_up = sum(len(_covered_ids(found)) for found in loss.findings[:1])
        # A divergence is the reason for the restart that follows it.
        summed_up += any(found.kind == "divergence" for found in loss.findings)
        return stops_job, round(loss.seconds, 6), summed_up

    return max(losses, key=priority, default=None)


def is_urgent(finding: Finding) -> bool:
    """Return whether the job makes no useful progress now, as in a hang or with a NaN loss."""
    return finding.ongoing and (finding.stops_progress or finding.action == "stop")


def _covered_ids(finding: Finding) -> list[str]:
    """Return the finding's id, and those of the findings that it sums up."""
    return [finding.id, *finding.details.get("findings", ())]


def _of_findings(summary: Summary) -> Iterator[Loss]:
    incidents_by_id: defaultdict[str | None, list[Incident]] = defaultdict(list)
    for incident in summary.incidents:
        incidents_by_id[incident.finding_id].append(incident)
    last_incident = summary.incidents[-1] if summary.incidents else None

    by_cause: defaultdict[object, list[Loss]] = defaultdict(list)
    for finding in summary.findings:
        incidents = [item for key in _covered_ids(finding) for item in incidents_by_id[key]]
        own_seconds = finding.seconds
        if finding.kind == "divergence" and finding.root_cause == "unknown":
            # The jump may have been meant, so the time since is not known to be lost.
            own_seconds = 0.0
        elif finding.kind == "divergence":
            incidents = _incidents_during(finding, summary)
        seconds = sum(incident.seconds for incident in incidents)
        if any(incident is last_incident for incident in incidents):
            seconds += unsaved_at_death(summary)
        own = Loss(
            seconds=max(seconds, own_seconds), findings=(finding,), incidents=tuple(incidents)
        )
        # Findings add up only if one remedy serves them all, and if they cannot overlap in time.
        cause: object = finding.id
        if finding.root_cause != "unknown" and finding.stops_progress:
            host = finding.host if finding.action == "exclude_host" else None
            cause = (finding.kind, finding.root_cause, host)
        by_cause[cause].append(own)

    for losses in by_cause.values():
        losses.sort(key=lambda loss: (not loss.findings[0].ongoing, -loss.seconds))
        yield Loss(
            seconds=sum(loss.seconds for loss in losses),
            findings=tuple(loss.findings[0] for loss in losses),
            incidents=tuple(incident for loss in losses for incident in loss.incidents),
        )


def _incidents_during(divergence: Finding, summary: Summary) -> list[Incident]:
    """Return the restart that ended a divergence by going back to before it, if there was one."""
    for incident in summary.incidents:
        if incident.time < (divergence.time or 0) or incident.step is None:
            continue
        if incident.step - incident.redone_steps < (divergence.step or 0) <= incident.step:
            return [incident]
    return []


def _of_incidents(summary: Summary) -> Iterator[Loss]:
    """Yield the incidents that no finding explains, added up by kind and cause."""
    explained = {finding.id for finding in summary.findings}
    by_cause: defaultdict[tuple[str, str], list[Incident]] = defaultdict(list)
    for incident in summary.incidents:
        if incident.finding_id not in explained:
            by_cause[incident.kind, incident.cause].append(incident)
    for incidents in by_cause.values():
        seconds = sum(incident.seconds for incident in incidents)
        if incidents[-1] is summary.incidents[-1]:
            seconds += unsaved_at_death(summary)
        incidents.sort(key=lambda incident: -incident.seconds)
        yield Loss(seconds=seconds, incidents=tuple(incidents))


def _of_categories(summary: Summary) -> Iterator[Loss]:
    """Yield each category, unless incidents explain most of it."""
    for category, seconds in summary.largest_losses():
        explained_seconds = 0.0
        if field := _INCIDENT_FIELDS.get(category):
            explained_seconds = sum(getattr(incident, field) for incident in summary.incidents)
        # What a slowdown added to a phase is the slowdown's, so that the two can be ranked.
        seconds -= sum(
            finding.seconds
            for finding in summary.findings
            if finding.kind == "slowdown"
            and category in (finding.phase, f"{CUSTOM}{finding.phase}")
        )
        if explained_seconds < seconds / 2:
            yield Loss(seconds=seconds, category=category)


def unsaved_at_death(summary: Summary) -> float:
    """Return the seconds of work that a dead run never saved. Zero for any other run."""
    if summary.outcome in ("running", "completed"):
        return 0.0
    return summary.unsaved_seconds
