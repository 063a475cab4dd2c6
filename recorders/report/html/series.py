"""The leader's step times and values over time, thinned to what a chart can show."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recorders.events import Event
from recorders.runs.run import Run
from recorders.summary import Summary

#: A chart has this many places across. Up to twice as many samples are drawn one by one.
_PLACES = 600
#: With more attempts than this, a line is not broken between them.
_MAX_BREAKS = 100
#: A time in epoch seconds is only good to a microsecond.
_EDGE_SECONDS = 1e-6
_ENTRIES_BETWEEN_PROGRESS = 4096
#: The columns of a table of samples.
_TIME, _VALUE, _STEP, _ATTEMPT = range(4)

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

    def add(self, epoch_s: float, value: float, step: int | None, attempt: int) -> None:
        """Add a sample. The line is broken where `attempt` changes."""
        self._data.extend((epoch_s, value, math.nan if step is None else step, attempt))

    def thinned(self, since_epoch_s: float, until_epoch_s: float) -> Series:
        """Return the samples of a period, merged where several fall on one place."""
        samples = np.frombuffer(self._data).reshape(-1, 4)
        times = samples[:, _TIME]
        inside = (times >= since_epoch_s - _EDGE_SECONDS) & (times <= until_epoch_s + _EDGE_SECONDS)
        samples = samples[inside]
        samples = samples[np.argsort(samples[:, _TIME], kind="stable")]

        def places(rows: _Floats) -> _Floats:
            if len(rows) <= 2 * _PLACES:
                return np.arange(len(rows), dtype=np.float64)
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
    low, median, high = samples[order[[0, len(order) // 2, -1]]].tolist()
    is_high_farther = high[_VALUE] - median[_VALUE] >= median[_VALUE] - low[_VALUE]
    farthest = high if is_high_farther else low
    return Point(
        epoch_s=farthest[_TIME],
        median=median[_VALUE],
        low=low[_VALUE],
        high=high[_VALUE],
        samples=len(samples),
        step=_step(farthest[_STEP]),
    )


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
        for index, entry in enumerate(process.entries()):
            epoch_s = entry.time_ns / 1e9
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
