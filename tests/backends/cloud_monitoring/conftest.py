import tempfile
import time

import grpc
import pytest
from google.cloud import monitoring_v3
from google.cloud.monitoring_v3.services.metric_service.transports import MetricServiceGrpcTransport

from recorders.testing import CloudMonitoringEmulator


@pytest.fixture(autouse=True)
def _own_notes(tmp_path_factory, monkeypatch):
    """Gives each test its own temporary directory, and no Google settings from the machine."""
    path = str(tmp_path_factory.mktemp("tmp"))
    monkeypatch.setenv("TMPDIR", path)
    monkeypatch.setenv("CLOUDSDK_CONFIG", path)
    # Google's libraries print one on the oldest Python that we support.
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::FutureWarning")
    monkeypatch.setattr(tempfile, "tempdir", path)
    for name in (
        "GOOGLE_APPLICATION_CREDENTIALS",
        "GOOGLE_CLOUD_PROJECT",
        "GCLOUD_PROJECT",
        "CLOUDSDK_CORE_PROJECT",
        "CLOUDSDK_COMPUTE_ZONE",
        "TPU_ACCELERATOR_TYPE",
    ):
        monkeypatch.delenv(name, raising=False)


class Clock:
    """Time that passes only when told to, or slept through."""

    def __init__(self):
        self.now = float(int(time.time()))
        self.slept = 0.0

    def time(self):
        return self.now

    monotonic = time

    def time_ns(self):
        return int(self.now * 1e9)

    def sleep(self, seconds):
        self.now += seconds
        self.slept += seconds


@pytest.fixture
def clock(monkeypatch):
    """Replaces the recorder's clock. The emulator of the same test follows it."""
    clock = Clock()
    for module in (
        "gcp",
        "backends.retry",
        "backends.cloud_monitoring.pacing",
        "backends.cloud_monitoring.writer",
        "backends.cloud_monitoring.discovery",
    ):
        monkeypatch.setattr(f"recorders.{module}.time", clock)
    return clock


@pytest.fixture
def emulator(request):
    clock = request.getfixturevalue("clock").time if "clock" in request.fixturenames else None
    with CloudMonitoringEmulator(clock=clock) as emulator:
        yield emulator


@pytest.fixture
def client(emulator):
    """Google's own client, connected to the emulator."""
    with grpc.insecure_channel(emulator.address, [("grpc.enable_http_proxy", 0)]) as channel:
        transport = MetricServiceGrpcTransport(channel=channel)
        yield monitoring_v3.MetricServiceClient(transport=transport)
