"""Finds the hosts and GPUs that are blamed more often than their hours of use explain."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from recorders.analysis.fleet.facts import Loss, RunFacts
from recorders.analysis.fleet.periods import merge_periods

_HOUR_SECONDS = 3600
_DAY_SECONDS = 24 * _HOUR_SECONDS
#: The causes that a machine can be at fault for. Users' bugs and preemptions are not among them.
_MACHINE_CAUSES = frozenset({"gpu_hardware", "host_lost", "network", "unknown"})
#: Faults this close together are one event, whichever jobs they struck.
_BURST_SECONDS = _HOUR_SECONDS
#: One job's faults this close together are one event too, since the job may be the cause.
_SAME_RUN_BURST_SECONDS = _DAY_SECONDS
#: Each period is judged alone, so recent faults count in all of them and old ones in the last.
_PERIOD_DAYS = (7, 30, 90)
#: A machine with no fault for this long is no longer a suspect.
_EXPIRY_DAYS = 30
_LEAST_RUNS = 2
#: The chance of accusing a healthy machine in one period. The three together stay under 1%.
_MAX_CHANCE = 0.003
#: A healthy machine is expected to fail at least this often: the lower of the two rates in
#: "Revisiting Reliability in Large-Scale Machine Learning Research Clusters" (arXiv 2410.21680).
_LEAST_FAULTS_PER_HOUR = 2.34 / (1000 * 24)
_SHOWN_FAULTS = 3


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The record of one host, or of one GPU."""

    host: str
    #: The UUID, in the record of a GPU.
    gpu: str | None
    hours: float
    #: The incidents and the stragglers that were blamed on it, for a cause that it can have.
    failures: int
    slow_findings: int
    suspect: bool
    #: For a suspect: why, and then its latest faults.
    evidence: tuple[str, ...]


@dataclass
class _History:
    host: str
    periods: list[tuple[float, float]] = field(default_factory=list)
    #: Each fault with the name of its run.
    faults: list[tuple[Loss, str]] = field(default_factory=list)


def judge_hosts(runs: Sequence[RunFacts]) -> list[Machine]:
    """Returns a record for each host, with the suspects first."""
    histories: dict[str, _History] = {}
    for run in runs:
        for use in run.hosts:
            histories.setdefault(use.host, _History(use.host)).periods.append((use.start, use.end))
        for loss in filter(_may_be_a_machines_fault, run.losses):
            if loss.host:
                histories.setdefault(loss.host, _History(loss.host)).faults.append((loss, run.name))
    return _judge(histories, runs, are_gpus=False)


def judge_gpus(runs: Sequence[RunFacts]) -> list[Machine]:
    """Returns a record for each GPU that a sampler saw, with the suspects first."""
    histories: dict[str, _History] = {}
    for run in sorted(runs, key=lambda run: run.end):
        for use in run.hosts:
            for gpu in use.gpus:
                history = histories.setdefault(gpu, _History(use.host))
                # A card keeps its record when it is moved to another host.
                history.host = use.host
                history.periods.append((use.start, use.end))
        for loss in filter(_may_be_a_machines_fault, run.losses):
            if loss.gpu in histories:
                histories[loss.gpu].faults.append((loss, run.name))
    return _judge(histories, runs, are_gpus=True)


def _may_be_a_machines_fault(loss: Loss) -> bool:
    return loss.root_cause in _MACHINE_CAUSES and not loss.is_software


def _judge(
    histories: Mapping[str, _History], runs: Sequence[RunFacts], *, are_gpus: bool
) -> list[Machine]:
    # Measured from the fleet's last activity, so that a report on last year has its suspects.
    now = max((run.end for run in runs), default=0.0)
    reasons: dict[str, str] = {}
    for days in _PERIOD_DAYS:
        reasons = _reasons_in_period(histories, now, days) | reasons
    machines = []
    for name, history in histories.items():
        latest = sorted(history.faults, key=lambda fault: -fault[0].time)[:_SHOWN_FAULTS]
        examples = [f"In {run}: {loss.message}" for loss, run in latest]
        machines.append(
            Machine(
                host=history.host,
                gpu=name if are_gpus else None,
                hours=_hours(history.periods, -math.inf),
                failures=sum(loss.is_incident for loss, _ in history.faults),
                slow_findings=sum(not loss.is_incident for loss, _ in history.faults),
                suspect=name in reasons,
                evidence=(reasons[name], *examples) if name in reasons else (),
            )
        )
    return sorted(machines, key=lambda m: (not m.suspect, -m.failures - m.slow_findings, m.host))


def _reasons_in_period(histories: Mapping[str, _History], now: float, days: int) -> dict[str, str]:
    """Returns, for each machine that the last `days` make a suspect, a sentence that says why."""
    since = now - days * _DAY_SECONDS
    hours = {name: _hours(history.periods, since) for name, history in histories.items()}
    events = {name: _events(history.faults, since) for name, history in histories.items()}
    candidates = [
        name
        for name, found in events.items()
        if len({run for _, run in found}) >= _LEAST_RUNS
        and now - max(loss.time for loss, _ in histories[name].faults) < _EXPIRY_DAYS * _DAY_SECONDS
    ]
    reasons: dict[str, str] = {}
    # The second pass leaves the first's suspects out of what is usual, so they hide no others.
    for _ in range(2):
        usual_events = sum(len(found) for name, found in events.items() if name not in reasons)
        usual_hours = sum(used for name, used in hours.items() if name not in reasons)
        for name in [name for name in candidates if name not in reasons]:
            count = len(events[name])
            others_hours = usual_hours - hours[name]
            if others_hours <= 0:
                continue
            rate = max(_LEAST_FAULTS_PER_HOUR, (usual_events - count) / others_hours)
            if _chance_of_at_least(count, rate * hours[name]) < _MAX_CHANCE:
                run_count = len({run for _, run in events[name]})
                reasons[name] = (
                    f"{count} separate faults in {run_count} runs in the last {days} days, where "
                    f"{rate * hours[name]:.2g} would be usual for its {hours[name]:,.0f} hours."
                )
    return reasons


def _hours(periods: Iterable[tuple[float, float]], since: float) -> float:
    """Returns the hours after `since` that any period covers. Jobs may share a host."""
    seconds = sum(max(0.0, end - max(start, since)) for start, end in merge_periods(periods))
    return seconds / _HOUR_SECONDS


def _events(faults: Iterable[tuple[Loss, str]], since: float) -> list[tuple[Loss, str]]:
    """Returns the first fault of each burst after `since`."""
    events: list[tuple[Loss, str]] = []
    counted_at: defaultdict[str, float] = defaultdict(lambda: -math.inf)
    for loss, run in sorted(faults, key=lambda fault: fault[0].time):
        if loss.time < since or loss.time - counted_at[run] < _SAME_RUN_BURST_SECONDS:
            continue
        if not events or loss.time - events[-1][0].time >= _BURST_SECONDS:
            events.append((loss, run))
            counted_at[run] = loss.time
    return events


def _chance_of_at_least(count: int, expected: float) -> float:
    """Returns the upper tail of the Poisson distribution."""
    if expected <= 0:
        return 0.0
    log_chances = (n * math.log(expected) - expected - math.lgamma(n + 1) for n in range(count))
    return 1 - sum(map(math.exp, log_chances))
