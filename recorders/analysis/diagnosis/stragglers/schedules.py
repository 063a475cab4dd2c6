"""Recognises work that one rank does on a schedule, such as the leader's logging and saving."""

from __future__ import annotations

import math

import numpy as np

from recorders.analysis.diagnosis.stragglers.outliers import log_chance
from recorders.analysis.diagnosis.stragglers.step_table import Floats, Integers, Mask, Table

_LEAST_TIMES = 4
_SIZE_FACTOR = 1.5
#: Work of one size has at most this many periods. Random lateness shows one with this chance.
_SCHEDULES = 4
_SCHEDULE_CHANCE = 0.001
_SHORT_PERIODS = 64
#: A timer is looked at only between steps, so it may be off by some steps and a share of itself.
_TIMER_STEPS = 2
_TIMER_SHARE = 0.05
_TIMER_CHANCE = 0.01
_TIMERS_TRIED = 16
#: Late steps are too dense to show a timer if this share of them would fit one by luck.
_MOST_BY_LUCK = 0.33


def scheduled_columns(table: Table, excess: Floats, least: float) -> Mask:
    """Return the columns in which a rank does work that comes every so many steps or seconds.

    Args:
        table: The table that the columns belong to.
        excess: By how much the rank was later than its peers in each column.
        least: The least excess that counts as late.
    """
    scheduled = np.zeros(len(excess), bool)
    timed = scheduled.copy()
    count = math.ceil(math.log(max(float(excess.max()), least) / least, _SIZE_FACTOR))
    # The longest work comes first, since shorter work and noise would hide its period.
    for size in least * _SIZE_FACTOR ** np.arange(count)[::-1]:
        for _ in range(_SCHEDULES):
            late = (excess > size) & ~scheduled
            period = _period(table.steps[late], table.steps[~scheduled])
            if period is None:
                break
            scheduled |= table.steps % period[0] == period[1]
        late = (excess > size) & ~scheduled
        timed[late] |= _on_a_timer(table, table.times[late])
    return scheduled | timed


def _period(steps: Integers, among: Integers) -> tuple[int, int] | None:
    """Return a period and a remainder that more of these steps have than chance allows."""
    if len(steps) < _LEAST_TIMES:
        return None
    gaps, counts = np.unique(np.abs(np.diff(steps)), return_counts=True)
    common = gaps[np.argsort(-counts, kind="stable")[:_SHORT_PERIODS]]
    periods = sorted({*range(2, _SHORT_PERIODS), *map(int, common[common > 1])})
    best = math.log(_SCHEDULE_CHANCE / len(periods))
    found = None
    for period in periods:
        remainders, counts = np.unique(steps % period, return_counts=True)
        remainder = int(remainders[counts.argmax()])
        if counts.max() < _LEAST_TIMES:
            continue
        share = float(np.mean(among % period == remainder))
        chance = log_chance(int(counts.max()), len(steps), share) + math.log(period)
        if chance < best:
            best = chance
            found = period, remainder
    return found


def _on_a_timer(table: Table, times: Floats) -> Mask:
    """Return which of these times are the same interval apart, if more are than chance allows."""
    found = np.zeros(len(times), bool)
    if len(times) < _LEAST_TIMES:
        return found
    rate = len(times) / max(float(table.times[-1] - table.times[0]), table.period)
    best = math.log(_TIMER_CHANCE)
    for interval in np.quantile(np.diff(times), np.linspace(0.25, 1, _TIMERS_TRIED)):
        tolerance = _TIMER_STEPS * table.period + _TIMER_SHARE * interval
        by_luck = 1 - math.exp(-2 * tolerance * rate)
        if interval < 4 * tolerance or not 0 < by_luck < _MOST_BY_LUCK:
            continue
        following = np.minimum(np.searchsorted(times, times + interval - tolerance), len(times) - 1)
        is_followed = np.abs(times[following] - times - interval) <= tolerance
        chance = log_chance(int(is_followed.sum()), len(times) - 1, by_luck)
        if chance < best and 2 * is_followed.sum() >= len(times) - 1:
            best = chance
            found = is_followed
            found[following[is_followed]] = True
    return found
