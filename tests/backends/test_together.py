"""Real jobs with several recorders at once."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import recorders
from recorders.testing import CloudMonitoringEmulator
from tests.backends import servers
from tests.backends.servers import attributes
from tests.support import ROOT, eventually, python, report

ALL = "gcp:gcp,otel,prometheus,tensorboard"

# Trains from step FIRST, for at least twenty steps and until the file `stop` appears.
JOB = """
import os, sys, time
from recorders import Event, measurement

with measurement.initialize(run="job", metadata={"team": "vision"}, interval_seconds=0.5):
    step = first = int(sys.argv[1])
    while step < first + 20 or not os.path.exists("stop"):
        with measurement.phase("data_loading"):
            time.sleep(0.005)
        measurement.record(Event.START_STEP, step)
        time.sleep(0.02)
        measurement.record(Event.END_STEP, step, loss=1 / step)
        step += 1
"""


def settings(recorder_type, shutdown_seconds=60, **spec):
    return {
        "RECORDERS_RECORDER_TYPE": recorder_type,
        "RECORDERS_RECORDER_SPEC": json.dumps(spec),
        "RECORDERS_SHUTDOWN_SECONDS": str(shutdown_seconds),
    }


def gcp_options(address):
    return {"emulator": address, "project": "my-project", "zone": "us-central1-a"}


@contextlib.contextmanager
def job(first_step, env):
    command = [sys.executable, "-c", JOB, str(first_step)]
    with subprocess.Popen(command, env={**os.environ, **env}) as process:
        try:
            yield process
        finally:
            process.kill()


def gcp_goodput(emulator):
    """As Google's dashboard works it out."""
    good = emulator.latest("workload/goodput_time") or 0
    bad = sum(series.value for series in emulator.series("workload/badput_time"))
    return good and good / (good + bad)


def tensorboard_goodput():
    directory = Path("runs/job/tensorboard").resolve(strict=True)
    return servers.read_tensorboard(directory)["goodput_ratio"][-1][1]


def textfile_goodput():
    return float(
        re.search(r"^recorders_goodput_ratio.* (.+)$", Path("job.prom").read_text(), re.M)[1]
    )


def so_far(read):
    """What a reader gives, or None while there is nothing to read."""
    with contextlib.suppress(LookupError, OSError, TypeError, recorders.JournalError):
        return read()


