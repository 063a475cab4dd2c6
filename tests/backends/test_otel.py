"""The `otel` recorder's metrics, settings and delivery."""

import math
import os
import random
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from recorders import ConfigError, RecordersError, metrics
from recorders.backends.otel import OtelRecorder
from recorders.testing import RecorderConformance
from tests.backends import servers
from tests.backends.servers import attributes
from tests.backends.updates import AWKWARD, JOB, Feeder, entry, step_times, steps
from tests.support import ROOT, eventually, python

SAVE = (entry(1, "START_CHECKPOINT_SAVE"), entry(2, "END_CHECKPOINT_SAVE"))


@pytest.fixture(scope="module")
def rotel():
    with servers.collector() as inbox:
        yield inbox


@pytest.fixture(params=["grpc", "http"])
def protocol(request):
    return request.param


@pytest.mark.slow
class TestConformance(RecorderConformance):
    recorder_type = "otel"

    @pytest.fixture
    def recorder_spec(self, rotel, protocol):
        return {"endpoint": rotel.endpoints[protocol], "protocol": protocol}


def test_a_real_collector_takes_metrics_and_spans(protocol, monkeypatch):
    job = replace(JOB, metadata={"team": AWKWARD, "model": {"size": 7}})
    with servers.collector() as inbox:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", inbox.endpoints[protocol])
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol.replace("http", "http/protobuf"))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
        with Feeder(OtelRecorder(), job) as feed:
            feed(SAVE, final=True, values={"train/loss": 2.5, "bad": math.nan})
        eventually(lambda: inbox.resources() and inbox.spans("checkpoint_save"))
    assert inbox.gauge("goodput_ratio") == [0.75]
    assert inbox.gauge("category_seconds", category="data_loading") == [25]
    assert inbox.gauge("value", name="train/loss") == [2.5]
    assert inbox.gauge("value", name="bad") == [] and feed.counts == {"dropped_values": 1}
    [point] = inbox.metrics("step_seconds")[0].histogram.data_points
    assert tuple(point.explicit_bounds) == metrics.STEP_SECONDS_BOUNDS
    assert point.bucket_counts[list(point.explicit_bounds).index(0.8)] == point.count == 100
    assert attributes(inbox.resources()[0].resource).items() >= {
        ("service.name", "llama"),
        ("service.instance.id", "llama/trainer/0"),
        ("host.name", "node-1"),
        ("process.pid", 7),
        ("recorders.rank", 0),
        ("recorders.metadata.team", AWKWARD),
        ("recorders.metadata.model.size", "7"),
    }


def test_standard_variables_are_honoured(inbox, monkeypatch):
    for name, value in {
        "EXPORTER_OTLP_ENDPOINT": f"{inbox.url}/otlp/",
        "EXPORTER_OTLP_TRACES_ENDPOINT": f"{inbox.url}/my-traces",
        "EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20abc==, x-team=a",
        "EXPORTER_OTLP_TRACES_HEADERS": "x-team=b",
        "SERVICE_NAME": "trainer",
        "RESOURCE_ATTRIBUTES": "host.name=other,k8s.pod.name=pod-0",
        "METRIC_EXPORT_INTERVAL": "2500",
    }.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    feed = Feeder(OtelRecorder(headers={"X-More": "1"}))
    feed(SAVE)
    seen = [(path, h["authorization"], h["x-team"], h["x-more"]) for path, h, _ in inbox.requests]
    assert seen == [("/otlp/v1/metrics", "Bearer abc==", "a", "1"), ("/my-traces", None, "b", "1")]
    resource = attributes(inbox.resources()[0].resource)
    assert (resource["service.name"], resource["host.name"]) == ("trainer", "other")
    assert feed.recorder.default_interval_seconds(JOB) == 2.5


@pytest.mark.parametrize(
    ("name", "value", "paths"),
    [
        ("OTEL_SDK_DISABLED", "True", []),
        ("OTEL_METRICS_EXPORTER", "none", ["/v1/traces"]),
        ("OTEL_TRACES_EXPORTER", "none", ["/v1/metrics"]),
        ("OTEL_TRACES_SAMPLER", "always_off", ["/v1/metrics"]),
    ],
)
def test_signals_can_be_switched_off(name, value, paths, inbox, otel, monkeypatch):
    monkeypatch.setenv(name, value)
    otel()(SAVE, final=True)
    assert [path for path, _, _ in inbox.requests] == paths


