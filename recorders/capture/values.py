"""Reads tensors away from the training thread, so that the loop never waits for a device."""

from __future__ import annotations

import math
import numbers
import queue
from collections import Counter, deque
from typing import Any

from recorders.records import LateValue

#: The event's time, thread and step, and the value's name.
_Key = tuple[int, int, int, str]
_MAX_WAITING = 8192


def number_or_none(value: Any) -> float | None:
    """The value as a float, if it is on the host and reading it cannot wait."""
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


class LateValues:
    """Holds tensors for about one drain. `serve` runs on a thread of its own: a device may hang."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._waiting: deque[tuple[_Key, Any, object]] = deque()
        self._read: deque[LateValue] = deque()
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._busy = False

    def add(self, key: _Key, value: Any) -> None:
        """On the training thread. Keeps only what has one element, and not its graph."""
        try:
            scalar = hasattr(value, "__float__") or hasattr(value, "item")
            scalar = scalar and math.prod(getattr(value, "shape", ())) == 1
            if scalar and len(self._waiting) < _MAX_WAITING:
                if getattr(value, "requires_grad", False):
                    value = value.detach()
                self._waiting.append((key, value, _version(value)))
                return
        except Exception:
            pass
        self._counts["dropped_values"] += 1

    def serve(self) -> None:
        while self._requests.get():
            for _ in range(len(self._waiting)):
                self._read_one(*self._waiting.popleft())
            self._answers.put(None)

    def _read_one(self, key: _Key, value: Any, version: object) -> None:
        try:
            try:
                number = float(value)
            except TypeError:
                number = float(value.item())
            if _version(value) == version:
                self._read.append((*key, number))
                return
        except Exception:
            pass
        self._counts["dropped_values"] += 1

    def collect(self, patience: float) -> list[LateValue]:
        """On the pump. What has been read, after waiting that long at most for a new request."""
        if self._busy and not self._answers.empty():
            self._busy = bool(self._answers.get())
        if self._waiting and not self._busy:
            self._requests.put(True)
            try:
                self._answers.get(timeout=patience)
            except queue.Empty:
                self._busy = True
        return [self._read.popleft() for _ in range(len(self._read))]

    def finish(self, patience: float) -> None:
        """Waits for a request that is under way, so that the next `collect` can make another."""
        if self._busy:
            try:
                self._busy = bool(self._answers.get(timeout=patience))
            except queue.Empty:
                return

    def stop(self) -> None:
        self._counts["dropped_values"] += len(self._waiting)
        self._requests.put(False)
