"""A fleet's runs, attempts, incidents and host-hours as Parquet tables, joined by `run`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, BinaryIO

from recorders.analysis.fleet.facts import RunFacts
from recorders.analysis.fleet.totals import total_use
from recorders.interchange.parquet import import_pyarrow, valid_text

#: Each table's columns and their types. They are the same even when a table has no rows.
TABLES: Mapping[str, Mapping[str, str]] = {
    "runs": {
        "run": "text",
        "outcome": "text",
        "start_time": "time",
        "end_time": "time",
        "accelerator_hours": "number",
        "goodput": "number",
        "effective_goodput": "number",
        "labels": "map",
    },
    "attempts": {
        "run": "text",
        "number": "whole",
        "start_time": "time",
        "end_time": "time",
        "outcome": "text",
        "reason": "text",
        "job_id": "text",
        "accelerators": "number",
        "downtime_seconds": "number",
        "queue_seconds": "number",
    },
    "incidents": {
        "run": "text",
        "kind": "text",
        "time": "time",
        "root_cause": "text",
        "host": "text",
        "gpu": "text",
        "seconds": "number",
        "accelerator_hours": "number",
        "message": "text",
    },
    "host_hours": {
        "run": "text",
        "host": "text",
        "start_time": "time",
        "end_time": "time",
        "hours": "number",
    },
}
#: `end` is a reserved word in SQL.
_FIELD_BY_COLUMN = {"start_time": "start", "end_time": "end"}


def write_table(name: str, runs: Sequence[RunFacts], file: BinaryIO) -> None:
    """Writes one of `TABLES`. Raises RecordersError if pyarrow is missing."""
    arrow, parquet = import_pyarrow()
    types = {
        "text": arrow.string(),
        "whole": arrow.int64(),
        "number": arrow.float64(),
        # Spark and BigQuery do not read timestamps in nanoseconds.
        "time": arrow.timestamp("us", tz="UTC"),
        "map": arrow.map_(arrow.string(), arrow.string()),
    }
    rows = [{**row, "run": run.name} for run in runs for row in _rows(name, run)]
    columns = {}
    for column, kind in TABLES[name].items():
        values = [_stored(kind, row[_FIELD_BY_COLUMN.get(column, column)]) for row in rows]
        columns[column] = arrow.array(values, types[kind])
    parquet.write_table(arrow.table(columns), file)


def _rows(name: str, run: RunFacts) -> Iterator[Mapping[str, Any]]:
    if name == "runs":
        yield vars(run) | asdict(total_use(None, [(run, week) for week in run.weeks]))
    elif name == "attempts":
        yield from map(asdict, run.attempts)
    elif name == "incidents":
        yield from (asdict(loss) for loss in run.losses if loss.is_incident)
    else:
        yield from (asdict(use) | {"hours": (use.end - use.start) / 3600} for use in run.hosts)


def _stored(kind: str, value: Any) -> Any:
    if value is None:
        return None
    if kind == "time":
        return round(value * 1e6)
    if kind == "map":
        return [(valid_text(key), valid_text(text)) for key, text in value.items()]
    return valid_text(value) if kind == "text" else value
