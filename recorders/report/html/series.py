"""The leader's step times and values over time, thinned to what a chart can show."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recorders.events import Event
from recorders.runs.run import Run
from recorders.summary import Summary

_BUCKETS = 600
#: With more attempts than this, a line is not broken between them.
_MAX_BREAKS = 100
_Column = NDArray[np.float64]


class Point(NamedTuple):
    """One sample, or the many that fall on one place of a chart."""

    time: float
    median: float
    low: float
    high: float
    samples: int
    #: The step of the sample that is farthest from the median.
    step: int | None


class Series(NamedTuple):
    #: A list for each attempt.
    lines: list[list[Point]]
    #: The time and step of samples that are NaN or infinite; at most one for each place.
    not_finite: list[tuple[float, int | None]]


class _Samples:
    def __init__(self) -> None:
        #: Time, value, step (NaN for none) and attempt, one sample after another.
        self.data = array("d")

    def thinned(self, start: float, end: float) -> Series:
        samples = np.frombuffer(self.data).reshape(-1, 4)
        # An epoch float is only good to a microsecond.
        samples = samples[(samples[:, 0] >= start - 1e-6) & (samples[:, 0] <= end + 1e-6)]
        samples = samples[np.argsort(samples[:, 0], kind="stable")]
        finite = np.isfinite(samples[:, 1])

        def places(times: _Column) -> _Column:
            if len(times) <= 2 * _BUCKETS:
                return np.arange(len(times), dtype=np.float64)
            return np.floor((times - start) / ((end - start) or 1) * _BUCKETS)

        bad, good = samples[~finite], samples[finite]
        bad = bad[np.unique(places(bad[:, 0]), return_index=True)[1]]
        breaks = np.flatnonzero(np.diff(good[:, 3])) + 1
        breaks = breaks[: 0 if len(breaks) > _MAX_BREAKS else None]
        lines = [
            [_point(part) for part in np.split(line, np.flatnonzero(np.diff(where)) + 1)]
            for line, where in zip(
                np.split(good, breaks), np.split(places(good[:, 0]), breaks), strict=True
            )
            if len(line)
        ]
        return Series(lines, [(time, _step(step)) for time, _, step, _ in bad.tolist()])


def _step(step: float) -> int | None:
    return int(step) if step == step else None


def _point(samples: _Column) -> Point:
    order = np.argsort(samples[:, 1])
    low, median, high = samples[order[[0, len(order) // 2, -1]]].tolist()
    time, _, step, _ = high if high[1] - median[1] >= median[1] - low[1] else low
    return Point(time, median[1], low[1], high[1], len(samples), _step(step))


def read_series(
    run: Run, summary: Summary, progress: Callable[[int, int], object]
) -> tuple[Series, dict[str, Series]]:
    """Each step's own time in seconds, and the loop's values by name, in the summary's period."""
    accounts = next(iter(run.ranks.values())).accounts
    steps = _Samples()
    values: defaultdict[str, _Samples] = defaultdict(_Samples)
    total, done = sum(t.state.next for t in {account.timeline for account in accounts}), 0
    by_timeline = defaultdict(list)
    for number, account in enumerate(accounts):
        by_timeline[account.timeline].append((number, account))
    for process in run.processes:
        waiting = by_timeline.get(process.timeline, [])[::-1]
        if not waiting:
            continue
        owns: Iterator[int] = iter(())
        number = waiting[-1][0]
        for index, entry in enumerate(process.entries()):
            time, step = entry.time_ns / 1e9, np.nan if entry.step is None else entry.step
            if entry.event is Event.START_STEP:
                while waiting and entry.time_ns >= waiting[-1][1].epoch_ns(
                    waiting[-1][1].start.time
                ):
                    number, account = waiting.pop()
                    owns = iter(process.timeline.owns(account.start.rows, account.end.rows))
                # Only an attempt's last step can be unfinished.
                if (own := next(owns, None)) is not None:
                    steps.data.extend((time, own / 1e9, step, number))
            for name, value in entry.values.items():
                values[name].data.extend((time, value, step, number))
            done += 1 + len(entry.values)
            if index % 4096 == 0:
                progress(done, total)
    period = (summary.start or 0.0, summary.end or 0.0)
    thinned = {name: samples.thinned(*period) for name, samples in values.items()}
    return steps.thinned(*period), {name: found for name, found in thinned.items() if any(found)}
