"""The real peers, each as `function(event, step)`. None touches the network.

Their transports discard what they are given, so a peer is not charged for sending.
"""

from __future__ import annotations

import datetime
import tempfile
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple


class Peer(NamedTuple):
    call: Callable[[Any, int], object]
    #: Waits for its background work.
    flush: Callable[[], object] = lambda: None


def prometheus() -> Peer:
    from prometheus_client import CollectorRegistry, Gauge

    gauge = Gauge("step", "The step.", registry=CollectorRegistry())
    return Peer(lambda event, step: gauge.set(step))


def otel_histogram() -> Peer:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    provider = MeterProvider([InMemoryMetricReader()], shutdown_on_exit=False)
    histogram = provider.get_meter("bench").create_histogram("step")
    return Peer(lambda event, step: histogram.record(step))


def otel_span() -> Peer:
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    class Encoder(SpanExporter):
        def export(self, spans: Any) -> SpanExportResult:
            encode_spans(spans).SerializeToString()
            return SpanExportResult.SUCCESS

    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(Encoder(), max_queue_size=1 << 20))
    tracer = provider.get_tracer("bench")
    return Peer(
        lambda event, step: tracer.start_span("step", attributes={"step": step}).end(),
        provider.force_flush,
    )


def tensorboard_x() -> Peer:
    from tensorboardX import SummaryWriter

    writer = SummaryWriter(tempfile.mkdtemp(dir="."), max_queue=1 << 20)
    return Peer(lambda event, step: writer.add_scalar("step", step, step), writer.flush)


def _goodput(api: object) -> Any:
    """The library, with Cloud Logging's client talking to `api`."""
    import google.cloud.logging
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.logging_v2.client import Client
    from google.cloud.logging_v2.handlers import _monitored_resources
    from ml_goodput_measurement import goodput

    # It would ask the metadata server, at an address that cannot be changed.
    _monitored_resources.retrieve_metadata_server = lambda *args, **kwargs: None
    client = Client(project="bench", credentials=AnonymousCredentials(), _use_grpc=False)
    client._logging_api = api
    google.cloud.logging.Client = lambda: client
    return goodput


def goodput_recorder(write: Callable[[], object] = lambda: None) -> Peer:
    api = SimpleNamespace(write_entries=lambda *args, **kwargs: write())
    recorder = _goodput(api).GoodputRecorder(
        "bench", "bench", logging_enabled=True, background_grace_period_s=0
    )
    return Peer(lambda event, step: recorder.record_step_start_time(step), recorder.flush)


def goodput_of(payloads: Callable[[], Iterator[tuple[float, dict[str, Any]]]]) -> float:
    """Runs GoodputCalculator on a log of `(time, payload)`, and gives its goodput."""

    def list_entries(*args: Any, **kwargs: Any) -> Iterator[SimpleNamespace]:
        for number, (seconds, payload) in enumerate(payloads()):
            stamp = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
            payload["job_name"] = "bench"
            yield SimpleNamespace(payload=payload, timestamp=stamp, insert_id=f"{number:09}")

    api = SimpleNamespace(list_entries=list_entries, write_entries=lambda *a, **k: None)
    calculator = _goodput(api).GoodputCalculator(
        "bench", "bench", cache_dir=tempfile.mkdtemp(dir=".")
    )
    return float(calculator.get_job_goodput(include_badput_breakdown=True)[0]) / 100


PEERS = {
    "prometheus-client": prometheus,
    "OTel histogram": otel_histogram,
    "OTel span": otel_span,
    "tensorboardX": tensorboard_x,
    "ml-goodput-measurement": goodput_recorder,
}
