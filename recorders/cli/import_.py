"""`recorders import`."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

import click

from recorders._text import printable
from recorders.cli._io import progress
from recorders.errors import JournalError
from recorders.interchange import importer
from recorders.interchange.event_table import RunEvents
from recorders.interchange.fields import shown_list
from recorders.journal.stores import open_store
from recorders.journal.stores.locations import last_part, run_location
from recorders.report.formatting import count
from recorders.runs.run import Run

#: With more events than this, the wait is long enough to announce.
_MANY_EVENTS = 200_000


class _Watched(io.FileIO):
    """A file that says how far it has been read."""

    def __init__(self, path: str, advance: Callable[[int, int], None]) -> None:
        super().__init__(path)
        self._advance = advance
        self._done = 0
        self._size = os.fstat(self.fileno()).st_size

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer) or 0
        self._done += size
        self._advance(self._done, self._size)
        return size


def _opened(paths: tuple[str, ...]) -> Iterator[tuple[str, IO[bytes]]]:
    for path in paths:
        if path == "-":
            yield importer.STANDARD_INPUT, sys.stdin.buffer
            continue
        with progress("Reading") as advance:
            try:
                file = io.BufferedReader(_Watched(path, advance))
            except OSError as error:
                raise JournalError(f"Cannot read {printable(path)}: {error.strerror}.") from error
            with file:
                yield path, file


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--into", metavar="RUN_DIR", required=True, help="The run to make or add to.")
@click.option("--run", "only_run", metavar="NAME", help="Take one of several runs in the file.")
@click.option(
    "--by-run", is_flag=True, help="Import many runs, each into a directory inside --into."
)
def command(files: tuple[str, ...], into: str, only_run: str | None, by_run: bool) -> None:
    """Add events from files to a run, or to many runs.

    FILE is JSON Lines, or the log of ml-goodput-measurement as `gcloud logging read --format=json`
    saves it; gzipped or not; - is standard input. Events that a run has already are skipped.

    With --by-run, a line's "run" says which run it belongs to. A file in which no line has one is
    a run of its own, named after the file.
    """
    # A directory that cannot be used is refused before a long read.
    open_store(into)
    with contextlib.closing(_opened(files)) as streams:  # type: ignore[type-var]
        parsed = importer.read(streams, only_run)
    if by_run:
        runs = importer.by_run(parsed)
        targets = {run_location(into, name): events for name, events in runs.items()}
        where = f"{count(len(targets), 'run')} in {printable(into)}"
    else:
        targets = {into: importer.as_one_run(parsed)}
        where = printable(into)
    total = sum(map(len, targets.values()))
    if sys.stderr.isatty() and total > _MANY_EVENTS:
        click.echo(f"Putting {total:,} events in order and writing them...", err=True)
    new = _write(targets)

    repeated = f"; {total - new:,} were already there" if total > new else ""
    click.echo(f"Imported {count(new, 'event')} into {where}{repeated}.")
    if parsed.skipped:
        click.echo(f"Skipped {count(parsed.skipped, 'record')} of other runs or kinds.", err=True)
    if parsed.ignored_fields:
        ignored = shown_list(parsed.ignored_fields)
        click.echo(f'Ignored the fields {ignored}. A loop\'s numbers go in "values".', err=True)


def _write(targets: dict[str, RunEvents]) -> int:
    """Adds the events to the runs at those locations, and returns how many were new."""
    writes = []
    new = 0
    for location, events in targets.items():
        run = Run(location).refresh()
        name = run.leader.run if run.processes else last_part(run.store.location)
        try:
            changes = importer.changes(events, run.processes, name)
        except JournalError as error:
            if len(targets) == 1:
                raise
            raise JournalError(f"In the run {printable(name)}: {error}") from None
        writes.append((run.store, changes.files))
        new += changes.new_events
    importer.commit(writes)
    return new
