"""The log entries of Google's ml-goodput-measurement, and those that Orbax writes beside them."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from recorders._encoding import NO_STEP, clip
from recorders.events import PHASES, Event
from recorders.interchange import fields
from recorders.interchange.event_table import LoggedCheckpoint, ParsedEvents, RunEvents, Shape
from recorders.interchange.timestamps import LIMIT_NS

#: Our start and end, by their name for the span.
_CUSTOM = (Event.START_CUSTOM_BADPUT_EVENT, Event.END_CUSTOM_BADPUT_EVENT)
_SPANS = {
    "job": (Event.START_JOB, Event.END_JOB),
    "tpu_init": PHASES["accelerator_init"],
    "training_prep": PHASES["training_preparation"],
    "data_loading": PHASES["data_loading"],
    "custom_badput_event": _CUSTOM,
    "elastic_wait": _CUSTOM,
    "elastic_reinit": _CUSTOM,
}
#: By the key that holds the time: our event, and their name for the span.
_KEYS = {
    **{f"{span}_start_time": (start, span) for span, (start, _) in _SPANS.items()},
    **{f"{span}_end_time": (end, span) for span, (_, end) in _SPANS.items()},
    "step_start_time": (Event.START_STEP, "step"),
}
#: By `event_type`: our phase, and how the keys of its start and duration begin.
_CHECKPOINTS = {
    "save": ("checkpoint_save", "checkpoint_manager_blocking"),
    "restore": ("checkpoint_restore", "checkpoint_manager"),
    "emergency_restore": ("checkpoint_restore", "checkpoint_manager"),
}
_SLICES_TIME_KEY = "elastic_slice_counts_timestamp"
#: By their key: our detail of `Event.CAPACITY`.
_SLICE_KEYS = {
    "active_slices": "slices",
    "total_slices": "total_slices",
    "available_slices": "available_slices",
}
_TELLING_KEYS = frozenset(
    ("jsonPayload", "textPayload", "protoPayload", "logName", "job_name", *_KEYS)
)
_STARTING_UP = (
    Event.START_ACCELERATOR_INIT,
    Event.START_TRAINING_PREPARATION,
    Event.START_CHECKPOINT_RESTORE,
)
_PREFETCH_THREAD = 1
#: Slice counts that are logged this shortly before a start belong to it.
_COUNTS_TO_START_NS = 10 * 10**9


class _Logged(NamedTuple):
    time_ns: int
    #: The event's value, since events cannot be sorted.
    code: int
    step: int = NO_STEP
    name: str = ""


def is_log_entry(entry: dict[str, Any]) -> bool:
    """Says whether an object is from Cloud Logging, and not one of our lines."""
    return "event" not in entry and not _TELLING_KEYS.isdisjoint(entry)


def read_entry(parsed: ParsedEvents, entry: dict[str, Any]) -> None:
    """Keeps what an entry says for `add_rows`. Raises ValueError with the cause."""
    payload = fields.mapping(entry.get("jsonPayload", entry), "jsonPayload")
    run = fields.tidy(payload.get("job_name"), "job_name")
    if not parsed.wants(run):
        parsed.skipped += 1
    elif events := list(_events_in(payload)):
        parsed.events_of(run).logged.update(events)
    elif _SLICES_TIME_KEY in payload:
        time_ns = fields.time(payload[_SLICES_TIME_KEY], _SLICES_TIME_KEY)
        active, total, available = (fields.whole(payload.get(key), key) for key in _SLICE_KEYS)
        parsed.events_of(run).slice_counts.add((time_ns, active, total, available))
    elif checkpoint := _checkpoint_in(payload):
        parsed.events_of(run).checkpoints.add(checkpoint)
    else:
        parsed.skipped += 1


def _events_in(payload: dict[str, Any]) -> Iterator[_Logged]:
    for key in filter(_KEYS.__contains__, payload):
        event, span = _KEYS[key]
        step = NO_STEP
        name = ""
        if event is Event.START_STEP:
            step = fields.whole(payload.get("step_count"), "step_count")
        elif span == "custom_badput_event":
            name = clip(fields.tidy(payload.get(f"{span}_type"), f"{span}_type")) or "unknown"
        elif span == "elastic_wait":
            is_scale_up = "scale_up" in str(payload.get("elastic_wait_event_type")).lower()
            name = "elastic_scale_up" if is_scale_up else span
        elif event in _CUSTOM:
            name = span
        yield _Logged(fields.time(payload[key], key), event.value, step, name)


def _checkpoint_in(payload: dict[str, Any]) -> LoggedCheckpoint | None:
    kind = str(payload.get("event_type"))
    if kind not in _CHECKPOINTS:
        return None
    phase, prefix = _CHECKPOINTS[kind]
    start_key = f"{prefix}_start_time"
    length_key = f"{prefix}_duration_secs"
    if fields.absent(payload.get(start_key)) or fields.absent(payload.get(length_key)):
        return None
    start_ns = fields.time(payload[start_key], start_key)
    length_ns = round(fields.seconds(payload[length_key], length_key) * 1e9)
    step = payload.get("step")
    return LoggedCheckpoint(
        start_ns=start_ns,
        end_ns=min(LIMIT_NS - 1, start_ns + length_ns),
        phase=phase,
        step=NO_STEP if fields.absent(step) else fields.whole(step, "step"),
        is_remote=str(payload.get("directory")).startswith("gs://"),
    )


def add_rows(run: RunEvents) -> None:
    """Turns the run's log entries, which came in any order, into the events of rank 0."""
    logged = set(map(_Logged._make, run.logged))
    step_starts = sorted(item.time_ns for item in logged if item.code == Event.START_STEP.value)
    logged.update(_checkpoint_events(run.checkpoints, step_starts))
    events = sorted(logged)
    events += [_Logged(time_ns, Event.START_JOB.value) for time_ns in _unlogged_starts(events)]
    prefetching = _prefetching(events, step_starts)
    # That library pairs custom events whatever their letter case.
    spellings: dict[str, str] = {}
    for index, item in enumerate(events):
        shape = Shape(
            event=Event(item.code),
            name=spellings.setdefault(item.name.upper(), item.name) or None,
            thread=_PREFETCH_THREAD if index in prefetching else 0,
        )
        run.loose["", 0].append(run.table.add(item.time_ns, run.table.intern(shape), item.step))
    for time_ns, counts in _slice_counts(run, events):
        row = run.table.add(time_ns, run.table.intern(Shape(event=Event.CAPACITY)))
        run.table.details[row] = dict(zip(_SLICE_KEYS.values(), counts, strict=True))
        run.loose["", 0].append(row)