def grafana_queries():
    dashboard = json.loads((ROOT / "dashboards" / "grafana" / "training.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    variable = dashboard["templating"]["list"][1]["query"]
    metric, label = variable.removeprefix("label_values(").removesuffix(")").split(", ")
    queries.append(f'{metric}{{{label}="$run"}}')
    return [q.replace("$run", "job").replace("$__rate_interval", "1m") for q in queries]


@pytest.mark.slow
def test_a_job_that_is_killed_and_resumed_has_one_goodput_everywhere(tmp_path):
    port = servers.free_port()
    with (
        CloudMonitoringEmulator() as emulator,
        servers.collector() as collector,
        servers.prometheus(tmp_path, f"127.0.0.1:{port}") as query,
    ):
        env = settings(
            ALL,
            gcp=gcp_options(emulator.address),
            otel={"endpoint": collector.endpoints["grpc"]},
            prometheus={"port": port},
        )
        with job(1, env) as first:
            eventually(lambda: query("recorders_step > 30") and collector.spans("step"))
            first.send_signal(signal.SIGKILL)
        with job(11, env) as second:
            eventually(lambda: query("recorders_disruptions == 1 and recorders_step > 60"))
            servers.check_metrics(servers.get(f"http://127.0.0.1:{port}/metrics"))
            for expression in grafana_queries():
                eventually(lambda: [v for v in query(expression) if v == v])  # noqa: B023
            Path("stop").touch()
            assert second.wait(120) == 0

        truth = report("runs/job")
        goodput = pytest.approx(truth["goodput"], abs=1e-6)
        assert 0 < truth["goodput"] < 0.9 and truth["seconds"]["wasted_progress"] > 0
        assert gcp_goodput(emulator) == goodput
        assert tensorboard_goodput() == goodput
        eventually(lambda: collector.gauge("goodput_ratio")[-1] == goodput)
        eventually(
            lambda: query('last_over_time(recorders_goodput_ratio{team="vision"}[5m])') == [goodput]
        )
        assert query("last_over_time(recorders_heartbeat[5m])") == [0]

        eventually(lambda: len(collector.spans("attempt")) == 2)
        attempts = collector.spans("attempt")
        assert [attributes(span)["recorders.outcome"] for span in attempts] == [
            "killed",
            "completed",
        ]
        assert {s.parent_span_id for s in collector.spans("step")} == {s.span_id for s in attempts}
        losses = servers.read_tensorboard("runs/job/tensorboard")["value/loss"]
        assert [step for step, _ in losses] == list(range(1, truth["last_step"] + 1))


@contextlib.contextmanager
def broken(name, fault):
    """Options that point a recorder at a backend that is dead, hung or failing."""
    if name == "tensorboard":
        Path("broken").touch()
        yield {"logdir": "broken"}
    elif (name, fault) == ("gcp", "failing"):
        with CloudMonitoringEmulator() as emulator:
            emulator.fail("PERMISSION_DENIED")
            yield gcp_options(emulator.address)
    else:
        with {"dead": servers.dead, "hung": servers.hung, "failing": failing}[fault]() as address:
            yield {
                "gcp": gcp_options(address),
                "otel": {"endpoint": address, "protocol": "grpc" if fault == "hung" else "http"},
                "prometheus": {"pushgateway": address},
            }[name]


@contextlib.contextmanager
def failing():
    with servers.Inbox() as inbox:
        inbox.status = lambda path: 500
        yield f"127.0.0.1:{inbox.server_port}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *(
            (n, fault)
            for n in ("gcp", "otel", "prometheus")
            for fault in ("dead", "hung", "failing")
        ),
        ("tensorboard", "failing"),
    ],
)
def test_one_broken_backend_leaves_the_others_whole(name, fault, inbox, capfd):
    Path("stop").touch()
    with CloudMonitoringEmulator() as emulator, contextlib.ExitStack() as outage:
        spec = {
            "gcp": gcp_options(emulator.address),
            "otel": {"endpoint": inbox.url, "protocol": "http", "sample_steps": 1},
            "prometheus": {"textfile": "job.prom"},
            name: outage.enter_context(broken(name, fault)),
        }
        readers = {
            "gcp": lambda: gcp_goodput(emulator),
            "otel": lambda: inbox.gauge("goodput_ratio")[-1],
            "prometheus": textfile_goodput,
            "tensorboard": tensorboard_goodput,
        }
        del readers[name]
        with job(1, settings(ALL, **spec)) as process:
            eventually(
                lambda: so_far(lambda: recorders.summarize("runs/job").outcome) == "completed"
            )
            truth = report("runs/job")
            goodput = pytest.approx(truth["goodput"], abs=1e-6)
            eventually(lambda: all(so_far(read) == goodput for read in readers.values()))
            if fault == "hung":
                outage.close()
            assert process.wait(120) == 0
    printed = capfd.readouterr()
    assert printed.out == "" and name in printed.err and "Traceback" not in printed.err
    # One wait for a hung backend would have put ten seconds into the loop.
    assert truth["last_step"] == 20 and truth["elapsed_seconds"] < 10
    assert name == "otel" or len(inbox.spans("step")) == 20


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "protocol"), [("measurement.shutdown()", "http"), ("", "grpc")])
def test_three_hung_backends_do_not_hold_the_process(ending, protocol):
    script = f"""
        import time
        from recorders import Event, measurement
        measurement.initialize(run="job")
        measurement.record(Event.START_STEP, 1)
        input()
        {ending}
    """
    with contextlib.ExitStack() as stack:
        sinks = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        first, second, third = (f"http://127.0.0.1:{sink.getsockname()[1]}" for sink in sinks)
        env = settings(
            "otel,prometheus,mlflow",
            shutdown_seconds=2,
            otel={"endpoint": first, "protocol": protocol},
            prometheus={"pushgateway": second},
            mlflow={"tracking_uri": third, "run_id": "abc"},
        )
        env = {**os.environ, **env, "OTEL_EXPORTER_OTLP_TIMEOUT": "120"}
        command = [sys.executable, "-c", textwrap.dedent(script)]
        process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, env=env))
        stack.callback(process.kill)
        for sink in sinks:
            sink.settimeout(120)
            stack.enter_context(sink.accept()[0])
        began = time.monotonic()
        process.communicate(b"\n", timeout=60)
    # Waiting for any one of them would take ten seconds or more.
    assert process.returncode == 0 and time.monotonic() - began < 8


