"""The training thread's side of the ring. Nothing here raises, locks or does I/O.

`record` is the library's hot path. It reads module globals because they are the cheapest names
there are, and claims a slot with `for`, which, unlike a call, gives Python no chance to switch
threads or run a signal handler before the slot is written.
"""

from __future__ import annotations

import enum
import itertools
import operator
import struct
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from time import monotonic_ns
from typing import Any

from recorders import _encoding
from recorders._encoding import NAME_KINDS, NAME_SHIFT, NO_STEP, THREAD_SHIFT, Names
from recorders.capture.tensor_reader import LateValues, number_or_none
from recorders.events import Event
from recorders.journal.ring import SLOT, Buffer, Ring

_pack = SLOT.pack_into
# Before `attach` there are no positions, so nothing is written.
_positions: Iterable[int] = ()
_buffer: Buffer = bytearray()
_mask = 0
#: Its `tags` maps an event that needs no further thought to its tag on this thread.
_local = threading.local()
#: The commonest of those tags, and a test for the thread whose it is. Asking a lock for its owner
#: takes a third of the time of a thread-local lookup.
_START_STEP, _start_step_tag = Event.START_STEP, 0
_is_training_thread: Callable[[], bool] = bool
_intake: RingWriter | None = None

_OURS_ALONE = frozenset({*_encoding.WITH_NOTES, Event.GAP, Event.START_CALL, Event.END_CALL})
_JOB_EVENTS = frozenset({Event.START_JOB, Event.END_JOB})
_CAREFUL = frozenset({*_OURS_ALONE, *NAME_KINDS, *_JOB_EVENTS})
_SECTION_TIME = Event.SECTION_TIME.value
_MAX_NOTES = 256
_MAX_VALUES = 512


def record(event: Event | enum.Enum | str, step: Any = None, **values: Any) -> None:
    """Records that an event happened now. Does nothing before `initialize`, and never raises.

    `step` is converted at once. Numbers among `values` are kept with the event; tensors are read
    later, on another thread. It is safe on any thread and in signal handlers.
    """
    if step is None:
        step = NO_STEP
    if type(step) is int and not values:
        try:
            tag = _start_step_tag
            if event is not _START_STEP or not _is_training_thread():
                tag = _local.tags[event]
            time = monotonic_ns()
            for position in _positions:
                return _pack(_buffer, position & _mask, time, step, tag, position)
        except (struct.error, OverflowError):
            _pack(_buffer, position & _mask, time, NO_STEP, tag, position)
            return count("bad_events")
        except Exception:
            pass
    if _intake:
        _intake.record(monotonic_ns(), event, step, values)


def record_at(
    monotonic_ns: int,
    event: Event | enum.Enum | str,
    step: Any = None,
    *,
    on_thread: int | None = None,
    **values: Any,
) -> None:
    """Like `record`, for an event that happened at an earlier `time.monotonic_ns()`.

    It cannot go before the training thread's previous step or phase event, and is then counted
    from there. `on_thread`, a `threading.get_ident()`, records it for another thread.
    """
    if _intake:
        _intake.record(monotonic_ns, event, step, values, on_thread)


class Marker:
    """Records the start and the end of a phase or section, for any thread and any number of uses.

    Its two methods are alike because a shared helper would add a tenth to their cost.
    """

    __slots__ = ("_end", "_end_key", "_name", "_start", "_start_key")

    def __init__(self, events: tuple[Event, Event], name: str | None) -> None:
        (self._start, self._end), self._name = events, name
        self._start_key, self._end_key = (f"{event.value} {name}" for event in events)

    def __enter__(self) -> None:
        try:
            tag = _local.tags[self._start_key]
        except (AttributeError, KeyError):
            tag = _first_tag(self._start, self._name, self._start_key)
        time = monotonic_ns()
        for position in _positions if tag else ():
            return _pack(_buffer, position & _mask, time, NO_STEP, tag, position)

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        try:
            tag = _local.tags[self._end_key]
        except (AttributeError, KeyError):
            tag = _first_tag(self._end, self._name, self._end_key)
        time = monotonic_ns()
        for position in _positions if tag else ():
            _pack(_buffer, position & _mask, time, NO_STEP, tag, position)
            break
        if exception is not None:
            self.raised(exception)

    def raised(self, exception: BaseException) -> None:
        """An exception is leaving the block."""


