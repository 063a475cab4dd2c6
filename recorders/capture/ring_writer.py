"""The one way into the ring. Nothing that the training thread calls here raises, locks or does I/O.

A plain event takes the fast path in `hot_path`. This module encodes everything else: values, names
and details.
"""

from __future__ import annotations

import enum
import itertools
import math
import operator
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

from recorders import _encoding
from recorders._encoding import NAME_KINDS, NAME_SHIFT, NO_STEP, THREAD_SHIFT, Names
from recorders._threads import THREAD_PREFIX
from recorders.capture import hot_path
from recorders.capture.hot_path import Cursor, SpanObserver
from recorders.capture.tensor_reader import TensorReader, number_or_none
from recorders.events import PHASES, Event
from recorders.journal.ring import SLOT, Ring

#: Events whose keywords become their details.
_STATEMENTS = frozenset({Event.WARNING, Event.CAPACITY})
#: Events that `record` refuses, because only the library writes them.
_INTERNAL = (
    frozenset({*_encoding.WITH_NOTES, Event.GAP, Event.START_CALL, Event.END_CALL})
    - _STATEMENTS
    - {Event.HEARTBEAT}
)
_JOB_EVENTS = frozenset({Event.START_JOB, Event.END_JOB})
#: Events that `record` shows to the observer.
_OBSERVED = frozenset(
    event
    for event in Event
    if event.span_kind in ("phase", "section") and event not in PHASES["data_loading"]
)
#: Events whose tags are never cached, so that they never take the fast path.
_UNCACHED = frozenset({*_JOB_EVENTS, *_OBSERVED, *NAME_KINDS, Event.HEARTBEAT})
_SECTION_TIME = Event.SECTION_TIME.value
_MAX_WAITING_DETAILS = 256
_MAX_VALUES = 512
_MAX_WARNING_BYTES = 1000
_MAX_WARNINGS = 100
#: How long a drain waits for details that are still being completed.
_DRAFT_WAIT_SECONDS = 0.5

_current: RingWriter | None = None


def current() -> RingWriter | None:
    """Returns the running measurement's writer."""
    return _current


def attach(writer: RingWriter | None) -> None:
    """Sends events to that writer, or nowhere."""
    global _current
    _current = writer
    hot_path.attach(writer)


def record_at(
    monotonic_ns: int | None = None,
    event: Event | enum.Enum | str | None = None,
    step: Any = None,
    /,
    *,
    on_thread: int | None = None,
    **values: Any,
) -> None:
    """Records an event that happened earlier. It is otherwise like `record`.

    Args:
        monotonic_ns: A `time.monotonic_ns()`. An event cannot go before the training thread's
            previous step or phase event, and is then counted from there.
        event: As for `record`.
        step: As for `record`.
        on_thread: A `threading.get_ident()`, to record the event for another thread.
        **values: As for `record`.
    """
    if writer := _current:
        if monotonic_ns is None:
            monotonic_ns = values.pop("monotonic_ns", None)
        writer.record(monotonic_ns, event, step, values, on_thread)


def record_progress() -> None:
    """Says that the open step or phase is getting somewhere, as when it skips one more batch.

    The watchdog counts a stall, and `abort_after_seconds`, from the latest call.
    """
    if writer := _current:
        writer.progress_mono_ns = monotonic_ns()


@dataclass(slots=True)
class PendingDetails:
    """An event's details, between their record being written and being drained."""

    event: Event
    details: Mapping[str, Any]
    #: Its writer is about to `complete` it.
    is_draft: bool = False
    #: What its record refers to it by, and that record's sequence number once it is written.
    number: int = 0
    sequence: int | None = None