@pytest.mark.slow
def test_the_applications_telemetry_random_state_and_secrets_are_left_alone(inbox):
    script = """
        import random, threading, time
        from opentelemetry import metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from recorders import Event, measurement

        spans, reader = InMemorySpanExporter(), InMemoryMetricReader()
        tracers, meters = TracerProvider(), MeterProvider([reader])
        tracers.add_span_processor(SimpleSpanProcessor(spans))
        trace.set_tracer_provider(tracers)
        metrics.set_meter_provider(meters)
        threads, state = threading.active_count(), random.getstate()
        for life in range(20):
            with measurement.initialize(run=f"job-{life}") as running:
                measurement.record(Event.START_STEP, 1)
            assert "s3cret" not in repr((running, running.config, running.summary()))
        assert random.getstate() == state
        while threading.active_count() > threads:
            time.sleep(0.05)
        assert trace.get_tracer_provider() is tracers and metrics.get_meter_provider() is meters
        trace.get_tracer("app").start_span("mine").end()
        metrics.get_meter("app").create_counter("mine").add(1)
        assert [span.name for span in spans.get_finished_spans()] == ["mine"]
        assert len(reader.get_metrics_data().resource_metrics[0].scope_metrics) == 1
    """
    otel = {"endpoint": inbox.url, "protocol": "http", "headers": {"token": "s3cret"}}
    env = settings(
        "otel,prometheus,tensorboard", otel=otel, prometheus={"port": servers.free_port()}
    )
    result = python(script, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(inbox.spans("attempt")) == 20
    assert all(headers["token"] == "s3cret" for _, headers, _ in inbox.requests)
    written = [path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()]
    assert not any(b"s3cret" in data for data in (*written, *(r[2] for r in inbox.requests)))


@pytest.mark.slow
def test_a_job_that_ends_before_its_sdks_are_imported_is_still_delivered(inbox):
    script = """
        import sys
        from recorders import Event, measurement
        measurement.initialize(run="job")
        measurement.record(Event.START_JOB)
        measurement.record(Event.START_STEP, 1)
        with measurement.call(actor="learner", endpoint="train"):
            raise ValueError("bad batch")
    """
    otel = {"endpoint": inbox.url, "protocol": "http"}
    env = settings("otel,prometheus,tensorboard", otel=otel, prometheus={"textfile": "job.prom"})
    result = python(script, env=env)
    assert result.returncode == 1
    goodput = pytest.approx(report("runs/job")["goodput"], abs=1e-6)
    assert inbox.gauge("goodput_ratio")[-1] == goodput, result.stderr
    assert textfile_goodput() == goodput and tensorboard_goodput() == goodput
    [event] = [event for span in inbox.spans() for event in span.events]
    assert attributes(event).items() >= {
        ("exception.message", "bad batch"),
        ("recorders.actor", "learner"),
        ("recorders.endpoint", "train"),
    }
    assert attributes(inbox.spans("attempt")[0])["recorders.outcome"] == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["otel", "prometheus", "tensorboard", "mlflow", "wandb"])
def test_selecting_a_recorder_imports_no_sdk(name):
    result = python(f"""
        import sys
        from recorders.config.schema import Config
        from recorders.registry import create_recorders
        create_recorders(Config(recorder_type=("{name}",)))
        print(*{{module.partition(".")[0] for module in sys.modules}})
    """)
    sdks = {"opentelemetry", "grpc", "prometheus_client", "tensorboard", "mlflow", "wandb", "numpy"}
    assert result.returncode == 0 and not sdks & set(result.stdout.split())


@pytest.mark.slow
def test_an_sdk_that_breaks_on_import_disables_only_its_recorder():
    Path("prometheus_client.py").write_text("raise TypeError('descriptors cannot be created')")
    Path("stop").touch()
    result = python(JOB, 1, env=settings("prometheus,tensorboard", prometheus={"port": 0}))
    assert result.returncode == 0
    assert "descriptors cannot be created" in result.stderr and "[prometheus]" in result.stderr
    assert tensorboard_goodput() == pytest.approx(report("runs/job")["goodput"], abs=1e-6)
