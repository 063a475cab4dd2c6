"""A store in which a compacted journal appears as the journal that it was made from.

Names, sizes and offsets stay the same, so a reader need not know, and may be half-way through a
journal when it is compacted.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

from recorders.errors import JournalError
from recorders.journal.compacted.container import (
    STUB_BYTES,
    SUFFIX,
    DataFile,
    DataName,
    decode_stub,
    parse_data_name,
)
from recorders.journal.file_names import JOURNAL
from recorders.journal.stores.base import Store
from recorders.journal.stores.segments import (
    Segment,
    SegmentedStore,
    fewest_covering,
    segments_in,
)

#: How many indexes of data files are remembered.
_KEPT_INDEXES = 64
#: Each of several compactions that run at once may replace what a listing has just shown.
_READ_TRIES = 5
#: A bucket gives a longer listing in pages, between which files may come and go.
_PAGE_FILES = 1000


class _Extent(NamedTuple):
    """A range of a journal that is stored as it is."""

    start: int
    end: int
    file: str
    file_offset: int


class Compacted(NamedTuple):
    """Where the bytes of a compacted journal are."""

    data: DataName
    #: What its process wrote afterwards, if it was only taken for dead.
    later: list[_Extent]

    @property
    def size(self) -> int:
        return self.later[-1].end if self.later else self.data.end


class CompactedStore:
    """Joins the data files, stubs and segments of a directory or a bucket into journals."""

    def __init__(self, store: Store) -> None:
        #: The files as they are stored.
        self.stored = store
        self._segmented = SegmentedStore(store)
        #: By journal, as last listed.
        self.compacted: dict[str, Compacted] = {}
        #: The journals that a listing has shown a data file of, even one that is not in use.
        self._with_data: set[str] = set()
        self._data_files: dict[DataName, DataFile] = {}
        self._prefix = ""
        self._listed_sizes: dict[str, int] = {}

    @property
    def location(self) -> str:
        return self.stored.location

    def versions(self) -> dict[str, str]:
        return self.stored.versions()

    def modified_times(self) -> dict[str, float]:
        return self.stored.modified_times()

    def children(self) -> list[Store]:
        return [CompactedStore(child) for child in self.stored.children()]

    def create(self, name: str, data: bytes) -> None:
        self.stored.create(name, data)
        self._delete_data_files(name)

    def delete(self, name: str) -> None:
        # The data goes last, since a stub without it makes the whole run unreadable.
        try:
            self.stored.delete(name)
        except FileNotFoundError:
            if name not in self._with_data:
                raise
        self._delete_data_files(name)

    def _delete_data_files(self, journal: str) -> None:
        self.compacted.pop(journal, None)
        if journal in self._with_data:
            self._with_data.discard(journal)
            for name in filter(parse_data_name, self.stored.files(journal)):
                with contextlib.suppress(FileNotFoundError):
                    self.stored.delete(name)

    def files(self, prefix: str = "") -> dict[str, int]:
        self._prefix = prefix
        listing = self.stored.files(prefix)
        known_sizes = dict(self._listed_sizes) if len(listing) >= _PAGE_FILES else None
        sizes = self.join(listing)
        # A listing is no snapshot: it may have passed the place of a data file before it was made.
        has_bare_stub = any(
            size == STUB_BYTES and name.endswith(JOURNAL) for name, size in sizes.items()
        )
        # It may then also lack the last segments, if it reached them after they were deleted.
        maybe_short = {
            name: size
            for name, size in sizes.items()
            if known_sizes is not None
            and name not in listing
            and size < known_sizes.get(name, math.inf)
        }
        if not has_bare_stub and not maybe_short:
            return sizes
        sizes = self.join(self.stored.files(prefix))
        # One compaction cuts a journal short in only one of two listings.
        for name in maybe_short.keys() & sizes.keys():
            sizes[name] = max(sizes[name], maybe_short[name])
        self._listed_sizes.update(sizes)
        return sizes

    def join(self, listing: Mapping[str, int]) -> dict[str, int]:
        """Return the files that a listing of stored files makes up. Later reads go by it."""
        sizes = self._segmented.join(listing)
        candidates = defaultdict(list)
        for name in [name for name in sizes if name.endswith(SUFFIX)]:
            if data := parse_data_name(name):
                candidates[data.journal].append((sizes.pop(name) == data.stored_bytes, data))
        self._with_data.update(candidates)
        for journal in self.compacted.keys() & sizes.keys() - candidates.keys():
            self.compacted.pop(journal, None)
        segments = segments_in(listing) if candidates else {}
        for journal, found in candidates.items():
            is_whole, data = max(found)
            stub_size = listing.get(journal)
            appended = self._appended(data, stub_size or 0)
            # Before the stub is there, a data file that is not whole is still being written.
            if appended is None or (stub_size is None and not is_whole):
                self.compacted.pop(journal, None)
                continue
            uploaded = [_segment_extent(journal, item) for item in segments.get(journal, ())]
            compacted = Compacted(data, _continuation(data.end, [*appended, *uploaded]))
            self.compacted[journal] = compacted
            sizes[journal] = compacted.size
        self._listed_sizes.update(sizes)
        return sizes

    def _appended(self, data: DataName, stub_size: int) -> list[_Extent] | None:
        """Return what follows the stub, or None if the journal itself is still there."""
        if stub_size <= STUB_BYTES:
            return []
        start = decode_stub(self.stored.read(data.journal, 0, STUB_BYTES))
        if start is None:
            return None
        # The size may be that of the journal which the stub has replaced since.
        stub_size = self.stored.files(data.journal).get(data.journal, STUB_BYTES)
        return [_Extent(start, start + stub_size - STUB_BYTES, data.journal, STUB_BYTES)]

    def read(self, name: str, offset: int, size: int) -> bytes:
        if not name.endswith(JOURNAL):
            return self._segmented.read(name, offset, size)
        with contextlib.suppress(FileNotFoundError):
            data = self._read_journal(name, offset, size)
            end = min(offset + size, self._listed_sizes.get(name, offset + size))
            if offset + len(data) >= end and decode_stub(data) is None:
                return data
        # It may have been compacted since it was listed.
        for _ in range(_READ_TRIES - 1):
            with contextlib.suppress(FileNotFoundError, JournalError):
                return self._list_and_read(name, offset, size)
        return self._list_and_read(name, offset, size)

    def _list_and_read(self, name: str, offset: int, size: int) -> bytes:
        listed_size = self.files(self._prefix if name.startswith(self._prefix) else "").get(name, 0)
        data = self._read_journal(name, offset, size)
        if len(data) < min(size, listed_size - offset):
            raise FileNotFoundError(f"{name} was replaced while it was read")
        if not offset and decode_stub(data) is not None:
            raise JournalError(
                f"{self.location}/{name} was compacted, and its data, {name}.*{SUFFIX}, is "
                "missing. Copy all of a run's files together."
            )
        return data

    def _read_journal(self, name: str, offset: int, size: int) -> bytes:
        compacted = self.compacted.get(name)
        if compacted is None:
            return self._segmented.read(name, offset, size)
        data = b""
        if offset < compacted.data.end:
            data = self._data_file(compacted.data).read(offset, size)
        for extent in compacted.later:
            start = max(extent.start, offset + len(data))
            length = min(extent.end, offset + size) - start
            if length > 0:
                place = extent.file_offset + start - extent.start
                piece = self.stored.read(extent.file, place, length)
                if len(piece) < length:
                    raise FileNotFoundError(f"{extent.file} was replaced while it was read")
                data = data.ljust(start - offset, b"\0") + piece
        return data.ljust(min(size, compacted.size - offset), b"\0")

    def _data_file(self, name: DataName) -> DataFile:
        found = self._data_files.get(name)
        if found is None:
            if len(self._data_files) >= _KEPT_INDEXES:
                self._data_files.clear()
            found = DataFile(name, partial(self.stored.read, str(name)))
            self._data_files[name] = found
        return found


def _segment_extent(journal: str, segment: Segment) -> _Extent:
    return _Extent(segment.start, segment.end, segment.name_in(journal), 0)


def _continuation(end: int, extents: Iterable[_Extent]) -> list[_Extent]:
    """Return the extents that take a journal beyond `end`, in order."""
    by_range = {Segment(extent.start, extent.end): extent for extent in extents}
    return [by_range[segment] for segment in fewest_covering(by_range, end)]