class RingWriter:
    """Turns events into records, for any thread."""

    def __init__(self, ring: Ring, wake: Callable[[Any], object]) -> None:
        """`wake` wakes the drain thread. It must be a C function that never blocks."""
        self.ring = ring
        self.wake = wake
        self.cursor = Cursor(ring, wake)
        #: Unlike `id()`, never that of an earlier writer.
        self.id = monotonic_ns()
        self.counts: Counter[str] = Counter()
        self.tensors = TensorReader(self.counts)
        self.observer: SpanObserver | None = None
        self.progress_mono_ns = 0
        #: For the drain to take.
        self.fresh_names: deque[tuple[int, str]] = deque()
        #: Is called before `START_JOB` or `END_JOB` is written.
        self.on_job_event: Callable[[Event], object] = _ignore
        self._names = Names(self._announce_name, self._count_dropped_name)
        self._pending: dict[int, PendingDetails] = {}
        self._details_numbers = itertools.count(1)
        self._is_job_open = False
        self._thread_tags: dict[int, int] = {}
        self._thread_numbers = itertools.count()
        self._warnings: set[str] = set()
        self._capacity: dict[str, float] = {}

    def forget_callbacks(self) -> None:
        """Lets go of the hook and the measurement, once that is over."""
        self.observer = None
        self.on_job_event = _ignore

    # Tags.

    def tag(self, event: Event, name: str | None, key: object = None) -> int:
        """Returns the event's tag on this thread, and caches it under `key` for the fast path."""
        dropped_before = self.counts["dropped_names"]
        tag = event.value | self._thread_tag()
        if name is not None:
            tag |= self._names.number(NAME_KINDS[event], name) << NAME_SHIFT
        if key is not None and dropped_before == self.counts["dropped_names"]:
            vars(self.cursor.local).setdefault("tags", {})[key] = tag
            if key is Event.START_STEP:
                hot_path.expect_steps_here(self, tag)
        return tag

    def thread_ident(self, number: int) -> int | None:
        """Returns the `threading.get_ident()` of the thread that has this number in records."""
        tags = self._thread_tags.copy()
        return next((ident for ident in tags if tags[ident] == number << THREAD_SHIFT), None)

    def _thread_tag(self, ident: int | None = None) -> int:
        if ident is None:
            ident = threading.get_ident()
        if ident not in self._thread_tags:
            number = next(self._thread_numbers)
            if number >= _encoding.THREAD_MASK:
                return _encoding.THREAD_MASK << THREAD_SHIFT
            self._thread_tags.setdefault(ident, number << THREAD_SHIFT)
        return self._thread_tags[ident]

    def _announce_name(self, number: int, name: str) -> None:
        self.ring.put_name(number, name)
        self.fresh_names.append((number, name))

    def _count_dropped_name(self, kind: str) -> None:
        self.counts["dropped_names"] += 1

    # Events with details.

    def note(
        self, event: Event, details: Mapping[str, Any], *, is_draft: bool = False
    ) -> PendingDetails:
        """Records an event with details, which must be JSON values.

        A draft is in the ring at once, and `complete` must follow.
        """
        if details.get("fatal") or details.get("code"):
            self.announce_ending(failed=True)
            self._is_job_open = False
        pending = PendingDetails(event, details, is_draft)
        self._write_details(pending)
        if event is not Event.HEARTBEAT and not is_draft:
            self.wake(None)
        return pending

    def complete(self, draft: PendingDetails, details: Mapping[str, Any]) -> None:
        """Replaces a draft's details. If the drain could not wait, the draft stands."""
        draft.details = details
        draft.is_draft = False
        self.ring.put_note(draft.number, details, routine=False)
        self.wake(None)

    def announce_ending(self, *, failed: bool) -> None:
        """Lets the observer write what it holds back, before the attempt's end is written."""
        observer = self.observer
        if observer and not threading.current_thread().name.startswith(THREAD_PREFIX):
            observer.attempt_ending(failed)

    def take_details(self, first: int, records: bytes) -> dict[int, Mapping[str, Any]]:
        """Returns these records' details. Those whose records were overrun are written again."""
        if not self._pending:
            return {}
        taken = {}
        for _, number, tag in _encoding.RECORD.iter_unpack(records):
            if tag & _encoding.NOTED and (pending := self._pending.pop(number, None)):
                deadline = time.monotonic() + _DRAFT_WAIT_SECONDS
                while pending.is_draft and time.monotonic() < deadline:
                    time.sleep(0.005)
                taken[number] = pending.details
        for number, pending in self._pending.copy().items():
            if pending.sequence is not None and pending.sequence < first:
                self._pending.pop(number, None)
                self._write_details(pending)
        return taken

    def _write_details(self, pending: PendingDetails, mono_ns: int | None = None) -> None:
        number = pending.number = next(self._details_numbers)
        is_routine = pending.event is Event.HEARTBEAT or pending.event in _STATEMENTS
        self.ring.put_note(number, pending.details, routine=is_routine)
        self._pending[number] = pending
        self._pending.pop(number - _MAX_WAITING_DETAILS, None)
        tag = self.tag(pending.event, None) | _encoding.NOTED
        pending.sequence = self.cursor.write(mono_ns or monotonic_ns(), number, tag)

    def _record_statement(self, mono_ns: int, event: Event, values: dict[str, Any]) -> None:
        """Writes a warning or a capacity, unless it says nothing new."""
        if event is Event.WARNING:
            message = _encoding.clip(str(values["message"]), _MAX_WARNING_BYTES)
            if message not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
                self._warnings.add(message)
                self.note(event, {"message": message})
            return
        capacity = {key: float(value) for key, value in values.items() if value is not None}
        if not all(0 <= number < math.inf for number in capacity.values()):
            raise ValueError(capacity)
        if capacity != self._capacity:
            self._capacity = capacity
            self._write_details(PendingDetails(event, capacity, False), mono_ns)

    # Events from the public functions.

    def record_now(self, event: Any, step: Any, values: dict[str, Any]) -> None:
        """Does the work of `measurement.record` off its fast path."""
        self.record(monotonic_ns(), event, step, values, None, True)

    def record(
        self,
        mono_ns: Any,
        given: Any,
        step: Any,
        values: dict[str, Any],
        ident: int | None = None,
        is_observed: bool = False,
    ) -> None:
        """Writes an event as the user gave it, and counts it in `bad_events` if that fails."""
        try:
            if given is None:
                given = values.pop("event")
            if step is None:
                step = values.pop("step", None)
            event = given if type(given) is Event else Event[getattr(given, "name", given).upper()]
            mono_ns = min(max(0, operator.index(mono_ns)), monotonic_ns())
            tags: Mapping[Event, int] = getattr(self.cursor.local, "tags", {})
            tag = tags.get(event) if ident is None else None
            if tag is None:
                tag = self._prepare(mono_ns, event, values, ident, is_observed)
            if tag is None:
                return
            if type(step) is not int or not NO_STEP < step < -NO_STEP:
                step = self._convert_step(step)
            if values:
                self._write_with_values(mono_ns, step, tag, values)
            else:
                self.cursor.write(mono_ns, step, tag)
            if event in _JOB_EVENTS:
                self.wake(None)
        except Exception:
            self.counts["bad_events"] += 1

    def _prepare(
        self,
        mono_ns: int,
        event: Event,
        values: dict[str, Any],
        ident: int | None,
        is_observed: bool,
    ) -> int | None:
        """Returns the tag of an event that has no cached one, or None if it needs no record."""
        if event in _INTERNAL:
            raise ValueError(event)
        if event in _STATEMENTS:
            self._record_statement(mono_ns, event, values)
            return None
        if event not in _UNCACHED and ident is None:
            return self.tag(event, None, event)
        name = _pop_name(values) if event in NAME_KINDS else None
        observer = self.observer if is_observed and event in _OBSERVED else None
        if observer and observer.span_event(event, name, False):
            return None
        if event in _JOB_EVENTS and not self._begin_job_event(event):
            return None
        without_thread = self.tag(event, name) & ((1 << THREAD_SHIFT) - 1)
        return without_thread | self._thread_tag(ident)

    def _begin_job_event(self, event: Event) -> bool:
        """Notes the job's start or end, and says whether to write it."""
        if event is Event.END_JOB:
            self.on_job_event(event)
            self.announce_ending(failed=False)
            self._is_job_open = False
            return True
        # A hook that joins the user's measurement starts the job again.
        if self._is_job_open:
            return False
        self._is_job_open = True
        self.on_job_event(event)
        return True

    def _convert_step(self, step: Any) -> int:
        if step is None or step is NO_STEP:
            return NO_STEP
        try:
            try:
                number = operator.index(step)
            except TypeError:
                number = int(step)
                if number != float(step):
                    number = NO_STEP
            if NO_STEP < number < -NO_STEP:
                return number
        except Exception:
            pass
        self.counts["bad_events"] += 1
        return NO_STEP

    def _write_with_values(self, mono_ns: int, step: int, tag: int, values: dict[str, Any]) -> None:
        thread = tag >> THREAD_SHIFT
        arguments = []
        tags = []
        if tag & _encoding.CODE_MASK == _SECTION_TIME:
            length_ns = round(float(values.pop("seconds")) * 1e9)
            arguments.append(min(max(0, length_ns), -NO_STEP))
            tags.append(_encoding.LENGTH)
        for name, value in values.items():
            name_number = self._names.number("value", name)
            if not name_number:
                continue
            number = value if type(value) is float else number_or_none(value)
            if number is None:
                self.tensors.add((mono_ns, thread, step, _encoding.clip(name)), value)
                continue
            arguments.append(_encoding.float_bits(number))
            tags.append(_encoding.VALUE | name_number << NAME_SHIFT | thread << THREAD_SHIFT)
        room = min(_MAX_VALUES, self.ring.size // SLOT.size // 4)
        if len(arguments) > room:
            self.counts["dropped_values"] += len(arguments) - room
            del arguments[room:], tags[room:]
        arguments.append(step)
        tags.append(tag)
        self.cursor.write_together(mono_ns, arguments, tags)


def _pop_name(values: dict[str, Any]) -> str | None:
    name = values.pop("name", None)
    name = values.pop("custom_badput_event_type", name)
    return None if name is None else str(getattr(name, "name", name))


def _ignore(event: Event) -> None:
    """Stands in for `on_job_event` until a measurement sets it."""
