"""Measures the slowdowns of one attempt: their steps, their cost, and what grew in them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import mul, sub, truediv
from statistics import fmean, median
from typing import NamedTuple

from recorders.analysis.diagnosis.slowdowns.stretches import (
    FEWEST_SAMPLES,
    LARGE,
    Stretch,
    steps_in,
)
from recorders.analysis.diagnosis.slowdowns.work import best_measure, stretches_at_same_work
from recorders.analysis.goodput.attempts import AttemptLedger
from recorders.analysis.timeline.pace import CYCLE, SAMPLE_STEPS, Pace, Statistic
from recorders.analysis.timeline.rollup import AMOUNT
from recorders.analysis.timeline.state import MAX_STAGES, STEP, Totals

#: A slowdown must cost this much, and the lesser of the last two.
_LEAST_SECONDS = 2.0
_COST_SECONDS = 60.0
_COST_SHARE = 0.005
#: A cost is worked out from a smoothed series, which may lie somewhat above the samples.
_SMOOTHING_MARGIN = 2
#: One that is not large must also last this long, since a busy host wavers for seconds at a time.
_LASTING_SECONDS = 30.0
#: Means also see a slowdown of every few steps. They count if they find this many times the cost.
_MEAN_ADVANTAGE = 1.5
#: They are moved by heavy tails and recurring work, so they must show this much of an excess.
_MEAN_EXCESS = 0.15
#: Amounts that fewer of the samples have are too rough to show a slowdown that steps do not.
_DENSE_SHARE = 0.9
#: The first slow step is looked for among at most this many.
_ONSET_STEPS = 4096
#: A search that may be deferred is made this often, or once steps take this many times as long.
_SEARCH_INTERVAL_NS = 60 * 10**9
_SUSPICIOUS_RATIO = 1.25


@dataclass(frozen=True, kw_only=True)
class Growth:
    """The nanoseconds a step of one section or phase, before and during a slowdown."""

    before_ns: float
    during_ns: float


@dataclass(frozen=True, kw_only=True)
class Slowdown:
    """One slow stretch. Steps are given by their index."""

    rows: range
    healthy_rows: range
    #: Ranges of steps that cover `rows`, each with the nanoseconds that one of its steps lost.
    losses: Sequence[tuple[range, float]]
    is_gradual: bool
    #: How many times as long the same work took: on average, or at the worst of a gradual one.
    ratio: float
    #: By name. It has `CYCLE` and `STEP`. `before_ns` is scaled to the work done later.
    growths: Mapping[str, Growth]
    #: What it is judged by, such as `tokens`, and how many of those a step had.
    amount: str | None
    amount_before: float
    amount_during: float
    #: Whether the healthy pace is that of an earlier attempt. `healthy_rows` is then empty.
    is_since_restart: bool = False

    @property
    def seconds(self) -> float:
        """What it cost."""
        return sum(len(rows) * lost_ns for rows, lost_ns in self.losses) / 1e9

    def share_of(self, name: str) -> float:
        """Return the share of the lost time that is in a section or phase, from 0 to 1."""
        part = self.growths[name]
        whole = self.growths[CYCLE]
        grown_ns = whole.during_ns - whole.before_ns
        share = (part.during_ns - part.before_ns) / grown_ns if grown_ns > 0 else 0.0
        return min(max(share, 0.0), 1.0)


def slowdowns_of(attempt: AttemptLedger, *, may_defer: bool = False) -> list[Slowdown]:
    """Return the slowdowns of one of the leader's attempts. They are kept until it grows.

    With `may_defer` they are kept for up to a minute, for as long as its pace looks unchanged.
    """
    if attempt.state.first_step_end is None:
        return []
    # Another number of accelerators has another pace, and so has another stage or trial.
    stages = attempt.state.stage_rows
    resizes = (change.at.rows for change in attempt.timeline.state.capacity_changes)
    changes = sorted(row + 1 for row in (*resizes, *stages))
    first = stages[0] if len(stages) == MAX_STAGES else attempt.state.first_step_end.rows
    borders = [first, *(row for row in changes if first < row < attempt.end.rows), attempt.end.rows]
    found = []
    for start, end in itertools.pairwise(borders):
        if end - start >= FEWEST_SAMPLES * SAMPLE_STEPS:
            found += _cached(attempt, range(start, end), may_defer=may_defer)
    return found


class _Search(NamedTuple):
    """What was found in a range of steps."""

    #: The same key means the same samples.
    key: tuple[float, ...]
    found: list[Slowdown]
    #: The attempt's totals at the time, and at the last look that this search was good enough for.
    searched: Totals
    looked: Totals


def _cached(attempt: AttemptLedger, rows: range, *, may_defer: bool) -> list[Slowdown]:
    timeline = attempt.timeline
    # A late value changes the samples, and so does a step of a later attempt.
    amounts = sum(count for _, count in attempt.state.amounts.values())
    key = (rows.stop, timeline.step_count, amounts)
    search: _Search | None = timeline.pace_cache.get(rows.start)
    if search and (search.key == key or (may_defer and _can_wait(attempt, search))):
        search = search._replace(looked=attempt.end)
    else:
        pace = timeline.pace(rows)
        typical = list(_measure(attempt, pace, "typical"))
        mean = list(_measure(attempt, pace, "mean"))
        found = mean if _cost(mean) > _MEAN_ADVANTAGE * _cost(typical) else typical
        search = _Search(key=key, found=found, searched=attempt.end, looked=attempt.end)
    timeline.pace_cache[rows.start] = search
    return list(search.found)


def _can_wait(attempt: AttemptLedger, search: _Search) -> bool:
    """Return whether a search is recent, found nothing going on, and the pace has held since."""
    first = attempt.state.first_step_end
    now = attempt.end
    if first is None or now.time - search.searched.time >= _SEARCH_INTERVAL_NS:
        return False
    if any(slowdown.rows.stop == search.searched.rows for slowdown in search.found):
        return False
    usual_ns = (search.searched.time - first.time) / (search.searched.rows - first.rows)
    # One step may be under way.
    steps = now.rows - search.looked.rows + 1
    return now.time - search.looked.time <= steps * usual_ns * _SUSPICIOUS_RATIO


def _cost(slowdowns: Sequence[Slowdown]) -> float:
    return sum(slowdown.seconds for slowdown in slowdowns)


@dataclass(frozen=True, kw_only=True)
class Series:
    """The time and the work of a step in each sample, by one statistic."""

    pace: Pace
    statistic: Statistic
    cycle_ns: list[float]
    amount: str | None
    work: list[float]
    is_work_dense: bool
    #: The column of each amount and setting that was logged, `work` among them.
    amounts: Sequence[list[float]]


def _measure(attempt: AttemptLedger, pace: Pace, statistic: Statistic) -> Iterator[Slowdown]:
    series = series_of(pace, statistic)
    if series is None:
        return
    every_seconds = (pace.edges[-1] - pace.edges[0]) * median(series.cycle_ns) / 1e9
    least_seconds = max(_LEAST_SECONDS, min(_COST_SECONDS, _COST_SHARE * every_seconds))
    paces = list(map(truediv, series.cycle_ns, series.work))
    if _most_lost_seconds(series, min(paces)) < least_seconds:
        return
    levels = list(map(math.log, paces))
    for stretch in stretches_at_same_work(levels, pace.edges, series.cycle_ns, series.amounts):
        if statistic == "mean" and median(stretch.excesses) < _MEAN_EXCESS:
            continue
        slowdown = _slowdown(attempt, series, stretch)
        during_ns = _middle(series.cycle_ns, stretch.samples)
        lasted_seconds = steps_in(stretch.samples, pace.edges) * during_ns / 1e9
        has_lasted = stretch.peak >= LARGE or lasted_seconds >= _LASTING_SECONDS
        step_growth = math.log(during_ns / _middle(series.cycle_ns, stretch.healthy))
        is_sure = series.is_work_dense or step_growth >= fmean(stretch.excesses) / 2
        if has_lasted and is_sure and slowdown.seconds >= least_seconds:
            yield slowdown


def _most_lost_seconds(series: Series, best_pace: float) -> float:
    """Return more than any slowdown in the series can cost. It spares most of the search."""
    edges = series.pace.edges
    steps = list(map(sub, edges[1:], edges))
    spent_ns = sum(map(mul, steps, series.cycle_ns))
    needed_ns = sum(map(mul, steps, series.work)) * best_pace
    return float(_SMOOTHING_MARGIN * (spent_ns - needed_ns) / 1e9)


def series_of(pace: Pace, statistic: Statistic) -> Series | None:
    """Return the series of a pace, or None if it is too short to show anything."""
    cycle_ns = _filled(pace.column(CYCLE, statistic))
    if len(cycle_ns) < FEWEST_SAMPLES:
        return None
    logged = (name.removeprefix(AMOUNT) for name in pace.names if name.startswith(AMOUNT))
    columns = {name: pace.column(AMOUNT + name, statistic) for name in logged}
    amounts = {name: filled for name, column in columns.items() if (filled := _filled(column))}
    amount = best_measure(amounts)
    work = [1.0] * len(cycle_ns)
    is_dense = True
    if amount:
        work = amounts[amount]
        is_dense = sum(value > 0 for value in columns[amount]) >= _DENSE_SHARE * len(work)
    return Series(
        pace=pace,
        statistic=statistic,
        cycle_ns=cycle_ns,
        amount=amount,
        work=work,
        is_work_dense=is_dense,
        amounts=list(amounts.values()),
    )


def _filled(column: Sequence[float]) -> list[float]:
    """Return the column with the last known figure in each gap, or [] if none is known."""
    if column and min(column) > 0 and math.isfinite(sum(column)):
        return list(column)
    known = next((value for value in column if 0 < value < math.inf), None)
    if known is None:
        return []
    filled = []
    for value in column:
        known = value if 0 < value < math.inf else known
        filled.append(known)
    return filled


def _middle(column: Sequence[float], samples: range) -> float:
    """Return the median of what is known of a column in those samples, or NaN."""
    known = [value for value in column[samples.start : samples.stop] if math.isfinite(value)]
    return median(known) if known else math.nan


def _slowdown(attempt: AttemptLedger, series: Series, stretch: Stretch) -> Slowdown:
    edges = series.pace.edges
    if not stretch.is_gradual:
        # Only some of the first sample's steps are slow, and those are as slow as the next ones.
        stretch = replace(stretch, excesses=[stretch.excesses[1], *stretch.excesses[1:]])
    healthy_pace = math.exp(stretch.healthy_level)
    losses = [
        (range(edges[index], edges[index + 1]), healthy_pace * series.work[index] * math.expm1(e))
        for index, e in zip(stretch.samples, stretch.excesses, strict=True)
    ]
    compared = stretch.samples
    ratio = fmean(map(math.exp, stretch.excesses))
    if stretch.is_gradual:
        worst = [
            i for i, e in zip(compared, stretch.excesses, strict=True) if e >= stretch.peak * 0.9
        ]
        compared = range(worst[0], worst[-1] + 1)
        is_straight = len(set(stretch.excesses)) == len(stretch.excesses)
        ratio = math.exp(stretch.excesses[-1] if is_straight else stretch.peak)
    work_before = _middle(series.work, stretch.healthy)
    work_during = _middle(series.work, compared)
    growths = dict(_growths(series, stretch.healthy, compared, work_during))
    if not stretch.is_gradual:
        step = growths[STEP]
        first = _first_slow_row(
            attempt, edges, stretch.samples.start, step, work_before / work_during
        )
        losses = [(rows, lost_ns) for rows, lost_ns in losses if rows.stop > first]
        losses[0] = (range(first, losses[0][0].stop), losses[0][1])
    return Slowdown(
        rows=range(losses[0][0].start, losses[-1][0].stop),
        healthy_rows=range(edges[stretch.healthy.start], edges[stretch.healthy.stop]),
        losses=losses,
        is_gradual=stretch.is_gradual,
        ratio=ratio,
        growths=growths,
        amount=series.amount,
        amount_before=work_before,
        amount_during=work_during,
    )


def _growths(
    series: Series, before: range, during: range, work: float
) -> Iterator[tuple[str, Growth]]:
    """Yield how long each part of a step took for the same work, where it was timed both times."""
    for name in series.pace.names:
        if name.startswith(AMOUNT):
            continue
        column = series.cycle_ns if name == CYCLE else series.pace.column(name, series.statistic)
        scaled = [ns * work / own for ns, own in zip(column, series.work, strict=True)]
        growth = Growth(before_ns=_middle(scaled, before), during_ns=_middle(scaled, during))
        if name == STEP or not math.isnan(growth.before_ns + growth.during_ns):
            yield name, growth


def _first_slow_row(
    attempt: AttemptLedger, edges: Sequence[int], sample: int, step: Growth, work_ratio: float
) -> int:
    """Return the first slow step near the start of a sample, where self times can tell."""
    start = edges[sample - 1]
    end = edges[min(sample + 2, len(edges) - 1)]
    before_ns = step.before_ns * work_ratio
    self_ns = attempt.timeline.owns(start, end) if end - start <= _ONSET_STEPS else ()
    if len(self_ns) != end - start or not step.during_ns > 1.03 * before_ns:
        return edges[sample]
    border_ns = (before_ns + step.during_ns) / 2
    # The fast steps lead the slow ones by the most just before the slowdown.
    lead = [0, *itertools.accumulate(1 if ns < border_ns else -1 for ns in self_ns[:-1])]
    return start + lead.index(max(lead))
