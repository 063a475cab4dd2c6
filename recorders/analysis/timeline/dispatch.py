"""Reads a process's records: steps and phases go to the span tracker, and the rest is kept here."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping
from typing import Any, Literal

from recorders import _encoding
from recorders._encoding import NO_STEP, RECORD, Batch
from recorders.analysis.timeline import losses, readings, standstills
from recorders.analysis.timeline.rollup import AMOUNT, Note, Part
from recorders.analysis.timeline.span_tracker import MAX_DEPTH, SpanTracker
from recorders.analysis.timeline.state import (
    SAVE,
    AttemptState,
    CapacityChange,
    Span,
    SpanStats,
    Standstill,
)
from recorders.analysis.timeline.steady_steps import Columns, Cycle, find_series, interleaved
from recorders.events import Event
from recorders.summary import CUSTOM

__all__ = ["AMOUNTS", "CAPACITY_KEYS", "Note", "RecordDispatcher"]

#: Takes a record's monotonic time, argument, label and thread.
_Handler = Callable[[int, int, Any, int], object]
_Outcome = tuple[Literal["failed", "terminated"], str]
_EVENTS = {event.value: event for event in Event}
#: Values that say how much work a step did.
AMOUNTS = ("tokens", "samples", "flops")
#: Settings that change how much work a step is. They are kept for each step, as amounts are.
_WORK_SETTINGS = frozenset(
    (
        *("batch_size", "global_batch_size", "seq_len", "seq_length", "sequence_length"),
        *("context_length", "window_size", "image_size", "resolution", "trainable_parameters"),
    )
)
_KEPT_FOR_STEPS = _WORK_SETTINGS.union(AMOUNTS)
#: The details of `Event.CAPACITY`.
CAPACITY_KEYS = (
    "accelerators",
    "accelerators_per_rank",
    "workers",
    "slices",
    "available_slices",
    "total_slices",
)
_WITH_DETAILS = frozenset((*_encoding.WITH_NOTES, Event.WARNING, Event.CAPACITY))
#: Signals that ask a process to stop. After the job's end, they do not undo the job.
_STOP_SIGNALS = frozenset(("SIGTERM", "SIGINT", "SIGHUP"))
_MAX_AMOUNT = 1e30
_MAX_OPEN_CALLS = 1024
_MAX_ROUTES = 16384
_MAX_CYCLES = 64
_MAX_WARNINGS = 20
_WARNING_BYTES = 1000


class RecordDispatcher:
    """The incremental, pure reading of one process's records."""

    def __init__(self, tracker: SpanTracker) -> None:
        self.tracker = tracker
        self.state = tracker.state
        #: Since the last rollup.
        self.notes: list[Note] = []
        self.amount_parts: dict[str, Part] = {}
        #: For the timeline to take: the first step about which more came after it had finished.
        self.revised_row: int | None = None
        #: The samplers' readings, until the timeline takes them.
        self.reading_notes: list[Note] = []
        #: By tag: the handler, and the label and thread to give it.
        self._routes: dict[int, tuple[_Handler, Any, int]] = {}
        #: By the tags of a cycle of steady steps.
        self._cycles: dict[tuple[int, ...], Cycle] = {}
        self._details: Mapping[int, Mapping[str, Any]] = {}
        #: By code. Phases and the events with details are not here.
        self._handlers: dict[int, _Handler] = {
            Event.START_JOB.value: tracker.start_job,
            Event.END_JOB.value: tracker.end_job,
            Event.RESUME_JOB.value: tracker.resume_job,
            Event.START_STEP.value: tracker.start_step,
            Event.END_STEP.value: tracker.end_step,
            Event.PAUSE_STEP.value: tracker.pause_step,
            Event.RESET_STEPS.value: tracker.reset_steps,
            Event.GAP.value: tracker.gap,
            Event.START_SECTION.value: self._start_section,
            Event.END_SECTION.value: self._end_section,
            Event.SECTION_TIME.value: self._section_time,
            Event.START_CALL.value: self._start_call,
            Event.END_CALL.value: self._end_call,
            Event.VALUES.value: self._values,
            Event.LAUNCH.value: self._touch,
            _encoding.VALUE: self._value,
            _encoding.LENGTH: self._set_length,
        }

    def feed(self, batch: Batch) -> None:
        """Read the records of the batch that have not been read yet."""
        state = self.state
        if batch.names:
            state.names.update(batch.names)
            self._routes.clear()
            self._cycles.clear()
        self._details = batch.notes
        data = batch.since(state.next)
        if data and batch.first > state.next:
            self.tracker.gap(RECORD.unpack_from(data)[0], batch.first - state.next, None, 0)
        if data:
            state.next = batch.first + len(batch)
        done = 0
        waiting = find_series(data)[::-1]
        while waiting:
            series = waiting.pop()
            self._feed_each(data[done * RECORD.size : (series.start + 1) * RECORD.size])
            done = series.start + 1
            if self._feed_series(Columns(data, series)):
                done = series.end + 1
            else:
                waiting += reversed(series.pieces())
        self._feed_each(data[done * RECORD.size :])
        for mono_ns, thread, step, name, value in batch.late:
            self._value(mono_ns, _encoding.float_bits(value), name, thread, deferred_step=step)

    def _feed_each(self, records: bytes) -> None:
        routes = self._routes
        for mono_ns, arg, tag in RECORD.iter_unpack(records):
            try:
                handler, label, thread = routes[tag]
            except KeyError:
                handler, label, thread = self._route(tag)
            handler(mono_ns, arg, label, thread)

    def _feed_series(self, columns: Columns) -> bool:
        """Read the rest of a series whose first record has been read, or return False."""
        state = self.state
        first_step = state.step
        if not self.tracker.may_add_steady_steps(columns.cycles, columns.end_ns):
            return False
        cycle = self._plain_cycle(columns)
        if not cycle or not columns.is_regular(first_step, state.last, cycle.longest_ns):
            return False
        for name, places in cycle.value_places.items():
            self._keep_latest(name, *columns.last_record(places[-1]))
            if losses.is_followed(name) and (track := self._loss_track(name, state.attempts[-1])):
                steps = range(first_step, first_step + columns.cycles)
                losses.follow_many(
                    track,
                    values=list(interleaved([columns.floats(place) for place in places])),
                    times_ns=list(interleaved([columns.times(place) for place in places])),
                    steps=list(interleaved([steps] * len(places))),
                    saved_steps=state.attempts[-1].saved_steps,
                )
        cycle.add_times(columns)
        return True

    def _plain_cycle(self, columns: Columns) -> Cycle | None:
        tags = columns.common_tags()
        if tags is None:
            return None
        if tags not in self._cycles:
            if len(self._cycles) >= _MAX_CYCLES:
                self._cycles.clear()
            self._cycles[tags] = Cycle(self.tracker, tags, [self._route(tag)[1] for tag in tags])
        cycle = self._cycles[tags]
        is_plain = cycle.is_plain and _KEPT_FOR_STEPS.isdisjoint(cycle.value_places)
        return cycle if is_plain else None

    def _route(self, tag: int) -> tuple[_Handler, Any, int]:
        code = tag & _encoding.CODE_MASK
        event = _EVENTS.get(code)
        name = _encoding.name_in(tag, self.state.names)
        handler = self._handlers.get(code, _ignore)
        label: object = name or ""
        if event and event.span_kind == "phase":
            handler = self.tracker.start_phase if event.is_start else self.tracker.end_phase
            label = self._phase_label(event, name)
        elif event is Event.END_SECTION and name is None:
            label = None
        elif event and (event.span_kind == "section" or event is Event.SECTION_TIME):
            label = self.state.sections.setdefault(name or "unnamed", SpanStats(name or "unnamed"))
        elif event in _WITH_DETAILS:
            handler = self._note
            label = (event, bool(tag & _encoding.NOTED))
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        route = (handler, label, tag >> _encoding.THREAD_SHIFT & _encoding.THREAD_MASK)
        self._routes[tag] = route
        return route

    def _phase_label(self, event: Event, name: str | None) -> SpanStats | None:
        if event.phase_name:
            return self.tracker.label(event.phase_name)
        if event.is_end and name is None:
            return None
        return self.tracker.label(CUSTOM + (name or "unnamed"))

    # Sections and calls.

    def _start_section(self, mono_ns: int, arg: int, label: SpanStats, thread: int) -> None:
        if self.tracker.touch(mono_ns, thread):
            sections = self.state.open_sections.setdefault(thread, [])
            if len(sections) < MAX_DEPTH:
                sections.append(Span(label, mono_ns))

    def _end_section(self, mono_ns: int, arg: int, label: SpanStats | None, thread: int) -> None:
        if not self.tracker.touch(mono_ns, thread):
            return
        sections = self.state.open_sections.get(thread, [])
        index = len(sections) - 1
        while index >= 0 and label is not None and sections[index].label is not label:
            index -= 1
        if index < 0:
            self.tracker.unpaired(mono_ns, thread)
            return
        span = sections.pop(index)
        length_ns = max(0, mono_ns - span.start)
        if index:
            sections[index - 1].own += length_ns
        span.label.owns.append(max(0, length_ns - span.own))
        span.label.rows.append(len(self.tracker.steps.owns))
        state = self.state
        if not state.stepping and span.label.name == standstills.SYNC and thread == state.thread:
            self._note_standstill(Standstill(start=span.start, end=mono_ns, is_waiting=True))

    def _note_standstill(self, standstill: Standstill | None) -> None:
        if standstill and self.tracker.attempt:
            standstills.note(self.tracker.limits, self.tracker.attempt, standstill)

    def _set_length(self, mono_ns: int, arg: int, label: object, thread: int) -> None:
        self.state.length = max(0, arg)

    def _section_time(self, mono_ns: int, step: int, label: SpanStats, thread: int) -> None:
        state = self.state
        if self.tracker.touch(mono_ns, thread):
            label.owns.append(state.length)
            label.rows.append(self._row_of(step))
        state.length = 0

    def _row_of(self, step: int) -> int:
        """Return the index, since the last rollup, of the step that a late record is about."""
        state = self.state
        rows = self.tracker.rows()
        # Count back from the unfinished step to its own.
        behind = state.step + (not state.stepping) - step
        if not 0 <= behind <= rows:
            behind = 0
        if behind and (self.revised_row is None or rows - behind < self.revised_row):
            self.revised_row = rows - behind
        return len(self.tracker.steps.owns) - behind

    def _start_call(self, mono_ns: int, call: int, name: str, thread: int) -> None:
        self.tracker.touch(mono_ns, thread)
        calls = self.state.open_calls
        if len(calls) >= _MAX_OPEN_CALLS:
            del calls[next(iter(calls))]
        calls[call] = (name, mono_ns, thread)

    def _end_call(self, mono_ns: int, call: int, name: str, thread: int) -> None:
        self.tracker.touch(mono_ns, thread)
        self.state.open_calls.pop(call, None)

    # Values.

    def _touch(self, mono_ns: int, step: int, label: object, thread: int) -> None:
        self.tracker.touch(mono_ns, thread)

    def _values(self, mono_ns: int, step: int, label: object, thread: int) -> None:
        attempt = self.tracker.touch(mono_ns, thread)
        if attempt and step != NO_STEP:
            for track in attempt.loss_tracks.values():
                losses.name_step(track, mono_ns, step)

    def _value(
        self, mono_ns: int, bits: int, name: str, thread: int, deferred_step: int | None = None
    ) -> None:
        self._keep_latest(name, mono_ns, bits)
        if name not in AMOUNTS:
            if losses.is_followed(name):
                self._loss(mono_ns, _encoding.bits_float(bits), name, deferred_step)
            elif name in _WORK_SETTINGS and 0 < _encoding.bits_float(bits) < _MAX_AMOUNT:
                self._keep_for_step(name, _encoding.bits_float(bits), deferred_step)
            return
        # A deferred value can arrive after the job's end.
        attempt = self.tracker.touch(mono_ns, thread) or self.state.attempts[-1]
        amount = _encoding.bits_float(bits)
        if not 0 <= amount < _MAX_AMOUNT:
            return
        amounts = attempt.amounts.setdefault(name, [0.0, 0])
        amounts[0] += amount
        amounts[1] += 1
        step = self._step_of_amount(deferred_step)
        previous, repeats = attempt.amount_repeats.get(name, (NO_STEP, 0))
        if step == previous and step != NO_STEP:
            repeats += 1
        attempt.amount_repeats[name] = (step, repeats)
        self._keep_for_step(name, amount, deferred_step)

    def _keep_latest(self, name: str, mono_ns: int, bits: int) -> None:
        values = self.state.values
        if name not in values or values[name][0] <= mono_ns:
            values[name] = (mono_ns, bits)

    def _keep_for_step(self, name: str, amount: float, deferred_step: int | None) -> None:
        part = self.amount_parts.get(AMOUNT + name)
        if part is None:
            part = self.amount_parts[AMOUNT + name] = Part(array("i"), array("f"))
        is_current = deferred_step is None or deferred_step == NO_STEP
        part.rows.append(self._row_of(self.state.step if is_current else deferred_step or 0))
        part.nanoseconds.append(amount)

    def _loss(self, mono_ns: int, value: float, name: str, deferred_step: int | None) -> None:
        state = self.state
        # A deferred value can arrive after the next attempt has begun.
        attempt = next((a for a in reversed(state.attempts) if a.start.time <= mono_ns), None)
        if attempt and (track := self._loss_track(name, attempt)):
            step = state.step if deferred_step is None else deferred_step
            losses.follow(track, value, mono_ns, step, attempt.saved_steps)

    def _loss_track(self, name: str, attempt: AttemptState) -> losses.LossTrack | None:
        tracks = attempt.loss_tracks
        if not attempt.stretches:
            return None
        if name not in tracks and len(tracks) < losses.MAX_TRACKS:
            tracks[name] = losses.LossTrack()
        return tracks.get(name)

    def _step_of_amount(self, deferred_step: int | None) -> int:
        """Return a number that the amounts of one step share, or `NO_STEP` if it is not known."""
        if deferred_step is None:
            return self.tracker.rows() + self.state.stepping
        # A deferred value has only its step's number, which tells little once numbers repeat.
        return NO_STEP if "repeated_events" in self.state.counters else deferred_step

    # Events with details.

    def _note(self, mono_ns: int, arg: int, label: tuple[Event, bool], thread: int) -> None:
        event, has_details = label
        self.note(event, mono_ns, self._details.get(arg, {}) if has_details else {}, thread)

    def note(self, event: Event, mono_ns: int, details: Mapping[str, Any], thread: int = 0) -> None:
        """Read an event that has details."""
        state = self.state
        state.alive = max(state.alive, mono_ns)
        if event is Event.HEARTBEAT and readings.READINGS in details:
            self.reading_notes.append(readings.to_note(mono_ns, self.tracker.rows(), details))
            readings.update_status(state.status, details)
        elif event is Event.HEARTBEAT:
            self._note_standstill(standstills.ended_by_heartbeat(state.status, details, mono_ns))
            state.status.update(details)
        elif event is Event.WARNING:
            self._note_warning(details.get("message"))
        elif event is Event.CAPACITY:
            self._note_capacity(mono_ns, details)
        else:
            outcome = _outcome(event, details)
            if outcome or event is Event.FAILURE:
                self.tracker.touch(mono_ns, thread)
            self.notes.append(Note(mono_ns, event.name, len(state.attempts) - 1, details))
            if outcome:
                self._note_outcome(mono_ns, outcome, details)

    def _note_outcome(self, mono_ns: int, outcome: _Outcome, details: Mapping[str, Any]) -> None:
        attempt = self.state.attempts[-1]
        # The first evidence stands: an exception that follows SIGTERM is its consequence.
        if attempt.verdict:
            return
        was_asked_to_stop = outcome[0] == "terminated" and str(details["signal"]) in _STOP_SIGNALS
        if attempt.end and was_asked_to_stop and not details.get("code"):
            return
        attempt.verdict, attempt.reason = outcome
        if attempt.verdict == "failed":
            attempt.failed_at = mono_ns
            self.state.irregular = True
            if details.get("phase") == SAVE and not self.tracker.is_saving():
                # The save that has just ended is the one that raised, so it holds nothing.
                attempt.saved_totals = attempt.saved_totals[:-1]
                attempt.saved_steps = [
                    step for step in attempt.saved_steps if step != self.state.step
                ]

    def _note_warning(self, message: object) -> None:
        warnings = self.state.warnings
        if isinstance(message, str) and message and len(warnings) < _MAX_WARNINGS:
            message = _encoding.clip(message, _WARNING_BYTES)
            if message not in warnings:
                warnings.append(message)

    def _note_capacity(self, mono_ns: int, details: Mapping[str, Any]) -> None:
        state = self.state
        stated = {
            key: float(details[key])
            for key in CAPACITY_KEYS
            if isinstance(details.get(key), int | float) and 0 <= details[key] < _MAX_AMOUNT
        }
        state.capacity = stated | state.capacity
        changed = state.capacity_changes[-1].capacity if state.capacity_changes else {}
        if stated.items() <= (state.capacity | changed).items():
            return
        if not state.attempts:
            state.capacity.update(stated)
            return
        if self.tracker.attempt:
            self.tracker.advance(mono_ns)
        totals = self.tracker.totals(state.last)
        state.capacity_changes.append(CapacityChange(totals, changed | stated))


def _outcome(event: Event, details: Mapping[str, Any]) -> _Outcome | None:
    """Return the outcome that an event proves, and its reason."""
    if event is Event.FAILURE and details.get("fatal", True):
        return "failed", str(details.get("type", "exception"))
    if event is Event.EXIT and details.get("signal"):
        return "terminated", str(details.get("reason") or details["signal"])
    if event is Event.EXIT and details.get("code"):
        return "failed", str(details.get("reason") or f"exit code {details['code']}")
    return None


def _ignore(mono_ns: int, arg: int, label: object, thread: int) -> None:
    """Skip a filler, or an event of a later version."""
