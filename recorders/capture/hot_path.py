"""Everything that claims a slot of the ring. A C version would replace this module and no other.

The invariant: a slot is claimed and written with no chance in between for Python to switch threads
or run a signal handler. So no lock is needed, and a reader never waits for a half-written slot.
Python does either only at a call of a Python function, after any call, or at a backward jump, and
the odd lines here all avoid those:

- `for position in positions: return pack(...)` is `pack(..., next(positions))`.
- `deque(map(pack, ...), 0)` is a `for` loop over several slots that runs within one C call.
- `positions` is built from C iterators alone (see `Ring.positions`), so it runs no Python code.

For speed, the state is in module globals, which are the cheapest names there are. Python may set
those to None as it exits, so each function falls through to a test of `_writer` and does nothing.
"""

from __future__ import annotations

import enum
import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from time import monotonic_ns
from typing import Any, Protocol

from recorders._encoding import NO_STEP
from recorders.events import Event
from recorders.journal.ring import SLOT, Buffer, Ring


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


class Cursor:
    """The place at which a ring is written next. There is one for each ring."""

    def __init__(self, ring: Ring, wake: Callable[[Any], object]) -> None:
        self.ring = ring
        self.positions = ring.positions(wake)
        #: Its `tags` holds, for the thread, the tags of the events that may take the fast path.
        self.local = threading.local()

    def write(self, mono_ns: int, argument: int, tag: int) -> int:
        """Writes one record, and returns its sequence number."""
        buffer = self.ring.buffer
        mask = self.ring.size - 1
        for position in self.positions:
            _pack(buffer, position & mask, mono_ns, argument, tag, position)
            break
        return position // SLOT.size - 1

    def write_together(self, mono_ns: int, arguments: Sequence[int], tags: Sequence[int]) -> None:
        """Writes several records, with no other between them."""
        positions, marks = itertools.tee(itertools.islice(self.positions, len(arguments)))
        offsets = map((self.ring.size - 1).__and__, positions)
        buffers = itertools.repeat(self.ring.buffer)
        times = itertools.repeat(mono_ns)
        deque(map(_pack, buffers, offsets, times, arguments, tags, marks), 0)


class SlowPath(Protocol):
    """What the fast path hands everything else to: see `RingWriter`."""

    cursor: Cursor
    counts: Counter[str]

    def record_now(self, event: Any, step: Any, values: dict[str, Any]) -> None: ...

    def tag(self, event: Event, name: str | None, key: object = None) -> int: ...


_pack = SLOT.pack_into
_writer: SlowPath | None = None
_observer: SpanObserver | None = None
#: Copies of the cursor's parts. Before `attach` there are no positions, so nothing is written.
_positions: Iterable[int] = ()
_buffer: Buffer = bytearray()
_mask = 0
_local = threading.local()
#: The commonest tag, and a test for the thread whose tag it is. `bool()` is simply False.
_START_STEP = Event.START_STEP
_start_step_tag = 0
_is_training_thread: Callable[[], bool] = bool


def record(
    event: Event | enum.Enum | str | None = None, step: Any = None, /, **values: Any
) -> None:
    """Records that an event happened now. Does nothing before `initialize`, and never raises.

    It is safe on any thread and in signal handlers.

    Args:
        event: An `Event`, its name, or a member of another enum with that name.
        step: The optimizer step. It is converted at once, so it should not live on a device.
        **values: Numbers to keep with the event. Tensors are read later, on another thread.
            `event=` and `step=` stand for the two arguments above where those are not given, and
            are ordinary values otherwise.
    """
    if not values:
        try:
            if step is None:
                step = NO_STEP
            if type(step) is int:
                tag = _start_step_tag
                if event is not _START_STEP or not _is_training_thread():
                    tag = _local.tags[event]
                time = monotonic_ns()
                for position in _positions:
                    try:
                        return _pack(_buffer, position & _mask, time, step, tag, position)
                    except Exception:
                        # The step does not fit in 64 bits, and the slot must not stay empty.
                        _pack(_buffer, position & _mask, time, NO_STEP, tag, position)
                        return count("bad_events")
        except Exception:
            pass
    if writer := _writer:
        writer.record_now(event, step, values)


class Marker:
    """Records the start and the end of a phase or section, for any thread and any number of uses.

    Its two methods are alike because a shared helper would add a tenth to their cost.
    """

    __slots__ = ("_end", "_end_key", "_name", "_start", "_start_key")

    def __init__(self, events: tuple[Event, Event], name: str | None) -> None:
        self._start, self._end = events
        self._name = name
        self._start_key = f"{self._start.value} {name}"
        self._end_key = f"{self._end.value} {name}"

    def __enter__(self) -> None:
        observer = _observer
        if observer is not None and observer.span_event(self._start, self._name, True):
            return None
        try:
            tag = _local.tags[self._start_key]
        except (AttributeError, KeyError):
            if not (writer := _writer):
                return None
            tag = writer.tag(self._start, self._name, self._start_key)
        time = monotonic_ns()
        for position in _positions:
            return _pack(_buffer, position & _mask, time, NO_STEP, tag, position)

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        observer = _observer
        if observer is None or not observer.span_event(self._end, self._name, True):
            try:
                tag = _local.tags[self._end_key]
            except (AttributeError, KeyError):
                if not (writer := _writer):
                    return
                tag = writer.tag(self._end, self._name, self._end_key)
            time = monotonic_ns()
            for position in _positions:
                _pack(_buffer, position & _mask, time, NO_STEP, tag, position)
                break
        if exception is not None:
            self.raised(exception)

    def raised(self, exception: BaseException) -> None:
        """Is called when an exception leaves the block."""


def count(name: str) -> None:
    """Adds one to a counter of the running measurement."""
    if writer := _writer:
        writer.counts[name] += 1


def attach(writer: SlowPath | None) -> None:
    """Sends events to that writer's ring, or nowhere."""
    global _writer, _observer, _positions, _buffer, _mask, _local, _is_training_thread
    _positions = ()
    _writer = None
    _observer = None
    _local = threading.local()
    _is_training_thread = bool
    # Under a debugger, another thread can be between claiming a slot and writing it.
    _mask = 0
    _buffer = bytearray(SLOT.size)
    if writer:
        _buffer = writer.cursor.ring.buffer
        _mask = writer.cursor.ring.size - 1
        _local = writer.cursor.local
        _writer = writer
        _positions = writer.cursor.positions


def observe(observer: SpanObserver | None) -> None:
    """Sets the observer of blocks, until the next `attach`."""
    global _observer
    _observer = observer


def expect_steps_here(writer: SlowPath, start_step_tag: int) -> None:
    """Makes `START_STEP` faster still on this thread."""
    global _is_training_thread, _start_step_tag
    if writer is _writer:
        # Asking a lock for its owner takes a third of the time of a thread-local lookup.
        lock: Any = threading.RLock()
        lock.acquire()
        # On one line, so that no other thread can see the one without the other.
        _is_training_thread, _start_step_tag = lock._is_owned, start_step_tag
