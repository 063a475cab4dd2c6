"""The two files of a compacted journal: the data, and the stub that takes the journal's place.

The stub is a header of format 2 under the journal's own name, so a release that cannot read the
data refuses the run. A data file never changes, and its name gives the size of the journal, so a
listing needs no reads.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
import struct
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from recorders.journal import format
from recorders.journal.compacted.chunks import decode_chunk, encode_chunk

#: Takes an offset and a size, and returns those bytes of a file.
Read = Callable[[int, int], bytes]

SUFFIX = ".compact"
STUB_BYTES = 96
_FRAME_FRONT_BYTES = 16
_NAME = re.compile(r"(.+\.journal)\.(\d{1,9})-(\d{1,15})-(\d{1,15})\.compact", re.ASCII)
#: The CRC-32 of the entries, and their count. The count ends the file, so that its last byte is
#: never a carriage return, which a server may take for part of a multipart upload's boundary.
_INDEX = struct.Struct("<II")
#: A chunk's original length, its stored length, and the CRC-32 of the original.
_ENTRY = struct.Struct("<III")
_FIRST_READ_BYTES = 4096
_LEAST_CHUNK_BYTES = 128 << 10
_CHUNK_BYTES = 512 << 10
#: A report reads little more than this much of each end of a journal, so the ends are small chunks.
_HEAD_BYTES = 4 << 10
_END_BYTES = 24 << 10
_READ_BYTES = 4 << 20
_MAX_CHUNK_BYTES = 4 * format.MAX_PAYLOAD


class DataName(NamedTuple):
    """What the name of a data file says. Of a journal's data files, the greatest holds."""

    journal: str
    #: One more than that of any data file that existed when this one was begun.
    generation: int
    #: It holds the journal's bytes up to this offset.
    end: int
    #: Its own size, which tells a file that is unfinished or cut.
    stored_bytes: int

    def __str__(self) -> str:
        return f"{self.journal}.{self.generation}-{self.end}-{self.stored_bytes}{SUFFIX}"


def parse_data_name(name: str) -> DataName | None:
    """Return what a name says, or None if it is not that of a data file."""
    parts = _NAME.fullmatch(name)
    parsed = parts and DataName(parts[1], int(parts[2]), int(parts[3]), int(parts[4]))
    return parsed if parsed and str(parsed) == name else None


def encode_stub(continues_at: int) -> bytes:
    """Return a stub. Whatever is appended to it is the journal from that offset on."""
    text = json.dumps({"format": format.COMPACTED_VERSION, "continues_at": continues_at})
    return format.frame(format.HEADER, text.encode().ljust(STUB_BYTES - _FRAME_FRONT_BYTES))


def decode_stub(data: bytes) -> int | None:
    """Return `continues_at` if the data begins with a stub."""
    frame = format.frame_at(data[:STUB_BYTES], 0)
    if frame and frame.kind == format.HEADER:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            header = json.loads(frame.payload)
            if header["format"] == format.COMPACTED_VERSION:
                return int(header["continues_at"])
    return None


def encode_data(read: Read, size: int) -> bytes:
    """Return the data file for the first `size` bytes of a journal.

    Raises:
        ValueError: A chunk does not decode to the bytes that it was made from.
        OSError: The journal cannot be read to that size.
    """
    entries = bytearray()
    chunks = []
    for original in _split(read, size):
        stored = encode_chunk(original)
        if decode_chunk(stored, len(original)) != original:
            raise ValueError("a chunk does not decode to its original")
        entries += _ENTRY.pack(len(original), len(stored), zlib.crc32(original))
        chunks.append(stored)
    front = _INDEX.pack(zlib.crc32(entries), len(chunks))
    # The index is there twice, so that damage to it costs nothing.
    return b"".join([front, entries, *chunks, entries, front])


