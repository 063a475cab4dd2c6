"""Translates a summary into series: Google's workload metrics, and the catalogue as custom ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from recorders.backends.cloud_monitoring.limits import MAX_LABELS, WORKLOAD, WORKLOAD_PROCESS
from recorders.backends.labels import LabelNamer, label_value
from recorders.base import Update
from recorders.job.model import DEFAULT_ROLE, Job
from recorders.metrics import RESERVED_LABELS, STEP_SECONDS, Labels, Sample, StepHistogram
from recorders.summary import CUSTOM, StepTimes, categories

WORKLOAD_PREFIX = "compute.googleapis.com/workload/"
HEARTBEAT_TYPE = "compute.googleapis.com/workload_process/heartbeat"
CUSTOM_PREFIX = "custom.googleapis.com/recorders/"

#: Google's workload resources need a zone that exists, even for a job that runs in none.
FALLBACK_ZONE = "us-central1-a"
#: The labels that tell custom series apart, whatever their resource.
OWN_LABELS = frozenset({"run", "role", "rank", "replica_id", *RESERVED_LABELS})
#: A metric keeps every label key that any job ever gave it, so one job takes only a share.
MAX_EXTRA_LABELS = MAX_LABELS * 2 // 3


@dataclass(frozen=True)
class Place:
    """What labels a process's series. An empty field is not known."""

    project: str = ""
    zone: str = ""
    replica_id: str = "0"
    accelerator_type: str = ""
    cluster_name: str = ""
    instance_id: str = ""

    def filled(self, **found: str) -> Place:
        """A copy in which what was found stands in for what was not known."""
        return replace(self, **{key: getattr(self, key) or found[key] for key in found})


class Distribution(NamedTuple):
    """Step times, and how many are in each bucket of `STEP_SECONDS_BOUNDS`."""

    steps: StepTimes
    counts: Sequence[int]


class Series(NamedTuple):
    """One series' next value. The value's type is the metric's: a DOUBLE is always a float."""

    type: str
    labels: Labels
    value: bool | int | float | Distribution
    unit: str = ""


@dataclass(frozen=True)
class Batch:
    """Series on one resource, to be written with the same time."""

    resource_type: str
    resource_labels: Labels
    #: Metric labels that every series has besides its own.
    labels: Labels
    series: Sequence[Series]


def _workload_resource(job: Job, place: Place) -> dict[str, str]:
    return {
        "location": place.zone or FALLBACK_ZONE,
        "workload_id": label_value(job.run),
        "replica_id": label_value(place.replica_id),
    }


def heartbeat_batch(job: Job, place: Place, *, alive: bool) -> Batch:
    """This process's sign of life. Its `instance_id` keeps two hosts out of one series."""
    # Each role numbers its ranks from 0.
    process = str(job.rank) if job.role == DEFAULT_ROLE else f"{job.rank}/{job.role}"
    resource = {**_workload_resource(job, place), "process_id": label_value(process)}
    labels = {
        "instance_id": label_value(place.instance_id or job.host),
        "local_rank": str(job.local_rank),
    }
    return Batch(WORKLOAD_PROCESS, resource, {}, [Series(HEARTBEAT_TYPE, labels, alive)])


def _badput_source(name: str) -> str:
    """Returns Google's name for a category. One that it lacks goes as a custom event."""
    custom = f"CUSTOM_BADPUT_EVENTS.{name.removeprefix(CUSTOM).upper()}"
    return categories.category(name).google_name or label_value(custom)


