"""Reads tensors away from the training thread, so that the loop never waits for a device."""

from __future__ import annotations

import contextlib
import enum
import math
import numbers
import queue
import threading
import time
from collections import Counter, deque
from typing import Any, NamedTuple

from recorders._encoding import LateValue, clip
from recorders._threads import BackgroundThread
from recorders._threads.wakeup import Wakeup
from recorders.capture import process_info
from recorders.capture.stack_dumps import code_position

#: The event's time, thread and step, and the value's name.
_Key = tuple[int, int, int, str]
_MAX_WAITING = 8192
_MAX_KINDS = 64
_HOST_MODULES = ("numpy", "decimal")
#: A thread that has changed a tensor counts the change within this much of its own CPU time.
_VERSION_LAG_SECONDS = 0.1
_VERSION_POLL_SECONDS = 0.001
_VERSION_WAIT_SECONDS = 5.0
#: In a long batch, the values read so far are checked this often.
_CHECK_INTERVAL_SECONDS = 0.05


class ValueKind(enum.IntEnum):
    """What the C writer may do with any value of some type, without asking again."""

    UNKNOWN = 0
    HOST_NUMBER = 1
    DEVICE_ARRAY = 2
    TORCH_TENSOR = 3


class _Held(NamedTuple):
    key: _Key
    value: Any
    version: object
    #: The `threading.get_ident()` of the thread that recorded it.
    ident: int


def number_or_none(value: Any) -> float | None:
    """Returns the value as a float, if it is on the host and reading it cannot wait."""
    try:
        if isinstance(value, int | float | numbers.Real):
            return float(value)
        # NumPy's arrays are changed in place too often to read later. Decimal is no `Real`.
        if type(value).__module__ in _HOST_MODULES and getattr(value, "size", 1) == 1:
            return float(value.item() if hasattr(value, "item") else value)
    except Exception:
        pass
    return None


def _kind_of(value: Any) -> ValueKind:
    kind = type(value)
    if issubclass(kind, int | float | numbers.Real):
        return ValueKind.HOST_NUMBER
    if kind.__module__ in _HOST_MODULES or not hasattr(kind, "__float__"):
        return ValueKind.UNKNOWN
    if hasattr(kind, "requires_grad") and hasattr(kind, "_version"):
        return ValueKind.TORCH_TENSOR
    has_neither = not hasattr(value, "requires_grad") and _version(value) is None
    return ValueKind.DEVICE_ARRAY if has_neither and hasattr(kind, "ndim") else ValueKind.UNKNOWN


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
        #: The C writer uses these three, and adds to `waiting` the fields of a `_Held`.
        self.kinds: dict[type, ValueKind] = {}
        self.waiting: deque[tuple[_Key, Any, object, int]] = deque()
        self.max_waiting = _MAX_WAITING
        #: Read, but perhaps while they were being changed.
        self._unchecked: list[tuple[_Held, float]] = []
        self._checked_at = 0.0
        self._read: deque[LateValue] = deque()
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._answered = Wakeup()
        self._busy = False
        self._reading = False
        self._met_cuda = False

    def number_or_defer(self, key: _Key, value: Any) -> float | None:
        """Returns the value as a float, or None if it is to be read later or has been dropped."""
        with contextlib.suppress(Exception):
            if type(value) not in self.kinds and len(self.kinds) < _MAX_KINDS:
                self.kinds[type(value)] = _kind_of(value)
        number = number_or_none(value)
        if number is None:
            self._add(key, value)
        return number

    def _add(self, key: _Key, value: Any) -> None:
        """Keeps a value to read later, if it has one element, and without its graph."""
        try:
            scalar = hasattr(value, "__float__") or hasattr(value, "item")
            scalar = scalar and math.prod(getattr(value, "shape", ())) == 1
            if scalar and len(self.waiting) < self.max_waiting:
                if getattr(value, "requires_grad", False):
                    value = value.detach()
                self.waiting.append((key, value, _version(value), threading.get_ident()))
                return
        except Exception:
            pass
        self._counts["dropped_values"] += 1

    def run(self) -> None:
        while self._requests.get():
            with contextlib.suppress(IndexError):  # `stop` empties it.
                for _ in range(len(self.waiting)):
                    self._reading = True
                    self._read_one(_Held(*self.waiting.popleft()))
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
            self._pass_on(held, number)
        elif _version(value) == held.version:
            self._unchecked.append((held, number))
        else:
            self._counts["dropped_values"] += 1

    def _pass_on(self, held: _Held, number: float) -> None:
        mono_ns, thread, step, name = held.key
        self._read.append((mono_ns, thread, step, clip(name), number))

    def _check_versions(self) -> None:
        """Passes on the values of the tensors that were not changed before they were read.

        PyTorch changes a tensor first and counts the change afterwards, both without the GIL. The
        count can be trusted only once the thread that recorded the tensor has left its call.
        """
        idents = {held.ident for held, _ in self._unchecked}
        threads = [thread for thread in threading.enumerate() if thread.ident in idents]
        have_run = all(map(_wait_for_current_call, threads))
        while self._unchecked:
            held, number = self._unchecked.pop(0)
            if have_run and _version(held.value) == held.version:
                self._pass_on(held, number)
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
        return not (self.waiting or self._busy or self._read) or not self.is_alive()

    def stop(self, timeout_seconds: float) -> None:
        """Reads what it can in that time, for a last `collect`. The rest is counted and let go."""
        deadline = time.monotonic() + timeout_seconds
        self._wait(timeout_seconds)
        self._request()
        self._wait(max(0.0, deadline - time.monotonic()))
        self._counts["dropped_values"] += len(self.waiting) + len(self._unchecked) + self._reading
        self.waiting.clear()
        self._requests.put(False)
        self._busy = True

    def _request(self) -> bool:
        if self._busy or not self.waiting or not self.is_alive():
            return False
        self._busy = True
        self._requests.put(True)
        return True

    def _wait(self, timeout_seconds: float) -> None:
        if self._busy and self._answered.wait(timeout_seconds):
            self._busy = False
