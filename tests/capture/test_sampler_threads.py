"""Samplers inside a running measurement."""

import os
import signal
import threading
from pathlib import Path

import pytest

from recorders import Event, Reading, Sampler, measurement, metrics, register_sampler, summarize
from recorders.capture import sampler_threads
from recorders.testing import CapturingRecorder
from tests.support import cli, eventually, python


@register_sampler("scripted")
class Scripted(Sampler):
    """Yields what `script` does."""

    script = staticmethod(list)
    closed_on = None

    def sample(self):
        return Scripted.script()

    def close(self):
        Scripted.closed_on = threading.current_thread().name


def start(script, **keys):
    Scripted.script = staticmethod(script)
    keys = {"sample_seconds": 0.02, "drain_seconds": 0.02, "sampler_type": "scripted", **keys}
    return measurement.initialize(run="run", **keys)


def test_readings_reach_the_summary_the_metrics_and_the_journal():
    with start(lambda: [Reading("fan_rpm", 4200, "fan0"), Reading("load", 1.5)]) as running:
        eventually(lambda: running.summary().readings)
    expected = {"fan_rpm": {"fan0": 4200}, "load": {"": 1.5}}
    assert running.summary().readings == summarize("runs/run").readings == expected
    samples = metrics.samples(running.summary(), running.job)
    assert [(dict(s.labels), s.value) for s in samples if s.metric.name == "reading"] == [
        ({"name": "fan_rpm", "device": "fan0"}, 4200),
        ({"name": "load"}, 1.5),
    ]
    assert Scripted.closed_on == "recorders-sampler-scripted"


def test_a_bad_reading_or_an_exception_costs_no_other_reading(caplog):
    def script():
        yield Reading("bad name", 1)
        yield Reading("missing", float("nan"))
        yield ("tuple", 1)
        yield Reading("good", 1)
        raise SystemExit("broken")

    with start(script) as running:
        eventually(lambda: running.summary().counters.get("sampler_errors", 0) > 2)
    assert running.summary().readings == {"good": {"": 1}}
    assert running.summary().outcome == "completed"
    assert caplog.text.count("The sampler 'scripted' failed") == 1


def test_a_sampler_that_yields_without_end_is_cut_off():
    with start(lambda: (Reading(f"n{number}", 1) for number in range(10**12))) as running:
        eventually(lambda: running.summary().readings)
    assert len(running.summary().readings) == 128


@pytest.mark.slow
def test_a_blocked_call_keeps_what_it_yielded_and_is_warned_of(monkeypatch):
    monkeypatch.setattr(sampler_threads, "_BLOCKED_SECONDS", 1.0)
    release = threading.Event()

    def script():
        yield Reading("gpu_xid_119", 1)
        release.wait()

    try:
        with start(script, sampler_type="scripted,host") as running:
            eventually(lambda: "did not answer" in " ".join(running.summary().warnings))
            eventually(lambda: "process_memory_bytes" in running.summary().readings)
        readings = summarize("runs/run").readings
    finally:
        release.set()
    assert readings["gpu_xid_119"] == {"": 1}
    assert readings["sampler_blocked"]["scripted"] == 1


@pytest.mark.parametrize("cause", ["failure", "stall"])
def test_a_failure_or_a_stall_brings_a_sample_at_once(monkeypatch, cause):
    monkeypatch.setattr(sampler_threads, "_FIRST_SAMPLE_SECONDS", 1000)
    keys = {"sample_seconds": 1000, "stall_limits": {"data_loading": 0.1}}
    with start(lambda: [Reading("seen", 1)], **keys) as running:
        measurement.record(Event.START_STEP, 0)
        if cause == "failure":
            measurement.record_failure(KeyError("x"))
        else:
            measurement.record(Event.START_DATA_LOADING)
        assert eventually(lambda: running.summary().readings) == {"seen": {"": 1}}


def test_recorders_get_no_entry_for_a_reading():
    with start(lambda: [Reading("load", 1)], recorder_type="capture") as running:
        eventually(lambda: running.summary().readings)
    recorder = CapturingRecorder.latest()
    assert recorder.summary.readings == {"load": {"": 1}}
    assert not [entry for entry in recorder.entries if entry.details]


JOB = """
import os, signal, sys, threading, time
from recorders import Event, Reading, Sampler, measurement, register_sampler

sampled = threading.Event()

@register_sampler("mine")
class Mine(Sampler):
    count = 0
    def sample(self):
        self.count += 1
        if self.count == 3:
            sampled.set()
            threading.Event().wait()
        yield Reading("count", self.count, "d")

measurement.initialize(
    run="run", sampler_type="host,mine", sample_seconds=0.02, shutdown_seconds=1000,
    sampler_spec={"host.root": "nowhere", "host.disks": []},
    drain_seconds=1000, stall_after_seconds=4000,
)
measurement.record(Event.START_STEP, 0)
sampled.wait()
"""


@pytest.mark.slow
def test_the_last_readings_survive_sigkill_and_an_export():
    assert python(JOB + "os.kill(os.getpid(), 9)").returncode == -signal.SIGKILL
    assert summarize("runs/run").readings["count"] == {"d": 2}
    assert cli("export", "runs/run", "-o", "run.jsonl").returncode == 0
    assert cli("import", "run.jsonl", "--into", "runs/copy").returncode == 0
    assert summarize("runs/copy").readings == summarize("runs/run").readings


@pytest.mark.slow
def test_a_call_that_never_returns_holds_up_neither_a_fork_nor_the_exit():
    fork = "if os.fork() == 0: sys.exit()\nassert os.wait()[1] == 0"
    result = python(JOB + fork, timeout=90)
    assert result.returncode == 0, result.stderr
    assert summarize("runs/run").outcome == "completed"
    assert len(list(Path("runs/run").glob("*.journal"))) == 1
    assert not os.listdir(os.environ["RECORDERS_RING_DIR"])
