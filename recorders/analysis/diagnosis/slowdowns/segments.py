"""Splits a noisy series into segments of steady level. The values are logarithms of a pace."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

#: A border between two segments must explain this many times the variance of the noise.
PENALTY = 16.0
#: No clock is steadier than this share.
_LEAST_NOISE = 0.002
#: A value counts for no more than this many times the noise beyond the median of its neighbours.
_CLIP_NOISES = 2.5
_NEIGHBOURS = 5
#: For normal noise, this share of the changes between neighbours is below 1.81 deviations.
_QUANTILE = 0.8
_QUANTILE_NOISES = 1.81
_MAX_LAG = 2
_VALUES_PER_LAG = 32
#: A burst is shorter than this, and this many times the noise high. This many make a habit.
_BURST_VALUES = 7
_BURST_NOISES = 1.8
_FEWEST_BURSTS = 3


class Segment(NamedTuple):
    """A range of a series, and its mean."""

    start: int
    end: int
    level: float


def noise_of(values: Sequence[float], *, max_lag: int = _MAX_LAG) -> float:
    """Return the standard deviation of the noise, unmoved by outliers and changes of level."""
    noises = [_LEAST_NOISE]
    # Neighbours can be alike, when the noise drifts. Values further apart then differ more.
    for lag in range(1, min(max_lag, len(values) // _VALUES_PER_LAG + 1) + 1):
        changes = sorted(abs(b - a) for a, b in zip(values, values[lag:], strict=False))
        noises.append(changes[int(_QUANTILE * (len(changes) - 1))] / _QUANTILE_NOISES)
    return max(noises)


def without_bursts(values: Sequence[float], noise: float) -> list[float]:
    """Return the series without its short high bursts, if it has them again and again."""
    if len(values) < 3 * _BURST_VALUES:
        return list(values)
    # The floor follows every change of level that lasts, and passes under all that is shorter.
    padded = [values[0], *values, values[-1]]
    steady = [sorted(padded[i : i + 3])[1] for i in range(len(values))]
    lows = [min(steady[i : i + _BURST_VALUES]) for i in range(len(values) - _BURST_VALUES + 1)]
    floor = [max(lows[max(0, i - _BURST_VALUES + 1) : i + 1]) for i in range(len(values))]
    heights = [value - low for value, low in zip(values, floor, strict=True)]
    usual = median(heights)
    is_high = [height > usual + _BURST_NOISES * noise for height in heights]
    bursts = sum(high and len(list(group)) > 1 for high, group in itertools.groupby(is_high))
    if bursts < _FEWEST_BURSTS:
        return list(values)
    rows = zip(values, floor, is_high, strict=True)
    return [low + usual if high else value for value, low, high in rows]


def without_spikes(values: Sequence[float], noise: float) -> list[float]:
    """Return the series with each lone high or low value pulled towards its neighbours."""
    reach = _CLIP_NOISES * noise
    last_start = max(0, len(values) - _NEIGHBOURS)
    clipped = []
    for index, value in enumerate(values):
        start = min(max(0, index - _NEIGHBOURS // 2), last_start)
        neighbours = sorted(values[start : start + _NEIGHBOURS])
        middle = neighbours[len(neighbours) // 2]
        clipped.append(min(max(value, middle - reach), middle + reach))
    return clipped


def split(values: Sequence[float], noise: float) -> list[Segment]:
    """Return the segments, by joining neighbours until each border stands out from the noise."""
    sums = [0.0, *itertools.accumulate(values)]

    def gain(start: int, border: int, end: int) -> float:
        left = border - start
        right = end - border
        step = (sums[border] - sums[start]) / left - (sums[end] - sums[border]) / right
        return step * step * left * right / (left + right)

    penalty = PENALTY * noise * noise
    borders = list(range(len(values) + 1))
    for _ in range(2):
        borders = _join(borders, gain, penalty)
        # Joining can leave a border a little off, so move each to its best place.
        for place in range(1, len(borders) - 1):
            start = borders[place - 1]
            end = borders[place + 1]
            gains = [gain(start, border, end) for border in range(start + 1, end)]
            borders[place] = start + 1 + gains.index(max(gains))
    return [
        Segment(start, end, (sums[end] - sums[start]) / (end - start))
        for start, end in itertools.pairwise(borders)
    ]


def _join(borders: list[int], gain: Callable[[int, int, int], float], penalty: float) -> list[int]:
    """Return the borders that are left after dropping the weakest again and again."""
    before = dict(zip(borders[1:], borders, strict=False))
    after = dict(itertools.pairwise(borders))
    triples = zip(borders, borders[1:], borders[2:], strict=False)
    heap = [(gain(*triple), *triple) for triple in triples]
    heapq.heapify(heap)
    while heap and heap[0][0] < penalty:
        _, start, border, end = heapq.heappop(heap)
        if after.get(start) != border or after.get(border) != end:
            continue
        del after[border]
        after[start] = end
        before[end] = start
        if start in before:
            heapq.heappush(heap, (gain(before[start], start, end), before[start], start, end))
        if end in after:
            heapq.heappush(heap, (gain(start, end, after[end]), start, end, after[end]))
    return [*after, borders[-1]]


def fit_ramp(values: Sequence[float], places: Sequence[float]) -> tuple[int, list[float]] | None:
    """Fit a pace that is steady and then rises in a straight line.

    Args:
        values: The series.
        places: The step index of each value.

    Returns:
        The last index of the steady part and the fitted series, or None if nothing rises.
    """
    paces = [math.exp(value - values[0]) for value in values]
    # Noise grows with the pace, so a slower step weighs less.
    weights = [1 / (pace * pace) for pace in paces]
    total_weight = sum(weights)
    mean = sum(w * pace for w, pace in zip(weights, paces, strict=True)) / total_weight
    best = (0.0, 0, 0.0, mean)
    # Weighted sums over the values after the bend, of: 1, x, x squared, y, and x times y.
    count = sum_x = sum_xx = sum_y = sum_xy = 0.0
    for bend in range(len(values) - 2, -1, -1):
        weight = weights[bend + 1]
        deviation = paces[bend + 1] - mean
        shift = places[bend + 1] - places[bend]
        count += weight
        sum_y += weight * deviation
        sum_xx += 2 * shift * sum_x + shift * shift * count
        sum_x += shift * count
        sum_xy += shift * sum_y
        spread = sum_xx - sum_x * sum_x / total_weight
        if sum_xy > 0 and spread > 0 and sum_xy * sum_xy / spread > best[0]:
            slope = sum_xy / spread
            best = (sum_xy * slope, bend, slope, mean - slope * sum_x / total_weight)
    explained, bend, slope, steady = best
    if not explained or steady <= 0:
        return None
    rises = (max(0.0, place - places[bend]) for place in places)
    return bend, [values[0] + math.log(steady + slope * rise) for rise in rises]
