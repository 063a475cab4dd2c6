"""Turns a loop's boundaries into steps, data waits and sections, for a device of each kind."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager
from time import monotonic_ns
from typing import Any, Protocol

from recorders import Event, measurement
from trainer_hooks._common.session import guarded

# Looking a member up on an enum costs a good part of what recording it does.
_START_STEP, _END_STEP = Event.START_STEP, Event.END_STEP
_START_DATA, _END_DATA = Event.START_DATA_LOADING, Event.END_DATA_LOADING

_ARGUMENT_NAMES = frozenset({"event", "step", "name", "monotonic_ns", "on_thread"})


def loggable(values: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer's values as keywords for `record`. One named like an argument gets a `_`."""
    return {f"{k}_" if k in _ARGUMENT_NAMES else str(k): value for k, value in values.items()}


@guarded
def record_values(step: int | None, values: Mapping[str, Any]) -> None:
    if values:
        measurement.record(Event.VALUES, step, **loggable(values))


class Steps:
    """For work that is done when its call returns. No method raises."""

    def __init__(self, number: int = 1) -> None:
        #: The step in progress, or else the next.
        self.number = number
        self.open = False
        self._section: AbstractContextManager[None] | None = None

    def fetching(self) -> None:
        """The loop starts to wait for a batch."""
        measurement.record(_START_DATA)

    def fetched(self, begin: bool) -> None:
        """The wait is over. With `begin`, the batch starts a step unless one is in progress."""
        measurement.record(_END_DATA)
        if begin:
            self.begin()

    def begin(self) -> None:
        if not self.open:
            self.open = True
            measurement.record(_START_STEP, self.number)

    def section(self, name: str | None) -> None:
        """Ends the section in progress, and starts the named one."""
        if self._section is not None:
            self._section.__exit__(None, None, None)
            self._section = None
        if name is not None:
            self._section = measurement.section(name)
            self._section.__enter__()

    def finish(self) -> None:
        """All the work of the step in progress has been handed to the device."""
        if self.open:
            if self._section is not None:
                self.section(None)
            self.open = False
            measurement.record(_END_STEP, self.number)
            self.number += 1

    def renumber(self, number: int) -> None:
        """Makes that the next step. Another one in progress is given up, as after a rollback."""
        if number != self.number:
            if self.open:
                self.section(None)
            self.open = False
            self.number = number

    def settle(self) -> None:
        """The loop turns to something else: a finished step must not run on."""


class DeferredSteps(Steps):
    """For an asynchronous device that cannot be asked how far it is.

    The host may wait for a step's work long after it has queued it, so the step runs on until the
    loop turns to something else. The host's clock says nothing about sections.
    """

    _unsettled: int | None = None

    def fetching(self) -> None:
        self.settle()
        measurement.record(_START_DATA)

    def begin(self) -> None:
        self.settle()
        super().begin()

    def section(self, name: str | None) -> None:
        pass

    def finish(self) -> None:
        if self.open:
            self.open = False
            self._unsettled = self.number
            self.number += 1

    def settle(self) -> None:
        if self._unsettled is not None:
            measurement.record(_END_STEP, self._unsettled)
            self._unsettled = None


class Mark(Protocol):
    """A point in a device's queue, such as a `torch.cuda.Event`."""

    def query(self) -> bool: ...
    def elapsed_time(self, later: Any, /) -> float: ...


class Queue(Protocol):
    """A device's queue of work. No call waits for the device."""

    def usable(self) -> bool:
        """False while marks must be neither placed nor read."""

    def mark(self, spare: Any | None) -> Mark:
        """Places a mark, reusing one that has been read if it is given."""


