"""Saves the stacks, and may end the process, when native code keeps the GIL for too long.

faulthandler's own timer follows the wall clock, and so goes off after every suspension. This one
counts only time in which the process could run. If no Python thread has reset it in all that time,
one call has held the GIL throughout. That call may return at any moment: see `gil_dump`.

No Python code can run by then, so the countdown is a list of C calls (see `native_calls`). There
are two lists: a reset loads the idle one, and tells the running one to jump to it.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import select
import threading
import time

from recorders._threads import BackgroundThread
from recorders.capture.gil_dump import Dump, StackWriter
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
_ERRNO_BYTES = ctypes.sizeof(ctypes.c_int)


class _PollFd(ctypes.Structure):
    _fields_ = (("fd", ctypes.c_int), ("events", ctypes.c_short), ("revents", ctypes.c_short))


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class _Stage:
    """Waits, and then a dump."""

    def __init__(self, memory: NativeMemory, seconds: float, dump: Dump) -> None:
        wait_seconds = min(max(0.0, seconds) * (1 + _SLACK) / _WAITS, _LONGEST_WAIT_SECONDS)
        wait = memory.new(_Timespec)
        wait.seconds, wait.nanoseconds = divmod(round(wait_seconds * 1e9), 10**9)
        self.wait_address = ctypes.addressof(wait)
        self.dump = dump


def _heading(limit_seconds: float) -> bytes:
    """Returns faulthandler's own heading, by which readers know a dump."""
    minutes, rest = divmod(min(limit_seconds * (1 + _SLACK), _LONGEST_WAIT_SECONDS), 60)
    return f"Timeout ({minutes // 60:.0f}:{minutes % 60:02.0f}:{rest:09.6f})!\n".encode()


class _Countdown:
    """One of the two lists of calls, with what ends its waits."""

    def __init__(self, memory: NativeMemory, number: int) -> None:
        self.number = number
        self.calls = CallList(memory, _MAX_CALLS)
        self.stages: list[_Stage] = []
        self.cancelled = memory.new(ctypes.c_size_t)
        self.poll = memory.new(_PollFd)
        self.poll.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.poll.events = select.POLLIN

    def wait(self, timeout_address: int) -> Call:
        return ("ppoll", ctypes.addressof(self.poll), 1, timeout_address, 0)


