"""Threads for work that is usually quick, but may take minutes or never return."""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections.abc import Callable

from recorders._threads import BackgroundThread

#: A task that has run for this long no longer keeps the next ones waiting.
_OVERDUE_SECONDS = 1.0
#: Threads beyond this many are added only while the others wait, as on a stalled mount. More
#: threads that compute would only take more memory.
_MAX_COMPUTING_THREADS = 4
_MAX_THREADS = 256
_RECHECK_SECONDS = 3.0
#: Below this share of a core, the threads count as waiting. A busy machine still gives more.
_IDLE_SHARE = 0.03


class Workers:
    """Runs tasks on a few threads, and on more while those are held up.

    Args:
        name: The name of the threads.
        at_once: How many quick tasks run at a time.
    """

    def __init__(self, name: str, at_once: int = 1) -> None:
        self._name = name
        self._at_once = at_once
        self._tasks: queue.PriorityQueue[tuple[int, int, Callable[[], object]]]
        self._tasks = queue.PriorityQueue()
        self._lock = threading.Lock()
        self._serials = itertools.count()
        #: By thread, the `time.monotonic()` at which it took its present task.
        self._began: dict[threading.Thread, float] = {}
        #: The wall and CPU clocks since which the threads' use of the CPU is judged.
        self._last_clocks = (time.monotonic(), time.process_time())

    @property
    def is_idle(self) -> bool:
        """Whether every task has ended."""
        return self._tasks.empty() and not self._began

    @property
    def has_room(self) -> bool:
        """Whether a new task would not have to wait for a quick one."""
        return self._tasks.empty() and self._prompt_threads() < self._at_once

    def submit(self, task: Callable[[], object], priority: int = 0) -> None:
        """Queues a task, which must not raise. A lower `priority` runs first."""
        self._tasks.put((priority, next(self._serials), task))

    def start_threads(self) -> None:
        """Starts the threads that the queue needs now. Call it several times a second."""
        wanted = self._at_once - self._prompt_threads()
        if wanted <= 0:
            return
        then, cpu_then = self._last_clocks
        now = time.monotonic()
        limit = self._at_once + _MAX_COMPUTING_THREADS
        is_stuck = now - then >= _OVERDUE_SECONDS
        if is_stuck and time.process_time() - cpu_then < _IDLE_SHARE * (now - then):
            # Where many tasks hang, as on one mount, doubling gets past them in a few steps.
            wanted = max(wanted, len(self._began))
            limit = _MAX_THREADS
        elif len(self._began) >= limit and now - then >= _RECHECK_SECONDS:
            self._last_clocks = (now, time.process_time())
        for _ in range(min(wanted, self._tasks.qsize(), limit - len(self._began))):
            thread = BackgroundThread(self._name, self._work)
            self._began[thread] = now
            if not thread.try_start():
                del self._began[thread]

    def cancel(self) -> None:
        """Drops the tasks that have not begun."""
        while self._take():
            pass

    def _prompt_threads(self) -> int:
        now = time.monotonic()
        return sum(now - began < _OVERDUE_SECONDS for began in self._began.copy().values())

    def _take(self) -> Callable[[], object] | None:
        try:
            return self._tasks.get_nowait()[-1]
        except queue.Empty:
            return None

    def _work(self) -> None:
        thread = threading.current_thread()
        try:
            while task := self._take():
                self._began[thread] = time.monotonic()
                self._last_clocks = (time.monotonic(), time.process_time())
                task()
                # Threads that were added for a hold-up end with it, since they fight for the GIL.
                with self._lock:
                    self._began[thread] = time.monotonic()
                    if self._prompt_threads() > self._at_once:
                        del self._began[thread]
                        return
        finally:
            self._began.pop(thread, None)
