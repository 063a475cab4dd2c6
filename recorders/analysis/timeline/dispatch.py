"""Reads a process's records: steps and phases go to the clockwork, the rest is noted here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from recorders import _encoding
from recorders._encoding import RECORD, Batch
from recorders.analysis.timeline.span_tracker import MAX_DEPTH, SpanTracker
from recorders.analysis.timeline.state import Span, SpanStats
from recorders.events import PHASES, Event
from recorders.summary import CUSTOM

_Handler = Callable[[int, int, Any, int], object]
_PHASE_OF = {event.value: name for name, pair in PHASES.items() for event in pair}
#: Values that say how much work a step did.
AMOUNTS = ("tokens", "samples", "flops")
_MAX_OPEN_CALLS = 1024
_MAX_ROUTES = 16384


class Note(NamedTuple):
    """A failure, exit, stall or recovery, with the details that `Event` lists."""

    time: int
    #: The event's name.
    event: str
    #: An index into the process's attempts; -1 before the first.
    attempt: int
    details: Mapping[str, Any]


class RecordDispatcher:
    """The incremental, pure reading of one process's records."""

    def __init__(self, clockwork: SpanTracker) -> None:
        self.clockwork, self.state = clockwork, clockwork.state
        #: Since the last seal.
        self.notes: list[Note] = []
        self._routes: dict[int, tuple[_Handler, Any, int]] = {}
        self._details: Mapping[int, Mapping[str, Any]] = {}

    def feed(self, batch: Batch) -> None:
        """Reads the batch's unseen records."""
        state, routes = self.state, self._routes
        if batch.names:
            state.names.update(batch.names)
            routes.clear()
        self._details = batch.notes
        data = batch.since(state.next)
        if data and batch.first > state.next:
            time = RECORD.unpack_from(data)[0]
            self.clockwork.gap(time, batch.first - state.next, None, 0)
        if data:
            state.next = batch.first + len(batch)
        for time, arg, tag in RECORD.iter_unpack(data):
            try:
                handler, label, thread = routes[tag]
            except KeyError:
                handler, label, thread = self._route(tag)
            handler(time, arg, label, thread)
        for time, thread, _, name, value in batch.late:
            self._value(time, _encoding.float_bits(value), name, thread)

    def _route(self, tag: int) -> tuple[_Handler, Any, int]:
        clockwork, code = self.clockwork, tag & _encoding.CODE_MASK
        name = _encoding.name_in(tag, self.state.names)
        label: object = name or ""
        handler: _Handler
        if code in _PHASE_OF or code // 2 == Event.START_CUSTOM_BADPUT_EVENT.value // 2:
            handler = clockwork.end_phase if code % 2 else clockwork.start_phase
            if code % 2 and code not in _PHASE_OF and name is None:
                label = None
            else:
                label = clockwork.label(_PHASE_OF.get(code) or CUSTOM + (name or "unnamed"))
        elif code in _SECTIONS:
            handler = getattr(self, _SECTIONS[code])
            if name is None and code == Event.END_SECTION.value:
                label = None
            else:
                label = self.state.sections.setdefault(
                    name or "unnamed", SpanStats(name or "unnamed")
                )
        elif code in _NOTED:
            handler, label = self._note, (Event(code), bool(tag & _encoding.NOTED))
        else:
            handler = {
                Event.START_JOB.value: clockwork.start_job,
                Event.END_JOB.value: clockwork.end_job,
                Event.START_STEP.value: clockwork.start_step,
                Event.END_STEP.value: clockwork.end_step,
                Event.GAP.value: clockwork.gap,
                Event.START_CALL.value: self._start_call,
                Event.END_CALL.value: self._end_call,
                Event.VALUES.value: self._touch,
                Event.LAUNCH.value: self._touch,
                _encoding.VALUE: self._value,
                _encoding.LENGTH: self._set_length,
            }.get(code, _ignore)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        route = (handler, label, tag >> _encoding.THREAD_SHIFT & _encoding.THREAD_MASK)
        self._routes[tag] = route
        return route

    def _start_section(self, time: int, arg: int, label: SpanStats, thread: int) -> None:
        if self.clockwork.touch(time, thread):
            sections = self.state.open_sections.setdefault(thread, [])
            if len(sections) < MAX_DEPTH:
                sections.append(Span(label, time))

    def _end_section(self, time: int, arg: int, label: SpanStats | None, thread: int) -> None:
        if not self.clockwork.touch(time, thread):
            return
        sections = self.state.open_sections.get(thread, [])
        index = len(sections) - 1
        while index >= 0 and label is not None and sections[index].label is not label:
            index -= 1
        if index < 0:
            self.clockwork.unpaired(time, thread)
            return
        span = sections.pop(index)
        length = max(0, time - span.start)
        if index:
            sections[index - 1].own += length
        span.label.owns.append(max(0, length - span.own))
        span.label.rows.append(len(self.clockwork.steps.owns))

    def _set_length(self, time: int, arg: int, label: object, thread: int) -> None:
        self.state.length = max(0, arg)

    def _section_time(self, time: int, step: int, label: SpanStats, thread: int) -> None:
        state = self.state
        if self.clockwork.touch(time, thread):
            # It comes late, so count back from the unfinished row to the row of its step.
            behind = state.step + (not state.stepping) - step
            behind = behind if 0 <= behind <= self.clockwork.rows() else 0
            label.owns.append(state.length)
            label.rows.append(len(self.clockwork.steps.owns) - behind)
        state.length = 0

    def _start_call(self, time: int, call: int, name: str, thread: int) -> None:
        self.clockwork.touch(time, thread)
        calls = self.state.open_calls
        if len(calls) >= _MAX_OPEN_CALLS:
            del calls[next(iter(calls))]
        calls[call] = (name, time, thread)

    def _end_call(self, time: int, call: int, name: str, thread: int) -> None:
        self.clockwork.touch(time, thread)
        self.state.open_calls.pop(call, None)

    def _touch(self, time: int, step: int, label: object, thread: int) -> None:
        self.clockwork.touch(time, thread)

    def _value(self, time: int, bits: int, name: str, thread: int) -> None:
        values = self.state.values
        if name not in values or values[name][0] <= time:
            values[name] = (time, bits)
        if name in AMOUNTS:
            # A late value can arrive after the job's end.
            attempt = self.clockwork.touch(time, thread) or self.state.attempts[-1]
            if 0 <= (amount := _encoding.bits_float(bits)) < 1e30:
                amounts = attempt.amounts.setdefault(name, [0.0, 0])
                amounts[0] += amount
                amounts[1] += 1

    def _note(self, time: int, arg: int, label: tuple[Event, bool], thread: int) -> None:
        event, noted = label
        self.note(event, time, self._details.get(arg, {}) if noted else {}, thread)

    def note(self, event: Event, time: int, details: Mapping[str, Any], thread: int = 0) -> None:
        state = self.state
        state.alive = max(state.alive, time)
        if event is Event.HEARTBEAT:
            state.status.update(details)
            return
        if event is Event.FAILURE or (event is Event.EXIT and _verdict(event, details)):
            self.clockwork.touch(time, thread)
        self.notes.append(Note(time, event.name, len(state.attempts) - 1, details))
        if not (verdict := _verdict(event, details)):
            return
        attempt = state.attempts[-1]
        # The first evidence stands: an exception that follows SIGTERM is its consequence. A signal
        # after a job's end does not undo the job.
        if not attempt.verdict and not (attempt.end and verdict[0] == "terminated"):
            attempt.verdict, attempt.reason = verdict
            if attempt.verdict == "failed":
                attempt.failed_at, state.irregular = time, True


def _verdict(event: Event, details: Mapping[str, Any]) -> tuple[Any, str] | None:
    if event is Event.FAILURE and details.get("fatal", True):
        return "failed", str(details.get("type", "exception"))
    if event is Event.EXIT:
        if signal := details.get("signal"):
            return "terminated", str(details.get("reason") or signal)
        if code := details.get("code"):
            return "failed", str(details.get("reason") or f"exit code {code}")
    return None


def _ignore(time: int, arg: int, label: object, thread: int) -> None:
    """A filler, or an event of a later version."""


_SECTIONS = {
    Event.START_SECTION.value: "_start_section",
    Event.END_SECTION.value: "_end_section",
    Event.SECTION_TIME.value: "_section_time",
}
_NOTED = {event.value for event in _encoding.WITH_NOTES}
