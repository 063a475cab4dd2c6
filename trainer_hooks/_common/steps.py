"""The step tracker: turns a loop's boundaries into steps, data waits and sections."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Mapping
from threading import get_ident
from time import monotonic_ns
from typing import Any, Protocol, TypeVar

from recorders import Event, measurement
from trainer_hooks._common.device_clock import DeviceClock, Done
from trainer_hooks._common.event_queue import EventQueue, loggable
from trainer_hooks._common.session import guarded

__all__ = ["StepTracker", "loggable", "record_values", "report_doubt"]

_T = TypeVar("_T")
_log = logging.getLogger("recorders")

# Looking a member up on an enum costs a good part of what recording it does.
_START_STEP = Event.START_STEP
_END_STEP = Event.END_STEP
_START_DATA = Event.START_DATA_LOADING
_END_DATA = Event.END_DATA_LOADING
_START_SECTION = Event.START_SECTION
_END_SECTION = Event.END_SECTION

#: How often a device event is placed on an idle device, to tie its clock to the host's.
_TIE_INTERVAL_NS = 100_000_000


@guarded
def record_values(step: int | None, values: Mapping[str, Any]) -> None:
    """Records a step's values at once."""
    if values:
        measurement.record(Event.VALUES, step, **loggable(values))


def report_doubt(message: str) -> None:
    """Says in the log and in the report what a hook cannot tell, and what would help."""
    _log.warning("%s", message)
    measurement.record(Event.WARNING, message=message)


class Listener(Protocol):
    """Hears from a tracker what happens outside the loop's own calls."""

    def phase_starting(self, name: str) -> None: ...
    def phase_ended(self, name: str | None) -> None: ...
    def attempt_ending(self, failed: bool) -> None: ...


