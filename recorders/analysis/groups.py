"""Adds up runs that share a value of one metadata key."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from recorders.analysis.metadata import flatten, lookup, value_text
from recorders.errors import ConfigError
from recorders.summary import Summary


@dataclass(frozen=True, kw_only=True)
class Group:
    """The totals of several runs."""

    #: The runs' value of the metadata key. None for the runs that lack the key.
    value: str | None
    runs: tuple[str, ...]
    elapsed_seconds: float
    #: Productive over elapsed time. A long run weighs more than a short one.
    goodput: float
    #: Productive over all accelerator-hours, so a large run also weighs more than a small one.
    #: None if the runs used no accelerator.
    accelerator_goodput: float | None
    seconds: Mapping[str, float]
    disruptions: int
    accelerator_hours: float
    productive_accelerator_hours: float
    #: None unless every run has a price.
    cost: float | None
    #: What slow steps cost, and goodput without that time.
    slow_step_seconds: float
    effective_goodput: float

    @property
    def largest_loss(self) -> str | None:
        """The category of badput that took the most time, or `slow steps`, or else None."""
        losses = {**self.seconds, "productive": 0.0, "slow steps": self.slow_step_seconds}
        return max(filter(losses.get, losses), key=losses.__getitem__, default=None)


def group_by(summaries: Sequence[Summary], key: str) -> list[Group]:
    """Return a group for each value of a metadata key, the longest first.

    Args:
        summaries: One for each run.
        key: A metadata key, dotted if it is nested.

    Raises:
        ConfigError: No run has the key.
    """
    runs_by_value: defaultdict[str | None, list[Summary]] = defaultdict(list)
    for summary in summaries:
        value = lookup(summary.metadata, key)
        runs_by_value[None if value is None else value_text(value)].append(summary)
    if set(runs_by_value) == {None}:
        known = sorted({name for summary in summaries for name, _ in flatten(summary.metadata)})
        hint = f"The keys are {', '.join(map(repr, known))}." if known else "Set `metadata`."
        raise ConfigError(f"No run has the metadata key {key!r}. {hint}")
    groups = [add_up(runs, value) for value, runs in runs_by_value.items()]
    return sorted(groups, key=lambda group: (group.value is None, -group.elapsed_seconds))


def add_up(runs: Sequence[Summary], value: str | None = None) -> Group:
    """Return the totals of some runs.

    Args:
        runs: Their summaries.
        value: What they have in common.
    """
    totals_ns: Counter[str] = Counter()
    for run in runs:
        totals_ns.update(run.nanoseconds)
    hours = sum(run.accelerator_hours for run in runs)
    productive_hours = sum(run.productive_accelerator_hours for run in runs)
    slow_seconds = sum(run.slow_step_seconds for run in runs)
    effective_ns = max(0.0, totals_ns["productive"] - slow_seconds * 1e9)
    cost = None
    if all(run.cost for run in runs):
        cost = sum(sum(run.cost.values()) for run in runs)
    return Group(
        value=value,
        runs=tuple(run.run for run in runs),
        elapsed_seconds=totals_ns.total() / 1e9,
        goodput=totals_ns["productive"] / (totals_ns.total() or 1),
        accelerator_goodput=productive_hours / hours if hours else None,
        seconds={name: total_ns / 1e9 for name, total_ns in totals_ns.items()},
        disruptions=sum(run.disruptions for run in runs),
        accelerator_hours=hours,
        productive_accelerator_hours=productive_hours,
        cost=cost,
        slow_step_seconds=slow_seconds,
        effective_goodput=effective_ns / (totals_ns.total() or 1),
    )
