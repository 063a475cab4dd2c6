"""The self time and number of each step of a process, and the phases and sections among them."""

from __future__ import annotations

import contextlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from operator import itemgetter

from recorders.analysis.timeline.rollup import AMOUNT, Part, Pieces, Rollup
from recorders.analysis.timeline.state import StepRange

#: A section that a device reports more than this many steps late is not looked for.
LATE_STEPS = 256


class StepColumns:
    """Holds the steps that have been rolled up. Methods take the later ones as `fresh`."""

    def __init__(self, *, keep_parts: bool) -> None:
        self._keep_parts = keep_parts
        #: The index of the first step that is kept.
        self.first_index = 0
        self._self_ns = array("q")
        self._jump_indexes = array("q")
        self._jump_steps = array("q")
        self._parts: Pieces = {}

    @property
    def end_index(self) -> int:
        """The index after the last step that is kept."""
        return self.first_index + len(self._self_ns)

    def add(self, rollup: Rollup) -> None:
        """Append the steps of the next rollup."""
        if self._keep_parts:
            for name, part in rollup.parts.items():
                if not name.startswith(AMOUNT):
                    self._parts.setdefault(name, []).append((self.end_index, part))
        self._self_ns.extend(rollup.owns)
        self._jump_indexes.extend(rollup.jumps[::2])
        self._jump_steps.extend(rollup.jumps[1::2])

    def prepend(self, earlier: StepColumns) -> None:
        """Take the steps and parts that come right before those that are kept."""
        self.first_index = earlier.first_index
        self._self_ns = earlier._self_ns + self._self_ns
        later = self._parts
        self._parts = earlier.parts({})
        for name, pieces in later.items():
            self._parts.setdefault(name, []).extend(pieces)

    def prepend_jumps(self, jumps: array[int]) -> None:
        """Take the jumps of earlier rollups, laid out as in one."""
        self._jump_indexes[:0] = jumps[::2]
        self._jump_steps[:0] = jumps[1::2]

    def keep(self, steps: int) -> None:
        """Forget all but that many steps, once there are half as many again."""
        if len(self._self_ns) > steps * 3 // 2:
            self.forget_before(self.end_index - steps)

    def forget_before(self, index: int) -> None:
        """Forget the steps before an index."""
        if index <= self.first_index:
            return
        del self._self_ns[: index - self.first_index]
        self.first_index = index
        old = max(0, bisect_right(self._jump_indexes, self.first_index) - 1)
        del self._jump_indexes[:old]
        del self._jump_steps[:old]
        for pieces in self._parts.values():
            del pieces[: max(0, bisect_right(pieces, self.first_index, key=itemgetter(0)) - 1)]

    def self_ns(self, start: int, end: int, fresh: Sequence[int]) -> array[int]:
        """Return the self times of the steps with those indexes, as far as they are kept."""
        found = self._self_ns[max(0, start - self.first_index) : max(0, end - self.first_index)]
        found.extend(fresh[max(0, start - self.end_index) : max(0, end - self.end_index)])
        return found

    def jumps(self, fresh: Sequence[tuple[int, int]]) -> tuple[array[int], array[int]]:
        """Return the indexes and numbers of the steps that are not the last plus one."""
        indexes = self._jump_indexes + array("q", map(itemgetter(0), fresh))
        return indexes, self._jump_steps + array("q", map(itemgetter(1), fresh))

    def parts(self, fresh: dict[str, Part]) -> Pieces:
        """Return the pieces of each phase and section, with the index that each counts from."""
        parts = {name: list(pieces) for name, pieces in self._parts.items()}
        for name, part in fresh.items():
            parts.setdefault(name, []).append((self.end_index, part))
        return parts

    def parts_of_step(self, index: int, fresh: dict[str, Part]) -> list[tuple[str, float]]:
        """Return the name and nanoseconds of each phase and section that ran in one step."""
        found = []
        for name in {**self._parts, **fresh}:
            kept = self._parts.get(name, [])
            start = max(0, bisect_left(kept, index, key=itemgetter(0)) - 1)
            pieces = kept[start : bisect_right(kept, index + LATE_STEPS, key=itemgetter(0))]
            if name in fresh and self.end_index <= index + LATE_STEPS:
                pieces.append((self.end_index, fresh[name]))
            for base, (rows, lengths_ns) in pieces:
                with contextlib.suppress(ValueError):
                    place = -1
                    while True:
                        place = rows.index(index - base, place + 1)
                        found.append((name, lengths_ns[place]))
        return found

    def numbering(
        self, steps: StepRange, end: tuple[int, int] | None, fresh: Sequence[tuple[int, int]]
    ) -> Callable[[int], int]:
        """Return a function from the index of a step in the range to its number."""
        indexes = self._jump_indexes
        numbers = self._jump_steps
        if end and indexes and steps.row < indexes[0] < end[0]:
            end = (indexes[0], numbers[0])

        def step_of(index: int) -> int:
            if place := bisect_right(fresh, index, key=itemgetter(0)):
                return fresh[place - 1][1] + index - fresh[place - 1][0]
            if place := bisect_right(indexes, index):
                return numbers[place - 1] + index - indexes[place - 1]
            if end and end[0] > steps.row:
                along = (end[1] - steps.step) * (index - steps.row) // (end[0] - steps.row)
                return steps.step + along
            return steps.step + index - steps.row

        return step_of
