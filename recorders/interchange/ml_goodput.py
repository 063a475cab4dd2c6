"""The log entries of Google's ml-goodput-measurement, and those that Orbax writes beside them."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from typing import Any

from recorders._encoding import NO_STEP, clip
from recorders.events import Event
from recorders.interchange import fields
from recorders.interchange.event_table import ParsedEvents, Shape
from recorders.interchange.timestamps import LIMIT_NS

_SPANS = {
    "job": "JOB",
    "tpu_init": "ACCELERATOR_INIT",
    "training_prep": "TRAINING_PREPARATION",
    "data_loading": "DATA_LOADING",
    "custom_badput_event": "CUSTOM_BADPUT_EVENT",
    "elastic_wait": "CUSTOM_BADPUT_EVENT",
    "elastic_reinit": "CUSTOM_BADPUT_EVENT",
}
#: By the key that holds the time: the event, and the span's name in their words.
_KEYS = {
    f"{theirs}_{edge}_time": (Event[f"{edge.upper()}_{ours}"], theirs)
    for theirs, ours in _SPANS.items()
    for edge in ("start", "end")
} | {"step_start_time": (Event.START_STEP, "step")}
#: By `event_type`: our phase, and how the keys of its start and duration begin.
_CHECKPOINTS = {
    "save": ("CHECKPOINT_SAVE", "checkpoint_manager_blocking"),
    "restore": ("CHECKPOINT_RESTORE", "checkpoint_manager"),
    "emergency_restore": ("CHECKPOINT_RESTORE", "checkpoint_manager"),
}
_SIGNS = frozenset(("jsonPayload", "textPayload", "protoPayload", "logName", "job_name", *_KEYS))
_STARTING_UP = (
    Event.START_ACCELERATOR_INIT,
    Event.START_TRAINING_PREPARATION,
    Event.START_CHECKPOINT_RESTORE,
)
_BACKGROUND = 1


def recognises(entry: dict[str, Any]) -> bool:
    return "event" not in entry and not _SIGNS.isdisjoint(entry)


class GoodputReader:
    """Gathers entries, in any order; `finish` turns them into the events of rank 0."""

    def __init__(self, haul: ParsedEvents) -> None:
        self._haul = haul
        #: Time, event code, step and name. A set, since saved logs may overlap.
        self._events: set[tuple[int, int, int, str]] = set()
        #: By phase, step and whether it is on Cloud Storage: each worker's start and end.
        self._checkpoints: defaultdict[object, set[tuple[int, int, str]]] = defaultdict(set)

    def read(self, entry: dict[str, Any]) -> None:
        """Raises ValueError with the cause."""
        payload = fields.mapping(entry.get("jsonPayload", entry), "jsonPayload")
        job = fields.tidy(payload.get("job_name"), "job_name")
        if self._haul.wants(job) and (self._read_event(payload) or self._read_checkpoint(payload)):
            self._haul.runs.add(job)
        else:
            self._haul.skipped += 1

    def _read_event(self, payload: dict[str, Any]) -> bool:
        keys = [key for key in payload if key in _KEYS]
        for key in keys:
            (event, name), step = _KEYS[key], NO_STEP
            if event is Event.START_STEP:
                step = fields.whole(payload.get("step_count"), "step_count")
            if name == "custom_badput_event":
                name = clip(fields.tidy(payload.get(f"{name}_type"), f"{name}_type")) or "unknown"
            elif not name.startswith("elastic"):
                name = ""
            self._events.add((fields.time(payload[key], key), event.value, step, name))
        return bool(keys)

    def _read_checkpoint(self, payload: dict[str, Any]) -> bool:
        if (kind := str(payload.get("event_type"))) not in _CHECKPOINTS:
            return False
        phase, prefix = _CHECKPOINTS[kind]
        began, took = f"{prefix}_start_time", f"{prefix}_duration_secs"
        if fields.absent(payload.get(began)) or fields.absent(payload.get(took)):
            return False
        start = fields.time(payload[began], began)
        end = min(LIMIT_NS - 1, start + round(fields.seconds(payload[took], took) * 1e9))
        step = payload.get("step")
        step = None if fields.absent(step) else fields.whole(step, "step")
        remote = str(payload.get("directory")).startswith("gs://")
        self._checkpoints[phase, step, remote].add((start, end, phase))
        return True

    def finish(self) -> None:
        steps = sorted(time for time, code, _, _ in self._events if code == Event.START_STEP.value)

        def next_step(time: int) -> float:
            index = bisect_right(steps, time)
            return steps[index] if index < len(steps) else math.inf

        for spans in self._checkpoints.values():
            for start, end, phase in _averaged(sorted(spans)):
                # The mean of several workers can reach past the leader's next step.
                for edge, time in (("START", start), ("END", int(min(end, next_step(start))))):
                    self._events.add((time, Event[f"{edge}_{phase}"].value, NO_STEP, ""))
        events = sorted(self._events)
        events += [(time, Event.START_JOB.value, NO_STEP, "") for time in _restarts(events)]

        # The log does not tell threads apart. Loading that a step did not wait for is prefetching.
        ahead, began = set(), None
        for index, (time, code, _, _) in enumerate(events):
            if code in (Event.START_DATA_LOADING.value, Event.START_JOB.value):
                began = index if code == Event.START_DATA_LOADING.value else None
            elif code == Event.END_DATA_LOADING.value and began is not None:
                if next_step(events[began][0]) < time:
                    ahead |= {began, index}
                began = None
        # That library pairs custom events whatever their letter case.
        spelling: dict[str, str] = {}
        table = self._haul.table
        for index, (time, code, step, name) in enumerate(events):
            name = spelling.setdefault(name.upper(), name)
            shape = Shape(Event(code), name or None, _BACKGROUND if index in ahead else 0)
            self._haul.loose["", 0].append(table.add(time, table.intern(shape), step))


def _averaged(spans: list[tuple[int, int, str]]) -> list[tuple[int, int, str]]:
    """Spans that overlap are one operation, as each worker saw it."""
    groups: list[list[tuple[int, int, str]]] = []
    reach = -1
    for span in spans:
        if span[0] >= reach:
            groups.append([])
        groups[-1].append(span)
        reach = max(reach, span[1])
    return [
        (
            sum(s[0] for s in group) // len(group),
            sum(s[1] for s in group) // len(group),
            group[0][2],
        )
        for group in groups
    ]


def _restarts(events: list[tuple[int, int, int, str]]) -> list[int]:
    """When attempts began that logged no start. That library goes by the step number alone."""
    found = []
    previous = first_sign = None
    for time, code, step, name in events:
        if code == Event.START_JOB.value:
            previous = None
        elif code == Event.START_STEP.value:
            if previous is not None and step < previous + (first_sign is not None):
                found.append(time if first_sign is None else first_sign)
            previous, first_sign = step, None
        elif first_sign is None and (Event(code) in _STARTING_UP or name.startswith("elastic_")):
            first_sign = time
    return found