class WorkloadMetrics:
    """The leader's series for Google's goodput dashboard."""

    def __init__(self) -> None:
        # The dashboard adds up each source's last value, so one that is gone must be written as 0.
        self._sources: dict[str, float] = {}

    def batch(self, update: Update, place: Place, readings: Sequence[Sample]) -> Batch:
        series = [
            Series(WORKLOAD_PREFIX + name, labels, value)
            for name, labels, value in self._read(update, place, readings)
        ]
        return Batch(WORKLOAD, _workload_resource(update.job, place), {}, series)

    def _read(
        self, update: Update, place: Place, readings: Sequence[Sample]
    ) -> Iterator[tuple[str, Labels, int | float]]:
        summary = update.summary
        values = {sample.metric.name: sample.value for sample in readings}
        common = {"accelerator_type": label_value(place.accelerator_type or "UNKNOWN")}
        if place.cluster_name:
            common["cluster_name"] = label_value(place.cluster_name)
        if "recent_step_seconds" in values:
            yield "performance", {}, values["recent_step_seconds"]
        if "step_deviation_seconds" in values:
            yield "step_time_deviation", common, values["step_deviation_seconds"]
        if "elapsed_seconds" not in values:
            return
        total = {**common, "goodput_source": "TOTAL"}
        yield "goodput_time", total, float(summary.seconds.get("productive", 0))
        for source, seconds in self._badput(summary.seconds).items():
            yield "badput_time", {**common, "badput_source": source}, seconds
        cumulative = {**common, "window_type": "cumulative"}
        yield "total_elapsed_time", cumulative, values["elapsed_seconds"]
        yield "disruptions", cumulative, summary.disruptions
        yield "max_productive_steps", common, summary.last_productive_step or 0
        # Google's library writes the window's type in capitals for these metrics alone.
        whole_run = {**common, "window_type": "CUMULATIVE", "rolling_window_size": "0"}
        for kind, ratio in summary.slice_efficiency.items():
            yield f"{kind}_slice_efficiency", whole_run, ratio
        for window in {window.window_seconds: window for window in summary.windows}.values():
            if window.elapsed_seconds > 0:
                size = {"rolling_window_size": str(window.window_seconds)}
                yield "interval_goodput", {**total, **size}, 100.0 * window.goodput
                for source, seconds in self._badput(window.seconds).items():
                    share = min(100.0, 100 * seconds / window.elapsed_seconds)
                    yield "interval_badput", {**common, **size, "badput_source": source}, share
                interval = {**common, **size, "window_type": "INTERVAL"}
                for kind, ratio in window.slice_efficiency.items():
                    yield f"{kind}_slice_efficiency", interval, ratio

    def _badput(self, categories: Mapping[str, float]) -> dict[str, float]:
        """Seconds by source. Categories with one source, such as `sync` and `Sync`, are added."""
        badput = dict(self._sources)
        for category, seconds in categories.items():
            if category != "productive":
                source = _badput_source(category)
                badput[source] = badput.get(source, 0.0) + seconds
                self._sources[source] = 0.0
        return badput


@dataclass(frozen=True)
class Overlay:
    """The user's changes to custom series."""

    labels: Labels
    resource_type: str
    #: For `generic_task`, the labels to change. For another resource, all of them.
    resource_labels: Labels


class CustomMetrics:
    """The catalogue's metrics, under `custom.googleapis.com`."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._names = LabelNamer("gcp", reserved=OWN_LABELS)
        self._histogram = StepHistogram(upper_inclusive=False)
        self._categories: dict[str, Series] = {}
        #: Cleared when the project's metrics have no room for more label keys.
        self.with_metadata = True

    def batch(self, update: Update, place: Place, readings: Sequence[Sample]) -> Batch:
        job = update.job
        overlay = self._overlay
        labels = {}
        if self.with_metadata:
            labels = self._names.metadata(update, limit=MAX_EXTRA_LABELS - len(overlay.labels))
        own = {"run": job.run, "role": job.role, "rank": job.rank, "replica_id": place.replica_id}
        labels |= {**overlay.labels, **{key: label_value(value) for key, value in own.items()}}
        resource = {}
        if overlay.resource_type == "generic_task":
            resource = {
                "location": place.zone or "global",
                "namespace": labels["role"],
                "job": labels["run"],
                "task_id": labels["rank"],
            }
        resource |= overlay.resource_labels
        return Batch(overlay.resource_type, resource, labels, self._series(update, readings))

    def _series(self, update: Update, readings: Sequence[Sample]) -> list[Series]:
        # Keyed, since names that differ only past a label's length would be one series twice.
        found: dict[tuple[str, ...], Series] = {
            (gone.type, category): gone for category, gone in self._categories.items()
        }
        for sample in readings:
            metric = sample.metric
            if not math.isfinite(sample.value):
                continue
            labels = {key: label_value(value) for key, value in sample.labels.items()}
            kind = CUSTOM_PREFIX + metric.name
            series = Series(kind, labels, sample.value, metric.unit)
            found[(kind, *labels.values())] = series
            if "category" in labels:
                self._categories[labels["category"]] = series._replace(value=0.0)
        everything = list(found.values())
        if (steps := update.summary.process_step_time).count:
            kind = CUSTOM_PREFIX + STEP_SECONDS.name
            value = Distribution(steps, self._histogram.read(update.summary))
            everything.append(Series(kind, {}, value, STEP_SECONDS.unit))
        return everything
