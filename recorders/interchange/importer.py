"""Adds the events of JSON Lines, or of ml-goodput-measurement's log, to a run: all or none."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable, Sequence
from typing import IO

from recorders._encoding import NAME_CAPS, Batch
from recorders._text import printable
from recorders.errors import JournalError
from recorders.interchange import json_stream, merge, ml_goodput
from recorders.interchange.event_table import ParsedEvents, Table
from recorders.interchange.fields import shown
from recorders.interchange.jsonl import LineReader
from recorders.interchange.merge import Draft, Known
from recorders.journal import file_names, format
from recorders.journal.stores.base import Store
from recorders.journal.writer import journal_bytes


def _refusal(cause: object) -> JournalError:
    return JournalError(f"{printable(cause)}. Nothing was imported.")


def read(files: Iterable[tuple[str, IO[bytes]]], only_run: str | None = None) -> ParsedEvents:
    """Takes names for messages, and contents. Raises JournalError for the first bad line."""
    haul = ParsedEvents(only_run)
    ours, theirs = LineReader(haul), ml_goodput.GoodputReader(haul)
    names = []
    for name, stream in files:
        names.append(name)
        try:
            for number, line in json_stream.objects(stream):
                try:
                    (theirs if ml_goodput.recognises(line) else ours).read(line)
                except ValueError as error:
                    raise json_stream.BadLine(number, error) from None
        except (json_stream.BadLine, OSError) as error:
            raise _refusal(f"{name}, {error}") from None
    theirs.finish()
    if len(runs := sorted(haul.runs - {""})) > 1:
        listed = ", ".join(map(shown, runs[:10]))
        raise _refusal(f"These events are of {len(runs)} runs: {listed}. Choose one with --run")
    if not haul.table.times:
        wanted = "" if only_run is None else f" of the run {shown(only_run)}"
        raise _refusal(
            f"There are no events{wanted} in {', '.join(names)}. Give JSON Lines with `time` and "
            "`event`, or ml-goodput-measurement's log from `gcloud logging read --format=json`"
        )
    return haul


def _journal(table: Table, draft: Draft) -> bytes:
    header, rows, _ = draft
    who = f"Rank {header.job.rank}"
    if len({key for shape in table.shapes(rows) for key in shape.keys}) > NAME_CAPS["value"]:
        raise _refusal(f"{who} has over {NAME_CAPS['value']} different names among its values")
    frames = list(journal_bytes(header, table.entries(rows, header.offset_ns)))
    if max(map(len, frames)) > format.MAX_PAYLOAD:
        raise _refusal(f"{who} has over 16 MiB of details or metadata in one place")
    return b"".join(frames)


def journals(haul: ParsedEvents, known: Sequence[Known], run: str) -> tuple[dict[str, bytes], int]:
    """The files to write, empty for those to remove, and the count of events that are new."""
    try:
        plan = merge.plan(haul, known, run)
    except ValueError as error:
        raise _refusal(f"The lines are ambiguous: {error}") from None
    files = {}
    for draft in plan.write:
        stem = file_names.stem_of(draft.header)
        files[f"{stem}.journal"] = _journal(haul.table, draft)
        if draft.remains.stacks:
            files[f"{stem}.stacks"] = draft.remains.stacks.encode(errors="replace")
        if draft.remains.salvaged:
            # A tail, even an empty one, tells a reader that the process's last events are exact.
            files[f"{stem}.0.tail"] = format.encode_batch(Batch(0, b""))
    files.update((f"{file_names.stem_of(header)}.journal", b"") for header in plan.remove)
    return files, plan.new_events


def convert(data: bytes, run: str = "imported") -> dict[str, bytes]:
    """The journals that a file of either format gives in a new run. Raises only JournalError."""
    return journals(read([("the file", io.BytesIO(data))]), [], run)[0]


def _put(store: Store, name: str, data: bytes) -> None:
    if data:
        store.create(name, data)
    else:
        with contextlib.suppress(FileNotFoundError):
            store.delete(name)


def commit(store: Store, files: dict[str, bytes]) -> None:
    """Writes them all. If one fails, puts back what was there. Raises JournalError."""
    before: dict[str, bytes] = {}
    try:
        sizes = store.files()
        for name, data in files.items():
            before[name] = store.read(name, 0, sizes[name]) if sizes.get(name) else b""
            _put(store, name, data)
    except BaseException as error:
        for name, data in before.items():
            with contextlib.suppress(OSError):
                _put(store, name, data)
        if isinstance(error, OSError):
            raise _refusal(f"Cannot write to {store.location}: {error}") from error
        raise
