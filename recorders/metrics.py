"""The catalogue of metrics. Every recorder takes its numbers from here, so none can disagree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, get_args

from recorders.job.model import Job
from recorders.summary import Outcome, Summary
from recorders.summary.findings import FINDING_KINDS

Labels = Mapping[str, str]
_Readings = list[tuple[Labels, float | None]]

#: Bounds for histograms of step time, in seconds: 1 ms to 1,000 s, ten to each power of ten.
STEP_SECONDS_BOUNDS = (
    *(
        round(mantissa * 10.0**power, 6)
        for power in range(-3, 3)
        for mantissa in (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.4, 8)
    ),
    1000.0,
)
#: Each host that a finding names is one more series. Beyond this many, they share `other`.
_MAX_CULPRIT_HOSTS = 50


@dataclass(frozen=True)
class Metric:
    """One quantity. All are gauges: even a run's totals fall when steps turn out to be wasted."""

    name: str
    #: In UCUM, as OpenTelemetry and Cloud Monitoring write it.
    unit: str
    #: `run`: one value for the whole run, from the leader. `process`: one for each process.
    scope: Literal["run", "process"]
    meaning: str
    read: Callable[[Summary], float | _Readings | None]
    labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sample:
    """One reading of a metric."""

    metric: Metric
    labels: Labels
    value: float

    @property
    def path(self) -> str:
        """Name and labels in one, for backends without labels: `category_seconds/stall`."""
        return "/".join((self.metric.name, *self.labels.values()))


def _by(label: str, values: Mapping[str, float]) -> _Readings:
    return [({label: key}, value) for key, value in values.items()]


def _findings_by_cause(summary: Summary) -> _Readings:
    hosts = Counter(finding.host or "unknown" for finding in summary.findings)
    named = {host for host, _ in hosts.most_common(_MAX_CULPRIT_HOSTS)}
    counts: Counter[tuple[str, str, str]] = Counter()
    for finding in summary.findings:
        host = finding.host or "unknown"
        counts[finding.kind, finding.root_cause, host if host in named else "other"] += 1
    return [
        ({"kind": kind, "root_cause": root_cause, "culprit_host": host}, count)
        for (kind, root_cause, host), count in counts.items()
    ]


def _readings(summary: Summary) -> _Readings:
    return [
        ({"name": name, "device": device} if device else {"name": name}, value)
        for name, by_device in summary.readings.items()
        for device, value in by_device.items()
    ]


def _throughput(name: str, unit: str, meaning: str) -> Metric:
    return Metric(name, unit, "run", meaning, lambda s: s.throughput.get(name))


