"""Wakes a thread of ours from anywhere, a signal handler or the training thread included."""

from __future__ import annotations

import contextlib
import queue


class Bell:
    """For one waiting thread. Rings that come before it waits count as one."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()
        #: Takes None. It is a C function that never blocks, so nothing can interrupt it.
        self.ring = self._rings.put

    def wait(self, seconds: float | None = None) -> bool:
        """Says whether it rang."""
        # On Python 3.10, a timed `get` can wait for ever when its time runs out just as it
        # begins, unless a `get` has found the queue empty since the last `put`.
        rang = self._clear()
        if not rang and (seconds is None or seconds > 0):
            with contextlib.suppress(queue.Empty):
                self._rings.get(timeout=seconds)
                rang = True
        return rang

    def _clear(self) -> bool:
        rang = False
        with contextlib.suppress(queue.Empty):
            while True:
                self._rings.get_nowait()
                rang = True
        return rang
