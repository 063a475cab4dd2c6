"""Busy time by rank and time, small enough to draw."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from recorders.analysis.diagnosis.ranks import RankKey, align_attempts
from recorders.analysis.diagnosis.stragglers.detect import LEAST_STEPS
from recorders.analysis.diagnosis.stragglers.screening import block_table, is_large
from recorders.analysis.diagnosis.stragglers.step_table import (
    Floats,
    Table,
    groups,
    medians,
    step_table,
)
from recorders.analysis.goodput.attempts import RankLedger

#: A column has at least this many steps, so that one unlucky step does not colour it.
_STEPS_IN_COLUMN = 5


@dataclass(frozen=True)
class HeatMap:
    #: One for each row, as raw text. A row of several ranks shows their slowest.
    labels: list[str]
    #: For each column: about when it began, in epoch seconds, and its first and last step.
    times: list[float]
    steps: list[tuple[int, int]]
    #: By row and column: busy time over the role's median, or None where nothing is known. Where
    #: `sync` is not marked: one, plus how late the rank was as a share of the step.
    values: list[list[float | None]]


def heat_map(
    ranks: Mapping[RankKey, RankLedger],
    max_rows: int = 256,
    max_columns: int = 200,
    *,
    leader: RankKey | None = None,
) -> HeatMap | None:
    """Return the heat map, or None with one rank or with only step times.

    Args:
        ranks: Every rank's attempts.
        max_rows: Beyond this many ranks, neighbours share a row.
        max_columns: Beyond this many columns, each holds more steps.
        leader: The rank whose clock is used. By default, the one whose job says that it leads.
    """
    if len(ranks) < 2:
        return None
    if leader is None:
        leader = min(ranks, key=lambda key: (not _is_leader(ranks[key]), key))
    tables = (
        block_table(group) if is_large(group) else step_table(group, group)
        for group in groups(align_attempts(ranks, leader), LEAST_STEPS)
    )
    found = [replace(table, known_parts={}) for table in tables if table.series]
    if not found:
        return None
    # The first role's steps make the columns, and the other roles' fall into them by time.
    leading = [
        table for table in found if table.attempts[0].job.role == found[0].attempts[0].job.role
    ]
    times = np.concatenate([table.times for table in leading])
    order = np.argsort(times, kind="stable")
    times = times[order]
    steps = np.concatenate([table.steps for table in leading])[order]
    last_steps = np.concatenate([table.last_steps for table in leading])[order]
    block_count = int(np.count_nonzero(steps != last_steps))
    count = max(1, min(max_columns, block_count + (len(times) - block_count) // _STEPS_IN_COLUMN))
    edges = np.linspace(0, len(times), count + 1).astype(int)

    jobs = {attempt.key: attempt.job for table in found for attempt in table.attempts}
    roles = list(dict.fromkeys(role for role, _ in jobs))
    keys = sorted(jobs, key=lambda key: (roles.index(key[0]), key[1]))
    row_of = {key: row for row, key in enumerate(keys)}
    grid = np.full((len(keys), count), np.nan)
    for table in found:
        rows = [row_of[attempt.key] for attempt in table.attempts]
        cuts = [0, *np.searchsorted(table.times, times[edges[1:-1]]), len(table.times)]
        for column, (start, end) in enumerate(itertools.pairwise(cuts)):
            if end > start:
                grid[rows, column] = np.fmax(grid[rows, column], _relative(table, start, end))

    size = math.ceil(len(keys) / max(1, max_rows - len(roles) + 1))
    labels = []
    values = []
    for role, group in itertools.groupby(keys, lambda key: key[0]):
        own = list(group)
        for chunk in (own[start : start + size] for start in range(0, len(own), size)):
            hosts = {jobs[key].host for key in chunk}
            label = f"{role} {chunk[0][1]}" + (f"-{chunk[-1][1]}" if chunk[1:] else "")
            labels.append(f"{label} ({min(hosts)})" if len(hosts) == 1 and min(hosts) else label)
            slowest = np.fmax.reduce(grid[[row_of[key] for key in chunk]])
            values.append([round(float(v), 3) if math.isfinite(v) else None for v in slowest])
    spans = [
        (int(steps[start]), int(last_steps[end - 1])) for start, end in itertools.pairwise(edges)
    ]
    return HeatMap(labels, [float(time) for time in times[edges[:-1]]], spans, values)


def _is_leader(rank: RankLedger) -> bool:
    return any(attempt.timeline.job.leader for attempt in rank.attempts)


def _relative(table: Table, start: int, end: int) -> Floats:
    series = table.series[-1:] if table.synced else table.series
    levels = np.array([medians(values[:, start:end], 1) for _, values in series])
    usual = medians(levels, 1)[:, None]
    scale = float(usual[0, 0]) if table.synced else table.period
    result: Floats = 1 + np.fmax.reduce(levels - usual) / (scale if scale > 0 else math.nan)
    return result
