"""The page's charts, as plotly.js figures. Plotly reads labels as HTML, so text is escaped."""

from __future__ import annotations

import html
import itertools
import statistics
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from recorders._text import duration, printable
from recorders.analysis.diagnosis.stragglers.heatmap import HeatMap
from recorders.report import formatting
from recorders.report.html.series import Point, Series
from recorders.summary import Summary

Figure = dict[str, Any]

_GREEN, _RED, _BLUE, _GREY = "#2f9e77", "#d6455d", "#3d6fd1", "#aab2bd"
_CATEGORY_COLORS = {
    "productive": _GREEN,
    "wasted_progress": _RED,
    "restart": "#7d2f4a",
    "stall": "#f08a3c",
    "data_loading": "#ecc14b",
    "checkpoint_save": "#4f8fdb",
    "checkpoint_restore": "#9cc4f0",
    "evaluation": "#57bccb",
    "program_startup": "#8468c9",
    "accelerator_init": "#b9a6e6",
    "training_preparation": "#d79ad2",
    "other": _GREY,
}
_CUSTOM_COLORS = ("#a9805b", "#8f9f4a", "#5f7d8c", "#c9a98a")
_OUTCOME_COLORS = {"completed": _GREEN, "running": _BLUE, "terminated": "#f08a3c"}
_MAX_BARS, _MAX_ATTEMPTS = 20, 2000
#: The same on all charts of time, so that they line up.
_MARGIN = {"l": 64, "r": 16, "t": 8, "b": 44}


def _label(text: object, limit: int = 60) -> str:
    return html.escape(formatting.shortened(printable(text), limit), quote=False)


def _date(epoch_seconds: float) -> str:
    return datetime.fromtimestamp(epoch_seconds, timezone.utc).isoformat(" ", "milliseconds")[:-6]


def _colors(summary: Summary) -> dict[str, str]:
    """For the categories that are drawn, in their order."""
    custom = itertools.cycle(_CUSTOM_COLORS)
    names = [name for name, _ in formatting.ranked(summary)[:_MAX_BARS]]
    return {name: _CATEGORY_COLORS.get(name) or next(custom) for name in names}


def _over_time(summary: Summary, data: list[Any], height: int, **layout: Any) -> Figure:
    period = [_date(summary.start or 0), _date(summary.end or 0)]
    axis = {"type": "date", "range": period, "showgrid": False}
    return {"data": data, "layout": {"height": height, "margin": _MARGIN, "xaxis": axis, **layout}}


def breakdown(summary: Summary) -> Figure:
    colors = _colors(summary)
    shares = [summary.seconds[name] / summary.elapsed_seconds for name in colors]
    texts = [
        f" <b>{formatting.percent(share)}</b>  {duration(summary.seconds[name])}"
        + (f"  ·  cost {formatting.money(summary.cost[name])}" if summary.cost else "")
        for name, share in zip(colors, shares, strict=True)
    ]
    rows = list(range(len(colors)))
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": shares,
        "y": rows,
        "text": texts,
        "textposition": ["inside" if share > 0.6 * max(shares) else "outside" for share in shares],
        "insidetextfont": {"color": "#fff"},
        "constraintext": "none",
        "cliponaxis": False,
        "hoverinfo": "skip",
        "marker": {"color": list(colors.values())},
    }
    names = {"tickvals": rows, "ticktext": [_label(name, 30) + " " for name in colors]}
    layout = {
        "height": 28 * len(rows) + 8,
        "bargap": 0.22,
        "margin": {"l": 8, "r": 8, "t": 4, "b": 4},
        "xaxis": {"visible": False, "fixedrange": True, "range": [0, max(shares)]},
        "yaxis": {**names, "range": [len(rows) - 0.5, -0.5], "automargin": True, "showgrid": False},
    }
    return {"data": [bars], "layout": layout}


def attempts(summary: Summary) -> Figure:
    numbered = list(enumerate(summary.attempts, 1))[-_MAX_ATTEMPTS:]
    bars = {
        "type": "bar",
        "orientation": "h",
        "base": [_date(attempt.start) for _, attempt in numbered],
        "x": [(attempt.end - attempt.start) * 1000 for _, attempt in numbered],
        "y": [0] * len(numbered),
        "text": [f"{number} · {_label(a.reason or a.outcome, 24)}" for number, a in numbered],
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
        "textfont": {"color": "#fff"},
        "hovertext": [
            f"<b>Attempt {number}: {_label(formatting.ending(a))}</b><br>"
            f"{duration(a.end - a.start)}, steps {formatting.steps(a)}<br>{_label(a.host)}"
            for number, a in numbered
        ],
        "hoverinfo": "text",
        "marker": {
            "color": [_OUTCOME_COLORS.get(a.outcome, _RED) for _, a in numbered],
            "line": {"color": "#fff", "width": 1 if len(numbered) < 200 else 0},
        },
    }
    figure = _over_time(
        summary,
        [bars],
        34,
        margin=_MARGIN | {"t": 0, "b": 0},
        bargap=0.1,
        yaxis={"tickvals": [0], "ticktext": ["attempt "], "showgrid": False},
        uniformtext={"minsize": 11, "mode": "hide"},
    )
    figure["layout"]["xaxis"]["visible"] = False
    return figure


