"""What a report says about a run, in plain text that the terminal and the page both lay out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from recorders._text import duration
from recorders.analysis.top_loss import unsaved_at_death
from recorders.report.formatting import amount, count, moment, money, percent, step_time
from recorders.summary import Advice, Finding, Incident, Summary
from recorders.summary.findings import ACTIONS, ROOT_CAUSES

if TYPE_CHECKING:
    from recorders.analysis.step_profile import StepProfile


class IncidentPart(NamedTuple):
    """One of the parts that an incident's time is split into."""

    heading: str
    #: The field of `Incident` that holds its seconds.
    field: str
    meaning: str
    #: The category whose advice would reduce it.
    category: str


INCIDENT_PARTS = (
    IncidentPart("notice", "notice_seconds", "stuck, until it ended or recovered", "stall"),
    IncidentPart("down", "downtime_seconds", "no process was running", "restart"),
    IncidentPart(
        "start-up", "startup_seconds", "from the new start to the first step", "program_startup"
    ),
    IncidentPart("restore", "restore_seconds", "reading the checkpoint", "checkpoint_restore"),
    IncidentPart("redone", "redone_seconds", "steps lost since the checkpoint", "wasted_progress"),
)


@dataclass(frozen=True, kw_only=True)
class Figure:
    """One headline number. It is a tile on the page, and a few words in the terminal."""

    label: str
    value: str
    #: The tile's second line.
    note: str
    #: What the terminal says. None if it has the number elsewhere.
    words: str | None
    #: Set for a goodput, which colors its tile.
    share: float | None = None


@dataclass(frozen=True, kw_only=True)
class Lead:
    """The opening of a report. All of it is plain text."""

    #: "Biggest loss", or "Now" for what stops the job at this moment.
    label: str
    #: Such as `Crash (2 times)` or `Waiting for data`.
    title: str
    #: Such as `22 min 26 s, 19.0% of the time`. Empty if no cost is known.
    cost: str
    message: str
    cause: str | None = None
    evidence: tuple[str, ...] = ()
    action: str | None = None
    #: What it is about, if it is a finding or a category.
    finding: Finding | None = None
    category: str | None = None


def figures(summary: Summary) -> list[Figure]:
    """Return the run's headline numbers. A figure added here appears in every report."""
    return [*_time_figures(summary), *_speed_figures(summary), *_cost_figures(summary)]


def figure_words(summary: Summary) -> list[str]:
    """Return the headline numbers as the terminal words them."""
    return [figure.words for figure in figures(summary) if figure.words]


def _time_figures(summary: Summary) -> list[Figure]:
    """Return goodput, the elapsed time and the disruptions.

    A figure that qualifies goodput belongs right after it, with a `share` to color its tile.
    """
    productive_seconds = summary.seconds.get("productive", 0.0)
    badput_seconds = max(0.0, summary.elapsed_seconds - productive_seconds)
    return [
        Figure(
            label="Goodput",
            value=percent(summary.goodput),
            note=f"{duration(productive_seconds)} of training that was kept",
            words=None,
            share=summary.goodput,
        ),
        *_slow_step_figures(summary),
        Figure(
            label="Elapsed",
            value=duration(summary.elapsed_seconds),
            note=f"{duration(badput_seconds)} lost",
            words=None,
        ),
        Figure(
            label="Disruptions",
            value=f"{summary.disruptions:,}",
            note=f"restarts or rollbacks; {count(summary.redone_steps, 'step')} lost",
            words=count(summary.disruptions, "disruption"),
        ),
    ]


def _slow_step_figures(summary: Summary) -> list[Figure]:
    """Return the effective goodput, unless it is the same as goodput."""
    if not summary.slow_step_seconds:
        return []
    effective = percent(summary.effective_goodput)
    lost = duration(summary.slow_step_seconds)
    return [
        Figure(
            label="Effective goodput",
            value=effective,
            note=f"without the {lost} that slow steps cost",
            words=f"effective goodput {effective} (slow steps cost {lost})",
            share=summary.effective_goodput,
        )
    ]


def _speed_figures(summary: Summary) -> list[Figure]:
    found = []
    times = summary.step_time
    if times.p50 is not None and times.p99 is not None:
        median = step_time(times.p50)
        slow = step_time(times.p99)
        found.append(
            Figure(
                label="Median step",
                value=median,
                note=f"99% take at most {slow}",
                words=f"step {median} (p99 {slow})",
            )
        )
    for unit in ("tokens", "samples"):
        if rate := summary.throughput.get(f"{unit}_per_second"):
            found.append(
                Figure(
                    label=f"{unit.capitalize()} a second",
                    value=amount(rate),
                    note="while training",
                    words=f"{amount(rate)} {unit}/s",
                )
            )
    if "mfu" in summary.throughput:
        mfu = percent(summary.throughput["mfu"])
        found.append(
            Figure(label="MFU", value=mfu, note="of peak FLOP/s while training", words=f"MFU {mfu}")
        )
    return found


