"""The ring: shared memory that the training thread writes and that outlives the process.

A slot is a record and then its *position*, 32 times one more than its sequence number. The position
is stored last, so it marks the slot as complete, and its low bits are the slot's offset. A writer
never waits: it overwrites the oldest slot, and the reader sees by the positions what it missed.
After the slots come the tables of names and notes, a few fixed fields, and the journal's header.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import mmap
import os
import struct
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, count, repeat
from operator import itemgetter
from typing import Any

from recorders import _encoding
from recorders._encoding import CODE_MASK, LENGTH, VALUE

#: `ssize_t` packs a third faster than `long long`, and is as wide on every 64-bit system.
SLOT = struct.Struct("nnnn" if struct.calcsize("n") == 8 else "qqqq")
#: What `positions` passes to its `wake`.
FILLING = "filling"
_SLOT = SLOT.size
_MAGIC = b"RECRING1"
#: At the very end: the size of the slots, that of the label before it, and the magic.
_TRAILER = struct.Struct("<qq8s")
_SAVED = struct.Struct("<q")
#: A table's cell: the key, then the length and CRC-32 of its bytes.
_CELL = struct.Struct("<qII")
_NAME_CELL, _NAME_CELLS = _CELL.size + _encoding.NAME_BYTES, sum(_encoding.NAME_CAPS.values()) + 64
_NOTE_CELL, _NOTE_CELLS = 32768, 8
#: Bookkeeping keeps to this many of the notes' cells, so that it cannot push out a failure.
_ROUTINE_CELLS = 2
_TABLES = _NAME_CELL * _NAME_CELLS + _NOTE_CELL * _NOTE_CELLS

_PIECE = 1 << 16

Buffer = mmap.mmap | bytearray


def file_prefix(location: str) -> str:
    """How the names of a run's rings begin, however its directory is spelt."""
    return f"recorders-{zlib.crc32(os.fsencode(os.path.basename(location))):08x}-"


def _layout(events: int, label: bytes) -> tuple[int, bytes]:
    """A new ring is this many zeros, then these bytes."""
    size = _SLOT << max(6, (events - 1).bit_length())
    return size + _TABLES + _SAVED.size, label + _TRAILER.pack(size, len(label), _MAGIC)


