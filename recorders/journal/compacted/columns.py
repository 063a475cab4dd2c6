"""Columns of 64-bit integers, stored so that deflate can shrink them.

A column is stored as it is or as differences, less its smallest value, and one byte plane at a
time: all the lowest bytes, then all the next ones. The noise of a clock or a loss then stays in a
few planes, and the others cost almost nothing.
"""

from __future__ import annotations

import struct
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice
from operator import sub

#: The count of values, the planes, whether they are differences, the base, and the first value.
_COLUMN = struct.Struct("<IB?qq")
_LENGTH = struct.Struct("<I")
_WORD_BYTES = 8
_INT64 = range(-(2**63), 2**63)
_RAW_DEFLATE = -zlib.MAX_WBITS
#: A shorter plane does not repay a Huffman table of its own.
_OWN_TABLE_BYTES = 96


def _deflate(data: bytes, strategy: int = zlib.Z_DEFAULT_STRATEGY) -> bytes:
    """Return deflate blocks that end on a byte, so that others can follow in the same stream."""
    compressor = zlib.compressobj(6, zlib.DEFLATED, _RAW_DEFLATE, 8, strategy)
    return compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)


def _deflate_plane(plane: bytes) -> bytes:
    """Return the plane deflated. In noise, chance repeats cost more than they save."""
    return min(_deflate(plane), _deflate(plane, zlib.Z_HUFFMAN_ONLY), key=len)


def _planes(values: Sequence[int]) -> tuple[int, list[bytes]]:
    """Return the smallest value, and the byte planes of what each value has above it."""
    base = min(values, default=0)
    width = ((max(values, default=0) - base).bit_length() + 7) // 8
    words = array("Q", map(base.__rsub__, values)).tobytes() if width else b""
    return base, [words[plane::_WORD_BYTES] for plane in range(width)]


def differences(values: Sequence[int]) -> list[int]:
    """Return what each value after the first adds to the one before."""
    return list(map(sub, islice(values, 1, None), values))


class ColumnWriter:
    """Builds one deflate stream of columns and byte strings, which are read in the same order."""

    def __init__(self) -> None:
        #: Descriptions, text and short planes, which are deflated together.
        self._front = bytearray()
        self._long_planes: list[bytes] = []

    def add_bytes(self, data: bytes) -> None:
        """Add a byte string."""
        self._front += _LENGTH.pack(len(data)) + data

    def add(self, values: Sequence[int]) -> None:
        """Add a column, in whichever of its two forms is smaller."""
        forms = [(False, values)]
        steps = differences(values)
        if any(steps) and min(steps) in _INT64 and max(steps) in _INT64:
            forms.append((True, steps))
        candidates = []
        for is_differences, stored in forms:
            base, planes = _planes(stored)
            is_long = len(stored) >= _OWN_TABLE_BYTES
            body = b"".join(map(_deflate_plane, planes) if is_long else planes)
            first = values[0] if is_differences else 0
            description = _COLUMN.pack(len(stored), len(planes), is_differences, base, first)
            candidates.append((len(body), is_differences, description, is_long, body))
        _, _, description, is_long, body = min(candidates)
        self._front += description
        if is_long:
            self._long_planes.append(body)
        else:
            self._front += body

    def add_grouped(self, keys: Sequence[int], *columns: Iterable[int]) -> None:
        """Add a table with a column for each key, since rows of one key resemble each other."""
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        self.add(list(numbers))
        self.add(list(map(numbers.__getitem__, keys)))
        for column in columns:
            groups = defaultdict(list)
            for key, value in zip(keys, column, strict=True):
                groups[key].append(value)
            for values in groups.values():
                self.add(values)

    def finish(self) -> bytes:
        """Return the stream."""
        return _deflate(_LENGTH.pack(len(self._front)) + self._front) + b"".join(self._long_planes)


class ColumnReader:
    """Reads what a `ColumnWriter` built."""

    def __init__(self, stream: bytes, max_bytes: int) -> None:
        """Inflate at most `max_bytes`, which also bounds the length of a column."""
        self._data = zlib.decompressobj(_RAW_DEFLATE).decompress(stream, max_bytes)
        self._max_values = max_bytes
        self._front = _LENGTH.size
        self._long_planes = _LENGTH.size + _LENGTH.unpack_from(self._data)[0]

    def take_bytes(self) -> bytes:
        """Return the next byte string."""
        start = self._front + _LENGTH.size
        self._front = start + _LENGTH.unpack_from(self._data, self._front)[0]
        return self._data[start : self._front]

    def take(self) -> list[int]:
        """Return the next column."""
        count, width, is_differences, base, first = _COLUMN.unpack_from(self._data, self._front)
        self._front += _COLUMN.size
        if count > self._max_values:
            raise ValueError("a column is too long")
        if count >= _OWN_TABLE_BYTES:
            start = self._long_planes
            self._long_planes += count * width
        else:
            start = self._front
            self._front += count * width
        if width:
            words = bytearray(count * _WORD_BYTES)
            for plane in range(width):
                words[plane::_WORD_BYTES] = self._data[start : start + count]
                start += count
            values = array("Q", words).tolist()
            if base:
                values = [value + base for value in values]
        else:
            values = [base] * count
        return list(accumulate(values, initial=first)) if is_differences else values

    def take_grouped(self, column_count: int) -> list[list[int]]:
        """Return the keys of the next table, and then each of its columns."""
        keys = self.take()
        numbers = self.take()
        table = [[keys[number] for number in numbers]]
        for _ in range(column_count):
            groups = [iter(self.take()) for _ in keys]
            table.append(list(map(next, map(groups.__getitem__, numbers))))
        return table
