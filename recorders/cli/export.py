"""`recorders export`."""

from __future__ import annotations

import contextlib
import gzip
import io
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

import click

from recorders.analysis.timeline.digested import DigestedTimeline
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.timeline import Timeline
from recorders.cli._io import output, progress
from recorders.events import Entry, Event
from recorders.interchange.jsonl import lines
from recorders.interchange.parquet import write_parquet
from recorders.interchange.perfetto import write_trace
from recorders.journal.dropped import is_dropped
from recorders.journal.processes import Process
from recorders.runs.run import Run


def _processes(
    run: Run, advance: Callable[[int, int], None]
) -> Iterator[tuple[Timeline, Iterator[Entry]]]:
    """Yields each process's timeline and entries, by role, rank and start."""
    total = sum(process.timeline.state.next for process in run.processes)
    done = 0
    dropped_events = 0
    missing_events = 0

    def counted(process: Process) -> Iterator[Entry]:
        nonlocal done, dropped_events, missing_events
        # Damage behind a digest is first met here, and so was not among the run's warnings.
        is_unchecked = isinstance(process.timeline, DigestedTimeline)
        for index, entry in enumerate(process.entries()):
            done += 1 + len(entry.values)
            if is_dropped(entry):
                dropped_events += entry.details["events"]
            elif is_unchecked and entry.event is Event.GAP:
                missing_events += entry.details.get("events", 0)
            if index % 4096 == 0:
                advance(done, total)
            yield entry

    def order(header: Header) -> tuple[object, ...]:
        return header.job.role, header.job.rank, header.start_ns + header.offset_ns, header.id

    for process in sorted(run.processes, key=lambda process: order(process.timeline.header)):
        yield process.timeline, counted(process)
    if missing_events:
        click.echo(
            f"Warning: {missing_events:,} of this run's events are missing, so the export has gaps "
            "in their place. `recorders report --read-all` says whether a journal is damaged.",
            err=True,
        )
    if dropped_events:
        click.echo(
            f"Warning: `recorders compact` has dropped {dropped_events:,} of this run's events, so "
            "the export has gaps in their place. `recorders report` still covers that time.",
            err=True,
        )


def _origin(run: Run) -> int:
    """Returns the epoch nanoseconds of the first event."""
    timelines = [process.timeline for process in run.processes if process.timeline.state.attempts]
    return min((t.state.attempts[0].start.time + t.header.offset_ns for t in timelines), default=0)


@click.command("export")
@click.argument("run_dir")
@click.option(
    "--format",
    "kind",
    type=click.Choice(["jsonl", "parquet", "trace"], case_sensitive=False),
    help="jsonl, unless FILE ends in .parquet.",
)
@click.option(
    "-o",
    "--output",
    "path",
    metavar="FILE",
    default="-",
    help="Standard output unless given. A name that ends in .gz is compressed.",
)
def command(run_dir: str, kind: str | None, path: str) -> None:
    """Write a run's events as JSON Lines, as Parquet, or as a trace for Perfetto."""
    kind = kind or ("parquet" if path.endswith(".parquet") else "jsonl")
    to_screen = path == "-" and sys.stdout.isatty()
    if kind == "parquet" and to_screen:
        raise click.UsageError("Parquet is not text. Give a file: --output events.parquet")
    with progress("Reading") as advance:
        run = Run(run_dir).refresh(advance)
    _ = run.leader
    for process in run.processes:
        for warning in process.warnings():
            click.echo(f"Warning: {warning}", err=True)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(output(path))
        if path.endswith(".gz"):
            packed = gzip.GzipFile("", "wb", 6, file)
            file = cast(BinaryIO, stack.enter_context(io.BufferedWriter(packed, 1 << 16)))
        advance = (lambda *_: None) if to_screen else stack.enter_context(progress("Writing"))
        processes = _processes(run, advance)
        if kind == "parquet":
            write_parquet(processes, file)
        elif kind == "trace":
            write_trace(processes, _origin(run), file)
        else:
            for timeline, entries in processes:
                file.writelines(line.encode() for line in lines(timeline, entries))
