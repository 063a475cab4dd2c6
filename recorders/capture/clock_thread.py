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
    """

    def __init__(self, interval_seconds: float, on_wake: Callable[[], object]) -> None:
        super().__init__("clock")
        self._interval_seconds = min(interval_seconds, _LONGEST_INTERVAL_SECONDS)
        self._interval_ns = round(self._interval_seconds * 1e9)
        self._on_wake = on_wake
        self._stop_request = Wakeup()
        self._woke_mono_ns = time.monotonic_ns()
        #: The start and end of each, on the monotonic clock.
        self._freezes: deque[tuple[int, int]] = deque(maxlen=_KEPT_FREEZES)

    def stop(self) -> None:
        self._stop_request.notify(None)

    def is_current(self, mono_ns: int) -> bool:
        """Says whether every freeze up to that time is known. Just after one, it is not yet."""
        overdue_ns = mono_ns - self._woke_mono_ns - self._interval_ns
        return overdue_ns <= _TOLERANCE_NS or not self.is_alive()

    def frozen_ns(self, start_mono_ns: int, end_mono_ns: int) -> int:
        """Returns how much of the time between the two instants the process was frozen."""
        return sum(
            max(0, min(end, end_mono_ns) - max(start, start_mono_ns))
            for start, end in self._freezes.copy()
        )

    def run(self) -> None:
        sleeps_before = _sleep_count()
        while not self._stop_request.wait(self._interval_seconds):
            now = time.monotonic_ns()
            sleeps = _sleep_count()
            gil_tries = max(0, sleeps - sleeps_before - _USUAL_SLEEPS)
            gil_wait_ns = round(gil_tries * sys.getswitchinterval() * _GIL_TRY_MARGIN * 1e9)
            frozen_ns = now - self._woke_mono_ns - self._interval_ns - gil_wait_ns
            if frozen_ns > _TOLERANCE_NS:
                self._freezes.append((now - frozen_ns, now))
            self._woke_mono_ns = now
            sleeps_before = sleeps
            self._on_wake()
