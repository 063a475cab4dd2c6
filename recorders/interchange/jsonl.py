"""Our JSON Lines, out and in. docs/reports.md lists the fields.

An exported line also has `process` and `seq`. A process's first line has its `header`, and its last
may have `remains`. With those an import rebuilds the very journal; other lines are put in order by
their times.
"""

from __future__ import annotations

import json
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from recorders._encoding import NAME_KINDS, NO_STEP, THREAD_MASK, WITH_NOTES, clip
from recorders.analysis.timeline.dispatch import CAPACITY_KEYS
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.timeline import Timeline
from recorders.config.size_limits import MAX_DEPTH
from recorders.events import Entry, Event
from recorders.interchange import fields
from recorders.interchange.event_table import Exported, Facts, ParsedEvents, Remains, Shape
from recorders.interchange.json_stream import depth, plain
from recorders.interchange.timestamps import format_time
from recorders.journal import format, validate
from recorders.summary import strict_json

MAX_RANKS = 1 << 20
_PROCESS = re.compile("[0-9a-f]{1,16}-[0-9a-f]{1,64}")
#: Lines that agree on these, and on their metadata and the names of their values, share a shape.
_COMMON = (
    *("event", "name", "custom_badput_event_type", "thread", "process"),
    *("rank", "role", "host", "world_size", "run"),
)
#: Details that may stand beside `event`, as they are passed to `record()` and `call()`.
_LIFTED = ("seconds", "actor", "endpoint")
_FIELDS = frozenset(
    (
        *_COMMON,
        *_LIFTED,
        "time",
        "step",
        "values",
        "details",
        "metadata",
        "seq",
        "header",
        "remains",
    )
)
_CALLS = (Event.START_CALL, Event.END_CALL)
_DETAILED = frozenset((*_CALLS, *WITH_NOTES, Event.SECTION_TIME, Event.GAP))
#: Details that may be written in quotes, and how each is read.
_NUMERIC_DETAILS: dict[str, Callable[[Any, str], float]] = {
    **dict.fromkeys(("step", "code"), fields.whole),
    **dict.fromkeys(("seconds", *CAPACITY_KEYS), fields.number),
}
_dump = json.JSONEncoder(allow_nan=False, default=str).encode


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'"{json.dumps(value)}"'


def lines(timeline: Timeline, entries: Iterable[Entry]) -> Iterator[str]:
    """Yields one process's lines: strict JSON in ASCII, each ending in a newline."""
    header = timeline.header
    job = timeline.job
    remains = Remains.of(timeline)
    who = {"rank": job.rank, "host": job.host, "role": job.role, "run": job.run}
    shared = _dump({**who, "metadata": strict_json(job.metadata), "process": header.id})[1:-1]
    fixed = {"format": format.VERSION, **asdict(header)}
    del fixed["job"]["metadata"], fixed["ring_dir"]
    once = f', "header": {_dump(strict_json(fixed))}'
    line = ""
    for sequence, entry in enumerate(entries):
        if line:
            yield line + "}\n"
        line = f'{{"time": {format_time(entry.time_ns)}, "event": "{entry.event.name}"'
        if entry.step is not None:
            line += f', "step": {entry.step}'
        if entry.name is not None:
            line += f', "name": {_dump(entry.name)}'
        if entry.values:
            pairs = (f"{_dump(key)}: {_number(value)}" for key, value in entry.values.items())
            line += f', "values": {{{", ".join(pairs)}}}'
        if entry.details:
            line += f', "details": {_dump(strict_json(entry.details))}'
        line += f', {shared}, "thread": {entry.thread}, "seq": {sequence}{once}'
        once = ""
    if line:
        yield line + (f', "remains": {_dump(remains._asdict())}}}\n' if any(remains) else "}\n")


class _Route(NamedTuple):
    """Where lines of one shape go."""

    shape: int
    event: Event
    #: None for the lines of a run that is not wanted.
    append: Callable[[int], None] | None
    process: Exported | None


