"""A run's attempts and downtime laid end to end, and the share of each that falls in a window."""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from recorders.analysis.goodput.attempts import AttemptLedger
from recorders.analysis.goodput.capacity import Capacity, capacity_at, split_by_capacity
from recorders.analysis.timeline.settings import Rates
from recorders.analysis.timeline.state import OTHER

#: The category of a process's start-up before it began to measure, mostly imports.
LAUNCH_CATEGORY = "training_preparation"


class Segment(NamedTuple):
    """Time by category, spent at one capacity."""

    capacity: Capacity
    nanoseconds: Mapping[str, int]


@dataclass(kw_only=True)
class Share:
    """One attempt's part of a window, with the time between it and the attempt before."""

    index: int
    attempt: AttemptLedger
    rates: Rates
    segments: list[Segment] = field(default_factory=list)
    #: The sum of the segments, and the part of it that was start-up before the attempt began.
    nanoseconds: Counter[str] = field(default_factory=Counter)
    launch_ns: int = 0
    #: The indexes of the steps that finished in it, and how many of them were kept.
    rows: list[range] = field(default_factory=list)
    kept_steps: int = 0
    saves: int = 0
    #: Whether the window leaves out the attempt's start, and its end.
    is_start_cut: bool = False
    is_end_cut: bool = False

    def add(self, capacity: Capacity, nanoseconds: Mapping[str, int]) -> None:
        """Add time that was spent at one capacity."""
        self.segments.append(Segment(capacity, nanoseconds))
        self.nanoseconds.update(nanoseconds)


class Period:
    """Places a run's attempts on one axis. An *offset* is nanoseconds since the run's start."""

    def __init__(
        self,
        attempts: Sequence[AttemptLedger],
        rates: Mapping[str, float],
        exclude: Iterable[tuple[int, int]] = (),
    ) -> None:
        """Takes rates that replace the recorded ones, and epoch nanoseconds to leave out."""
        self.attempts = attempts
        self._rates = rates
        #: The offset at which each attempt ends.
        self._ends = list(
            itertools.accumulate([a.gap + a.until - a.state.start.time for a in attempts])
        )
        self.length = self._ends[-1]
        self._excluded = sorted(
            (self.offset_of(low), self.offset_of(high)) for low, high in exclude
        )

    def rates(self, index: int) -> Rates:
        """Return the rates of an attempt."""
        recorded = self.attempts[index].timeline.header.rates
        if "price_per_hour" in self._rates:
            recorded = replace(recorded, price_per_accelerator_hour=None)
        if "flops_per_token" in self._rates:
            recorded = replace(recorded, flops_per_step=None)
        return replace(recorded, **self._rates) if self._rates else recorded

    def first_offset(self, index: int) -> int:
        """Return the offset at which the downtime before an attempt begins."""
        return self._ends[index - 1] if index else 0

    def start_offset(self, index: int) -> int:
        """Return the offset at which an attempt starts."""
        return self.first_offset(index) + self.attempts[index].gap

    def offset_of(self, epoch_ns: int) -> int:
        """Return the offset of a time, by the wall clock of the attempt that it is in or after."""
        limit = self.length
        for index in reversed(range(len(self.attempts))):
            attempt = self.attempts[index]
            into_ns = epoch_ns - attempt.epoch_ns(attempt.start.time)
            if into_ns >= 0:
                return min(self.start_offset(index) + into_ns, limit)
            limit = self.start_offset(index)
        return 0

    def epoch_of(self, offset: int) -> float:
        """Return the epoch seconds of an offset."""
        index = max(0, bisect_right(range(len(self.attempts)), offset, key=self.start_offset) - 1)
        attempt = self.attempts[index]
        return attempt.timeline.epoch(attempt.start.time + offset - self.start_offset(index))

    def indexes(self, low: int, high: int) -> range:
        """Return the attempts that are at least partly in a window, or whose downtime is."""
        every = range(len(self.attempts))
        # One of no length on a border belongs to the later side, unless the run ends there.
        first = min(bisect_right(self._ends, low), bisect_left(every, low, key=self.first_offset))
        if high == self.length:
            return every[first:]
        return every[first : bisect_left(every, high, key=self.first_offset)]

    def holds(self, index: int, mono_ns: int, low: int, high: int) -> bool:
        """Return whether an instant of an attempt is inside. A border is on the earlier side."""
        offset = self.start_offset(index) + mono_ns - self.attempts[index].start.time

        def is_after(border: int) -> bool:
            return offset > border or self.first_offset(index) >= border

        if any(since <= offset < until for since, until in self._excluded):
            return False
        return is_after(low) and (high == self.length or not is_after(high))

    def included(self, low: int, high: int) -> Iterator[tuple[int, int]]:
        """Yield the parts of a range of offsets that are not excluded."""
        for since, until in self._excluded:
            if since < until and since < high and until > low:
                if since > low:
                    yield low, since
                low = until
        if low <= high:
            yield low, high

    def included_ns(self, low: int, high: int) -> int:
        """Return how much of a range of offsets is not excluded."""
        return sum(until - since for since, until in self.included(low, high))

    def share(self, index: int, low: int, high: int) -> Share:
        """Return an attempt's part of a window."""
        share = Share(
            index=index,
            attempt=self.attempts[index],
            rates=self.rates(index),
            is_start_cut=low > self.start_offset(index),
            is_end_cut=high < self._ends[index],
        )
        for since, until in self.included(low, high):
            if since <= self._ends[index] and until >= self.first_offset(index):
                self._add_time_before(share, since, until)
                self._add_time_within(share, since, until)
        return share

    def _add_time_before(self, share: Share, low: int, high: int) -> None:
        attempt = share.attempt
        start = self.start_offset(share.index)
        launch = start - attempt.launch_ns
        downtime_ns = max(0, min(high, launch) - max(low, self.first_offset(share.index)))
        launch_ns = max(0, min(high, start) - max(low, launch))
        if downtime_ns or launch_ns:
            share.launch_ns += launch_ns
            capacity = capacity_at(attempt, share.rates, attempt.start.time)
            share.add(capacity, {"restart": downtime_ns, LAUNCH_CATEGORY: launch_ns})

    def _add_time_within(self, share: Share, low: int, high: int) -> None:
        attempt = share.attempt
        offset = self.start_offset(share.index)
        since_ns = min(attempt.until, attempt.start.time + max(0, low - offset))
        until_ns = min(attempt.until, attempt.start.time + max(0, high - offset))
        start = attempt.at(since_ns)
        end = attempt.end if high >= self._ends[share.index] else attempt.at(until_ns)
        for capacity, earlier, later in split_by_capacity(attempt, share.rates, start, end):
            share.add(capacity, attempt.breakdown(earlier, later))
        # Nothing is known yet of the time since a running process was last seen.
        if unseen_ns := until_ns - since_ns - (end.time - start.time):
            share.add(capacity_at(attempt, share.rates, until_ns), {OTHER: unseen_ns})
        share.rows.append(range(start.rows, end.rows))
        share.kept_steps += attempt.kept_rows(start, end)
        share.saves += end.saves - start.saves
