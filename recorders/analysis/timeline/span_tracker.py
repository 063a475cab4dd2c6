"""Gives every instant of one process to exactly one step or phase, or to neither.

It only measures. What was wasted, stalled or start-up depends on later events and on other
attempts, so the ledger decides that. The handlers run once for each event: mind their cost.
"""

from __future__ import annotations

from typing import Literal

from recorders._encoding import NO_STEP
from recorders.analysis.timeline import stall_candidates
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.span_view import SpanView
from recorders.analysis.timeline.state import (
    MAX_STAGES,
    RESTORE,
    SAVE,
    AttemptState,
    Span,
    SpanStats,
    StallCandidate,
    State,
    StepRange,
)
from recorders.analysis.timeline.step_rule import REINIT_PHASES, RELOADING_PHASES, classify_step
from recorders.summary.categories import CUSTOM, ELASTIC_SCALE_UP, ELASTIC_WAIT

#: Open phases or sections on one thread. Deeper ones are starts whose ends never come.
MAX_DEPTH = 64
#: The phases that are part of the cost of a rollback, besides the restore.
RETRY_PHASES = REINIT_PHASES | {ELASTIC_WAIT, ELASTIC_SCALE_UP}
#: The phases whose ends change more than their own totals.
NOTABLE_PHASES = RETRY_PHASES | {SAVE, RESTORE}
#: A shorter save is a loop asking its checkpointer whether one is due.
_SHORTEST_SAVE_NS = 10**6
#: A loss that is read late may belong before a few of the latest checkpoints.
_KEPT_SAVED_STEPS = 8


