"""What `recorders watch DIR` shows: a row for each run. Users' text is never markup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from rich.console import Console
from rich.text import Text

from recorders._text import duration, printable
from recorders.report import content, formatting
from recorders.report.screen import Cell, Column, Screen
from recorders.runs.watching.status import RunStatus

#: The most urgent first.
_STYLES = {
    "stalled": "red",
    "failed": "red",
    "killed": "red",
    "terminated": "yellow",
    "running": "cyan",
    "completed": "green",
}
_MAX_ERRORS = 3
#: The headline, the table's headings, and a line for what is left out.
_FIXED_LINES = 4


def state(status: RunStatus) -> str:
    """Return the run's outcome, or `stalled` while any of its ranks hangs."""
    return "stalled" if status.summary.stalled or status.hangs else status.summary.outcome


def by_urgency(statuses: Iterable[RunStatus]) -> list[RunStatus]:
    """Sort runs: stalled ones first, completed ones last, and among equals by name."""
    order = list(_STYLES)
    return sorted(statuses, key=lambda status: (order.index(state(status)), status.name))


def tally(statuses: Collection[RunStatus], old_runs: int) -> str:
    """Say how many runs are in each state: `3 runs: 1 stalled, 2 running`."""
    counts = Counter(map(state, statuses))
    parts = ", ".join(f"{counts[name]:,} {name}" for name in _STYLES if counts[name])
    words = f"{formatting.count(len(statuses), 'run')}: {parts}" if statuses else "No runs"
    return f"{words}; {old_runs:,} that ended earlier left out" if old_runs else words


def latest_finding(status: RunStatus) -> str:
    """Name the run's most urgent finding and where it happened, or return ""."""
    for finding in content.most_urgent(status.summary.findings):
        rank = "" if finding.rank is None else f", rank {finding.rank}"
        host = f" on {finding.host}" if finding.host else ""
        return f"{finding.title}{rank}{host}"
    return ""


def run_line(status: RunStatus) -> Text:
    """Return the run's state and goodput, for a log."""
    summary = status.summary
    return Text.assemble(
        (printable(status.name), "bold"),
        ": ",
        (printable(content.state(summary)), _STYLES[state(status)]),
        f", goodput {formatting.percent(summary.goodput)} of {duration(summary.elapsed_seconds)}",
    )


def screen(
    console: Console,
    statuses: Collection[RunStatus],
    errors: Collection[str],
    old_runs: int,
    *,
    height: int | None = None,
) -> list[Text]:
    """Return the whole view. With a height, the least urgent rows are left out to fit it."""
    layout = Screen(console)
    lines = layout.sentence(Text(tally(statuses, old_runs), "bold"))
    shown_errors = sorted(errors)[: None if height is None else _MAX_ERRORS]
    for error in shown_errors:
        lines += layout.labelled("Cannot be read", "yellow", error)
    if hidden_errors := len(errors) - len(shown_errors):
        lines.append(Text(f"And {hidden_errors:,} more cannot be read.", "yellow"))
    most_rows = None if height is None else max(1, height - len(lines) - _FIXED_LINES)
    shown = by_urgency(statuses)[:most_rows]
    columns = [
        Column("Run", flexible=True),
        Column("state"),
        Column("step", "right"),
        Column("goodput", "right"),
        Column("elapsed", "right"),
        Column("latest finding", flexible=True),
    ]
    lines += layout.table(columns, list(map(_row, shown)))
    if hidden := len(statuses) - len(shown):
        lines.append(Text(f"And {formatting.count(hidden, 'more run')}.", "dim"))
    return lines


def _row(status: RunStatus) -> list[Cell]:
    summary = status.summary
    return [
        status.name,
        Text(state(status), _STYLES[state(status)]),
        "-" if summary.last_step is None else str(summary.last_step),
        formatting.percent(summary.goodput),
        duration(summary.elapsed_seconds),
        latest_finding(status),
    ]
