"""The catalogue as OTLP metrics."""

from __future__ import annotations

import math
import os
import time

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from recorders import metrics
from recorders.backends.labels import LabelNamer
from recorders.backends.otel.sender import Sender
from recorders.backends.retry import Message
from recorders.base import Update


class Meters:
    """Builds points from the summary itself: instruments would keep a second set of totals."""

    def __init__(self, sender: Sender, resource: Resource) -> None:
        self.sender = sender
        self._resource = resource
        self._names = LabelNamer("otel", str, max_bytes=256)
        self._histogram = metrics.StepHistogram()
        preference = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "")
        self._delta = preference.strip().lower() in ("delta", "lowmemory")
        # What the histogram's point counts from. Only deltas ever move it on.
        self._since_ns = time.time_ns()
        self._counts_before = self._nothing = [0] * (len(metrics.STEP_SECONDS_BOUNDS) + 1)
        self._total_before = 0.0
        self._steps = 0

    def message(self, update: Update) -> Message:
        """Returns the present values to send. After a failure, the next ones stand in for them."""
        now = max(time.time_ns(), self._since_ns + 1)
        counts = self._histogram.read(update.summary)
        total = update.summary.process_step_time.total
        if sum(counts) < self._steps:  # `watch` is following a job that restarted.
            self._since_ns = now - 1
            self._counts_before = self._nothing
            self._total_before = 0.0
        self._steps = sum(counts)

        readings = [*self._gauges(update, now), *self._step_seconds(counts, total, now)]
        scope = sdk.ScopeMetrics(InstrumentationScope("recorders"), readings, "")
        data = sdk.MetricsData([sdk.ResourceMetrics(self._resource, [scope], "")])
        request = encode_metrics(data)

        def send(timeout_seconds: float) -> None:
            partial = self.sender.send(request, ExportMetricsServiceResponse, timeout_seconds)
            if self._delta:
                self._since_ns = now
                self._counts_before = counts
                self._total_before = total
            if partial.rejected_data_points:
                update.count("refused_points", partial.rejected_data_points)

        return self.sender.message(send)

    def _gauges(self, update: Update, now: int) -> list[sdk.Metric]:
        points: dict[metrics.Metric, list[sdk.NumberDataPoint]] = {}
        for sample in metrics.samples(update.summary, update.job):
            if not math.isfinite(sample.value):
                update.count("dropped_values", 1)
                continue
            labels = {key: self._names.get(text, update) for key, text in sample.labels.items()}
            point = sdk.NumberDataPoint(labels, self._since_ns, now, sample.value)
            points.setdefault(sample.metric, []).append(point)
        return [_metric(metric, sdk.Gauge(found)) for metric, found in points.items()]

    def _step_seconds(self, counts: list[int], total: float, now: int) -> list[sdk.Metric]:
        counts = [count - before for count, before in zip(counts, self._counts_before, strict=True)]
        if not any(counts):
            return []
        point = sdk.HistogramDataPoint(
            attributes={},
            start_time_unix_nano=self._since_ns,
            time_unix_nano=now,
            count=sum(counts),
            sum=total - self._total_before,
            bucket_counts=counts,
            explicit_bounds=metrics.STEP_SECONDS_BOUNDS,
            min=None,
            max=None,
        )
        kinds = sdk.AggregationTemporality
        histogram = sdk.Histogram([point], kinds.DELTA if self._delta else kinds.CUMULATIVE)
        return [_metric(metrics.STEP_SECONDS, histogram)]


def _metric(metric: metrics.Metric, data: sdk.Gauge | sdk.Histogram) -> sdk.Metric:
    return sdk.Metric(f"recorders.{metric.name}", metric.meaning, metric.unit, data)
