"""The bytes of a journal: checksummed frames that hold a header, batches and rollups.

docs/journal.md describes the format. Every released version must stay readable.
"""

from __future__ import annotations

import json
import struct
import zlib
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any, NamedTuple, TypeVar

from recorders._encoding import NOTED, RECORD, Batch
from recorders.analysis.timeline.dispatch import Note
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.rollup import Part, Rollup
from recorders.analysis.timeline.settings import Rates, StallLimits
from recorders.analysis.timeline.state import Totals
from recorders.errors import JournalError
from recorders.events import Event
from recorders.job.model import Job
from recorders.journal import validate
from recorders.journal.file_names import behind_name as behind_name
from recorders.journal.file_names import new_id as new_id
from recorders.journal.file_names import prefix_of as prefix_of
from recorders.journal.file_names import stem_of as stem_of

VERSION = 1
#: Rollups are derived from the records. A reader ignores those of another version and replays the
#: records, so raise this whenever the meter's state or its arithmetic changes.
ROLLUP_VERSION = 1

MAGIC = b"\xabRJ"
HEADER, BATCH, ROLLUP = MAGIC + b"H", MAGIC + b"B", MAGIC + b"R"
MAX_PAYLOAD = 16 << 20
#: Kind, the payload's length and CRC-32, and the CRC-32 of those twelve bytes.
_FRAME = struct.Struct("<4sIII")
#: The first sequence number, and the length of the JSON before the records.
_BATCH = struct.Struct("<qI")
#: The version, the CRC-32 of the frames it stands for, and the lengths of the index and state.
_ROLLUP = struct.Struct("<IIII")

_T = TypeVar("_T")


class Frame(NamedTuple):
    kind: bytes
    payload: bytes
    start: int
    end: int


def frame(kind: bytes, payload: bytes) -> bytes:
    front = _FRAME.pack(kind, len(payload), zlib.crc32(payload), 0)[:12]
    return front + zlib.crc32(front).to_bytes(4, "little") + payload


def _is_front(data: bytes, start: int) -> bool:
    check = data[start + 12 : start + _FRAME.size]
    return check == zlib.crc32(data[start : start + 12]).to_bytes(4, "little")


def frame_at(data: bytes, start: int) -> Frame | None:
    """The frame that starts there, if it is whole and intact."""
    if not _is_front(data, start):
        return None
    kind, length, check, _ = _FRAME.unpack_from(data, start)
    end = start + _FRAME.size + length
    if end > len(data):
        return None
    # No payload holds another frame's front. Without this rule, a file of nothing but fronts would
    # have each byte checksummed once for each of them.
    inner = start + _FRAME.size - 1
    while (inner := data.find(MAGIC, inner + 1, end)) >= 0:
        if _is_front(data, inner):
            return None
    payload = data[end - length : end]
    return Frame(kind, payload, start, end) if zlib.crc32(payload) == check else None


def next_frame(data: bytes, start: int, kind: bytes = MAGIC) -> Frame | None:
    """The first intact frame from there on, whatever lies before it."""
    while (start := data.find(kind, start)) >= 0:
        if found := frame_at(data, start):
            return found
        start += 1
    return None


def frames(data: bytes) -> Iterator[Frame]:
    found = next_frame(data, 0)
    while found:
        yield found
        found = next_frame(data, found.end)


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=str).encode()


# Payloads. Each decoder raises ValueError for one that is malformed.


def encode_header(header: Header) -> bytes:
    return frame(HEADER, _json({"format": VERSION, **asdict(header)}))


def decode_header(payload: bytes, where: str) -> Header:
    """Raises JournalError for a journal of a later version."""
    data = _mapping(_load(payload))
    if isinstance(version := data.get("format"), int) and version > VERSION:
        raise JournalError(
            f"{where} has journal format {version}, and this release reads formats up to "
            f"{VERSION}. Upgrade recorders to read it."
        )
    limits = _build(StallLimits(), data.get("limits"))
    if not all(map(_amount, [limits.stall_after_seconds, *limits.stall_limits.values()])):
        raise ValueError("bad limits")
    header = _build(
        Header("", Job("")),
        data,
        job=_build(Job(""), data.get("job")),
        limits=limits,
        rates=_build(Rates(), data.get("rates")),
        window_seconds=tuple(x for x in _list(data.get("window_seconds")) if _amount(x)),
    )
    return validate.header(header)


