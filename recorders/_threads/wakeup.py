"""Wakes a thread of ours from anywhere, a signal handler or the training thread included."""

from __future__ import annotations

import queue
import time

#: A longer timeout overflows the platform's clock, so a long wait is made of several.
_LONGEST_WAIT_SECONDS = 86400.0


class Wakeup:
    """For one waiting thread. Notifications that come before it waits count as one."""

    def __init__(self) -> None:
        self._reasons: queue.SimpleQueue[object] = queue.SimpleQueue()
        #: Takes a reason, or None. It is a C function that never blocks, so nothing interrupts it.
        self.notify = self._reasons.put

    def wait(self, seconds: float | None = None) -> bool:
        """Waits for a notification, and says whether one came in time."""
        deadline = None if seconds is None else time.monotonic() + seconds
        # Before Python 3.13, a timed `get` can wait for ever when its time runs out just as it
        # begins, unless a `get` has found the queue empty since the last `put`.
        while not self._take_all():
            timeout = None
            if deadline is not None:
                timeout = min(deadline - time.monotonic(), _LONGEST_WAIT_SECONDS)
                if timeout <= 0:
                    return False
            try:
                self._reasons.get(timeout=timeout)
                break
            except queue.Empty:
                if timeout != _LONGEST_WAIT_SECONDS:
                    return False
        return True

    def _take_all(self) -> bool:
        """Empties the queue, and says whether anything was in it."""
        was_notified = False
        try:
            while True:
                self._reasons.get_nowait()
                was_notified = True
        except queue.Empty:
            return was_notified
