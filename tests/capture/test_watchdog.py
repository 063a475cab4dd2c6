"""The watchdog, in real processes."""

import signal
import time

import pytest

import recorders
from recorders import Event, measurement
from recorders.runs.run import Run
from tests.support import eventually, python

START = """
import ctypes, os, signal, time
from recorders import Event, measurement

def native(seconds):
    ctypes.PyDLL(None).sleep(seconds)  # It keeps the GIL.

def start(**keys):
    measurement.initialize(run="r", drain_seconds=0.05, **keys)
    for step in range(8):
        measurement.record(Event.START_STEP, step)
"""


def entries(event):
    return [entry for _, entry in recorders.read_entries("runs/r") if entry.event is event]


def warm_up(**keys):
    running = measurement.initialize(run="r", stall_after_seconds=0.5, drain_seconds=0.05, **keys)
    for step in range(8):
        with measurement.phase("data_loading"):
            pass
        measurement.record(Event.START_STEP, step)
        measurement.record(Event.END_STEP, step)
    return running


@pytest.mark.slow
def test_each_stall_is_logged_once_with_stacks_and_a_recovery(caplog):
    running = warm_up()
    for number in (1, 2):
        with measurement.phase("data_loading"):
            eventually(lambda n=number: len(entries(Event.STALL)) == n)
            beats = len(entries(Event.HEARTBEAT))
            eventually(lambda before=beats: len(entries(Event.HEARTBEAT)) > before + 5)
            summary = running.summary()
            assert summary.stalled and summary.seconds_since_step > 0.5
            assert [found.ongoing for found in summary.findings] == [False, True][-number:]
        measurement.record(Event.START_STEP, 7 + number)
        measurement.record(Event.END_STEP, 7 + number)
        eventually(lambda n=number: len(entries(Event.RECOVERY)) == n)
        assert not running.summary().stalled
    measurement.shutdown()
    assert ["has stalled" in line for line in caplog.messages] == [True, False, True, False]
    assert "in data_loading at step 7" in caplog.messages[0] and "recovered" in caplog.messages[1]
    stacks = entries(Event.STALL)[0].details["stacks"]
    assert "in test_each_stall_is_logged_once" in stacks and "recorders-drain" not in stacks
    offline = recorders.summarize("runs/r").findings
    assert [found.id for found in offline] == [found.id for found in summary.findings]


@pytest.mark.slow
def test_a_long_first_step_and_a_long_checkpoint_raise_no_alarm(caplog):
    with measurement.initialize(run="r", stall_after_seconds=0.5, drain_seconds=0.05):
        for step in range(8):
            measurement.record(Event.START_STEP, step)
            time.sleep(0 if step else 1)
        with measurement.phase("checkpoint_save"):
            time.sleep(1)
    assert not (caplog.messages or entries(Event.STALL) or recorders.summarize("runs/r").findings)


@pytest.mark.slow
def test_a_rank_that_may_be_waiting_for_the_leader_keeps_calm(caplog):
    running = warm_up(rank=1, world_size=2)
    measurement.record(Event.START_STEP, 8)
    with measurement.section("sync"):
        eventually(lambda: entries(Event.STALL))
        assert not (caplog.messages or running.summary().findings)


@pytest.mark.slow
def test_stacks_are_saved_while_native_code_holds_the_gil():
    result = python(START + "start(stall_after_seconds=0.5)\nsignal.alarm(3)\nnative(99)")
    assert result.returncode == -signal.SIGALRM
    (found,) = recorders.summarize("runs/r").findings
    assert (found.kind, found.step) == ("hang", 7) and "GIL" in found.message
    assert "in native" in found.details["stack_groups"][0]["stacks"]


@pytest.mark.slow
def test_a_stall_with_the_gil_held_is_logged_afterwards_and_not_blamed_for_a_later_kill():
    result = python(
        START + "start(stall_after_seconds=0.5)\nnative(2)\n"
        "for step in range(8, 100):\n"
        "    measurement.record(Event.START_STEP, step)\n    time.sleep(0.01)\n"
        "os.kill(os.getpid(), 9)"
    )
    assert (result.stderr.count("has stalled"), result.stderr.count("recovered")) == (1, 1)
    hang, crash = recorders.summarize("runs/r").findings
    assert (hang.kind, hang.step, crash.kind, crash.step) == ("hang", 7, "crash", 99)
    assert "in native" in hang.details["stack_groups"][0]["stacks"]
    assert "stacks" not in crash.details


@pytest.mark.slow
def test_abort_after_seconds_ends_a_stalled_process():
    result = python(
        START + "start(stall_after_seconds=0.3, abort_after_seconds=1)\ntime.sleep(100)"
    )
    assert result.returncode == 124 and "abort_after_seconds" in result.stderr
    summary = recorders.summarize("runs/r")
    (found,) = summary.findings
    assert (summary.outcome, found.kind, found.ongoing) == ("failed", "hang", False)
    assert found.seconds >= 1 and "aborted" in found.message


@pytest.mark.slow
def test_abort_after_seconds_also_ends_a_process_whose_gil_is_held():
    keys = "stall_after_seconds=0.1, abort_after_seconds=1"
    result = python(START + f"start({keys})\nnative(100)", timeout=90)
    assert result.returncode == 1
    assert recorders.summarize("runs/r").findings[-1].kind == "hang"


UNMARKED_WORK = """
import ast
def work(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        ast.unparse(ast.parse("x" + " + 1" * 20))
"""


@pytest.mark.slow
def test_abort_after_seconds_spares_the_first_unmarked_evaluation_that_runs_python_code():
    keys = "stall_after_seconds=1, abort_after_seconds=1.5"
    result = python(START + UNMARKED_WORK + f"start({keys})\nwork(3)")
    assert result.returncode == 0 and "has stalled" in result.stderr, result.stderr


@pytest.mark.slow
def test_abort_after_seconds_ends_an_endless_loop_of_python_code_in_the_end():
    keys = "stall_after_seconds=0.05, abort_after_seconds=0.5"
    result = python(START + UNMARKED_WORK + f"start({keys})\nwork(100)")
    assert result.returncode == 124 and "record_progress()" in result.stderr


@pytest.mark.slow
def test_abort_after_seconds_spares_a_long_checkpoint():
    result = python(
        START + "start(stall_after_seconds=0.5, abort_after_seconds=0.5)\n"
        "with measurement.phase('checkpoint_save'):\n    time.sleep(1.5)"
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_a_fork_with_the_timer_armed_lets_the_child_exit_and_keeps_the_parents_timer():
    result = python(
        START + "start(stall_after_seconds=0.5)\n"
        "if not (child := os.fork()):\n    raise SystemExit\n"
        "native(3)\nassert os.waitpid(child, 0)[1] == 0\nos.kill(os.getpid(), 9)",
        timeout=60,
    )
    assert result.returncode == -signal.SIGKILL, result.stderr
    (process,) = Run("runs/r").refresh().processes
    assert "in native" in process.stacks
