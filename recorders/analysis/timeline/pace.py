"""A bounded sample of a process's steps, from which a change of pace is found.

A *sample* is eight steps in a row. A short process is sampled in full. A longer one has a few
hundred samples spread evenly over it, and its latest steps in full. Which steps are sampled depends
only on how many there are, so a training process and a reader take the same samples.
"""

from __future__ import annotations

import math
import zlib
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from operator import add
from typing import Literal, NamedTuple

from recorders.analysis.timeline.rollup import AMOUNT, SECTION, Part
from recorders.analysis.timeline.state import STEP
from recorders.summary import CUSTOM

SAMPLE_STEPS = 8
#: The name of a step's self time together with the phases that come with every step.
CYCLE = "cycle"
#: Hooks time these sections on only some steps. Any other is recorded whenever it runs.
SAMPLED_SECTIONS = ("forward", "backward", "sync", "optimizer")

#: `typical` is the mean of the middle half of a sample's steps, and `mean` is that of all.
Statistic = Literal["typical", "mean"]

_MAX_SPREAD_SAMPLES = 512
_LATEST_SAMPLES = 64
#: A bounded timeline keeps the parts of this many rollups, since values can arrive late.
_KEPT_ROLLUPS = 8

_Pieces = list[tuple[int, Part]]


class Sample(NamedTuple):
    """The figures of eight steps, in the order of `PaceSampler.names`. NaN is "not recorded"."""

    typical: array[float]
    mean: array[float]


class Pace(NamedTuple):
    """The samples of a range of steps."""

    #: Sample `i` stands for the step indexes from `edges[i]` up to `edges[i + 1]`.
    edges: list[int]
    samples: list[Sample]
    #: The place of each name in a sample.
    names: Mapping[str, int]

    def column(self, name: str, statistic: Statistic) -> list[float]:
        """Return one figure of every sample: nanoseconds a step, or an amount a step."""
        place = self.names[name]
        figures = (getattr(sample, statistic) for sample in self.samples)
        missing = math.nan if _is_occasional(name) else 0.0
        return [found[place] if place < len(found) else missing for found in figures]


class ForgottenPace(NamedTuple):
    """What is left of the steps that a bounded timeline has forgotten."""

    #: How many steps those are.
    steps: int
    #: In the order of a sample's figures.
    names: list[str]
    samples: dict[int, Sample]


