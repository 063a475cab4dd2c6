"""A run, or a table of runs, on one screen. Users' text never passes through Rich's markup."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from recorders._text import duration, printable
from recorders.report import formatting
from recorders.report.formatting import money, percent
from recorders.report.groups import Group
from recorders.summary import Incident, Summary

_COLORS = {
    "productive": "green",
    "completed": "green",
    "running": "cyan",
    "stall": "red",
    "wasted_progress": "red",
    "restart": "red",
    "failed": "red",
    "killed": "red",
    "other": "bright_black",
}
_PIPED_HEIGHT = 40
_EIGHTHS = " ▏▎▍▌▋▊▉"


class _Room(NamedTuple):
    """How many of each thing to show."""

    bars: int
    attempts: int
    incidents: int
    findings: int
    advice: int
    warnings: int
    spaced: bool = True


_EVERYTHING = _Room(*[10**9] * 6)  # type: ignore[arg-type]
#: The first that fits is used. Warnings and findings give way last.
_ROOMS = (
    _EVERYTHING,
    _Room(16, 8, 8, 8, 4, 8),
    _Room(10, 4, 4, 5, 3, 5),
    _Room(8, 3, 3, 4, 2, 4),
    _Room(8, 3, 3, 3, 2, 4, spaced=False),
    _Room(6, 3, 2, 3, 1, 3, spaced=False),
    _Room(5, 2, 2, 2, 1, 3, spaced=False),
    _Room(4, 1, 1, 2, 1, 3, spaced=False),
    _Room(4, 1, 1, 1, 1, 2, spaced=False),
)


class _Screen:
    """Lays out lines for one console."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.width = console.width
        self._blocks = console.is_terminal and not console.options.ascii_only
        # In a pipe a sentence stays on one line, where grep can find it.
        self._wraps = console.is_terminal or "COLUMNS" in os.environ

    def text(self, words: object, style: str = "") -> Text:
        encoding = self.console.encoding
        return Text(printable(words).encode(encoding, "backslashreplace").decode(encoding), style)

    def sentence(self, *parts: Text | str, indent: int = 0) -> list[Text]:
        """Lines after the first are indented."""
        whole = Text.assemble(*parts)
        if not self._wraps or whole.cell_len <= self.width:
            return [whole]
        first, *rest = whole.wrap(self.console, max(10, self.width - indent))
        return [first, *(Text.assemble(" " * indent, line) for line in rest)]

    def bar(self, share: float, width: int, style: str) -> Text:
        if not self._blocks:
            return Text(("#" * round(share * width)).ljust(width), style)
        full, part = divmod(max(round(share * width * 8), share > 0), 8)
        return Text(("█" * full + _EIGHTHS[part].strip()).ljust(width), style)

    def table(self, rows: Sequence[Sequence[Text | str]], align: str, give: int = 0) -> list[Text]:
        """`align` has `<` or `>` for each column. Column `give` narrows to fit the screen."""
        cells = [[c if isinstance(c, Text) else self.text(c) for c in row] for row in rows]
        widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
        over = sum(widths) + 2 * (len(widths) - 1) - self.width
        if over > 0 and self._wraps:
            widths[give] = max(min(widths[give], 12), widths[give] - over)
        lines = []
        for row in cells:
            for cell, width, side in zip(row, widths, align, strict=False):
                if cell.cell_len > width:
                    cell.truncate(width - 3, overflow="crop")
                    cell.append("...")
                cell.align("left" if side == "<" else "right", width)
            lines.append(Text("  ").join(c for c, w in zip(row, widths, strict=True) if w))
        return lines

    def headed(self, rows: Sequence[Sequence[Text | str]], align: str, give: int = 0) -> list[Text]:
        """A table whose first row is its headings."""
        head = [self.text(rows[0][0], "bold"), *(self.text(cell, "dim") for cell in rows[0][1:])]
        return self.table([head, *rows[1:]], align, give)

    def show(self, lines: Sequence[Text]) -> None:
        for line in lines:
            line.rstrip()
        self.console.print(Text("\n").join(lines), soft_wrap=True, highlight=False)


