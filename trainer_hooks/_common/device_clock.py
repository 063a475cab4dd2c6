"""The clocks that say when an asynchronous device has finished the work that was queued on it."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic_ns
from typing import Any, Protocol

#: Says, without waiting, whether some device work is done.
Done = Callable[[], bool]


class DeviceClock(Protocol):
    """What the step tracker needs from a device. No method waits for the device."""

    #: A device event can be placed anywhere, and tells afterwards when the device passed it.
    has_timed_events: bool
    #: A background thread may call `passed_ns`.
    can_be_polled: bool

    def place(self, work: Done | None) -> Any | None:
        """Returns a device event behind `work`, or behind all queued work, or None if it cannot."""

    def passed_ns(self, device_event: Any) -> int | None:
        """Returns the `monotonic_ns` at which the device passed the event, or None until it has.

        Events are read in the order in which they were placed, each until it has given a time.
        """

    def prepare_thread(self) -> None:
        """Prepares the calling background thread for `passed_ns`."""


class PolledClock:
    """For a device that only says whether a result is ready, as under JAX."""

    has_timed_events = False
    can_be_polled = True

    def place(self, work: Done | None) -> Done | None:
        return work

    def passed_ns(self, device_event: Done) -> int | None:
        return monotonic_ns() if device_event() else None

    def prepare_thread(self) -> None:
        pass


class OpaqueClock:
    """For a device that cannot be asked. Its work counts as done when the loop next reports."""

    has_timed_events = False
    can_be_polled = False

    def place(self, work: Done | None) -> object:
        return object()

    def passed_ns(self, device_event: object) -> int:
        return monotonic_ns()

    def prepare_thread(self) -> None:
        pass


class TimedEvent(Protocol):
    """A point in a device's stream, such as a `torch.cuda.Event`."""

    def query(self) -> bool: ...
    def elapsed_time(self, later: Any, /) -> float: ...


class Stream(Protocol):
    """A device's queue of work. No call waits for the device."""

    def is_usable(self) -> bool:
        """Returns False while events must be neither recorded nor read."""

    def record_event(self, spare: Any | None) -> TimedEvent:
        """Records an event in the stream, reusing `spare` if it is given."""

    def prepare_thread(self) -> None:
        """Prepares the calling background thread for reading events."""


class TimedClock:
    """For a device whose events give the time between them, as under CUDA.

    The device's times are tied to the host's by three bounds: an event is passed after it was
    placed, after it was last seen pending, and before it is seen done.
    """

    has_timed_events = True
    can_be_polled = True

    #: The device's clock is read as if it ran slow, by more than any clock drifts. The error then
    #: has one sign, and each event that is placed on an idle device clears it.
    _NS_PER_DEVICE_MS = 999_800

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._spares: list[TimedEvent] = []
        self._previous: TimedEvent | None = None
        self._previous_ns = 0
        self._seen_busy_ns = 0

    def place(self, work: Done | None) -> tuple[TimedEvent, int] | None:
        if not self._stream.is_usable():
            return None
        placed_ns = monotonic_ns()
        spare = self._spares.pop() if self._spares else None
        return self._stream.record_event(spare), placed_ns

    def passed_ns(self, device_event: tuple[TimedEvent, int]) -> int | None:
        event, passed_ns = device_event
        if not self._stream.is_usable():
            return None
        asked_ns = monotonic_ns()
        if not event.query():
            self._seen_busy_ns = asked_ns
            return None
        previous = self._previous
        self._previous = event
        if previous is not None:
            between_ns = int(previous.elapsed_time(event) * self._NS_PER_DEVICE_MS)
            passed_ns = max(passed_ns, self._previous_ns + between_ns)
            self._spares.append(previous)
        self._previous_ns = min(max(passed_ns, self._seen_busy_ns), monotonic_ns())
        return self._previous_ns

    def prepare_thread(self) -> None:
        self._stream.prepare_thread()