class PaceSampler:
    """Takes samples when they are asked for, or before a bounded timeline forgets their steps."""

    def __init__(self, self_ns: Callable[[int, int], Sequence[int]], *, bounded: bool) -> None:
        """Takes a function that gives the self times of a range of step indexes."""
        self._self_ns = self_ns
        self._bounded = bounded
        self.names = {CYCLE: 0, STEP: 1}
        self._pieces: dict[str, _Pieces] = {}
        #: The step index at which each of the latest rollups began, and at which the last ended.
        self._rollup_starts: deque[int] = deque()
        self._rolled_steps = 0
        #: By a sample's number, which is its first step index over `SAMPLE_STEPS`.
        self._taken: dict[int, Sample] = {}
        self._forgotten_steps = 0
        #: One sample's number for each group of `2 ** _level` numbers.
        self._level = 0
        self._chosen: list[int] = []

    def add(self, steps: int, parts: Mapping[str, Part]) -> None:
        """Take the parts of the next rollup, which holds that many steps."""
        for name, part in parts.items():
            if part.rows and _is_wanted(name):
                self._pieces.setdefault(name, []).append((self._rolled_steps, part))
        if self._bounded:
            self._rollup_starts.append(self._rolled_steps)
        self._rolled_steps += steps
        if len(self._rollup_starts) >= 2 * _KEPT_ROLLUPS:
            for _ in range(_KEPT_ROLLUPS):
                self._rollup_starts.popleft()
            latest_steps = (_LATEST_SAMPLES + 1) * SAMPLE_STEPS
            self.forget(min(self._rollup_starts[0], self._rolled_steps - latest_steps))

    def forgotten(self) -> ForgottenPace:
        """Return the samples that can no longer be taken from the parts that are kept."""
        end = self._forgotten_steps // SAMPLE_STEPS
        samples = {number: kept for number, kept in self._taken.items() if number < end}
        return ForgottenPace(self._forgotten_steps, list(self.names), samples)

    def resume(self, forgotten: ForgottenPace, first_index: int) -> None:
        """Carry on from another sampler. The next rollup to be added begins at that step index."""
        self.names = {name: place for place, name in enumerate(forgotten.names)}
        self._taken = dict(forgotten.samples)
        self._forgotten_steps = forgotten.steps
        self._rolled_steps = first_index

    def revise(self, index: int) -> None:
        """Drop the samples from a step index on, because more has been recorded about them."""
        first = max(index, self._forgotten_steps) // SAMPLE_STEPS
        self._taken = {number: kept for number, kept in self._taken.items() if number < first}

    def pace(self, steps: range, step_count: int, fresh: Mapping[str, Part]) -> Pace:
        """Return the samples that lie wholly within a range of step indexes.

        Args:
            steps: The range.
            step_count: How many steps the process has finished.
            fresh: The parts since the last rollup.
        """
        count = step_count // SAMPLE_STEPS
        first_latest = max(0, count - _LATEST_SAMPLES)
        spread = [number for number in self._choose(count) if number < first_latest]
        numbers = [*spread, *range(first_latest, count)]
        self._taken = {number: self._taken[number] for number in numbers if number in self._taken}
        low = -(-steps.start // SAMPLE_STEPS)
        high = steps.stop // SAMPLE_STEPS
        numbers = numbers[bisect_left(numbers, low) : bisect_left(numbers, high)]
        self._take(numbers, fresh)
        starts = [n if n >= first_latest else n >> self._level << self._level for n in numbers]
        edges = [steps.start, *(start * SAMPLE_STEPS for start in starts[1:]), steps.stop]
        return Pace(edges, [self._taken[number] for number in numbers], self.names)

    def _choose(self, count: int) -> list[int]:
        """Return the evenly spread samples among that many. The last may lie beyond them."""
        while count > _MAX_SPREAD_SAMPLES << self._level:
            self._level += 1
            self._chosen = []
        groups = -(-count >> self._level)
        self._chosen += [_pick(group, self._level) for group in range(len(self._chosen), groups)]
        return self._chosen

    def forget(self, index: int) -> None:
        """Take the samples before a step index, and drop the parts that they were taken from."""
        end = -(-min(index, self._rolled_steps - SAMPLE_STEPS) // SAMPLE_STEPS)
        if end * SAMPLE_STEPS <= self._forgotten_steps:
            return
        chosen = self._choose(self._rolled_steps // SAMPLE_STEPS)
        numbers = chosen[: bisect_left(chosen, end)]
        self._taken = {number: self._taken[number] for number in numbers if number in self._taken}
        self._take(numbers, {})
        self._forgotten_steps = end * SAMPLE_STEPS
        for pieces in self._pieces.values():
            del pieces[: bisect_left(pieces, self._forgotten_steps, key=_last_index)]

    def _take(self, numbers: Sequence[int], fresh: Mapping[str, Part]) -> None:
        missing = [number for number in numbers if number not in self._taken]
        if not missing:
            return
        pieces = dict(self._pieces)
        for name, part in fresh.items():
            if part.rows and _is_wanted(name):
                pieces[name] = [*pieces.get(name, ()), (self._rolled_steps, part)]
        for name in pieces:
            self.names.setdefault(name, len(self.names))
        for number in missing:
            self._taken[number] = self._sample(number * SAMPLE_STEPS, pieces)

    def _sample(self, start: int, pieces: Mapping[str, _Pieces]) -> Sample:
        self_ns: list[float] = list(self._self_ns(start, start + SAMPLE_STEPS))
        self_ns = self_ns if len(self_ns) == SAMPLE_STEPS else [math.nan] * SAMPLE_STEPS
        cycle_ns = self_ns
        columns = {STEP: self_ns}
        for name, own in pieces.items():
            column = _by_step(own, start)
            if not name.startswith((SECTION, AMOUNT)):
                cycle_ns = list(map(add, cycle_ns, column))
            columns[name] = [value for value in column if value] if _is_occasional(name) else column
        columns[CYCLE] = cycle_ns
        sample = Sample(array("f"), array("f"))
        for name in self.names:
            ordered = sorted(columns.get(name, ()))
            quarter = len(ordered) // 4
            sample.typical.append(_mean(ordered[quarter : len(ordered) - quarter]))
            sample.mean.append(_mean(ordered))
        return sample


def _is_wanted(name: str) -> bool:
    """Return whether it can come with every step. Saves and evaluations are timed apart."""
    return name == "data_loading" or name.startswith((SECTION, AMOUNT, CUSTOM))


def _is_occasional(name: str) -> bool:
    """Return whether a step without a record of it may still have had it."""
    return name.startswith(AMOUNT) or name.removeprefix(SECTION) in SAMPLED_SECTIONS


def _pick(group: int, level: int) -> int:
    """Return the sample that stands for a group. It also stands for one of the group's halves.

    A checksum chooses the half, so that work with a regular period is not always hit or missed.
    """
    for depth in range(level, 0, -1):
        group = 2 * group + (zlib.crc32(b"%d/%d" % (depth, group)) % 251 & 1)
    return group


def _last_index(piece: tuple[int, Part]) -> int:
    return piece[0] + piece[1].rows[-1]


def _by_step(pieces: _Pieces, start: int) -> list[float]:
    """Return what the pieces hold for each of a sample's steps."""
    column = [0.0] * SAMPLE_STEPS
    for place in range(bisect_left(pieces, start, key=_last_index), len(pieces)):
        base, (rows, values) = pieces[place]
        first = start - base
        if rows[0] >= first + SAMPLE_STEPS:
            break
        entries = slice(bisect_left(rows, first), bisect_left(rows, first + SAMPLE_STEPS))
        for row, value in zip(rows[entries], values[entries], strict=False):
            if 0 <= row - first < SAMPLE_STEPS:
                column[row - first] += value
    return column


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else math.nan
