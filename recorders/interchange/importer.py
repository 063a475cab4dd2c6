"""Adds the events of JSON Lines, or of ml-goodput-measurement's log, to runs: all or none."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, NamedTuple

from recorders._encoding import NAME_CAPS, Batch
from recorders._text import printable
from recorders.errors import ConfigError, JournalError
from recorders.interchange import json_stream, merge, ml_goodput
from recorders.interchange.event_table import ParsedEvents, RunEvents, Source, Table
from recorders.interchange.fields import shown, shown_list
from recorders.interchange.jsonl import LineReader
from recorders.interchange.merge import Draft, Known
from recorders.job.run_name import check_run_name
from recorders.journal import file_names, format
from recorders.journal.markers import marked_busy
from recorders.journal.stores.base import Store
from recorders.journal.writer import journal_bytes

#: What messages call the file `-`.
STANDARD_INPUT = "standard input"
_FILE_SUFFIX = re.compile(r"(\.(jsonl|ndjson|json|log|txt))?(\.gz)?\Z", re.IGNORECASE)


class Changes(NamedTuple):
    """What an import does to one run."""

    #: The files to write by name. One that is empty is removed.
    files: dict[str, bytes]
    new_events: int


def _refusal(cause: object) -> JournalError:
    return JournalError(f"{printable(cause)}. Nothing was imported.")


def read(files: Iterable[tuple[str, IO[bytes]]], only_run: str | None = None) -> ParsedEvents:
    """Parses files of either format. Raises JournalError for the first bad line.

    Args:
        files: Each file's name and content.
        only_run: Skip the lines that name another run than this.
    """
    parsed = ParsedEvents(only_run)
    for name, stream in files:
        parsed.files.append(name)
        reader = LineReader(parsed)
        try:
            for number, line in json_stream.objects(stream):
                try:
                    if ml_goodput.is_log_entry(line):
                        ml_goodput.read_entry(parsed, line)
                    else:
                        reader.read(line)
                except ValueError as error:
                    raise json_stream.BadLine(number, error) from None
        except (json_stream.BadLine, OSError) as error:
            raise _refusal(f"{name}, {error}") from None
    if not parsed.sources:
        wanted = "" if only_run is None else f" of the run {shown(only_run)}"
        raise _refusal(
            f"There are no events{wanted} in {', '.join(parsed.files)}. Give JSON Lines with "
            "`time` and `event`, or ml-goodput-measurement's log from "
            "`gcloud logging read --format=json`"
        )
    return parsed


def as_one_run(parsed: ParsedEvents) -> RunEvents:
    """Returns all events as those of one run. Raises JournalError if they name several."""
    # An export of a run that was renamed or merged may hold several names.
    names = {source.run for source, events in parsed.sources.items() if not events.exported}
    names.discard("")
    if len(names) > 1:
        raise _refusal(
            f"These events are of {len(names)} runs: {shown_list(names)}. Choose one with --run, "
            "or import them all with --by-run"
        )
    return _joined(parsed, list(parsed.sources))


def by_run(parsed: ParsedEvents) -> dict[str, RunEvents]:
    """Returns the events of each run by its name. Raises JournalError if a name is unclear.

    Lines that name no run belong to the one run that their file's other lines name, or else to a
    run that is named after the file.
    """
    named_in_file = defaultdict(set)
    for source in parsed.sources:
        if source.run:
            named_in_file[source.file].add(source.run)
    sources = defaultdict(list)
    for source in parsed.sources:
        name = source.run or _implied_run(parsed, source, named_in_file[source.file])
        try:
            check_run_name(name)
        except ConfigError:
            raise _refusal(
                f"The run {shown(name)} cannot be a directory's name. Import it alone, with --run "
                "and without --by-run"
            ) from None
        sources[name].append(source)
    return {name: _joined(parsed, sources[name]) for name in sorted(sources)}


def _implied_run(parsed: ParsedEvents, source: Source, named: set[str]) -> str:
    file = parsed.files[source.file]
    if len(named) > 1:
        raise _refusal(f'{file} holds the runs {shown_list(named)}, so each line needs its "run"')
    if named:
        return min(named)
    if parsed.only_run:
        return parsed.only_run
    if file == STANDARD_INPUT:
        raise _refusal(f'No line of {file} names its "run". Import it without --by-run')
    return _FILE_SUFFIX.sub("", os.path.basename(file))


def _joined(parsed: ParsedEvents, sources: Sequence[Source]) -> RunEvents:
    events = RunEvents(parsed.table)
    for source in sources:
        events.update(parsed.sources[source])
    ml_goodput.add_rows(events)
    return events


def changes(events: RunEvents, known: Sequence[Known], run: str) -> Changes:
    """Works out what to write, without any I/O. Raises JournalError.

    Args:
        events: The events to add.
        known: The processes that the run has already.
        run: The run's name, for lines that give none.
    """
    try:
        plan = merge.plan(events, known, run)
    except ValueError as error:
        raise _refusal(f"The lines are ambiguous: {error}") from None
    files = {}
    for draft in plan.write:
        header = draft.header
        files[file_names.journal_name(header)] = _journal(events.table, draft)
        if draft.remains.stacks:
            stacks = draft.remains.stacks.encode(errors="replace")
            files[file_names.stem_of(header) + file_names.STACKS] = stacks
        if draft.remains.salvaged:
            # A tail, even an empty one, tells a reader that the process's last events are exact.
            files[file_names.tail_name(header, 0)] = format.encode_batch(Batch(0, b""))
    for header in plan.remove:
        files[file_names.journal_name(header)] = b""
    return Changes(files=files, new_events=plan.new_events)


def _journal(table: Table, draft: Draft) -> bytes:
    header = draft.header
    who = f"Rank {header.job.rank}"
    value_names = {key for shape in table.shapes(draft.rows) for key in shape.keys}
    if len(value_names) > NAME_CAPS["value"]:
        raise _refusal(f"{who} has over {NAME_CAPS['value']} different names among its values")
    frames = list(journal_bytes(header, table.entries(draft.rows, header.offset_ns)))
    if max(map(len, frames)) > format.MAX_PAYLOAD:
        raise _refusal(f"{who} has over 16 MiB of details or metadata in one place")
    return b"".join(frames)


def convert(data: bytes, run: str = "imported") -> dict[str, bytes]:
    """Returns the journals that one file gives in a new run. Raises only JournalError."""
    return changes(as_one_run(read([("the file", io.BytesIO(data))])), [], run).files


def commit(runs: Iterable[tuple[Store, Mapping[str, bytes]]]) -> None:
    """Writes each run's files. If one write fails, undoes the others and raises JournalError."""
    undo: list[tuple[Store, str, bytes]] = []
    markers = contextlib.ExitStack()
    try:
        for store, files in runs:
            sizes = store.files()
            if files.keys() & sizes.keys():
                markers.enter_context(marked_busy(store, "import"))
                sizes = store.files()
            for name, data in files.items():
                before = store.read(name, 0, sizes[name]) if sizes.get(name) else b""
                undo.append((store, name, before))
                _put(store, name, data)
    except BaseException as error:
        for change in undo:
            with contextlib.suppress(OSError):
                _put(*change)
        if isinstance(error, OSError):
            raise _refusal(f"Cannot write to {store.location}: {error}") from error
        raise
    finally:
        markers.close()


def _put(store: Store, name: str, data: bytes) -> None:
    if data:
        store.create(name, data)
    else:
        with contextlib.suppress(FileNotFoundError):
            store.delete(name)