class SpanTracker(SpanView):
    """Attempts, steps and phases. Each handler takes a time, an argument, a label and a thread."""

    def __init__(self, limits: StallLimits, state: State) -> None:
        super().__init__(limits, state)
        #: Since the last rollup: the index and number of each step that is not the last plus one.
        self.jumps: list[tuple[int, int]] = []
        #: For the timeline to take: an attempt's index, and stalls that have left its state.
        self.settled: list[tuple[int, list[StallCandidate]]] = []

    def count(self, name: str) -> None:
        """Count a fault in the records."""
        self.state.counters[name] = self.state.counters.get(name, 0) + 1

    def _consider(self, span: StallCandidate) -> None:
        attempt = self.attempt
        if not attempt or not stall_candidates.consider(self.limits, attempt, span):
            return
        if settled := stall_candidates.take_settled(attempt, self.state.progress):
            self.settled.append((len(self.state.attempts) - 1, settled))

    # Attempts.

    def advance(self, mono_ns: int) -> int:
        """Count the time up to then, and return it. An earlier time counts as the last one."""
        state = self.state
        if mono_ns <= state.last:
            return state.last
        if self._top is self._other and mono_ns - state.last > self._other.label.floor:
            for span in self.open_spans(mono_ns):
                self._consider(span._replace(open=False))
        self._top.own += mono_ns - state.last
        state.last = mono_ns
        return mono_ns

    def touch(self, mono_ns: int, thread: int) -> AttemptState | None:
        """Note that the process was alive. Any event but a heartbeat begins the first attempt."""
        if mono_ns > self.state.alive:
            self.state.alive = mono_ns
        return self.attempt if self.state.attempts else self._begin(mono_ns, thread)

    def unpaired(self, mono_ns: int, thread: int) -> None:
        """Note an event that has no partner."""
        self.touch(mono_ns, thread)
        if self.state.gap_start is None:
            self.count("unpaired_events")

    def _begin(self, mono_ns: int, thread: int) -> AttemptState:
        state = self.state
        if not state.attempts:
            state.last = mono_ns
        state.progress = self.advance(mono_ns)
        self._adopt_thread(thread, state.last)
        self.attempt = AttemptState(start=self.totals(state.last))
        state.attempts.append(self.attempt)
        state.irregular = True
        state.restore = None
        self._top = self._innermost()
        return self.attempt

    def start_job(self, mono_ns: int, arg: int, label: object, thread: int) -> None:
        if self.attempt and self.attempt.verdict == "failed":
            self.end_job(max(self.state.alive, self.state.last), arg, label, thread)
        attempt = self.attempt or self._begin(mono_ns, thread)
        if attempt.announced:
            self.count("repeated_events")
        elif thread != self.state.thread and attempt.first_step is None:
            # Some other thread happened to record first.
            self._adopt_thread(thread, self.advance(mono_ns))
            self._top = self._innermost()
        attempt.announced = True
        self.state.alive = max(self.state.alive, mono_ns)

    def end_job(self, mono_ns: int, arg: int, label: object, thread: int) -> None:
        state = self.state
        attempt = self.attempt
        if not attempt:
            self.count("repeated_events" if state.attempts else "unpaired_events")
            return
        # Advancing would forget since when it has been in unlabelled time.
        attempt.position = self.position(mono_ns)
        mono_ns = self.advance(mono_ns)
        if state.stepping and not attempt.verdict:
            self._finish_step(mono_ns)
        attempt.progress = state.progress
        attempt.unfinished = self.unfinished(mono_ns)
        self._end_gap(mono_ns)
        self._abandon(mono_ns, is_open=True)
        attempt.end = self.totals(mono_ns)
        self.attempt = None
        state.irregular = True
        self._top = self._between

    def resume_job(self, mono_ns: int, arg: int, label: object, thread: int) -> None:
        if self.touch(mono_ns, thread) or self.state.attempts[-1].verdict:
            return
        attempt = self.state.attempts[-1]
        attempt.end = None
        attempt.position = None
        attempt.announced = False
        attempt.suspects = [span for span in attempt.suspects if not span.open]
        self.attempt = attempt
        self._top = self._other

    def gap(self, mono_ns: int, lost: int, label: object, thread: int) -> None:
        """Give the time since the last record to no step or phase, since nothing is known of it."""
        state = self.state
        state.lost += max(0, lost)
        if not self.attempt:
            return
        start_ns = self.advance(state.alive)
        if state.stepping and self._step.own:
            self._finish_step(start_ns)
        self._abandon(start_ns, is_open=False)
        if self.attempt.first_step_start and not self.attempt.first_step_end:
            self.attempt.first_step_end = self.totals(start_ns)
        if state.gap_start is None:
            state.gap_start = start_ns
        state.irregular = True
        self._top = self._other
        self.advance(mono_ns)

    def _end_gap(self, mono_ns: int) -> None:
        if self.state.gap_start is not None:
            self.state.unaccounted += mono_ns - self.state.gap_start
            self.state.gap_start = None

    def _abandon(self, mono_ns: int, *, is_open: bool) -> None:
        """End what is open without making samples of it."""
        for candidate in self.open_spans(mono_ns):
            self._consider(candidate._replace(open=is_open))
        for span in (self._step, *self._phases):
            span.label.total += span.own
            span.own = 0
        self._phases.clear()
        for spans in self.state.open_phases.values():
            for span in spans:
                self._finish_background(span, mono_ns)
        self.state.stepping = False
        self._in_first_step = False
        for spans in (*self.state.open_phases.values(), *self.state.open_sections.values()):
            spans.clear()

    def _adopt_thread(self, thread: int, mono_ns: int) -> None:
        state = self.state
        if thread == state.thread:
            return
        for span in self._phases:
            span.label.total += span.own
            span.start = mono_ns
            span.own = 0
        state.thread = thread
        self._phases = state.open_phases.setdefault(thread, [])
        self._sections = state.open_sections.setdefault(thread, [])

    # Steps.

    def start_step(self, mono_ns: int, step: int, label: object, thread: int) -> None:
        state = self.state
        elapsed_ns = mono_ns - state.last
        if (
            step != state.step + 1
            or thread != state.thread
            or state.irregular
            or self._phases
            or self._sections
            or not 0 <= elapsed_ns <= self._top.label.floor
        ):
            mono_ns, step = self._prepare_step(mono_ns, step, thread)
        else:
            self._top.own += elapsed_ns
            if state.stepping:
                self._finish_step(mono_ns)
        self._top = self._step
        state.last = state.progress = self._step.start = mono_ns
        state.step = self.attempt.last_step = step  # type: ignore[union-attr]
        state.stepping = True

    def end_step(self, mono_ns: int, step: int, label: object, thread: int) -> None:
        state = self.state
        if not state.stepping:
            self.unpaired(mono_ns, thread)
            return
        if mono_ns > state.last:
            self._top.own += mono_ns - state.last
            state.last = mono_ns
        state.progress = state.last
        self._finish_step(state.last)
        if not self._phases:
            self._top = self._other

    def pause_step(self, mono_ns: int, step: int, label: object, thread: int) -> None:
        state = self.state
        attempt = self.touch(mono_ns, thread)
        if not (attempt and state.stepping):
            return
        # The step keeps its self time, which the next one carries on from.
        state.progress = self.advance(mono_ns)
        state.stepping = False
        if self._in_first_step:
            # It is as if it had not begun, since a restore may follow and give it another number.
            state.reset_expected = attempt.stretches.pop().kind == "reset"
            attempt.first_step = attempt.last_step = attempt.first_step_start = None
            self._in_first_step = False
            state.irregular = True
        state.step -= 1
        if attempt.stretches:
            attempt.last_step = state.step
        self._top = self._innermost()

    def reset_steps(self, mono_ns: int, step: int, label: object, thread: int) -> None:
        self.touch(mono_ns, thread)
        self.state.reset_expected = True
        self.state.irregular = True

    def may_add_steady_steps(self, count: int, until_ns: int) -> bool:
        """Return whether the step that has just started is like any other. See `steady_steps`."""
        return not (self.state.irregular or self._in_first_step or self._step.own)

    def add_steady_steps(self, self_ns: list[int], unlabelled_ns: int, until_ns: int) -> None:
        """Finish the open step and those after it, up to the start of another at `until_ns`."""
        state = self.state
        self.steps.owns += self_ns
        self._other.own += unlabelled_ns
        state.last = until_ns
        state.stepping = False
        state.step += len(self_ns) - 1
        self.start_step(until_ns, state.step + 1, None, state.thread)

    def _finish_step(self, mono_ns: int) -> None:
        span = self._step
        if span.own > span.label.floor or self._in_first_step:
            self._consider(self._candidate(span, span.own, mono_ns, is_open=False))
        span.label.owns.append(span.own)
        span.own = 0
        self.state.stepping = False
        if self._in_first_step and self.attempt:
            self.state.last = mono_ns
            self.attempt.first_step_end = self.totals(mono_ns)
            self._in_first_step = False

    def _prepare_step(self, mono_ns: int, step: int, thread: int) -> tuple[int, int]:
        """Deal with a step that does not simply follow the last, and return its time and number."""
        state = self.state
        # A hook may hold a step back until the device has run it, and so record it late.
        if self.attempt and self.attempt.failed_at is not None and mono_ns > self.attempt.failed_at:
            self.end_job(max(state.alive, state.last), step, None, thread)
        attempt = self.attempt or self._begin(mono_ns, thread)
        mono_ns = self.advance(mono_ns)
        self._end_gap(mono_ns)
        if state.stepping:
            self._finish_step(mono_ns)
        self._adopt_thread(thread, mono_ns)
        while self._phases:
            self.count("unclosed_phases")
            self._finish_phase(self._phases.pop(), mono_ns)
        self._sections.clear()

        numbered = NO_STEP < step < -NO_STEP
        if not numbered:
            step = 0 if state.step <= NO_STEP else state.step + 1
        if attempt.first_step is None:
            attempt.first_step = step
            attempt.numbered = numbered
            attempt.first_step_start = self.totals(mono_ns)
            self._in_first_step = True
            self._start_range(attempt, "reset" if state.reset_expected else "attempt", step)
        else:
            self._follow_numbering(attempt, step)
        if state.irregular or step != state.step + 1:
            self.jumps.append((self.rows(), step))
        state.irregular = attempt.failed_at is not None
        state.restore = None
        state.reinit = 0
        state.reset_expected = False
        return mono_ns, step

    def _follow_numbering(self, attempt: AttemptState, step: int) -> None:
        state = self.state
        kind = classify_step(step, state.step, reloaded=state.restore is not None)
        if kind == "forward":
            return
        if state.reset_expected:
            self._start_range(attempt, "reset", step)
            # Another stage or trial has a pace and a loss of its own.
            attempt.stage_rows = [*attempt.stage_rows, self.rows()][-MAX_STAGES:]
            attempt.loss_tracks.clear()
        elif kind == "repeat":
            self.count("repeated_events")
        else:
            if kind == "reset":
                self.count("step_resets")
            self._start_range(attempt, kind, step)

    def _start_range(
        self, attempt: AttemptState, kind: Literal["attempt", "rollback", "reset"], step: int
    ) -> None:
        ranges = attempt.stretches
        if kind == "reset" and len(ranges) > 1 and ranges[-1].kind == "reset":
            # Nothing before a reset can be wasted, so only the latest one matters.
            ranges.pop()
        ranges.append(
            StepRange(
                kind=kind,
                step=step,
                row=self.rows(),
                total=self.steps.finished_ns(),
                time=self.state.last,
                previous=self.state.step,
                restore=self.state.restore or 0,
                reinit=self.state.reinit,
            )
        )

    # Phases.

    def start_phase(self, mono_ns: int, arg: int, label: SpanStats, thread: int) -> None:
        state = self.state
        if not (self.attempt or self.touch(mono_ns, thread)):
            return
        is_training_thread = thread == state.thread
        if label.name in RELOADING_PHASES and (is_training_thread or label.name == RESTORE):
            state.irregular = True
            state.restore = state.restore or 0
        phases = self._phases if is_training_thread else state.open_phases.setdefault(thread, [])
        if len(phases) >= MAX_DEPTH:
            self.unpaired(mono_ns, thread)
        elif is_training_thread:
            mono_ns = self.advance(mono_ns)
            if state.gap_start is not None:
                self._end_gap(mono_ns)
            self._top = Span(label, mono_ns)
            phases.append(self._top)
        else:
            self.touch(mono_ns, thread)
            phases.append(Span(label, mono_ns))
            if label.name == SAVE:
                state.saving_total = self.steps.finished_ns() + self._step.own
                state.saving_step = state.step

    def end_phase(self, mono_ns: int, arg: int, label: SpanStats | None, thread: int) -> None:
        """End the phase with that label or, with none, the innermost custom phase."""
        phases = self._phases
        index = len(phases) - 1
        if not (thread == self.state.thread and phases and phases[-1].label is label):
            phases, index = self._find_phase(label, thread)
        if index < 0:
            if self.attempt or not self.state.attempts:
                self.unpaired(mono_ns, thread)
        elif phases is self._phases:
            mono_ns = self.advance(mono_ns)
            self._finish_phase(phases.pop(index), mono_ns)
            self._top = self._innermost()
        else:
            self.touch(mono_ns, thread)
            span = phases.pop(index)
            self._finish_background(span, mono_ns)
            if span.label.name == SAVE and mono_ns - span.start >= _SHORTEST_SAVE_NS:
                self._note_saved(self.state.saving_total, self.state.saving_step)

    def _find_phase(self, label: SpanStats | None, thread: int) -> tuple[list[Span], int]:
        """Return a thread's open phases and the index of the one that an end closes, or -1."""
        # A phase may end on another thread than it began on, as a callback of a background save.
        matches = [
            (owner == thread, span.start, index, owner)
            for owner, phases in self.state.open_phases.items()
            for index, span in enumerate(phases)
            if span.label is label or (label is None and span.label.name.startswith(CUSTOM))
        ]
        if not matches:
            return [], -1
        own_thread = [match[2:] for match in matches if match[0]]
        index, owner = own_thread[-1] if own_thread else max(matches)[2:]
        return self.state.open_phases[owner], index

    def _finish_background(self, span: Span, mono_ns: int) -> None:
        totals = self.state.background
        totals[span.label.name] = totals.get(span.label.name, 0) + max(0, mono_ns - span.start)

    def _finish_phase(self, span: Span, mono_ns: int) -> None:
        label = span.label
        if span.own > label.floor:
            self._consider(self._candidate(span, span.own, mono_ns, is_open=False))
        if label.name in NOTABLE_PHASES:
            self._note_phase(span)
        label.owns.append(span.own)
        label.rows.append(len(self.steps.owns))

    def _note_phase(self, span: Span) -> None:
        """Note the end of a phase that saves or loads the model, or sets training up."""
        state = self.state
        if span.label.name == RESTORE:
            state.irregular = True
            state.restore = (state.restore or 0) + span.own
        elif span.label.name != SAVE:
            state.irregular = True
            state.reinit += span.own
        elif span.own >= _SHORTEST_SAVE_NS:
            self._note_saved(self.steps.finished_ns() + self._step.own, state.step)
            started = self.rows() + state.stepping
            if started > state.saved_row:
                state.saves += 1
                state.saved_row = started

    def _note_saved(self, step_total_ns: int, step: int) -> None:
        if attempt := self.attempt:
            attempt.saved_totals = [*attempt.saved_totals[-1:], step_total_ns]
            if attempt.stretches and step != NO_STEP and step not in attempt.saved_steps[-1:]:
                attempt.saved_steps = [*attempt.saved_steps, step][-_KEPT_SAVED_STEPS:]
