"""`recorders fleet`: all the runs in a directory, added up."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

import click

from recorders._text import printable
from recorders.analysis.fleet.facts import RunFacts
from recorders.analysis.fleet.totals import Fleet, add_up_fleet
from recorders.analysis.timeline.dropped import ESTIMATED_WARNING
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
from recorders.runs.directory import answer_for_each_run
from recorders.runs.fleet import facts_of_each_run
from recorders.runs.period import Period
from recorders.runs.reader import Question


@click.command("fleet")
@click.argument("directory", metavar="DIR")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--html", metavar="FILE", help="Write a page that works offline.")
@click.option(
    "--parquet", metavar="DIR", help="Write tables of runs, attempts, incidents and host-hours."
)
@click.option(
    "--suspects", is_flag=True, help="Print only the suspect hosts, for sbatch --exclude."
)
@click.option("--all", "everything", is_flag=True, help="Show every row.")
@click.option(
    "--group-by",
    "keys",
    metavar="KEY",
    multiple=True,
    help="A metadata key, or slurm.user, slurm.account, slurm.partition or slurm.job_name. "
    "May be repeated.",
)
@time_option("--since", "RFC 3339, epoch seconds, or an age: 7d.")
@time_option("--until", "As --since.")
@exclude_option
@reading_options
@rate_options
def command(
    directory: str,
    as_json: bool,
    html: str | None,
    parquet: str | None,
    suspects: bool,
    everything: bool,
    keys: tuple[str, ...],
    since: float | None,
    until: float | None,
    exclude: Sequence[tuple[float, float]],
    read_all: bool,
    no_cache: bool,
    worker_count: int | None,
    ray: str | None,
    **rates: float | None,
) -> None:
    """Show what cost a cluster the most accelerator-hours, and which hosts to drain.

    DIR holds the runs, as the jobs' `dir` does. It is a path or a gs:// or s3:// URL.
    """
    check_window(since, until)
    if [as_json, suspects, html == "-"].count(True) > 1:
        raise click.UsageError("Only one of --json, --suspects and --html - can print at a time.")
    period = Period(since=since, until=until, exclude=exclude, rates=rates)
    question = Question(reduce=facts_of_each_run, period=period)
    with (
        open_reader(
            read_all=read_all, no_cache=no_cache, worker_count=worker_count, ray=ray
        ) as reader,
        progress("Reading runs") as advance,
    ):
        facts, unreadable = answer_for_each_run(reader, directory, question, advance)
    for message in unreadable.values():
        click.echo(f"Left out: {printable(message)}", err=True)
    if not facts:
        raise JournalError(
            f"No run in {printable(directory)} could be read. Give the directory that holds the "
            "runs, which is `runs` unless the jobs set `dir`."
        )
    runs = [
        replace(run, name=f"{name} (earlier {earlier})" if earlier else name)
        for name, runs_of_name in facts.items()
        for earlier, run in runs_of_name.items()
    ]
    for run in runs:
        if run.is_estimated:
            click.echo(f"Warning: {printable(run.name)}: {ESTIMATED_WARNING}", err=True)
    fleet = add_up_fleet(runs, keys)
    if parquet is not None:
        _write_tables(runs, parquet)
    if html is not None:
        from recorders.report.html.fleet_page import render

        with output(html) as file:
            file.write(render(fleet, unreadable.values()).encode())
    if suspects:
        click.echo(printable(",".join(machine.host for machine in fleet.hosts if machine.suspect)))
    elif as_json:
        print_json({**fleet.to_dict(), "unreadable": unreadable})
    elif html != "-":
        _print(fleet, everything)
    for path in filter(None, (parquet, html != "-" and html)):
        click.echo(f"Wrote {printable(path)}.", err=True)


def _write_tables(runs: Sequence[RunFacts], directory: str) -> None:
    from recorders.interchange.fleet_tables import TABLES, write_table

    for name in TABLES:
        with output(os.path.join(directory, f"{name}.parquet")) as file:
            write_table(name, runs, file)


def _print(fleet: Fleet, everything: bool) -> None:
    from rich.console import Console

    from recorders.report.fleet import print_fleet

    print_fleet(fleet, Console(), everything=everything)
