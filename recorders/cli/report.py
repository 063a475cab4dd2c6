"""`recorders report`. With `--json` it imports no library that draws, so that it starts fast."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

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
from recorders.cli._reading import open_reader, reading_options
from recorders.errors import JournalError
from recorders.journal.stores import open_store
from recorders.runs.directory import answer_for_each_run
from recorders.runs.period import Period
from recorders.runs.reader import LazyRun, Question, Reader
from recorders.runs.run import Run, no_journal_error
from recorders.summary import Summary, strict_json

if TYPE_CHECKING:
    from recorders.analysis.step_profile import StepProfile

_MFU_RATES = ("peak_flops", "flops_per_step", "flops_per_token")
#: With this many, the profile costs little beside the reading that it would need again later.
_MANY_PROCESSES = 256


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
@reading_options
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
    read_all: bool,
    no_cache: bool,
    worker_count: int | None,
    ray: str | None,
    **rates: float | None,
) -> None:
    """Show where a run's time went, what broke, and what to change.

    RUN_DIR is DIR/RUN, a path or a gs:// or s3:// URL; the job may still be running. Given DIR,
    shows one row for each run in it and in its folders.
    """
    check_window(since, until)
    if rates["price_per_hour"] is not None and rates["price_per_accelerator_hour"] is not None:
        raise click.UsageError("Give --price-per-hour or --price-per-accelerator-hour, not both.")
    if html is not None and (group_key is not None or (html == "-" and as_json)):
        raise click.UsageError("--html goes with neither --group-by nor, on stdout, --json.")

    period = Period(since=since, until=until, exclude=exclude, rates=rates)
    with open_reader(
        read_all=read_all,
        no_cache=no_cache,
        worker_count=worker_count,
        ray=ray,
        earlier_runs=earlier,
    ) as reader:
        with progress("Reading") as advance:
            source = reader.open(run_dir, advance)
            if html is None:
                summary, profile = _overview(source, period, not as_json and group_key is None)
                has_journal = summary is not None
            else:
                # A page's charts are drawn from the journals, so the cache cannot spare reading.
                summary = None
                has_journal = bool(source.run.processes)
        if not has_journal:
            summaries, unreadable = _read_children(reader, run_dir, period)
    if html is not None:
        if not has_journal:
            raise click.UsageError(f"--html shows one run. Give one of those in {run_dir}.")
        summary, profile = _write_page(source.run, period, html)
    if summary is None:
        if period.is_window:
            summaries = [summary for summary in summaries if summary.elapsed_seconds]
        return _show_many(summaries, unreadable, group_key, as_json)
    if summary.kept_steps and "mfu" not in summary.throughput and any(map(rates.get, _MFU_RATES)):
        click.echo(
            "No MFU: it takes --peak-flops and a step's FLOPs, from its `flops` value, "
            "--flops-per-step, or --flops-per-token and its tokens.",
            err=True,
        )
    if group_key is not None:
        return _show_many([summary], {}, group_key, as_json)
    if html == "-":
        return None
    if as_json:
        print_json(summary.to_dict())
    else:
        from rich.console import Console

        from recorders.report.terminal import print_report

        print_report(
            summary, Console(), everything=everything, profile=profile, is_window=period.is_window
        )
    if html is not None:
        click.echo(f"Wrote {printable(html)}.", err=True)
    return None


def _overview(
    source: LazyRun, period: Period, needs_profile: bool
) -> tuple[Summary | None, StepProfile | None]:
    """Return the summary, or None if there is no journal, and the profile if it is needed."""
    summary = source.answer(Question(reduce=_summary, period=period))
    # A large run's is cached even if it is not shown, for the next report in a terminal.
    if summary and (needs_profile or source.processes_read >= _MANY_PROCESSES):
        return summary, source.answer(Question(reduce=_profile, period=period))
    return summary, None


def _write_page(run: Run, period: Period, path: str) -> tuple[Summary, StepProfile | None]:
    """Write the run's page, and return what it shows."""
    from recorders.report.html.run_page import render

    def draw(run: Run) -> tuple[Summary, StepProfile | None, str]:
        summary = _summary(run, period)
        profile = _profile(run, period)
        page = render(run, summary, advance, profile=profile, is_window=period.is_window)
        return summary, profile, page

    with progress("Drawing") as advance, output(path) as file:
        summary, profile, page = run.answer(draw)
        file.write(page.encode())
    return summary, profile


def _profile(run: Run, period: Period) -> StepProfile | None:
    from recorders.analysis.step_profile import step_profile

    return step_profile(run.leader_ledger, period.since, period.until)


def _summary(run: Run, period: Period) -> Summary:
    if run.earlier_runs and not run.leader_ledger.attempts:
        raise JournalError(
            f"{run.store.location} has fewer than {run.earlier_runs} earlier run(s)."
        )
    return period.summary(run)


def _read_children(
    reader: Reader, directory: str, period: Period
) -> tuple[list[Summary], dict[str, str]]:
    """Return the summaries of the runs in a directory, and why each of the others has none.

    Raises:
        JournalError: The directory holds no run.
    """
    question = Question(reduce=_summary, period=period)
    with progress("Reading runs") as advance:
        summaries, unreadable = answer_for_each_run(
            reader, directory, question, advance, hidden_runs=True
        )
    if not summaries and not unreadable:
        raise no_journal_error(open_store(directory))
    # An imported or copied run keeps its name, so only its directory tells it from the original.
    # A run in a folder is shown with its path, which is what the next command needs.
    names = Counter(summary.run for summary in summaries.values())
    return [
        replace(summary, run=directory) if names[summary.run] > 1 or "/" in directory else summary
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
    if warned := [summary for summary in summaries if summary.warnings]:
        first = f"{printable(warned[0].run)}: {printable(warned[0].warnings[0])}"
        others = f" Of the other runs, {len(warned) - 1:,} had warnings too." if warned[1:] else ""
        click.echo(f"Warning: {first}{others}", err=True)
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
