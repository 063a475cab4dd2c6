"""Saves the stacks, and may end the process, when native code keeps the GIL for too long.

Reading the stack of a running thread can crash the process. faulthandler's own timer does that
after every suspension, because it follows the wall clock. This timer counts only time in which the
process could run. If no Python thread has reset it in all that time, one call has held the GIL
throughout, and so no thread's Python stack is changing.

No Python code can run by then, so the countdown is a list of C calls (see `native_calls`). There
are two lists: a reset loads the idle one, and tells the running one to jump to it.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import select
import signal
import threading
import time
from dataclasses import dataclass

from recorders._threads import BackgroundThread
from recorders.capture.native_calls import Call, CallList, NativeMemory

#: The status of a process that this timer ends, as of one that faulthandler's timer ends.
GIL_ABORT_STATUS = 1
#: A countdown is this many waits. Linux does not count a suspension against a wait, and where a
#: freeze is counted, as in a paused virtual machine, it uses up only one of them.
_WAITS = 8
_MAX_CALLS = 2 * _WAITS + 32
_LONGEST_WAIT_SECONDS = 1e8
#: The timer is reset once this share of its time has passed, and is set longer by as much.
_SLACK = 0.25
_SIGSET_BYTES = 128
_SIGACTION_BYTES = 256
_HEADING_BYTES = 64


class _PollFd(ctypes.Structure):
    _fields_ = (("fd", ctypes.c_int), ("events", ctypes.c_short), ("revents", ctypes.c_short))


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


@dataclass(frozen=True)
class _Stage:
    """Waits, and then a dump that begins with the heading."""

    wait_address: int
    heading_address: int
    heading_bytes: int


class _Countdown:
    """One of the two lists of calls, with what ends its waits."""

    def __init__(self, memory: NativeMemory, number: int) -> None:
        self.number = number
        self.calls = CallList(memory, _MAX_CALLS)
        self.cancelled = memory.new(ctypes.c_size_t)
        self.poll = memory.new(_PollFd)
        self.poll.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.poll.events = select.POLLIN

    def wait(self, timeout_address: int) -> Call:
        return ("ppoll", ctypes.addressof(self.poll), 1, timeout_address, 0)


def _unused_signal() -> int:
    """Returns a real-time signal that has no handler, in Python or in native code."""
    taken = 0
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith((b"SigCgt:", b"SigIgn:")):
                taken |= int(line.split()[1], 16)
    # Runtimes and debuggers take theirs from either end.
    for number in range(signal.SIGRTMAX - 8, signal.SIGRTMIN + 8, -1):
        if not taken >> (number - 1) & 1 and signal.getsignal(number) == signal.SIG_DFL:
            return number
    raise OSError("no real-time signal is free")


class GilTimer(BackgroundThread):
    """The timer and its thread. Only that thread ever gets the signal that makes the dump."""

    def __init__(self, dump_seconds: float, abort_seconds: float | None) -> None:
        """Raises OSError if there is no descriptor or signal to spare.

        Args:
            dump_seconds: How long the GIL may be held before the stacks are saved.
            abort_seconds: How long before the process is ended, or None for never.
        """
        super().__init__("gil-timer")
        self._reset_interval_seconds = dump_seconds * _SLACK
        self._signal = _unused_signal()
        self._lock = threading.Lock()
        self._is_registered = False
        self._memory = NativeMemory()
        self._countdowns: list[_Countdown] = []
        try:
            for number in (1, 2):
                self._countdowns.append(_Countdown(self._memory, number))
        except OSError:
            self._release()
            raise
        self._current = self._countdowns[0]
        self._home = self._memory.new_contexts(1)[0]
        #: The C calls write the number of the running countdown, and 1 after a dump.
        self._running = self._memory.new(ctypes.c_ubyte)
        self._dumped = self._memory.new(ctypes.c_ubyte)
        self._stopping = self._memory.new(ctypes.c_size_t)
        self._signal_set = self._memory.allocate(_SIGSET_BYTES)
        self._memory.libc.sigaddset(ctypes.c_void_p(self._signal_set), self._signal)
        self._our_action = self._memory.allocate(_SIGACTION_BYTES)
        self._displaced_action = self._memory.allocate(_SIGACTION_BYTES)
        self._stages = [self._new_stage(dump_seconds, dump_seconds)]
        self._aborts = abort_seconds is not None
        if abort_seconds is not None:
            self._stages.append(self._new_stage(abort_seconds - dump_seconds, abort_seconds))
        #: The file for the stacks and whether to count down: as wanted, and as last loaded.
        self._descriptor = -1
        self.is_armed = True
        self._loaded: tuple[int, bool] | None = None
        self._loaded_at = 0.0
        self._has_resumed = False

    def _new_stage(self, seconds: float, total_seconds: float) -> _Stage:
        wait_seconds = min(max(0.0, seconds) * (1 + _SLACK) / _WAITS, _LONGEST_WAIT_SECONDS)
        wait = self._memory.new(_Timespec)
        wait.seconds, wait.nanoseconds = divmod(round(wait_seconds * 1e9), 10**9)
        # Readers know a dump by faulthandler's own heading.
        minutes, rest = divmod(min(total_seconds * (1 + _SLACK), _LONGEST_WAIT_SECONDS), 60)
        heading = f"Timeout ({minutes // 60:.0f}:{minutes % 60:02.0f}:{rest:09.6f})!\n".encode()
        address = self._memory.allocate(_HEADING_BYTES)
        ctypes.memmove(address, heading, len(heading))
        return _Stage(ctypes.addressof(wait), address, len(heading))

    def write_to(self, descriptor: int) -> None:
        """Sets the file for the stacks. It must stay open until `stop`."""
        with self._lock:
            if self._countdowns and not self._stopping.value:
                faulthandler.register(self._signal, descriptor, all_threads=True)
                self._memory.libc.sigaction(self._signal, None, ctypes.c_void_p(self._our_action))
                self._is_registered = True
                self._descriptor = descriptor
        self.reset()

    def wait_until_running(self, seconds: float) -> None:
        """Waits for the first countdown, since the caller may be about to keep the GIL."""
        deadline = time.monotonic() + seconds
        while self.is_alive() and time.monotonic() < deadline:
            with self._lock:
                if not self._countdowns or self._running.value:
                    return
            time.sleep(0.0005)

    def reset(self) -> None:
        """Says that Python runs. It never waits. Call it only from a thread of ours."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if self._is_reset_due():
                self._switch_countdowns()
        finally:
            self._lock.release()

    def take_resumed(self) -> bool:
        """Says, once for each dump, that Python has run since."""
        has_resumed = self._has_resumed
        if has_resumed:
            self._has_resumed = False
        return has_resumed

    def _is_reset_due(self) -> bool:
        # Until the current countdown says that it runs, the other one may still be in use.
        if not self._countdowns or self._running.value != self._current.number:
            return False
        if self._loaded != (self._descriptor, self.is_armed):
            return True
        return time.monotonic() - self._loaded_at >= self._reset_interval_seconds

    def _other(self, countdown: _Countdown) -> _Countdown:
        return next(other for other in self._countdowns if other is not countdown)

    def _switch_countdowns(self) -> None:
        if self._stopping.value:
            return
        previous = self._current
        self._load(self._other(previous))
        previous.cancelled.value = 1
        os.eventfd_write(previous.poll.fd, 1)
        if self._dumped.value:
            self._dumped.value = 0
            self._has_resumed = True

    def _load(self, countdown: _Countdown) -> None:
        """Makes an idle countdown the current one."""
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(countdown.poll.fd)
        countdown.cancelled.value = 0
        leave_if_told = [
            countdown.calls.jump_if(self._stopping, self._home),
            countdown.calls.jump_if(countdown.cancelled, self._other(countdown).calls.start),
        ]
        is_armed = self.is_armed
        calls: list[Call] = [("memset", ctypes.addressof(self._running), countdown.number, 1)]
        if is_armed:
            for stage in self._stages:
                calls += [countdown.wait(stage.wait_address)] * _WAITS
                calls += leave_if_told
                calls += self._dump_calls(stage)
            if self._aborts:
                calls.append(("_exit", GIL_ABORT_STATUS))
        calls.append(countdown.wait(0))
        calls += leave_if_told
        countdown.calls.load(calls, then=self._home)
        self._current = countdown
        self._loaded = (self._descriptor, is_armed)
        self._loaded_at = time.monotonic()

    def _dump_calls(self, stage: _Stage) -> list[Call]:
        if self._descriptor < 0:
            return []
        return [
            ("write", self._descriptor, stage.heading_address, stage.heading_bytes),
            # Anyone may have reset the signal since, as Lightning does to all of them after `fit`,
            # and its default action would kill the process.
            ("sigaction", self._signal, self._our_action, self._displaced_action),
            ("raise", self._signal),
            # faulthandler's handler runs here. The next call blocks the signal again.
            ("pthread_sigmask", signal.SIG_UNBLOCK, self._signal_set, 0),
            ("sigaction", self._signal, self._displaced_action, 0),
            ("memset", ctypes.addressof(self._dumped), 1, 1),
        ]

    def _is_signal_taken(self) -> bool:
        """Says whether the user has since set a handler for our signal."""
        return signal.getsignal(self._signal) != signal.SIG_DFL

    def run(self) -> None:
        # The calls come back before `stop` only if the endless wait is interrupted, as by setuid.
        while True:
            with self._lock:
                self._running.value = 0
                if self._stopping.value:
                    self._release()
                    return
                countdown = self._current
                self._load(countdown)
            countdown.calls.run(self._home)

    def stop(self) -> None:
        """Cancels the timer at once. Its thread then gives back what the timer holds."""
        with self._lock:
            if not self._countdowns:
                return
            self._stopping.value = 1
            for countdown in self._countdowns:
                os.eventfd_write(countdown.poll.fd, 1)
            if self.ident is None:
                self._release()

    def forget_in_child(self) -> None:
        """Lets go of a forked child's copy, which has no thread."""
        self._lock = threading.Lock()
        self._release()

    def _release(self) -> None:
        if self._is_registered and not self._is_signal_taken():
            self._is_registered = False
            faulthandler.unregister(self._signal)
        while self._countdowns:
            os.close(self._countdowns.pop().poll.fd)
        self._memory.free()