def test_deltas_carry_over_a_failed_export(inbox, otel, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta")
    feed = otel()
    feed(process_step_time=step_times((1, 10)))
    inbox.status = lambda path: 503
    with pytest.raises(RecordersError):
        feed(process_step_time=step_times((1, 12)))
    inbox.status = lambda path: 200
    feed(process_step_time=step_times((1, 15)))
    first, second = (metric.histogram.data_points[0] for metric in inbox.metrics("step_seconds"))
    assert (first.count, second.count, second.sum) == (10, 5, 5)
    assert second.start_time_unix_nano == first.time_unix_nano


def test_spans_wait_out_an_outage_up_to_a_limit(inbox, otel, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "600")
    feed = otel(sample_steps=1)
    inbox.status = lambda path: 503
    with pytest.raises(RecordersError, match="503"):
        feed(steps(range(400)))
    inbox.status = lambda path: 200
    feed()
    assert len(inbox.spans()) == 600 and feed.counts == {"dropped_spans": 200}


@pytest.mark.parametrize("status", [404, 400, 302])
def test_refused_metrics_do_not_stop_traces(status, inbox, otel):
    inbox.status = lambda path: status if "metrics" in path else 200
    with pytest.raises(RecordersError, match=str(status)) as caught:
        otel()(SAVE)
    assert ("OTEL_METRICS_EXPORTER=none" in str(caught.value)) == (status == 404)
    assert len(inbox.spans("checkpoint_save")) == 1


def test_a_partial_refusal_is_counted(inbox, otel):
    answer = ExportTraceServiceResponse(partial_success={"rejected_spans": 1})
    inbox.answer = answer.SerializeToString()
    feed = otel()
    feed(SAVE)
    assert feed.counts == {"dropped_spans": 1, "refused_points": 1}


@pytest.mark.slow
@pytest.mark.parametrize("backend", [servers.hung, servers.dead])
def test_a_lost_collector_costs_neither_the_deadline_nor_random_state_nor_a_secret(
    backend, protocol, monkeypatch, caplog
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "300")
    state = random.getstate()
    with backend() as address:
        options = {"endpoint": f"http://me:s3cret@{address}", "headers": "token=s3cret"}
        with Feeder(OtelRecorder(protocol=protocol, **options)) as feed:
            began = time.monotonic()
            with pytest.raises(RecordersError, match=address) as caught:
                feed(SAVE, final=True, within=0.5)
    assert time.monotonic() - began < 30
    assert random.getstate() == state
    assert "s3cret" not in f"{caught.value} {vars(feed.recorder)}"
    assert feed.counts == {"dropped_spans": 2} and not caplog.messages


@pytest.fixture
def certificate(tmp_path, monkeypatch):
    """One self-signed pair, which both ends present and trust."""
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    command += " -keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([servers.binary("openssl"), *command.split()], check=True, capture_output=True)
    for name, file in {
        "CERTIFICATE": "cert",
        "CLIENT_CERTIFICATE": "cert",
        "CLIENT_KEY": "key",
    }.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", f"{file}.pem")
    return tmp_path / "cert.pem", tmp_path / "key.pem"


def test_mutual_tls_over_http(certificate):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate[0])
    context.load_cert_chain(*certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    with servers.Inbox(context) as inbox:
        Feeder(OtelRecorder(endpoint=inbox.url, protocol="http"))()
    assert inbox.gauge("goodput_ratio") == [0.75]


@pytest.mark.slow
def test_a_real_collector_behind_mutual_tls_is_reached_only_if_trusted(
    certificate, protocol, monkeypatch
):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate[0])
    context.load_cert_chain(*certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2", "http/1.1"])
    with servers.collector() as inbox, servers.tls_proxy(context, inbox.endpoints[protocol]) as url:
        with Feeder(OtelRecorder(endpoint=url, protocol=protocol)) as feed:
            feed(SAVE, final=True)
        eventually(lambda: inbox.gauge("goodput_ratio") and inbox.spans("checkpoint_save"))
        monkeypatch.delenv("OTEL_EXPORTER_OTLP_CERTIFICATE")
        untrusting = Feeder(OtelRecorder(endpoint=url, protocol=protocol))
        with untrusting, pytest.raises(RecordersError, match=r"(?i)certificate|handshake"):
            untrusting(SAVE)


def test_mutual_tls_and_headers_over_grpc(certificate):
    def refuse(request, context):
        token = dict(context.invocation_metadata())["authorization"]
        context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{token} has expired")

    service = "opentelemetry.proto.collector.metrics.v1.MetricsService"
    methods = {"Export": grpc.unary_unary_rpc_method_handler(refuse)}
    cert, key = (path.read_bytes() for path in certificate)
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler(service, methods)])
        credentials = grpc.ssl_server_credentials([(key, cert)], cert, require_client_auth=True)
        endpoint = f"https://127.0.0.1:{server.add_secure_port('127.0.0.1:0', credentials)}"
        server.start()
        try:
            with pytest.raises(RecordersError, match=r"Bearer \*\*\* has expired.*`headers`"):
                Feeder(OtelRecorder(endpoint=endpoint, headers="authorization=Bearer s3cret"))()
        finally:
            server.stop(0).wait()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PROTOCOL", "http/json"),
        ("ENDPOINT", "http://me:s3cret@host:port"),
        ("HEADERS", "Authorization: Bearer s3cret"),
        ("HEADERS", "token=s3cret%0Ax"),
        ("TRACES_TIMEOUT", "soon"),
        ("COMPRESSION", "zip"),
    ],
)
def test_a_bad_variable_is_named_and_a_secret_is_not(name, value, monkeypatch):
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    with pytest.raises(ConfigError, match=f"OTEL_EXPORTER_OTLP_{name}") as caught:
        OtelRecorder()
    assert "s3cret" not in str(caught.value)


@pytest.mark.slow
def test_twenty_lives_leave_no_thread_or_socket(rotel, protocol):
    def life():
        with Feeder(OtelRecorder(endpoint=rotel.endpoints[protocol], protocol=protocol)) as feed:
            feed(SAVE, final=True)

    life()
    threads, files = threading.active_count(), len(os.listdir("/dev/fd"))
    for _ in range(20):
        life()
    eventually(lambda: threading.active_count() <= threads)
    eventually(lambda: len(os.listdir("/dev/fd")) < files + 10)


@pytest.mark.slow
def test_a_forked_child_starts_no_thread_and_sends_nothing(inbox):
    script = """
        import os, sys, threading
        from recorders.otel import OtelRecorder
        from tests.backends.updates import Feeder
        feed = Feeder(OtelRecorder(endpoint=sys.argv[1], protocol="http"))
        feed()
        threading.Thread.start = lambda self: print("a thread started")
        if os.fork():
            os.wait()
    """
    result = python(script, inbox.url, env={"PYTHONPATH": str(ROOT)})
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert len(inbox.requests) == 1