def _cost_figures(summary: Summary) -> list[Figure]:
    found = []
    # With one accelerator, its hours only repeat the elapsed time.
    if summary.accelerator_hours * 3600 > summary.elapsed_seconds * 1.001:
        hours = amount(summary.accelerator_hours)
        found.append(
            Figure(
                label="Accelerator-hours",
                value=hours,
                note=f"{amount(summary.productive_accelerator_hours)} productive",
                words=f"{hours} accelerator-hours",
            )
        )
    if summary.cost:
        total = sum(summary.cost.values())
        lost = money(total - summary.cost["productive"])
        found.append(
            Figure(
                label="Cost",
                value=money(total),
                note=f"{lost} lost",
                words=f"cost {money(total)} ({lost} lost)",
            )
        )
    return found


def state(summary: Summary) -> str:
    """Say where the run stands: `completed at step 900`, `stalled in data_loading at step 12`."""
    words: str = "stalled" if summary.stalled else summary.outcome
    if summary.phase not in (None, "step", "other"):
        words += f" in {summary.phase}"
    return words if summary.last_step is None else f"{words} at step {summary.last_step}"


def period(summary: Summary) -> str | None:
    """Give the time that the summary covers, or None before the first event."""
    if summary.start is None or summary.end is None:
        return None
    text = f"{moment(summary.start)} to {moment(summary.end)} UTC"
    if summary.excluded_seconds:
        text += f", less {duration(summary.excluded_seconds)} that were excluded"
    return text


def unsaved_work(summary: Summary) -> str | None:
    """Say how much work a dead run never saved, or return None if there is none."""
    seconds = unsaved_at_death(summary)
    if not seconds:
        return None
    since = "since the last checkpoint" if summary.checkpoints else "(no checkpoint save was seen)"
    return f"{duration(seconds)} of training was never saved {since}. Goodput still counts it."


def categories(summary: Summary) -> list[tuple[str, float]]:
    """Return `productive` with its seconds, then each badput category, the largest first."""
    productive = ("productive", summary.seconds.get("productive", 0.0))
    return [productive, *summary.largest_losses()]


def step_parts(profile: StepProfile) -> dict[str, float]:
    """Return the seconds a step of each section, or of the step as a whole if it has none."""
    return dict(profile.sections) or {"step": profile.step_seconds}


def step_notes(profile: StepProfile) -> list[str]:
    """Say what limits the section times."""
    notes = []
    if profile.timed_steps < profile.steps:
        notes.append(f"Sections were timed on {profile.timed_steps:,} of {profile.steps:,} steps.")
    if profile.sections_overlap:
        notes.append("Some sections ran outside the step or on other threads.")
    return notes


def useful_advice(summary: Summary, lead: Lead | None = None) -> list[Advice]:
    """Return the advice that recommends something, and that the lead has not given already."""
    useful = [advice for advice in summary.advice if not advice.figures.get("declined")]
    if lead is None:
        return useful
    if lead.category is not None:
        useful = [advice for advice in useful if advice.figures.get("category") != lead.category]
    return [advice for advice in useful if advice.message != lead.action]


def finding_cause(finding: Finding) -> str:
    """Give a finding's root cause in plain words."""
    return ROOT_CAUSES[finding.root_cause]


def finding_action(finding: Finding, summary: Summary) -> str | None:
    """Say what to do about a finding, or return None if there is nothing left to do."""
    if finding.action == "none":
        return None
    went_on = summary.outcome == "completed" or (
        finding.time is not None and any(a.start > finding.time for a in summary.attempts[-1:])
    )
    if finding.action == "restart" and went_on:
        return None
    return ACTIONS[finding.action]


def most_urgent(findings: Sequence[Finding]) -> list[Finding]:
    """Sort findings: what is going on now, then the latest first."""
    return sorted(findings, key=lambda found: (not found.ongoing, -(found.time or 0)))


def costliest(incidents: Sequence[Incident], limit: int) -> list[Incident]:
    """Return that many of the costliest incidents, in order of time."""
    kept = sorted(incidents, key=lambda incident: -incident.seconds)[:limit]
    return sorted(kept, key=lambda incident: incident.time)
