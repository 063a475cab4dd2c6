"""A file as immutable segments, for stores that cannot append.

The segment `NAME.START-END.seg` holds those bytes of the file `NAME`. Segments may overlap, since a
writer merges small ones and only then deletes them.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from recorders.journal.stores.base import Store

SEGMENT_SUFFIX = ".seg"
_SEGMENT = re.compile(r"(.+)\.(\d{1,15})-(\d{1,15})\.seg", re.ASCII)
#: A missing range reads as zeros, which is damage like any other. More than this ends the file.
_MAX_HOLES = 1 << 30


class Segment(NamedTuple):
    """A range of a file's bytes."""

    start: int
    end: int

    def name_in(self, file: str) -> str:
        return f"{file}.{self.start}-{self.end}{SEGMENT_SUFFIX}"


class SegmentedStore:
    """A store in which the segments of each file appear as that file."""

    def __init__(self, store: Store) -> None:
        self._store = store
        #: By file: the fewest segments that cover it, rising.
        self._segments: dict[str, list[Segment]] = {}

    @property
    def location(self) -> str:
        return self._store.location

    def create(self, name: str, data: bytes) -> None:
        self._store.create(name, data)

    def delete(self, name: str) -> None:
        self._store.delete(name)

    def versions(self) -> dict[str, str]:
        return self._store.versions()

    def modified_times(self) -> dict[str, float]:
        return self._store.modified_times()

    def children(self) -> list[Store]:
        return [SegmentedStore(child) for child in self._store.children()]

    def files(self, prefix: str = "") -> dict[str, int]:
        return self.join(self._store.files(prefix))

    def join(self, listing: Mapping[str, int]) -> dict[str, int]:
        """Returns the files that a listing of stored files makes up. Later reads go by it."""
        sizes = {name: size for name, size in listing.items() if not _parse(name)}
        for name in self._segments.keys() & sizes.keys():
            self._segments.pop(name, None)
        for name, segments in segments_in(listing).items():
            if name not in sizes:
                cover = fewest_covering(segments)
                self._segments[name] = cover
                sizes[name] = cover[-1].end if cover else 0
        return sizes

    def read(self, name: str, offset: int, size: int) -> bytes:
        if name not in self._segments:
            return self._store.read(name, offset, size)
        try:
            return self._join(name, offset, size)
        except FileNotFoundError:
            # The writer has merged segments since they were listed.
            self.files(name)
            return self._join(name, offset, size)

    def _join(self, name: str, offset: int, size: int) -> bytes:
        segments = self._segments.get(name)
        if segments is None:
            raise FileNotFoundError(f"{name} is no longer stored in segments")
        data = bytearray()
        for segment in segments[bisect_right(segments, offset, key=lambda segment: segment.end) :]:
            data += bytes(max(0, min(segment.start - offset, size) - len(data)))
            if len(data) >= size:
                break
            at = offset + len(data)
            wanted = min(size - len(data), segment.end - at)
            data += self._store.read(segment.name_in(name), at - segment.start, wanted)
        return bytes(data)


def _parse(name: str) -> re.Match[str] | None:
    return _SEGMENT.fullmatch(name) if name.endswith(SEGMENT_SUFFIX) else None


def segments_in(listing: Mapping[str, int]) -> dict[str, list[Segment]]:
    """Returns the whole segments in a listing, by the file that they make up."""
    found: defaultdict[str, list[Segment]] = defaultdict(list)
    for name, size in listing.items():
        if parts := _parse(name):
            segment = Segment(start=int(parts[2]), end=int(parts[3]))
            # One that is short is still being written.
            if size == segment.end - segment.start > 0:
                found[parts[1]].append(segment)
    return found


def fewest_covering(segments: Iterable[Segment], end: int = 0) -> list[Segment]:
    """Returns the segments that go beyond `end` in order, without those that others contain."""
    cover = []
    missing_bytes = 0
    for segment in sorted(segments, key=lambda segment: (segment.start, -segment.end)):
        hole = max(0, segment.start - end)
        if end < segment.end and missing_bytes + hole <= _MAX_HOLES:
            cover.append(segment)
            end = segment.end
            missing_bytes += hole
    return cover
