"""Finding credentials and labels, with a metadata server and a token service on loopback."""

import datetime
import functools
import ipaddress
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.cloud.monitoring_v3.services.metric_service.transports import MetricServiceGrpcTransport

from recorders import RecordersError
from recorders.gcp import CloudMonitoringRecorder
from tests.backends.cloud_monitoring.updates import update

TOKEN = "made-up-access-token"
CREATE_CHANNEL = MetricServiceGrpcTransport.create_channel


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.removeprefix("/computeMetadata/v1/")
        server.asked[path] += 1
        server.awake.wait()
        if self.headers["Metadata-Flavor"] != "Google" or server.status != 200:
            self.send_error(server.status if server.status != 200 else 403)
        else:
            self.answer(200 if path in server.values else 404, server.values.get(path, ""))

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.revoked:
            self.answer(400, json.dumps({"error": "invalid_grant", "error_description": "Gone."}))
        else:
            self.answer(200, json.dumps({"access_token": TOKEN, "expires_in": 3600}))

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def google(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.status, server.revoked = Counter(), 200, False
    server.handle_error = lambda *args: None
    server.awake = threading.Event()
    server.awake.set()
    server.values = {
        "project/project-id": "vm-project",
        "instance/zone": "projects/12/zones/us-east5-b",
        "instance/id": "8675309",
        "instance/machine-type": "projects/12/machineTypes/a3-ultragpu-8g",
        "instance/attributes/cluster-name": "big",
    }
    monkeypatch.setenv("GCE_METADATA_HOST", f"127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.awake.set()
    server.shutdown()
    server.server_close()


@pytest.fixture(autouse=True)
def channels(emulator, monkeypatch):
    """Leads the channel meant for Google to the emulator, and lists the credentials given."""
    given = []

    def create_channel(*, credentials, scopes, options):
        given.append(credentials)
        return grpc.insecure_channel(emulator.address, (*options, ("grpc.enable_http_proxy", 0)))

    monkeypatch.setattr(MetricServiceGrpcTransport, "create_channel", create_channel)
    return given


@pytest.fixture(scope="module")
def private_key():
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(*form, serialization.NoEncryption()).decode()


@pytest.fixture
def log_in(google, private_key, tmp_path, monkeypatch):
    def log_in(project=None):
        key = {
            "type": "service_account",
            "project_id": project,
            "client_email": "job@example.com",
            "private_key": private_key,
            "token_uri": f"http://127.0.0.1:{google.server_port}/token",
        }
        (tmp_path / "key.json").write_text(json.dumps(key))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))

    return log_in


def place(emulator):
    (series,) = emulator.series("max_productive_steps")
    assert emulator.refusals == []
    return series.project, series.resource["location"], *sorted(series.labels.values())


def test_the_metadata_server_supplies_what_is_missing(log_in, emulator, channels):
    log_in()
    CloudMonitoringRecorder().export(update())
    assert place(emulator) == ("vm-project", "us-east5-b", "NVIDIA-H200", "big")
    assert emulator.series("workload_process/heartbeat")[0].labels["instance_id"] == "8675309"
    assert [credentials.token for credentials in channels] == [TOKEN]


def test_options_and_credentials_come_before_the_metadata_server(log_in, google, emulator):
    log_in("key-project")
    del google.values["instance/machine-type"]
    google.values["instance/attributes/accelerator-type"] = "v5litepod-16"
    CloudMonitoringRecorder(cluster_name="mine").export(update())
    assert place(emulator) == ("key-project", "us-east5-b", "TPU-v5e", "mine")


@pytest.mark.parametrize("source", ["options", "environment"])
def test_with_project_and_zone_the_metadata_server_is_never_asked(
    log_in, google, emulator, monkeypatch, source
):
    log_in("key-project")
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "environment")
    monkeypatch.setenv("CLOUDSDK_COMPUTE_ZONE", "europe-west4-a")
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v6e-8")
    options = {"project": "options", "zone": "europe-west4-a"} if source == "options" else {}
    CloudMonitoringRecorder(**options).export(update())
    assert place(emulator) == (source, "europe-west4-a", "TPU-v6e")
    assert not google.asked


def test_an_emulator_needs_neither_credentials_nor_metadata(google, emulator, channels):
    CloudMonitoringRecorder(emulator=emulator.address).export(update())
    assert place(emulator) == ("emulator", "us-central1-a", "UNKNOWN")
    assert not google.asked and not channels


def test_a_first_failure_of_the_metadata_server_is_not_final(log_in, google, emulator, clock):
    log_in("p")
    google.status = 503
    recorder = CloudMonitoringRecorder()
    recorder.export(update())
    google.status = 200
    clock.now += 10
    recorder.export(update())
    assert place(emulator) == ("p", "us-east5-b", "NVIDIA-H200", "big")


@pytest.mark.slow
@pytest.mark.parametrize("final", [True, False])
def test_a_hanging_metadata_server_gives_a_fallback_that_stays(
    log_in, google, emulator, clock, caplog, final
):
    log_in("p")
    google.awake.clear()
    recorder = CloudMonitoringRecorder()
    assert not google.asked
    if not final:
        recorder.export(update())
        clock.now += 20
    recorder.export(update(final=final))
    google.awake.set()
    clock.now += 10
    recorder.export(update())
    assert place(emulator) == ("p", "us-central1-a", "UNKNOWN")
    assert emulator.series("step")[0].resource["location"] == "global"
    assert caplog.text.count("no zone was found") == 1


def test_missing_credentials_give_the_fix_and_are_looked_for_again(log_in, emulator, clock):
    recorder = CloudMonitoringRecorder()
    with pytest.raises(RecordersError, match=r"no usable .* application-default login"):
        recorder.export(update())
    log_in("p")
    clock.now += 10
    recorder.export(update())
    assert emulator.latest("goodput_time") == 80


def test_revoked_credentials_give_the_fix(log_in, google, emulator):
    log_in("p")
    google.revoked = True
    with pytest.raises(RecordersError, match=r"invalid_grant.*application-default login"):
        CloudMonitoringRecorder().export(update())
    assert emulator.requests == 0


def test_a_missing_project_gives_the_fix(log_in, google):
    log_in()
    google.values.clear()
    with pytest.raises(RecordersError, match="project=PROJECT_ID"):
        CloudMonitoringRecorder().export(update())


def self_signed(private_key):
    key = serialization.load_pem_private_key(private_key.encode(), None)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "127.0.0.1")])
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM)


def test_googles_own_channel_carries_the_token_over_tls(log_in, private_key, monkeypatch):
    log_in("p")
    certificate, tokens = self_signed(private_key), []

    def create(request, context):
        tokens.append(dict(context.invocation_metadata())["authorization"])
        return b""

    methods = {"CreateTimeSeries": grpc.unary_unary_rpc_method_handler(create)}
    service = grpc.method_handlers_generic_handler("google.monitoring.v3.MetricService", methods)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    identity = grpc.ssl_server_credentials([(private_key.encode(), certificate)])
    host = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', identity)}"
    trust = grpc.ssl_channel_credentials(certificate)
    to_loopback = functools.partial(CREATE_CHANNEL, host, ssl_credentials=trust)
    monkeypatch.setattr(MetricServiceGrpcTransport, "create_channel", to_loopback)
    server.start()
    try:
        CloudMonitoringRecorder().export(update())
    finally:
        server.stop(1).wait()
    assert tokens == [f"Bearer {TOKEN}"] * 3
