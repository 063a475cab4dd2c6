"""No backend moves the process's `random` or takes a signal that the trainer has blocked."""

import contextlib
import itertools
import json

import pytest

from recorders.testing import CloudMonitoringEmulator
from tests.backends import servers
from tests.support import ROOT, python

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_notes")]

JOB = """
    import json, os, pathlib, random, signal, sys, time
    from recorders import Event, measurement
    from recorders._threads import signals_blocked

    name, spec = sys.argv[1], json.loads(sys.argv[2])
    if name == "wandb":
        with signals_blocked():  # These threads are the user's, not ours.
            import wandb
            wandb.init(mode="offline")
    random.seed(0)
    state = random.getstate()
    exports = []
    keys = dict(recorder_spec=spec, run="r", interval_seconds=0.2, shutdown_seconds=3)

    from recorders import registry
    from recorders.config.load import load_config
    config = load_config(None, dict(recorder_type=name, recorder_spec=spec), {})
    kind = type(registry.create_recorders(config)[name])
    export = kind.export

    def counted(self, update):
        try:
            export(self, update)
        finally:
            exports.append(update.final)

    kind.export = counted
    try:
        with measurement.initialize(recorder_type=name, **keys):
            measurement.record(Event.START_STEP, 1)
            while len(exports) < 2:
                time.sleep(0.05)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
            os.kill(os.getpid(), signal.SIGUSR1)  # Fatal, if any thread accepts it.
            time.sleep(0.2)
            assert signal.sigtimedwait({signal.SIGUSR1}, 0)
            raise KeyError("the end")
    except KeyError:
        print("same" if random.getstate() == state else "moved")
"""


@pytest.mark.parametrize(
    "backend",
    ["gcp", "otel http", "otel grpc", "prometheus", "mlflow", "wandb", "tensorboard", "webhook"],
)
def test_a_failing_backend_leaves_random_and_blocked_signals_alone(backend, inbox):
    statuses = itertools.cycle([503, 503, 200])
    asked = []
    inbox.status = lambda path: asked.append(path) or next(statuses)
    with contextlib.ExitStack() as stack:
        emulator = stack.enter_context(CloudMonitoringEmulator())
        emulator.fail("UNAVAILABLE", times=2)
        spec = {
            "gcp": {"emulator": emulator.address},
            "otel http": {"endpoint": inbox.url, "protocol": "http"},
            "otel grpc": {"endpoint": f"http://{stack.enter_context(servers.dead())}"},
            "prometheus": {"pushgateway": inbox.url, "port": 0},
            "mlflow": {"run_id": "0" * 32, "tracking_uri": inbox.url},
            "tensorboard": {"logdir": "/dev/null/logs"},
            "webhook": {"url": inbox.url},
        }.get(backend, {})
        env = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
            "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0.1",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_SILENT": "true",
            **{f"WANDB_{name}_DIR": "." for name in ("CACHE", "CONFIG", "DATA")},
        }
        result = python(JOB, backend.split()[0], json.dumps(spec), env=env)
    assert (result.returncode, result.stdout) == (0, "same\n"), result.stderr
    assert bool(asked) == (inbox.url in spec.values())


@pytest.mark.parametrize("name", ["otel", "gcp"])
def test_grpc_is_not_started_without_spare_descriptors(name):
    script = """
        import os, resource, sys
        import grpc
        import recorders.backends.cloud_monitoring.writer, recorders.backends.otel.traces
        from recorders import RecordersError
        from recorders.backends.otel import OtelRecorder
        from recorders.gcp import CloudMonitoringRecorder
        from tests.backends.updates import Feeder

        if sys.argv[1] == "gcp":
            recorder = CloudMonitoringRecorder(emulator=sys.argv[2])
        else:
            recorder = OtelRecorder(endpoint=sys.argv[2])
        limit = len(os.listdir("/dev/fd")) + 3
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        try:
            Feeder(recorder)()
        except RecordersError as error:
            print(error)
    """
    with servers.dead() as address:
        result = python(script, name, address, env={"PYTHONPATH": str(ROOT)})
    assert result.returncode == 0 and "ulimit -n" in result.stdout, result.stderr
