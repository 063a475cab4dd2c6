"""Records a training thread's events in the order, and at the times, that its device lives them.

With asynchronous dispatch the host is many steps ahead: it launches ten steps in a millisecond,
then sits in a checkpoint call until they have run. Host times would call that a slow checkpoint.
So an event is held back until the device work launched before it is done. What the host did while
the device was busy then takes no time, which is what it cost. The device is only ever polled.
"""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from recorders import Event, measurement
from recorders.events import PHASES
from trainer_hooks._common.steps import loggable

_T = TypeVar("_T")

#: Says, without waiting, whether some device work is done.
Done = Callable[[], bool]

#: A doubtful phase that is over sooner than this did nothing.
_DOUBT_NS = 20_000_000
#: Seconds between two looks at a busy device.
_FASTEST_POLL, _SLOWEST_POLL = 0.001, 0.02
_IDLE_SECONDS = 5.0


@dataclass(eq=False, slots=True)
class Mark:
    """An event on its way to the measurement."""

    event: Event | None
    step: int | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    done: Done | None = None
    #: For END_STEP: how many steps, up to `step`, the device ran in one go.
    steps: int = 1
    doubtful: bool = False
    host_ns: int = field(default_factory=time.monotonic_ns)
    thread: int = field(default_factory=threading.get_ident)


