"""Compresses a stretch of a journal, and gives back exactly the same bytes.

Checksums, lengths and sequence numbers are left out where they can be worked out again, and
records, deferred values and the columns of rollups become columns of integers. Anything else, such
as damage or a frame of an unknown kind, is kept as bytes.

The decoder is part of the format. The encoder may change, as long as the decoder undoes it.
"""

from __future__ import annotations

import contextlib
import json
import struct
import zlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from operator import add, sub

from recorders._encoding import RECORD, any_top_bit, bits_float, float_bits
from recorders.journal import format
from recorders.journal.compacted.columns import ColumnReader, ColumnWriter, differences
from recorders.journal.compacted.durations import Durations, Prediction

#: How a piece is stored: as bytes, as a batch, or as a frame of text and arrays.
_LOOSE, _BATCH, _FRAME = range(3)
#: A batch's first sequence number, and the length of its JSON.
_BATCH_FRONT = struct.Struct("<qI")
#: A rollup's version and checksum, and the lengths of its index and state.
_ROLLUP_FRONT = struct.Struct("<IIII")
_PREDICTION = struct.Struct("<qqii")
_KIND_BYTES = 4
_TIME_SIGN_BYTE = 7
_MAX_SEQUENCE = 2**60
_LATE_KEY = b'"late":'
_LATE_TYPES = [int, int, int, str, float]
_TYPE_CODES = {4: "i", 8: "q"}
#: What a chunk inflates to is less than this many times its original, plus a little.
_MAX_GROWTH = 8
_SLACK_BYTES = 4096

_LateValue = tuple[int, int, int, str, float]


def _dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def encode_chunk(data: bytes) -> bytes:
    """Return the compressed form of any bytes."""
    encoder = _Encoder()
    position = 0
    for frame in format.frames(data):
        encoder.add_loose(data[position : frame.start])
        encoder.add_frame(frame)
        position = frame.end
    encoder.add_loose(data[position:])
    return encoder.finish()


class _Encoder:
    def __init__(self) -> None:
        #: For each piece: how it is stored, and the length of its text.
        self._forms: list[int] = []
        self._text_lengths: list[int] = []
        self._text = bytearray()
        #: For each batch.
        self._skipped: list[int] = []
        self._record_counts: list[int] = []
        self._late_counts: list[int] = []
        self._next_sequence = 0
        self._records = array("q")
        self._late: list[_LateValue] = []
        #: For each other frame: where in its text the arrays go, how many, and their item sizes.
        self._layouts: list[int] = []
        self._arrays: list[array[int]] = []

    def _add_text(self, form: int, text: bytes) -> None:
        self._forms.append(form)
        self._text_lengths.append(len(text))
        self._text += text

    def add_loose(self, data: bytes) -> None:
        if data:
            self._add_text(_LOOSE, data)

    def add_frame(self, frame: format.Frame) -> None:
        if frame.kind == format.BATCH and self._add_batch(frame.payload):
            return
        start, arrays = _rollup_arrays(frame.payload) if frame.kind == format.ROLLUP else (0, [])
        end = start + sum(len(column) * column.itemsize for column in arrays)
        self._add_text(_FRAME, frame.kind + frame.payload[:start] + frame.payload[end:])
        self._layouts += [_KIND_BYTES + start, len(arrays), *(item.itemsize for item in arrays)]
        self._arrays += arrays

    def _add_batch(self, payload: bytes) -> bool:
        """Add a batch, or return False if no writer would have made it."""
        if len(payload) < _BATCH_FRONT.size:
            return False
        first, length = _BATCH_FRONT.unpack_from(payload)
        end = _BATCH_FRONT.size + length
        records = payload[end:]
        if end > len(payload) or len(records) % RECORD.size or not 0 <= first < _MAX_SEQUENCE:
            return False
        if any_top_bit(records, _TIME_SIGN_BYTE):
            return False
        text, late = _split_late(payload[_BATCH_FRONT.size : end])
        count = len(records) // RECORD.size
        self._add_text(_BATCH, text)
        self._skipped.append(first - self._next_sequence)
        self._record_counts.append(count)
        self._late_counts.append(len(late))
        self._next_sequence = first + count
        self._records.frombytes(records)
        self._late += late
        return True

    def finish(self) -> bytes:
        writer = ColumnWriter()
        writer.add_bytes(bytes(self._text))
        writer.add(self._forms)
        writer.add(self._text_lengths)
        # Apart, because one large value would widen a whole column.
        writer.add(self._skipped[:1])
        writer.add(self._skipped[1:])
        writer.add(self._record_counts)
        writer.add(self._late_counts)
        writer.add(self._layouts)
        times = self._records[0::3]
        writer.add(times[:1])
        steps_ns = [0, *differences(times)] if times else []
        writer.add_grouped(self._records[2::3], steps_ns, self._records[1::3])
        if self._late:
            self._write_late(writer, times)
        durations = Durations(self._records[2::3], times)
        for column in self._arrays:
            _write_array(writer, column, durations)
        return writer.finish()

    def _write_late(self, writer: ColumnWriter, record_times: Sequence[int]) -> None:
        """Write the deferred values. Each has the time of a record, so an index stands for it."""
        times, threads, steps, names, values = zip(*self._late, strict=True)
        indexes = {time: index for index, time in enumerate(record_times)}
        other_times = [time for time in dict.fromkeys(times) if time not in indexes]
        indexes |= {time: index for index, time in enumerate(other_times, len(record_times))}
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        writer.add_bytes(_dump(list(numbers)))
        writer.add(other_times)
        writer.add_grouped(
            [numbers[name] for name in names],
            map(indexes.__getitem__, times),
            threads,
            steps,
            map(float_bits, values),
        )


