"""Turns summaries into Prometheus's metric families."""

from __future__ import annotations

import time
from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING

from recorders import metrics
from recorders.backends.labels import LabelNamer, label_value
from recorders.base import Update
from recorders.job.model import Job
from recorders.registry import importing_sdk

if TYPE_CHECKING:
    from prometheus_client import Metric

_MAX_LABELS = 20
_VALUE_BYTES = 256
# Prometheus sets `job` and `instance`, and the last two have a meaning in its queries.
_RESERVED = {"run", "role", "rank", "host", "job", "instance", "le", "quantile"}.union(
    metrics.RESERVED_LABELS
)
_BOUNDS = (*(str(float(bound)) for bound in metrics.STEP_SECONDS_BOUNDS), "+Inf")


def identity(job: Job) -> dict[str, str]:
    """Returns the labels that name a rank across its restarts."""
    return {"run": label_value(job.run), "role": label_value(job.role), "rank": str(job.rank)}


class Families:
    """Reads one run's updates, and keeps its labels and histogram steady from one to the next."""

    def __init__(self) -> None:
        self._keys = LabelNamer("prometheus", reserved=_RESERVED)
        self._values = LabelNamer("prometheus", str, max_bytes=_VALUE_BYTES)
        self._histogram = metrics.StepHistogram()

    def read(self, update: Update) -> list[Metric]:
        """Returns every metric of the update."""
        with importing_sdk("prometheus"):
            from prometheus_client import Metric

        summary = update.summary
        common = {
            **self._keys.metadata(update, limit=_MAX_LABELS, value_bytes=_VALUE_BYTES),
            **identity(update.job),
            "host": label_value(update.job.host, _VALUE_BYTES),
        }
        families: dict[str, Metric] = {}

        def add(name: str, meaning: str, labels: metrics.Labels, value: float) -> None:
            name = f"recorders_{name}"
            if name not in families:
                families[name] = Metric(name, meaning, "gauge")
            families[name].add_sample(name, {**common, **labels}, value)

        for sample in metrics.samples(summary, update.job):
            name = sample.metric.name
            value = sample.value
            if sample.metric.unit == "h":  # Prometheus takes base units only.
                name = name.removesuffix("hours") + "seconds"
                value = value * 3600
            labels = {key: self._values.get(text, update) for key, text in sample.labels.items()}
            if "culprit_host" in labels:  # Otherwise `sum by (host)` would blame the leader's.
                labels["host"] = labels["culprit_host"]
            add(name, sample.metric.meaning, labels, value)
        # A file or a gateway goes on serving a dead process's numbers. This gives their age.
        add("updated_timestamp_seconds", "When these metrics were written.", {}, time.time())

        name = f"recorders_{metrics.STEP_SECONDS.name}"
        histogram = Metric(name, metrics.STEP_SECONDS.meaning, "histogram")
        counts = self._histogram.read(summary)
        bucket_name = f"{name}_bucket"
        for bound, count in zip(_BOUNDS, accumulate(counts), strict=True):
            histogram.add_sample(bucket_name, {**common, "le": bound}, count)
        histogram.add_sample(f"{name}_count", common, sum(counts))
        histogram.add_sample(f"{name}_sum", common, summary.process_step_time.total)
        return [*families.values(), histogram]


def merged(runs: Iterable[list[Metric]]) -> list[Metric]:
    """Returns one family for each name, with the samples of all runs. A page may have no more."""
    with importing_sdk("prometheus"):
        from prometheus_client import Metric

    by_name: dict[str, Metric] = {}
    for families in runs:
        for family in families:
            if family.name not in by_name:
                by_name[family.name] = Metric(family.name, family.documentation, family.type)
            by_name[family.name].samples += family.samples
    return list(by_name.values())
