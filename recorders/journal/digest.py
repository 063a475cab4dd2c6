"""Writes and reads a digest: the little that a reader needs of all that came before a rollup.

It is stored at the end of that rollup's payload, where releases that do not know it never look.
With it, a reader takes a journal's header and its end, and leaves the rest unread.
"""

from __future__ import annotations

import json
import struct
from array import array
from typing import Any, NamedTuple

from recorders.analysis.timeline.block_sums import (
    AttemptBlocks,
    BlockSums,
    summed_ranges,
    width_for,
)
from recorders.analysis.timeline.digest import Digest
from recorders.analysis.timeline.pace import ForgottenPace, Sample
from recorders.analysis.timeline.readings import is_readings_note
from recorders.analysis.timeline.rollup import Rollup
from recorders.analysis.timeline.state import State
from recorders.analysis.timeline.timeline import Timeline
from recorders.journal.annotations import matches

#: Raise this when the layout, or the meaning of the sums or of the samples, changes. Readers then
#: read such journals whole.
VERSION = 1
#: A shorter journal has no digest, since it is as quick to read whole.
LEAST_JOURNAL_BYTES = 32 << 10
#: Between two digests come this many times their size, so they add at most 4% to a journal.
_SPACING = 25
#: With more breaks in the numbering of steps, a reader fetches them when it needs them.
_MAX_JUMPS = 128
#: With more rollups that hold notes, no further digest is written.
_MAX_NOTED_ROLLUPS = 2048
#: The version, and the length of the JSON that follows. With a length of 0 there is no digest
#: here, but an earlier rollup has one.
_FRONT = struct.Struct("<II")
ELSEWHERE = _FRONT.pack(VERSION, 0)

#: The JSON: the offset, the noted rollups, the jumps, each attempt's first step index and lengths
#: of sums, the readings, and the pace's steps, names, and each sample's number and length.
_INDEX = tuple[
    int,
    list[tuple[int, int]],
    list[int] | None,
    list[tuple[int, dict[str, int]]],
    dict[str, dict[str, float]] | None,
    tuple[int, list[str], list[int], list[int]] | None,
]


class StoredDigest(NamedTuple):
    """Offsets count the bytes from the end of the journal's header."""

    #: Where its rollup's frame begins. If it lies elsewhere, the file is not what was written.
    offset: int
    #: The offset and length of each earlier rollup that has notes other than readings.
    noted: list[tuple[int, int]]
    digest: Digest


class DigestWriter:
    """Keeps a process's digest up to date, and says what to store with each rollup."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._noted: list[tuple[int, int]] = []
        self._jumps: list[int] | None = []
        self._blocks = AttemptBlocks()
        self._due_offset = LEAST_JOURNAL_BYTES
        self._is_possible = True

    def trailer(self, rollup: Rollup, offset: int, *, is_last: bool) -> bytes:
        """Take in the timeline's latest rollup, and return the bytes to end its payload with."""
        if not self._is_possible:
            return b""
        timeline = self._timeline
        if self._jumps is not None and len(self._jumps) + len(rollup.jumps) <= 2 * _MAX_JUMPS:
            self._jumps += rollup.jumps
        else:
            self._jumps = None
        self._blocks.add(timeline.state.attempts, rollup.first_index, rollup.owns, rollup.parts)
        if offset < LEAST_JOURNAL_BYTES:
            return b""
        if offset < self._due_offset and not is_last:
            return ELSEWHERE
        is_leader = timeline.job.leader
        digest = Digest(
            jumps=self._jumps,
            blocks=self._blocks,
            pace=timeline.forgotten_pace() if is_leader else None,
            readings=timeline.readings.latest() if is_leader else None,
        )
        data = encode(StoredDigest(offset, self._noted, digest))
        self._due_offset = offset + _SPACING * len(data)
        return data

    def note_written(self, rollup: Rollup, offset: int, length: int) -> None:
        """Note where that rollup's frame is. Its length is 0 if it was too long to store."""
        if self._is_possible:
            if not all(map(is_readings_note, rollup.notes)):
                self._noted.append((offset, length))
            self._is_possible = length > 0 and len(self._noted) <= _MAX_NOTED_ROLLUPS


def encode(stored: StoredDigest) -> bytes:
    """Return a digest's bytes."""
    digest = stored.digest
    attempts = []
    columns: list[array[float]] = []
    for start, blocks in digest.blocks.by_start.items():
        attempts.append([start, {name: len(sums) for name, sums in blocks.sums.items()}])
        columns += blocks.sums.values()
    pace = None
    if digest.pace:
        samples = digest.pace.samples
        lengths = [len(sample.mean) for sample in samples.values()]
        pace = [digest.pace.steps, digest.pace.names, list(samples), lengths]
        columns += (column for sample in samples.values() for column in sample)
    index = [stored.offset, stored.noted, digest.jumps, attempts, digest.readings, pace]
    text = json.dumps(index, separators=(",", ":")).encode()
    return b"".join([_FRONT.pack(VERSION, len(text)), text, *columns])


def decode(data: bytes, state: State, step_count: int) -> StoredDigest:
    """Read the digest that came with a state of that many steps. Raises ValueError."""
    try:
        version, length = _FRONT.unpack_from(data)
        position = _FRONT.size + length
        index = json.loads(data[_FRONT.size : position])
    except (struct.error, RecursionError) as error:
        raise ValueError("not a digest") from error
    if version != VERSION or not matches(index, _INDEX):
        raise ValueError("not a digest of this version")
    offset, noted, jumps, attempts, readings, pace = index

    def take(kind: str, count: int, most: int) -> array[Any]:
        nonlocal position
        column = array(kind)
        start = position
        position += count * column.itemsize
        if not 0 < count <= most or position > len(data):
            raise ValueError("bad length")
        column.frombytes(data[start:position])
        return column

    ranges = summed_ranges(state.attempts, step_count)
    if [start for start, _ in attempts] != [steps.start for steps in ranges]:
        raise ValueError("bad attempts")
    blocks = AttemptBlocks()
    for steps, (_, counts) in zip(ranges, attempts, strict=True):
        width = width_for(len(steps))
        most = 2 * (len(steps) // width + 1)
        sums = {name: take("d", count // 2 * 2, most) for name, count in counts.items()}
        blocks.by_start[steps.start] = BlockSums(width, sums)
    forgotten = None
    if pace:
        forgotten_steps, names, numbers, lengths = pace
        samples = {
            number: Sample(take("f", count, len(names)), take("f", count, len(names)))
            for number, count in zip(numbers, lengths, strict=True)
        }
        forgotten = ForgottenPace(forgotten_steps, names, samples)
        if not 0 <= forgotten_steps <= step_count:
            raise ValueError("bad pace")
    is_within = all(start >= 0 and 0 < size <= offset - start for start, size in noted)
    if position != len(data) or len(jumps or ()) % 2 or not is_within:
        raise ValueError("bad digest")
    digest = Digest(jumps=jumps, blocks=blocks, pace=forgotten, readings=readings)
    return StoredDigest(offset, noted, digest)
