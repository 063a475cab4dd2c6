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
from recorders.interchange.fields import shown
from recorders.report.formatting import count
from recorders.runs.run import Run


class _Watched(io.FileIO):
    """A file that says how far it has been read."""

    def __init__(self, path: str, advance: Callable[[int, int], None]) -> None:
        super().__init__(path)
        self._advance, self._done, self._size = advance, 0, os.fstat(self.fileno()).st_size

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer) or 0
        self._done += size
        self._advance(self._done, self._size)
        return size


def _opened(paths: tuple[str, ...]) -> Iterator[tuple[str, IO[bytes]]]:
    for path in paths:
        if path == "-":
            yield "standard input", sys.stdin.buffer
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
def command(files: tuple[str, ...], into: str, only_run: str | None) -> None:
    """Add events from files to a run.

    FILE is JSON Lines, or the log of ml-goodput-measurement as `gcloud logging read --format=json`
    saves it; gzipped or not; - is standard input. Events that the run has already are skipped.
    """
    run = Run(into).refresh()
    with contextlib.closing(_opened(files)) as streams:  # type: ignore[type-var]
        haul = importer.read(streams, only_run)
    events = len(haul.table.times)
    name = run.leader.run if run.processes else run.store.location.rpartition("/")[2]
    if sys.stderr.isatty() and events > 200_000:
        click.echo(f"Putting {events:,} events in order and writing them...", err=True)
    journals, new = importer.journals(haul, run.processes, name)
    importer.commit(run.store, journals)
    repeated = f"; {events - new:,} were already there" if events > new else ""
    click.echo(f"Imported {count(new, 'event')} into {printable(into)}{repeated}.")
    if haul.skipped:
        click.echo(f"Skipped {count(haul.skipped, 'record')} of other runs or kinds.", err=True)
    if haul.ignored_fields:
        ignored = ", ".join(map(shown, sorted(haul.ignored_fields)[:10]))
        click.echo(f'Ignored the fields {ignored}. A loop\'s numbers go in "values".', err=True)
