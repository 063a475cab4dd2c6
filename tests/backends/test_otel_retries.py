"""OTLP's table of retryable answers, over HTTP and against a real gRPC server."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from recorders import RecordersError
from recorders.backends.otel import OtelRecorder
from recorders.testing import RecorderConformance
from tests.backends.updates import Feeder, entry, steps

CRASH = (entry(1, "FAILURE", details={"type": "RuntimeError", "fatal": True}),)
RETRYABLE = {
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNAVAILABLE",
    "DATA_LOSS",
}


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The recorder's pauses, which move its clock and take no time."""
    pauses = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(pauses), sleep=pauses.append)
    monkeypatch.setattr("recorders.backends.retry.time", clock)
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
    return pauses


def refuse_once(inbox, status):
    statuses = [status]
    inbox.status = lambda path: statuses.pop() if statuses else 200


@pytest.mark.slow
class TestConformance(RecorderConformance):
    recorder_type = "otel"

    @pytest.fixture
    def recorder_spec(self, inbox):
        return {"endpoint": inbox.url, "protocol": "http"}

    @pytest.fixture
    def flap_backend(self, inbox):
        return lambda: refuse_once(inbox, 503) or (lambda: inbox.spans("failure"))


@pytest.mark.parametrize("status", [400, 401, 404, 408, 413, 429, 500, 501, 502, 503, 504])
def test_http_retries_exactly_the_four_statuses_after_the_time_asked(status, inbox, otel, pauses):
    refuse_once(inbox, status)
    inbox.retry_after = "7"
    with suppress(RecordersError):
        otel()(CRASH, final=True, within=600)
    is_retryable = status in (429, 502, 503, 504)
    assert len(inbox.spans("failure")) == len(pauses) == is_retryable
    assert all(4 < pause < 7.5 for pause in pauses)


@pytest.mark.slow
@pytest.mark.parametrize("has_retry_info", [False, True])
@pytest.mark.parametrize("code", [code for code in grpc.StatusCode if code.name != "OK"])
def test_grpc_retries_exactly_the_codes_of_the_table(code, has_retry_info, pauses):
    requests = []

    def export(request, context):
        requests.append(ExportTraceServiceRequest.FromString(request))
        if len(requests) == 2:
            status = status_pb2.Status(code=code.value[0], message="busy")
            if has_retry_info:
                status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": 7}))
            context.abort_with_status(rpc_status.to_status(status))
        return b""

    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler(service, methods)])
        endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        with Feeder(OtelRecorder(endpoint=endpoint)) as feed, suppress(RecordersError):
            feed(steps([0]))
            feed(CRASH, final=True, within=600)
        server.stop(0).wait()
    is_retryable = code.name in RETRYABLE or (code.name == "RESOURCE_EXHAUSTED" and has_retry_info)
    assert len(requests) == 2 + is_retryable
    assert [pause > 4 for pause in pauses] == ([has_retry_info] if is_retryable else [])


def test_the_failure_goes_first_and_a_refused_batch_does_not_take_the_others(inbox, otel):
    statuses = [200, 400]
    inbox.status = lambda path: statuses.pop(0) if statuses else 200
    feed = otel(sample_steps=1)
    with pytest.raises(RecordersError, match="400"):
        feed([*CRASH, *steps(range(400), start=2)], final=True)
    assert inbox.spans()[0].name == "failure"
    assert (len(inbox.spans()), feed.counts) == (802 - 256, {"dropped_spans": 256})


def test_the_reason_for_a_partial_success_is_logged_once(inbox, otel, caplog):
    partial = {"rejected_spans": 1, "error_message": "too old, s3cret"}
    inbox.answer = ExportTraceServiceResponse(partial_success=partial).SerializeToString()
    feed = otel(headers="token=s3cret")
    feed(CRASH)
    feed(final=True)
    [line] = caplog.messages
    assert line.endswith("too old, ***")


def test_the_reason_for_a_refusal_over_http_is_shown(inbox, otel):
    inbox.status = lambda path: 400
    inbox.answer = status_pb2.Status(message="unknown tenant").SerializeToString()
    with pytest.raises(RecordersError, match="status 400 unknown tenant"):
        otel()(CRASH)


def test_a_span_that_ends_on_another_thread_ends_then(inbox, otel):
    start = entry(1, "START_CHECKPOINT_SAVE", thread=1)
    otel()([start, entry(2, "END_CHECKPOINT_SAVE", thread=2), entry(9, "END_JOB")], final=True)
    [span] = inbox.spans("checkpoint_save")
    assert span.end_time_unix_nano - span.start_time_unix_nano == 10**9