def print_report(summary: Summary, console: Console, *, everything: bool = False) -> None:
    """Shortens lists until the report fits the console's height, unless told `everything`."""
    screen = _Screen(console)
    # One line is left for the prompt.
    height = max(24, console.height) - 1 if console.is_terminal else _PIPED_HEIGHT
    for room in _ROOMS:
        lines = _report(screen, summary, room)
        if everything or len(lines) <= height:
            break
    screen.show(lines)


def _report(screen: _Screen, summary: Summary, room: _Room) -> list[Text]:
    sections = [_answer(screen, summary)]
    if summary.elapsed_seconds:
        sections.append(_bars(screen, summary, room.bars))
    sections += [
        _attempts(screen, summary, room.attempts),
        _incidents(screen, summary, room.incidents),
        list(_sentences(screen, summary, room)),
    ]
    left_out = [
        formatting.count(len(items) - shown, noun)
        for items, shown, noun in (
            (summary.attempts, room.attempts, "attempt"),
            (summary.incidents, room.incidents, "incident"),
            (summary.findings, room.findings, "finding"),
            (summary.advice, room.advice, "tip"),
            (summary.warnings, room.warnings, "warning"),
        )
        if len(items) > shown
    ]
    if left_out:
        sections.append(screen.sentence(Text(f"With --all: {', '.join(left_out)} more.", "dim")))
    lines: list[Text] = []
    for section in filter(None, sections):
        lines += [Text(), *section] if lines and room.spaced else section
    return lines


def _answer(screen: _Screen, summary: Summary) -> list[Text]:
    name = screen.text(summary.run, "bold")
    if not summary.elapsed_seconds:
        return screen.sentence(name, ": no time was recorded in this period.")
    style = "red" if summary.stalled else _COLORS.get(summary.outcome, "yellow")
    lines = screen.sentence(
        name,
        ": ",
        Text(f"goodput {percent(summary.goodput)}", "bold"),
        f" of {duration(summary.elapsed_seconds)}, ",
        screen.text(formatting.state(summary), style),
    )
    # A figure is never broken across lines.
    row = ""
    for figure in formatting.figures(summary):
        if row and len(row) + len(figure) + 3 > screen.width:
            lines.append(Text(row + ","))
            row = ""
        row += f", {figure}" if row else figure
    return [*lines, Text(row)]


def _bars(screen: _Screen, summary: Summary, limit: int) -> list[Text]:
    ranked, elapsed = formatting.ranked(summary), summary.elapsed_seconds
    shown = ranked if len(ranked) <= limit + 1 else ranked[:limit]
    rest = ranked[len(shown) :]
    rows = [(name, seconds, summary.cost.get(name, 0)) for name, seconds in shown]
    if rest:
        cost = sum(summary.cost.get(name, 0) for name, _ in rest)
        rows.append((f"({len(rest)} smaller)", sum(seconds for _, seconds in rest), cost))
    names = min(32, max(len(name) for name, _, _ in rows))
    width = max(8, min(50, screen.width - names - (35 if summary.cost else 24)))
    return screen.table(
        [
            [
                name,
                screen.bar(seconds / elapsed, width, _COLORS.get(name, "yellow")),
                percent(seconds / elapsed),
                duration(seconds),
                money(cost) if summary.cost else "",
            ]
            for name, seconds, cost in rows
        ],
        "<<>>>",
    )


def _attempts(screen: _Screen, summary: Summary, limit: int) -> list[Text]:
    rows: list[list[Text | str]] = [
        [
            str(number),
            formatting.moment(attempt.start),
            duration(attempt.end - attempt.start),
            formatting.steps(attempt),
            screen.text(formatting.ending(attempt), _COLORS.get(attempt.outcome, "yellow")),
        ]
        for number, attempt in list(enumerate(summary.attempts, 1))[-limit:]
    ]
    head = ["Attempt", "started (UTC)", "lasted", "steps", "outcome"]
    return screen.headed([head, *rows], "<<>><", give=4) if rows else []


