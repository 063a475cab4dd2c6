"""A run as one page that needs no network. Every string passes through `_tag`, which escapes it."""

from __future__ import annotations

import html
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

from plotly.offline import get_plotlyjs  # type: ignore[import-untyped, unused-ignore]

from recorders._text import duration, printable
from recorders.analysis.diagnosis.ranks import ranges
from recorders.analysis.diagnosis.stragglers.heatmap import heat_map
from recorders.analysis.goodput import breakdown
from recorders.report import formatting
from recorders.report.formatting import money, percent, shortened
from recorders.report.html import charts
from recorders.report.html.series import read_series
from recorders.runs.run import Run
from recorders.summary import Finding, Summary, strict_json

# With plotly's 5 MB, these keep the page under 10 MB whatever the run holds.
_MAX_ROWS, _MAX_FINDINGS, _MAX_VALUES = 200, 50, 12
_MAX_TEXT, _MAX_EVIDENCE_BYTES = 1000, 800_000
_OPEN_ROWS, _OPEN_FINDINGS = 10, 4
_SLICES = 120
_RANK_LISTS = {
    "suspects": "suspects",
    "waiting": "waited",
    "brought_down": "went down after it",
    "never_reported": "never reported",
}
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)


class _Markup(str):
    """HTML that `_tag` made."""


def _tag(spec: str, *children: object) -> _Markup:
    """`spec` is a literal such as `td.number`. Children that are not markup become text."""
    name, *classes = spec.split(".")

    def text(child: object) -> str:
        if name == "pre":
            return html.escape(printable(child, multiline=True), quote=False)
        return html.escape(shortened(printable(child), _MAX_TEXT), quote=False)

    inside = "".join(c if isinstance(c, _Markup) else text(c) for c in children if c is not None)
    attribute = f' class="{" ".join(classes)}"' if classes else ""
    return _Markup(f"<{name}{attribute}>{inside}</{name}>")


def _section(title: str, note: str | None, *body: _Markup | None) -> _Markup:
    return _tag("section", _tag("h2", title), _tag("p.note", note) if note else None, *body)


def _table(head: Sequence[str], align: str, rows: Sequence[Sequence[object]]) -> _Markup:
    """`align` has `<` or `>` for each column. A long table scrolls."""

    def row(kind: str, cells: Iterable[object]) -> _Markup:
        pairs = zip(cells, align, strict=False)
        return _tag("tr", *(_tag(kind + ".number" * (side == ">"), c) for c, side in pairs))

    body = _tag("tbody", *(row("td", cells) for cells in rows))
    table = _tag("table", _tag("thead", row("th", head)), body)
    return _tag("div.table" + ".long" * (len(rows) > _OPEN_ROWS), table)


def _chips(items: Mapping[str, Any], limit: int = 40) -> _Markup:
    return _tag(
        "div.chips",
        *(
            _tag(
                "span", _tag("i", shortened(key, 60)), " ", shortened(formatting.value_text(v), 120)
            )
            for key, v in list(items.items())[:limit]
        ),
    )


def _ranks(listing: Mapping[str, Sequence[int]]) -> str:
    """Such as `trainer 0-2, 5`."""
    return "; ".join(f"{role} {ranges(ranks)}" for role, ranks in listing.items())


def _time_cell(seconds: float) -> str:
    return duration(seconds) if seconds else "\N{EN DASH}"


