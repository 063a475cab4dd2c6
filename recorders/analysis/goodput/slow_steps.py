"""Adds up the productive time that steps took beyond the run's healthy pace."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from recorders.analysis.goodput.attempts import RankLedger
from recorders.analysis.goodput.period import Period
from recorders.analysis.timeline.state import AttemptState


class SlowSteps(NamedTuple):
    """Steps of one attempt, and the self time that each of them lost."""

    attempt: AttemptState
    rows: range
    lost_ns: float


def lost_ns_within(slow: Iterable[SlowSteps], rows: range) -> float:
    """Return what the steps with those indexes lost. All must be of one process."""
    return sum(steps.lost_ns * len(_overlap(steps.rows, rows)) for steps in slow)


def slow_step_seconds(
    ledger: RankLedger,
    slow: Sequence[SlowSteps],
    *,
    since: int | None,
    until: int | None,
    exclude: Iterable[tuple[int, int]],
) -> float:
    """Return what the steps lost that finished in a window and were not done again.

    Args:
        ledger: The leader's attempts.
        slow: Its slow steps.
        since: The start of the window, in epoch nanoseconds.
        until: Its end.
        exclude: Intervals of epoch nanoseconds that count as no time at all.
    """
    if not slow:
        return 0.0
    period = Period(ledger.attempts, {}, exclude)
    low = 0 if since is None else period.offset_of(since)
    high = period.length if until is None else max(low, period.offset_of(until))
    # An attempt is known by its start, since its state is copied to give it the job's outcome.
    by_start: dict[int, list[SlowSteps]] = {}
    for steps in slow:
        by_start.setdefault(id(steps.attempt.start), []).append(steps)
    total_ns = 0.0
    for index in period.indexes(low, high):
        attempt = period.attempts[index]
        own = by_start.get(id(attempt.start))
        if not own:
            continue
        share = period.share(index, low, high)
        lost_ns = 0.0
        for rows in share.rows:
            wasted = (_overlap(rows, range(*ends)) for ends in attempt.wasted_rows)
            lost_ns += lost_ns_within(own, rows) - sum(lost_ns_within(own, w) for w in wasted)
        total_ns += min(max(0.0, lost_ns), share.nanoseconds["productive"])
    return total_ns / 1e9


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
