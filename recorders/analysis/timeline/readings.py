"""What one process's samplers have read, as a short series for each quantity.

Readings are stored as the details of a heartbeat, and only when they have changed, so a value holds
until the next one. Rollups repeat those details, so that a reader need not replay any records.
"""

from __future__ import annotations

import itertools
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from recorders._encoding import clip
from recorders.analysis.timeline.rollup import Note
from recorders.events import Event

#: The detail that holds the values, by device and then by name. No device is written as "".
READINGS = "readings"
#: The detail that says how far back the ratios among them reach.
COVERED_SECONDS = "seconds"
#: Only in a rollup: how many steps the process had finished.
_STEPS = "steps"
#: Readings whose names begin like this are zero on a healthy host.
FAULT_PREFIXES = (
    "oom_kills",
    "infiniband_link_downs",
    "gpu_xid_",
    "gpu_uncorrected_ecc_errors",
    "gpu_remap",
    "gpu_lost",
    "gpu_thermal_throttled",
    "gpu_hardware_slowdown",
    "sampler_blocked",
)
#: Set in a process's status once one of them was not. It spares a look at every rank's series.
HAS_FAULTS = "has_faults"
_GPUS = "gpus"
#: How many pairs of a name and a device one process may have.
MAX_SERIES = 256
#: The size of a value stays below this.
MAX_VALUE = 1e30
#: A series that passes this length is thinned. Its latest points stay as they are, and the earlier
#: ones are merged into that many equal slices of time.
MAX_POINTS = 320
_EXACT_POINTS = 64
_SLICES = 160


def is_ratio(name: str) -> bool:
    """Return whether a reading is a share of the time since the previous sample."""
    return name.endswith("_ratio")


def to_note(mono_ns: int, steps: int, details: Mapping[str, Any]) -> Note:
    """Return a heartbeat's readings as a note for the next rollup."""
    return Note(mono_ns, Event.HEARTBEAT.name, -1, {**details, _STEPS: steps})


def update_status(status: dict[str, Any], details: Mapping[str, Any]) -> None:
    """Put into a process's status what readers ask of every rank's readings."""
    for name, device, value in _values_in(details[READINGS]):
        if value and name.startswith(FAULT_PREFIXES):
            status[HAS_FAULTS] = True
        elif name == "gpu_index":
            status[_GPUS] = sorted({*gpus_in(status), device})[:MAX_SERIES]


def gpus_in(status: Mapping[str, Any]) -> list[str]:
    """Return the UUIDs of the GPUs that a process has read."""
    gpus = status.get(_GPUS)
    return [uuid for uuid in gpus if isinstance(uuid, str)] if isinstance(gpus, list) else []


def is_readings_note(note: Note) -> bool:
    """Return whether `to_note` made the note."""
    return note.event == Event.HEARTBEAT.name and READINGS in note.details


class Point(NamedTuple):
    """A value, which holds from this time until the next point."""

    mono_ns: int
    #: How many steps the process had finished.
    steps: int
    value: float


class Series:
    """The values of one name on one device, oldest first."""

    def __init__(self, *, is_averaged: bool) -> None:
        self._is_averaged = is_averaged
        self._times = array("q")
        self._steps = array("q")
        self._values = array("d")

    @property
    def latest(self) -> float:
        return self._values[-1]

    def add(self, mono_ns: int, steps: int, value: float) -> None:
        """Append a point. One that is out of order is moved up to the latest time."""
        self._times.append(max(mono_ns, self._times[-1]) if self._times else mono_ns)
        self._steps.append(steps)
        self._values.append(value)
        if len(self._times) > MAX_POINTS:
            self._thin()

    def points(self, until_ns: int | None = None) -> list[Point]:
        """Return all points, or those up to a time."""
        end = None if until_ns is None else bisect_right(self._times, until_ns)
        return list(map(Point, self._times[:end], self._steps, self._values))

    def at(self, mono_ns: int) -> float | None:
        """Return the value that held at a time, or None before the first."""
        index = bisect_right(self._times, mono_ns)
        return self._values[index - 1] if index else None

    def mean(self, since_ns: int, until_ns: int) -> float | None:
        """Return the mean over the part of a period that has values, or None if none has."""
        since_ns = max(since_ns, self._times[0])
        if since_ns >= until_ns:
            return None
        first = bisect_right(self._times, since_ns)
        end = bisect_right(self._times, until_ns)
        spans = itertools.pairwise([since_ns, *self._times[first:end], until_ns])
        values = self._values[first - 1 : end]
        total = sum(value * (high - low) for value, (low, high) in zip(values, spans, strict=True))
        return total / (until_ns - since_ns)

    def _thin(self) -> None:
        older = len(self._times) - _EXACT_POINTS
        origin_ns = self._times[0]
        slice_ns = (self._times[older - 1] - origin_ns) // _SLICES + 1
        slices = [(mono_ns - origin_ns) // slice_ns for mono_ns in self._times[:older]]
        ends = [index for index in range(1, older) if slices[index] != slices[index - 1]]
        kept = []
        for start, end in itertools.pairwise([0, *ends, older]):
            mean = None
            if self._is_averaged and end > start + 1:
                mean = self.mean(self._times[start], self._times[end])
            if mean is None:
                kept.append(end - 1)
            else:
                self._values[start] = mean
                kept.append(start)
        if not self._is_averaged and kept[0]:
            kept.insert(0, 0)
        kept += range(older, len(self._times))
        self._times = array("q", [self._times[index] for index in kept])
        self._steps = array("q", [self._steps[index] for index in kept])
        self._values = array("d", [self._values[index] for index in kept])


class Readings:
    """Every series of one process. Its size is bounded, however long the process runs."""

    def __init__(self) -> None:
        #: By name and device.
        self.series: dict[tuple[str, str], Series] = {}

    def add(self, note: Note) -> None:
        """Read a note of `to_note`. It may have been imported, so what is malformed is skipped."""
        steps = note.details.get(_STEPS)
        steps = steps if isinstance(steps, int) else 0
        seconds = note.details.get(COVERED_SECONDS)
        covered_ns = round(seconds * 1e9) if seconds and _is_number(seconds) and seconds > 0 else 0
        covered_since_ns = max(0, note.time - covered_ns)
        for name, device, value in _values_in(note.details[READINGS]):
            series = self.series.get((name, device))
            if series is None:
                if len(self.series) >= MAX_SERIES:
                    continue
                series = self.series[name, device] = Series(is_averaged=is_ratio(name))
            series.add(covered_since_ns if is_ratio(name) else note.time, steps, value)

    def get(self, name: str, device: str = "") -> Series | None:
        """Return one series, if anything was read for it."""
        return self.series.get((name, device))

    def by_device(self, name: str) -> dict[str, Series]:
        """Return the series of one name."""
        return {device: found for (own, device), found in self.series.items() if own == name}

    def latest(self) -> dict[str, dict[str, float]]:
        """Return the latest values, by name and then by device."""
        values: dict[str, dict[str, float]] = {}
        for name, device in sorted(self.series):
            values.setdefault(name, {})[device] = self.series[name, device].latest
        return values


def _values_in(by_device: object) -> Iterator[tuple[str, str, float]]:
    if not isinstance(by_device, Mapping):
        return
    for device, by_name in by_device.items():
        if isinstance(by_name, Mapping):
            for name, value in by_name.items():
                if name and _is_number(value):
                    yield clip(name), clip(device), float(value)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and abs(value) < MAX_VALUE