class _Page:
    def __init__(self, run: Run, summary: Summary, progress: Callable[[int, int], object]) -> None:
        self._run, self._summary, self._progress = run, summary, progress
        self.figures: list[charts.Figure] = []
        self._evidence_left = _MAX_EVIDENCE_BYTES

    def _chart(self, figure: charts.Figure) -> _Markup:
        self.figures.append(figure)
        return _Markup(f'<div class="chart" data-figure="{len(self.figures) - 1}"></div>')

    def body(self) -> _Markup:
        summary = self._summary
        parts: list[_Markup | None] = [self._header(), self._warnings()]
        if summary.elapsed_seconds:
            chart = self._chart(charts.breakdown(summary))
            parts += [
                self._tiles(),
                _tag("div.pair", _section("Where the time went", None, chart), self._advice()),
                self._timeline(),
                self._findings(),
                self._incidents(),
                self._heat(),
                self._attempts(),
            ]
        else:
            parts.append(_section("No time was recorded in this period", None))
        return _tag("main", *parts, _tag("footer", "Made by recorders. Times are UTC."))

    def _header(self) -> _Markup:
        summary = self._summary
        status = _tag(
            f"span.status.{'failed' if summary.stalled else summary.outcome}",
            formatting.state(summary),
        )
        period = None
        if summary.start is not None and summary.end is not None:
            words = f"{formatting.moment(summary.start)} to {formatting.moment(summary.end)} UTC"
            period = _tag("p.note", words)
        title = _tag("div.title", _tag("h1", summary.run), status)
        return _tag("header", title, period, _chips(summary.metadata))

    def _tiles(self) -> _Markup:
        summary, times, rates = self._summary, self._summary.step_time, self._summary.throughput
        productive = summary.seconds["productive"]
        lost = duration(max(0.0, summary.elapsed_seconds - productive))
        tiles = [
            ("Goodput", percent(summary.goodput), f"{duration(productive)} of training"),
            ("Elapsed", duration(summary.elapsed_seconds), f"{lost} lost"),
            (
                "Disruptions",
                f"{summary.disruptions:,}",
                f"{formatting.count(summary.redone_steps, 'step')} lost",
            ),
        ]
        if times.p50 is not None and times.p99 is not None:
            slow = f"p99 {formatting.step_time(times.p99)}"
            tiles.append(("Step time", formatting.step_time(times.p50), slow))
        speeds = [
            (f"{unit.capitalize()} a second", formatting.amount(rates[f"{unit}_per_second"]))
            for unit in ("tokens", "samples")
            if f"{unit}_per_second" in rates
        ]
        mfu = percent(rates["mfu"]) if "mfu" in rates else None
        if speeds:
            tiles.append((*speeds[0], f"MFU {mfu}" if mfu else "while training"))
        elif mfu:
            tiles.append(("MFU", mfu, "while training"))
        if summary.cost:
            total = sum(summary.cost.values())
            tiles.append(
                ("Cost", money(total), f"{money(total - summary.cost['productive'])} lost")
            )
        elif summary.accelerator_hours >= 1:
            used = f"{formatting.amount(summary.productive_accelerator_hours)} productive"
            tiles.append(("Accelerator-hours", formatting.amount(summary.accelerator_hours), used))
        cells = (_tag("div", _tag("span", a), _tag("b", b), _tag("span", c)) for a, b, c in tiles)
        return _tag("div.tiles", *cells)

    def _warnings(self) -> _Markup | None:
        items = [_tag("li", warning) for warning in self._summary.warnings[:_MAX_ROWS]]
        return (
            _tag("section.warnings", _tag("h2", "Warnings"), _tag("ul", *items)) if items else None
        )

    def _advice(self) -> _Markup | None:
        items = [_tag("li", advice.message) for advice in self._summary.advice]
        return _section("Advice", None, _tag("ol.advice", *items)) if items else None

    def _slices(self) -> Iterator[tuple[float, Mapping[str, float]]]:
        summary, leader, books = (
            self._summary,
            self._run.leader,
            next(iter(self._run.ranks.values())),
        )
        start = round((summary.start or 0) * 1e9)
        width = max(1, round((summary.end or 0) * 1e9) - start) // _SLICES + 1
        for low in range(start, start + _SLICES * width, width):
            part = breakdown.summarize(leader, books, since=low, until=low + width)
            yield (low + width / 2) / 1e9, part.seconds

    def _timeline(self) -> _Markup:
        summary = self._summary
        steps, values = read_series(self._run, summary, self._progress)
        body = [
            self._chart(charts.attempts(summary)),
            self._chart(charts.shares(summary, list(self._slices()))),
        ]
        if steps.lines:
            body += [
                _tag("h3", "Step time"),
                self._chart(charts.line(summary, steps, seconds=True)),
            ]
        # A value that never changes, such as the tokens in a step, needs no chart.
        flat = {}
        for name, series in values.items():
            seen = {x for line in series.lines for point in line for x in (point.low, point.high)}
            if len(seen) == 1 and not series.not_finite:
                flat[name] = f"{seen.pop():.10g}"
        names = sorted(values.keys() - flat.keys(), key=lambda name: ("loss" not in name, name))
        for name in names[:_MAX_VALUES]:
            body += [_tag("h3", name), self._chart(charts.line(summary, values[name]))]
        rest = {
            name: f"{summary.values.get(name, float('nan')):.5g}" for name in names[_MAX_VALUES:]
        }
        for title, items in (("Constant values", flat), ("The latest of the other values", rest)):
            if items:
                body += [_tag("h3", title), _chips(items, 512)]
        note = (
            "The leader's timeline. Where many steps share a place, the line is their median and "
            "the band their extremes. Drag to zoom; double-click to go back."
        )
        return _section("Timeline", note, *body)

    def _evidence(self, title: str, text: object) -> _Markup | None:
        if not text:
            return None
        block = _tag("pre", text)
        if len(block.encode()) > self._evidence_left:
            block = _tag("p.note", "Left out to keep the page small. `report --json` has it.")
        self._evidence_left -= len(block.encode())
        return _tag("details", _tag("summary", title), block)

    def _finding(self, finding: Finding) -> _Markup:
        details, facts = finding.details, formatting.place(finding)
        facts |= {
            words: _ranks(details[key]) for key, words in _RANK_LISTS.items() if details.get(key)
        }
        evidence = [self._evidence("Traceback", details.get("traceback"))]
        for group in details.get("stack_groups", ()):
            evidence.append(self._evidence(f"Stacks of {_ranks(group['ranks'])}", group["stacks"]))
        if "stack_groups" not in details:
            evidence.append(self._evidence("Stacks", details.get("stacks")))
        when = None if finding.time is None else _tag("span.note", formatting.moment(finding.time))
        kind = _tag("b", finding.kind.capitalize(), ", still going on" if finding.ongoing else "")
        body = _tag("div", _tag("p", finding.message), _chips(facts), *evidence)
        return _tag(f"article.{finding.kind}", _tag("div", kind, when), body)

    def _findings(self) -> _Markup | None:
        findings = formatting.most_urgent(self._summary.findings)
        if not findings:
            return None
        cards = [self._finding(finding) for finding in findings[:_MAX_FINDINGS]]
        if len(cards) > _OPEN_FINDINGS + 1:
            more = _tag("summary", f"{len(cards) - _OPEN_FINDINGS} more")
            cards[_OPEN_FINDINGS:] = [_tag("details.more", more, *cards[_OPEN_FINDINGS:])]
        note = f"The latest {_MAX_FINDINGS} of {len(findings):,}."
        return _section("Findings", note if len(findings) > _MAX_FINDINGS else None, *cards)

    def _incidents(self) -> _Markup | None:
        bills, priced = self._summary.incidents, bool(self._summary.cost)
        rows = [
            [
                formatting.moment(bill.time),
                shortened(formatting.happening(bill), 80),
                bill.step,
                *(_time_cell(getattr(bill, part)) for part in formatting.BILL.values()),
                _tag("b", _time_cell(bill.seconds)),
                *([None if bill.cost is None else money(bill.cost)] if priced else []),
            ]
            for bill in formatting.costliest(bills, _MAX_ROWS)
        ]
        head = ["when", "what", "step", *formatting.BILL, "total", *["cost"] * priced]
        note = (
            "What each one cost, from the last progress until the job was back where it had been."
        )
        if len(rows) < len(bills):
            note += f" These are the costliest {len(rows)} of {len(bills):,}."
        return _section("Incidents", note, _table(head, "<<>>>>>>>>", rows)) if rows else None

    def _heat(self) -> _Markup | None:
        if not (found := heat_map(self._run.ranks)):
            return None
        note = (
            "Each rank's own time in a step, against the median of its role, over the whole run. "
            "Waiting for other ranks is left out, so a straggler is a dark row."
        )
        return _section("Ranks", note, self._chart(charts.heat(found)))

    def _attempts(self) -> _Markup:
        attempts = self._summary.attempts
        rows = [
            [
                number,
                formatting.moment(attempt.start),
                duration(attempt.end - attempt.start),
                formatting.steps(attempt),
                attempt.world_size,
                shortened(attempt.host, 80),
                shortened(formatting.ending(attempt), 80),
            ]
            for number, attempt in list(enumerate(attempts, 1))[-_MAX_ROWS:]
        ]
        head = ["attempt", "started", "lasted", "steps", "ranks", "leader's host", "outcome"]
        note = (
            f"The latest {len(rows)} of {len(attempts):,}." if len(rows) < len(attempts) else None
        )
        return _section("Attempts", note, _table(head, "<<>>><<", rows))


def render(
    run: Run, summary: Summary, progress: Callable[[int, int], object] = lambda done, total: None
) -> str:
    """The page for a summary of this run."""
    page = _Page(run, summary, progress)
    body = page.body()
    # No `<` may be left in a script: `</script>` would end it.
    figures = json.dumps(strict_json(page.figures), separators=(",", ":")).replace("<", "\\u003c")
    files = resources.files("recorders.report.html")
    style, script = ((files / name).read_text("utf-8") for name in ("page.css", "page.js"))
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<link rel="icon" href="data:,">
{_tag("title", summary.run, ": goodput ", percent(summary.goodput))}
<style>{style}</style>
</head>
<body>
{body}
<script type="application/json" id="figures">{figures}</script>
<script>{get_plotlyjs()}</script>
<script>{script}</script>
</body>
</html>
"""
