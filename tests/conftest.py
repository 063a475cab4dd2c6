"""Keeps every test away from the cloud and from the machine's own launcher and settings."""

import os
import signal
import sys

import pytest

# Google's libraries read these when they are imported.
os.environ.update(
    NO_GCE_CHECK="true",
    GCE_METADATA_HOST="127.0.0.1:9",
    GCE_METADATA_IP="127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    JAX_PLATFORMS="cpu",
    OMP_NUM_THREADS="1",
    PATH=os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
)
for _name in [name for name in os.environ if name.startswith("RECORDERS_")]:
    if _name != "RECORDERS_PURE_PYTHON":
        del os.environ[_name]
# What runs outside a test, such as a module's fixture, has a cache that can hold nothing.
os.environ["RECORDERS_CACHE_DIR"] = os.devnull


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the fault suite at full length")
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption(
        "--writer",
        choices=["c", "python"],
        help="stop unless this writer is in use; RECORDERS_PURE_PYTHON=1 chooses the Python one",
    )


def pytest_configure(config):
    if wanted := config.getoption("--writer"):
        from recorders.capture.hot_path import python_reason

        if wanted != ("python" if python_reason else "c"):
            found = python_reason or "the C writer is built"
            raise pytest.UsageError(f"The {wanted} writer is not in use: {found}.")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Gives each test its own directory, rings and cache, and ends its measurement."""
    monkeypatch.chdir(tmp_path)
    # pytest-xdist sets a width for its workers, and a report would wrap to it.
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setenv("RECORDERS_RING_DIR", str(tmp_path_factory.mktemp("rings")))
    monkeypatch.setenv("RECORDERS_CACHE_DIR", f"{os.environ['RECORDERS_RING_DIR']}-cache")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    if measurement := sys.modules.get("recorders.measurement"):
        measurement.shutdown()
    # TorchX's runner, for one, leaves its handlers behind for the next test.
    for number, handler in handlers.items():
        if handler is not None and signal.getsignal(number) is not handler:
            signal.signal(number, handler)


def _refuse_skip(report, config):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector.config)
