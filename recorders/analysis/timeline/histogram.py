"""Step times in bounded memory."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from math import ceil

from recorders import summary

#: A bucket holds the times that share this many leading bits, so it is under 0.8% wide.
_BITS = 8

#: By a bucket's lower bound: how many times it holds, their sum and the largest.
Histogram = dict[int, list[int]]


def median(samples: Sequence[int]) -> int:
    """Return the median, rounded down."""
    ordered = sorted(samples)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) // 2


def add(histogram: Histogram, samples: Iterable[int]) -> Histogram:
    """Add nanoseconds to a histogram, and return it."""
    # Sorting first keeps the work for each sample out of Python.
    ordered = sorted(samples)
    start = 0
    while start < len(ordered):
        shift = max(0, ordered[start].bit_length() - _BITS)
        bound = ordered[start] >> shift << shift
        end = bisect_left(ordered, bound + (1 << shift), start)
        _put(histogram, bound, end - start, sum(ordered[start:end]), ordered[end - 1])
        start = end
    return histogram


def merged(histograms: Iterable[Histogram]) -> Histogram:
    """Return a new histogram that holds the times of all those."""
    result: Histogram = {}
    for histogram in histograms:
        merge_into(result, histogram)
    return result


def merge_into(histogram: Histogram, more: Histogram) -> None:
    """Add the times of the second histogram to the first."""
    if not histogram:
        histogram.update(zip(more, map(list, more.values()), strict=True))
        return
    for bound, bucket in more.items():
        _put(histogram, bound, *bucket)


def _put(histogram: Histogram, bound: int, count: int, total: int, largest: int) -> None:
    if bucket := histogram.get(bound):
        bucket[0] += count
        bucket[1] += total
        bucket[2] = max(bucket[2], largest)
    else:
        histogram[bound] = [count, total, largest]


def step_times(histogram: Histogram, recent: Sequence[int]) -> summary.StepTimes:
    """Return the percentiles, each the mean of the bucket that holds its nearest rank."""
    rows = [histogram[bound] for bound in sorted(histogram)]
    if not rows:
        return summary.StepTimes()
    buckets = tuple((total / count / 1e9, count) for count, total, _ in rows)
    steps = sum(count for _, count in buckets)

    def percentile(percent: int) -> float:
        rank = ceil(steps * percent / 100)
        for seconds, count in buckets:  # noqa: B007
            rank -= count
            if rank <= 0:
                break
        return seconds

    middle = median(recent) if recent else 0
    return summary.StepTimes(
        buckets=buckets,
        count=steps,
        total=sum(row[1] for row in rows) / 1e9,
        p50=percentile(50),
        p90=percentile(90),
        p99=percentile(99),
        max=rows[-1][2] / 1e9,
        recent=middle / 1e9 if recent else None,
        deviation=sum(abs(x - middle) for x in recent) / len(recent) / 1e9 if recent else None,
    )
