"""Picks the ranks of a large job whose steps are worth reading, from sums over blocks of steps.

Nothing is found here. The ranks that stand out are compared step by step with a few of the others.
The sums are the same whether a digest gave them or every step was read, and so is the choice.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict

import numpy as np

from recorders.analysis.diagnosis.phrases import SYNC
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.diagnosis.stragglers.outliers import (
    COST_SECONDS,
    COST_SHARE,
    above_median,
    step_noise,
)
from recorders.analysis.diagnosis.stragglers.step_table import (
    Floats,
    Table,
    medians,
    model_of,
    series_names,
    step_times,
)
from recorders.analysis.timeline.block_sums import LOADING, BlockSums
from recorders.analysis.timeline.rollup import SECTION
from recorders.analysis.timeline.state import STEP

#: An attempt with more steps than this, over all its ranks, is screened.
LARGE_STEPS = 500_000
#: A rank stands out from this many deviations, this share of the step, and this share of what is
#: compared. A straggler passes each of them several times over.
_DEVIATIONS = 3.0
_LEAST_OF_STEP = 0.0025
_LEAST_OF_BUSY = 0.015
#: In a window, heavy tails make some ranks stand out by luck, so it takes more deviations, and
#: only the worst few are read.
_WINDOW_DEVIATIONS = 4.5
_WORST_IN_WINDOW = 6
#: Its excess must also be this share of the least that a straggler costs.
_LEAST_OF_COST = 0.5
#: The other ranks of its host are read with it if they have this share of its excess.
_LEAST_OF_HOST = 0.25
MAX_SUSPECTS = 256
_LEAST_PEERS = 24
_ROUNDING_SECONDS = 1e-4
#: From this many ranks on, their spread is a measure of noise. Of fewer, the straggler itself would
#: pass for noise, so any excess that could matter stands out.
_MANY_RANKS = 16


def is_large(attempts: list[RankAttempt]) -> bool:
    """Return whether these ranks took too many steps for all of them to be read."""
    steps = sum(attempt.ledger.end.rows - attempt.ledger.start.rows for attempt in attempts)
    return steps > LARGE_STEPS


def block_table(attempts: list[RankAttempt]) -> Table:
    """Return a table in which each column is the mean step of a block of steps."""
    sums, synced = series_names(attempts)
    blocks = [_blocks_of(attempt) for attempt in attempts]
    width = max(own.width for own in blocks)
    model = model_of(attempts)
    ledger = model.ledger
    first = max(1, ledger.timeline.first_row - ledger.start.rows)
    end = ledger.end.rows - ledger.start.rows
    columns = range(first // width, math.ceil(end / width))
    names = sorted({STEP, LOADING, SECTION + SYNC}.union(*sums))

    @functools.lru_cache(maxsize=3)
    def gathered(name: str) -> tuple[Floats, Floats]:
        found = np.zeros((len(blocks), columns.stop, 2), np.float32)
        for row, own in enumerate(blocks):
            if name in own.sums:
                pairs = np.frombuffer(own.sums[name]).reshape(-1, 2)
                if own.width < width:
                    pairs = np.add.reduceat(pairs, np.arange(0, len(pairs), width // own.width))
                found[row, : len(pairs)] = pairs[: columns.stop]
        return found[:, columns.start :, 0] / np.float32(1e9), found[:, columns.start :, 1]

    step_seconds, steps = gathered(STEP)
    # A device may time the sections of only some steps.
    timed = np.zeros(steps.shape, np.float32)
    for name in [SECTION + SYNC] if synced else [n for n in names if n.startswith(SECTION)]:
        timed = np.maximum(timed, np.minimum(steps, gathered(name)[1]))
    steps = np.where(steps > 0, steps, np.nan)
    timed = np.where(timed > 0, timed, np.nan)

    def mean(name: str) -> Floats:
        return gathered(name)[0] / (steps if name == LOADING else timed)

    lengths = step_seconds / steps + mean(LOADING)
    series: list[tuple[tuple[str, ...], Floats]] = []
    for parts in sums:
        values = sum((mean(name) for name in parts if name != STEP), np.zeros_like(steps))
        if STEP in parts:
            waits = mean(SECTION + SYNC)
            # Where the sections exceed the step by the wait, the wait lies between the steps. In
            # doubt it is taken off, which can only make a straggler stand out more.
            is_between = _typical(lengths - values - waits / 2) < -_ROUNDING_SECONDS
            values = lengths if is_between else lengths - waits
        series.append((parts, values.astype(np.float32)))
    places = np.maximum(first, np.array(columns) * width)
    counts = np.append(places, end) - first
    own_lengths = np.nan_to_num(lengths[attempts.index(model)]).astype(np.float64)
    return Table(
        attempts=attempts,
        rank_count=len(attempts),
        host_sizes=Counter(attempt.job.host for attempt in attempts),
        places=places,
        steps=np.array([ledger.step_at(ledger.start.rows + int(place)) for place in places]),
        last_steps=np.array(
            [ledger.step_at(ledger.start.rows + first + int(count) - 1) for count in counts[1:]]
        ),
        times=step_times(model, end - first, own_lengths * np.diff(counts)),
        counts=counts,
        period=_typical(lengths),
        synced=synced,
        numbered=False,
        series=series,
    )


def _blocks_of(attempt: RankAttempt) -> BlockSums:
    ledger = attempt.ledger
    return ledger.timeline.block_sums(range(ledger.start.rows, ledger.end.rows))


def _typical(values: Floats) -> float:
    return float(np.nan_to_num(medians(medians(values, 1), 0)))


def ranks_to_read(table: Table) -> tuple[list[RankAttempt], int]:
    """Return the ranks that stand out and some that do not, and how many more stood out."""
    seconds: defaultdict[int, float] = defaultdict(float)
    for _, values in table.series:
        for row, cost in _suspects(table, values).items():
            seconds[row] = max(seconds[row], cost)
    if not seconds:
        return [], 0
    # A host's ranks stay together, so that the limit does not cut a slow host in two.
    by_host: defaultdict[str, float] = defaultdict(float)
    hosts = [attempt.job.host or str(attempt.job.rank) for attempt in table.attempts]
    for row, cost in seconds.items():
        by_host[hosts[row]] = max(by_host[hosts[row]], cost)
    suspects = sorted(seconds, key=lambda row: (-by_host[hosts[row]], hosts[row], row))
    chosen = suspects[:MAX_SUSPECTS]
    others = [row for row in range(len(table.attempts)) if row not in seconds]
    wanted = min(len(others), max(_LEAST_PEERS, 3 * len(chosen) // 2))
    # Evenly spaced ranks might all have the same place on their hosts, so they are shuffled.
    chosen += np.random.RandomState(0).permutation(others)[:wanted].tolist()
    return [table.attempts[row] for row in sorted(chosen)], len(suspects[MAX_SUSPECTS:])


def _suspects(table: Table, values: Floats) -> dict[int, float]:
    """Return the rows that stand out in some window of blocks, with their excess in seconds."""
    ranks, columns = values.shape
    residuals = np.nan_to_num(values - medians(values, 0))
    noise = step_noise(residuals) * ranks / (ranks - 1) if columns > 1 else 0.0
    weights = np.diff(table.counts)
    overall = above_median((residuals @ weights)[:, None])[:, 0] / table.counts[-1]
    least = max(_LEAST_OF_STEP * table.period, _LEAST_OF_BUSY * _typical(values))
    bar = max(least, _DEVIATIONS * _deviation(overall, noise / math.sqrt(columns)))
    found: dict[int, float] = {}
    for row in np.flatnonzero(overall > bar):
        _add_with_its_host(found, table, int(row), overall * table.counts[-1])
    # What a rank is always slower by has been looked at now.
    residuals -= np.maximum(0, overall)[:, None].astype(residuals.dtype)
    _add_stretches(found, table, residuals, noise)
    if columns > 2:
        # One long step lifts one block, and a short slow stretch lifts its neighbour too.
        residuals[:, :-1] = np.minimum(residuals[:, :-1], residuals[:, 1:])
        residuals[:, -1] = residuals[:, -2]
        _add_stretches(found, table, residuals, noise)
    return found


def _add_stretches(found: dict[int, float], table: Table, residuals: Floats, noise: float) -> None:
    """Add the few rows that stand out most in the windows of each size."""
    ranks, columns = residuals.shape
    totals = np.zeros((ranks, columns + 1), np.float32)
    np.cumsum(residuals * np.diff(table.counts), 1, out=totals[:, 1:])
    seconds = int(table.counts[-1]) * table.period
    least_seconds = _LEAST_OF_COST * min(COST_SECONDS, COST_SHARE * seconds)
    size = 1
    while size < columns:
        ends = np.arange(columns, size - 1, -max(1, size // 2))
        steps = table.counts[ends] - table.counts[ends - size]
        excess = above_median(totals[:, ends] - totals[:, ends - size])
        middle = len(ends) // 2
        deviation = _deviation(excess[:, middle] / steps[middle], noise / math.sqrt(size))
        costs = excess.max(1)
        costs[list(found)] = 0
        for row in np.argsort(-costs, kind="stable")[:_WORST_IN_WINDOW]:
            window = excess[row].argmax()
            # The last block may be short, and so noisier.
            spread_seconds = deviation * math.sqrt(steps.max() * steps[window])
            if costs[row] > max(least_seconds, _WINDOW_DEVIATIONS * spread_seconds):
                _add_with_its_host(found, table, int(row), excess[:, window])
        size *= 2


def _add_with_its_host(found: dict[int, float], table: Table, row: int, seconds: Floats) -> None:
    """Add a row, and those of its host that are slow enough to make the whole host a straggler."""
    found.setdefault(row, float(seconds[row]))
    if host := table.attempts[row].job.host:
        for other in table.rows_by_host[host]:
            if seconds[other] > _LEAST_OF_HOST * seconds[row]:
                found.setdefault(other, float(seconds[other]))


def _deviation(levels: Floats, noise: float) -> float:
    """Return the deviation of healthy ranks' levels, from the faster half of them."""
    if len(levels) < _MANY_RANKS:
        return 0.0
    low, high = np.quantile(levels, [0.125, 0.375])
    # Between those quantiles of a normal distribution lie 0.83 deviations.
    return max(noise, float(high - low) / 0.83)
