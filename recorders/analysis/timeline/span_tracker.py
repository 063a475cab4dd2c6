"""Gives every instant of one process to exactly one step or phase, or to neither.

It only measures. What was wasted, stalled or start-up depends on later events and on other
attempts, so the ledger decides that. The handlers run once an event: mind their cost.
"""

from __future__ import annotations

from recorders._encoding import NO_STEP
from recorders.analysis.timeline import histogram, stall_rule
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.state import (
    BETWEEN,
    OTHER,
    RECENT,
    STEP,
    AttemptState,
    Position,
    Span,
    SpanStats,
    StallCandidate,
    State,
    StepRange,
    Totals,
)
from recorders.summary import CUSTOM

#: Open phases or sections on one thread. Deeper ones are starts whose ends never come.
MAX_DEPTH = 64
SAVE, RESTORE = "checkpoint_save", "checkpoint_restore"
_CHECKPOINTING = frozenset((SAVE, RESTORE))
#: A shorter save is a loop asking its checkpointer whether one is due.
_SHORTEST_SAVE = 10**6


class SpanTracker:
    """Attempts, steps and phases. Each handler takes a time, an argument, a label and a thread."""

    def __init__(self, limits: StallLimits, state: State) -> None:
        self.limits, self.state = limits, state
        for label in state.labels.values():
            label.floor = stall_rule.floor(limits, label.name)
        state.fixed = state.fixed or [Span(self.label(name), 0) for name in (STEP, OTHER, BETWEEN)]
        self._step, self._other, self._between = state.fixed
        self.steps = self._step.label
        #: Since the last seal: each row whose step is not one more than the last, and that step.
        self.jumps: list[tuple[int, int]] = []
        self._phases = state.open_phases.setdefault(state.thread, [])
        self._sections = state.open_sections.setdefault(state.thread, [])
        self.attempt = state.attempts[-1] if state.attempts and not state.attempts[-1].end else None
        self._in_first_step = bool(
            self.attempt and state.stepping and not self.attempt.first_step_end
        )
        self._top = self._innermost()

    def label(self, name: str) -> SpanStats:
        if name not in self.state.labels:
            self.state.labels[name] = SpanStats(name, floor=stall_rule.floor(self.limits, name))
        return self.state.labels[name]

    def count(self, name: str, amount: int = 1) -> None:
        self.state.counters[name] = self.state.counters.get(name, 0) + amount

    # Reading. None of these changes anything, and `time` is at or after `state.last`.

    def rows(self) -> int:
        return self.steps.count + len(self.steps.owns)

    def mark(self, time: int) -> Totals:
        totals = {
            name: label.total + sum(label.owns)
            for name, label in self.state.labels.items()
            if label.total or label.owns
        }
        for span in (*self.state.fixed, *self._phases):
            if own := self._own(span, time):
                totals[span.label.name] = totals.get(span.label.name, 0) + own
        return Totals(time, self.rows(), totals, self.state.saves)

    def unfinished(self, time: int) -> int | None:
        """The own time of the open step, if there is one."""
        return self._own(self._step, time) if self.state.stepping else None

    def position(self, time: int) -> Position:
        spans = [*self._sections, *([] if self._top is self._other else [self._top])]
        span = max(spans, key=lambda span: span.start, default=None)
        step = self.attempt.last_step if self.attempt else None
        if span is None:
            return Position(step, OTHER, self.state.last)
        return Position(step, stall_rule.phase_name(span.label.name), span.start)

    def open_spans(self, time: int) -> list[StallCandidate]:
        """Whatever is open on the training thread, however short, with the innermost last."""
        spans = [*([self._step] if self.state.stepping else []), *self._phases]
        if spans or not self.attempt or self.state.gap_start is not None:
            return [self._suspect(span, self._own(span, time), time, True) for span in spans]
        idle = Span(self._other.label, self.state.last)
        return [self._suspect(idle, time - idle.start, time, True)]

    def early(self, attempt: AttemptState) -> list[int]:
        """The own times of the steps that came right after the attempt's first."""
        if not attempt.first_step_end or len(attempt.early) >= RECENT:
            return attempt.early
        start = attempt.first_step_end.rows + len(attempt.early) - self.steps.count
        end = (attempt.end.rows if attempt.end else self.rows()) - self.steps.count
        fresh = self.steps.owns[max(0, start) : max(0, min(end, start + RECENT))]
        return (attempt.early + fresh)[:RECENT]

    def _own(self, span: Span, time: int) -> int:
        return span.own + (time - self.state.last if span is self._top else 0)

    def _innermost(self) -> Span:
        if not self.attempt:
            return self._between
        if self._phases:
            return self._phases[-1]
        return self._step if self.state.stepping else self._other

    def _suspect(self, span: Span, own: int, time: int, still_open: bool) -> StallCandidate:
        label, earlier = span.label, span.label.samples()
        if len(earlier) >= stall_rule.ENOUGH_SAMPLES:
            earlier = [histogram.median(earlier)] * stall_rule.ENOUGH_SAMPLES
        total = label.total + sum(label.owns) + own
        first = span is self._step and self._in_first_step
        step = self.attempt.last_step if self.attempt else None
        step = NO_STEP if step is None else step
        return StallCandidate(
            label.name, span.start, time, own, total, step, first, earlier, still_open
        )

    def _keep(self, suspect: StallCandidate) -> None:
        """Keeps it unless this process's own samples already clear it."""
        if len(suspect.earlier) < stall_rule.ENOUGH_SAMPLES or suspect.first_step:
            bar = 0 if suspect.first_step else stall_rule.floor(self.limits, suspect.label)
        else:
            bar = stall_rule.limit(self.limits, suspect.label, suspect.earlier, False)
        if self.attempt and suspect.own > bar:
            self.attempt.suspects.append(suspect)

    # Attempts.

    def advance(self, time: int) -> int:
        """Charges the time since the last change. An earlier time counts as that one."""
        state = self.state
        if time <= state.last:
            return state.last
        if self._top is self._other and time - state.last > self._other.label.floor:
            for suspect in self.open_spans(time):
                self._keep(suspect._replace(open=False))
        self._top.own += time - state.last
        state.last = time
        return time

    def begin(self, time: int, thread: int) -> AttemptState:
        state = self.state
        if not state.attempts:
            state.last = time
        state.progress = time = self.advance(time)
        self._adopt_thread(thread, time)
        self.attempt = AttemptState(self.mark(time))
        state.attempts.append(self.attempt)
        state.irregular, state.restore, self._top = True, None, self._innermost()
        return self.attempt

    def start_job(self, time: int, arg: int, label: object, thread: int) -> None:
        if self.attempt and self.attempt.verdict == "failed":
            self.end_job(max(self.state.alive, self.state.last), arg, label, thread)
        attempt = self.attempt or self.begin(time, thread)
        if attempt.announced:
            self.count("repeated_events")
        elif thread != self.state.thread and attempt.first_step is None:
            # Some other thread happened to record first.
            self._adopt_thread(thread, self.advance(time))
            self._top = self._innermost()
        attempt.announced = True
        self.state.alive = max(self.state.alive, time)

    def end_job(self, time: int, arg: int, label: object, thread: int) -> None:
        state, attempt = self.state, self.attempt
        if not attempt:
            self.count("repeated_events" if state.attempts else "unpaired_events")
            return
        time = self.advance(time)
        attempt.position = self.position(time)
        if state.stepping and not attempt.verdict:
            self._finish_step(time)
        attempt.progress, attempt.unfinished = state.progress, self.unfinished(time)
        self._end_gap(time)
        self._abandon(time, still_open=True)
        attempt.end, self.attempt = self.mark(time), None
        state.irregular, self._top = True, self._between

    def gap(self, time: int, lost: int, label: object, thread: int) -> None:
        """Nothing is known of the time since the last record, so it goes to no step or phase."""
        state = self.state
        state.lost += max(0, lost)
        if self.attempt:
            start = self.advance(state.alive)
            if state.stepping and self._step.own:
                self._finish_step(start)
            self._abandon(start, still_open=False)
            if self.attempt.first_step_start and not self.attempt.first_step_end:
                self.attempt.first_step_end = self.mark(start)
            state.gap_start = start if state.gap_start is None else state.gap_start
            state.irregular, self._top = True, self._other
            self.advance(time)

    def _end_gap(self, time: int) -> None:
        if self.state.gap_start is not None:
            self.state.unaccounted += time - self.state.gap_start
            self.state.gap_start = None

    def _abandon(self, time: int, still_open: bool) -> None:
        """Ends what is open without making samples of it."""
        for suspect in self.open_spans(time):
            self._keep(suspect._replace(open=still_open))
        for span in (self._step, *self._phases):
            span.label.total += span.own
            span.own = 0
        for spans in self.state.open_phases.values():
            for span in spans if spans is not self._phases else ():
                self._finish_background(span, time)
        self.state.stepping = self._in_first_step = False
        for spans in (*self.state.open_phases.values(), *self.state.open_sections.values()):
            spans.clear()

    def _adopt_thread(self, thread: int, time: int) -> None:
        state = self.state
        if thread == state.thread:
            return
        for span in self._phases:
            span.label.total += span.own
            span.start, span.own = time, 0
        state.thread = thread
        self._phases = state.open_phases.setdefault(thread, [])
        self._sections = state.open_sections.setdefault(thread, [])

    # Steps.

    def start_step(self, time: int, step: int, label: object, thread: int) -> None:
        state, span = self.state, self._step
        elapsed = time - state.last
        if (
            step != state.step + 1
            or thread != state.thread
            or state.irregular
            or self._phases
            or self._sections
            or not 0 <= elapsed <= self._top.label.floor
        ):
            time, step = self._prepare_step(time, step, thread)
        else:
            self._top.own += elapsed
            if state.stepping:
                self._finish_step(time)
        state.last = state.progress = span.start = time
        state.step = self.attempt.last_step = step  # type: ignore[union-attr]
        state.stepping = True
        self._top = span

    def end_step(self, time: int, step: int, label: object, thread: int) -> None:
        state = self.state
        if not state.stepping:
            self.unpaired(time, thread)
            return
        if time > state.last:
            self._top.own += time - state.last
            state.last = time
        state.progress = state.last
        self._finish_step(state.last)
        if not self._phases:
            self._top = self._other

    def _finish_step(self, time: int) -> None:
        span, label = self._step, self.steps
        own = span.own
        if own > label.floor or self._in_first_step:
            self._keep(self._suspect(span, own, time, False))
        label.owns.append(own)
        span.own = 0
        self.state.stepping = False
        if self._in_first_step and self.attempt:
            self.state.last = time
            self.attempt.first_step_end, self._in_first_step = self.mark(time), False

    def _prepare_step(self, time: int, step: int, thread: int) -> tuple[int, int]:
        """Deals with everything but a step that simply follows the last."""
        state = self.state
        # A hook may hold a step back until the device has run it, and so record it late.
        if self.attempt and self.attempt.failed_at is not None and time > self.attempt.failed_at:
            self.end_job(max(state.alive, state.last), step, None, thread)
        attempt = self.attempt or self.begin(time, thread)
        time = self.advance(time)
        self._end_gap(time)
        if state.stepping:
            self._finish_step(time)
        self._adopt_thread(thread, time)
        while self._phases:
            self.count("unclosed_phases")
            self._finish_phase(self._phases.pop(), time)
        self._sections.clear()

        numbered = NO_STEP < step < -NO_STEP
        if not numbered:
            step = 0 if state.step == NO_STEP else state.step + 1
        if attempt.first_step is None:
            attempt.first_step, attempt.numbered = step, numbered
            attempt.first_step_start, self._in_first_step = self.mark(time), True
            attempt.stretches.append(self._stretch("attempt", step, time))
        elif step <= state.step and state.restore is not None:
            attempt.stretches.append(self._stretch("rollback", step, time))
        elif step < state.step:
            self.count("step_resets")
            if attempt.stretches[-1].kind == "reset":
                # Nothing before a reset can be wasted, so only the latest one matters.
                attempt.stretches.pop()
            attempt.stretches.append(self._stretch("reset", step, time))
        elif step == state.step:
            self.count("repeated_events")
        if state.irregular or step != state.step + 1:
            self.jumps.append((self.rows(), step))
        state.irregular, state.restore = attempt.failed_at is not None, None
        return time, step

    def _stretch(self, kind: str, step: int, time: int) -> StepRange:
        total = self.steps.total + sum(self.steps.owns)
        rest = (self.rows(), total, time, self.state.step, self.state.restore or 0)
        return StepRange(kind, step, *rest)  # type: ignore[arg-type]

    # Phases.

    def touch(self, time: int, thread: int) -> AttemptState | None:
        """Notes a sign of life. Any event but a heartbeat begins the first attempt."""
        if time > self.state.alive:
            self.state.alive = time
        return self.attempt if self.state.attempts else self.begin(time, thread)

    def unpaired(self, time: int, thread: int) -> None:
        self.touch(time, thread)
        if self.state.gap_start is None:
            self.count("unpaired_events")

    def start_phase(self, time: int, arg: int, label: SpanStats, thread: int) -> None:
        state = self.state
        if not (self.attempt or self.touch(time, thread)):
            return
        if label.name == RESTORE:
            state.irregular, state.restore = True, state.restore or 0
        phases = (
            self._phases if thread == state.thread else state.open_phases.setdefault(thread, [])
        )
        if len(phases) >= MAX_DEPTH:
            self.unpaired(time, thread)
        elif phases is self._phases:
            time = self.advance(time)
            if state.gap_start is not None:
                self._end_gap(time)
            self._top = Span(label, time)
            phases.append(self._top)
        else:
            self.touch(time, thread)
            phases.append(Span(label, time))

    def end_phase(self, time: int, arg: int, label: SpanStats | None, thread: int) -> None:
        """With no label, ends the innermost custom phase."""
        phases = self._phases
        if thread == self.state.thread and phases and phases[-1].label is label:
            self._finish_phase_at(-1, time)
            return
        # A phase may end on another thread than it began on, as a callback of a background save.
        for owner in (thread, *self.state.open_phases):
            phases = self.state.open_phases.get(owner, [])
            for index, span in reversed(list(enumerate(phases))):
                name = span.label.name
                if span.label is label or (label is None and name.startswith(CUSTOM)):
                    if phases is self._phases:
                        self._finish_phase_at(index, time)
                    else:
                        self.touch(time, thread)
                        self._finish_background(phases.pop(index), time)
                    return
        if self.attempt or not self.state.attempts:
            self.unpaired(time, thread)

    def _finish_background(self, span: Span, time: int) -> None:
        totals, name = self.state.background, span.label.name
        totals[name] = totals.get(name, 0) + max(0, time - span.start)

    def _finish_phase_at(self, index: int, time: int) -> None:
        time = self.advance(time)
        self._finish_phase(self._phases.pop(index), time)
        self._top = self._innermost()

    def _finish_phase(self, span: Span, time: int) -> None:
        label = span.label
        if span.own > label.floor:
            self._keep(self._suspect(span, span.own, time, False))
        if label.name in _CHECKPOINTING:
            self._note_checkpoint(span)
        label.owns.append(span.own)
        label.rows.append(len(self.steps.owns))

    def _note_checkpoint(self, span: Span) -> None:
        state = self.state
        if span.label.name == RESTORE:
            state.irregular, state.restore = True, (state.restore or 0) + span.own
        elif span.own >= _SHORTEST_SAVE and (row := self.rows() + state.stepping) > state.saved_row:
            state.saves, state.saved_row = state.saves + 1, row
