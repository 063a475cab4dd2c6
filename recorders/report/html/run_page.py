"""One run as one page that needs no network."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recorders.analysis.diagnosis.stragglers.heatmap import heat_map
from recorders.analysis.goodput import breakdown
from recorders.analysis.step_profile import StepProfile
from recorders.report import content
from recorders.report.html import charts
from recorders.report.html.document import render_template
from recorders.report.html.finding_cards import finding_cards
from recorders.report.html.reading_charts import rank_readings
from recorders.report.html.series import Series, read_series
from recorders.report.lead import find_lead
from recorders.runs.run import Run
from recorders.summary import Incident, Summary

# With plotly's 5 MB, these keep the page under 10 MB whatever the run holds.
_MAX_ROWS = 200
_MAX_FINDINGS = 50
_MAX_VALUE_CHARTS = 12
_MAX_CATEGORIES = 20
_MAX_DRAWN_ATTEMPTS = 2000
#: The timeline has this many equal slices. They are cut again at the edges of the costliest
#: incidents, so that those stay sharp when one zooms in on them.
_SLICES = 120
_SHARP_INCIDENTS = 12


@dataclass(frozen=True, kw_only=True)
class _MarkedIncident:
    """An incident, with its number and the stretch of the timeline that it covers."""

    incident: Incident
    number: int
    since_epoch_s: float
    until_epoch_s: float


def render(
    run: Run,
    summary: Summary,
    progress: Callable[[int, int], object] = lambda done, total: None,
    *,
    profile: StepProfile | None = None,
    is_window: bool = False,
    plotly_url: str | None = None,
) -> str:
    """Return the page for a run.

    Args:
        run: The run, already read.
        summary: Its summary.
        progress: Called with the events read so far, and their total.
        profile: What its steps are made of.
        is_window: Whether the summary covers only a part of the run.
        plotly_url: As for `render_template`.
    """
    header: dict[str, Any] = {
        "plotly_url": plotly_url,
        "summary": summary,
        "state": content.state(summary),
        "period": content.period(summary),
        "is_window": is_window,
        "max_rows": _MAX_ROWS,
    }
    if not summary.elapsed_seconds:
        return render_template("run.html", **header)
    lead = find_lead(summary, is_window=is_window)
    categories = content.categories(summary)[:_MAX_CATEGORIES]
    steps, values = read_series(run, summary, progress)
    value_charts, constant_values, other_values = _split_values(values)
    heat = heat_map(run.ranks, leader=run.leader_key)
    return render_template(
        "run.html",
        **header,
        lead=lead,
        unsaved=content.unsaved_work(summary),
        figures=content.figures(summary),
        categories=categories,
        advice=content.useful_advice(summary, lead),
        profile=profile,
        step_parts=content.step_parts(profile) if profile else {},
        step_notes=content.step_notes(profile) if profile else [],
        drawn_attempts=summary.attempts[-_MAX_DRAWN_ATTEMPTS:],
        shares_chart=charts.shares([name for name, _ in categories], list(_slices(run, summary))),
        step_chart=charts.line(steps, is_seconds=True) if steps.lines else None,
        value_charts=value_charts,
        constant_values=constant_values,
        other_values=other_values,
        incidents=_marked_incidents(summary),
        incident_parts=content.INCIDENT_PARTS,
        cards=finding_cards(summary, _MAX_FINDINGS),
        readings=rank_readings(run, summary),
        heat_chart=heat and charts.heat(heat, summary.start or 0.0, summary.end or 0.0),
    )


def _incident_edges(incident: Incident) -> list[float]:
    """Return about when the lost steps began, and when each later part of the incident ended."""
    lengths = (
        incident.redone_seconds,
        incident.notice_seconds,
        incident.downtime_seconds,
        incident.startup_seconds + incident.restore_seconds,
    )
    return list(itertools.accumulate(lengths, initial=incident.time - incident.redone_seconds))


def _marked_incidents(summary: Summary) -> list[_MarkedIncident]:
    marked = []
    for number, incident in enumerate(content.costliest(summary.incidents, _MAX_ROWS), 1):
        edges = _incident_edges(incident)
        marked.append(
            _MarkedIncident(
                incident=incident, number=number, since_epoch_s=edges[0], until_epoch_s=edges[-1]
            )
        )
    return marked


def _slices(run: Run, summary: Summary) -> Iterator[charts.Slice]:
    """Yield the breakdown of each slice of the timeline."""
    start = summary.start or 0.0
    end = summary.end or 0.0
    edges = {start + (end - start) * index / _SLICES for index in range(_SLICES)}
    for incident in content.costliest(summary.incidents, _SHARP_INCIDENTS):
        edges.update(edge for edge in _incident_edges(incident) if start < edge < end)
    leader = run.leader
    for since, until in itertools.pairwise(sorted({*edges, end})):
        part = breakdown.summarize(
            leader, run.leader_ledger, since=round(since * 1e9), until=round(until * 1e9)
        )
        if part.elapsed_seconds:
            yield charts.Slice(since, until, part.seconds)


def _split_values(
    values: Mapping[str, Series],
) -> tuple[Sequence[tuple[str, charts.Chart]], dict[str, str], dict[str, str]]:
    """Return the loop's values as charts, as constants, and as the latest of those left over."""
    constants = {}
    for name, series in values.items():
        points = itertools.chain.from_iterable(series.lines)
        seen = {value for point in points for value in (point.low, point.high)}
        if len(seen) == 1 and not series.not_finite:
            constants[name] = f"{seen.pop():.10g}"
    names = sorted(values.keys() - constants.keys(), key=lambda name: ("loss" not in name, name))
    drawn = [(name, charts.line(values[name])) for name in names[:_MAX_VALUE_CHARTS]]
    latest = {
        name: f"{values[name].lines[-1][-1].median:.5g}" if values[name].lines else "not finite"
        for name in names[_MAX_VALUE_CHARTS:]
    }
    return drawn, constants, latest
