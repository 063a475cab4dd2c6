import os
import tempfile

import pytest

from recorders.backends.otel import OtelRecorder
from tests.backends import servers
from tests.backends.updates import Feeder


@pytest.fixture(autouse=True)
def _no_backend_of_this_machine(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OTEL_", "MLFLOW_TRACKING", "MLFLOW_RUN", "MLFLOW_EXPERIMENT")):
            monkeypatch.delenv(name)


@pytest.fixture
def own_notes(tmp_path_factory, monkeypatch):
    """Gives the test its own temporary directory, where recorders keep their notes."""
    path = str(tmp_path_factory.mktemp("tmp"))
    monkeypatch.setenv("TMPDIR", path)
    monkeypatch.setattr(tempfile, "tempdir", path)


@pytest.fixture
def inbox():
    with servers.Inbox() as inbox:
        yield inbox


@pytest.fixture
def otel(inbox):
    """Makes `otel` recorders that send to the inbox."""
    return lambda **options: Feeder(OtelRecorder(endpoint=inbox.url, protocol="http", **options))
