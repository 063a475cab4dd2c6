"""Metrics and traces for any OpenTelemetry collector, over OTLP."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from recorders.backends.many_runs import ManyRunsRecorder
from recorders.backends.otel.settings import destination
from recorders.backends.retry import Retrier, raise_failures
from recorders.base import DoctorCheck, Recorder, Update
from recorders.errors import ConfigError
from recorders.job.model import Job
from recorders.registry import importing_sdk, register_recorder

if TYPE_CHECKING:
    from recorders.backends.otel.metrics import Meters
    from recorders.backends.otel.sender import Sender
    from recorders.backends.otel.traces import Traces

__all__ = ["OtelRecorder"]


@register_recorder("otel")
class OtelRecorder(ManyRunsRecorder):
    """Sends metrics, and each attempt as a trace, over OTLP. Options win over `OTEL_*` variables.

    Args:
        endpoint: The collector, such as http://collector:4317.
        protocol: `grpc` or `http/protobuf`. The default is HTTP for port 4318 or an address with
            a path, and gRPC otherwise.
        headers: Sent with every request, as a mapping or as `name=value,name=value`.
        sample_steps: One step in this many becomes a span, with the phases that every step has.
    """

    def __init__(
        self,
        *,
        endpoint: str | None = None,
        protocol: Literal["grpc", "http", "http/protobuf"] | None = None,
        headers: str | Mapping[str, str] | None = None,
        sample_steps: int = 100,
    ) -> None:
        if sample_steps < 1:
            raise ConfigError(
                f"otel.sample_steps is {sample_steps}. Use 1 to trace every step, or more."
            )
        self._sample_steps = sample_steps
        self._metrics_to = destination("metrics", os.environ, endpoint, protocol, headers)
        self._traces_to = destination("traces", os.environ, endpoint, protocol, headers)
        self._meters: Meters | None = None
        self._traces: Traces | None = None
        self._senders: dict[str, Sender] = {}
        self._retrier = Retrier()

    def default_interval_seconds(self, job: Job) -> float:
        millis = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL", "").strip()
        if millis.isdecimal() and int(millis):
            return int(millis) / 1000
        return super().default_interval_seconds(job)

    def export(self, update: Update) -> None:
        if not (self._meters or self._traces):
            self._open(update)
        points = [self._meters.message(update)] if self._meters else []
        spans = self._traces.messages(update) if self._traces else []
        # The first batch of the final update has the failure, if there was one.
        messages = [*spans[:1], *points, *spans[1:]] if update.final else [*points, *spans]
        self._retrier.deliver(messages, update)
        if self._traces:
            self._traces.requeue_unsent(update)
        raise_failures(messages)

    def for_run(self) -> Recorder:
        # The copy shares the senders and the retrier. A sender that was closed opens again.
        return copy.copy(self)

    def close(self) -> None:
        for signal in (self._meters, self._traces):
            if signal:
                signal.sender.close()

    def doctor_check(self) -> DoctorCheck:
        return DoctorCheck(failure_counters=("refused_points", "dropped_spans"))

    def _open(self, update: Update) -> None:
        if not (self._metrics_to or self._traces_to):
            return
        with importing_sdk("otel"):
            from recorders.backends.otel.metrics import Meters
            from recorders.backends.otel.resource import describe
            from recorders.backends.otel.sender import Sender
            from recorders.backends.otel.traces import Traces

        resource = describe(update)
        if self._metrics_to:
            sender = self._senders.setdefault("metrics", Sender(self._metrics_to))
            self._meters = Meters(sender, resource)
        if self._traces_to:
            sender = self._senders.setdefault("traces", Sender(self._traces_to))
            self._traces = Traces(sender, resource, self._sample_steps)
