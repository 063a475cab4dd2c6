"""`recorders report`. With `--json` it imports no library that draws, so that it starts fast."""

from __future__ import annotations

import json
import math
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from typing import Any

import click

from recorders._text import printable
from recorders.analysis.timeline.settings import Rates
from recorders.cli._io import output, progress
from recorders.errors import JournalError, RecordersError
from recorders.interchange.timestamps import parse_time
from recorders.runs.run import Run
from recorders.summary import Summary, strict_json

_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_AGE_PART = r"(\d{1,9}(?:\.\d+)?) ?(min|[smhdw]) ?"
_FOR_MFU = ("peak_flops", "flops_per_step", "flops_per_token")
_RATE_HELP = {
    "tokens_per_step": "Tokens in a step, over all ranks.",
    "samples_per_step": "Samples in a step, over all ranks.",
    "flops_per_step": "FLOPs in a step, over all ranks.",
    "flops_per_token": "FLOPs for each token, in place of --flops-per-step.",
    "peak_flops": "Peak FLOP/s of one accelerator, for MFU.",
    "accelerators_per_rank": "Accelerators that each rank drives.",
    "price_per_hour": "What the whole job costs an hour.",
    "price_per_accelerator_hour": "What one accelerator costs an hour.",
}


def _moment(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    age = text.strip().lower().removesuffix(" ago")
    if re.fullmatch(f"(?:{_AGE_PART})+", age):
        return time.time() - sum(float(n) * _UNITS[unit] for n, unit in re.findall(_AGE_PART, age))
    try:
        return time.time() if age == "now" else parse_time(text) / 1e9
    except ValueError as error:
        raise click.BadParameter(f"{text!r}: {error}. An age such as 24h works too.") from None


def _rate(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and 0 <= value < 1e30):
        raise click.BadParameter(f"{value} is not an amount. Give a number, zero or more.")
    return value


def _rate_options(function: Callable[..., None]) -> Callable[..., None]:
    for item in reversed(fields(Rates)):
        flag, words = "--" + item.name.replace("_", "-"), _RATE_HELP.get(item.name)
        function = click.option(flag, type=float, callback=_rate, metavar="N", help=words)(function)
    return function


@click.command("report")
@click.argument("run_dir")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--html", metavar="FILE", help="Write a page with charts that works offline.")
@click.option("--all", "everything", is_flag=True, help="Show every row, beyond one screen.")
@click.option("--group-by", metavar="KEY", help="Add runs up by this metadata key.")
@click.option(
    "--since", metavar="TIME", callback=_moment, help="RFC 3339, epoch seconds, or an age: 24h."
)
@click.option("--until", metavar="TIME", callback=_moment, help="As --since.")
@click.option(
    "--earlier",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Go back N among the runs that used this name.",
)
@_rate_options
def command(
    run_dir: str,
    as_json: bool,
    html: str | None,
    everything: bool,
    group_by: str | None,
    since: float | None,
    until: float | None,
    earlier: int,
    **rates: float | None,
) -> None:
    """Show where a run's time went, what broke, and what to change.

    RUN_DIR is DIR/RUN, a path or a gs:// or s3:// URL; the job may still be running. Given DIR,
    shows one row for each run in it.
    """
    if since is not None and until is not None and since >= until:
        raise click.UsageError("--since must be before --until.")
    if rates["price_per_hour"] is not None and rates["price_per_accelerator_hour"] is not None:
        raise click.UsageError("Give --price-per-hour or --price-per-accelerator-hour, not both.")
    if html is not None and (group_by is not None or (html == "-" and as_json)):
        raise click.UsageError("--html goes with neither --group-by nor, on stdout, --json.")

    def summarize(run: Run) -> Summary:
        if earlier and not next(iter(run.ranks.values())).accounts:
            raise JournalError(f"{run.store.location} has fewer than {earlier} earlier run(s).")
        return run.summary(since, until, **rates)

    with progress("Reading") as advance:
        run = Run(run_dir, earlier_runs=earlier).refresh(advance)
    if not run.processes:
        summaries, unreadable = _read_children(run, earlier, summarize)
        if html is not None and (summaries or unreadable):
            raise click.UsageError(f"--html shows one run. Give one of those in {run_dir}.")
        if summaries or unreadable:
            if since is not None or until is not None:
                summaries = [summary for summary in summaries if summary.elapsed_seconds]
            return _show_many(summaries, unreadable, group_by, as_json)
    summary = summarize(run)
    if summary.kept_steps and "mfu" not in summary.throughput and any(map(rates.get, _FOR_MFU)):
        click.echo(
            "No MFU: it takes --peak-flops and a step's FLOPs, from its `flops` value, "
            "--flops-per-step, or --flops-per-token and its tokens.",
            err=True,
        )
    if group_by is not None:
        return _show_many([summary], {}, group_by, as_json)
    if html is not None:
        from recorders.report.html.page import render

        with progress("Drawing") as advance, output(html) as file:
            file.write(render(run, summary, advance).encode())
        if html == "-":
            return None
    if as_json:
        _print_json(summary.to_dict())
    else:
        from rich.console import Console

        from recorders.report.terminal import print_report

        print_report(summary, Console(), everything=everything)
    if html is not None:
        click.echo(f"Wrote {printable(html)}.", err=True)
    return None


def _read_children(
    parent: Run, earlier: int, summarize: Callable[[Run], Summary]
) -> tuple[list[Summary], dict[str, str]]:
    """Their summaries, and why each that has none could not be read."""
    try:
        stores = parent.store.children()
    except OSError as error:
        raise JournalError(f"Cannot list {parent.store.location}: {error}") from error
    summaries, unreadable = {}, {}
    with progress("Reading runs") as advance:
        for done, store in enumerate(stores):
            try:
                run = Run(store, earlier_runs=earlier)
                if run.refresh(lambda *_, done=done: advance(done, len(stores))).processes:
                    summaries[store.location.rpartition("/")[2]] = summarize(run)
            except RecordersError as error:
                unreadable[store.location] = str(error)
            except Exception as error:
                # Even a fault of ours on one run must not hide the others.
                unreadable[store.location] = f"Cannot summarize {store.location}: {error!r}"
    # An imported or copied run keeps its name, so only its directory tells it from the original.
    names = Counter(summary.run for summary in summaries.values())
    return [
        replace(summary, run=directory) if names[summary.run] > 1 else summary
        for directory, summary in summaries.items()
    ], unreadable


def _show_many(
    summaries: list[Summary], unreadable: dict[str, str], key: str | None, as_json: bool
) -> None:
    from recorders.report.groups import group_by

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
        return _print_json({**listed, "unreadable": unreadable})
    from rich.console import Console

    from recorders.report.terminal import print_groups, print_runs

    if key is None:
        return print_runs(summaries, Console())
    return print_groups(key, groups, Console())


def _print_json(data: dict[str, Any]) -> None:
    click.echo(json.dumps(data, indent=2, allow_nan=False))
