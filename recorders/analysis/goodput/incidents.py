"""Each interruption of a run, and what it cost."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

from recorders._encoding import NO_STEP
from recorders.analysis.goodput.attempts import AttemptLedger
from recorders.analysis.goodput.capacity import capacity_at, mean_accelerators_before
from recorders.analysis.goodput.period import Period
from recorders.analysis.goodput.throughput import price_per_second
from recorders.analysis.timeline.span_tracker import RETRY_PHASES
from recorders.analysis.timeline.stall_rule import phase_name
from recorders.analysis.timeline.state import OTHER, RESTORE
from recorders.summary import Incident

#: When progress stopped, on the attempt's monotonic clock, and the incident.
Dated = tuple[int, Incident]
#: The cause of a rollback that had no restore.
_REINITIALIZATION = "reinitialization"


def incidents_of(period: Period, index: int, place: int) -> list[Dated]:
    """Return the incidents of one attempt in order of time.

    Args:
        period: The run's attempts.
        index: Which of them.
        place: The attempt's index in the summary, which may begin at a later attempt.
    """
    attempt = period.attempts[index]
    found = []
    within = [*_stalls(attempt, place), *_rollbacks(attempt, place)]
    for mono_ns, incident in sorted(within, key=itemgetter(0)):
        found.append((mono_ns, _with_totals(incident, period, index, mono_ns, again_index=index)))
    has_next = index + 1 < len(period.attempts)
    if has_next or attempt.ended_badly:
        mono_ns, incident = _ending(attempt, place)
        if has_next:
            incident = _with_next_start(incident, period, index + 1)
        again_index = index + 1 if has_next else index
        found.append((mono_ns, _with_totals(incident, period, index, mono_ns, again_index)))
    return found


def _with_totals(
    incident: Incident, period: Period, index: int, mono_ns: int, again_index: int
) -> Incident:
    """Add the totals. Starting again is charged as the attempt with `again_index` is."""
    attempt = period.attempts[index]
    rates = period.rates(index)
    again_rates = period.rates(again_index)
    notice = incident.notice_seconds
    redone = incident.redone_seconds
    again = incident.downtime_seconds + incident.startup_seconds + incident.restore_seconds
    if again_index == index:
        again_count = mean_accelerators_before(attempt, rates, mono_ns + round(again * 1e9), again)
    else:
        following = period.attempts[again_index]
        again_count = capacity_at(following, again_rates, following.start.time).accelerators
    notice_count = mean_accelerators_before(attempt, rates, mono_ns + round(notice * 1e9), notice)
    redone_count = mean_accelerators_before(attempt, rates, mono_ns, redone, is_work=True)
    accelerator_seconds = 0.0
    cost: float | None = 0.0
    for seconds, count, part_rates in (
        (notice, notice_count, rates),
        (redone, redone_count, rates),
        (again, again_count, again_rates),
    ):
        accelerator_seconds += seconds * count
        price = price_per_second(part_rates, count)
        cost = None if cost is None or price is None else cost + price * seconds
    return replace(
        incident,
        seconds=notice + redone + again,
        cost=cost,
        accelerator_hours=accelerator_seconds / 3600,
    )


def _stalls(attempt: AttemptLedger, place: int) -> Iterator[Dated]:
    """Yield the stalls that the attempt did not die of."""

    def dated(end_ns: int, length_ns: int, step: int | None, label: str) -> Dated:
        incident = Incident(
            kind="stall",
            time=attempt.timeline.epoch(end_ns - length_ns),
            attempt=place,
            step=None if step == NO_STEP else step,
            cause=phase_name(label),
            notice_seconds=length_ns / 1e9,
        )
        return end_ns - length_ns, incident

    for span, excess_ns, _, recovered in attempt.stalls:
        if span.label != OTHER and (recovered or not attempt.ended_badly):
            yield dated(span.end, excess_ns, span.step, span.label)
    for span in attempt.recovered_waits:
        yield dated(span.end, span.own, span.step, OTHER)
    if attempt.stalled_wait_ns and not attempt.ended_badly:
        yield dated(attempt.end.time, attempt.stalled_wait_ns, attempt.state.last_step, OTHER)


def _rollbacks(attempt: AttemptLedger, place: int) -> Iterator[Dated]:
    # By rollback: how long its phases stalled, which is an incident of its own.
    stalled_restore_ns: Counter[int] = Counter()
    stalled_reinit_ns: Counter[int] = Counter()
    for span, excess_ns, _, _ in attempt.stalls:
        if span.label == RESTORE or span.label in RETRY_PHASES:
            index = bisect_left(attempt.rollbacks, span.end, key=lambda item: item[0].time)
            if any(s.previous == span.step for s, _ in attempt.rollbacks[index : index + 1]):
                stalled_ns = stalled_restore_ns if span.label == RESTORE else stalled_reinit_ns
                stalled_ns[index] += excess_ns
    for index, (steps, loss) in enumerate(attempt.rollbacks):
        mono_ns = max(attempt.start.time, steps.time - steps.restore - steps.reinit)
        incident = Incident(
            kind="rollback",
            time=attempt.timeline.epoch(mono_ns),
            attempt=place,
            step=steps.previous,
            cause=_REINITIALIZATION if steps.reinit and not steps.restore else RESTORE,
            startup_seconds=max(0, steps.reinit - stalled_reinit_ns[index]) / 1e9,
            restore_seconds=max(0, steps.restore - stalled_restore_ns[index]) / 1e9,
            redone_seconds=loss.nanoseconds / 1e9,
            redone_steps=loss.steps,
        )
        yield mono_ns, incident


def _notice_ns(attempt: AttemptLedger) -> int:
    """Return how long it had been stuck when it ended badly. Unlabelled time counts in full."""
    if not attempt.ended_badly:
        return 0
    fatal = [stall for stall in attempt.stalls if not stall.recovered]
    labelled_ns = sum(stall.excess for stall in fatal if stall.suspect.label != OTHER)
    unlabelled_ns = sum(stall.suspect.own for stall in fatal if stall.suspect.label == OTHER)
    return labelled_ns + max(unlabelled_ns, attempt.stalled_wait_ns)


def _ending(attempt: AttemptLedger, place: int) -> Dated:
    notice_ns = _notice_ns(attempt)
    mono_ns = attempt.end.time - notice_ns
    return mono_ns, Incident(
        kind="restart" if attempt.ended_badly else "pause",
        time=attempt.timeline.epoch(mono_ns),
        attempt=place,
        step=attempt.state.last_step,
        cause=attempt.state.reason or attempt.outcome,
        notice_seconds=notice_ns / 1e9,
        redone_seconds=attempt.loss.nanoseconds / 1e9,
        redone_steps=attempt.loss.steps,
    )


def _with_next_start(incident: Incident, period: Period, index: int) -> Incident:
    """Add what it took for the attempt with that index to get going."""
    start = period.start_offset(index)
    launch = start - period.attempts[index].launch_ns
    startup_ns, restore_ns = _startup_and_restore_ns(period.attempts[index])
    return replace(
        incident,
        downtime_seconds=period.included_ns(period.first_offset(index), launch) / 1e9,
        startup_seconds=(period.included_ns(launch, start) + startup_ns) / 1e9,
        restore_seconds=restore_ns / 1e9,
    )


def _startup_and_restore_ns(attempt: AttemptLedger) -> tuple[int, int]:
    """Return the attempt's start-up and its restore, without stalls, which are other incidents."""
    state = attempt.state
    ready = state.first_step_start or attempt.end
    before = attempt.breakdown(attempt.start, ready)
    first = attempt.breakdown(ready, state.first_step_end or attempt.end)
    restore_ns = before[RESTORE]
    # A restore after the first step began may belong to a rollback.
    if not attempt.rollbacks or attempt.rollbacks[0][0].row > ready.rows + 1:
        restore_ns += first[RESTORE]
    stalled_ns = before["stall"]
    if not state.first_step_start and attempt.ended_badly:
        stalled_ns = sum(stall.excess for stall in attempt.stalls if stall.recovered)
        stalled_ns += _notice_ns(attempt)
    # A step that was paused before the first one has left time of its own here.
    stepped_ns = before["productive"] + before["wasted_progress"]
    setup_ns = max(0, before.total() - before[RESTORE] - stalled_ns - stepped_ns)
    return setup_ns + first["program_startup"], restore_ns
