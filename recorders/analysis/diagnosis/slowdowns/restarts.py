"""Finds an attempt that resumed the same work more slowly, as on a worse host or network."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.diagnosis.slowdowns import segments
from recorders.analysis.diagnosis.slowdowns.measure import Growth, Slowdown, series_of
from recorders.analysis.goodput.attempts import AttemptLedger
from recorders.analysis.timeline.pace import CYCLE
from recorders.analysis.timeline.rollup import AMOUNT

#: Both attempts need this many steps, so that a warm-up is not taken for their pace.
_FEWEST_STEPS = 200
#: An attempt is cut into this many parts. Its last is compared with the next attempt's fastest.
_PARTS = 4
#: Hosts of one kind differ by a few percent, so it must be this many times as slow.
_LEAST_RATIO = 1.1
_STANDARD_ERRORS = 5.5
_LEAST_SECONDS = 30
#: Amounts and settings count as the same if they differ by less than this share.
_SAME_WORK_SHARE = 0.03


@dataclass(frozen=True, kw_only=True)
class _Level:
    """The pace of a part of an attempt."""

    #: By the names of `Pace`: the nanoseconds or the amount of a typical step.
    figures: Mapping[str, float]
    #: What it is judged by, such as `tokens`.
    amount: str
    #: Of the logarithm of the pace.
    standard_error: float

    @property
    def work(self) -> float:
        return self.figures[AMOUNT + self.amount]

    @property
    def ns_per_work(self) -> float:
        return self.figures[CYCLE] / self.work


def slower_restarts(attempts: Sequence[RankAttempt]) -> Iterator[tuple[RankAttempt, Slowdown]]:
    """Yield each of the leader's attempts that never reached the pace from before its restart."""
    earlier: RankAttempt | None = None
    healthy: _Level | None = None
    for attempt in attempts if len(attempts) > 1 else ():
        levels = _levels(attempt.ledger)
        if not levels:
            continue
        slowdown = None
        if earlier and healthy and _is_same_job(earlier, attempt):
            fastest = min(levels, key=lambda level: level.ns_per_work)
            slowdown = _slowdown(attempt.ledger, healthy, fastest)
        if slowdown:
            yield attempt, slowdown
        else:
            earlier = attempt
            healthy = levels[-1]


def _is_same_job(earlier: RankAttempt, later: RankAttempt) -> bool:
    """Return whether the later attempt resumed from a checkpoint, with the same resources."""
    before = earlier.ledger.timeline.state
    after = later.ledger.timeline.state
    changes = (*before.capacity_changes, *after.capacity_changes)
    return (
        (later.ledger.state.first_step or 0) > 1
        and not later.ledger.state.stage_rows
        and earlier.job.world_size == later.job.world_size
        and before.capacity == after.capacity
        and not any(change.at.rows for change in changes)
    )


def _rows(ledger: AttemptLedger) -> range:
    first = ledger.state.first_step_end
    return range(first.rows, ledger.end.rows) if first else range(0)


def _levels(ledger: AttemptLedger) -> list[_Level]:
    """Return the pace of each part of an attempt, or nothing if its work is not known."""
    rows = _rows(ledger)
    if len(rows) < _FEWEST_STEPS or not ledger.state.amounts:
        return []
    cache = ledger.timeline.pace_cache
    key = (rows.stop, sum(count for _, count in ledger.state.amounts.values()))
    known_key, levels = cache.get(("levels", rows.start), (None, []))
    if known_key != key:
        levels = list(_measure(ledger, rows))
        cache["levels", rows.start] = (key, levels)
    return list(levels)


def _measure(ledger: AttemptLedger, rows: range) -> Iterator[_Level]:
    pace = ledger.timeline.pace(rows)
    series = series_of(pace, "typical")
    if series is None or series.amount is None:
        return
    columns = {name: pace.column(name, "typical") for name in pace.names}
    columns[CYCLE] = series.cycle_ns
    columns[AMOUNT + series.amount] = series.work
    logs = [math.log(ns / work) for ns, work in zip(series.cycle_ns, series.work, strict=True)]
    size = len(logs) // _PARTS
    standard_error = segments.noise_of(logs) / math.sqrt(size)
    for start in range(len(logs) % _PARTS, len(logs), size):
        known = {
            name: list(filter(math.isfinite, column[start : start + size]))
            for name, column in columns.items()
        }
        figures = {name: median(values) for name, values in known.items() if values}
        yield _Level(figures=figures, amount=series.amount, standard_error=standard_error)


def _slowdown(ledger: AttemptLedger, before: _Level, after: _Level) -> Slowdown | None:
    shared = before.figures.keys() & after.figures.keys()
    amounts = {name for name in shared if name.startswith(AMOUNT)}
    is_same_work = before.amount == after.amount and all(
        math.isclose(before.figures[name], after.figures[name], rel_tol=_SAME_WORK_SHARE)
        for name in amounts
    )
    ratio = after.ns_per_work / before.ns_per_work
    noise = _STANDARD_ERRORS * math.hypot(before.standard_error, after.standard_error)
    if not is_same_work or ratio < _LEAST_RATIO or math.log(ratio) < noise:
        return None
    rows = _rows(ledger)
    scale = after.work / before.work
    slowdown = Slowdown(
        rows=rows,
        healthy_rows=range(0),
        losses=[(rows, after.figures[CYCLE] - before.figures[CYCLE] * scale)],
        is_gradual=False,
        ratio=ratio,
        growths={
            name: Growth(before_ns=before.figures[name] * scale, during_ns=after.figures[name])
            for name in shared - amounts
        },
        amount=after.amount,
        amount_before=before.work,
        amount_during=after.work,
        is_since_restart=True,
    )
    return slowdown if slowdown.seconds >= _LEAST_SECONDS else None