class LineReader:
    """Reads the lines of one file."""

    def __init__(self, parsed: ParsedEvents) -> None:
        self._parsed = parsed
        self._table = parsed.table
        self._routes: dict[tuple[object, ...], _Route] = {}
        #: The last line's, as parsed and as JSON.
        self._metadata: Any = None
        self._metadata_text = ""

    def read(self, line: dict[str, Any]) -> None:
        """Adds one line. Raises ValueError with the cause."""
        if not line.keys() <= _FIELDS:
            line = {key.strip().lower(): value for key, value in line.items()}
            self._parsed.ignored_fields.update(line.keys() - _FIELDS)
        get = line.get
        time = fields.time(get("time"))
        if (values := get("values")) is not None:
            values = _values(values)
        if (metadata := get("metadata")) != self._metadata:
            found = fields.mapping(metadata, "metadata")
            self._metadata = metadata
            self._metadata_text = json.dumps(plain(found)) if found else ""
        key = (self._metadata_text, "seq" in line, *map(get, _COMMON), *(values or ()))
        try:
            route = self._routes[key]
        except KeyError:
            route = self._routes[key] = self._route(line, values or ())
        except TypeError:
            route = self._route(line, values or ())
        if route.append is None:
            self._parsed.skipped += 1
            return
        step = get("step")
        if type(step) is not int or not NO_STEP < step < -NO_STEP:
            step = NO_STEP if fields.absent(step) else fields.whole(step, "step")
        row = self._table.add(time, route.shape, step, values.values() if values else ())
        route.append(row)
        if route.event in _DETAILED and (details := _details(route.event, line)):
            self._table.details[row] = details
        if route.process:
            _read_export_fields(route.process, line)

    def _route(self, line: dict[str, Any], keys: Iterable[str]) -> _Route:
        def whole(field: str, low: int, high: int) -> int:
            value = line.get(field)
            return 0 if fields.absent(value) else fields.whole(value, field, low, high)

        process = str(line.get("process"))
        exact = "seq" in line and _PROCESS.fullmatch(process)

        def text(field: str) -> str:
            return (fields.text if exact else fields.tidy)(line.get(field), field)

        event = fields.event(line.get("event"))
        name = clip(text("name") or text("custom_badput_event_type"))
        rank = whole("rank", 0, MAX_RANKS - 1)
        role = text("role")
        run = text("run")
        if depth(line.get("metadata")) > MAX_DEPTH:
            raise ValueError(f'the nesting of "metadata" is too deep: over {MAX_DEPTH} levels')
        facts = Facts(
            host=text("host"),
            world_size=whole("world_size", 1, MAX_RANKS),
            run=run,
            metadata=self._metadata_text,
        )
        shape = self._table.intern(
            Shape(
                event=event,
                name=name if name and event in NAME_KINDS else None,
                thread=whole("thread", 0, THREAD_MASK),
                keys=tuple(keys),
                facts=facts,
            )
        )
        if not self._parsed.wants(run):
            return _Route(shape=shape, event=event, append=None, process=None)
        events = self._parsed.events_of(run)
        if exact:
            exported = events.exported[role, rank, process]
            return _Route(shape=shape, event=event, append=exported.rows.append, process=exported)
        return _Route(
            shape=shape, event=event, append=events.loose[role, rank].append, process=None
        )


def _read_export_fields(process: Exported, line: dict[str, Any]) -> None:
    process.sequence.append(fields.whole(line["seq"], "seq", 0))
    if "header" in line:
        process.header = _header(line["header"], line["process"])
    if "remains" in line:
        found = fields.mapping(line["remains"], "remains")
        process.remains = Remains(
            stacks=str(found.get("stacks") or ""),
            salvaged=bool(found.get("salvaged")),
            derived=bool(found.get("derived")),
        )


def _values(given: Any) -> dict[str, float]:
    try:
        return {key: float(value) for key, value in given.items()}
    except (AttributeError, TypeError, ValueError, OverflowError):
        found = fields.mapping(given, "values").items()
        return {key: fields.number(value, key) for key, value in found if not fields.absent(value)}


def _header(data: Any, process: str) -> Header:
    data = {**plain(fields.mapping(data, "header")), "id": process}
    try:
        header = format.decode_header(json.dumps(data).encode(), "The export")
    except ValueError as error:
        raise ValueError(f'"header" is not as it was exported ({error})') from None
    fields.whole(header.job.world_size, "world_size", 1, MAX_RANKS)
    return header


def _details(event: Event, line: dict[str, Any]) -> dict[str, Any]:
    details: dict[str, Any] = plain(fields.mapping(line.get("details"), "details"))
    details.update((key, plain(line[key])) for key in _LIFTED if key in line)
    if event is Event.SECTION_TIME:
        return {"seconds": fields.seconds(details.get("seconds"), "seconds")}
    if event is Event.GAP:
        return {"events": fields.whole(details.get("events", 1), "events", 0)}
    if event in _CALLS:
        call = {key: fields.text(details.get(key), key) for key in ("actor", "endpoint")}
        # With no id, an end is paired with the start of the same name.
        number = details.get("id", zlib.crc32(repr(call).encode()))
        return {**call, "id": fields.whole(number, "id")}
    for key, convert in _NUMERIC_DETAILS.items():
        if isinstance(details.get(key), str):
            details[key] = convert(details[key], key)
    if not fields.absent(details.get("signal")):
        details["signal"] = fields.signal_name(details["signal"], "signal")
    if wrong := sorted(details.keys() - validate.details(details).keys()):
        key = wrong[0]
        raise ValueError(f"the detail {fields.shown(key)} cannot be {fields.shown(details[key])}")
    return details
