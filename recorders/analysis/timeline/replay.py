"""The totals at an instant in the past: replayed where records are kept, else interpolated."""

from __future__ import annotations

from collections.abc import Iterable

from recorders._encoding import Batch
from recorders.analysis.timeline.dispatch import RecordDispatcher
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.span_tracker import SpanTracker
from recorders.analysis.timeline.state import State, Totals


class _Reached(Exception):
    """Ends a replay."""


class _Stopping(SpanTracker):
    """Refuses to count time beyond `until`. Checking here keeps the cost off the live path."""

    until = 0

    def advance(self, mono_ns: int) -> int:
        if mono_ns > self.until:
            raise _Reached
        return super().advance(mono_ns)

    def start_step(self, mono_ns: int, step: int, label: object, thread: int) -> None:
        self.state.irregular = self.state.irregular or mono_ns > self.until
        super().start_step(mono_ns, step, label, thread)

    def end_step(self, mono_ns: int, step: int, label: object, thread: int) -> None:
        if self.state.stepping:
            self.advance(mono_ns)
        super().end_step(mono_ns, step, label, thread)

    def may_add_steady_steps(self, count: int, until_ns: int) -> bool:
        return until_ns <= self.until and super().may_add_steady_steps(count, until_ns)


class _StoppingAtStep(SpanTracker):
    """Stops once `steps_wanted` have finished, with `state.last` at that instant."""

    steps_wanted = 0

    def may_add_steady_steps(self, count: int, until_ns: int) -> bool:
        is_before = self.rows() + count < self.steps_wanted
        return is_before and super().may_add_steady_steps(count, until_ns)

    def _finish_step(self, mono_ns: int) -> None:
        super()._finish_step(mono_ns)
        if self.rows() >= self.steps_wanted:
            self.state.last = mono_ns
            raise _Reached


def replayed_time(limits: StallLimits, state: State, batches: Iterable[Batch], steps: int) -> int:
    """Return when that many steps had finished, by carrying on from an earlier state."""
    tracker = _StoppingAtStep(limits, state)
    tracker.steps_wanted = steps
    _feed_until_reached(tracker, batches)
    return state.last


def replayed(limits: StallLimits, state: State, batches: Iterable[Batch], mono_ns: int) -> Totals:
    """Return the totals at a time, by carrying on from an earlier state, which is changed."""
    tracker = _Stopping(limits, state)
    tracker.until = mono_ns
    _feed_until_reached(tracker, batches)
    return tracker.totals(mono_ns)


def _feed_until_reached(tracker: SpanTracker, batches: Iterable[Batch]) -> None:
    dispatcher = RecordDispatcher(tracker)
    try:
        for batch in batches:
            dispatcher.feed(batch)
    except _Reached:
        pass


def interpolated(earlier: Totals, later: Totals, mono_ns: int) -> Totals:
    """Return totals between two others. They add up exactly, and none falls as time goes on."""
    done = mono_ns - earlier.time
    whole = later.time - earlier.time
    rows = earlier.rows + (later.rows - earlier.rows) * done // max(1, whole)
    saves = earlier.saves + (later.saves - earlier.saves) * done // max(1, whole)
    totals = {}
    for name, total in sorted(later.totals.items()):
        before = earlier.totals.get(name, 0)
        # Each label takes its share of what the others have left, so rounding loses nothing.
        share = (total - before) * done // max(1, whole)
        totals[name] = before + share
        done -= share
        whole -= total - before
    return Totals(mono_ns, rows, totals, saves)
