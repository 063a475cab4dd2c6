"""Finds the ranks that are late in a minority of steps, far more often than their peers.

A step is late if its busy time passes the median of the ranks by some size. How long a pause lasts
is not known beforehand, so several sizes are tried. Late steps in a row count as one burst, since
they are not independent.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from recorders.analysis.diagnosis.stragglers.outliers import above_median, log_chance, step_noise
from recorders.analysis.diagnosis.stragglers.schedules import scheduled_columns
from recorders.analysis.diagnosis.stragglers.step_table import (
    Floats,
    Integers,
    Mask,
    Table,
    medians,
)

#: The chance that noise alone makes any rank of a table stand out at one size.
_CHANCE = 0.001
_LEAST_BURSTS = 5
#: A rank must be late this many times as often as its peers.
_LEAST_RATIO = 2.5
#: The smallest size is the largest of these: seconds, a share of the step, and deviations.
_LEAST_SECONDS = 0.005
_LEAST_OF_STEP = 0.05
_LEAST_DEVIATIONS = 2.5
_SIZE_FACTOR = 1.5
#: The late steps must cost this share of the time from the first of them to the last.
_COST_OF_SPAN = 0.02
#: They must also cost a second, and a minute or this share of the attempt.
_LEAST_COST_SECONDS = 1.0
_AMPLE_COST_SECONDS = 60.0
_COST_OF_ATTEMPT = 0.01
#: Pauses of one cause lie within this factor of their median. Others must prove themselves.
_SIZE_SPREAD = 2.2
_OTHER_SIZE_CHANCE = 0.01
_PEERS = 64
_WAIT_QUANTILES = (np.arange(32) + 0.5) / 32


@dataclass(frozen=True, kw_only=True)
class Late:
    """One rank, or all the ranks of a host, and the steps in which it was late."""

    #: The worst comes first.
    rows: list[int]
    columns: Integers
    #: How many steps those columns stand for, and in how many a peer was as late, on average.
    steps: int
    peer_steps: float
    #: The median seconds by which it was late.
    excess: float
    #: The seconds by which the job would have been shorter had it been like its peers.
    seconds: float
    #: The leader was late on a schedule, as when it logs or saves. That is no fault by itself.
    is_scheduled: bool = False


def late_rows(table: Table, values: Floats, skip: set[int]) -> Iterator[Late]:
    """Yield the ranks that are often late in one series of a table, apart from those to skip."""
    rows = [row for row in range(len(values)) if row not in skip]
    if len(rows) < 2:
        return
    excess = np.zeros(values.shape, np.float32)
    residuals = values[rows] - medians(values[rows], 0)
    # A rank that is always a little slower would otherwise pass every size more often.
    residuals = np.nan_to_num(residuals - medians(residuals, 1)[:, None])
    excess[rows] = above_median(residuals)
    _drop_stalls(table, excess)
    least = max(
        _LEAST_SECONDS,
        _LEAST_OF_STEP * table.period,
        _LEAST_DEVIATIONS * step_noise(residuals) * len(rows) / (len(rows) - 1),
    )
    unscheduled = excess.copy()
    scheduled = {
        row: scheduled_columns(table, excess[row], least) for row in rows if _leads(table, row)
    }
    for row, columns in scheduled.items():
        unscheduled[row, columns] = 0
    sizes = _outstanding(unscheduled, rows, least, table.rank_count)
    peers = [row for row in rows if row not in sizes]
    for group in _by_host(table, list(sizes)):
        late = _measure(table, values, unscheduled, group, peers, sizes[group[0]])
        if late and len(group) == 1 and group[0] in scheduled:
            # It was late in the steps that were left out as often as in the others.
            left_out = min(0.5, float(scheduled[group[0]].mean()))
            late = replace(late, seconds=late.seconds / (1 - left_out))
        if late:
            scheduled.pop(group[0], None)
            yield late
    for row in (row for row, columns in scheduled.items() if columns.any()):
        others = [peer for peer in peers if peer != row]
        size = _outstanding(excess, [row, *others], least, table.rank_count).get(row)
        if size and (late := _measure(table, values, excess, [row], others, size)):
            yield replace(late, is_scheduled=True)


def _leads(table: Table, row: int) -> bool:
    job = table.attempts[row].job
    return job.leader or job.rank == 0


def _drop_stalls(table: Table, excess: Floats) -> None:
    """Clear the steps that stalled, for they are counted and explained as hangs."""
    for row, attempt in enumerate(table.attempts):
        if attempt.ledger.stalls:
            steps = np.array([stall.suspect.step for stall in attempt.ledger.stalls])
            # A batch is loaded under the number of the step before.
            excess[row, np.isin(table.steps, [steps, steps + 1])] = 0


def _bursts(late: Mask) -> Integers:
    counts: Integers = late[:, 0] + np.count_nonzero(late[:, 1:] > late[:, :-1], axis=1)
    return counts


def _outstanding(
    excess: Floats, rows: Sequence[int], least: float, rank_count: int
) -> dict[int, float]:
    """Return the rows that are late beyond chance, each with the size at which it is most so."""
    excess = excess[list(rows)]
    best = np.full(len(rows), math.log(_CHANCE / rank_count))
    found = {}
    size = least
    while (late := excess > size).sum(1).max() >= _LEAST_BURSTS:
        counts = _bursts(late)
        usual = np.sort(counts)[(len(counts) - 1) // 2]
        is_high = counts >= max(_LEAST_BURSTS, _LEAST_RATIO * usual + 2)
        peers = counts[~is_high]
        for index in map(int, np.flatnonzero(is_high)):
            count = int(counts[index])
            chance = log_chance(count, count + int(peers.sum()), 1 / (len(peers) + 1))
            is_minority = 2 * late[index].sum() < late.shape[1]
            if chance < best[index] and count >= _LEAST_RATIO * peers.mean() and is_minority:
                best[index] = chance
                found[rows[index]] = size
        size *= _SIZE_FACTOR
    return found


def _by_host(table: Table, rows: Sequence[int]) -> list[list[int]]:
    """Return the rows one by one, but together where they are all the ranks of a host."""
    by_host: dict[str, list[int]] = {}
    for row in sorted(rows):
        by_host.setdefault(table.attempts[row].job.host, []).append(row)
    groups = []
    for host, own in by_host.items():
        if host and len(own) == table.host_sizes[host]:
            groups.append(own)
        else:
            groups += [[row] for row in own]
    return groups


def _measure(
    table: Table,
    values: Floats,
    excess: Floats,
    rows: list[int],
    peers: list[int],
    size: float,
) -> Late | None:
    """Return what the late steps of these rows cost, or None if that is too little to matter."""
    rows = sorted(rows, key=lambda row: -float(excess[row][excess[row] > size].sum()))
    own = excess[rows].max(0)
    peers = peers[:: max(1, len(peers) // _PEERS)]
    theirs = excess[peers]
    typical = float(np.median(own[own > size]))
    low = min(size, typical / _SIZE_SPREAD)
    high = typical * _SIZE_SPREAD
    longer = int((own > high).sum())
    all_longer = longer + int((theirs > high).sum())
    share = len(rows) / (len(rows) + len(theirs))
    if log_chance(longer, all_longer, share) < math.log(_OTHER_SIZE_CHANCE) or longer == all_longer:
        high = math.inf
    late = (own > low) & (own <= high)

    weights = np.diff(table.counts)
    waits = _usual_waits(table, values, rows[0], late)
    seconds = _cost(values, rows, late, waits, weights)
    # A healthy rank is late now and then too, and that part of the lateness is no fault.
    healthy = [
        _cost(values, [peer], (excess[peer] > low) & (excess[peer] <= high), waits, weights)
        for peer in peers
    ]
    seconds -= len(rows) * float(np.mean(healthy))

    size = max(size, typical / _SIZE_SPREAD)
    clear = own > size
    columns = np.flatnonzero(clear)
    span_seconds = int(weights[columns[0] : columns[-1] + 1].sum()) * table.period
    ample = min(_AMPLE_COST_SECONDS, _COST_OF_ATTEMPT * int(table.counts[-1]) * table.period)
    if seconds < max(_LEAST_COST_SECONDS, ample, _COST_OF_SPAN * span_seconds):
        return None
    return Late(
        rows=rows,
        columns=columns,
        steps=int(weights[clear].sum()),
        peer_steps=float(((theirs > size) @ weights).mean()),
        excess=typical,
        seconds=seconds,
    )


def _usual_waits(table: Table, values: Floats, row: int, late: Mask) -> Floats:
    """Return quantiles of how long a step waits for ranks or work that the values do not show."""
    lengths = sum(table.parts(row).values(), np.zeros(len(late)))
    beyond = lengths - np.fmax.reduce(values)
    known = ~np.isnan(beyond)
    if not (known & late).any() or not (known & ~late).any():
        return np.zeros(1)
    unavoidable = np.quantile(beyond[known & late], 0.25)
    waits: Floats = np.quantile(beyond[known & ~late], _WAIT_QUANTILES) - unavoidable
    return np.maximum(0, waits)


def _cost(values: Floats, rows: list[int], late: Mask, waits: Floats, weights: Integers) -> float:
    """Return how much longer the late steps took than they would have without these rows."""
    values = values[:, late]
    leads = np.nan_to_num(np.fmax.reduce(values[rows]) - np.fmax.reduce(np.delete(values, rows, 0)))
    return float(np.maximum(0, leads[:, None] - waits).mean(1) @ weights[late])