def _first_tag(event: Event, name: str | None, key: object) -> int:
    """0 before `attach`."""
    return _intake.tag(event, name, key) if _intake else 0


def count(name: str) -> None:
    if _intake:
        _intake.counts[name] += 1


def current() -> RingWriter | None:
    return _intake


def attach(intake: RingWriter | None) -> None:
    """Sends events to that intake, or nowhere."""
    global _positions, _buffer, _mask, _local, _intake, _is_training_thread
    _positions, _intake, _local, _is_training_thread = (), None, threading.local(), bool
    if intake:
        _buffer, _mask = intake.ring.buffer, intake.ring.size - 1
        _local, _intake, _positions = intake.local, intake, intake.positions
    else:
        # Under a debugger, another thread can be between claiming a slot and writing it.
        _buffer, _mask = bytearray(SLOT.size), 0


def _expect_steps_here(tag: int) -> None:
    global _is_training_thread, _start_step_tag
    lock: Any = threading.RLock()
    lock.acquire()
    _is_training_thread, _start_step_tag = lock._is_owned, tag


class _Note:
    __slots__ = ("details", "event", "sequence")

    def __init__(self, event: Event, details: Mapping[str, Any]) -> None:
        self.event, self.details = event, details
        #: Of its record, once that is written.
        self.sequence: int | None = None


