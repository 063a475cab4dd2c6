"""Real backends on loopback, and readers for what they stored."""

import contextlib
import gzip
import http.server
import importlib.util
import json
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from tests.support import eventually


def binary(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def get(url):
    with urllib.request.urlopen(url, timeout=30) as answer:
        return answer.read().decode()


@contextlib.contextmanager
def running(command, *ports):
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet)
    try:
        eventually(lambda: all(map(listening, ports)) or process.poll() is not None)
        assert process.poll() is None, f"{command} ended at once"
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def hung():
    """The address of a server that accepts and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


@contextlib.contextmanager
def dead():
    """An address that refuses connections, and that nothing else can take meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def attributes(owner):
    values = ((a.key, a.value) for a in owner.attributes)
    return {key: getattr(value, value.WhichOneof("value")) for key, value in values}


class Inbox(http.server.ThreadingHTTPServer):
    """Keeps the HTTP requests it is sent, decodes the OTLP ones, and fails on demand."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _InboxHandler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.requests = []
        self.status = lambda path: 200
        self.answer = b""
        self.retry_after = None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def _decoded(self, ending, message):
        return [message.FromString(body) for path, _, body in self.requests if ending in path]

    def resources(self):
        requests = self._decoded("metrics", ExportMetricsServiceRequest)
        return [resource for request in requests for resource in request.resource_metrics]

    def metrics(self, name):
        scopes = [scope for resource in self.resources() for scope in resource.scope_metrics]
        return [m for scope in scopes for m in scope.metrics if m.name == f"recorders.{name}"]

    def gauge(self, name, /, **labels):
        points = [point for metric in self.metrics(name) for point in metric.gauge.data_points]
        points.sort(key=lambda point: point.time_unix_nano)
        return [point.as_double for point in points if attributes(point) == labels]

    def spans(self, name=None):
        return [
            span
            for request in self._decoded("traces", ExportTraceServiceRequest)
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if name in (None, span.name)
        ]


class _InboxHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.headers["content-encoding"] == "gzip":
            body = gzip.decompress(body)
        status = self.server.status(self.path)
        if status == 200:
            self.server.requests.append((self.path, self.headers, body))
        self.send_response(status)
        self.send_header("content-type", "application/x-protobuf")
        self.send_header("content-length", str(len(self.server.answer)))
        if self.server.retry_after:
            self.send_header("retry-after", self.server.retry_after)
        self.send_header("location", "/elsewhere")
        self.end_headers()
        self.wfile.write(self.server.answer)

    do_PUT = do_POST

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def collector():
    """rotel, a real OTLP collector. It passes what it accepts on to an inbox."""
    spec = importlib.util.find_spec("rotel") or pytest.skip("rotel is not installed")
    grpc, http = free_port(), free_port()
    with Inbox() as inbox:
        command = [
            *(Path(spec.origin).with_name("rotel-agent"), "start", "--batch-timeout", "50ms"),
            *("--otlp-grpc-endpoint", f"127.0.0.1:{grpc}"),
            *("--otlp-http-endpoint", f"127.0.0.1:{http}"),
            *("--otlp-exporter-endpoint", inbox.url, "--otlp-exporter-protocol", "http"),
        ]
        inbox.endpoints = {"grpc": f"http://127.0.0.1:{grpc}", "http": f"http://127.0.0.1:{http}"}
        with running(command, grpc, http):
            yield inbox


@contextlib.contextmanager
def tls_proxy(context, url):
    """Ends TLS in front of a plain server, as an ingress does. Yields its own URL."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with (
                contextlib.suppress(OSError),
                context.wrap_socket(self.request, server_side=True) as client,
                socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(url).port)) as server,
            ):
                while True:
                    source = select.select([client, server], [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    (server if source is client else client).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        yield f"https://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()


@contextlib.contextmanager
def pushgateway():
    port = free_port()
    flags = (f"--web.listen-address=127.0.0.1:{port}", "--persistence.file=")
    with running([binary("prometheus-pushgateway"), *flags], port):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def prometheus(directory, target):
    """A real Prometheus that scrapes the target. Yields a function from a query to its values."""
    port = free_port()
    job = {"job_name": "training", "scrape_interval": "500ms"}
    config = directory / "prometheus.yml"
    config.write_text(
        json.dumps({"scrape_configs": [{**job, "static_configs": [{"targets": [target]}]}]})
    )

    def query(expression):
        url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
        return [float(row["value"][1]) for row in json.loads(get(url))["data"]["result"]]

    def scraping():
        with contextlib.suppress(OSError):
            return query("up")

    flags = (f"--config.file={config}", f"--storage.tsdb.path={directory / 'tsdb'}")
    with running([binary("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"], port):
        eventually(scraping)
        yield query


def check_metrics(text):
    command = [binary("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def read_tensorboard(directory):
    """`{tag: [(step, value), ...]}` by the reader that TensorBoard's own server uses."""
    reader = EventAccumulator(str(directory), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(e.step, make_ndarray(e.tensor_proto).item()) for e in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }
