"""A process's steps, data loading and sections, added up over a bounded number of blocks of steps.

The sums are of whole nanoseconds, which floats hold exactly. So they are the same in whatever
pieces and order the steps are added.
"""

from __future__ import annotations

import itertools
import operator
from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence

from recorders.analysis.timeline.rollup import SECTION, Part, Pieces
from recorders.analysis.timeline.state import STEP, AttemptState

LOADING = "data_loading"
#: Blocks begin this wide, in steps. Neighbours are merged whenever there would be too many.
LEAST_WIDTH = 16
MAX_BLOCKS = 128
#: Of a process with more attempts, only the latest have sums.
MAX_ATTEMPTS = 8


def width_for(steps: int) -> int:
    """Return how many steps a block has in an attempt of that many."""
    return LEAST_WIDTH << (steps // (LEAST_WIDTH * MAX_BLOCKS)).bit_length()


class BlockSums:
    """One attempt. Block `i` begins `i * width` steps into it. Its first step is left out."""

    __slots__ = ("sums", "width")

    def __init__(self, width: int = LEAST_WIDTH, sums: dict[str, array[float]] | None = None):
        self.width = width
        #: By `step`, `data_loading`, or `section:` and name: for each block, the nanoseconds and
        #: then how many spans they came from.
        self.sums = sums or {}

    def copy(self) -> BlockSums:
        return BlockSums(self.width, {name: own[:] for name, own in self.sums.items()})

    def add(self, attempt: range, first_index: int, self_ns: Sequence[int], pieces: Pieces) -> None:
        """Add what belongs to the attempt of some steps and parts.

        Args:
            attempt: The indexes of the steps that the attempt has finished so far.
            first_index: The index of the first of these steps.
            self_ns: Their self times.
            pieces: The parts. Phases other than data loading are passed over.
        """
        while self.width < width_for(len(attempt)):
            self._merge_neighbours()
        offset = first_index - attempt.start
        self._add(STEP, offset, range(len(self_ns)), self_ns, len(attempt))
        for name, own in pieces.items():
            for base, part in own if name == LOADING or name.startswith(SECTION) else ():
                # The parts of the unfinished step count too, for they will not come again.
                self._add(name, base - attempt.start, *_in_order(part), len(attempt) + 1)

    def _add(
        self, name: str, offset: int, rows: Sequence[int], lengths_ns: Sequence[float], limit: int
    ) -> None:
        start = bisect_left(rows, 1 - offset)
        stop = bisect_left(rows, limit - offset)
        if start >= stop:
            return
        own = self.sums.setdefault(name, array("d"))
        own.extend([0.0] * ((offset + rows[stop - 1]) // self.width * 2 + 2 - len(own)))
        while start < stop:
            block = (offset + rows[start]) // self.width
            end = bisect_left(rows, (block + 1) * self.width - offset, start, stop)
            own[2 * block] += sum(lengths_ns[start:end])
            own[2 * block + 1] += end - start
            start = end

    def _merge_neighbours(self) -> None:
        self.width *= 2
        for name, own in self.sums.items():
            own.extend([0.0] * (len(own) % 4))
            merged = own[: len(own) // 2]
            merged[::2] = array("d", map(operator.add, own[::4], own[2::4]))
            merged[1::2] = array("d", map(operator.add, own[1::4], own[3::4]))
            self.sums[name] = merged


def _in_order(part: Part) -> tuple[Sequence[int], Sequence[float]]:
    """Return a part's columns in the order of its steps. A device reports sections late."""
    rows = part.rows.tolist()
    if rows == sorted(rows):
        return rows, part.nanoseconds
    order = sorted(range(len(rows)), key=rows.__getitem__)
    return sorted(rows), list(map(part.nanoseconds.__getitem__, order))


class AttemptBlocks:
    """The sums of each of a process's latest attempts."""

    __slots__ = ("by_start",)

    def __init__(self, by_start: dict[int, BlockSums] | None = None) -> None:
        #: By the index of the attempt's first step.
        self.by_start = by_start or {}

    def add(
        self,
        attempts: Sequence[AttemptState],
        first_index: int,
        self_ns: Sequence[int],
        parts: Mapping[str, Part],
    ) -> None:
        """Add the next steps, and the parts that were recorded with them.

        Args:
            attempts: The process's attempts, at least as far as those steps.
            first_index: The index of the first step, which the parts count from.
            self_ns: The self times of the steps.
            parts: As in a rollup.
        """
        ranges = summed_ranges(attempts, first_index + len(self_ns))
        self.by_start = {own.start: self.by_start.get(own.start) or BlockSums() for own in ranges}
        pieces = {name: [(first_index, part)] for name, part in parts.items()}
        for own in ranges:
            self.by_start[own.start].add(own, first_index, self_ns, pieces)


def summed_ranges(attempts: Sequence[AttemptState], step_count: int) -> list[range]:
    """Return the step indexes of the attempts that have sums, among that many steps."""
    starts = {attempt.start.rows for attempt in attempts[-MAX_ATTEMPTS:]}
    edges = [*sorted(start for start in starts if start <= step_count), step_count]
    return list(itertools.starmap(range, itertools.pairwise(edges)))
