"""Decides which candidates were stalls, and how much of each first step was start-up."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from recorders._encoding import NO_STEP
from recorders.analysis.goodput.attempts import AttemptLedger, Stall
from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.histogram import median
from recorders.analysis.timeline.state import (
    OTHER,
    RECENT,
    STEP,
    StallCandidate,
)

#: By label, period and remainder of the step number: self times of the work that recurs there.
_Schedule = dict[tuple[str, int, int], list[int]]


class StallJudge:
    """Judges the attempts of one rank in order, each with the samples of the others.

    The latest attempt can be judged again as it grows, for as long as `is_current` holds.
    """

    def __init__(self, attempts: Sequence[AttemptLedger]) -> None:
        self._latest = attempts[-1]
        #: By label: the latest samples of the processes that have been judged.
        self._earlier: dict[str, list[int]] = {}
        #: The steps after the first step, in the first attempt that has any.
        early = (a.timeline.early_step_ns(a.state) for a in attempts[:-1])
        self._first_steps: list[int] = next(filter(None, early), [])
        #: By label: the samples of the first process that reached a step and has any.
        self._hindsight: dict[str, list[int]] = {}
        trained = dict.fromkeys(a.timeline for a in attempts if a.state.stretches)
        self._has_latest_trained = self._latest.timeline in trained
        for timeline in trained:
            if timeline is not self._latest.timeline:
                for name, label in timeline.state.labels.items():
                    self._hindsight[name] = self._hindsight.get(name) or label.samples()
        self._latest_schedule = _schedule_of(self._latest)
        samples: _Schedule = {}
        for schedule in (*map(_schedule_of, attempts[:-1]), self._latest_schedule):
            for key, self_ns in schedule.items():
                samples.setdefault(key, []).extend(self_ns)
        self._scheduled = {key: median(self_ns) for key, self_ns in samples.items()}
        #: By label: the samples of the latest process that verdicts have rested on so far.
        self._consulted: dict[str, list[int]] = {}
        for attempt, following in itertools.pairwise(attempts):
            self.judge(attempt)
            if following.timeline is not attempt.timeline:
                self._carry_samples(attempt)
        self._consulted_for_earlier = dict(self._consulted)
        self.judge(self._latest)

    def is_current(self) -> bool:
        """Return whether the verdicts on all but the latest attempt still hold."""
        return self._latest_schedule == _schedule_of(self._latest) and all(
            samples == self._latest_samples(label)
            for label, samples in self._consulted_for_earlier.items()
        )

    def judge(self, attempt: AttemptLedger) -> None:
        """Find the attempt's stalls and charge them."""
        for span in attempt.timeline.stall_archive.stalls(attempt.index):
            if span.end <= attempt.end.time:
                _list_archived(attempt, span)
        has_archived = bool(attempt.stalls)
        for span in attempt.suspects:
            typical_ns, is_young = self._typical(attempt, span)
            scheduled_ns = self._scheduled_ns(attempt, span)
            if scheduled_ns > (typical_ns or 0):
                typical_ns = scheduled_ns
            _charge(attempt, span, typical_ns, is_young)
        if has_archived:
            attempt.stalls.sort(key=lambda stall: stall.suspect.end)

    def _typical(self, attempt: AttemptLedger, span: StallCandidate) -> tuple[int | None, bool]:
        """Return the typical time for a candidate, and whether it had too few samples before it."""
        label = span.label
        before = self._earlier.get(label, [])
        samples = span.earlier
        if len(samples) < stall_rule.ENOUGH_SAMPLES:
            samples = before + samples
        is_young = span.first_step or len(samples) < stall_rule.ENOUGH_SAMPLES
        if is_young and label == STEP:
            samples = (
                _samples_without(attempt.timeline.early_step_ns(attempt.state), span)
                or before
                or _samples_without(self._first_steps or self._consult(STEP), span)
            )
        elif is_young:
            # With so few before it, those that came after it say what is typical.
            if attempt.timeline is self._latest.timeline:
                own = self._consult(label)
            else:
                own = attempt.timeline.state.labels[label].samples()
            samples = before + _samples_without(own, span)
            if not samples:
                samples = _samples_without(self._samples_in_hindsight(label), span)
        return (median(samples) if samples else None), is_young

    def _samples_in_hindsight(self, label: str) -> list[int]:
        if self._hindsight.get(label) or not self._has_latest_trained:
            return self._hindsight.get(label, [])
        return self._consult(label)

    def _consult(self, label: str) -> list[int]:
        self._consulted[label] = self._latest_samples(label)
        return self._consulted[label]

    def _latest_samples(self, label: str) -> list[int]:
        timeline = self._latest.timeline
        if label == STEP:
            return list(timeline.early_step_ns(self._latest.state))
        stats = timeline.state.labels.get(label)
        return stats.samples() if stats else []

    def _scheduled_ns(self, attempt: AttemptLedger, span: StallCandidate) -> int:
        """Return the length of the work that some attempt showed to recur at this step, or 0."""
        if span.step == NO_STEP or not attempt.state.numbered:
            return 0
        due = (
            typical_ns
            for (label, period, remainder), typical_ns in self._scheduled.items()
            if label == span.label and span.step % period == remainder
        )
        return max(due, default=0)

    def _carry_samples(self, attempt: AttemptLedger) -> None:
        """Keep the samples of a process for those after it, given its last attempt."""
        for label, stats in attempt.timeline.state.labels.items():
            samples = stats.samples()
            if label == STEP and stats.finished_count == len(samples):
                samples = samples[1:]  # The first step is not typical.
            for stall in attempt.stalls:
                if not stall.recovered and stall.suspect.label == label:
                    # Nor is what the attempt died of.
                    samples = _samples_without(samples, stall.suspect)
            self._earlier[label] = (self._earlier.get(label, []) + samples)[-RECENT:]


