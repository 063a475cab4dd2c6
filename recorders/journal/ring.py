"""The ring: shared memory that the training thread writes and that outlives the process.

A slot is a record and then its *position*, 32 times one more than its sequence number. The position
is stored last, so it marks the slot as complete, and its low bits are the slot's offset. A writer
never waits: it overwrites the oldest slot, and the reader sees by the positions what it missed.
After the slots come the tables of names and notes, a few fixed fields, and the journal's header.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import struct
import sys
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from recorders import _encoding
from recorders._encoding import CODE_MASK, LENGTH, VALUE

#: `ssize_t` packs a third faster than `long long`, and is as wide on every 64-bit system.
SLOT = struct.Struct("nnnn" if struct.calcsize("n") == 8 else "qqqq")
_SLOT = SLOT.size
_MIN_SLOTS = 64
_IS_FREE_THREADED = "t" in getattr(sys, "abiflags", "")
MAGIC = b"RECRING1"
#: At the very end: the size of the slots, that of the label before it, and the magic.
_TRAILER = struct.Struct("<qq8s")
_SAVED = struct.Struct("<q")
#: A table's cell: the key, then the length and CRC-32 of its bytes.
_CELL = struct.Struct("<qII")
_NAME_CELL = _CELL.size + _encoding.NAME_BYTES
_NOTE_CELL = 32768
#: Heartbeats' details keep to this many of the notes' cells, so they cannot push out a failure.
_ROUTINE_CELLS = 2

Buffer = mmap.mmap | bytearray


class Tables(NamedTuple):
    """How many of the latest names and notes a ring keeps, for whoever recovers it."""

    name_cells: int
    note_cells: int

    @property
    def size(self) -> int:
        return _NAME_CELL * self.name_cells + _NOTE_CELL * self.note_cells


#: A ring's length tells which of these it has. Rings outlive releases, so do not change them.
FULL_TABLES = Tables(name_cells=1600, note_cells=8)
SMALL_TABLES = Tables(name_cells=256, note_cells=5)


class Layout(NamedTuple):
    """A new ring is `zeros` zero bytes, and then `end`."""

    zeros: int
    end: bytes

    @property
    def size(self) -> int:
        return self.zeros + len(self.end)


def layout(events: int, label: bytes, tables: Tables = FULL_TABLES) -> Layout:
    """Returns the layout of a ring for that many events, rounded up to a power of two."""
    slot_bytes = _SLOT << (max(events, _MIN_SLOTS) - 1).bit_length()
    return Layout(
        zeros=slot_bytes + tables.size + _SAVED.size,
        end=label + _TRAILER.pack(slot_bytes, len(label), MAGIC),
    )


def file_prefix(location: str) -> str:
    """Returns how the names of a run's rings begin, however its directory is spelt."""
    return f"recorders-{zlib.crc32(os.fsencode(os.path.basename(location))):08x}-"


