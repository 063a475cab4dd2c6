"""The bytes of a journal: checksummed frames that hold a header, batches and rollups.

docs/journal.md describes the format. Every released version must stay readable.
"""

from __future__ import annotations

import json
import struct
import zlib
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from recorders._encoding import NOTED, RECORD, Batch, any_top_bit
from recorders.analysis.timeline.dispatch import Note
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.rollup import Part, Rollup
from recorders.analysis.timeline.state import Totals
from recorders.errors import JournalError
from recorders.events import Event
from recorders.journal import validate
from recorders.journal.annotations import from_json

#: What jobs write, and the format of a compacted journal, which `compacted/` reads and writes.
VERSION = 1
COMPACTED_VERSION = 2
#: Rollups are derived from the records. A reader ignores those of another version and replays the
#: records, so raise this whenever a rollup's layout changes. Its state has a revision of its own.
ROLLUP_VERSION = 1

MAGIC = b"\xabRJ"
HEADER = MAGIC + b"H"
BATCH = MAGIC + b"B"
ROLLUP = MAGIC + b"R"
DROPPED = MAGIC + b"D"
MAX_PAYLOAD = 16 << 20
#: Kind, the payload's length and CRC-32, and the CRC-32 of those twelve bytes.
_FRAME = struct.Struct("<4sIII")
#: The first sequence number, and the length of the JSON before the records.
_BATCH = struct.Struct("<qI")
#: The version, the CRC-32 of the frames it stands for, and the lengths of the index and state.
_ROLLUP = struct.Struct("<IIII")

#: How the `origin` of every imported journal begins.
IMPORTED = "imported"
#: The byte of a record whose top bit is `NOTED`.
_CODE_BYTE = 16


class Frame(NamedTuple):
    kind: bytes
    payload: bytes
    start: int
    end: int


def frame(kind: bytes, payload: bytes) -> bytes:
    """Returns the payload with its kind, length and checksums in front."""
    front = _FRAME.pack(kind, len(payload), zlib.crc32(payload), 0)[:12]
    return front + zlib.crc32(front).to_bytes(4, "little") + payload


def _is_front(data: bytes, start: int) -> bool:
    check = data[start + 12 : start + _FRAME.size]
    return check == zlib.crc32(data[start : start + 12]).to_bytes(4, "little")


def frame_at(data: bytes, start: int) -> Frame | None:
    """Returns the frame that starts there, if it is whole and intact."""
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
    """Returns the first intact frame from there on, whatever lies before it."""
    while (start := data.find(kind, start)) >= 0:
        if found := frame_at(data, start):
            return found
        start += 1
    return None


def frames(data: bytes) -> Iterator[Frame]:
    """Yields every intact frame."""
    found = next_frame(data, 0)
    while found:
        yield found
        found = next_frame(data, found.end)


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=str).encode()


# Payloads. Each decoder raises ValueError for one that is malformed.


def encode_header(header: Header) -> bytes:
    """Returns a header's frame."""
    return frame(HEADER, _json({"format": VERSION, **asdict(header)}))


def decode_header(payload: bytes, where: str) -> Header:
    """Reads a header. Raises JournalError, naming `where`, for a journal of a later format."""
    data = _mapping(_load(payload))
    if isinstance(version := data.get("format"), int) and version > VERSION:
        raise JournalError(
            f"{where} has journal format {version}, and this release reads formats up to "
            f"{COMPACTED_VERSION}. Upgrade recorders to read it."
        )
    header = from_json(Header, data)
    # The first release marked an imported journal in the place of its process start id.
    if header.birth.startswith(IMPORTED):
        header = replace(header, birth="", origin=header.birth)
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


def encode_batch(batch: Batch) -> bytes:
    """Returns a batch's frame."""
    extras = {"names": batch.names, "notes": batch.notes, "late": batch.late}
    extras = {key: value for key, value in extras.items() if value}
    text = _json(extras) if extras else b""
    return frame(BATCH, _BATCH.pack(batch.first, len(text)) + text + batch.records)


def decode_batch(payload: bytes) -> Batch:
    """Reads a batch."""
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
    """Makes a batch of what a ring holds. Raises ValueError."""
    validate.records(first, records)
    details = {number: validate.details(_load(note)) for number, note in notes.items()}
    # A ring keeps few notes. Without its own, a failure that was survived would read as fatal.
    if any_top_bit(records, _CODE_BYTE):
        for _, number, tag in RECORD.iter_unpack(records):
            if tag & 0xFF == NOTED | Event.FAILURE.value:
                details.setdefault(number, {"fatal": False})
    return Batch(first, records, validate.names(names), details)


def encode_rollup(rollup: Rollup, covered: int, trailer: bytes = b"") -> bytes:
    """Returns a rollup's frame, or nothing if it is too long.

    Args:
        rollup: What to store.
        covered: The CRC-32 of the frames that it stands for.
        trailer: Ends the payload. It is where a digest goes.
    """
    counts = {name: len(part.rows) for name, part in rollup.parts.items()}
    lengths = (len(rollup.owns), len(rollup.jumps), counts)
    index = _json([rollup.before, rollup.after, rollup.mark, rollup.notes, *lengths])
    columns = [rollup.owns, rollup.jumps, *(c for part in rollup.parts.values() for c in part)]
    front = _ROLLUP.pack(ROLLUP_VERSION, covered, len(index), len(rollup.state))
    payload = b"".join(
        [front, index, rollup.state, *(column.tobytes() for column in columns), trailer]
    )
    return frame(ROLLUP, payload) if len(payload) <= MAX_PAYLOAD else b""


def decode_rollup(payload: bytes) -> tuple[Rollup, int]:
    """Reads a rollup, and the CRC-32 of the frames that it stands for."""
    return decode_rollup_and_trailer(payload)[:2]


def decode_rollup_and_trailer(payload: bytes) -> tuple[Rollup, int, bytes]:
    """Reads a rollup, the CRC-32 of the frames that it stands for, and the bytes after it."""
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
        owns = array("q", take(8 * rows))
        jumps = array("q", take(8 * breaks))
        parts: Mapping[str, Part] = {
            name: Part(array("i", take(4 * count)), array("f", take(4 * count)))
            for name, count in counts.items()
        }
        notes = [Note(*note) for note in notes]
        rollup = Rollup(
            before=tuple(before),
            after=tuple(after),
            mark=Totals(*mark),
            notes=notes,
            owns=owns,
            jumps=jumps,
            parts=dict(parts),
            state=state,
        )
    except (struct.error, TypeError, AttributeError) as error:
        raise ValueError("not a rollup") from error
    return validate.rollup(rollup), covered, payload[position:]
