"""Records the training thread's events at the times at which its device reaches them.

With asynchronous dispatch the host runs ahead: it launches ten steps in a millisecond, then sits in
a checkpoint call until they have run. Host times would call that a slow checkpoint. So there is one
rule for every device: an event is held back until the device work launched before it is done. What
the host did while the device was busy then takes no time, which is what it cost.
"""

from __future__ import annotations

import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from threading import get_ident
from time import monotonic_ns
from typing import Any

from recorders import Event, measurement
from recorders.events import PHASES
from trainer_hooks._common.device_clock import DeviceClock, Done
from trainer_hooks._common.session import guarded

#: A doubtful phase that is over sooner than this did nothing.
_DOUBT_NS = 20_000_000
#: The interval between two looks at a busy device that gives no times of its own.
_SHORTEST_POLL_SECONDS = 0.001
_LONGEST_POLL_SECONDS = 0.02
#: Timed events lose nothing by being read late. They are polled only so that a hang is seen.
_TIMED_POLL_SECONDS = 0.25
#: The polling thread ends after this long with nothing to wait for.
_IDLE_SECONDS = 5.0
#: How long a failed job gives its device to finish.
_FAILED_WAIT_SECONDS = 1.0
#: Bounds memory if the device never catches up.
_MAX_PENDING = 65536

#: The keywords that `record` and `record_at` take for themselves.
ARGUMENT_NAMES = frozenset({"event", "step", "name", "monotonic_ns", "on_thread"})
_NO_VALUES: Mapping[str, Any] = {}
#: Stands in for a device event that could not be placed. It is passed when it is next looked at.
_NEXT_LOOK = object()


