"""Saves the stacks of all threads: on request, on a fatal signal, and when the GIL is stuck."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
import threading
import time
from types import FrameType

from recorders._encoding import clip
from recorders._threads import THREAD_PREFIX
from recorders.analysis.diagnosis.phrases import RESUMED

_DEPTH = 60
#: The timer is put back once this share of its time has passed, and is set longer by as much.
_SLACK = 0.25


def all_stacks() -> str:
    """In faulthandler's layout, the main thread first, without our own threads."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    lines = []
    for ident, top in sorted(sys._current_frames().items(), key=lambda item: item[0] != main):
        if names.get(ident, "").startswith(THREAD_PREFIX):
            continue
        lines.append(f"Thread {ident:#018x} [{names.get(ident, '')}] (most recent call first):")
        frame: FrameType | None = top
        for _ in range(_DEPTH):
            if frame:
                code = frame.f_code
                lines.append(
                    f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}'
                )
                frame = frame.f_back
        lines.append("")
    return clip("\n".join(lines), 24000)


class Dumper:
    """Points faulthandler at a file, and keeps its timer from running out while Python runs.

    The timer is a C thread, so it fires even when native code holds the GIL and no thread of ours
    can run.
    """

    def __init__(self, seconds: float, *, then_exit: bool, take_over: bool) -> None:
        self._seconds, self._then_exit, self._take_over = seconds, then_exit, take_over
        self._descriptor, self._path = -1, ""
        self._enabled = self._closed = False
        self._was_enabled = self._fired = False
        self._armed_at: float | None = None
        #: Held across a fork: a child that inherits the timer without its thread hangs at exit.
        self._lock = threading.RLock()

    def open(self, path: str, mode: int) -> None:
        """May block, and raise OSError."""
        if self._descriptor >= 0:
            return
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, mode)
        with self._lock:
            self._descriptor, self._path = descriptor, path
            # There is one destination, and the user's own would go silent.
            if not self._closed and (self._take_over or not faulthandler.is_enabled()):
                self._was_enabled = faulthandler.is_enabled()
                faulthandler.enable(descriptor)
                self._enabled = True
        self.postpone()

    def postpone(self) -> None:
        with self._lock:
            # Each arming starts a thread, so not at every drain.
            if (
                self._armed_at is None
                or time.monotonic() - self._armed_at >= self._seconds * _SLACK
            ):
                self._arm()
            fired, self._fired = self._fired, False
        if fired:
            # Otherwise a reader would take the dump for where a later death happened.
            with contextlib.suppress(OSError):
                os.write(self._descriptor, RESUMED.encode())

    def _arm(self) -> None:
        if self._descriptor >= 0 and not self._closed:
            self._disarm()
            faulthandler.dump_traceback_later(
                self._seconds * (1 + _SLACK), file=self._descriptor, exit=self._then_exit
            )
            self._armed_at = time.monotonic()

    def before_fork(self) -> None:
        self._lock.acquire()
        self._disarm()

    def after_fork(self) -> None:
        """In the parent."""
        # At once: what hangs holding the GIL often does so just after starting its workers.
        with contextlib.suppress(RuntimeError):
            self._arm()
        with contextlib.suppress(RuntimeError):
            self._lock.release()

    def _disarm(self) -> None:
        if self._armed_at is not None:
            faulthandler.cancel_dump_traceback_later()
            # The timer began a moment before that time was read.
            self._fired |= time.monotonic() - self._armed_at > self._seconds * (1 + 0.9 * _SLACK)
            self._armed_at = None

    def stop(self, *, forked: bool = False) -> None:
        """Gives faulthandler back. It does no I/O."""
        with contextlib.nullcontext() if forked else self._lock:
            self._closed = True
            self._disarm()
            if self._enabled:
                self._enabled = False
                faulthandler.disable()
                if self._was_enabled:
                    faulthandler.enable(2)

    def remove_if_empty(self) -> None:
        """After `stop`. May block."""
        if self._descriptor >= 0:
            descriptor, self._descriptor = self._descriptor, -1
            with contextlib.suppress(OSError):
                if not os.fstat(descriptor).st_size:
                    os.unlink(self._path)
            os.close(descriptor)
