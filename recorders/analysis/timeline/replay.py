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
    """Refuses to charge time beyond `until`. Checking here keeps the cost off the live path."""

    until = 0

    def advance(self, time: int) -> int:
        if time > self.until:
            raise _Reached
        return super().advance(time)

    def start_step(self, time: int, step: int, label: object, thread: int) -> None:
        self.state.irregular = self.state.irregular or time > self.until
        super().start_step(time, step, label, thread)

    def end_step(self, time: int, step: int, label: object, thread: int) -> None:
        if self.state.stepping:
            self.advance(time)
        super().end_step(time, step, label, thread)


def replayed(limits: StallLimits, state: State, batches: Iterable[Batch], time: int) -> Totals:
    """Carries on from a state that is no later than `time`, and changes it."""
    clockwork = _Stopping(limits, state)
    clockwork.until = time
    meter = RecordDispatcher(clockwork)
    try:
        for batch in batches:
            meter.feed(batch)
    except _Reached:
        pass
    return clockwork.mark(time)


def interpolated(earlier: Totals, later: Totals, time: int) -> Totals:
    """The totals add up exactly, and none falls as `time` grows."""
    done, whole = time - earlier.time, later.time - earlier.time
    rows = earlier.rows + (later.rows - earlier.rows) * done // max(1, whole)
    saves = earlier.saves + (later.saves - earlier.saves) * done // max(1, whole)
    totals = {}
    for name, total in sorted(later.totals.items()):
        before = earlier.totals.get(name, 0)
        # Each label takes its share of what the others have left, so rounding loses nothing.
        share = (total - before) * done // max(1, whole)
        totals[name] = before + share
        done, whole = done - share, whole - (total - before)
    return Totals(time, rows, totals, saves)