def _slice_counts(run: RunEvents, events: list[_Logged]) -> list[tuple[int, list[int]]]:
    """Returns when each count of slices began to hold.

    MaxText logs a process's first counts just before its start. Left there, they would make the
    attempt before it seem to have lasted until then.
    """
    in_order = sorted(events)
    found = {}
    for time_ns, *counts in sorted(run.slice_counts):
        index = bisect_right(in_order, time_ns, key=lambda item: item.time_ns)
        is_before_start = index < len(in_order) and in_order[index].code == Event.START_JOB.value
        if is_before_start and in_order[index].time_ns - time_ns < _COUNTS_TO_START_NS:
            found[in_order[index].time_ns + 1] = counts
        else:
            found[time_ns] = counts
    return list(found.items())


def _next_step(step_starts: list[int], time_ns: int) -> float:
    index = bisect_right(step_starts, time_ns)
    return step_starts[index] if index < len(step_starts) else math.inf


def _checkpoint_events(
    checkpoints: Iterable[LoggedCheckpoint], step_starts: list[int]
) -> Iterator[_Logged]:
    """Yields one start and end for each operation, at the mean of its workers' times."""
    by_target = defaultdict(list)
    for checkpoint in sorted(checkpoints):
        by_target[checkpoint.phase, checkpoint.step, checkpoint.is_remote].append(checkpoint)
    for same_target in by_target.values():
        for workers in _overlapping(same_target):
            start, end = PHASES[workers[0].phase]
            start_ns = sum(worker.start_ns for worker in workers) // len(workers)
            end_ns = sum(worker.end_ns for worker in workers) // len(workers)
            yield _Logged(start_ns, start.value)
            # The mean of several workers can reach past the leader's next step.
            yield _Logged(int(min(end_ns, _next_step(step_starts, start_ns))), end.value)


def _overlapping(checkpoints: list[LoggedCheckpoint]) -> list[list[LoggedCheckpoint]]:
    """Groups sorted spans that overlap. Each group is one operation, as each worker saw it."""
    groups: list[list[LoggedCheckpoint]] = []
    end_ns = -1
    for checkpoint in checkpoints:
        if checkpoint.start_ns >= end_ns:
            groups.append([])
        groups[-1].append(checkpoint)
        end_ns = max(end_ns, checkpoint.end_ns)
    return groups


def _prefetching(events: list[_Logged], step_starts: list[int]) -> set[int]:
    """Returns the indexes of data loading that no step waited for. The log shows no threads."""
    found = set()
    start = None
    for index, item in enumerate(events):
        if item.code == Event.START_DATA_LOADING.value:
            start = index
        elif item.code == Event.START_JOB.value:
            start = None
        elif item.code == Event.END_DATA_LOADING.value and start is not None:
            if _next_step(step_starts, events[start].time_ns) < item.time_ns:
                found |= {start, index}
            start = None
    return found


def _unlogged_starts(events: list[_Logged]) -> list[int]:
    """Returns when attempts began that logged no start. That library goes by step numbers alone."""
    found = []
    previous_step = None
    starting_up_ns = None
    for item in events:
        event = Event(item.code)
        if event is Event.START_JOB:
            previous_step = None
        elif event is Event.START_STEP:
            if previous_step is not None:
                if starting_up_ns is not None and item.step <= previous_step:
                    found.append(starting_up_ns)
                elif item.step < previous_step:
                    found.append(item.time_ns)
            previous_step = item.step
            starting_up_ns = None
        elif starting_up_ns is None and (event in _STARTING_UP or item.name.startswith("elastic_")):
            starting_up_ns = item.time_ns
    return found
