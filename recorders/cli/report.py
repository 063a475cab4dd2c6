"""`recorders report`. With `--json` it imports no library that draws, so that it starts fast."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import click

from recorders._text import printable
from recorders.analysis.groups import group_by
from recorders.cli._io import output, progress
from recorders.cli._options import (
    check_window,
    exclude_option,
    print_json,
    rate_options,
    time_option,
)
from recorders.errors import JournalError
from recorders.runs.directory import read_each_run
from recorders.runs.run import Run
from recorders.summary import Summary, strict_json

_MFU_RATES = ("peak_flops", "flops_per_step", "flops_per_token")


@click.command("report")
@click.argument("run_dir")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--html", metavar="FILE", help="Write a page with charts that works offline.")
@click.option("--all", "everything", is_flag=True, help="Show every row, beyond one screen.")
@click.option("--group-by", "group_key", metavar="KEY", help="Add runs up by this metadata key.")
@time_option("--since", "RFC 3339, epoch seconds, or an age: 24h.")
@time_option("--until", "As --since.")
@click.option(
    "--earlier",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Go back N among the runs that used this name.",
)
@exclude_option
@rate_options
def command(
    run_dir: str,
    as_json: bool,
    html: str | None,
    everything: bool,
    group_key: str | None,
    since: float | None,
    until: float | None,
    earlier: int,
    exclude: list[tuple[float, float]],
    **rates: float | None,
) -> None:
    """Show where a run's time went, what broke, and what to change.

    RUN_DIR is DIR/RUN, a path or a gs:// or s3:// URL; the job may still be running. Given DIR,
    shows one row for each run in it.
    """
    check_window(since, until)
    is_window = since is not None or until is not None
    if rates["price_per_hour"] is not None and rates["price_per_accelerator_hour"] is not None:
        raise click.UsageError("Give --price-per-hour or --price-per-accelerator-hour, not both.")
    if html is not None and (group_key is not None or (html == "-" and as_json)):
        raise click.UsageError("--html goes with neither --group-by nor, on stdout, --json.")

    def summarize(run: Run) -> Summary:
        if earlier and not run.leader_ledger.attempts:
            raise JournalError(f"{run.store.location} has fewer than {earlier} earlier run(s).")
        return run.summary(since, until, exclude=exclude, **rates)

    with progress("Reading") as advance:
        run = Run(run_dir, earlier_runs=earlier).refresh(advance)
    if not run.processes:
        summaries, unreadable = _read_children(run, earlier, summarize)
        if html is not None and (summaries or unreadable):
            raise click.UsageError(f"--html shows one run. Give one of those in {run_dir}.")
        if summaries or unreadable:
            if is_window:
                summaries = [summary for summary in summaries if summary.elapsed_seconds]
            return _show_many(summaries, unreadable, group_key, as_json)
    summary = summarize(run)
    if summary.kept_steps and "mfu" not in summary.throughput and any(map(rates.get, _MFU_RATES)):
        click.echo(
            "No MFU: it takes --peak-flops and a step's FLOPs, from its `flops` value, "
            "--flops-per-step, or --flops-per-token and its tokens.",
            err=True,
        )
    if group_key is not None:
        return _show_many([summary], {}, group_key, as_json)
    if as_json and html is None:
        return print_json(summary.to_dict())

    from recorders.analysis.step_profile import step_profile

    profile = step_profile(run.leader_ledger, since, until)
    if html is not None:
        from recorders.report.html.run_page import render

        with progress("Drawing") as advance, output(html) as file:
            file.write(render(run, summary, advance, profile=profile, is_window=is_window).encode())
        if html == "-":
            return None
    if as_json:
        print_json(summary.to_dict())
    else:
        from rich.console import Console

        from recorders.report.terminal import print_report

        print_report(
            summary, Console(), everything=everything, profile=profile, is_window=is_window
        )
    if html is not None:
        click.echo(f"Wrote {printable(html)}.", err=True)
    return None


def _read_children(
    parent: Run, earlier: int, summarize: Callable[[Run], Summary]
) -> tuple[list[Summary], dict[str, str]]:
    """Return the summaries of the runs in a directory, and why each of the others has none."""
    with progress("Reading runs") as advance:
        summaries, unreadable = read_each_run(
            parent.store.location, summarize, advance, earlier_runs=earlier
        )
    # An imported or copied run keeps its name, so only its directory tells it from the original.
    names = Counter(summary.run for summary in summaries.values())
    return [
        replace(summary, run=directory) if names[summary.run] > 1 else summary
        for directory, summary in summaries.items()
    ], unreadable


def _show_many(
    summaries: list[Summary], unreadable: dict[str, str], key: str | None, as_json: bool
) -> None:
    """Print a row for each run, or for each value of the metadata key."""
    for message in unreadable.values():
        click.echo(f"Left out: {printable(message)}", err=True)
    if unreadable and not summaries:
        raise JournalError("No run could be read.")
    groups = [] if key is None else group_by(summaries, key)
    if as_json:
        listed: dict[str, Any] = (
            {"runs": [summary.to_dict() for summary in summaries]}
            if key is None
            else {"group_by": key, "groups": strict_json([asdict(group) for group in groups])}
        )
        return print_json({**listed, "unreadable": unreadable})
    from rich.console import Console

    from recorders.report.terminal_runs import print_groups, print_runs

    if key is None:
        return print_runs(summaries, Console())
    return print_groups(key, groups, Console())
