"""The data of the page's charts, as plotly.js traces. `static/charts.js` lays out their axes.

Plotly reads labels as HTML, so text is escaped. Times are epoch seconds. A color written as
`--name` is that CSS variable, so that it follows the page's theme.
"""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from recorders._text import printable
from recorders.analysis.diagnosis.stragglers.heatmap import HeatMap
from recorders.report import formatting
from recorders.report.html.series import Point, Series
from recorders.summary.categories import category

#: `kind` (`shares`, `line` or `heat`), `height` in pixels, plotly's `data`, and what the kind adds.
Chart = dict[str, Any]

#: With fewer points than this for each line, the points are marked.
_FEW_POINTS = 60
#: A row of the heat map counts as slow from this multiple of the usual time on.
_SLOW_MULTIPLE = 1.07
_HEAT_RANGE = (0.9, 1.3)


class Slice(NamedTuple):
    """One stretch of the timeline."""

    since_epoch_s: float
    until_epoch_s: float
    seconds: Mapping[str, float]


def _label(text: object, limit: int) -> str:
    return html.escape(formatting.shortened(printable(text), limit), quote=False)


def shares(categories: Sequence[str], slices: Sequence[Slice]) -> Chart:
    """Return stacked bars of each category's share of each slice."""
    bars = []
    for name in categories:
        present = [part for part in slices if part.seconds.get(name)]
        bars.append(
            {
                "type": "bar",
                "name": _label(name, 30),
                "x": [(part.since_epoch_s + part.until_epoch_s) / 2 for part in present],
                "width": [part.until_epoch_s - part.since_epoch_s for part in present],
                "y": [round(p.seconds[name] / sum(p.seconds.values()), 4) for p in present],
                "marker": {"color": category(name).color, "line": {"width": 0}},
                "hovertemplate": "%{fullData.name} %{y:.1%}<extra></extra>",
            }
        )
    return {"kind": "shares", "height": 180, "data": bars}


def line(series: Series, *, is_seconds: bool = False) -> Chart:
    """Return the median as a line and the extremes as a band, so that no spike is thinned away.

    Args:
        series: Step times, one of the loop's values, or any other samples over time.
        is_seconds: Whether the values are durations.
    """
    lines = series.lines
    points = [point for part in lines for point in part]
    data: list[dict[str, Any]] = []
    if any(point.samples > 1 for point in points):
        outlines = [[*part, *(p._replace(high=p.low) for p in reversed(part))] for part in lines]
        data.append(
            {
                "type": "scatter",
                "mode": "lines",
                "x": _times(outlines),
                "y": _values(outlines, "high"),
                "fill": "toself",
                "fillcolor": "--band",
                "line": {"width": 1, "color": "--band-edge"},
                "hoverinfo": "skip",
            }
        )
    texts: list[str] = []
    for part in lines:
        texts += [*(_hover_text(point, is_seconds) for point in part), ""]
    data.append(
        {
            "type": "scatter",
            "mode": "lines+markers" if len(points) < _FEW_POINTS * len(lines) else "lines",
            "x": _times(lines),
            "y": _values(lines, "median"),
            "text": texts,
            "hoverinfo": "text",
            "line": {"width": 1.5, "color": "--accent"},
            "marker": {"size": 4},
        }
    )
    if series.not_finite:
        data.append(
            {
                "type": "scatter",
                "mode": "markers",
                "x": [time for time, _ in series.not_finite],
                # The second axis runs from 0 to 1, so these stay at the top at any zoom.
                "y": [0.94] * len(series.not_finite),
                "yaxis": "y2",
                "text": [f"NaN or infinite at step {step}" for _, step in series.not_finite],
                "hoverinfo": "text",
                "marker": {"symbol": "x", "color": "--bad", "size": 7},
            }
        )
    return {"kind": "line", "height": 170, "data": data, "isSeconds": is_seconds}


def _times(lines: Sequence[Sequence[Point]]) -> list[float | None]:
    """Return the points' times, with a None after each line to break it from the next."""
    times: list[float | None] = []
    for part in lines:
        times += [*(round(point.epoch_s, 4) for point in part), None]
    return times


def _values(lines: Sequence[Sequence[Point]], field: str) -> list[float | None]:
    values: list[float | None] = []
    for part in lines:
        values += [*(float(f"{getattr(point, field):.6g}") for point in part), None]
    return values


def _hover_text(point: Point, is_seconds: bool) -> str:
    show = formatting.step_time if is_seconds else "{:.5g}".format
    step = "" if point.step is None else f"step {point.step}"
    if point.samples == 1:
        return f"{show(point.median)}<br>{step}"
    extremes = f"{show(point.low)} to {show(point.high)}"
    return f"median {show(point.median)} of {point.samples:,}<br>{extremes} ({step or 'range'})"


def heat(found: HeatMap, since_epoch_s: float, until_epoch_s: float) -> Chart | None:
    """Return the columns of a heat map that begin in a period, or None if there are none."""
    columns = [i for i, time in enumerate(found.times) if since_epoch_s <= time <= until_epoch_s]
    if not columns:
        return None
    values = [[row[column] for column in columns] for row in found.values]
    steps = [found.steps[column] for column in columns]
    times = [formatting.moment(found.times[column]) for column in columns]
    rows = len(values)
    cells = {
        "type": "heatmap",
        "z": [[None if value is None else round(value, 2) for value in row] for row in values],
        # The numbers keep labels apart that would otherwise be equal, and be merged.
        "x": [
            f"{time}, steps {first}-{last} [{number}]"
            for number, (time, (first, last)) in enumerate(zip(times, steps, strict=True), 1)
        ],
        "y": [_label(label, 200) for label in found.labels],
        "zmin": _HEAT_RANGE[0],
        "zmax": _HEAT_RANGE[1],
        "colorscale": [[0, "--heat-0"], [0.3, "--heat-1"], [0.55, "--heat-2"], [1, "--heat-3"]],
        "showscale": False,
        "hoverongaps": False,
        "ygap": 2 if rows <= 64 else 0,
        "hovertemplate": "<b>%{y}</b><br>%{z:.2f} times the usual<br>%{x}<extra></extra>",
    }

    def excess(row: int) -> float:
        return sum(value - 1 for value in values[row] if value and value > _SLOW_MULTIPLE)

    return {
        "kind": "heat",
        "height": min(520, max(120, 18 * rows)) + 40,
        "data": [cells],
        # Raw text: the script shortens a label to fit, and then escapes it.
        "rowLabels": [formatting.shortened(printable(label), 200) for label in found.labels],
        # Few labels fit beside many rows. The slowest rows get theirs first.
        "slowRows": sorted(filter(excess, range(rows)), key=excess, reverse=True),
        "columnLabels": [f"step {first}" for first, _ in steps],
    }
