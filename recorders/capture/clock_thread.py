"""Finds the time in which the whole process was frozen, which counts towards no limit."""

from __future__ import annotations

import resource
import sys
import time
from collections import deque
from collections.abc import Callable

from recorders._threads import BackgroundThread
from recorders._threads.wakeup import Wakeup

_LONGEST_INTERVAL_SECONDS = 0.5
#: While training makes progress it wakes only this many times within the shortest stall limit.
_WAKES_WHILE_HEALTHY = 12
_LONGEST_HEALTHY_INTERVAL_SECONDS = 5.0
#: A thread may wake this late on a machine that is merely busy.
_TOLERANCE_NS = 50_000_000
_KEPT_FREEZES = 4096
#: How often a thread goes to sleep in one wait when nobody keeps the GIL from it.
_USUAL_SLEEPS = 4
#: Each try for the GIL takes a little longer than the switch interval.
_GIL_TRY_MARGIN = 1.25


def _sleep_count() -> int:
    """Returns how often this thread has gone to sleep, or 0 where the system does not say."""
    if sys.platform != "linux":
        return 0
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class ClockThread(BackgroundThread):
    """Wakes at a steady interval and does nothing that can block.

    If it wakes late, either the process was frozen (SIGSTOP, a paused container) or another
    thread kept the GIL. A thread that waits for the GIL tries again after every switch interval
    and a frozen one does not, so the number of times that it slept tells the two apart.

    The part of a freeze that falls within the interval goes unseen. So the interval is short
    whenever training stands still, and a long one can hide only a small share of a stall limit.
    """

    def __init__(
        self, interval_seconds: float, limit_seconds: float, on_wake: Callable[[], object]
    ) -> None:
        """`limit_seconds` is the shortest time after which anything counts as stalled."""
        super().__init__("clock")
        self._short_ns = round(min(interval_seconds, _LONGEST_INTERVAL_SECONDS) * 1e9)
        long_seconds = min(limit_seconds / _WAKES_WHILE_HEALTHY, _LONGEST_HEALTHY_INTERVAL_SECONDS)
        self._long_ns = max(self._short_ns, round(long_seconds * 1e9))
        #: When a step last started or ended. The drain thread sets it.
        self.progress_mono_ns = 0
        self._on_wake = on_wake
        self._stop_request = Wakeup()
        self._due_mono_ns = time.monotonic_ns() + self._short_ns
        #: The start and end of each, on the monotonic clock.
        self._freezes: deque[tuple[int, int]] = deque(maxlen=_KEPT_FREEZES)

    def stop(self) -> None:
        self._stop_request.notify(None)

    def is_current(self, mono_ns: int) -> bool:
        """Says whether every freeze up to that time is known. Just after one, it is not yet."""
        return mono_ns - self._due_mono_ns <= _TOLERANCE_NS or not self.is_alive()

    def frozen_ns(self, start_mono_ns: int, end_mono_ns: int) -> int:
        """Returns how much of the time between the two instants the process was frozen."""
        return sum(
            max(0, min(end, end_mono_ns) - max(start, start_mono_ns))
            for start, end in self._freezes.copy()
        )

    def run(self) -> None:
        sleeps_before = _sleep_count()
        interval_ns = self._short_ns
        while not self._stop_request.wait(interval_ns / 1e9):
            now = time.monotonic_ns()
            sleeps = _sleep_count()
            gil_tries = max(0, sleeps - sleeps_before - _USUAL_SLEEPS)
            gil_wait_ns = round(gil_tries * sys.getswitchinterval() * _GIL_TRY_MARGIN * 1e9)
            frozen_ns = now - self._due_mono_ns - gil_wait_ns
            if frozen_ns > _TOLERANCE_NS:
                self._freezes.append((now - frozen_ns, now))
            is_healthy = now - self.progress_mono_ns < self._long_ns // 2
            interval_ns = self._long_ns if is_healthy else self._short_ns
            self._due_mono_ns = now + interval_ns
            sleeps_before = sleeps
            self._on_wake()
