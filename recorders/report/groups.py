"""Many runs side by side: those in one directory, and their totals by a metadata key."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recorders.errors import ConfigError
from recorders.report.formatting import value_text
from recorders.summary import Summary


@dataclass(frozen=True)
class Group:
    """The runs that have one value for a metadata key."""

    #: None for the runs that lack the key.
    value: str | None
    runs: tuple[str, ...]
    elapsed_seconds: float
    #: Productive over elapsed time, each added up over the runs.
    goodput: float
    seconds: Mapping[str, float]
    disruptions: int
    accelerator_hours: float
    productive_accelerator_hours: float
    #: None unless every run has a price.
    cost: float | None


def _flat(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Adds a dotted key for each nested value."""
    nested = {
        f"{key}.{inner}": item
        for key, value in metadata.items()
        if isinstance(value, Mapping)
        for inner, item in _flat(value).items()
    }
    return {**nested, **metadata}


def group_by(summaries: Sequence[Summary], key: str) -> list[Group]:
    """The longest group first. Raises ConfigError if no run has the key."""
    members: defaultdict[str | None, list[Summary]] = defaultdict(list)
    for summary in summaries:
        value = _flat(summary.metadata).get(key)
        members[None if value is None else value_text(value)].append(summary)
    if set(members) == {None}:
        known = sorted({name for summary in summaries for name in _flat(summary.metadata)})
        hint = f"The keys are {', '.join(map(repr, known))}." if known else "Set `metadata`."
        raise ConfigError(f"No run has the metadata key {key!r}. {hint}")
    groups = [_group(value, runs) for value, runs in members.items()]
    return sorted(groups, key=lambda group: (group.value is None, -group.elapsed_seconds))


def _group(value: str | None, runs: Sequence[Summary]) -> Group:
    totals: Counter[str] = Counter()
    for run in runs:
        totals.update(run.nanoseconds)
    return Group(
        value=value,
        runs=tuple(run.run for run in runs),
        elapsed_seconds=totals.total() / 1e9,
        goodput=totals["productive"] / (totals.total() or 1),
        seconds={name: amount / 1e9 for name, amount in totals.items()},
        disruptions=sum(run.disruptions for run in runs),
        accelerator_hours=sum(run.accelerator_hours for run in runs),
        productive_accelerator_hours=sum(run.productive_accelerator_hours for run in runs),
        cost=sum(sum(r.cost.values()) for r in runs) if all(r.cost for r in runs) else None,
    )