class DeviceSteps(DeferredSteps):
    """For a device whose queue takes timed marks, which are read once it has passed them.

    The marks time the sections, end a step when the device did, and tell a wait for data that
    left the device idle from one that earlier work hid.
    """

    #: Bounds memory if the device never catches up.
    _MAX_MARKS = 4096
    #: The device's clock is read as if it ran slow, by more than any clock drifts. The error then
    #: has one sign, and each mark that is placed on an idle device clears it.
    _NS_PER_DEVICE_MS = 999_800
    _TIE_EVERY_NS = 100_000_000

    def __init__(self, queue: Queue, number: int = 1) -> None:
        super().__init__(number)
        self._queue = queue
        #: The mark, when it was placed, and the step and section that follow it.
        self._marks: deque[tuple[Mark, int, int, str | None]] = deque()
        self._spares: list[Mark] = []
        self._passed: tuple[Mark, int, str | None] | None = None
        #: On the host's clock: when the device passed that mark, and when it was last seen busy.
        self._passed_ns = self._busy_ns = 0
        self._fetching_ns = self._tied_ns = 0
        #: True while the latest mark is one that could not be placed.
        self._blind = False

    def fetching(self) -> None:
        if self.open:
            self._mark(None)
        self.settle()
        self._fetching_ns = monotonic_ns()
        measurement.record(_START_DATA)

    def fetched(self, begin: bool) -> None:
        if not self._marks and self._unsettled is None:  # The device was idle all along.
            measurement.record(_END_DATA)
            if begin and not self.open:
                self.open = True
                measurement.record(_START_STEP, self.number)
                self._tie(self._fetching_ns)
            return
        idle_ns = self._idle_since()
        # Only the part of the wait that the device sat out is lost. The phase has started already,
        # so that a loader that hangs is named; it is cut short by the part that was hidden.
        if self._blind:
            at_ns = monotonic_ns()
        elif idle_ns is None:
            at_ns = self._fetching_ns
        else:
            at_ns = monotonic_ns() - max(0, idle_ns - self._fetching_ns)
        measurement.record_at(at_ns, _END_DATA)
        if begin and not self.open:
            self._begin(at_ns)

    def begin(self) -> None:
        if not self.open:
            self.settle()
            self._begin(monotonic_ns())

    def section(self, name: str | None) -> None:
        self._mark(name)

    def finish(self) -> None:
        if self.open:
            self._mark(None)
            super().finish()

    def settle(self) -> None:
        """Ends a finished step at the time the device did. While it is busy, the step runs on."""
        if self._unsettled is not None and (idle_ns := self._idle_since()) is not None:
            measurement.record_at(idle_ns, _END_STEP, self._unsettled)
            self._unsettled = None

    def _begin(self, at_ns: int) -> None:
        if self._unsettled is not None:
            measurement.record_at(at_ns, _END_STEP, self._unsettled)
            self._unsettled = None
        self.open = True
        measurement.record_at(at_ns, _START_STEP, self.number)
        self._tie(at_ns)

    def _tie(self, now_ns: int) -> None:
        """An idle device passes a mark at once, which ties its clock to the host's."""
        if not self._marks and now_ns - self._tied_ns > self._TIE_EVERY_NS:
            self._tied_ns = now_ns
            self._mark(None)

    @guarded
    def _mark(self, section: str | None) -> None:
        if len(self._marks) >= self._MAX_MARKS:
            self._marks.clear()
            self._passed = None
        self._blind = True
        if self._queue.usable():
            placed_ns = monotonic_ns()
            mark = self._queue.mark(self._spares.pop() if self._spares else None)
            self._marks.append((mark, placed_ns, self.number, section))
            self._blind = False

    @guarded
    def _idle_since(self) -> int | None:
        """Reads the marks that have been passed. Gives the time of the last, or None if busy."""
        marks = self._marks
        if self._blind:
            return monotonic_ns()
        if marks and not self._queue.usable():
            return None
        while marks:
            now_ns = monotonic_ns()
            if not marks[0][0].query():
                self._busy_ns = now_ns
                return None
            mark, passed_ns, step, section = marks.popleft()
            if self._passed is not None:
                earlier, its_step, its_section = self._passed
                milliseconds = earlier.elapsed_time(mark)
                self._spares.append(earlier)
                between_ns = int(milliseconds * self._NS_PER_DEVICE_MS)
                passed_ns = max(passed_ns, self._passed_ns + between_ns)
                if its_section is not None:
                    measurement.record(
                        Event.SECTION_TIME, its_step, name=its_section, seconds=milliseconds / 1e3
                    )
            self._passed_ns = min(max(passed_ns, self._busy_ns), now_ns)
            self._passed = (mark, step, section)
        return self._passed_ns
