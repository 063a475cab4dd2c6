"""The thread that drains the ring at a steady interval. Nothing that it calls may block."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable

from recorders._threads import BackgroundThread
from recorders.analysis import counters
from recorders.capture.collectives_thread import CollectivesThread
from recorders.capture.parts import Parts
from recorders.capture.shutdown import finish
from recorders.capture.stall_log import ABORT_STATUS
from recorders.capture.watchdog import shortest_limit_seconds
from recorders.config.schema import Config
from recorders.events import Event

_SHORTEST_CHECK_SECONDS = 0.05
_PAUSE_AFTER_ERROR_SECONDS = 0.05
#: A heartbeat that is nearly due is written, or a tick that comes a moment early would skip it.
_HEARTBEAT_SHARE = 0.9
#: The first export waits this long for the earlier attempts, and this many drains for the job.
_HISTORY_WAIT_SECONDS = 2.0
_JOB_WAIT_DRAINS = 10
_FLUSH_POLL_SECONDS = 0.005
_COLLECTIVES_WAIT_SECONDS = 0.1
#: Counters that are worth a line in the training output, once each.
_LOGGED_COUNTERS = ("lost_events", "dropped_names", "dropped_values", "bad_events", "step_resets")


def tick_seconds(config: Config) -> float:
    """Returns the longest time between two looks at the ring and at the stall limits."""
    soonest = shortest_limit_seconds(config)
    return min(config.drain_seconds, max(_SHORTEST_CHECK_SECONDS, soonest / 4))


class DrainThread(BackgroundThread):
    """Each tick writes a heartbeat, drains, runs the watchdog and starts any due exports."""

    def __init__(self, parts: Parts) -> None:
        super().__init__("drain")
        self._parts = parts
        self._tick_seconds = tick_seconds(parts.config)
        self._collectives = CollectivesThread(parts.writer, parts.config.limits.stall_after_seconds)
        self._started_at = time.monotonic()
        self._heartbeat_at = self._started_at
        self._logged_counters: set[str] = set()
        self._flush_requests: deque[tuple[float, queue.Queue[list[threading.Event]]]] = deque()
        #: When it was told to stop, in monotonic nanoseconds, and the `time.monotonic()` to end by.
        self._stop_request: tuple[int, float] | None = None

    def stop(self, deadline: float) -> None:
        """Lets the thread shut everything down, and end."""
        self._stop_request = (time.monotonic_ns(), deadline)
        self._parts.wakeup.notify(None)

    def flush(self, deadline: float) -> None:
        """Waits until the journal and the recorders have everything, or until the deadline."""
        answer: queue.Queue[list[threading.Event]] = queue.Queue()
        self._flush_requests.append((deadline, answer))
        self._parts.wakeup.notify(None)
        try:
            waiters = answer.get(timeout=max(0.0, deadline - time.monotonic()))
        except queue.Empty:
            return
        for waiter in waiters:
            waiter.wait(max(0.0, deadline - time.monotonic()))

    def run(self) -> None:
        parts = self._parts
        while not self._stop_request and not parts.watchdog.should_abort:
            parts.wakeup.wait(self._seconds_to_next_tick())
            if not self._stop_request and not self._guarded(self._tick):
                time.sleep(_PAUSE_AFTER_ERROR_SECONDS)
        if parts.watchdog.should_abort:
            self.stop(parts.shutdown_deadline())
        assert self._stop_request
        self._collectives.stop()
        try:
            finish(parts, *self._stop_request, self._guarded, self._log_counters)
            _, deadline = self._stop_request
            self._collectives.join_until(
                min(deadline, time.monotonic() + _COLLECTIVES_WAIT_SECONDS)
            )
        finally:
            if parts.watchdog.should_abort:
                os._exit(ABORT_STATUS)

    def _seconds_to_next_tick(self) -> float:
        seconds = self._tick_seconds
        if self._flush_requests:
            return min(seconds, _FLUSH_POLL_SECONDS)
        due = self._parts.recorders.next_due()
        if due is None:
            return seconds
        # An export that fell due during the last tick must not wait a whole interval.
        return min(seconds, max(due - time.monotonic(), 0.001))

    def _guarded(self, action: Callable[[], object]) -> bool:
        """Runs the action under the drain's lock, and returns False if it raised."""
        try:
            with self._parts.drain.lock:
                action()
        except Exception as error:
            self._parts.drain.count_error(error)
            return False
        return True

    def _tick(self) -> None:
        parts = self._parts
        timeline = parts.drain.timeline
        flush_count = len(self._flush_requests)
        self._write_heartbeat()
        parts.drain.record_status()
        now_ns = time.monotonic_ns()
        is_drained = parts.drain.drain(self._export)
        parts.clock.progress_mono_ns = timeline.state.progress
        parts.stacks.arm_timer(timeline.open_attempt is not None or not timeline.state.attempts)
        parts.stacks.reset_timer()
        self._collectives.observe(timeline, max(now_ns, timeline.state.last))
        if is_drained and parts.watchdog.check(max(now_ns, timeline.state.last)):
            parts.drain.drain()
            parts.recorders.make_due()
            parts.samplers.sample_now()
        parts.samplers.check(timeline.state.next, has_failed=parts.has_failed)
        self._export()
        self._log_counters()
        for _ in range(flush_count):
            self._serve_flush(is_drained)

    def _write_heartbeat(self) -> None:
        now = time.monotonic()
        if now - self._heartbeat_at >= _HEARTBEAT_SHARE * self._parts.config.drain_seconds:
            self._heartbeat_at = now
            self._parts.drain.reader.write_own(Event.HEARTBEAT, time.monotonic_ns())

    def _export(self) -> None:
        parts = self._parts
        if not self._may_export():
            return
        timeline = parts.drain.timeline
        attempts = timeline.state.attempts
        ending = (attempts[-1].verdict, attempts[-1].end) if attempts else None
        state = (len(attempts), ending, parts.history.timelines is None)
        parts.recorders.publish(parts.summary.for_routine_export, timeline.job, state)

    def _may_export(self) -> bool:
        """Holds the first export back a little, until there is something to say."""
        parts = self._parts
        waited_seconds = time.monotonic() - self._started_at
        if not parts.drain.timeline.state.attempts:
            intervals = [thread.interval_seconds for thread in parts.recorders.threads]
            if waited_seconds < min([_JOB_WAIT_DRAINS * parts.config.drain_seconds, *intervals]):
                return False
        return parts.history.has_tried.is_set() or waited_seconds >= _HISTORY_WAIT_SECONDS

    def _serve_flush(self, is_drained: bool) -> None:
        """Answers the oldest request, unless tensors or records are still to come."""
        parts = self._parts
        deadline, answer = self._flush_requests[0]
        if not (is_drained and parts.writer.tensors.is_idle) and time.monotonic() < deadline:
            return
        self._flush_requests.popleft()
        parts.drain.record_status()
        parts.drain.drain()
        exports = parts.recorders.publish_all(parts.summary.for_export, parts.drain.timeline.job)
        answer.put([parts.journal.request_flush(deadline), *exports])

    def _log_counters(self) -> None:
        timelines = [self._parts.drain.timeline]
        state = timelines[0].state
        if not (state.lost or state.counters or "counters" in state.status):
            return
        for name, count in counters.counters(timelines).items():
            if name in _LOGGED_COUNTERS and name not in self._logged_counters:
                self._logged_counters.add(name)
                self._parts.log.warning("%s", counters.warnings({name: count}, timelines)[0])
