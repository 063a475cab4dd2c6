"""The hot path in Python, for where the C writer is not built. Both write the same bytes.

It takes no lock, with or without the GIL. A slot is claimed by taking the next number of a counter,
and written afterwards. If an exception comes in between, the drain gives up on that slot.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from typing import Any, Protocol

from recorders._encoding import FILLER, NO_STEP
from recorders.events import Event
from recorders.journal.ring import SLOT, Ring

_ROOM_CHECKS_PER_TURN = 8
_SLOT_BYTES = SLOT.size
_STEP_LIMIT = -NO_STEP
#: As it exits, Python may set all globals to None. Each function therefore tests this one first.
_writer: Writer | None = None


class Writer(Protocol):
    """What the hot path uses of a `RingWriter`."""

    cursor: Cursor
    observer: Any
    plain_codes: dict[Event, int]
    thread_tags: dict[int, int]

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
        self._ring = ring
        self._check_room = check_room
        self._bytes_between_checks = ring.size // _ROOM_CHECKS_PER_TURN
        self._sequences = itertools.count()

    def claim(self) -> int:
        """Claims a slot, and returns its sequence number."""
        return next(self._sequences)

    def write(self, mono_ns: int, argument: int, tag: int, sequence: int | None = None) -> int:
        """Writes one record, to a new slot unless given one. Returns its sequence number."""
        if sequence is None:
            sequence = next(self._sequences)
        ring = self._ring
        position = (sequence + 1) * _SLOT_BYTES
        SLOT.pack_into(ring.buffer, position % ring.size, mono_ns, argument, tag, position)
        if not position % self._bytes_between_checks:
            self._check_room(sequence + 1)
        return sequence

    def write_together(self, mono_ns: int, records: list[tuple[int, int]]) -> None:
        """Writes pairs of an argument and a tag, with no other record between them."""
        while True:
            sequences = list(itertools.islice(self._sequences, len(records)))
            if sequences[-1] - sequences[0] == len(records) - 1:
                break
            # Without the GIL, another thread can take a slot in between.
            for sequence in sequences:
                self.write(0, 0, FILLER, sequence)
        for sequence, (argument, tag) in zip(sequences, records, strict=True):
            self.write(mono_ns, argument, tag, sequence)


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
    has_plain_step = step is None or (type(step) is int and NO_STEP < step < _STEP_LIMIT)
    if has_plain_step and not values and type(event) is Event:
        code = writer.plain_codes.get(event)
        thread = writer.thread_tags.get(get_ident())
        if code is not None and thread is not None:
            writer.cursor.write(monotonic_ns(), NO_STEP if step is None else step, code | thread)
            return
    writer.record(monotonic_ns(), event, step, values, None, True)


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