class RingWriter:
    """Writes whatever is not a plain event: values, names, notes, and anything odd."""

    def __init__(self, ring: Ring, wake: Callable[[Any], object]) -> None:
        self.ring, self.wake = ring, wake
        #: Unlike `id()`, never that of an earlier intake.
        self.id = monotonic_ns()
        self.positions = ring.positions(wake)
        self.local = threading.local()
        self.counts: Counter[str] = Counter()
        self.late = LateValues(self.counts)
        #: For the pump to take.
        self.fresh_names: deque[tuple[int, str]] = deque()
        self._notes: dict[int, _Note] = {}
        #: Called before `START_JOB` or `END_JOB` is written.
        self.on_job_event: Callable[[Event], object] = lambda event: None
        self._names = Names(self._announce, lambda kind: self.counts.update(["dropped_names"]))
        self._job_open = False
        self._threads: dict[int, int] = {}
        self._thread_numbers, self._note_numbers = itertools.count(), itertools.count(1)

    def _announce(self, number: int, name: str) -> None:
        self.ring.put_name(number, name)
        self.fresh_names.append((number, name))

    def _thread(self, ident: int | None = None) -> int:
        ident = threading.get_ident() if ident is None else ident
        if ident not in self._threads:
            if (number := next(self._thread_numbers)) >= _encoding.THREAD_MASK:
                return _encoding.THREAD_MASK << THREAD_SHIFT
            self._threads.setdefault(ident, number << THREAD_SHIFT)
        return self._threads[ident]

    def tag(self, event: Event, name: str | None, key: object = None) -> int:
        """The tag on this thread, which is remembered under `key`."""
        dropped = self.counts["dropped_names"]
        tag = event.value | self._thread()
        if name is not None:
            tag |= self._names.number(NAME_KINDS[event], name) << NAME_SHIFT
        if key is not None and dropped == self.counts["dropped_names"]:
            vars(self.local).setdefault("tags", {})[key] = tag
            if key is _START_STEP and self is _intake:
                _expect_steps_here(tag)
        return tag

    def write(self, time: int, arg: int, tag: int) -> int:
        """Returns the record's sequence number."""
        buffer, mask = self.ring.buffer, self.ring.size - 1
        for position in self.positions:
            _pack(buffer, position & mask, time, arg, tag, position)
            break
        return position // SLOT.size - 1

    def note(self, event: Event, details: Mapping[str, Any]) -> None:
        """Records an event with details, which must be JSON values."""
        if details.get("fatal") or details.get("code"):
            self._job_open = False
        self._write_note(_Note(event, details))
        if event is not Event.HEARTBEAT:
            self.wake(None)

    def _write_note(self, note: _Note) -> None:
        number = next(self._note_numbers)
        self.ring.put_note(number, note.details, routine=note.event is Event.HEARTBEAT)
        self._notes[number] = note
        self._notes.pop(number - _MAX_NOTES, None)
        tag = self.tag(note.event, None) | _encoding.NOTED
        note.sequence = self.write(monotonic_ns(), number, tag)

    def take_notes(self, first: int, data: bytes) -> dict[int, Mapping[str, Any]]:
        """On the pump: the notes of these records. Those whose records were overrun go in again."""
        if not self._notes:
            return {}
        taken = {
            number: note.details
            for _, number, tag in _encoding.RECORD.iter_unpack(data)
            if tag & _encoding.NOTED and (note := self._notes.pop(number, None))
        }
        for number, note in self._notes.copy().items():
            if note.sequence is not None and note.sequence < first:
                self._notes.pop(number, None)
                self._write_note(note)
        return taken

    def record(
        self, time: int, given: Any, step: Any, values: dict[str, Any], ident: int | None = None
    ) -> None:
        try:
            event = given if type(given) is Event else Event[getattr(given, "name", given).upper()]
            if event in _OURS_ALONE and event is not Event.HEARTBEAT:
                raise KeyError(event)
            time = min(max(0, operator.index(time)), monotonic_ns())
            if event in _CAREFUL or ident is not None:
                name = None
                if event in NAME_KINDS:
                    name = values.pop("name", None)
                    name = values.pop("custom_badput_event_type", name)
                    name = name if name is None else str(getattr(name, "name", name))
                tag = self.tag(event, name) & (1 << THREAD_SHIFT) - 1 | self._thread(ident)
            else:
                tags = getattr(self.local, "tags", ())
                tag = tags[event] if event in tags else self.tag(event, None, event)  # type: ignore[call-overload]
            job_event = event in _JOB_EVENTS
            if job_event:
                # A hook that joins the user's measurement starts the job again.
                if event is Event.START_JOB and self._job_open:
                    return
                self._job_open = event is Event.START_JOB
                self.on_job_event(event)
            if type(step) is not int or not NO_STEP < step < -NO_STEP:
                step = self._step(step)
            if values:
                self._write_with_values(time, step, tag, values)
            else:
                self.write(time, step, tag)
            if job_event:
                self.wake(None)
        except Exception:
            self.counts["bad_events"] += 1

    def _step(self, step: Any) -> int:
        if step is None or step is NO_STEP:
            return NO_STEP
        try:
            try:
                number = operator.index(step)
            except TypeError:
                number = int(step)
                number = number if number == float(step) else NO_STEP
            if NO_STEP < number < -NO_STEP:
                return number
        except Exception:
            pass
        self.counts["bad_events"] += 1
        return NO_STEP

    def _write_with_values(self, time: int, step: int, tag: int, values: dict[str, Any]) -> None:
        thread = tag >> THREAD_SHIFT
        args, tags = [], []
        if tag & _encoding.CODE_MASK == _SECTION_TIME:
            args.append(min(max(0, round(float(values.pop("seconds")) * 1e9)), -NO_STEP))
            tags.append(_encoding.LENGTH)
        for name, value in values.items():
            if not (number := self._names.number("value", name)):
                continue
            if (
                type(value) is not float
                and (value := self._number(value, time, thread, step, name)) is None
            ):
                continue
            args.append(_encoding.float_bits(value))
            tags.append(_encoding.VALUE | number << NAME_SHIFT | thread << THREAD_SHIFT)
        room = min(_MAX_VALUES, self.ring.size // SLOT.size // 4)
        if len(args) > room:
            self.counts["dropped_values"] += len(args) - room
            del args[room:], tags[room:]
        args.append(step)
        tags.append(tag)
        # One call into C claims and writes all the slots, so nothing can come between them.
        offsets, marks = itertools.tee(itertools.islice(self.positions, len(args)))
        offsets = map((self.ring.size - 1).__and__, offsets)
        buffer, times = itertools.repeat(self.ring.buffer), itertools.repeat(time)
        deque(map(_pack, buffer, offsets, times, args, tags, marks), 0)

    def _number(self, value: Any, time: int, thread: int, step: int, name: str) -> float | None:
        number = number_or_none(value)
        if number is None:
            self.late.add((time, thread, step, _encoding.clip(name)), value)
        return number