def _load(data: bytes) -> Any:
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("nested too deep") from None


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value


def _list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError("not a list")
    return value


def _amount(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1e30


def _build(default: _T, data: Any, **given: Any) -> _T:
    """A dataclass like `default`, from the keys that it knows, each of its default's type."""
    values = {}
    for item in fields(default):  # type: ignore[arg-type]
        usual = getattr(default, item.name)
        value = given.get(item.name, _mapping(data).get(item.name, usual))
        value = tuple(value) if isinstance(value, list) else value
        if usual is None or isinstance(usual, float):
            fits = value is usual or _amount(value)
        else:
            fits = isinstance(value, type(usual)) and not (
                type(value) is int and abs(value) > 2**63
            )
        if not fits:
            raise ValueError(f"bad {item.name}")
        values[item.name] = value
    return type(default)(**values)


def encode_batch(batch: Batch) -> bytes:
    extras = {"names": batch.names, "notes": batch.notes, "late": batch.late}
    text = (
        _json({key: value for key, value in extras.items() if value})
        if any(extras.values())
        else b""
    )
    return frame(BATCH, _BATCH.pack(batch.first, len(text)) + text + batch.records)


def decode_batch(payload: bytes) -> Batch:
    try:
        first, length = _BATCH.unpack_from(payload)
        records = payload[_BATCH.size + length :]
        validate.records(first, records)
        if not length:
            return Batch(first, records)
        extras = _mapping(_load(payload[_BATCH.size : _BATCH.size + length]))
        return Batch(
            first,
            records,
            validate.names(_mapping(extras.get("names", {}))),
            {int(key): validate.details(n) for key, n in _mapping(extras.get("notes", {})).items()},
            [validate.late_value(item) for item in _list(extras.get("late", []))],
        )
    except (struct.error, TypeError, OverflowError) as error:
        raise ValueError("not a batch") from error


def loose_batch(
    first: int, records: bytes, names: Mapping[int, str], notes: Mapping[int, bytes]
) -> Batch:
    """A batch from what a ring holds. Raises ValueError."""
    validate.records(first, records)
    details = {number: validate.details(_load(note)) for number, note in notes.items()}
    # A ring keeps few notes. Without its own, a failure that was survived would read as fatal.
    if not records[16 :: RECORD.size].isascii():
        for _, number, tag in RECORD.iter_unpack(records):
            if tag & 0xFF == NOTED | Event.FAILURE.value:
                details.setdefault(number, {"fatal": False})
    return Batch(first, records, validate.names(names), details)


def encode_rollup(rollup: Rollup, covered: int) -> bytes:
    """`covered` is the CRC-32 of the frames since the last rollup or the header."""
    counts = {name: len(part.rows) for name, part in rollup.parts.items()}
    lengths = (len(rollup.owns), len(rollup.jumps), counts)
    index = _json([rollup.before, rollup.after, rollup.mark, rollup.notes, *lengths])
    columns = [rollup.owns, rollup.jumps, *(c for part in rollup.parts.values() for c in part)]
    front = _ROLLUP.pack(ROLLUP_VERSION, covered, len(index), len(rollup.state))
    payload = b"".join([front, index, rollup.state, *(column.tobytes() for column in columns)])
    return frame(ROLLUP, payload) if len(payload) <= MAX_PAYLOAD else b""


def decode_rollup(payload: bytes) -> tuple[Rollup, int]:
    position = _ROLLUP.size

    def take(size: int) -> bytes:
        nonlocal position
        position += size
        if size < 0 or position > len(payload):
            raise ValueError("too short")
        return payload[position - size : position]

    try:
        version, covered, index_size, state_size = _ROLLUP.unpack_from(payload)
        if version != ROLLUP_VERSION:
            raise ValueError("another version")
        before, after, mark, notes, rows, breaks, counts = _load(take(index_size))
        state = take(state_size)
        owns, jumps = array("q", take(8 * rows)), array("q", take(8 * breaks))
        parts: Mapping[str, Part] = {
            name: Part(array("i", take(4 * count)), array("f", take(4 * count)))
            for name, count in counts.items()
        }
        notes = [Note(*note) for note in notes]
        rollup = Rollup(
            tuple(before), tuple(after), Totals(*mark), notes, owns, jumps, dict(parts), state
        )
    except (struct.error, TypeError, AttributeError) as error:
        raise ValueError("not a rollup") from error
    return validate.rollup(rollup), covered
