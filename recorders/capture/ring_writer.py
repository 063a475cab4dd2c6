"""The one way into the ring. Nothing that the training thread calls here raises, locks or does I/O.

The C writer encodes the common calls itself, from the tables that a `RingWriter` keeps for it. This
module encodes any call: values, new names and details.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any, NamedTuple, Protocol

from recorders import _encoding
from recorders._encoding import NAME_KINDS, NAME_SHIFT, NO_STEP, THREAD_SHIFT, Names
from recorders._threads import THREAD_PREFIX
from recorders.capture import hot_path
from recorders.capture.tensor_reader import TensorReader
from recorders.events import PHASES, Event
from recorders.journal.ring import Ring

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
#: Events that need no more than their code, their name and their values.
_FAST = frozenset(Event) - {
    *_INTERNAL,
    *_STATEMENTS,
    *_JOB_EVENTS,
    Event.HEARTBEAT,
    Event.SECTION_TIME,
}
#: Those of them that take no name and are not shown to the observer.
_PLAIN = _FAST - _OBSERVED
_SECTION_TIME = Event.SECTION_TIME.value
_MAX_WAITING_DETAILS = 256
_MAX_VALUES = 512
_MAX_WARNING_BYTES = 1000
_MAX_WARNINGS = 100
#: How long a drain waits for details that are still being completed.
_DRAFT_WAIT_SECONDS = 0.5
#: The shares of the ring at which a burst wakes the drain, and lets go of the GIL for it.
_WAKE_SHARE = 0.5
_YIELD_SHARE = 0.75
_YIELD_SECONDS = 0.0001
#: With a smaller ring, a job would pause every few events.
_YIELD_MIN_SLOTS = 4096

_current: RingWriter | None = None


def current() -> RingWriter | None:
    """Returns the running measurement's writer."""
    return _current


def attach(writer: RingWriter | None) -> None:
    """Sends events to that writer, or nowhere."""
    global _current
    _current = writer
    hot_path.attach(writer)


def count(name: str) -> None:
    """Adds one to a counter of the running measurement."""
    if writer := _current:
        writer.counts[name] += 1


def record_progress() -> None:
    """Says that the open step or phase is getting somewhere, as when it skips one more batch.

    The watchdog counts a stall, and `abort_after_seconds`, from the latest call.
    """
    if writer := _current:
        writer.progress_mono_ns = monotonic_ns()


class SpanObserver(Protocol):
    """Lets a trainer hook see the phases and sections that the user records. It must not raise."""

    def span_event(self, event: Event, name: str | None, is_block: bool) -> bool | None:
        """Is called on the recording thread, before a phase's or a section's event is written.

        It is not called for `record_at`, nor for `record` with an event of `data_loading`.

        Args:
            event: The start or the end.
            name: The name of a custom phase or of a section.
            is_block: True for `phase` and `section`, and False for `record`.

        Returns:
            True if the observer will write the event itself, with `record_at`.
        """

    def attempt_ending(self, failed: bool) -> None:
        """Is called before a failure or the job's end is written, possibly several times."""


