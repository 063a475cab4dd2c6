"""Wakes a thread of ours from anywhere, a signal handler or the training thread included."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable


class Wakeup:
    """For one waiting thread. Rings that come before it waits count as one."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[object] = queue.SimpleQueue()
        #: Takes a reason, or None. It is a C function that never blocks, so nothing interrupts it.
        self.ring = self._rings.put

    def wait(
        self, seconds: float | None = None, matters: Callable[[object], bool] = lambda reason: True
    ) -> bool:
        """Says whether it rang for a reason that matters."""
        end = None if seconds is None else time.monotonic() + seconds
        # Before Python 3.13, a timed `get` can wait for ever when its time runs out just as it
        # begins, unless a `get` has found the queue empty since the last `put`.
        while not any(map(matters, self._clear())):
            left = None if end is None else end - time.monotonic()
            if left is not None and left <= 0:
                return False
            with contextlib.suppress(queue.Empty):
                if matters(self._rings.get(timeout=left)):
                    break
        return True

    def _clear(self) -> set[object]:
        reasons = set()
        with contextlib.suppress(queue.Empty):
            while True:
                reasons.add(self._rings.get_nowait())
        return reasons
