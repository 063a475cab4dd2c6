"""Reads tensors away from the training thread, so that the loop never waits for a device."""

from __future__ import annotations

import contextlib
import math
import numbers
import queue
import threading
import time
from collections import Counter, deque
from typing import Any, NamedTuple

from recorders._encoding import LateValue
from recorders._threads import BackgroundThread
from recorders._threads.wakeup import Wakeup
from recorders.capture import process_info
from recorders.capture.stack_dumps import code_position

#: The event's time, thread and step, and the value's name.
_Key = tuple[int, int, int, str]
_MAX_WAITING = 8192
#: A thread that has changed a tensor counts the change within this much of its own CPU time.
_VERSION_LAG_SECONDS = 0.1
_VERSION_POLL_SECONDS = 0.001
_VERSION_WAIT_SECONDS = 5.0
#: In a long batch, the values read so far are checked this often.
_CHECK_INTERVAL_SECONDS = 0.05


class _Held(NamedTuple):
    key: _Key
    value: Any
    version: object
    thread: threading.Thread


def number_or_none(value: Any) -> float | None:
    """Returns the value as a float, if it is on the host and reading it cannot wait."""
    try:
        if isinstance(value, int | float | numbers.Real):
            return float(value)
        # NumPy's arrays are changed in place too often to read later. Decimal is no `Real`.
        if type(value).__module__ in ("numpy", "decimal") and getattr(value, "size", 1) == 1:
            return float(value.item() if hasattr(value, "item") else value)
    except Exception:
        pass
    return None


def _version(value: Any) -> object:
    """PyTorch counts a tensor's changes in place, except in inference mode."""
    try:
        return value._version
    except Exception:
        return None


def _wait_for_current_call(thread: threading.Thread) -> bool:
    """Waits until the thread is past any change that it is making, and says whether it is."""
    deadline = time.monotonic() + _VERSION_WAIT_SECONDS
    position = code_position(thread)
    goal_seconds = math.inf
    while cpu_seconds := process_info.running_thread_cpu_seconds(thread.native_id or 0):
        goal_seconds = min(goal_seconds, cpu_seconds + _VERSION_LAG_SECONDS)
        if cpu_seconds >= goal_seconds or code_position(thread) != position:
            break
        if time.monotonic() > deadline:
            return False
        time.sleep(_VERSION_POLL_SECONDS)
    return True


def _spare_graph_captures() -> None:
    """Without this, a read on this thread makes another thread's capture of a CUDA graph fail."""
    import ctypes

    relaxed = ctypes.c_int(2)
    with contextlib.suppress(OSError, AttributeError):  # ROCm's tensors say `is_cuda` too.
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(relaxed))


class TensorReader(BackgroundThread):
    """Holds tensors for about one drain, and reads them on its own thread: a device may hang."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__("values")
        self._counts = counts
        self._waiting: deque[_Held] = deque()
        #: Read, but perhaps while they were being changed.
        self._unchecked: list[tuple[_Held, float]] = []
        self._checked_at = 0.0
        self._read: deque[LateValue] = deque()
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._answered = Wakeup()
        self._busy = False
        self._reading = False
        self._met_cuda = False

    def add(self, key: _Key, value: Any) -> None:
        """Keeps a value to read later, if it has one element, and without its graph."""
        try:
            scalar = hasattr(value, "__float__") or hasattr(value, "item")
            scalar = scalar and math.prod(getattr(value, "shape", ())) == 1
            if scalar and len(self._waiting) < _MAX_WAITING:
                if getattr(value, "requires_grad", False):
                    value = value.detach()
                self._waiting.append(_Held(key, value, _version(value), threading.current_thread()))
                return
        except Exception:
            pass
        self._counts["dropped_values"] += 1

    def run(self) -> None:
        while self._requests.get():
            with contextlib.suppress(IndexError):  # `stop` empties it.
                for _ in range(len(self._waiting)):
                    self._reading = True
                    self._read_one(self._waiting.popleft())
                    self._reading = False
                    if time.monotonic() - self._checked_at > _CHECK_INTERVAL_SECONDS:
                        self._check_versions()
            self._reading = False
            self._check_versions()
            self._answered.notify(None)

    def _read_one(self, held: _Held) -> None:
        value = held.value
        try:
            if not self._met_cuda and getattr(value, "is_cuda", False):
                self._met_cuda = True
                _spare_graph_captures()
            try:
                number = float(value)
            except TypeError:
                number = float(value.item())
        except Exception:
            self._counts["dropped_values"] += 1
            return
        if held.version is None:
            self._read.append((*held.key, number))
        elif _version(value) == held.version:
            self._unchecked.append((held, number))
        else:
            self._counts["dropped_values"] += 1

    def _check_versions(self) -> None:
        """Passes on the values of the tensors that were not changed before they were read.

        PyTorch changes a tensor first and counts the change afterwards, both without the GIL. The
        count can be trusted only once the thread that recorded the tensor has left its call.
        """
        have_run = all(map(_wait_for_current_call, {held.thread for held, _ in self._unchecked}))
        while self._unchecked:
            held, number = self._unchecked.pop(0)
            if have_run and _version(held.value) == held.version:
                self._read.append((*held.key, number))
            else:
                self._counts["dropped_values"] += 1
        self._checked_at = time.monotonic()

    def collect(self, timeout_seconds: float) -> list[LateValue]:
        """Returns what has been read, after waiting that long at most for what is new."""
        self._wait(0)
        if self._request():
            self._wait(timeout_seconds)
        return [self._read.popleft() for _ in range(len(self._read))]

    @property
    def is_idle(self) -> bool:
        """Whether every value so far has been collected, or never will be."""
        return not (self._waiting or self._busy or self._read) or not self.is_alive()

    def stop(self, timeout_seconds: float) -> None:
        """Reads what it can in that time, for a last `collect`. The rest is counted and let go."""
        deadline = time.monotonic() + timeout_seconds
        self._wait(timeout_seconds)
        self._request()
        self._wait(max(0.0, deadline - time.monotonic()))
        self._counts["dropped_values"] += len(self._waiting) + len(self._unchecked) + self._reading
        self._waiting.clear()
        self._requests.put(False)
        self._busy = True

    def _request(self) -> bool:
        if self._busy or not self._waiting or not self.is_alive():
            return False
        self._busy = True
        self._requests.put(True)
        return True

    def _wait(self, timeout_seconds: float) -> None:
        if self._busy and self._answered.wait(timeout_seconds):
            self._busy = False
