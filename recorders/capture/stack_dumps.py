"""Saves the stacks of all threads: on request, on a fatal signal, and when the GIL is stuck."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from types import FrameType

from recorders._encoding import clip
from recorders._threads import THREAD_PREFIX
from recorders.analysis.diagnosis.phrases import RESUMED
from recorders.capture import native_calls
from recorders.capture.fatal_signals import FatalSignalHook
from recorders.capture.gil_timer import GilTimer

MAX_STACKS_BYTES = 24000
_MAX_FRAMES = 60
_TIMER_START_SECONDS = 0.25


def all_stacks(first_thread: int | None, max_bytes: int = MAX_STACKS_BYTES) -> str:
    """Returns the stacks in faulthandler's layout, without our own threads'.

    The caller holds the GIL, so no stack changes while it is read.

    Args:
        first_thread: The `threading.get_ident()` of the thread to put first.
        max_bytes: Where to cut the text.
    """
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    lines = []
    for ident in sorted(frames, key=lambda ident: ident != first_thread):
        name = names.get(ident, "")
        if name.startswith(THREAD_PREFIX):
            continue
        lines.append(f"Thread {ident:#018x} [{name}] (most recent call first):")
        frame: FrameType | None = frames[ident]
        for _ in range(_MAX_FRAMES):
            if frame is None:
                break
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}')
            frame = frame.f_back
        lines.append("")
    return clip("\n".join(lines), max_bytes)


def code_position(thread: threading.Thread) -> list[tuple[int, int]]:
    """Returns the code and instruction of each of the thread's frames, to see whether it moves."""
    position = []
    frame = sys._current_frames().get(thread.ident or 0)
    while frame:
        position.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return position


class StackFile:
    """The file that gets the stacks when no Python code can run."""

    def __init__(
        self, dump_seconds: float, abort_seconds: float | None, *, take_faulthandler: bool
    ) -> None:
        """The two times are the `GilTimer`'s, and `take_faulthandler` is the config key."""
        self._fatal_signals = FatalSignalHook(takes_over=take_faulthandler)
        self._lock = threading.RLock()
        self._descriptor = -1
        self._path = ""
        self._is_stopped = False
        self.timer: GilTimer | None = None
        if native_calls.is_supported():
            with contextlib.suppress(OSError, AttributeError):
                self.timer = GilTimer(dump_seconds, abort_seconds)

    def open(self, path: str, mode: int) -> None:
        """Creates the file, unless that has been done. May block, and raise OSError."""
        if self._descriptor >= 0:
            return
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, mode)
        with self._lock:
            self._descriptor = descriptor
            self._path = path
            if self._is_stopped:
                return
            self._fatal_signals.install(descriptor)
            if self.timer:
                self.timer.write_to(descriptor)

    def start_timer(self) -> bool:
        """Starts the timer's thread, and returns False if the process may start no more."""
        if not self.timer:
            return True
        has_started = self.timer.try_start()
        self.timer.wait_until_running(_TIMER_START_SECONDS)
        return has_started

    def reset_timer(self) -> None:
        """Says that Python runs. It never waits."""
        if self.timer:
            self.timer.reset()

    def arm_timer(self, is_armed: bool) -> None:
        if self.timer:
            self.timer.is_armed = is_armed

    def mark_resumed(self) -> None:
        """Keeps a reader from taking the latest dump for where a later death was. May block."""
        if self.timer and self.timer.take_resumed():
            os.write(self._descriptor, RESUMED.encode())

    def stop(self) -> None:
        """Stops the timer and gives faulthandler back. It does no I/O."""
        with self._lock:
            self._is_stopped = True
            if self.timer:
                self.timer.stop()
            self._fatal_signals.remove()

    def forget_in_child(self) -> None:
        """Lets go of a forked child's copy, without taking a lock that it may have inherited."""
        if self.timer:
            self.timer.forget_in_child()
        self._fatal_signals.remove()

    def close(self) -> None:
        """Closes the file after `stop`, and removes it if it is empty. May block."""
        descriptor = self._descriptor
        if descriptor < 0:
            return
        with contextlib.suppress(OSError):
            self.mark_resumed()
            if not os.fstat(descriptor).st_size:
                os.unlink(self._path)
        self._descriptor = -1
        os.close(descriptor)
