"""Words what a report opens with: the costliest thing, with its cause, evidence and action."""

from __future__ import annotations

from collections.abc import Sequence

from recorders._text import duration
from recorders.analysis.goodput.advice import REMEDIES
from recorders.analysis.top_loss import Loss, is_urgent, top_loss
from recorders.report import content
from recorders.report.content import Lead
from recorders.report.formatting import capitalized, count, incident_title, moment, percent
from recorders.summary import Finding, Incident, Summary
from recorders.summary.categories import category

#: The least gain in goodput for which another checkpoint interval is the thing to do.
_WORTHWHILE_GAIN = 0.01


def find_lead(summary: Summary, *, is_window: bool = False) -> Lead | None:
    """Return the report's opening, or None if nothing cost enough to deserve one.

    Args:
        summary: The run.
        is_window: Whether the summary covers only a part of the run.
    """
    loss = top_loss(summary)
    if loss is None or not summary.elapsed_seconds:
        return None
    cost = duration(loss.seconds) if loss.seconds else ""
    if loss.category is None and is_window:
        # A finding or an incident may reach beyond the window, so it has no share of it.
        cost += " in all" if cost else ""
    elif 0 < loss.seconds <= summary.elapsed_seconds:
        cost += f", {percent(loss.seconds / summary.elapsed_seconds)} of the time"
    if loss.category is not None:
        return _category_lead(summary, loss.category, cost, is_window)
    if loss.findings:
        return _finding_lead(summary, loss, cost)
    return _incident_lead(summary, loss.incidents, cost)


def _category_lead(summary: Summary, name: str, cost: str, is_window: bool) -> Lead:
    row = category(name)
    evidence = []
    # A phase's count covers whole processes, so it does not fit a window's seconds.
    times = summary.phase_counts.get(name)
    if times and not is_window:
        mean = duration(summary.seconds[name] / times)
        evidence.append(f"It ran {count(times, 'time')}, and cost {mean} on average.")
    return Lead(
        label="Biggest loss",
        title=row.title,
        cost=cost,
        message=row.description,
        evidence=tuple(evidence),
        action=_category_action(summary, name),
        category=name,
    )


def _finding_lead(summary: Summary, loss: Loss, cost: str) -> Lead:
    finding = loss.findings[0]
    steps = [content.finding_action(finding, summary), _finding_remedy(finding)]
    action = " ".join(filter(None, steps)) or _remedy(summary, loss.incidents) or _look_at(finding)
    return Lead(
        label="Now" if is_urgent(finding) else "Biggest loss",
        title=_repeated(finding.title, len(loss.findings)),
        cost=cost,
        message=finding.message,
        cause=content.finding_cause(finding),
        evidence=finding.evidence,
        action=action,
        finding=finding,
    )


def _finding_remedy(finding: Finding) -> str | None:
    """Say what would mend a finding's root cause."""
    remedy = REMEDIES.get(finding.root_cause)
    if finding.kind == "slowdown" and finding.phase == "data_loading":
        return f"Find out what slowed the loader at that step. {category(finding.phase).advice}"
    if finding.kind == "slowdown" and finding.details.get("since_restart"):
        return "Look at what the restart changed: the hosts, the software or the settings."
    if finding.kind == "slowdown" and finding.root_cause == "unknown":
        return (
            f"{_look_at(finding)} If the steps were meant to do more work, log tokens, flops, "
            "or a setting such as seq_len or image_size."
        )
    if finding.kind == "divergence" and not finding.details.get("resolved"):
        step = finding.details.get("checkpoint_step")
        target = "before it" if step is None else f"the checkpoint of step {step}"
        if finding.root_cause == "unknown":
            return f"If neither the data nor the learning rate changed there, go back to {target}."
        if step is not None:
            return " ".join(filter(None, [f"Go back to {target}.", remedy]))
    return remedy


def _incident_lead(summary: Summary, incidents: Sequence[Incident], cost: str) -> Lead:
    worst = incidents[0]
    step = "" if worst.step is None else f", at step {worst.step}"
    subject = "The costliest" if len(incidents) > 1 else "It"
    parts = sorted(_parts(incidents).items(), key=lambda item: -item[1])
    return Lead(
        label="Biggest loss",
        title=_repeated(capitalized(incident_title(worst)), len(incidents)),
        cost=cost,
        message=f"{subject} began at {moment(worst.time)} UTC{step}.",
        evidence=tuple(f"{duration(seconds)}: {part.meaning}." for part, seconds in parts),
        action=_remedy(summary, incidents),
    )


def _look_at(finding: Finding) -> str | None:
    """Say where to look for a cause that has no known remedy."""
    if finding.rank is not None:
        host = f" on {finding.host}" if finding.host else ""
        return f"Look at what sets rank {finding.rank}{host} apart: its device, its load, its data."
    if finding.step is not None:
        return f"Look at what changed around step {finding.step}."
    return None


def _repeated(title: str, times: int) -> str:
    return title if times == 1 else f"{title} ({times:,} times)"


def _parts(incidents: Sequence[Incident]) -> dict[content.IncidentPart, float]:
    """Return the seconds of each part that took any time, over all the incidents."""
    totals = {
        part: sum(getattr(incident, part.field) for incident in incidents)
        for part in content.INCIDENT_PARTS
    }
    return {part: seconds for part, seconds in totals.items() if seconds}


def _remedy(summary: Summary, incidents: Sequence[Incident]) -> str | None:
    """Say what would have made the incidents cheaper, going by their largest part."""
    parts = _parts(incidents)
    if not parts:
        return None
    largest = max(parts, key=parts.__getitem__)
    if incidents[0].kind == "stall":
        # A stall that ended by itself is not helped by aborting sooner.
        return f"Find out what the job was waiting for in {incidents[0].cause}."
    return _category_action(summary, largest.category)


def _category_action(summary: Summary, name: str) -> str:
    """Say what would reduce a category, preferring advice that was worked out for this run."""
    if name in ("wasted_progress", "checkpoint_save"):
        for advice in content.useful_advice(summary):
            if (
                advice.kind == "checkpoint_interval"
                and advice.figures["goodput_gain"] >= _WORTHWHILE_GAIN
            ):
                return advice.message
    return category(name).advice