def _schedule_of(attempt: AttemptLedger) -> _Schedule:
    """Return the attempt's work that recurs by step number, which a restart does not disturb."""
    schedule: _Schedule = {}
    for work in attempt.state.recurrences:
        if attempt.state.numbered and work.unit == "step" and work.period > 1:
            # A running attempt gives a fixed figure, or each new sample would undo every verdict.
            self_ns = [work.typical_ns] if attempt.outcome == "running" else work.recent_ns
            schedule[work.label, work.period, work.last % work.period] = self_ns
    return schedule


def _samples_without(samples: list[int], span: StallCandidate) -> list[int]:
    others = list(samples)
    if span.own in others and not (span.open or span.first_step):
        others.remove(span.own)
    return others


def _list_archived(attempt: AttemptLedger, span: StallCandidate) -> None:
    """List a stall whose time the archive already counts."""
    threshold_ns = attempt.timeline.stall_threshold_ns(span)
    excess_ns = span.own - (span.earlier[0] if span.earlier else threshold_ns)
    attempt.stalls.append(Stall(span, max(0, excess_ns), threshold_ns, recovered=True))


def _charge(
    attempt: AttemptLedger, span: StallCandidate, typical_ns: int | None, is_young: bool
) -> None:
    limits = attempt.timeline.header.limits
    threshold_ns = stall_rule.limit_for(
        limits, span.label, typical_ns or 0, is_young, span.first_step
    )
    is_ongoing = span.open and attempt.outcome == "running"
    start_total = span.total - span.own
    if span.own > threshold_ns:
        # With no typical time, only what passed the threshold is known to be a stall.
        excess_ns = max(0, span.own - (threshold_ns if typical_ns is None else typical_ns))
        is_fatal = attempt.ended_badly and (span.open or span.end > attempt.progress)
        attempt.stalls.append(Stall(span, excess_ns, threshold_ns, not (is_ongoing or is_fatal)))
        if span.label != OTHER:
            attempt.charge(span.label, span.total - excess_ns, span.total, "stall")
    if span.first_step and typical_ns is None and is_ongoing:
        # Until a second step says otherwise, an unfinished first step is starting up.
        attempt.charge(STEP, start_total, span.total, "program_startup")
    elif span.first_step and typical_ns is not None and span.own <= threshold_ns:
        attempt.charge(STEP, start_total, span.total - typical_ns, "program_startup")
