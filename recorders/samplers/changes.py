"""Decides which readings are stored, so that they stay a small part of the journal."""

from __future__ import annotations

import enum
import json
from collections.abc import Mapping
from typing import Any

from recorders.analysis.timeline.readings import COVERED_SECONDS, FAULT_PREFIXES, READINGS, is_ratio

#: A name and a device, which is "" for none.
Key = tuple[str, str]

#: A ratio is stored once it has moved by this much, and any other value by this share of itself.
_RATIO_CHANGE = 0.02
_RELATIVE_CHANGE = 0.01
#: For what can run out: the reading of its limit, and whether the value is what is left of that.
_LIMITS = {
    "memory_used_bytes": ("memory_limit_bytes", False),
    "device_memory_bytes": ("device_memory_limit_bytes", False),
    "disk_free_bytes": ("disk_size_bytes", True),
}
#: With less than this share of a limit left, it is news whenever that shrinks to the second share.
_LOW_ROOM = 0.25
_SHRUNK_ROOM = 0.85
#: The record and the JSON around the details, in a batch and again in a rollup.
_OVERHEAD_BYTES = 120
#: The most that a quiet time saves up, which is also what a process starts with.
_SAVED_BYTES = 4096
#: How far urgent readings may overdraw the budget.
_RESERVE_BYTES = 16384
_DIGITS = 5


class Priority(enum.IntEnum):
    """How much it matters that a sample is stored now."""

    #: It waits until the budget has room.
    ROUTINE = 0
    #: It may overdraw the budget, up to a reserve.
    URGENT = 1
    #: It is stored whatever it costs. That must not happen again and again.
    REQUIRED = 2


class Budget:
    """The bytes of the journal that all samplers of a process may still use."""

    def __init__(self) -> None:
        self._bytes: float = _SAVED_BYTES

    def earn(self, size: float) -> None:
        self._bytes = min(_SAVED_BYTES, self._bytes + size)

    def allows(self, priority: Priority) -> bool:
        if priority is Priority.ROUTINE:
            return self._bytes > 0
        return priority is Priority.REQUIRED or self._bytes > -_RESERVE_BYTES

    def spend(self, details: Mapping[str, Any]) -> None:
        self._bytes -= _OVERHEAD_BYTES + 2 * len(json.dumps(details, separators=(",", ":")))


class ChangeFilter:
    """Turns one sampler's samples into the details of heartbeats that hold only what changed."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._stored: dict[Key, float] = {}
        self._sampled_at: float | None = None
        #: While a change waits for the budget: the latest values, the time since the stored ones
        #: were last right, and each ratio's integral and seconds. So a delay distorts no ratio.
        self._waiting: dict[Key, float] = {}
        self._waiting_seconds = 0.0
        self._integrals: dict[Key, tuple[float, float]] = {}

    @property
    def is_waiting(self) -> bool:
        """Whether a change waits for the budget."""
        return bool(self._waiting)

    def add(
        self,
        values: Mapping[Key, float],
        now: float,
        priority: Priority = Priority.ROUTINE,
        *,
        has_turn: bool = True,
    ) -> dict[str, Any] | None:
        """Takes a sample, and returns the details to store, if there are any.

        Args:
            values: The sample.
            now: When it was taken, in monotonic seconds.
            priority: The least that it has. What it holds may raise that.
            has_turn: False if another sampler has waited longer for the budget.
        """
        self._accumulate(values, now)
        is_exact = priority is Priority.REQUIRED
        priorities = {
            key: self._priority(key, value, is_exact) for key, value in self._waiting.items()
        }
        changed = {key: found for key, found in priorities.items() if found is not None}
        details = None
        if changed:
            priority = max(priority, *changed.values())
            if not self._budget.allows(priority) or (priority is Priority.ROUTINE and not has_turn):
                return None
            details = self._store(list(changed))
        self._waiting = {}
        self._waiting_seconds = 0.0
        self._integrals = {}
        return details

    def _accumulate(self, values: Mapping[Key, float], now: float) -> None:
        seconds = 0.0 if self._sampled_at is None else now - self._sampled_at
        self._sampled_at = now
        self._waiting_seconds += seconds
        self._waiting.update(values)
        for key, value in values.items():
            if is_ratio(key[0]) and seconds > 0:
                integral, covered = self._integrals.get(key, (0.0, 0.0))
                integral += value * seconds
                covered += seconds
                self._integrals[key] = (integral, covered)
                self._waiting[key] = integral / covered

    def _priority(self, key: Key, value: float, is_exact: bool) -> Priority | None:
        """Returns how much a value matters, or None if the stored one is as good."""
        name = key[0]
        if key not in self._stored:
            return Priority.REQUIRED
        stored = self._stored[key]
        if _rounded(name, value) == stored:
            return None
        if name.startswith(FAULT_PREFIXES) or self._is_running_out(key, value):
            return Priority.URGENT
        least = _RATIO_CHANGE if is_ratio(name) else _RELATIVE_CHANGE * abs(stored)
        return Priority.ROUTINE if is_exact or abs(value - stored) >= least else None

    def _is_running_out(self, key: Key, value: float) -> bool:
        name, device = key
        if name not in _LIMITS:
            return False
        limit_name, is_room = _LIMITS[name]
        limit = self._waiting.get((limit_name, device), 0)
        room = value if is_room else limit - value
        stored_room = self._stored[key] if is_room else limit - self._stored[key]
        return room < _LOW_ROOM * limit and room < _SHRUNK_ROOM * stored_room

    def _store(self, keys: list[Key]) -> dict[str, Any]:
        by_device: dict[str, dict[str, float]] = {}
        for name, device in keys:
            self._stored[name, device] = _rounded(name, self._waiting[name, device])
            by_device.setdefault(device, {})[name] = self._stored[name, device]
        details: dict[str, Any] = {READINGS: by_device}
        if any(is_ratio(name) for name, _ in keys):
            details[COVERED_SECONDS] = round(self._waiting_seconds, 2)
        self._budget.spend(details)
        return details


def _rounded(name: str, value: float) -> float:
    """Returns the value with no more digits than are worth storing. A whole number stays exact."""
    if not value.is_integer():
        value = round(value, 3) if is_ratio(name) else float(f"{value:.{_DIGITS}g}")
    return int(value) if value.is_integer() else value