def shares(summary: Summary, slices: Sequence[tuple[float, Mapping[str, float]]]) -> Figure:
    """Takes the middle of each of the period's equal slices, and its seconds by category."""
    times = [_date(time) for time, _ in slices]
    bars = [
        {
            "type": "bar",
            "name": _label(name, 30),
            "x": times,
            "y": [round(s[name] / sum(s.values()), 4) if s.get(name) else None for _, s in slices],
            "marker": {"color": color, "line": {"width": 0}},
            "hovertemplate": "%{y:.1%}",
        }
        for name, color in _colors(summary).items()
    ]
    return _over_time(
        summary,
        bars,
        265,
        barmode="stack",
        bargap=0,
        hovermode="x unified",
        showlegend=True,
        legend={"orientation": "h", "y": -0.3, "yanchor": "top", "traceorder": "normal"},
        yaxis={"tickformat": ".0%", "range": [0, 1], "dtick": 0.5},
    )


def line(summary: Summary, series: Series, *, seconds: bool = False) -> Figure:
    """The median as a line, and the extremes as a band, so that no spike is thinned away."""

    def column(lines: list[list[Point]], field: str) -> list[Any]:
        convert = _date if field == "time" else lambda value: float(f"{value:.6g}")
        return [x for part in lines for x in (*(convert(getattr(p, field)) for p in part), None)]

    def hover(point: Point) -> str:
        show = formatting.step_time if seconds else "{:.5g}".format
        step = "" if point.step is None else f"step {point.step}"
        if point.samples == 1:
            return f"{show(point.median)}<br>{step}"
        extremes = f"{show(point.low)} to {show(point.high)}"
        return f"median {show(point.median)} of {point.samples:,}<br>{extremes} ({step or 'range'})"

    lines, points = series.lines, list(itertools.chain.from_iterable(series.lines))
    data: list[Any] = []
    if any(point.samples > 1 for point in points):
        outlines = [[*part, *(p._replace(high=p.low) for p in reversed(part))] for part in lines]
        band = {"x": column(outlines, "time"), "y": column(outlines, "high"), "fill": "toself"}
        style = {"line": {"width": 1, "color": "#a9c0ec"}, "fillcolor": "#d5e1f7"}
        data.append({"type": "scatter", "mode": "lines", "hoverinfo": "skip", **band, **style})
    data.append(
        {
            "type": "scatter",
            "mode": "lines+markers" if len(points) < 60 * len(lines) else "lines",
            "x": column(lines, "time"),
            "y": column(lines, "median"),
            "text": [text for part in lines for text in (*map(hover, part), "")],
            "hoverinfo": "text",
            "line": {"width": 1.5, "color": _BLUE},
            "marker": {"size": 4},
        }
    )
    axis: dict[str, Any] = {"ticksuffix": " s " if seconds else " ", "nticks": 6}
    low, high = (min(p.low for p in points), max(p.high for p in points)) if points else (0, 0)
    if low > 0 and high > 20 * statistics.median(point.median for point in points):
        axis |= {"type": "log", "dtick": 1, "exponentformat": "none" if seconds else "e"}
    elif seconds:
        axis |= {"rangemode": "tozero", "exponentformat": "none"}
    if series.not_finite:
        data.append(
            {
                "type": "scatter",
                "mode": "markers",
                "x": [_date(time) for time, _ in series.not_finite],
                "y": [high] * len(series.not_finite),
                "text": [f"NaN or infinite at step {step}" for _, step in series.not_finite],
                "hoverinfo": "text",
                "marker": {"symbol": "x", "color": _RED, "size": 7},
            }
        )
    return _over_time(summary, data, 200, yaxis=axis, hovermode="x")


def heat(found: HeatMap) -> Figure:
    rows = len(found.labels)
    columns = [formatting.moment(time) for time in found.times]
    cells = {
        "type": "heatmap",
        "z": [[None if v is None else round(v, 2) for v in row] for row in found.values],
        # The numbers keep labels apart that would otherwise be equal, and be merged.
        "x": [
            f"{time}, steps {first}-{last} [{index + 1}]"
            for index, (time, (first, last)) in enumerate(zip(columns, found.steps, strict=True))
        ],
        "y": [_label(label, 200) for label in found.labels],
        "zmin": 0.9,
        "zmax": 1.3,
        "colorscale": [[0, "#d5e1f7"], [0.3, "#e9ecf1"], [0.55, "#f6b26b"], [1, "#b3203f"]],
        "hoverongaps": False,
        "ygap": 2 if rows <= 64 else 0,
        "hovertemplate": "<b>%{y}</b><br>%{z:.2f} times the usual<br>%{x}<extra></extra>",
        "colorbar": {"thickness": 10, "outlinewidth": 0, "tickformat": ".0%", "dtick": 0.1},
    }

    def excess(row: int) -> float:
        return sum(value - 1 for value in found.values[row] if value and value > 1.07)

    # Few labels fit beside many rows. The slowest rows get theirs first.
    height = min(520, max(120, 18 * rows))
    apart = -(-rows * 15 // height)
    slow = sorted(filter(excess, range(rows)), key=excess, reverse=True)
    named: list[int] = []
    for row in [*slow, *range(0, rows, apart if apart == 1 else 2 * apart)]:
        if all(abs(row - other) >= apart for other in named):
            named.append(row)
    ticks = list(range(0, len(columns), -(-len(columns) // 6)))
    layout = {
        "height": height + 50,
        "margin": _MARGIN,
        "xaxis": {
            "type": "category",
            "tickvals": ticks,
            "ticktext": [f"{columns[i][5:]}<br>step {found.steps[i][0]}" for i in ticks],
            "showgrid": False,
        },
        "yaxis": {
            "type": "category",
            "autorange": "reversed",
            "automargin": True,
            "showgrid": False,
            "fixedrange": False,
            "tickvals": sorted(named),
            "ticktext": [_label(found.labels[row], 32) + " " for row in sorted(named)],
        },
    }
    return {"data": [cells], "layout": layout}
