"""Questions about the steps and phases that a process has open. None of them changes the totals."""

from __future__ import annotations

from recorders._encoding import NO_STEP
from recorders.analysis.timeline import histogram, recurring, stall_rule
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.state import (
    BETWEEN,
    OTHER,
    RECENT,
    SAVE,
    STEP,
    AttemptState,
    Position,
    Span,
    SpanStats,
    StallCandidate,
    State,
    Totals,
)


class SpanView:
    """The reading half of `SpanTracker`. Each `mono_ns` is at or after `state.last`."""

    def __init__(self, limits: StallLimits, state: State) -> None:
        self.limits = limits
        self.state = state
        for label in state.labels.values():
            label.floor = stall_rule.floor(limits, label.name)
        if not state.fixed:
            state.fixed = [Span(self.label(name), 0) for name in (STEP, OTHER, BETWEEN)]
        self._step, self._other, self._between = state.fixed
        self.steps = self._step.label
        #: What is open on the training thread.
        self._phases = state.open_phases.setdefault(state.thread, [])
        self._sections = state.open_sections.setdefault(state.thread, [])
        #: The open attempt.
        self.attempt = state.attempts[-1] if state.attempts and not state.attempts[-1].end else None
        self._in_first_step = bool(
            self.attempt and state.stepping and not self.attempt.first_step_end
        )
        #: The span that time now goes to.
        self._top = self._innermost()

    def label(self, name: str) -> SpanStats:
        """Return the totals of a label, which start empty."""
        if name not in self.state.labels:
            self.state.labels[name] = SpanStats(name, floor=stall_rule.floor(self.limits, name))
        return self.state.labels[name]

    def rows(self) -> int:
        """Return how many steps have finished."""
        return self.steps.finished_count

    def totals(self, mono_ns: int) -> Totals:
        """Return the running totals, with what is open counted up to that time."""
        totals = {
            name: label.finished_ns()
            for name, label in self.state.labels.items()
            if label.total or label.owns
        }
        for span in (*self.state.fixed, *self._phases):
            if self_ns := self._self_ns(span, mono_ns):
                totals[span.label.name] = totals.get(span.label.name, 0) + self_ns
        return Totals(mono_ns, self.rows(), totals, self.state.saves)

    def unfinished(self, mono_ns: int) -> int | None:
        """Return the self time of the open step, if there is one."""
        return self._self_ns(self._step, mono_ns) if self.state.stepping else None

    def is_saving(self) -> bool:
        """Return whether the training thread is in a save."""
        return any(span.label.name == SAVE for span in self._phases)

    def position(self, mono_ns: int) -> Position:
        """Return where the training thread is."""
        spans = list(self._sections)
        if self._top is not self._other:
            spans.append(self._top)
        step = self.attempt.last_step if self.attempt else None
        if not spans:
            return Position(step, OTHER, self.state.last)
        span = max(spans, key=lambda span: span.start)
        return Position(step, stall_rule.phase_name(span.label.name), span.start)

    def open_spans(self, mono_ns: int) -> list[StallCandidate]:
        """Return whatever is open on the training thread, however short, the innermost last."""
        spans = [self._step, *self._phases] if self.state.stepping else self._phases
        if spans or not self.attempt or self.state.gap_start is not None:
            return [
                self._candidate(span, self._self_ns(span, mono_ns), mono_ns, is_open=True)
                for span in spans
            ]
        idle = Span(self._other.label, self.state.last)
        return [self._candidate(idle, mono_ns - idle.start, mono_ns, is_open=True)]

    def early(self, attempt: AttemptState) -> list[int]:
        """Return the self times of the steps that came right after the attempt's first."""
        if not attempt.first_step_end or len(attempt.early) >= RECENT:
            return attempt.early
        start = attempt.first_step_end.rows + len(attempt.early) - self.steps.count
        end = (attempt.end.rows if attempt.end else self.rows()) - self.steps.count
        fresh = self.steps.owns[max(0, start) : max(0, min(end, start + RECENT))]
        return (attempt.early + fresh)[:RECENT]

    def _self_ns(self, span: Span, mono_ns: int) -> int:
        return span.own + (mono_ns - self.state.last if span is self._top else 0)

    def _innermost(self) -> Span:
        if not self.attempt:
            return self._between
        if self._phases:
            return self._phases[-1]
        return self._step if self.state.stepping else self._other

    def _candidate(self, span: Span, self_ns: int, end_ns: int, *, is_open: bool) -> StallCandidate:
        label = span.label
        earlier = label.samples()
        if len(earlier) >= stall_rule.ENOUGH_SAMPLES:
            earlier = [histogram.median(earlier)] * stall_rule.ENOUGH_SAMPLES
        step = self.attempt.last_step if self.attempt else None
        candidate = StallCandidate(
            label=label.name,
            start=span.start,
            end=end_ns,
            own=self_ns,
            total=label.finished_ns() + self_ns,
            step=NO_STEP if step is None else step,
            first_step=span is self._step and self._in_first_step,
            earlier=earlier,
            open=is_open,
            ordinal=self.rows() if label.name == OTHER else label.finished_count,
        )
        if self.attempt and (due := recurring.find_due(self.attempt.recurrences, candidate)):
            typical_ns = max(*earlier[:1], 0, *(histogram.median(work.recent_ns) for work in due))
            return candidate._replace(earlier=[typical_ns] * stall_rule.ENOUGH_SAMPLES)
        return candidate