class GilTimer(BackgroundThread):
    """The timer and its thread."""

    def __init__(self, dump_seconds: float, abort_seconds: float | None) -> None:
        """Raises OSError if there is no descriptor or signal to spare.

        Args:
            dump_seconds: How long the GIL may be held before the stacks are saved.
            abort_seconds: How long before the process is ended, or None for never.
        """
        super().__init__("gil-timer")
        self._reset_interval_seconds = dump_seconds * _SLACK
        self._writer = StackWriter()
        self._lock = threading.Lock()
        self._has_lost_descriptors = False
        self._memory = NativeMemory()
        self._countdowns: list[_Countdown] = []
        try:
            #: A dump sets it to 1.
            self._dumped = self._memory.shared_byte()
            for number in (1, 2):
                self._countdowns.append(_Countdown(self._memory, number))
        except OSError:
            self._release()
            raise
        self._current = self._countdowns[0]
        self._home = self._memory.new_contexts(1)[0]
        #: The C calls write the number of the running countdown.
        self._running = self._memory.new(ctypes.c_ubyte)
        self._stopping = self._memory.new(ctypes.c_size_t)
        #: They copy `errno` and `revents` here, which are 0 after waits that ran their full time.
        self._wait_error = self._memory.new(ctypes.c_size_t)
        self._wait_events = self._memory.new(ctypes.c_size_t)
        self._errno_address = 0
        self._aborts = abort_seconds is not None
        limits = [dump_seconds] if abort_seconds is None else [dump_seconds, abort_seconds]
        for countdown in self._countdowns:
            for earlier, limit in itertools.pairwise([0.0, *limits]):
                dump = Dump(self._memory, self._writer, _heading(limit), self._dumped)
                countdown.stages.append(_Stage(self._memory, limit - earlier, dump))
        self.is_armed = True
        #: The file for the stacks and whether to count down, as last loaded.
        self._loaded: tuple[int, bool] | None = None
        self._loaded_at = 0.0
        self._has_resumed = False

    def write_to(self, descriptor: int) -> None:
        """Sets the file for the stacks. It must stay open until `stop`."""
        with self._lock:
            if self._countdowns and not self._stopping.value:
                self._writer.write_to(descriptor)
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
        except OSError:
            self._give_up()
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
        if self._loaded != (self._writer.descriptor, self.is_armed):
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
        countdown.poll.revents = 0
        leave_if_told = [
            countdown.calls.jump_if(self._stopping, self._home),
            countdown.calls.jump_if(countdown.cancelled, self._other(countdown).calls.start),
        ]
        is_armed = self.is_armed
        calls: list[Call] = [("memset", ctypes.addressof(self._running), countdown.number, 1)]
        if is_armed:
            for stage in countdown.stages:
                calls.append(("memset", self._errno_address, 0, _ERRNO_BYTES))
                calls += [countdown.wait(stage.wait_address)] * _WAITS
                calls += leave_if_told
                calls += self._leave_if_cut_short(countdown)
                calls += stage.dump.prepare()
            if self._aborts:
                calls += leave_if_told
                calls.append(("_exit", GIL_ABORT_STATUS))
        calls.append(countdown.wait(0))
        calls += leave_if_told
        countdown.calls.load(calls, then=self._home)
        self._current = countdown
        self._loaded = (self._writer.descriptor, is_armed)
        self._loaded_at = time.monotonic()

    def _leave_if_cut_short(self, countdown: _Countdown) -> list[Call]:
        """Returns calls that go back to Python unless every wait has run its full time.

        `setuid` and its relatives interrupt every thread, with a signal that cannot be blocked.
        """
        revents = ctypes.addressof(countdown.poll) + _PollFd.revents.offset
        return [
            ("memcpy", ctypes.addressof(self._wait_error), self._errno_address, _ERRNO_BYTES),
            ("memcpy", ctypes.addressof(self._wait_events), revents, _PollFd.revents.size),
            countdown.calls.jump_if(self._wait_error, self._home),
            countdown.calls.jump_if(self._wait_events, self._home),
        ]

    def _give_up(self) -> None:
        """Stops because the job has closed our descriptors. Their numbers may be its own now."""
        self._has_lost_descriptors = True
        self._stopping.value = 1

    def run(self) -> None:
        self._errno_address = self._memory.errno_address()
        while self._reload():
            self._current.calls.run(self._home)

    def _reload(self) -> bool:
        """Starts the countdown anew, or gives everything back and returns False."""
        with self._lock:
            self._running.value = 0
            if self._current.poll.revents and not self._stopping.value:
                self._give_up()
            if not self._stopping.value:
                try:
                    self._load(self._current)
                    return True
                except OSError:
                    self._give_up()
            self._release()
            return False

    def stop(self) -> None:
        """Cancels the timer at once. Its thread then gives back what the timer holds."""
        with self._lock:
            if not self._countdowns or self._stopping.value:
                return
            self._stopping.value = 1
            try:
                for countdown in self._countdowns:
                    os.eventfd_write(countdown.poll.fd, 1)
            except OSError:
                self._give_up()
            if self.ident is None:
                self._release()

    def forget_in_child(self) -> None:
        """Lets go of a forked child's copy, which has no thread."""
        self._lock = threading.Lock()
        self._release()

    def _release(self) -> None:
        self._writer.release()
        while self._countdowns:
            descriptor = self._countdowns.pop().poll.fd
            if not self._has_lost_descriptors:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        self._memory.free()