def _short(seconds: float) -> str:
    """Six durations share a row, so these drop their spaces: `3m05s`."""
    return duration(seconds).replace("min", "m").replace(" ", "") if seconds else "-"


def _incidents(screen: _Screen, summary: Summary, limit: int) -> list[Text]:
    def row(bill: Incident) -> list[Text | str]:
        return [
            formatting.happening(bill),
            "-" if bill.step is None else str(bill.step),
            *(_short(getattr(bill, part)) for part in formatting.BILL.values()),
            Text(_short(bill.seconds), "bold"),
            "" if bill.cost is None else money(bill.cost),
        ]

    rows = [row(bill) for bill in formatting.costliest(summary.incidents, limit)]
    head = ["Incident", "step", *formatting.BILL, "total", "cost" if summary.cost else ""]
    return screen.headed([head, *rows], "<>>>>>>>>") if rows else []


def _sentences(screen: _Screen, summary: Summary, room: _Room) -> Iterator[Text]:
    def labelled(label: str, style: str, words: str) -> list[Text]:
        return screen.sentence(Text(f"{label}: ", f"bold {style}"), screen.text(words), indent=2)

    urgent = formatting.most_urgent(summary.findings)
    for finding in sorted(urgent[: room.findings], key=lambda found: found.time or 0):
        yield from labelled(finding.kind.capitalize(), "red", finding.message)
    for advice in summary.advice[: room.advice]:
        yield from labelled("Advice", "cyan", advice.message)
    for warning in summary.warnings[: room.warnings]:
        yield from labelled("Warning", "yellow", warning)


def _biggest_loss(seconds: Mapping[str, float]) -> str:
    lost = {name: amount for name, amount in seconds.items() if name != "productive" and amount}
    return max(lost, key=lost.__getitem__, default="-")


def print_runs(summaries: Sequence[Summary], console: Console) -> None:
    """One row a run."""
    screen = _Screen(console)
    wide = screen.width >= 100
    rows: list[list[Text | str]] = [
        [
            run.run,
            Text(percent(run.goodput), "bold"),
            screen.bar(run.goodput, 12, "green") if wide else "",
            duration(run.elapsed_seconds),
            str(run.disruptions),
            Text("stalled", "red")
            if run.stalled
            else Text(run.outcome, _COLORS.get(run.outcome, "")),
            _biggest_loss(run.seconds),
            money(sum(run.cost.values())) if run.cost else "",
        ]
        for run in summaries
    ]
    cost = "cost" if any(run.cost for run in summaries) else ""
    head = ["Run", "goodput", "", "elapsed", "disruptions", "outcome", "most lost to", cost]
    screen.show(screen.headed([head, *rows], "<><>><<>"))


def print_groups(key: str, groups: Sequence[Group], console: Console) -> None:
    """One row for each value of the metadata key."""
    screen = _Screen(console)
    rows: list[list[Text | str]] = [
        [
            Text("(not set)", "dim") if group.value is None else group.value,
            Text(percent(group.goodput), "bold"),
            screen.bar(group.goodput, 12, "green") if screen.width >= 100 else "",
            str(len(group.runs)),
            duration(group.elapsed_seconds),
            formatting.amount(group.accelerator_hours),
            _biggest_loss(group.seconds),
            "" if group.cost is None else money(group.cost),
        ]
        for group in groups
    ]
    cost = "cost" if any(group.cost is not None for group in groups) else ""
    head = [key, "goodput", "", "runs", "elapsed", "accel. hours", "most lost to", cost]
    screen.show(screen.headed([head, *rows], "<><>>><>"))