class Timeline:
    """Events go straight to the measurement while the device is idle, and queue while it is not.

    The training thread releases what it can at each call. While it is blocked, a thread that lives
    only as long as there is something to wait for does. Other threads' events are never queued.
    A `held` timeline keeps everything until `release`, for a measurement that is yet to start.
    """

    def __init__(self, *, held: bool = False) -> None:
        self._held = held
        self._reset()
        _timelines.add(self)

    def _reset(self) -> None:
        self._marks: deque[Mark] = deque()
        # Both are reentrant, since a signal handler may save a checkpoint.
        self._lock = threading.RLock()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._polling = False
        self._training_thread = threading.get_ident()
        self._latest_ns = 0
        #: How long the device took over its latest pieces of work.
        self._lengths_ns: deque[int] = deque([0], maxlen=4)
        self._uncaught = _uncaught()

    def record(self, event: Event, step: int | None = None) -> None:
        if event is Event.START_STEP:
            self._training_thread = threading.get_ident()
        with self._lock:
            if self._marks or self._held:
                self._add(Mark(event, step))
            else:
                measurement.record(event, step)
                self._latest_ns = time.monotonic_ns()

    def log(self, step: int | None, values: Mapping[str, Any]) -> None:
        self._add(Mark(Event.VALUES, step, loggable(values)))

    def end_steps(
        self, last: int, done: Done | None, values: Mapping[str, Any], count: int = 1
    ) -> None:
        """Ends `count` steps when the device is done. They share the time evenly."""
        self._add(Mark(Event.END_STEP, last, loggable(values), done, count))

    def after(self, done: Done | None) -> None:
        """Holds later events back behind device work that ends no step."""
        self._add(Mark(None, done=done))

    def start(self, phase: str, *, doubtful: bool = False) -> Mark:
        """Starts a phase. A doubtful one may turn out to be nothing, like a save that is not due.

        Such calls come every step. Recorded, they would make the typical save a microsecond, and
        so every real one a stall.
        """
        if phase.lower() in PHASES:
            mark = Mark(PHASES[phase.lower()][0], doubtful=doubtful)
        else:
            mark = Mark(Event.START_CUSTOM_BADPUT_EVENT, values={"name": phase}, doubtful=doubtful)
        self._add(mark)
        return mark

    def end(self, start: Mark, *, happened: bool | None = None) -> None:
        """Ends a phase. Without `happened`, a doubtful one is judged by its length."""
        assert start.event is not None
        if start.doubtful:
            if happened is None:
                happened = time.monotonic_ns() - start.host_ns >= _DOUBT_NS
            with self._lock:
                # It is at or near the end of the queue, if it is still there.
                if not happened and start in reversed(self._marks):
                    self._marks.remove(start)
                    return
                start.doubtful = False
        self._add(Mark(Event(start.event.value + 1), values=start.values))

    @contextmanager
    def phase(self, name: str, *, doubtful: bool = False) -> Iterator[None]:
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

    def fetch(self, next_batch: Callable[[], _T]) -> _T:
        """A cheaper way to call it in `phase("data_loading")`, since it comes every step."""
        self.record(Event.START_DATA_LOADING)
        try:
            return next_batch()
        except StopIteration:
            raise
        except Exception:
            with measurement.phase("data_loading"):
                raise
        finally:
            self.record(Event.END_DATA_LOADING)

    def release(self) -> None:
        """Stops holding events: the measurement has started."""
        self._held = False
        self._advance()

    def finish(self, error: BaseException | None = None) -> None:
        """Training is over: gives the device a while to finish, then records all that is left."""
        running = measurement.current()
        seconds = running.config.shutdown_seconds if running else 0.0
        deadline = time.monotonic() + (seconds if error is None else min(seconds, 1.0))
        while self._advance() and time.monotonic() < deadline:
            time.sleep(_FASTEST_POLL)
        with self._lock:
            if self._marks:
                self._latest_ns = time.monotonic_ns()
            while self._marks:
                self._write_first()
            if self._polling:
                self._wake.put(False)

    def _add(self, mark: Mark) -> None:
        if mark.thread != self._training_thread and not self._held:
            _record(mark, mark.host_ns)
            return
        with self._lock:
            if not self._marks:
                self._uncaught = _uncaught()
            self._marks.append(mark)
            if self._advance():
                if not self._polling:
                    self._start_polling()
                elif self._wake.empty():
                    self._wake.put(True)

    def _advance(self) -> bool:
        """Records the events that the device has reached. True if some still wait for it."""
        with self._lock:
            if self._uncaught != _uncaught():
                # The attempt has been recorded as failed, so one more step would open another.
                self._marks.clear()
            while self._marks and not self._held:
                mark = self._marks[0]
                if mark.doubtful and time.monotonic_ns() - mark.host_ns < _DOUBT_NS:
                    return True
                if mark.done is not None and not _is_done(mark.done):
                    return True
                self._write_first()
        return False

    def _write_first(self) -> None:
        mark, begin_ns = self._marks.popleft(), self._latest_ns
        self._latest_ns = end_ns = time.monotonic_ns() if mark.done else max(mark.host_ns, begin_ns)
        if mark.done:
            self._lengths_ns.append(end_ns - begin_ns)
        if mark.steps > 1 and mark.step is not None:
            for index in range(1, mark.steps):
                ns = begin_ns + (end_ns - begin_ns) * index // mark.steps
                step = mark.step - mark.steps + index
                measurement.record_at(ns, Event.END_STEP, step, on_thread=mark.thread)
                measurement.record_at(ns, Event.START_STEP, step + 1, on_thread=mark.thread)
        _record(mark, end_ns)

    def _start_polling(self) -> None:
        self._polling = True
        try:
            threading.Thread(target=self._poll, name="recorders-device", daemon=True).start()
        except RuntimeError:  # Out of threads, or exiting: the training thread's calls must do.
            self._polling = False

    def _pause(self) -> float:
        """A hundredth of the wait so far, or longer while the work cannot be nearly done."""
        with self._lock:
            waited_ns = time.monotonic_ns() - self._latest_ns
            pause_ns = max(waited_ns / 100, 0.9 * min(self._lengths_ns) - waited_ns)
        return min(max(pause_ns / 1e9, _FASTEST_POLL), _SLOWEST_POLL)

    def _poll(self) -> None:
        while True:
            while self._advance():
                time.sleep(self._pause())
            try:
                if self._wake.get(timeout=_IDLE_SECONDS):
                    continue
            except queue.Empty:
                pass
            with self._lock:
                if not self._marks:
                    self._polling = False
                    return


def _record(mark: Mark, ns: int) -> None:
    if mark.event is not None:
        measurement.record_at(ns, mark.event, mark.step, on_thread=mark.thread, **mark.values)


def _uncaught() -> int:
    """Changes when an exception reaches the top of the program."""
    return id(getattr(sys, "last_value", None))


def _is_done(done: Done) -> bool:
    try:
        return done()
    except Exception:  # Work that failed is over, and its error is the training code's to meet.
        return True


def _forget_parent() -> None:
    for timeline in _timelines:
        timeline._reset()


_timelines: weakref.WeakSet[Timeline] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_parent)
