"""A chunk gives back exactly the bytes that it was made from, whatever they are."""

import math
import random
import struct
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recorders._encoding import RECORD, Batch
from recorders.journal import format
from recorders.journal.compacted import container
from recorders.journal.compacted.chunks import decode_chunk, encode_chunk
from recorders.journal.compacted.columns import ColumnReader, ColumnWriter
from tests.support.compacted_runs import attempt, journal
from tests.support.journals import frames_of, header, story

int64 = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([-(2**63), 2**63 - 1, 0])
records = st.lists(st.builds(RECORD.pack, int64, int64, int64), max_size=5).map(b"".join)
late = st.lists(st.tuples(int64, int64, int64, st.text(max_size=3), st.floats()), max_size=3)
batches = st.builds(Batch, st.integers(0, 2**63 - 1), records, late=late).map(format.encode_batch)
kinds = st.sampled_from([format.BATCH, format.ROLLUP, format.HEADER, format.MAGIC + b"?"])
FRAMES = frames_of(header(), story())
pieces = st.one_of(
    batches,
    st.builds(format.frame, kinds, st.binary(max_size=60)),
    st.binary(max_size=20),
    st.sampled_from(FRAMES),
    st.sampled_from(FRAMES).map(lambda frame: frame[:-3]),
)


def round_trip(data):
    stored = encode_chunk(data)
    assert decode_chunk(stored, len(data)) == data
    return len(stored)


def data_file(stored, size, stored_bytes):
    name = container.DataName("a.journal", 1, size, stored_bytes)
    return container.DataFile(name, lambda offset, length: stored[offset : offset + length])


def encoded(data):
    return container.encode_data(lambda offset, size: data[offset : offset + size], len(data))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(pieces, max_size=8))
@pytest.mark.slow
def test_any_mix_of_frames_and_damage_comes_back(parts):
    round_trip(b"".join(parts))


@pytest.mark.parametrize("count", [0, 1, 95, 96, 97, 98])
def test_columns_of_extreme_values_come_back(count):
    columns = [[(-(2**63), 2**63 - 1)[i % 2] for i in range(count)], list(range(count))]
    writer = ColumnWriter()
    for column in columns:
        writer.add(column)
    reader = ColumnReader(writer.finish(), 10_000)
    assert [reader.take(), reader.take()] == columns


@pytest.mark.parametrize(
    "text",
    [
        b'{"late":[[1,0,1,"a",1]]}',
        b'{"late":[[1,0,1,"a",1.50]]}',
        b'{"late":[[1,0,99999999999999999999,"a",1.5]]}',
        b'{"late":[[1,0,1,"a",1.5]],"new":1}',
        b'{"late":[1]}',
        b'{"late":{"a":1}}',
    ],
)
def test_deferred_values_in_another_spelling_come_back(text):
    round_trip(format.frame(format.BATCH, struct.pack("<qI", 0, len(text)) + text))


def test_deferred_values_take_far_less_room_than_deflated_text():
    rng = random.Random(0)
    mono_ns = 10**15
    data = b""
    for step in range(1000):
        mono_ns += rng.randrange(10**9, 10**9 + 10**7)
        loss = struct.unpack("f", struct.pack("f", rng.gauss(2, 0.1)))[0]
        values = [(mono_ns, 0, step, "loss", math.nan if step == 7 else loss)]
        data += format.encode_batch(Batch(step, RECORD.pack(mono_ns, step, 5), late=values))
    assert round_trip(data) < len(zlib.compress(data)) / 3


def test_any_range_of_a_journal_can_be_read(monkeypatch):
    monkeypatch.setattr(container, "_READ_BYTES", 5000)
    data = journal(attempt(range(900)))[1]
    stored = encoded(data)
    file = data_file(stored, len(data), len(stored))
    assert file.is_intact() and len(stored) < len(data) / 5 and stored.endswith(b"\0")
    rng = random.Random(0)
    for offset in (0, len(data) - 1, len(data), *rng.sample(range(len(data)), 8)):
        size = rng.randrange(1, 100_000)
        assert file.read(offset, size) == data[offset : offset + size]


@pytest.mark.parametrize("place", [0, 10, 300, 3000, -3000, -10, -1])
def test_damage_to_a_data_file_costs_one_chunk_at_most_and_invents_nothing(place):
    data = journal(attempt(range(400)))[1]
    stored = bytearray(encoded(data))
    stored[place] ^= 0x55
    file = data_file(bytes(stored), len(data), len(stored))
    read = file.read(0, len(data))
    is_in_index = abs(place) < 20
    assert file.is_intact() == is_in_index == (read == data)
    assert all(got in (0, wanted) for got, wanted in zip(read, data, strict=True))
    assert data[:1000] == read[:1000] or data[-1000:] == read[-1000:]
