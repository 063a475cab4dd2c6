"""The base of every thread that the library starts."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

#: The name of every thread of the library begins with this.
THREAD_PREFIX = "recorders-"

#: A thread raises these against itself. Blocking them would keep a crash from being reported.
_FAULT_SIGNALS = {
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGSYS,
    signal.SIGTRAP,
}
_BLOCKED_SIGNALS = signal.valid_signals() - _FAULT_SIGNALS


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Blocks signals on this thread, so that the threads started inside inherit the block.

    The kernel hands a process's signal to any thread that accepts it. If one of ours did, a job
    that blocks SIGTERM while it saves a checkpoint would be killed all the same.
    """
    # Read first: the call that blocks also runs pending handlers, and one of them may raise.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)
        yield
    finally:
        # The wrapper in `signal` would take a millisecond to turn its result into enum members.
        _signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def is_our_thread(thread: threading.Thread) -> bool:
    """Says whether the library started the thread."""
    return thread.name.startswith(THREAD_PREFIX)


class BackgroundThread(threading.Thread):
    """A daemon thread named `recorders-NAME` that receives no signals.

    Give it a `target`, or subclass it and override `run`.
    """

    def __init__(self, name: str, target: Callable[[], object] | None = None) -> None:
        super().__init__(target=target, name=THREAD_PREFIX + name, daemon=True)

    def start(self) -> None:
        """Starts the thread. Raises RuntimeError if the process may start no more threads."""
        with signals_blocked():
            super().start()

    def try_start(self) -> bool:
        """Starts the thread, and returns False if the process may start no more threads."""
        try:
            self.start()
        except RuntimeError:
            return False
        return True

    def join(self, timeout: float | None = None) -> None:
        """Waits for the thread to end. A thread that never started counts as ended."""
        if self.ident is not None:
            super().join(None if timeout is None else min(timeout, threading.TIMEOUT_MAX))

    def join_until(self, deadline: float) -> bool:
        """Waits until a `time.monotonic()` at most, and says whether the thread has ended."""
        self.join(max(0.0, deadline - time.monotonic()))
        return not self.is_alive()
