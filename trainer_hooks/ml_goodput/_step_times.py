"""Each step's time and the ideal one, for `get_step_deviation`."""

from __future__ import annotations

import statistics
from collections.abc import Iterable

from recorders import Entry, Event, Job

#: A step is usual unless it is this many median absolute deviations above the median.
_USUAL_DEVIATIONS = 3


def seconds_by_step(entries: Iterable[tuple[Job, Entry]]) -> dict[int, float]:
    """Returns the time from each of the leader's steps to the next. A redone step counts once."""
    seconds: dict[int, float] = {}
    previous: Entry | None = None
    for job, entry in entries:
        if not job.leader:
            continue
        if entry.event is Event.START_JOB:
            previous = None
        elif entry.event is Event.START_STEP and entry.step is not None:
            if previous and previous.step is not None and previous.step < entry.step:
                seconds[previous.step] = (entry.time_ns - previous.time_ns) / 1e9
            previous = entry
    return seconds


def ideal_seconds(seconds: Iterable[float], least: float) -> float | None:
    """Returns the mean of the usual steps among those of at least `least` seconds."""
    counted = [step for step in seconds if step >= least]
    if not counted:
        return None
    median = statistics.median(counted)
    spread = statistics.median(abs(step - median) for step in counted)
    return statistics.fmean(step for step in counted if step <= median + _USUAL_DEVIATIONS * spread)
