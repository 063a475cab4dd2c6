"""Tells long work that keeps coming, such as rollouts or a slower pace, from stalls.

Five long spans of one label and of similar length, at a steady period, make a `Recurrence`. They
stop being stall candidates. From then on, a span that comes when the work is due is compared with
the work's length and not with the label's median. A new pace is a recurrence with a period of one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from recorders._encoding import NO_STEP
from recorders.analysis.timeline.histogram import median
from recorders.analysis.timeline.state import (
    RECENT,
    RECURRENCES,
    LearnedWork,
    PeriodUnit,
    Recurrence,
    StallCandidate,
)

#: Lengths are similar if neither is more than this many times the other.
_SIMILAR_FACTOR = 2
#: The share by which an inexact period may vary: while it is learned, and afterwards. Of waits
#: that come at random, about one series of five in a thousand is that steady.
_LEARNING_TOLERANCE = 0.1
_TOLERANCE = 0.2
#: Work may be skipped, or too short to notice. It is still due after this many periods.
_EXACT_PERIODS = 8
_INEXACT_PERIODS = 2
#: How many of the latest long spans are tried as the time before the newest.
_PREDECESSORS = 8

_Period = tuple[PeriodUnit, int, bool]


def find_due(recurrences: Sequence[Recurrence], span: StallCandidate) -> list[Recurrence]:
    """Return the recurring work that is due at a span."""
    return [
        work
        for work in recurrences
        if work.label == span.label
        and _is_due(work, _distance(work.unit, work.last, span))
        # An inexact period fits many spans, so the length must fit too.
        and (work.is_exact or span.own <= max(work.recent_ns) * _SIMILAR_FACTOR)
    ]


def note_occurrence(work: Recurrence, span: StallCandidate, *, is_stall: bool) -> None:
    """Count a span that came when the work was due, unless it is too short to be that work."""
    if span.own * _SIMILAR_FACTOR < median(work.recent_ns):
        return
    work.last = _place(work.unit, span)
    if not is_stall:
        work.recent_ns = [*work.recent_ns, span.own][-RECENT:]


def learn(candidates: Sequence[StallCandidate]) -> tuple[Recurrence, list[StallCandidate]] | None:
    """Return the recurring work that the newest candidate completes, and its spans, if any."""
    newest = candidates[-1]
    similar = [
        span
        for span in candidates
        if span.label == newest.label
        and not (span.open or span.first_step)
        and span.own <= newest.own * _SIMILAR_FACTOR
        and newest.own <= span.own * _SIMILAR_FACTOR
    ]
    if len(similar) < RECURRENCES or similar[-1] is not newest:
        return None
    period = next(_periods(similar), None)
    if period is None:
        return None
    work = Recurrence(
        label=newest.label,
        unit=period[0],
        period=period[1],
        is_exact=period[2],
        last=_place(period[0], newest),
        since_ns=0,
        typical_ns=0,
        recent_ns=[],
        was_suspected=False,
    )
    spans = [newest]
    for span in reversed(similar[:-1]):
        if _is_due(work, _distance(work.unit, _place(work.unit, span), spans[-1])):
            spans.append(span)
    spans.reverse()
    work.since_ns = spans[0].start
    work.recent_ns = [span.own for span in spans[-RECENT:]]
    work.typical_ns = median(work.recent_ns)
    return work, spans


def describe(work: Recurrence) -> LearnedWork:
    """Return what a watchdog needs to say of it."""
    if _is_pace(work):
        return LearnedWork("pace", work.label, work.since_ns, work.typical_ns)
    return LearnedWork("recurring", work.label, work.since_ns, work.typical_ns)


def _periods(similar: Sequence[StallCandidate]) -> Iterator[_Period]:
    """Yield the periods that the newest span and four before it keep, the most telling first."""
    by_ordinal = _exact_period([span.ordinal for span in similar if span.ordinal >= 0])
    if by_ordinal == 1:
        yield "ordinal", 1, True
    # Step numbers keep their rhythm across rollbacks and restarts.
    steps = [span.step for span in similar if span.step != NO_STEP]
    by_step = _exact_period(steps) or _period_across_rollbacks(steps[-RECURRENCES:])
    if by_step:
        yield "step", by_step, True
    if by_ordinal:
        yield "ordinal", by_ordinal, True
    units: tuple[PeriodUnit, ...] = ("ordinal", "time")
    for unit in units:
        pairs = itertools.pairwise(similar[-RECURRENCES:])
        distances = [_distance(unit, _place(unit, one), other) for one, other in pairs]
        middle = (min(distances) + max(distances)) // 2
        if middle > 0 and max(distances) - middle <= middle * _LEARNING_TOLERANCE:
            yield unit, middle, False


def _exact_period(places: Sequence[int]) -> int | None:
    """Return the shortest period at which the last place ends a series, whatever lies between."""
    known = set(places)
    for place in reversed(places[-_PREDECESSORS - 1 : -1]):
        period = places[-1] - place
        if period > 0 and all(place - period * n in known for n in range(1, RECURRENCES - 1)):
            return period
    return None


def _period_across_rollbacks(steps: Sequence[int]) -> int | None:
    """Return the period of steps that rise evenly, except where some were done again."""
    differences = [later - earlier for earlier, later in itertools.pairwise(steps)]
    period = math.gcd(*differences)
    is_steady = period > 1 and max(differences) == period and differences.count(period) > 1
    return period if len(steps) == RECURRENCES and is_steady else None


def _place(unit: PeriodUnit, span: StallCandidate) -> int:
    return {"step": span.step, "ordinal": span.ordinal, "time": span.end}[unit]


def _distance(unit: PeriodUnit, place: int, span: StallCandidate) -> int:
    # Time counts from an end to the next start. From start to start, equal timeouts in quick
    # succession would look steady.
    return (span.start if unit == "time" else _place(unit, span)) - place


def _is_pace(work: Recurrence) -> bool:
    return work.period == 1


def _is_due(work: Recurrence, distance: int) -> bool:
    if _is_pace(work):
        return distance in (0, 1)
    if work.is_exact:
        return distance % work.period == 0 and distance <= work.period * _EXACT_PERIODS
    periods = round(distance / work.period)
    error = abs(distance - periods * work.period)
    return 1 <= periods <= _INEXACT_PERIODS and error <= work.period * _TOLERANCE