class Ring:
    """A view of a ring's bytes, for its writer or for a reader."""

    def __init__(self, buffer: Buffer) -> None:
        """Reads the layout. Raises ValueError if the bytes are no ring."""
        end = len(buffer) - _TRAILER.size
        if end <= 0:
            raise ValueError("not a ring")
        size, label_size, magic = _TRAILER.unpack_from(buffer, end)
        table_bytes = end - label_size - _SAVED.size - size
        tables = [each for each in (FULL_TABLES, SMALL_TABLES) if each.size == table_bytes]
        is_power_of_two = size >= 2 * _SLOT and size.bit_count() == 1
        if magic != MAGIC or not is_power_of_two or label_size < 0 or not tables:
            raise ValueError("not a ring")
        self.buffer = buffer
        #: The bytes that the slots take.
        self.size = int(size)
        self.slot_count = self.size // _SLOT
        #: The sequence number that the last `take` ended at.
        self.taken = 0
        #: What the ring's owner left for whoever finds it.
        self.label = bytes(buffer[end - label_size : end])
        self._tables = tables[0]
        self._notes_offset = size + _NAME_CELL * self._tables.name_cells
        self._saved_offset = size + table_bytes

    @classmethod
    def in_memory(cls, events: int) -> Ring:
        """Returns a ring that dies with its process."""
        zeros, end = layout(events, b"")
        return cls(bytearray(zeros) + end)

    def close(self) -> None:
        """Lets go of the memory, and of a mapping's descriptor.

        A thread may still be about to write, so the mapping is not closed under it. It goes with
        its last reference, and untouched pages, which cost nothing, take its place.
        """
        with contextlib.suppress(OSError):
            self.buffer = mmap.mmap(-1, len(self.buffer), mmap.MAP_PRIVATE)

    def without_saved_records(self) -> bytearray:
        """Returns a copy of a dead process's ring, with zeros for the records in its journal.

        The last of those stays, since recovery starts from it.
        """
        data = bytearray(self.buffer)
        slots = self.slot_count
        head = max(self._words(0, slots)[3::4]) // _SLOT
        unsaved = min(slots, max(0, head - self.saved + 1))
        start = (head + 1) * _SLOT % self.size
        length = (slots - unsaved) * _SLOT
        before_wrap = min(length, self.size - start)
        data[start : start + before_wrap] = bytes(before_wrap)
        data[: length - before_wrap] = bytes(length - before_wrap)
        return data

    @property
    def saved(self) -> int:
        """The sequence number of the first record that is not yet in the journal."""
        saved: int = _SAVED.unpack_from(self.buffer, self._saved_offset)[0]
        return max(0, saved)

    @saved.setter
    def saved(self, sequence: int) -> None:
        _SAVED.pack_into(self.buffer, self._saved_offset, sequence)

    # Names and notes.

    def put_name(self, number: int, name: str) -> None:
        """Stores a name under its number."""
        cell = number % self._tables.name_cells
        self._put(self.size + cell * _NAME_CELL, _NAME_CELL, number, name.encode())

    def put_note(self, number: int, note: Mapping[str, Any], *, routine: bool) -> None:
        """Stores an event's details under their number, in place of the oldest of their kind."""
        data = json.dumps(note, ensure_ascii=False).encode(errors="replace")
        others = self._tables.note_cells - _ROUTINE_CELLS
        cell = others + number % _ROUTINE_CELLS if routine else number % others
        self._put(self._notes_offset + cell * _NOTE_CELL, _NOTE_CELL, number, data)

    def names(self) -> dict[int, str]:
        """Returns the stored names by number."""
        cells = self._cells(self.size, _NAME_CELL, self._tables.name_cells)
        return {key: data.decode(errors="replace") for key, data in cells}

    def notes(self) -> dict[int, bytes]:
        """Returns the latest few details by number, as JSON."""
        return dict(self._cells(self._notes_offset, _NOTE_CELL, self._tables.note_cells))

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
        """Returns the complete records from that sequence number on, or from the oldest left.

        Returns the first one's number too. Values are held back until their event is there.
        """
        wanted = self._upper_estimate(sequence, min(most, self.slot_count))
        while True:
            words = self._words(sequence, min(wanted, most))
            marks = words[3::4]
            position = (sequence + 1) * _SLOT
            if marks[0] > position:
                sequence = max(sequence + 1, (max(marks) - self.size) // _SLOT)
                continue
            done = _complete(marks, position)
            # Without the GIL, a slot can be written while it is copied.
            if _IS_FREE_THREADED and self._words(sequence, done) != words[: 4 * done]:
                continue
            if done < len(marks) or wanted >= most:
                break
            wanted *= 2
        while done and words[4 * done - 2] & CODE_MASK in (VALUE, LENGTH):
            done -= 1
        del words[4 * done :], words[3::4]
        self.taken = sequence + done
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
        slots = self.slot_count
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

    def _upper_estimate(self, sequence: int, most: int) -> int:
        """Returns somewhat more slots than are written from there on, to spare copying the rest."""
        slots = 32
        while slots < most:
            position = (sequence + slots) * _SLOT
            if SLOT.unpack_from(self.buffer, position & self.size - 1)[3] < position:
                break
            slots += slots // 2
        return slots

    def _words(self, sequence: int, slots: int) -> array[int]:
        start = (sequence + 1) * _SLOT & self.size - 1
        end = start + min(slots * _SLOT, self.size)
        words = array("q", self.buffer[start : min(end, self.size)])
        words.frombytes(self.buffer[: max(0, end - self.size)])
        return words


def _complete(marks: array[int], position: int) -> int:
    """Counts the slots at the front that hold the positions expected of them."""
    expected = range(position, position + len(marks) * _SLOT, _SLOT)
    done = bisect_left(range(len(marks)), True, key=lambda index: marks[index] != expected[index])
    # A slot that is not complete holds less than is expected, so the sums tell.
    if sum(marks[:done]) == done * position + _SLOT * done * (done - 1) // 2:
        return done
    return next(index for index in range(done) if marks[index] != expected[index])