class FastEvent(NamedTuple):
    """What the C writer must know of an event. It reads these fields by their position."""

    event: Event
    code: int
    is_observed: bool
    #: The numbers of the names that it has had, if it takes a name.
    name_numbers: dict[str, int] | None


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
        """`wake` wakes the drain thread. It must never block."""
        self.ring = ring
        self.wake = wake
        self.cursor = hot_path.Cursor(ring, functools.partial(_wake_if_filling, ring, wake))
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
        #: The hot path's tables. The C writer keeps these very objects, so never replace one.
        self.value_numbers = self._names.numbers["value"]
        self.fast_events = tuple(map(self._fast_event, _FAST))
        self.this_thread = threading.local()
        self._thread_tags: dict[int, int] = {}
        self._pending: dict[int, PendingDetails] = {}
        self._details_numbers = itertools.count(1)
        self._is_job_open = False
        self._thread_numbers = itertools.count()
        self._warnings: set[str] = set()
        self._capacity: dict[str, float] = {}

    def forget_callbacks(self) -> None:
        """Lets go of the hook and the measurement, once that is over."""
        self.observer = None
        self.on_job_event = _ignore

    # Tags.

    def tag(self, event: Event, name: str | None, ident: int | None = None) -> int:
        """Returns the event's tag on a thread, by default this one."""
        thread = self._thread_tags.get(threading.get_ident() if ident is None else ident)
        tag: int = event._value_ | (self.thread_tag(ident) if thread is None else thread)
        if name is not None:
            tag |= self._names.number(NAME_KINDS[event], name) << NAME_SHIFT
        return tag

    def thread_ident(self, number: int) -> int | None:
        """Returns the `threading.get_ident()` of the thread that has this number in records."""
        tags = self._thread_tags.copy()
        return next((ident for ident in tags if tags[ident] == number << THREAD_SHIFT), None)

    def thread_tag(self, ident: int | None = None) -> int:
        """Returns the part of a tag that stands for a `threading.get_ident()`, or this thread."""
        if ident is None:
            ident = threading.get_ident()
        if ident not in self._thread_tags:
            # This makes a thread that Python did not start known to the tensor reader.
            threading.current_thread()
            number = next(self._thread_numbers)
            if number >= _encoding.THREAD_MASK:
                return _encoding.THREAD_MASK << THREAD_SHIFT
            self._thread_tags.setdefault(ident, number << THREAD_SHIFT)
        return self._thread_tags[ident]

    def _fast_event(self, event: Event) -> FastEvent:
        kind = NAME_KINDS.get(event)
        return FastEvent(
            event=event,
            code=event.value,
            is_observed=event in _OBSERVED,
            name_numbers=self._names.numbers[kind] if kind else None,
        )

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
            if mono_ns is None:
                mono_ns = values.pop("monotonic_ns")
            if given is None:
                given = values.pop("event")
            if step is None:
                step = values.pop("step", None)
            event = given if type(given) is Event else Event[getattr(given, "name", given).upper()]
            mono_ns = min(max(0, operator.index(mono_ns)), monotonic_ns())
            tags: Mapping[Event, int] = getattr(self.this_thread, "tags", {})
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
        if event in _PLAIN and ident is None:
            tag = self.tag(event, None)
            vars(self.this_thread).setdefault("tags", {})[event] = tag
            return tag
        name = _pop_name(values) if event in NAME_KINDS else None
        observer = self.observer if is_observed and event in _OBSERVED else None
        if observer and observer.span_event(event, name, False):
            return None
        if event in _JOB_EVENTS and not self._begin_job_event(event):
            return None
        return self.tag(event, name, ident)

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
        records = []
        if tag & _encoding.CODE_MASK == _SECTION_TIME:
            length_ns = round(float(values.pop("seconds")) * 1e9)
            records.append((min(max(0, length_ns), -NO_STEP), _encoding.LENGTH))
        for name, value in values.items():
            name_number = self._names.number("value", name)
            if name_number and type(value) is not float:
                value = self.tensors.number_or_defer((mono_ns, thread, step, name), value)
            if name_number and value is not None:
                value_tag = _encoding.VALUE | name_number << NAME_SHIFT | thread << THREAD_SHIFT
                records.append((_encoding.float_bits(value), value_tag))
        room = min(_MAX_VALUES, self.ring.slot_count // 4)
        if len(records) > room:
            self.counts["dropped_values"] += len(records) - room
            del records[room:]
        records.append((step, tag))
        self.cursor.write_together(mono_ns, records)


def _wake_if_filling(ring: Ring, wake: Callable[[Any], object], written: int) -> None:
    """Wakes the drain once half the ring waits for it. The hot path makes no other system call."""
    share = (written - ring.taken) / ring.slot_count
    if share >= _WAKE_SHARE:
        wake(None)
    # The C writer can fill the rest before Python would switch threads. Once the ring is overrun,
    # the drain is stuck or too slow, and pausing would only hold up the job.
    if _YIELD_SHARE <= share < 1 and ring.slot_count >= _YIELD_MIN_SLOTS:
        time.sleep(_YIELD_SECONDS)


def _pop_name(values: dict[str, Any]) -> str | None:
    name = values.pop("name", None)
    name = values.pop("custom_badput_event_type", name)
    return None if name is None else str(getattr(name, "name", name))


def _ignore(event: Event) -> None:
    """Stands in for `on_job_event` until a measurement sets it."""
