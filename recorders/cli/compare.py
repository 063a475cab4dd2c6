"""`recorders compare`: why one run, attempt or window is slower than another."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import click

from recorders._text import printable
from recorders.cli._io import output, progress
from recorders.cli._options import check_window, print_json, time_option
from recorders.errors import JournalError
from recorders.report import content, formatting
from recorders.runs.run import Run

if TYPE_CHECKING:
    from recorders.analysis.compare import Side

#: A start and an end in epoch seconds. None stands for the run's own.
_Window = tuple[float | None, float | None]
_WHOLE_RUN: _Window = (None, None)


@click.command("compare")
@click.argument("run_a")
@click.argument("run_b", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--html", metavar="FILE", help="Write a page that works offline.")
@click.option("--all", "everything", is_flag=True, help="Show every row.")
@click.option(
    "--attempts",
    nargs=2,
    type=click.IntRange(min=1),
    metavar="N M",
    help="Compare attempt N of A with attempt M of B.",
)
@time_option("--split", "Compare the time before this with the time after it.")
@time_option("--since-a", "Where A begins: RFC 3339, epoch seconds, or an age: 24h.")
@time_option("--until-a", "Where A ends.")
@time_option("--since-b", "Where B begins.")
@time_option("--until-b", "Where B ends.")
def command(
    run_a: str,
    run_b: str | None,
    as_json: bool,
    html: str | None,
    everything: bool,
    attempts: tuple[int, int] | None,
    split: float | None,
    since_a: float | None,
    until_a: float | None,
    since_b: float | None,
    until_b: float | None,
) -> None:
    """Show why one run is slower than another.

    RUN_A and RUN_B are run directories, and A is the baseline. Leave RUN_B out to compare two
    attempts or two windows of RUN_A.
    """
    from recorders.analysis.compare import compare

    check_window(since_a, until_a, "-a")
    check_window(since_b, until_b, "-b")
    windows = [(since_a, until_a), (since_b, until_b)]
    ways_to_cut = (bool(attempts), split is not None, windows != [_WHOLE_RUN] * 2)
    if sum(ways_to_cut) > 1:
        raise click.UsageError("Give only one of --attempts, --split, and --since-a and its like.")
    if run_b is None and not any(ways_to_cut):
        raise click.UsageError(
            "Give a second run, or choose two parts of this one with --attempts, --split, or "
            "--since-a, --until-a, --since-b and --until-b."
        )
    if html == "-" and as_json:
        raise click.UsageError("--html and --json cannot both go to standard output.")
    if split is not None:
        windows = [(None, split), (split, None)]

    first = _read(run_a)
    second = first if run_b in (None, run_a) else _read(str(run_b))
    names = [first.leader.run, second.leader.run]
    if second is not first and names[0] == names[1]:
        # A copied or imported run keeps its name, so only its directory tells it apart.
        names = [run_a, str(run_b)]
    if attempts:
        sides = list(map(_attempt_side, (first, second), names, attempts))
    else:
        sides = list(map(_window_side, (first, second), names, windows))
    comparison = compare(*sides)

    if html is not None:
        from recorders.report.html.comparison_page import render

        with output(html) as file:
            file.write(render(comparison).encode())
        if html == "-":
            return
    if as_json:
        print_json(comparison.to_dict())
    else:
        from rich.console import Console

        from recorders.report.terminal_comparison import print_comparison

        print_comparison(comparison, Console(), everything=everything)
    if html is not None:
        click.echo(f"Wrote {printable(html)}.", err=True)


def _read(run_dir: str) -> Run:
    with progress("Reading") as advance:
        return Run(run_dir).refresh(advance)


def _window_side(run: Run, name: str, window: _Window) -> Side:
    from recorders.analysis.compare import Side
    from recorders.analysis.step_profile import step_profile

    summary = run.summary(*window)
    if window != _WHOLE_RUN:
        if not summary.elapsed_seconds:
            raise JournalError(
                f"{printable(name)} has no time in that window. It ran from "
                f"{content.period(run.summary())}."
            )
        name = f"{name}, {content.period(summary)}"
    profile = run.answer(lambda own: step_profile(own.leader_ledger, *window))
    return Side(label=name, summary=summary, profile=profile)


def _attempt_side(run: Run, name: str, number: int) -> Side:
    attempts = run.summary().attempts
    if number > len(attempts):
        raise JournalError(
            f"{printable(name)} has no attempt {number}. It has "
            f"{formatting.count(len(attempts), 'attempt')}."
        )
    attempt = attempts[number - 1]
    side = _window_side(run, name, (attempt.start, attempt.end))
    # The window's edges are rounded, so it may touch the attempts on either side.
    summary = replace(side.summary, attempts=(attempt,))
    return replace(side, label=f"{name}, attempt {number}", summary=summary)