class Ring:
    """A view of a ring's bytes, for its writer or for a reader."""

    def __init__(self, buffer: Buffer) -> None:
        """Raises ValueError if the bytes are no ring."""
        end = len(buffer) - _TRAILER.size
        size, label, magic = _TRAILER.unpack_from(buffer, end) if end > 0 else (0, 0, b"")
        expected = size + _TABLES + _SAVED.size + label
        if magic != _MAGIC or size < 2 * _SLOT or size & size - 1 or label < 0 or expected != end:
            raise ValueError("not a ring")
        self.buffer, self.size = buffer, int(size)
        #: What the ring's owner left for whoever finds it.
        self.label = bytes(buffer[end - label : end])
        self._notes = size + _NAME_CELL * _NAME_CELLS

    @classmethod
    def in_memory(cls, events: int) -> Ring:
        zeros, end = _layout(events, b"")
        return cls(bytearray(zeros) + end)

    def positions(self, wake: Callable[[str], object]) -> Iterator[int]:
        """The positions to write at. Calls `wake` after each eighth of the ring.

        It is built from C iterators alone, as `wake` must be, so taking one is atomic.
        """
        eighth = self.size // 8
        wakes = chain([None], map(wake, repeat(FILLING)))
        starts = map(itemgetter(0), zip(count(_SLOT, eighth), wakes, strict=False))
        return chain.from_iterable(map(range, starts, count(_SLOT + eighth, eighth), repeat(_SLOT)))

    def half_full(self, sequence: int) -> bool:
        """Whether half a ring has been written from that sequence number on."""
        sequence += self.size // _SLOT // 2 - 1
        return self._words(sequence, 1)[3] >= (sequence + 1) * _SLOT

    @property
    def saved(self) -> int:
        """The sequence number of the first record that is not yet in the journal."""
        saved: int = _SAVED.unpack_from(self.buffer, self.size + _TABLES)[0]
        return max(0, saved)

    @saved.setter
    def saved(self, sequence: int) -> None:
        _SAVED.pack_into(self.buffer, self.size + _TABLES, sequence)

    # Names and notes.

    def put_name(self, number: int, name: str) -> None:
        self._put(self.size + number % _NAME_CELLS * _NAME_CELL, _NAME_CELL, number, name.encode())

    def put_note(self, number: int, note: Mapping[str, Any], *, routine: bool) -> None:
        data = json.dumps(note, ensure_ascii=False).encode(errors="replace")
        others = _NOTE_CELLS - _ROUTINE_CELLS
        cell = others + number % _ROUTINE_CELLS if routine else number % others
        self._put(self._notes + cell * _NOTE_CELL, _NOTE_CELL, number, data)

    def names(self) -> dict[int, str]:
        cells = self._cells(self.size, _NAME_CELL, _NAME_CELLS)
        return {key: data.decode(errors="replace") for key, data in cells}

    def notes(self) -> dict[int, bytes]:
        """The latest few, as JSON."""
        return dict(self._cells(self._notes, _NOTE_CELL, _NOTE_CELLS))

    def _put(self, offset: int, room: int, key: int, data: bytes) -> None:
        cell = _CELL.pack(key, len(data), zlib.crc32(data)) + data
        if len(cell) <= room:
            self.buffer[offset : offset + len(cell)] = cell

    def _cells(self, start: int, room: int, cells: int) -> Iterator[tuple[int, bytes]]:
        for offset in range(start, start + room * cells, room):
            key, length, check = _CELL.unpack_from(self.buffer, offset)
            if key and length <= room:
                data = bytes(self.buffer[offset + _CELL.size : offset + _CELL.size + length])
                if zlib.crc32(data) == check:
                    yield key, data

    # Records.

    def take(self, sequence: int, most: int) -> tuple[int, bytes]:
        """The complete records from that sequence number on, or from the oldest that is left.

        Returns the first one's number too. Values are held back until their event is there.
        """
        wanted = 256
        while True:
            words = self._words(sequence, min(wanted, most))
            marks, position = words[3::4], (sequence + 1) * _SLOT
            if marks[0] > position:
                sequence = max(sequence + 1, (max(marks) - self.size) // _SLOT)
                continue
            done = _complete(marks, position)
            if done < len(marks) or wanted >= most:
                break
            wanted *= 8
        while done and words[4 * done - 2] & CODE_MASK in (VALUE, LENGTH):
            done -= 1
        del words[4 * done :], words[3::4]
        return sequence, words.tobytes()

    def give_up_on(self, sequence: int) -> None:
        """Fills the slot that holds up `take`, whose writer was interrupted and never came back."""
        for number, mark in enumerate(self._words(sequence, 1024)[3::4], sequence + 1):
            if mark < number * _SLOT:
                position = number * _SLOT
                SLOT.pack_into(
                    self.buffer, position & self.size - 1, 0, 0, _encoding.FILLER, position
                )
                return

    def remains(self, sequence: int) -> tuple[int, bytes]:
        """Like `take`, once the owner is dead: writes that were cut short hold up no later one."""
        slots = self.size // _SLOT
        head = max(self._words(0, slots)[3::4]) // _SLOT
        first = max(sequence, head - slots)
        if first >= head:
            return sequence, b""
        words = self._words(first, head - first)
        marks = words[3::4]
        if _complete(marks, (first + 1) * _SLOT) < len(marks):
            for index, mark in enumerate(marks):
                if mark != (first + index + 1) * _SLOT:
                    words[4 * index : 4 * index + 3] = array("q", (0, 0, _encoding.FILLER))
        del words[3::4]
        while words and words[-1] & CODE_MASK in (VALUE, LENGTH, _encoding.FILLER):
            del words[-3:]
        return first, words.tobytes()

    def _words(self, sequence: int, slots: int) -> array[int]:
        start = (sequence + 1) * _SLOT & self.size - 1
        end = start + min(slots * _SLOT, self.size)
        words = array("q", self.buffer[start : min(end, self.size)])
        words.frombytes(self.buffer[: max(0, end - self.size)])
        return words


def _complete(marks: array[int], position: int) -> int:
    """How many slots at the front hold the positions expected of them."""
    expected = range(position, position + len(marks) * _SLOT, _SLOT)
    done = bisect_left(range(len(marks)), True, key=lambda index: marks[index] != expected[index])
    # A slot that is not complete holds less than is expected, so the sums tell.
    if sum(marks[:done]) == done * position + _SLOT * done * (done - 1) // 2:
        return done
    return next(index for index in range(done) if marks[index] != expected[index])


class RingFile:
    """A ring on tmpfs. Its lock, which the kernel drops at death, says that its owner lives."""

    def __init__(self, directory: str, name: str, events: int, label: bytes) -> None:
        """Raises OSError if the directory is missing or full, or cannot lock or map."""
        self.path = os.path.join(directory, name + ".ring")
        flags = os.O_RDWR | os.O_CLOEXEC | os.O_NOFOLLOW
        self._lock = os.open(self.path, flags | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            # The mapping has a descriptor of its own, or a forked child's copy of it would keep
            # the lock held.
            with open(os.open(self.path, flags), "r+b") as file:
                # Writing, unlike touching a mapping, fails cleanly when tmpfs is full.
                zeros, end = _layout(events, label)
                for offset in range(0, zeros, _PIECE):
                    file.write(bytes(min(_PIECE, zeros - offset)))
                file.write(end)
                file.flush()
                populate = getattr(mmap, "MAP_POPULATE", 0)
                self.buffer = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | populate)
            # So that no `record` meets a page fault.
            pages = slice(0, zeros, mmap.PAGESIZE)
            self.buffer[pages] = self.buffer[pages]
        except BaseException:
            self.release(remove=True)
            raise

    def release(self, *, remove: bool) -> None:
        if remove:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
        if self._lock >= 0:
            lock, self._lock = self._lock, -1
            os.close(lock)
