"""Events in their stored form: the 24-byte record that the ring, journal and ledger share.

A record is three little-endian 64-bit integers: a time in nanoseconds, an argument and a tag.
The tag packs the event's code, a flag for a note, the number of a name and of a thread.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recorders.events import Entry, Event

RECORD = struct.Struct("<qqq")
_INTEGER = struct.Struct("<q")
_FLOAT = struct.Struct("<d")

#: Codes that are no events. A filler takes the place of a write that never finished. The other
#: two belong to the event that follows them: a named float, and a length in nanoseconds.
FILLER = 0
VALUE = 64
LENGTH = 65
CODE_MASK = 0x7F
#: The argument is the number of a note, which holds the event's details.
NOTED = 0x80
NAME_SHIFT = 8
NAME_MASK = 0xFFF
THREAD_SHIFT = 20
THREAD_MASK = 0x3FF

#: The argument of an event with no step. Steps lie strictly between this and its negative.
NO_STEP = -(2**62)
#: Parts an actor from its endpoint in a call's name.
CALL_SEPARATOR = "\x1f"
NAME_BYTES = 240
#: How many different names of each kind one process may use.
NAME_CAPS = {"phase": 256, "section": 256, "value": 512, "call": 512}
#: What a phase, section or call is named beyond its cap. Such a value is dropped instead.
OVERFLOW_NAME = "(too many names)"

NAME_KINDS = {
    Event.START_CUSTOM_BADPUT_EVENT: "phase",
    Event.END_CUSTOM_BADPUT_EVENT: "phase",
    Event.START_SECTION: "section",
    Event.END_SECTION: "section",
    Event.SECTION_TIME: "section",
    Event.START_CALL: "call",
    Event.END_CALL: "call",
}
_EVENTS = {event.value: event for event in Event}
_CALLS = (Event.START_CALL, Event.END_CALL)
#: The events whose details are stored.
WITH_NOTES = (
    Event.HEARTBEAT,
    Event.FAILURE,
    Event.EXIT,
    Event.STALL,
    Event.RECOVERY,
    Event.WARNING,
    Event.CAPACITY,
)

#: A value that was read after its event: the event's time, thread and step; a name; a number.
LateValue = tuple[int, int, int, str, float]


@dataclass(frozen=True, slots=True)
class Batch:
    """Consecutive records of one process, with the names and notes that they introduce."""

    #: The sequence number of the first record. A process counts from zero, so a number that is
    #: skipped is a record lost, and one that comes again is a copy.
    first: int
    records: bytes
    names: Mapping[int, str] = field(default_factory=dict)
    notes: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    late: Sequence[LateValue] = ()

    def __len__(self) -> int:
        return len(self.records) // RECORD.size

    def since(self, sequence: int) -> bytes:
        """Returns the records from that sequence number on."""
        return self.records[max(0, sequence - self.first) * RECORD.size :]


def any_top_bit(records: bytes, byte: int) -> bool:
    """Says whether that byte of any record has its top bit set, without a loop in Python."""
    return not records[byte :: RECORD.size].isascii()


def float_bits(value: float) -> int:
    """Returns the integer that has the same 64 bits."""
    bits: int = _INTEGER.unpack(_FLOAT.pack(value))[0]
    return bits


def bits_float(bits: int) -> float:
    """Returns the float that has the same 64 bits."""
    value: float = _FLOAT.unpack(_INTEGER.pack(bits))[0]
    return value


def clip(text: str, size: int = NAME_BYTES) -> str:
    """Returns the text as valid Unicode of at most that many UTF-8 bytes."""
    return text[:size].encode(errors="replace")[:size].decode(errors="ignore")


def call_name(actor: str, endpoint: str) -> str:
    """Returns the one name that a call is stored under."""
    half = NAME_BYTES // 2 - 1
    return CALL_SEPARATOR.join(
        clip(part, half).replace(CALL_SEPARATOR, " ") for part in (actor, endpoint)
    )


def name_in(tag: int, names: Mapping[int, str]) -> str | None:
    """Returns the name that a tag refers to, if it refers to one."""
    number = tag >> NAME_SHIFT & NAME_MASK
    # A name is unknown only when the part of the journal that introduced it is damaged.
    return names.get(number, f"unknown-{number}") if number else None


class Names:
    """Numbers the names of one process. It takes no lock, so signal handlers may use it."""

    def __init__(self, announce: Callable[[int, str], None], full: Callable[[str], None]) -> None:
        self._announce = announce
        self._full = full
        #: By kind and name.
        self.numbers: dict[str, dict[str, int]] = {kind: {} for kind in NAME_CAPS}
        self._counter = itertools.count(1)
        self._overflow = 0

    def number(self, kind: str, name: str) -> int:
        """Returns the name's number; beyond the cap, that of `OVERFLOW_NAME`, or 0 for a value."""
        known = self.numbers[kind]
        if number := known.get(name):
            return number
        if len(known) < NAME_CAPS[kind]:
            return known.setdefault(name, self._add(clip(name)))
        self._full(kind)
        if kind == "value":
            return 0
        self._overflow = self._overflow or self._add(OVERFLOW_NAME)
        return self._overflow

    def _add(self, name: str) -> int:
        number = next(self._counter)
        self._announce(number, name)
        return number


