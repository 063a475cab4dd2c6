"""A run's events as one Parquet table."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable
from typing import Any, BinaryIO

from recorders.analysis.timeline.timeline import Timeline
from recorders.errors import RecordersError
from recorders.events import Entry
from recorders.summary import strict_json

_GROUP_ROWS = 131072


def _json(value: Any) -> str:
    return json.dumps(strict_json(value), default=str)


def valid_text(text: str) -> str:
    """Returns the text as valid Unicode."""
    return text.encode(errors="replace").decode()


def import_pyarrow() -> tuple[Any, Any]:
    """Returns pyarrow and its Parquet module. Raises RecordersError if they are missing."""
    try:
        import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]
        import pyarrow.parquet as pq  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        raise RecordersError(
            f"Parquet needs pyarrow ({error}). In a clone of recorders, run: "
            'pip install ".[parquet]"'
        ) from error
    return pa, pq


def write_parquet(processes: Iterable[tuple[Timeline, Iterable[Entry]]], file: BinaryIO) -> None:
    """Writes each process's entries as rows. Raises RecordersError if pyarrow is missing."""
    pa, pq = import_pyarrow()
    text = pa.string()
    whole = pa.int64()
    schema = pa.schema(
        [
            # Spark and BigQuery do not read timestamps in nanoseconds.
            ("time", pa.timestamp("us", tz="UTC")),
            ("time_ns", whole),
            ("event", text),
            ("step", whole),
            ("name", text),
            ("values", pa.map_(text, pa.float64())),
            ("details", text),
            ("thread", whole),
            ("seq", whole),
            *[("run", text), ("role", text), ("rank", whole), ("world_size", whole)],
            *[("host", text), ("process", text), ("metadata", text)],
        ]
    )

    def rows(timeline: Timeline, entries: Iterable[Entry]) -> Iterable[tuple[object, ...]]:
        job = timeline.job
        who = (
            valid_text(job.run),
            valid_text(job.role),
            job.rank,
            job.world_size,
            valid_text(job.host),
        )
        shared = (*who, timeline.header.id, _json(job.metadata))
        for sequence, entry in enumerate(entries):
            yield (
                entry.time_ns // 1000,
                entry.time_ns,
                entry.event.name,
                entry.step,
                entry.name,
                [(valid_text(key), value) for key, value in entry.values.items()],
                _json(entry.details) if entry.details else None,
                entry.thread,
                sequence,
                *shared,
            )

    everything = itertools.chain.from_iterable(itertools.starmap(rows, processes))
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        while group := list(itertools.islice(everything, _GROUP_ROWS)):
            columns = zip(zip(*group, strict=True), schema.types, strict=True)
            writer.write_table(pa.table([pa.array(*column) for column in columns], schema=schema))
