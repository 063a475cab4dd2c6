"""Tells a row that is slow from one that is unlucky, in a table of ranks by steps.

Each value is compared with its column's median, which removes what all ranks share, and clipped,
which takes the weight out of heavy tails. A row whose mean stands out, over the whole table or
over a window, is a candidate. It is slow if its *median* step there is also slower by enough to
matter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from recorders.analysis.diagnosis.stragglers.step_table import Floats, medians

#: The chance that noise alone makes any row of a table a candidate.
_CHANCE = 0.002
_BLOCK = 8
LEAST_STRETCH = 30
#: A straggler costs at least this long, or this share of the attempt.
COST_SECONDS = 60.0
COST_SHARE = 0.001
#: A stretch is picked for being slow, which flatters it, so it must clear the bar by more errors.
_STRETCH_DOUBT = 3.0
#: Where ranks differ for good, the bar rises to this many deviations, up to a limit.
_SPREADS = 3.3
_MOST_RAISED = 1.5
_PEERS = 64
#: An excess of this many bars, and twice the noise, needs only this many steps in a row.
_GLARING_BARS = 5
_GLARING_STEPS = 16

# These turn a quantile into a standard deviation. They hold for normally distributed noise, and z
# is that distribution's inverse cumulative function.
#: z(0.75): the distance from the median to a quartile.
_QUARTILE = 0.6745
#: sqrt(2) * z(0.75): the median size of the difference of two values.
_MEDIAN_DIFFERENCE = 0.954
#: sqrt(2) * z(0.8): the size that 60% of such differences stay under.
_DIFFERENCE_AT_60_PERCENT = 1.19
#: sqrt(pi / 2) / z(0.75): a median's standard error, from the median absolute deviation.
_MEDIAN_ERROR = 1.86


@dataclass(frozen=True)
class Slow:
    row: int
    #: The columns, with `end` excluded.
    start: int
    end: int
    #: Seconds by which its median step is slower than its peers'.
    excess: float


def slow_rows(values: Floats, bars: Floats, rank_count: int) -> list[Slow]:
    """Return the rows that are slow.

    Args:
        values: Seconds by rank and step.
        bars: For each row, the least excess that matters.
        rank_count: How many ranks the rows were chosen from, each of which could be unlucky.
    """
    ranks, columns = values.shape
    bar = float(bars.min())
    residuals = values - medians(values, 0)
    np.nan_to_num(residuals, copy=False)
    # With few ranks, each is a large part of the median that it is compared with.
    few = ranks / (ranks - 1)
    reach = max(1.5 * step_noise(residuals), 2 * bar / few)
    np.clip(residuals, -reach, reach, out=residuals)
    deviation = few * _long_run_deviation(residuals[:_PEERS]) + bar * 1e-3

    levels = above_median(residuals.mean(1, keepdims=True))[:, 0]
    error = deviation / math.sqrt(columns)
    persistent = levels > max(_quantile(rank_count) * error, bar / 3)
    if ranks >= 16:
        spread = math.sqrt(max(0.0, (float(np.quantile(levels, 0.25)) / _QUARTILE) ** 2 - error**2))
        bars = np.clip(_SPREADS * spread, bars, _MOST_RAISED * bars)
    windows = _best_windows(residuals, deviation, bar, rank_count)

    candidates = sorted({*map(int, np.flatnonzero(persistent)), *windows})
    if not candidates:
        return []
    usual = np.flatnonzero(~np.isin(np.arange(ranks), candidates))
    usual = usual if len(usual) else np.argsort(levels)[: (ranks + 1) // 2]
    baseline = medians(values[usual[:: max(1, len(usual) // _PEERS)]], 0)
    found = []
    for row in candidates:
        excess = values[row] - baseline
        whole = _confirm(row, excess, 0, columns, bars[row], 1) if persistent[row] else None
        stretch = None
        if row in windows:
            clipped = np.clip(np.nan_to_num(excess), -few * reach, few * reach)
            start, end = _edges(clipped, *windows[row])
            if end - start >= LEAST_STRETCH and (
                not whole or _differs(clipped, start, end, deviation)
            ):
                stretch = _confirm(row, excess, start, end, bars[row], _STRETCH_DOUBT)
                stretch = stretch if stretch and _throughout(excess, stretch) else None
        if slow := stretch or whole:
            found.append(slow)
    return found


def glaring_rows(values: Floats, bars: Floats) -> list[Slow]:
    """The rows that are far slower in every step of a stretch, though it is too short for a test.

    Each has its longest such stretch. In a table shorter than one, it must be the whole row.
    """
    excess = above_median(values)
    least = min(_GLARING_STEPS, values.shape[1])
    limits = np.maximum(_GLARING_BARS * bars, 2 * step_noise(np.nan_to_num(excess[:_PEERS])))
    above = excess > limits[:, None]
    found = []
    for row in map(int, np.flatnonzero(above.sum(1) >= least)):
        runs = np.flatnonzero(np.diff(above[row], prepend=False, append=False)).reshape(-1, 2)
        start, end = map(int, runs[np.diff(runs).argmax()])
        if end - start >= least:
            found.append(Slow(row, start, end, float(np.median(excess[row, start:end]))))
    return found


def step_noise(residuals: Floats) -> float:
    """Return the deviation of one step, leaving out heavy tails."""
    return float(np.quantile(np.abs(np.diff(residuals[:_PEERS])), 0.6)) / _DIFFERENCE_AT_60_PERCENT


def log_chance(hits: float, tries: float, chance: float) -> float:
    """Return the logarithm of an upper bound on the chance of that many hits or more."""
    if hits <= tries * chance:
        return 0.0
    misses = tries - hits
    ways = math.lgamma(tries + 1) - math.lgamma(hits + 1) - math.lgamma(misses + 1)
    exactly = ways + hits * math.log(chance) + misses * math.log1p(-chance)
    # Each further term of the binomial sum is at most this share of the one before.
    ratio = misses * chance / ((hits + 1) * (1 - chance))
    return exactly - math.log1p(-ratio)


def _quantile(tests: int) -> float:
    return NormalDist().inv_cdf(1 - _CHANCE / tests)


def above_median(levels: Floats) -> Floats:
    """Subtract the lower median of the rows, so that half can be slow: one host of two."""
    middle = (len(levels) - 1) // 2
    result: Floats = levels - np.partition(levels, middle, 0)[middle]
    return result


def _blocks(residuals: Floats, size: int) -> Floats:
    count = residuals.shape[1] // size
    result: Floats = residuals[:, : count * size].reshape(len(residuals), count, size).mean(2)
    return result


def _long_run_deviation(residuals: Floats) -> float:
    """Of one step, raised by as much as neighbouring steps go together.

    It is read from the differences of neighbours, which a slow stretch hardly changes.
    """
    found = float(np.sqrt(np.mean(np.diff(residuals) ** 2) / 2))
    for size in (_BLOCK, 4 * _BLOCK):
        count = residuals.shape[1] // size
        if count >= 6 and (count - 1) * (len(residuals) - 1) >= 40:
            changes = np.abs(np.diff(_blocks(residuals, size)))
            found = max(found, float(np.median(changes)) / _MEDIAN_DIFFERENCE * math.sqrt(size))
    return found


def _best_windows(
    residuals: Floats, deviation: float, bar: float, rank_count: int
) -> dict[int, tuple[int, int]]:
    """For each row that stands out in a window, the columns of the one where it does so most."""
    ranks = len(residuals)
    count = residuals.shape[1] // _BLOCK
    # The blocks end with the table, for the latest steps matter most to a running job.
    skipped = residuals.shape[1] - count * _BLOCK
    sums = np.zeros((ranks, count + 1))
    np.cumsum(_blocks(residuals[:, skipped:], _BLOCK), 1, out=sums[:, 1:])
    best = np.full(ranks, _quantile(rank_count * max(1, count)))
    found = {}
    size = 4
    while size <= count:
        ends = np.arange(count, size - 1, -max(1, size // 4))
        levels = above_median((sums[:, ends] - sums[:, ends - size]) / size)
        where = levels.argmax(1)
        highest = levels.max(1)
        scores = highest * math.sqrt(size * _BLOCK) / deviation
        for row in np.flatnonzero((scores > best) & (highest > 0.8 * bar)):
            end = skipped + int(ends[where[row]]) * _BLOCK
            best[row] = scores[row]
            found[int(row)] = (end - size * _BLOCK, end)
        size += max(2, size // 2)
    return found


def _edges(excess: Floats, start: int, end: int) -> tuple[int, int]:
    """The stretch in which the excess is nearer to its level in that window than to zero."""
    for _ in range(2):
        sums = np.append(0.0, np.cumsum(excess - excess[start:end].mean() / 2, dtype=np.float64))
        middle = (start + end) // 2
        start = int(sums[: middle + 1].argmin())
        end = middle + 1 + int(sums[middle + 1 :].argmax())
    return start, end


def _differs(excess: Floats, start: int, end: int, deviation: float) -> bool:
    """Whether the row is clearly better outside the stretch."""
    outside = np.append(excess[:start], excess[end:])
    if len(outside) < _BLOCK:
        return False
    inside = float(excess[start:end].mean())
    rest = float(outside.mean())
    error = deviation * math.sqrt(1 / len(outside) + 1 / (end - start))
    return rest < inside / 2 and inside - rest > 4 * error


def _confirm(
    row: int, excess: Floats, start: int, end: int, bar: float, doubt: float
) -> Slow | None:
    """Its median must pass the bar by `doubt` errors, reckoned from this row's own noise."""
    known = excess[start:end][~np.isnan(excess[start:end])]
    if 2 * len(known) < end - start:
        return None
    typical = float(np.median(known))
    error = _MEDIAN_ERROR * float(np.median(np.abs(known - typical))) / math.sqrt(len(known))
    if typical - doubt * error < bar or typical < 3 * error:
        return None
    # Frequent bad steps lift a noisy median too, so the bar must be passed without them.
    ordinary = known[known <= typical + 4 * (typical - float(np.quantile(known, 0.25)))]
    return Slow(row, start, end, typical) if np.median(ordinary) >= bar else None


def _throughout(excess: Floats, slow: Slow) -> bool:
    """A short burst, with luck on either side of it, is no stretch."""
    quarters = np.array_split(np.nan_to_num(excess[slow.start : slow.end]), 4)
    levels = sorted(float(np.median(quarter)) for quarter in quarters)
    return levels[0] > slow.excess / 4 and levels[1] > slow.excess / 2
