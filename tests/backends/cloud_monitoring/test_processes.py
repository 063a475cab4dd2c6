"""Real training processes, some killed, reporting to the emulator."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import recorders
from tests.backends.cloud_monitoring.updates import dashboard_goodput
from tests.support import eventually

BEAT = "workload_process/heartbeat"

#: Takes five steps for each line of input. The end of input ends it, through the exit handler.
TRAINER = """
import json, sys, time
from recorders import Event, measurement

measurement.initialize(**json.loads(sys.argv[1]))
measurement.record(Event.START_JOB)
step = int(sys.argv[2])
for line in sys.stdin:
    for step in range(step + 1, step + 6):
        measurement.record(Event.START_STEP, step)
        time.sleep(0.01)
        if line == "stall\\n":
            line = sys.stdin.readline()
        measurement.record(Event.END_STEP, step, loss=1 / step)
measurement.record(Event.END_JOB)
"""


@pytest.fixture
def start(emulator):
    started = []

    def start(done=0, spec=None, **keys):
        keys = {
            "recorder_type": "gcp:gcp",
            "recorder_spec": {"emulator": emulator.address, **(spec or {})},
            "run": "job",
            "interval_seconds": 0.2,
            "shutdown_seconds": 60,
            **keys,
        }
        arguments = [sys.executable, "-c", TRAINER, json.dumps(keys), str(done)]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 1, "text": True}
        started.append(subprocess.Popen(arguments, **pipes))
        started[-1].stdin.write("train\n")
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def finish(process):
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return errors


def beats(emulator, rank=0):
    return [p.value for s in emulator.series(BEAT, process_id=str(rank)) for p in s.points]


@pytest.mark.slow
def test_two_ranks_killed_and_restarted_again_and_again_are_never_refused(start, emulator):
    for life, killed in enumerate([True, False, False, True, False]):
        before = [len(beats(emulator, rank)) for rank in (0, 1)]
        ranks = [start(5 * life, {"all_ranks": True}, rank=r, world_size=2) for r in (0, 1)]
        for rank, process in enumerate(ranks):
            eventually(lambda: beats(emulator, rank)[before[rank] :])  # noqa: B023
            if killed:
                os.kill(process.pid, signal.SIGKILL)
                process.wait()
            else:
                assert "gcp" not in finish(process)
                assert beats(emulator, rank)[-1] is False
                assert emulator.latest("step", rank=str(rank)) == 5 * life + 5
        assert emulator.refusals == []
        if not killed:
            summary = recorders.summarize("runs/job")
            assert emulator.latest("total_elapsed_time") == pytest.approx(summary.elapsed_seconds)
            assert dashboard_goodput(emulator) == pytest.approx(summary.goodput)
    assert emulator.latest("workload/disruptions") == 2
    assert emulator.latest("max_productive_steps") == 25


@pytest.mark.slow
def test_a_job_that_ends_before_the_sdk_has_loaded_delivers_its_totals(start, emulator):
    assert finish(start()) == ""
    assert emulator.latest("max_productive_steps") == 5
    assert emulator.latest("value", name="loss") == 1 / 5
    assert emulator.latest("step_seconds").count == 5
    assert emulator.refusals == []


@pytest.mark.slow
def test_the_heartbeat_is_false_while_a_step_is_stalled(start, emulator):
    process = start(interval_seconds=600, stall_limits={"step": 1, "other": 600})
    eventually(lambda: beats(emulator))
    process.stdin.write("stall\n")
    eventually(lambda: beats(emulator)[-1] is False)
    process.stdin.write("go on\n")
    eventually(lambda: beats(emulator)[-1] is True)
    finish(process)
    assert beats(emulator)[-1] is False and emulator.refusals == []
    assert emulator.latest("badput_time", badput_source="CUSTOM_BADPUT_EVENTS.STALL") > 0.9


@pytest.mark.slow
def test_a_missing_permission_is_logged_with_its_fix_and_training_goes_on(start, emulator):
    emulator.fail("PERMISSION_DENIED", "Permission monitoring.timeSeries.create denied")
    process = start()
    eventually(lambda: emulator.requests)
    time.sleep(1)
    errors = finish(process)
    assert errors.count("roles/monitoring.metricWriter") == 1 and "Traceback" not in errors
    assert recorders.summarize("runs/job").last_step == 5


@pytest.mark.slow
def test_a_hanging_service_does_not_keep_the_process(start, emulator):
    emulator.hang()
    process = start(shutdown_seconds=1)
    eventually(lambda: emulator.requests)
    finish(process)
    assert emulator.requests < 3 and not emulator.series()


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True], ids=["watch alone", "a family each"])
def test_a_watcher_reports_the_leaders_death_and_is_never_refused(start, emulator, shared):
    keys = {"spec": {"custom": False}} if shared else {"recorder_type": None, "recorder_spec": {}}
    command = ["recorders", "watch", "runs/job", "--interval=0.2", "--recorder-type=gcp:gcp"]
    for option in (f"emulator={emulator.address}", f"workload={not shared}"):
        command += ["--recorder-spec", option]
    settings = {"RECORDERS_INTERVAL_SECONDS": "0.5", "RECORDERS_SHUTDOWN_SECONDS": "60"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | settings) as watch:
        try:
            first = start(**keys)
            eventually(lambda: emulator.latest("recorders/heartbeat") == 1)
            first.kill()
            first.wait()
            eventually(lambda: emulator.latest("recorders/heartbeat") == 0)
            finish(start(5, **keys))
            assert watch.wait(120) == 0
        finally:
            watch.kill()
    goodput = recorders.summarize("runs/job").goodput
    assert emulator.latest("goodput_ratio") == pytest.approx(goodput)
    assert dashboard_goodput(emulator) == pytest.approx(goodput)
    assert emulator.refusals == []
