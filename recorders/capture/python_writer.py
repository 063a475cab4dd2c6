"""The hot path in Python, for where the C writer is not built. Both write the same bytes.

It takes no lock, with or without the GIL. A slot is claimed by taking the next number of a counter,
and written afterwards. If an exception comes in between, the drain gives up on that slot.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, Protocol

from recorders._encoding import FILLER, NO_STEP
from recorders.events import Event
from recorders.journal.ring import SLOT, Ring

_ROOM_CHECKS_PER_TURN = 8
#: Python compares numbers up to this one fastest. A greater step takes the general path.
_PLAIN_STEP_LIMIT = 2**30 - 1
_SLOT_BYTES = SLOT.size
_pack_slot = SLOT.pack_into
#: As it exits, Python may set all globals to None. Each function therefore tests this one first.
_writer: Writer | None = None


class Writer(Protocol):
    """What the hot path uses of a `RingWriter`."""

    cursor: Cursor
    observer: Any
    #: Its `tags` holds the calling thread's tags of the plain events that it has recorded.
    this_thread: Any

    def tag(self, event: Event, name: str | None) -> int: ...

    def record(
        self,
        mono_ns: Any,
        given: Any,
        step: Any,
        values: dict[str, Any],
        ident: int | None = None,
        is_observed: bool = False,
    ) -> None: ...


class Cursor:
    """The place at which a ring is written next."""

    def __init__(self, ring: Ring, check_room: Callable[[int], object]) -> None:
        """`check_room` is called with the number of slots used, after each eighth of the ring."""
        self.ring = ring
        self.check_room = check_room
        self.bytes_between_checks = ring.size // _ROOM_CHECKS_PER_TURN
        #: Taking the next of these claims a slot.
        self.positions = itertools.count(_SLOT_BYTES, _SLOT_BYTES)

    def claim(self) -> int:
        """Claims a slot, and returns its sequence number."""
        return next(self.positions) // _SLOT_BYTES - 1

    def write(self, mono_ns: int, argument: int, tag: int) -> int:
        """Writes one record, and returns its sequence number."""
        position = next(self.positions)
        self._fill(position, mono_ns, argument, tag)
        return position // _SLOT_BYTES - 1

    def write_together(self, mono_ns: int, records: list[tuple[int, int]]) -> None:
        """Writes pairs of an argument and a tag, with no other record between them."""
        while True:
            positions = list(itertools.islice(self.positions, len(records)))
            if positions[-1] - positions[0] == (len(records) - 1) * _SLOT_BYTES:
                break
            # Without the GIL, another thread can take a slot in between.
            for position in positions:
                self._fill(position, 0, 0, FILLER)
        for position, (argument, tag) in zip(positions, records, strict=True):
            self._fill(position, mono_ns, argument, tag)

    def _fill(self, position: int, mono_ns: int, argument: int, tag: int) -> None:
        ring = self.ring
        _pack_slot(ring.buffer, position % ring.size, mono_ns, argument, tag, position)
        if position % self.bytes_between_checks == 0:
            self.check_room(position // _SLOT_BYTES)


def attach(writer: Writer | None) -> None:
    """Sends events to that writer's ring, or nowhere."""
    global _writer
    _writer = writer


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
    writer = _writer
    if writer is None:
        return
    try:
        tag = writer.this_thread.tags[event]
    except Exception:
        tag = None
    has_plain_step = step is None or (type(step) is int and 0 <= step < _PLAIN_STEP_LIMIT)
    # The cursor is the C writer's when that passes a call on to this function.
    cursor = writer.cursor
    if tag is None or values or not has_plain_step or type(cursor) is not Cursor:
        writer.record(monotonic_ns(), event, step, values, None, True)
        return
    # What follows is `cursor.write`, which as a call would add a third to the cost.
    mono_ns = monotonic_ns()
    argument = NO_STEP if step is None else step
    ring = cursor.ring
    position = next(cursor.positions)
    _pack_slot(ring.buffer, position % ring.size, mono_ns, argument, tag, position)
    if position % cursor.bytes_between_checks == 0:
        cursor.check_room(position // _SLOT_BYTES)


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
    if writer := _writer:
        writer.record(monotonic_ns, event, step, values, on_thread)


class Marker:
    """Records the start and the end of a phase or section. Any thread may use it, many times."""

    def __init__(self, events: tuple[Event, Event], name: str | None) -> None:
        self._start, self._end = events
        self._name = name

    def __enter__(self) -> None:
        self._mark(self._start)

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        self._mark(self._end)
        if exception is not None:
            self.raised(exception)

    def raised(self, exception: BaseException) -> None:
        """Is called when an exception leaves the block."""

    def _mark(self, event: Event) -> None:
        writer = _writer
        if writer is None:
            return
        observer = writer.observer
        if observer is None or not observer.span_event(event, self._name, True):
            tag = writer.tag(event, self._name)
            writer.cursor.write(monotonic_ns(), NO_STEP, tag)