def _write_array(writer: ColumnWriter, column: array[int], durations: Durations) -> None:
    if prediction := durations.find(column):
        predicted = durations.predict(prediction, len(column), column.itemsize)
        with contextlib.suppress(OverflowError):
            errors = array("q", map(sub, column, predicted))
            writer.add_bytes(_PREDICTION.pack(*prediction))
            writer.add(errors)
            return
    writer.add_bytes(b"")
    writer.add(column)


def _read_array(reader: ColumnReader, item_bytes: int, durations: Durations) -> bytes:
    packed = reader.take_bytes()
    values = reader.take()
    if packed:
        prediction = Prediction(*_PREDICTION.unpack(packed))
        values = list(map(add, values, durations.predict(prediction, len(values), item_bytes)))
    return array(_TYPE_CODES[item_bytes], values).tobytes()


def _split_late(text: bytes) -> tuple[bytes, list[_LateValue]]:
    """Take the deferred values off the end of a batch's JSON, if they can be put back exactly."""
    front, key, rest = text.rpartition(_LATE_KEY)
    if key:
        with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
            late = json.loads(rest[:-1])
            if late and all(list(map(type, item)) == _LATE_TYPES for item in late):
                array("q", [number for item in late for number in item[:3]])
                if _dump(late) + b"}" == rest:
                    return front + key, late
    return text, []


def _rollup_arrays(payload: bytes) -> tuple[int, list[array[int]]]:
    """Return where a rollup's columns begin, and the columns. Floats are taken as their bits."""
    try:
        rollup = format.decode_rollup(payload)[0]
    except ValueError:
        return 0, []
    parts = [array("i", column.tobytes()) for part in rollup.parts.values() for column in part]
    arrays = [rollup.owns, rollup.jumps, *parts]
    start = _ROLLUP_FRONT.size + sum(_ROLLUP_FRONT.unpack_from(payload)[2:])
    if not payload.startswith(b"".join(column.tobytes() for column in arrays), start):
        return 0, []
    return start, arrays


def decode_chunk(stored: bytes, length: int) -> bytes:
    """Return the `length` bytes that a chunk was made from. Raises ValueError if it is damaged."""
    try:
        data = b"".join(_pieces(ColumnReader(stored, _MAX_GROWTH * length + _SLACK_BYTES)))
    except (zlib.error, struct.error, LookupError, OverflowError, TypeError, RuntimeError) as error:
        raise ValueError("not a chunk") from error
    if len(data) != length:
        raise ValueError("a chunk of another length")
    return data


def _pieces(reader: ColumnReader) -> Iterator[bytes]:
    all_text = reader.take_bytes()
    forms = reader.take()
    text_lengths = reader.take()
    skipped = reader.take() + reader.take()
    record_counts = reader.take()
    late_counts = reader.take()
    batches = zip(skipped, record_counts, late_counts, strict=True)
    layouts = iter(reader.take())
    tags, times, records = _read_records(reader)
    durations = Durations(tags, times)
    late = _read_late(reader, times) if any(late_counts) else iter(())
    text_end = 0
    records_end = 0
    sequence = 0
    for form, text_length in zip(forms, text_lengths, strict=True):
        text = all_text[text_end : text_end + text_length]
        text_end += text_length
        if form == _BATCH:
            skip, record_count, late_count = next(batches)
            if late_count:
                text += _dump(list(islice(late, late_count))) + b"}"
            records_start = records_end
            records_end += record_count * RECORD.size
            front = _BATCH_FRONT.pack(sequence + skip, len(text))
            yield format.frame(format.BATCH, front + text + records[records_start:records_end])
            sequence += skip + record_count
        elif form == _FRAME:
            start = next(layouts)
            sizes = islice(layouts, next(layouts))
            arrays = b"".join(_read_array(reader, size, durations) for size in sizes)
            yield format.frame(text[:_KIND_BYTES], text[_KIND_BYTES:start] + arrays + text[start:])
        else:
            yield text


def _read_records(reader: ColumnReader) -> tuple[list[int], list[int], bytes]:
    """Return the tags and the times of a chunk's records, and the records."""
    first_time = reader.take()
    tags, steps_ns, arguments = reader.take_grouped(2)
    times = list(accumulate(first_time + steps_ns[1:]))
    fields = [0] * (3 * len(tags))
    fields[0::3] = times
    fields[1::3] = arguments
    fields[2::3] = tags
    return tags, times, array("q", fields).tobytes()


def _read_late(reader: ColumnReader, record_times: list[int]) -> Iterator[_LateValue]:
    names = json.loads(reader.take_bytes())
    times = record_times + reader.take()
    rows = zip(*reader.take_grouped(4), strict=True)
    return (
        (times[index], thread, step, names[name], bits_float(bits))
        for name, index, thread, step, bits in rows
    )