def loggable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a trainer's values as keywords for `record`. An argument's name gets a `_`."""
    return {f"{k}_" if k in ARGUMENT_NAMES else str(k): value for k, value in values.items()}


@dataclass(eq=False, slots=True, kw_only=True)
class PendingEvent:
    """An event on its way to the measurement."""

    #: None if it only holds later events back.
    event: Event | None
    host_ns: int
    thread: int
    values: Mapping[str, Any]
    step: int | None = None
    #: What the device must pass first.
    device_event: Any = None
    #: For END_STEP: how many steps, up to `step`, the device ran in one go.
    step_count: int = 1
    doubtful: bool = False


class EventQueue:
    """Events go straight to the measurement while the device is idle, and queue while it is not.

    The training thread writes what it can at each call. While it is blocked, a background thread
    does. Other threads' events are never queued. No method raises an error of its own.

    Args:
        clock: The device's clock, or None if work is done when its call returns.
        held: Whether to keep everything until `release`, for a measurement that is yet to start.
    """

    def __init__(self, clock: DeviceClock | None = None, *, held: bool = False) -> None:
        self.clock = clock
        self._held = held
        self._reset()
        _queues.add(self)

    def _reset(self) -> None:
        #: The `threading.get_ident()` of the training thread.
        self.thread = get_ident()
        #: True while nothing is held back.
        self.is_direct = not self._held
        #: The phases open on the training thread, each with whether it is sure to be ended.
        self.open_phases: list[tuple[str, bool]] = []
        self._pending: deque[PendingEvent] = deque()
        # The lock and the queue are reentrant, since a signal handler may save a checkpoint.
        self._lock = threading.RLock()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._is_writing = False
        self._is_polling = False
        self._poller_sleeps = False
        self._was_used = False
        #: The time of the latest event that was written.
        self._latest_ns = 0
        #: How long the device took over its latest pieces of work.
        self._lengths_ns: deque[int] = deque([0], maxlen=4)

    def record(self, event: Event, step: int | None = None) -> None:
        """Records the start or the end of a step or of data loading, with no values."""
        if self.is_direct or not self.advance():
            # It writes these events without asking the observer, which would queue them again.
            measurement.record(event, step)
            self._latest_ns = monotonic_ns()
        else:
            self.add(event, step, advance=False)

    def add(
        self,
        event: Event | None,
        step: int | None = None,
        values: Mapping[str, Any] = _NO_VALUES,
        *,
        at_ns: int | None = None,
        device_event: Any = None,
        advance: bool = True,
    ) -> None:
        """Records an event of the training thread, whichever thread calls.

        Args:
            event: The event, or None to place only a device event.
            step: Its step.
            values: Keywords for `measurement.record_at`.
            at_ns: When the host reached it, if that was earlier than now.
            device_event: A result of `place_timed` that it must wait for.
            advance: Whether to look at the device now. Otherwise a later call or the background
                thread does.
        """
        host_ns = monotonic_ns() if at_ns is None else at_ns
        if self.is_direct and device_event is None and event is not None:
            host_ns = max(host_ns, self._latest_ns)
            if event is not _VALUES:
                self._latest_ns = host_ns
            thread = None if self.thread == get_ident() else self.thread
            measurement.record_at(host_ns, event, step, on_thread=thread, **values)
            return
        pending = PendingEvent(
            event=event,
            step=step,
            values=values,
            host_ns=host_ns,
            thread=self.thread,
            device_event=device_event,
        )
        self._append(pending, advance=advance)

    def place_timed(self) -> Any:
        """Returns a timed device event behind all queued work, or None if there can be none."""
        clock = self.clock
        return _place(clock, None) if clock is not None and clock.has_timed_events else None

    def log(self, step: int | None, values: Mapping[str, Any]) -> None:
        """Records a step's values, which are `loggable` and do not change afterwards."""
        if self.is_direct or (get_ident() != self.thread and not self._held):
            measurement.record(_VALUES, step, **values)
        else:
            self._append(self._now(_VALUES, step, values), advance=False)

    def end_steps(
        self,
        last: int,
        work: Done | None = None,
        values: Mapping[str, Any] | None = None,
        count: int = 1,
    ) -> None:
        """Ends `count` steps, up to `last`, when the device is done. They share the time evenly."""
        clock = self.clock
        pending = self._now(_END_STEP, last, loggable(values) if values else _NO_VALUES)
        pending.step_count = count
        if clock is None:
            self._append(pending)
            return
        pending.device_event = _place(clock, work)
        if pending.device_event is None and clock.has_timed_events:
            pending.device_event = _NEXT_LOOK
        # A timed event is as good when it is read later, and an opaque device must be given time.
        self._append(pending, advance=clock.can_be_polled and not clock.has_timed_events)

    def after(self, work: Done | None) -> None:
        """Holds later events back behind device work that ends no step."""
        if self.clock is not None:
            pending = self._now(None, None, _NO_VALUES)
            pending.device_event = _place(self.clock, work)
            self._append(pending)

    def start(self, phase: str, *, doubtful: bool = False) -> PendingEvent:
        """Starts a phase. A doubtful one may turn out to be nothing, like a save that is not due.

        Such calls come every step. Recorded, they would make the typical save a microsecond, and
        so every real one a stall.
        """
        if phase.lower() in PHASES:
            pending = self._now(PHASES[phase.lower()][0], None, _NO_VALUES)
        else:
            pending = self._now(Event.START_CUSTOM_BADPUT_EVENT, None, {"name": phase})
        pending.doubtful = doubtful
        if not self._is_other_thread():
            self.open_phases.append((_phase_name(pending), False))
            pending.device_event = None if doubtful else self.place_timed()
        self._append(pending)
        return pending

    def end(self, start: PendingEvent, *, happened: bool | None = None) -> None:
        """Ends a phase. Without `happened`, a doubtful one is judged by its length."""
        assert start.event is not None
        if start.thread == self.thread:
            self.forget_phase(_phase_name(start))
        if start.doubtful:
            if happened is None:
                happened = monotonic_ns() - start.host_ns >= _DOUBT_NS
            with self._lock:
                # It is at or near the end of the queue, if it is still there.
                if not happened and start in reversed(self._pending):
                    self._pending.remove(start)
                    self.advance()
                    return
                start.doubtful = False
        pending = self._now(start.event.partner, None, start.values)
        if not self._is_other_thread():
            pending.device_event = self.place_timed()
        self._append(pending)

    @contextmanager
    def phase(self, name: str, *, doubtful: bool = False) -> Iterator[None]:
        """Records the block as a phase."""
        start = self.start(name, doubtful=doubtful)
        try:
            yield
        except StopIteration:
            raise
        except Exception:
            # Passing through the measurement's own block is what names the phase in a finding.
            with measurement.phase(name):
                raise
        finally:
            self.end(start)

    def forget_phase(self, name: str | None) -> None:
        """Takes the innermost phase of that name, or of any name, off `open_phases`."""
        for index in reversed(range(len(self.open_phases))):
            if name in (None, self.open_phases[index][0]):
                del self.open_phases[index]
                return

    def release(self) -> None:
        """Stops holding events, since the measurement has started."""
        self._held = False
        if self.advance():
            self._keep_polling()

    def advance(self) -> bool:
        """Writes the events that the device has reached. Returns True if some are still held."""
        with self._lock:
            if self._held or self._is_writing:
                return True
            self._is_writing = True
            try:
                while self._pending:
                    at_ns = self._reached_ns(self._pending[0])
                    if at_ns is None:
                        return True
                    self._write(self._pending.popleft(), at_ns)
                self.is_direct = True
                return False
            finally:
                self._is_writing = False

    def flush(self, wait_seconds: float = 0.0) -> None:
        """Gives the device that long to finish, then writes all that is left."""
        with self._lock:
            if self._is_writing:  # This is a signal handler that has interrupted `advance`.
                return
        deadline = time.monotonic() + wait_seconds
        while self.advance() and not self._held and time.monotonic() < deadline:
            time.sleep(_SHORTEST_POLL_SECONDS)
        with self._lock:
            now_ns = monotonic_ns()
            while self._pending:
                self._write(self._pending.popleft(), now_ns)
            self.is_direct = not self._held
            if self._is_polling:
                self._wake.put(False)

    def close(self, error: BaseException | None = None) -> None:
        """Writes all that is left when training is over, or has raised `error`."""
        running = measurement.current()
        seconds = running.config.shutdown_seconds if running else 0.0
        self.flush(seconds if error is None else min(seconds, _FAILED_WAIT_SECONDS))

    def _now(
        self, event: Event | None, step: int | None, values: Mapping[str, Any]
    ) -> PendingEvent:
        return PendingEvent(
            event=event, step=step, values=values, host_ns=monotonic_ns(), thread=get_ident()
        )

    def _is_other_thread(self) -> bool:
        return get_ident() != self.thread and not self._held

    def _append(self, pending: PendingEvent, *, advance: bool = True) -> None:
        if pending.thread != self.thread and not self._held:
            _record(pending, pending.host_ns)
            return
        if self.is_direct and pending.device_event is None and not pending.doubtful:
            self._write(pending, max(pending.host_ns, self._latest_ns))
            return
        with self._lock:
            self.is_direct = False
            self._pending.append(pending)
            if self._held:
                return
            if len(self._pending) > _MAX_PENDING:
                self.flush()
            elif not advance or self.advance():
                self._keep_polling()

    def _reached_ns(self, pending: PendingEvent) -> int | None:
        """Returns when both the host and the device had reached the event, or None."""
        if pending.doubtful and monotonic_ns() - pending.host_ns < _DOUBT_NS:
            return None
        if pending.device_event is None or self.clock is None:
            return max(pending.host_ns, self._latest_ns)
        if pending.device_event is _NEXT_LOOK:
            return monotonic_ns()
        try:
            passed_ns = self.clock.passed_ns(pending.device_event)
        except Exception:  # Work that failed is over, and its error is the training code's to meet.
            passed_ns = monotonic_ns()
        if passed_ns is None:
            return None
        self._lengths_ns.append(passed_ns - self._latest_ns)
        return max(passed_ns, self._latest_ns)

    def _write(self, pending: PendingEvent, at_ns: int) -> None:
        began_ns = self._latest_ns
        if pending.event is not _VALUES:
            self._latest_ns = at_ns
        if pending.step_count > 1 and pending.step is not None:
            for index in range(1, pending.step_count):
                between_ns = began_ns + (at_ns - began_ns) * index // pending.step_count
                step = pending.step - pending.step_count + index
                measurement.record_at(between_ns, _END_STEP, step, on_thread=pending.thread)
                measurement.record_at(between_ns, _START_STEP, step + 1, on_thread=pending.thread)
        _record(pending, at_ns)

    def _keep_polling(self) -> None:
        self._was_used = True
        if self._is_polling:
            if self._poller_sleeps and self._wake.empty():
                self._wake.put(True)
        elif self.clock is None or self.clock.can_be_polled:
            # At a thread limit, or during exit, the training thread's own calls must do.
            self._is_polling = True
            self._is_polling = measurement.BackgroundThread("device", self._poll).try_start()

    def _poll(self) -> None:
        is_timed = self.clock is not None and self.clock.has_timed_events
        if self.clock is not None:
            _prepare_thread(self.clock)
        while True:
            with self._lock:
                # Staying awake between timed steps saves the training thread from waking it.
                stays_awake = self.advance() or (is_timed and self._was_used)
                self._was_used = False
                self._poller_sleeps = not stays_awake
            if stays_awake:
                time.sleep(_TIMED_POLL_SECONDS if is_timed else self._poll_interval_seconds())
            elif not self._wait_for_work():
                return

    def _poll_interval_seconds(self) -> float:
        """Returns a hundredth of the wait so far, or more while the work cannot be nearly done."""
        with self._lock:
            waited_ns = monotonic_ns() - self._latest_ns
            interval_ns = max(waited_ns / 100, 0.9 * min(self._lengths_ns) - waited_ns)
        return min(max(interval_ns / 1e9, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)

    def _wait_for_work(self) -> bool:
        """Sleeps until events are held again. Returns False if the thread should end."""
        try:
            if self._wake.get(timeout=_IDLE_SECONDS):
                return True
        except queue.Empty:
            pass
        with self._lock:
            self._is_polling = bool(self._pending)
            return self._is_polling


# Looking a member up on an enum costs a good part of what recording it does.
_START_STEP = Event.START_STEP
_END_STEP = Event.END_STEP
_VALUES = Event.VALUES


@guarded
def _place(clock: DeviceClock, work: Done | None) -> Any:
    return clock.place(work)


@guarded
def _prepare_thread(clock: DeviceClock) -> None:
    clock.prepare_thread()


def _phase_name(start: PendingEvent) -> str:
    assert start.event is not None
    return str(start.values.get("name") or start.event.phase_name)


def _record(pending: PendingEvent, at_ns: int) -> None:
    if pending.event is not None:
        thread = None if pending.thread == get_ident() else pending.thread
        measurement.record_at(
            at_ns, pending.event, pending.step, on_thread=thread, **pending.values
        )


def _forget_parent() -> None:
    for events in _queues:
        events._reset()


_queues: weakref.WeakSet[EventQueue] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_parent)
