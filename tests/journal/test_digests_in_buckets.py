"""A run in a local S3 server (moto) and a local GCS emulator is read by ranges, from its ends."""

import pytest

from recorders.journal import file_names
from recorders.journal.stores import open_store
from recorders.journal.stores.bucket import Bucket
from recorders.journal.stores.segments import Segment
from recorders.runs.run import Run
from tests.journal.test_object_storage import server, store  # noqa: F401
from tests.support.digested_runs import frames_of, shrink_limits
from tests.support.rank_histories import job

pytestmark = pytest.mark.slow

SEGMENT_BYTES = 200_000


def test_a_run_in_a_bucket_gives_the_same_summaries_from_a_part_of_its_bytes(store, monkeypatch):  # noqa: F811
    shrink_limits(monkeypatch)
    bucket = open_store(store.dir)
    for rank in job(size=3, steps=900, imported=True):
        data = b"".join(frames_of(rank.end()))
        for start in range(0, len(data), SEGMENT_BYTES):
            piece = data[start : start + SEGMENT_BYTES]
            name = Segment(start, start + len(piece)).name_in(file_names.journal_name(rank.header))
            bucket.create(name, piece)
    whole = Run(bucket, read_all=True).refresh()
    expected = whole.summary()
    lengths = []
    read = Bucket.read

    def counting(self, name, offset, size):
        data = read(self, name, offset, size)
        lengths.append(len(data))
        return data

    monkeypatch.setattr(Bucket, "read", counting)
    quick = Run(bucket).refresh()
    assert quick.summary() == expected
    assert 0 < sum(lengths) < sum(bucket.files().values()) / 4
    window = (expected.start + 300, expected.start + 320)
    assert quick.summary(*window) == whole.summary(*window)
