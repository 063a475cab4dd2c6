"""Adds up the runs of a fleet. Every share is weighted by accelerator-hours."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from recorders._text import did_you_mean
from recorders.analysis.fleet.facts import Loss, RunFacts, WeekUse
from recorders.analysis.fleet.suspects import Machine, judge_gpus, judge_hosts
from recorders.errors import ConfigError
from recorders.summary import strict_json
from recorders.summary.findings import RootCause

#: The key that groups by week.
WEEK = "week"
#: Each class of failure, with its root causes. Any other cause is of the class `other`.
FAILURE_CLASSES: Mapping[str, tuple[str, ...]] = {
    "hardware": ("gpu_hardware", "host_lost", "network"),
    "bugs": (
        "user_code",
        "data",
        "numerical",
        "environment",
        "gpu_out_of_memory",
        "host_out_of_memory",
    ),
    "preemptions": ("preempted",),
    "other": (),
}
_CLASS_BY_CAUSE = {cause: name for name, causes in FAILURE_CLASSES.items() for cause in causes}


@dataclass(frozen=True, kw_only=True)
class Group:
    """The runs that share a label's value, or one week of all runs."""

    #: None for the runs that lack the label.
    value: str | None
    runs: int
    accelerator_hours: float
    #: None if no accelerator was used.
    goodput: float | None
    effective_goodput: float | None


@dataclass(frozen=True, kw_only=True)
class Cause:
    """What one root cause cost."""

    root_cause: RootCause
    incidents: int
    slow_findings: int
    accelerator_hours: float


@dataclass(frozen=True, kw_only=True)
class Fleet:
    """What `recorders fleet` shows."""

    runs: int
    start: float | None
    end: float | None
    accelerator_hours: float
    goodput: float | None
    effective_goodput: float | None
    #: By the key that was asked for, the largest group first. Weeks are in order.
    groups: Mapping[str, tuple[Group, ...]]
    #: The costliest first.
    causes: tuple[Cause, ...]
    #: By the keys of `FAILURE_CLASSES`.
    failures: Mapping[str, int]
    failures_per_1000_accelerator_hours: Mapping[str, float]
    #: Between attempts. Queue wait is None if no scheduler told it, and is then within downtime.
    downtime_accelerator_hours: float
    queue_accelerator_hours: float | None
    hosts: tuple[Machine, ...]
    gpus: tuple[Machine, ...]

    def to_dict(self) -> dict[str, Any]:
        """Returns strict JSON values, as `recorders fleet --json` prints them."""
        return {key: strict_json(value) for key, value in asdict(self).items()}


def add_up_fleet(runs: Sequence[RunFacts], keys: Sequence[str] = ()) -> Fleet:
    """Returns the totals of the runs, grouped by week and by each of the keys.

    Raises:
        ConfigError: No run has one of the keys.
    """
    whole = total_use(None, [(run, week) for run in runs for week in run.weeks])
    losses = [loss for run in runs for loss in run.losses]
    counts = Counter(_failure_class(loss) for loss in losses if loss.is_failure)
    failures = {name: counts[name] for name in FAILURE_CLASSES}
    thousands = whole.accelerator_hours / 1000
    attempts = [attempt for run in runs for attempt in run.attempts]
    queued = [a.queue_seconds * a.accelerators for a in attempts if a.queue_seconds is not None]
    return Fleet(
        runs=len(runs),
        start=min((run.start for run in runs), default=None),
        end=max((run.end for run in runs), default=None),
        accelerator_hours=whole.accelerator_hours,
        goodput=whole.goodput,
        effective_goodput=whole.effective_goodput,
        groups={key: _groups(runs, key) for key in (*keys, WEEK)},
        causes=_causes(losses),
        failures=failures,
        failures_per_1000_accelerator_hours={
            name: count / thousands for name, count in failures.items() if thousands
        },
        downtime_accelerator_hours=sum(a.downtime_seconds * a.accelerators for a in attempts)
        / 3600,
        queue_accelerator_hours=sum(queued) / 3600 if queued else None,
        hosts=tuple(judge_hosts(runs)),
        gpus=tuple(judge_gpus(runs)),
    )


def total_use(value: str | None, uses: Sequence[tuple[RunFacts, WeekUse]]) -> Group:
    """Returns the totals of some weeks of some runs."""
    hours = sum(week.accelerator_hours for _, week in uses)
    productive = sum(week.productive_accelerator_hours for _, week in uses)
    slow = sum(week.slow_accelerator_hours for _, week in uses)
    return Group(
        value=value,
        runs=len({run.name for run, _ in uses}),
        accelerator_hours=hours,
        goodput=productive / hours if hours else None,
        effective_goodput=(productive - slow) / hours if hours else None,
    )


def _failure_class(loss: Loss) -> str:
    return "other" if loss.is_software else _CLASS_BY_CAUSE.get(loss.root_cause, "other")


def _groups(runs: Sequence[RunFacts], key: str) -> tuple[Group, ...]:
    known = sorted({WEEK, *(label for run in runs for label in run.labels)})
    if key not in known:
        raise ConfigError(
            f"No run has the key {key!r}.{did_you_mean(key, known)} "
            f"The keys are {', '.join(map(repr, known))}."
        )
    uses: defaultdict[str | None, list[tuple[RunFacts, WeekUse]]] = defaultdict(list)
    for run in runs:
        for week in run.weeks:
            uses[week.week if key == WEEK else run.labels.get(key)].append((run, week))
    groups = [total_use(value, some) for value, some in uses.items()]
    if key == WEEK:
        return tuple(sorted(groups, key=lambda group: str(group.value)))
    return tuple(sorted(groups, key=lambda group: (group.value is None, -group.accelerator_hours)))


def _causes(losses: Iterable[Loss]) -> tuple[Cause, ...]:
    losses_by_cause: defaultdict[RootCause, list[Loss]] = defaultdict(list)
    for loss in losses:
        losses_by_cause[loss.root_cause].append(loss)
    causes = [
        Cause(
            root_cause=cause,
            incidents=sum(loss.is_incident for loss in some),
            slow_findings=sum(not loss.is_incident for loss in some),
            accelerator_hours=sum(loss.accelerator_hours for loss in some),
        )
        for cause, some in losses_by_cause.items()
    ]
    return tuple(sorted(causes, key=lambda cause: (-cause.accelerator_hours, cause.root_cause)))