class Decoder:
    """Turns one process's batches, in order, into entries."""

    def __init__(
        self,
        offset_ns: int,
        metadata: Mapping[str, Any],
        names: Mapping[int, str] | None = None,
        start: int = 0,
    ) -> None:
        self._offset = offset_ns
        self._metadata = metadata
        self._names = dict(names or {})
        self._next = start

    def entries(self, batch: Batch) -> Iterator[Entry]:
        """Yields the batch's new entries, after a `GAP` if records before it were lost."""
        self._names.update(batch.names)
        lost = batch.first - self._next
        records = batch.since(self._next)
        self._next = max(self._next, batch.first + len(batch))
        late: dict[tuple[int, int, int], dict[str, float]] = {}
        for time, thread, step, key, number in batch.late:
            late.setdefault((time, thread, step), {})[key] = number

        values: dict[str, float] = {}
        details: dict[str, Any] = {}
        for time, arg, tag in RECORD.iter_unpack(records):
            code = tag & CODE_MASK
            name = name_in(tag, self._names)
            if lost > 0 and code != FILLER:
                yield self._entry(Event.GAP, time, NO_STEP, None, {}, {"events": lost}, 0)
                lost = 0
            if code == VALUE:
                values[name or ""] = bits_float(arg)
                continue
            if code == LENGTH:
                details["seconds"] = arg / 1e9
                continue
            if event := _EVENTS.get(code):
                thread = tag >> THREAD_SHIFT & THREAD_MASK
                if tag & NOTED:
                    details = dict(batch.notes.get(arg, {}))
                    arg = NO_STEP
                elif event in _CALLS:
                    actor, _, endpoint = (name or "").partition(CALL_SEPARATOR)
                    details = {"actor": actor, "endpoint": endpoint, "id": arg}
                    name = None
                    arg = NO_STEP
                elif event is Event.GAP:
                    details = {"events": arg}
                    arg = NO_STEP
                if late:
                    values.update(late.pop((time, thread, arg), {}))
                yield self._entry(event, time, arg, name, values, details, thread)
            values = {}
            details = {}
        for (time, thread, step), values in late.items():
            yield self._entry(Event.VALUES, time, step, None, values, {}, thread)

    def _entry(
        self,
        event: Event,
        time: int,
        arg: int,
        name: str | None,
        values: Mapping[str, float],
        details: Mapping[str, Any],
        thread: int,
    ) -> Entry:
        step = None if arg == NO_STEP else arg
        return Entry(
            event, time + self._offset, step, name, values, details, thread, self._metadata
        )


def encode(entries: Iterable[Entry], size: int = 4096) -> Iterator[Batch]:
    """Yields batches of about `size` records. It is the inverse of `Decoder` with no offset."""
    fresh: dict[int, str] = {}
    notes: dict[int, Mapping[str, Any]] = {}
    names = Names(fresh.__setitem__, lambda kind: None)
    records: list[bytes] = []
    first = 0
    for entry in entries:
        event = entry.event
        time = entry.time_ns
        details = entry.details
        thread = min(entry.thread, THREAD_MASK) << THREAD_SHIFT
        for key, value in entry.values.items():
            if number := names.number("value", key):
                tag = VALUE | number << NAME_SHIFT | thread
                records.append(RECORD.pack(time, float_bits(value), tag))
        tag = event.value | thread
        name = entry.name
        arg = NO_STEP if entry.step is None else entry.step
        if event in _CALLS:
            name = call_name(str(details.get("actor", "")), str(details.get("endpoint", "")))
            arg = int(details.get("id", 0))
        elif event is Event.SECTION_TIME:
            records.append(RECORD.pack(time, round(details.get("seconds", 0) * 1e9), LENGTH))
        elif event is Event.GAP:
            arg = int(details.get("events", 1))
        elif details and event in WITH_NOTES:
            arg = first + len(records)
            tag |= NOTED
            notes[arg] = details
        if name is not None and event in NAME_KINDS:
            tag |= names.number(NAME_KINDS[event], name) << NAME_SHIFT
        records.append(RECORD.pack(time, arg, tag))
        if len(records) >= size:
            yield Batch(first, b"".join(records), dict(fresh), notes)
            first += len(records)
            records = []
            notes = {}
            fresh.clear()
    if records:
        yield Batch(first, b"".join(records), dict(fresh), notes)
