"""Turns a process's batches into the frames of its journal."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator

from recorders import _encoding
from recorders._encoding import Batch
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.timeline import Timeline
from recorders.events import Entry
from recorders.journal import file_names, format
from recorders.journal.digest import DigestWriter
from recorders.journal.stores.base import Store


class FrameWriter:
    """Feeds a timeline, and gives the bytes to append, with a rollup whenever one is due."""

    def __init__(self, header: Header) -> None:
        self.timeline = Timeline(header, bounded=True)
        self._digests = DigestWriter(self.timeline)
        #: How many bytes have followed the header, and the CRC-32 of those since the last rollup.
        self._offset = 0
        self._covered = 0

    def add(self, batch: Batch) -> bytes:
        """Returns the frames to append for this batch."""
        data = format.encode_batch(batch)
        self._covered = zlib.crc32(data, self._covered)
        self._offset += len(data)
        self.timeline.feed(batch)
        return data + self.rollup(is_last=False) if self.timeline.due else data

    def rollup(self, *, is_last: bool = True) -> bytes:
        """Returns the frame of a rollup of everything since the last one."""
        rollup = self.timeline.roll_up()
        trailer = self._digests.trailer(rollup, self._offset, is_last=is_last)
        data = format.encode_rollup(rollup, self._covered, trailer)
        self._digests.note_written(rollup, self._offset, len(data))
        self._offset += len(data)
        self._covered = 0
        return data


def journal_bytes(header: Header, entries: Iterable[Entry]) -> Iterator[bytes]:
    """Yields a whole journal. The entries' times are on the header's clock, and in order."""
    writer = FrameWriter(header)
    yield format.encode_header(header)
    for batch in _encoding.encode(entries):
        yield writer.add(batch)
    yield writer.rollup()


def write_journal(store: Store, header: Header, entries: Iterable[Entry]) -> None:
    """Writes the journal of a process that is over, all at once."""
    store.create(file_names.journal_name(header), b"".join(journal_bytes(header, entries)))


def write_tail(store: Store, header: Header, batch: Batch) -> None:
    """Adds the last records of a process that has died, in a file of their own."""
    data = format.encode_header(header) + format.encode_batch(batch)
    store.create(file_names.tail_name(header, batch.first), data)