CATALOGUE = (
    Metric("goodput_ratio", "1", "run", "Productive time over elapsed time.", lambda s: s.goodput),
    Metric(
        "effective_goodput_ratio",
        "1",
        "run",
        "Productive time less `slow_step_seconds`, over elapsed time.",
        lambda s: s.effective_goodput,
    ),
    Metric(
        "slow_step_seconds",
        "s",
        "run",
        "Productive time beyond the run's own healthy pace, from slowdowns and stragglers.",
        lambda s: s.slow_step_seconds,
    ),
    Metric(
        "elapsed_seconds",
        "s",
        "run",
        "Time since the run's first event.",
        lambda s: s.elapsed_seconds,
    ),
    Metric(
        "category_seconds",
        "s",
        "run",
        "Time in each category. They add up to the elapsed time.",
        lambda s: _by("category", s.seconds),
        ("category",),
    ),
    Metric(
        "window_goodput_ratio",
        "1",
        "run",
        "Goodput over the most recent `window` seconds.",
        lambda s: [({"window": str(w.window_seconds)}, w.goodput) for w in s.windows],
        ("window",),
    ),
    Metric(
        "disruptions",
        "{disruption}",
        "run",
        "Attempts that ended badly, and rollbacks.",
        lambda s: s.disruptions,
    ),
    Metric(
        "last_productive_step",
        "{step}",
        "run",
        "The last step that finished and was kept.",
        lambda s: s.last_productive_step,
    ),
    Metric(
        "accelerator_hours",
        "h",
        "run",
        "Elapsed time, times the accelerators held.",
        lambda s: s.accelerator_hours,
    ),
    _throughput("tokens_per_second", "1/s", "Tokens of kept steps over productive time."),
    _throughput("samples_per_second", "1/s", "Samples of kept steps over productive time."),
    _throughput("mfu", "1", "Model FLOPs over the accelerators' peak, in productive time."),
    Metric(
        "findings",
        "{finding}",
        "run",
        "Findings so far, such as crashes, hangs and stragglers.",
        lambda s: [
            ({"kind": kind}, sum(f.kind == kind for f in s.findings)) for kind in FINDING_KINDS
        ],
        ("kind",),
    ),
    Metric(
        "findings_by_cause",
        "{finding}",
        "run",
        "The same findings, by root cause and by the host of the rank that caused each.",
        _findings_by_cause,
        ("kind", "root_cause", "culprit_host"),
    ),
    Metric(
        "outcome",
        "{flag}",
        "run",
        "1 for the run's present outcome, and 0 for the others.",
        lambda s: [({"outcome": outcome}, s.outcome == outcome) for outcome in get_args(Outcome)],
        ("outcome",),
    ),
    Metric(
        "heartbeat",
        "{flag}",
        "process",
        "1 while the process runs and makes progress; 0 when it is stalled or has ended.",
        lambda s: s.outcome == "running" and not s.stalled,
    ),
    Metric(
        "stalled", "{flag}", "process", "1 while a step or phase is stalled.", lambda s: s.stalled
    ),
    Metric("step", "{step}", "process", "The last step started.", lambda s: s.last_step),
    Metric(
        "since_step_seconds",
        "s",
        "process",
        "Time since a step last started or ended.",
        lambda s: s.seconds_since_step,
    ),
    Metric(
        "recent_step_seconds",
        "s",
        "process",
        "The median self time of the last 50 steps.",
        lambda s: s.step_time.recent,
    ),
    Metric(
        "step_deviation_seconds",
        "s",
        "process",
        "The mean distance of those steps from their median.",
        lambda s: s.step_time.deviation,
    ),
    Metric(
        "value",
        "{value}",
        "process",
        "The latest of each of the loop's own values, such as the loss.",
        lambda s: _by("name", s.values),
        ("name",),
    ),
    Metric(
        "reading",
        "{value}",
        "process",
        "The latest of each of the samplers' readings. Its name has its unit.",
        _readings,
        ("name", "device"),
    ),
    Metric(
        "problems",
        "{problem}",
        "process",
        "What went wrong in measuring: lost events, failed exports.",
        lambda s: _by("name", s.counters),
        ("name",),
    ),
)

#: The labels that a job's metadata may not take. Jobs had `device` there before any metric did, so
#: it gives way only on a reading that has a device.
RESERVED_LABELS = frozenset(key for metric in CATALOGUE for key in metric.labels) - {"device"}

#: The one histogram. `StepHistogram` reads its counts.
STEP_SECONDS = Metric(
    "step_seconds",
    "s",
    "process",
    "A histogram of the self time of this process's steps.",
    lambda s: None,
)


class StepHistogram:
    """Counts for `STEP_SECONDS_BOUNDS` that only grow from one summary to the next.

    A summary places each of its fine buckets by its mean, which can drift across a bound. A
    backend would take the count that then falls for a restart, so steps once placed stay put.
    """

    def __init__(self, *, upper_inclusive: bool = True) -> None:
        self._upper_inclusive = upper_inclusive
        self._counts = [0] * (len(STEP_SECONDS_BOUNDS) + 1)

    def read(self, summary: Summary) -> list[int]:
        """Returns the steps in each bucket. They start again if the summary is of a new process."""
        times = summary.process_step_time
        counts = times.counts(STEP_SECONDS_BOUNDS, upper_inclusive=self._upper_inclusive)
        added = sum(counts) - sum(self._counts)
        if added >= 0:
            placed = 0
            below = zip(accumulate(counts), accumulate(self._counts), strict=True)
            for index, (now, before) in enumerate(list(below)):
                here = max(0, min(now - before, added) - placed)
                counts[index] = self._counts[index] + here
                placed += here
        self._counts = counts
        return list(counts)


def samples(summary: Summary, job: Job) -> Iterator[Sample]:
    """Reads every metric that this process should publish and that has a value.

    Only the metric `value` can be NaN or infinite.
    """
    owns_run = job.leader and summary.whole_run and summary.elapsed_seconds > 0
    for metric in CATALOGUE:
        if metric.scope == "run" and not owns_run:
            continue
        reading = metric.read(summary)
        for labels, value in reading if isinstance(reading, list) else [({}, reading)]:
            if value is not None:
                yield Sample(metric, labels, float(value))