def _split(read: Read, size: int) -> Iterator[bytes]:
    """Yield the journal in chunks that end between frames."""
    end_start = size - _END_BYTES if size > 2 * _END_BYTES else size
    target = _HEAD_BYTES if end_start < size else size
    chunk = bytearray()
    follows_rollup = False
    # The zeros in place of dropped events take next to no time or room.
    padding = 0
    for offset, frame, piece in read_pieces(read, size):
        # A rollup is smaller in the chunk that has its records.
        wanted = min(target, _LEAST_CHUNK_BYTES) if follows_rollup else target
        is_full = len(chunk) - padding >= wanted or (follows_rollup and padding >= _READ_BYTES // 4)
        follows_rollup = frame is not None and frame.kind == format.ROLLUP
        if chunk and (is_full or offset <= end_start < offset + len(piece)):
            yield bytes(chunk)
            chunk.clear()
            padding = 0
            target = _CHUNK_BYTES
        chunk += piece
        if frame and frame.kind == format.DROPPED and offset > _HEAD_BYTES:
            padding += piece.count(0)
    if chunk:
        yield bytes(chunk)


def read_pieces(read: Read, size: int) -> Iterator[tuple[int, format.Frame | None, bytes]]:
    """Yield the offset, frame and bytes of each piece of a journal. Damage has no frame."""
    data = b""
    offset = 0
    while offset + len(data) < size:
        more = read(offset + len(data), min(_READ_BYTES, size - offset - len(data)))
        if not more:
            raise OSError("it is shorter than it was")
        data += more
        position = 0
        for frame in format.frames(data):
            if position < frame.start:
                yield offset + position, None, data[position : frame.start]
            yield offset + frame.start, frame, data[frame.start : frame.end]
            position = frame.end
        # What is left may be the start of a frame, unless it is longer than any.
        is_last = offset + len(data) >= size
        end = len(data) if is_last else len(data) - format.MAX_PAYLOAD - _FRAME_FRONT_BYTES
        if position < end:
            yield offset + position, None, data[position:end]
            position = end
        data = data[position:]
        offset += position


class DataFile:
    """Reads a journal's bytes from a data file. A damaged chunk reads as zeros, which is damage."""

    def __init__(self, name: DataName, read: Read) -> None:
        self._end = name.end
        self._read = read
        entries = list(_ENTRY.iter_unpack(_read_index(read, name.stored_bytes)))
        if any(length > _MAX_CHUNK_BYTES for length, _, _ in entries):
            entries = []
        first_chunk = _INDEX.size + len(entries) * _ENTRY.size
        #: Where each chunk begins in the journal and in the file, and where the last one ends.
        self._offsets = list(accumulate((entry[0] for entry in entries), initial=0))
        self._places = list(accumulate((entry[1] for entry in entries), initial=first_chunk))
        self._checksums = [entry[2] for entry in entries]

    def read(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes of the journal."""
        size = min(size, self._end - offset)
        if size <= 0:
            return b""
        data = b"".join(chunk or bytes(length) for chunk, length in self._chunks(offset, size))
        start = offset - self._offsets[bisect_right(self._offsets, offset) - 1]
        return data[start : start + size].ljust(size, b"\0")

    def is_intact(self) -> bool:
        """Return whether every chunk decodes to bytes that have the original's checksum."""
        starts = range(0, self._end, _READ_BYTES)
        chunks = (chunk for start in starts for chunk, _ in self._chunks(start, _READ_BYTES))
        return self._offsets[-1] == self._end and all(chunks)

    def _chunks(self, offset: int, size: int) -> Iterator[tuple[bytes | None, int]]:
        """Yield the content, or None, and the length of each chunk that a range touches."""
        first = bisect_right(self._offsets, offset) - 1
        end = min(bisect_right(self._offsets, offset + size - 1), len(self._checksums))
        if first >= end:
            return
        base = self._places[first]
        stored = self._read(base, self._places[end] - base)
        for index in range(first, end):
            length = self._offsets[index + 1] - self._offsets[index]
            chunk = stored[self._places[index] - base : self._places[index + 1] - base]
            yield _decode_checked(chunk, length, self._checksums[index]), length


# Reads that follow one another often share a chunk.
@functools.lru_cache(maxsize=2)
def _decode_checked(stored: bytes, length: int, checksum: int) -> bytes | None:
    try:
        data = decode_chunk(stored, length)
    except ValueError:
        return None
    return data if zlib.crc32(data) == checksum else None


def _read_index(read: Read, stored_bytes: int) -> bytes:
    """Return the entries from whichever copy of the index is intact, or none."""
    first_bytes = read(0, _FIRST_READ_BYTES)
    for is_front in (True, False):
        back = max(0, stored_bytes - _INDEX.size)
        front = first_bytes if is_front else read(back, _INDEX.size)
        if len(front) < _INDEX.size:
            break
        checksum, count = _INDEX.unpack_from(front)
        length = count * _ENTRY.size
        if 0 < length < back:
            start = _INDEX.size if is_front else back - length
            entries = first_bytes[start : start + length]
            if len(entries) < length:
                entries = read(start, length)
            if len(entries) == length and zlib.crc32(entries) == checksum:
                return entries
    return b""