class StepTracker:
    """Records one training thread's steps, on any device. No method raises an error of its own.

    Args:
        clock: The device's clock, or None if work is done when its call returns.
        number: The number of the first step.
        held: Whether to keep all events until `release`, for a measurement that is yet to start.
    """

    # Slots save a cache miss in each step.
    __slots__ = (
        *("number", "open", "paused", "began_ns", "ended_ns", "last_length_ns", "is_fetching"),
        *("current_section", "is_observer", "events", "listener"),
        *("_is_timed", "_tied_ns", "_wait_seconds", "__weakref__"),
    )

    def __init__(
        self, clock: DeviceClock | None = None, number: int = 1, *, held: bool = False
    ) -> None:
        #: The step in progress, or else the next.
        self.number = number
        self.open = False
        #: The step has begun, and `pause` has stopped it for now.
        self.paused = False
        #: When the host last began or resumed a step.
        self.began_ns = 0
        #: When the host last finished a step, and how long after `began_ns` that was.
        self.ended_ns = 0
        self.last_length_ns: int | None = None
        self.is_fetching = False
        self.current_section: str | None = None
        #: Whether it hears of the measurement's phases and of its end.
        self.is_observer = False
        self.events = EventQueue(held=held)
        self.listener: weakref.ref[Listener] | None = None
        self._tied_ns = 0
        self._wait_seconds = 0.0
        self.set_clock(clock)
        if not held:
            self.observe()

    def set_clock(self, clock: DeviceClock | None) -> None:
        """Changes the device's clock, as when the model has moved."""
        if self.events.clock is not None:
            self.events.flush()
        self.events.clock = clock
        self._is_timed = clock is not None and clock.has_timed_events

    def observe(self) -> None:
        """Has the phases and sections that the user marks go through this tracker."""
        running = measurement.current()
        if running is not None and running.observer is not self:
            if isinstance(running.observer, StepTracker):
                running.observer.is_observer = False
                running.observer.events.flush()
            running.observer = self
            self.is_observer = True
            self._wait_seconds = running.config.shutdown_seconds

    def release(self) -> None:
        """Stops holding events, since the measurement has started."""
        self.observe()
        self.events.release()

    def fetching(self) -> None:
        """Starts the wait for a batch."""
        self.is_fetching = True
        if self._is_timed and self.open:
            self.events.add(_START_DATA, device_event=self.events.place_timed())
        else:
            self.events.record(_START_DATA)

    def fetched(self, begin: bool) -> None:
        """Ends the wait. With `begin`, the batch starts a step unless one is in progress."""
        self.is_fetching = False
        self.events.record(_END_DATA)
        if begin:
            self.begin()

    def fetch(self, next_batch: Callable[[], _T]) -> _T:
        """Returns `next_batch()`, timed as data loading."""
        self.fetching()
        try:
            return next_batch()
        except StopIteration:
            raise
        except Exception:
            # Passing through the measurement's own block is what names the phase in a finding.
            with measurement.phase("data_loading"):
                raise
        finally:
            self.fetched(begin=False)

    def begin(self, at_ns: int | None = None) -> None:
        """Starts or resumes a step unless one is in progress, now or at an earlier time."""
        if self.open:
            return
        self.open = True
        self.paused = False
        self.began_ns = monotonic_ns() if at_ns is None else at_ns
        events = self.events
        if events.open_phases:  # The start of a step ends them.
            events.open_phases.clear()
        events.thread = get_ident()
        if at_ns is None:
            events.record(_START_STEP, self.number)
        else:
            events.add(_START_STEP, self.number, at_ns=at_ns)
        if self._is_timed and events.is_direct:
            self._tie_clocks()

    def section(self, name: str | None) -> None:
        """Ends the section in progress and starts the named one, where they can be timed."""
        previous = self.current_section
        if name == previous or not (self._is_timed or self.events.clock is None):
            return
        device_event = self.events.place_timed() if self._is_timed else None
        if self._is_timed and device_event is None:
            name = None
        self.current_section = name
        # The device has only just been given the event, so it is not asked about it yet.
        add = self.events.add
        if previous is not None:
            add(_END_SECTION, None, {"name": previous}, device_event=device_event, advance=False)
            device_event = None
        if name is not None:
            add(_START_SECTION, None, {"name": name}, device_event=device_event, advance=False)

    def finish(
        self,
        work: Done | None = None,
        values: Mapping[str, Any] | None = None,
        count: int = 1,
        *,
        at_ns: int | None = None,
    ) -> None:
        """Ends the step in progress once the device has run it.

        Args:
            work: Says whether the step's result is ready, for a `PolledClock`.
            values: The step's values.
            count: How many steps, from `number` on, the device runs in one go.
            at_ns: When the host handed the last of the work over, if that was earlier than now.
        """
        if not self.open:
            return
        if self.current_section is not None:
            self.section(None)
        self.open = False
        if at_ns is not None:
            self.events.add(
                _END_STEP, self.number, at_ns=at_ns, device_event=self.events.place_timed()
            )
        elif self.events.clock is None and count == 1 and not values:
            self.events.record(_END_STEP, self.number)
        else:
            self.events.end_steps(self.number + count - 1, work, values, count)
        self.number += count
        self.ended_ns = monotonic_ns()
        self.last_length_ns = self.ended_ns - self.began_ns

    def pause(self, at_ns: int | None = None) -> None:
        """Stops the step in progress unfinished. It is counted only if `begin` resumes it."""
        if self.open:
            self.section(None)
            self.open = False
            self.paused = True
            device_event = self.events.place_timed() if at_ns is None else None
            self.events.add(Event.PAUSE_STEP, self.number, at_ns=at_ns, device_event=device_event)

    def renumber(self, number: int) -> None:
        """Makes that the next step. Another one in progress is given up, as after a rollback."""
        if number != self.number:
            self.pause()
            self.paused = False
            self.number = number

    def log(self, step: int | None, values: Mapping[str, Any]) -> None:
        """Records a step's values, such as its loss. A tensor is not waited for."""
        if values:
            self.events.log(step, loggable(values))

    def settle(self) -> None:
        """Writes the events that the device has reached, as the loop turns to something else."""
        if not self.events.is_direct:
            self.events.advance()

    def close(self, error: BaseException | None = None) -> None:
        """Writes all that is left when training is over, or has raised `error`."""
        self.events.close(error)

    @guarded
    def span_event(self, event: Event, name: str | None, is_block: bool) -> bool:
        """Hears of a phase or section from the measurement. Returns True if it will write it."""
        events = self.events
        if get_ident() != events.thread:
            return False
        is_phase = event.span_kind == "phase"
        phase = event.phase_name or name
        listener = self.listener() if self.listener and is_phase else None
        if is_phase and event.is_start:
            if listener is not None:
                listener.phase_starting(phase or "unnamed")
            events.open_phases.append((phase or "unnamed", is_block))
        elif is_phase:
            events.forget_phase(phase)
        if events.clock is None and events.is_direct and listener is None:
            return False
        events.add(
            event,
            None,
            {} if name is None else {"name": name},
            device_event=self.events.place_timed(),
        )
        if listener is not None and event.is_end:
            listener.phase_ended(phase)
        return True

    @guarded
    def attempt_ending(self, failed: bool) -> None:
        """Hears from the measurement that the attempt's outcome is about to be written."""
        listener = self.listener() if self.listener else None
        if listener is not None:
            listener.attempt_ending(failed)
        self.events.flush(0.0 if failed else self._wait_seconds)

    def _tie_clocks(self) -> None:
        """Places a device event, which an idle device passes at a time that the host knows."""
        now_ns = monotonic_ns()
        if now_ns - self._tied_ns > _TIE_INTERVAL_NS:
            self._tied_ns = now_ns
            self.events.add(None, device_event=self.events.place_timed(), advance=False)
