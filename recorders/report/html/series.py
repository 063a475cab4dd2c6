"""The leader's step times and values over time, thinned to what a chart can show."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recorders.analysis.timeline.dropped import DroppedRecords, TrendPoint
from recorders.events import Event
from recorders.journal.dropped import dropped_in, is_dropped
from recorders.journal.processes import Process
from recorders.journal.reader import read_frames
from recorders.runs.run import Run
from recorders.summary import Summary

#: A chart has this many places across. Up to twice as many samples are drawn one by one.
_PLACES = 600
#: With more attempts than this, a line is not broken between them.
_MAX_BREAKS = 100
#: A time in epoch seconds is only good to a microsecond.
_EDGE_SECONDS = 1e-6
_ENTRIES_BETWEEN_PROGRESS = 4096
_STEPS_AT_ONCE = 8192
#: The columns of a table of samples.
_TIME, _VALUE, _STEP, _ATTEMPT, _COUNT = range(5)

_Floats = NDArray[np.float64]


class Point(NamedTuple):
    """One sample, or the many that fall on one place of a chart."""

    epoch_s: float
    median: float
    low: float
    high: float
    samples: int
    #: The step of the sample that is farthest from the median.
    step: int | None


class Series(NamedTuple):
    """What one chart of lines shows."""

    #: A list for each attempt.
    lines: list[list[Point]]
    #: The time and step of samples that are NaN or infinite; at most one for each place.
    not_finite: list[tuple[float, int | None]]


class Samples:
    """Collects any number of samples of one quantity, to thin them into a `Series`."""

    def __init__(self) -> None:
        self._data = array("d")
        self._has_trends = False

    def add(
        self, epoch_s: float, value: float, step: int | None, attempt: int, count: int = 1
    ) -> None:
        """Add a sample, or `count` like it. The line is broken where `attempt` changes."""
        self._data.extend((epoch_s, value, math.nan if step is None else step, attempt, count))

    def add_trend(self, point: TrendPoint, offset_ns: int, attempt: int) -> None:
        """Add what was kept of samples that have been dropped."""
        self._has_trends = True
        mono_ns, count, low, median, high = point
        epoch_s = (mono_ns + offset_ns) / 1e9
        counts = (1, count - 2, 1) if count > 1 else (0, 1, 0)
        for (value, step), weight in zip((low, median, high), counts, strict=True):
            if weight:
                self.add(epoch_s, value, step, attempt, weight)

    def thinned(self, since_epoch_s: float, until_epoch_s: float) -> Series:
        """Return the samples of a period, merged where several fall on one place."""
        samples = np.frombuffer(self._data).reshape(-1, _COUNT + 1)
        times = samples[:, _TIME]
        inside = (times >= since_epoch_s - _EDGE_SECONDS) & (times <= until_epoch_s + _EDGE_SECONDS)
        samples = samples[inside]
        samples = samples[np.argsort(samples[:, _TIME], kind="stable")]

        def places(rows: _Floats) -> _Floats:
            if len(rows) <= 2 * _PLACES:
                is_own_point = np.ones(len(rows))
                if self._has_trends:
                    # The rows of a trend's point share a time, and stay together.
                    is_own_point[1:] = np.diff(rows[:, _TIME]) != 0
                return np.cumsum(is_own_point)
            length = (until_epoch_s - since_epoch_s) or 1
            return np.floor((rows[:, _TIME] - since_epoch_s) / length * _PLACES)

        is_finite = np.isfinite(samples[:, _VALUE])
        finite = samples[is_finite]
        not_finite = samples[~is_finite]
        not_finite = not_finite[np.unique(places(not_finite), return_index=True)[1]]
        breaks = _changes(finite[:, _ATTEMPT])
        if len(breaks) > _MAX_BREAKS:
            breaks = breaks[:0]
        pieces = zip(np.split(finite, breaks), np.split(places(finite), breaks), strict=True)
        lines = [
            [_point(rows) for rows in np.split(line, _changes(line_places))]
            for line, line_places in pieces
            if len(line)
        ]
        return Series(lines, [(row[_TIME], _step(row[_STEP])) for row in not_finite.tolist()])


def _changes(column: _Floats) -> NDArray[np.intp]:
    """Return the indexes at which a column differs from the row before."""
    return np.flatnonzero(np.diff(column)) + 1


def _step(step: float) -> int | None:
    return None if math.isnan(step) else int(step)


def _point(samples: _Floats) -> Point:
    order = np.argsort(samples[:, _VALUE])
    counts = np.cumsum(samples[order, _COUNT])
    middle = int(np.searchsorted(counts, counts[-1] // 2, side="right"))
    low, median, high = samples[order[[0, middle, -1]]].tolist()
    is_high_farther = high[_VALUE] - median[_VALUE] >= median[_VALUE] - low[_VALUE]
    farthest = high if is_high_farther else low
    return Point(
        epoch_s=farthest[_TIME],
        median=median[_VALUE],
        low=low[_VALUE],
        high=high[_VALUE],
        samples=int(counts[-1]),
        step=_step(farthest[_STEP]),
    )


def _dropped_records(run: Run, process: Process) -> Iterator[DroppedRecords]:
    for name, size in process.reader.files.items():
        yield from dropped_in(read_frames(run.store, name, size))


def _self_times_ns(process: Process, start: int, end: int) -> Iterator[int]:
    """Yield the self times of those steps. Few may be wanted, so they are fetched in parts."""
    for first in range(start, end, _STEPS_AT_ONCE):
        yield from process.timeline.owns(first, min(end, first + _STEPS_AT_ONCE))


def read_series(
    run: Run, summary: Summary, progress: Callable[[int, int], object]
) -> tuple[Series, dict[str, Series]]:
    """Return each step's self time in seconds, and the loop's values, in the summary's period."""
    steps = Samples()
    values: defaultdict[str, Samples] = defaultdict(Samples)
    attempts_by_timeline = defaultdict(list)
    for number, attempt in enumerate(run.leader_ledger.attempts):
        attempts_by_timeline[attempt.timeline].append((number, attempt))
    total = sum(timeline.state.next for timeline in attempts_by_timeline)
    done = 0
    for process in run.processes:
        # The next attempt to begin is the last of the list.
        to_come = attempts_by_timeline.get(process.timeline, [])[::-1]
        if not to_come:
            continue
        self_times_ns: Iterator[int] = iter(())
        number = to_come[-1][0]
        trends = _dropped_records(run, process)
        for index, entry in enumerate(process.entries()):
            epoch_s = entry.time_ns / 1e9
            if is_dropped(entry) and (gone := next(trends, None)):
                # The stretch in which an attempt starts is never dropped.
                while to_come and to_come[-1][1].start.time <= gone.totals.time:
                    number = to_come.pop()[0]
                offset_ns = process.timeline.header.offset_ns
                for point in gone.step_trend:
                    steps.add_trend(point, offset_ns, number)
                for name, trend in gone.value_trends.items():
                    for point in trend:
                        values[name].add_trend(point, offset_ns, number)
                end_index = run.leader_ledger.attempts[number].end.rows
                self_times_ns = _self_times_ns(process, gone.next_step_index, end_index)
            if entry.event is Event.START_STEP:
                while to_come:
                    next_number, attempt = to_come[-1]
                    if entry.time_ns < attempt.epoch_ns(attempt.start.time):
                        break
                    to_come.pop()
                    number = next_number
                    self_times_ns = iter(
                        attempt.timeline.owns(attempt.start.rows, attempt.end.rows)
                    )
                # Only an attempt's last step can be unfinished.
                self_ns = next(self_times_ns, None)
                if self_ns is not None:
                    steps.add(epoch_s, self_ns / 1e9, entry.step, number)
            for name, value in entry.values.items():
                values[name].add(epoch_s, value, entry.step, number)
            done += 1 + len(entry.values)
            if index % _ENTRIES_BETWEEN_PROGRESS == 0:
                progress(done, total)
    period = (summary.start or 0.0, summary.end or 0.0)
    thinned = {name: samples.thinned(*period) for name, samples in values.items()}
    return steps.thinned(*period), {name: found for name, found in thinned.items() if any(found)}
