"""How many accelerators an attempt had, which in elastic training changes as it runs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from recorders.analysis.goodput.attempts import AttemptLedger
from recorders.analysis.timeline.settings import Rates
from recorders.analysis.timeline.state import CapacityChange, Totals

#: The count of accelerators follows the first of these that has changed.
_SCALING_KEYS = ("accelerators", "workers", "slices", "accelerators_per_rank")


class Capacity(NamedTuple):
    """What a job runs on at one time."""

    accelerators: float
    #: What the job stated itself. See `Event.CAPACITY`.
    stated: Mapping[str, float]


def capacity_at(attempt: AttemptLedger, rates: Rates, mono_ns: int) -> Capacity:
    """Return the capacity at a time of the attempt."""
    state = attempt.timeline.state
    index = bisect_right(state.capacity_changes, mono_ns, key=_time_of)
    stated = state.capacity | (state.capacity_changes[index - 1].capacity if index else {})
    reference = _reference(attempt)
    count = _count(attempt, rates, reference)
    for key in _SCALING_KEYS:
        if reference.get(key) and stated[key] != reference[key]:
            return Capacity(count * stated[key] / reference[key], stated)
    return Capacity(count, stated)


def split_by_capacity(
    attempt: AttemptLedger, rates: Rates, start: Totals, end: Totals
) -> Iterator[tuple[Capacity, Totals, Totals]]:
    """Cut the time between two instants wherever the capacity changed."""
    changes = attempt.timeline.state.capacity_changes
    for index in range(bisect_right(changes, start.time, key=_time_of), len(changes)):
        change = changes[index].at
        if change.time >= end.time:
            break
        # In a training process, `start` and `end` may be interpolated.
        if _is_before(start, change) and _is_before(change, end):
            yield capacity_at(attempt, rates, start.time), start, change
            start = change
    yield capacity_at(attempt, rates, start.time), start, end


def mean_accelerators_before(
    attempt: AttemptLedger, rates: Rates, end_ns: int, seconds: float, *, is_work: bool = False
) -> float:
    """Return the mean count over the `seconds` that end at a time of the attempt.

    Args:
        attempt: The attempt.
        rates: Its rates.
        end_ns: On its monotonic clock.
        seconds: How far to go back.
        is_work: Pass over time without accelerators, in which no step can have run.
    """
    changes = attempt.timeline.state.capacity_changes
    length_ns = round(seconds * 1e9)
    if not changes or length_ns <= 0:
        return capacity_at(attempt, rates, end_ns).accelerators
    left_ns = length_ns
    weighted_ns = 0.0
    for index in reversed(range(bisect_right(changes, end_ns, key=_time_of))):
        since_ns = changes[index].at.time
        count = capacity_at(attempt, rates, since_ns).accelerators
        if count or not is_work:
            part_ns = min(left_ns, end_ns - since_ns)
            weighted_ns += count * part_ns
            left_ns -= part_ns
        end_ns = since_ns
        if not left_ns:
            break
    return (
        weighted_ns + left_ns * capacity_at(attempt, rates, end_ns - 1).accelerators
    ) / length_ns


def _time_of(change: CapacityChange) -> int:
    return change.at.time


def _is_before(earlier: Totals, later: Totals) -> bool:
    return all(total <= later.totals.get(label, 0) for label, total in earlier.totals.items())


def _reference(attempt: AttemptLedger) -> dict[str, float]:
    """Return the first value of each key that is not zero. Later counts are scaled from it."""
    state = attempt.timeline.state
    reference = dict(state.capacity)
    for change in state.capacity_changes:
        if all(reference.values()):
            break
        reference = {key: value or change.capacity.get(key, 0) for key, value in reference.items()}
    return reference


def _count(attempt: AttemptLedger, rates: Rates, stated: Mapping[str, float]) -> float:
    """Return the count from the user's setting, else the framework's, else the launcher's."""
    job = attempt.timeline.job
    if rates.accelerators_per_rank is None and "accelerators" in stated:
        return stated["accelerators"]
    per_rank = (
        rates.accelerators_per_rank,
        stated.get("accelerators_per_rank"),
        job.accelerators_per_rank,
        1.0,
    )
    return stated.get("workers", job.world_size) * next(n for n in per_rank if n is not None)
