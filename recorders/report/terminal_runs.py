"""Many runs in the terminal: a row for each run, or for each group of runs."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from recorders._text import duration
from recorders.analysis.groups import Group, add_up
from recorders.report import formatting
from recorders.report.formatting import money, percent
from recorders.report.screen import Cell, Column, Screen
from recorders.report.terminal import OUTCOME_STYLES
from recorders.summary import Summary

#: From this width on, a table has room for bars.
_WIDE_SCREEN = 100


def print_runs(summaries: Sequence[Summary], console: Console) -> None:
    """Print a table with one row for each run."""
    screen = Screen(console)
    has_slow_steps = any(run.slow_step_seconds for run in summaries)
    columns = [
        Column("Run", flexible=True),
        Column("goodput", "right"),
        Column("effective", "right"),
        Column(),
        Column("elapsed", "right"),
        Column("disruptions", "right"),
        Column("outcome"),
        Column("most lost to"),
        Column("cost", "right"),
    ]
    rows: list[list[Cell]] = [
        [
            run.run,
            Text(percent(run.goodput), "bold") if run.attempts else "-",
            percent(run.effective_goodput) if has_slow_steps else "",
            screen.bar(run.goodput, 12, "green") if screen.width >= _WIDE_SCREEN else "",
            duration(run.elapsed_seconds),
            str(run.disruptions),
            _outcome(run),
            add_up([run]).largest_loss or "-",
            money(sum(run.cost.values())) if run.cost else "",
        ]
        for run in summaries
    ]
    screen.show(screen.table(columns, rows) or [Text("No run has time in this period.")])


def _outcome(run: Summary) -> Text:
    if run.stalled:
        return Text("stalled", "red")
    if not run.attempts:
        return Text("unknown", "dim")
    return Text(run.outcome, OUTCOME_STYLES[run.outcome])


def print_groups(key: str, groups: Sequence[Group], console: Console) -> None:
    """Print a table with one row for each value of a metadata key."""
    screen = Screen(console)
    has_slow_steps = any(group.slow_step_seconds for group in groups)
    columns = [
        Column(key, flexible=True),
        Column("goodput", "right"),
        Column("effective", "right"),
        Column("weighted", "right"),
        Column(),
        Column("runs", "right"),
        Column("elapsed", "right"),
        Column("accel. hours", "right"),
        Column("most lost to"),
        Column("cost", "right"),
    ]
    rows: list[list[Cell]] = []
    for group in groups:
        weighted = group.accelerator_goodput
        rows.append(
            [
                Text("(not set)", "dim") if group.value is None else group.value,
                Text(percent(group.goodput), "bold"),
                percent(group.effective_goodput) if has_slow_steps else "",
                Text("-" if weighted is None else percent(weighted), "bold"),
                screen.bar(weighted or 0, 12, "green") if screen.width >= _WIDE_SCREEN else "",
                str(len(group.runs)),
                duration(group.elapsed_seconds),
                formatting.amount(group.accelerator_hours),
                group.largest_loss or "-",
                "" if group.cost is None else money(group.cost),
            ]
        )
    effective = " effective: without what slow steps cost;" if has_slow_steps else ""
    legend = f"(goodput: of elapsed time;{effective} weighted: of accelerator-hours)"
    screen.show([*screen.table(columns, rows), *screen.sentence(Text(legend, "dim"))])
