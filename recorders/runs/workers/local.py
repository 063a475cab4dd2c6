"""Workers on this host.

They are new interpreters that import only us. Those of `multiprocessing` would run the caller's
main module again, or inherit its threads' locks, and one that is killed would break the whole pool.
"""

from __future__ import annotations

import contextlib
import gc
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from recorders.runs.workers.base import Item, Result
from recorders.samplers.cgroup import Cgroups

#: Workers start once the work has taken this long, if they are likely to save as much.
START_AFTER_SECONDS = 1.0
#: They must also save this share of the time, since the estimate is rough and they take memory.
_LEAST_SAVED_SHARE = 0.25
#: What it costs to send back one process's reader, in a worker and here. A run's facts cost less.
_PICKLE_SECONDS = 0.001
_UNPICKLE_SECONDS = 0.0005
#: Beyond this many, the process that gathers their results cannot keep up.
_MAX_WORKERS = 16
#: A worker is started only for each of these that is free.
_BYTES_PER_WORKER = 256 << 20
#: Reading makes millions of objects that last. At Python's own threshold, a third of its time goes
#: to collections that free nothing.
GC_THRESHOLD = 100_000
_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
)


def usable_cpus(cgroups: Cgroups | None = None) -> int:
    """Return how many workers this process's CPU affinity, CPU quota and free memory allow."""
    cgroups = cgroups or Cgroups()
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [_MAX_WORKERS, len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    if quota := cgroups.cpu_quota():
        limits.append(math.floor(quota))
    if memory := cgroups.memory():
        limits.append((memory.limit_bytes - memory.used_bytes) // _BYTES_PER_WORKER)
    return max(1, min(limits))


class LocalWorkers:
    """Processes of this host, which end with this one."""

    is_remote = False

    def __init__(self, count: int | None = None) -> None:
        """Take the most that may be started. By default, that is what `usable_cpus` says."""
        self._count = count
        self._processes: dict[Any, subprocess.Popen[bytes]] = {}

    def is_worthwhile(self, seconds: float, done: int, left: int) -> bool:
        """See `Workers.is_worthwhile`."""
        if not done or seconds < START_AFTER_SECONDS:
            return False
        self._count = self._count or usable_cpus()
        alone_seconds = seconds / done
        shared_seconds = (alone_seconds + _PICKLE_SECONDS) / min(self._count, left)
        saved_seconds = left * (alone_seconds - shared_seconds - _UNPICKLE_SECONDS)
        return saved_seconds >= max(START_AFTER_SECONDS, _LEAST_SAVED_SHARE * left * alone_seconds)

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        """See `Workers.map`."""
        self._count = self._count or usable_cpus()
        # At a limit on processes or descriptors, those that did start do the work.
        with contextlib.suppress(OSError):
            while len(self._processes) < min(self._count, len(items)):
                self._start()
        waiting = enumerate(items)
        busy: dict[Any, int] = {}

        def give_work(connection: Any) -> None:
            if following := next(waiting, None):
                busy[connection] = following[0]
                # A worker that has died is noticed when its reply is due.
                with contextlib.suppress(OSError):
                    connection.send((function, following[1]))

        try:
            for connection in self._processes:
                give_work(connection)
            while busy:
                ready: Any = wait(list(busy))[0]
                try:
                    result = ready.recv()
                except (EOFError, OSError):
                    del busy[ready]
                    self._stop(ready)
                    continue
                index = busy.pop(ready)
                give_work(ready)
                yield index, result
        finally:
            # Their replies would be taken for those of the next call.
            for connection in busy:
                self._stop(connection)

    def close(self) -> None:
        """End the processes at once. They write nothing that could be left half done."""
        for connection in list(self._processes):
            self._stop(connection)

    def _start(self) -> None:
        ours, theirs = Pipe()
        with theirs:
            self._processes[ours] = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                # What fails there is done again here, and reported once.
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                # Ctrl-C then reaches only this process, which ends them.
                start_new_session=True,
            )

    def _stop(self, connection: Any) -> None:
        if process := self._processes.pop(connection, None):
            with connection, process:
                process.kill()


def serve(descriptor: int) -> None:
    """Call the functions that arrive on a connection, and send back their results."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.set_threshold(GC_THRESHOLD)
    connection: Any = Connection(descriptor)
    while True:
        function, item = connection.recv()
        connection.send(function(item))


def _exit_with_parent() -> None:
    """Wait for the end of standard input, which the kernel closes however the parent dies."""
    os.read(0, 1)
    os._exit(1)
