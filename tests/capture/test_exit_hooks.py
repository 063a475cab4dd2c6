"""How a process ends is recorded, and is not changed."""

import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

from recorders import Event, measurement
from tests.support.recording import only, start, summary, train

JOB = """
import os, signal, sys, threading, time
from recorders import Event, measurement

signal.signal(signal.SIGINT, signal.default_int_handler)

def start(**keys):
    running = measurement.initialize(run="job", **keys)
    measurement.record(Event.START_JOB)
    steps(0)
    return running

def steps(first):
    for step in range(first, first + 3):
        measurement.record(Event.START_STEP, step)

def kill(number):
    os.kill(os.getpid(), number)
    time.sleep(0.2)
"""


def run(source, *args):
    Path("job.py").write_text(JOB + textwrap.dedent(source))
    command = [sys.executable, "job.py", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


ENDINGS = {
    "no end": ("start()", 0, "completed", None),
    "block": ("with start(): pass", 0, "completed", None),
    "exception": ("start(); 1 / 0", 1, "failed", "ZeroDivisionError"),
    "exception in the block": ("with start(): 1 / 0", 1, "failed", "ZeroDivisionError"),
    "end from a finally": (
        "start()\ntry: 1 / 0\nfinally: measurement.record(Event.END_JOB)",
        *(1, "failed", "ZeroDivisionError"),
    ),
    "shutdown from a finally": (
        "start()\ntry: 1 / 0\nfinally: measurement.shutdown()",
        *(1, "failed", "ZeroDivisionError"),
    ),
    "replaced excepthook": (
        "start(); sys.excepthook = sys.__excepthook__; 1 / 0",
        *(1, "failed", "ZeroDivisionError"),
    ),
    "handled exception": ("start()\ntry: 1 / 0\nexcept Exception: pass", 0, "completed", None),
    "exception on another thread": (
        "start(); threading.Thread(target=lambda: 1 / 0).start()",
        *(0, "completed", None),
    ),
    "exit 0": ("start(); sys.exit(0)", 0, "completed", None),
    "exit 3": ("start(); sys.exit(3)", 3, "failed", "exit code 3"),
    "exit with words": ("start(); sys.exit('no data')", 1, "failed", "exit code 1"),
    "SystemExit in the block": ("with start(): raise SystemExit(4)", 4, "failed", "exit code 4"),
    "built-in exit": ("start(); exit(1)", 1, "failed", "exit code 1"),
    "raised SystemExit": ("start()\ndef f(): raise SystemExit(6)\nf()", 6, "failed", "exit code 6"),
    "raised SystemExit 0": ("start(); raise SystemExit", 0, "completed", None),
    "exit imported early": ("from sys import exit; start(); exit(2)", 2, "failed", "exit code 2"),
    "exit that is caught": (
        "start()\ntry: sys.exit(2)\nexcept SystemExit: steps(3)",
        *(0, "completed", None),
    ),
    "Ctrl-C": ("start(); kill(signal.SIGINT)", -signal.SIGINT, "terminated", "SIGINT"),
    "SIGTERM": ("start(); kill(signal.SIGTERM)", -signal.SIGTERM, "killed", None),
    "SIGTERM, handled": (
        "start(handle_sigterm=True); kill(signal.SIGTERM)",
        *(-signal.SIGTERM, "terminated", "SIGTERM"),
    ),
    "SIGKILL": ("start(); kill(signal.SIGKILL)", -signal.SIGKILL, "killed", None),
    "os._exit": ("start(); os._exit(0)", 0, "killed", None),
}


@pytest.mark.slow
@pytest.mark.parametrize(("source", "status", "outcome", "reason"), ENDINGS.values(), ids=ENDINGS)
def test_the_outcome_is_recorded_and_the_status_is_the_process_s_own(
    source, status, outcome, reason
):
    result = run(source)
    (attempt,) = summary().attempts
    assert (result.returncode, attempt.outcome, attempt.reason) == (status, outcome, reason)
    assert len(only(Event.END_JOB)) == (outcome != "killed")
    assert len(only(Event.FAILURE)) == (reason == "ZeroDivisionError")
    assert result.stdout == "" and "preempt" not in str(summary().to_dict()).lower()
    assert result.stderr.count("ZeroDivisionError:") == (
        "1 / 0" in source and "except " not in source
    )


@pytest.mark.slow
def test_an_earlier_sigterm_handler_runs_once_and_is_restored():
    result = run("""
        def mine(number, frame):
            print("mine")
        signal.signal(signal.SIGTERM, mine)
        start()
        assert signal.getsignal(signal.SIGTERM) is mine
        start(handle_sigterm=True, dir="other")
        kill(signal.SIGTERM)
        steps(3)
        measurement.shutdown()
        assert signal.getsignal(signal.SIGTERM) is mine
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "mine\n", "")
    assert (summary("other/job").outcome, summary("other/job").last_step) == ("terminated", 5)


def test_starting_off_the_main_thread_does_not_raise(caplog):
    handler, started = signal.getsignal(signal.SIGTERM), []
    thread = threading.Thread(target=lambda: started.append(start(handle_sigterm=True)))
    thread.start()
    thread.join()
    train([0])
    assert started and signal.getsignal(signal.SIGTERM) is handler
    assert "main thread" in caplog.text and summary().outcome == "completed"


def test_the_hooks_are_put_back():
    before = sys.excepthook, sys.exit
    with start():
        assert (sys.excepthook, sys.exit) != before
    assert (sys.excepthook, sys.exit) == before


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_of_multiprocessing_have_their_own_outcomes(method):
    result = run(
        """
        import multiprocessing

        def work(name):
            start(dir=name)
            if name == "raises":
                raise ValueError("bad batch")
            if name == "exits":
                raise SystemExit(5)

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            with start():
                for name in ("returns", "raises", "exits"):
                    child = context.Process(target=work, args=[name])
                    child.start()
                    child.join()
                    print(child.exitcode)
        """,
        method,
    )
    assert result.stdout.split() == ["0", "1", "5"], result.stderr
    found = [summary(f"{name}/job").attempts[0] for name in ("runs", "returns", "raises", "exits")]
    assert [attempt.outcome for attempt in found] == ["completed", "completed", "failed", "failed"]
    assert found[3].reason == "exit code 5"


def test_an_exception_that_was_being_handled_at_the_start_is_not_the_jobs():
    try:
        raise ImportError("the fast kernel is missing")
    except ImportError:
        with start():
            train([0])
    assert summary().outcome == "completed"


def test_each_try_of_a_retry_loop_has_its_own_failure():
    # Python gives each new exception the address of the last, so `id` cannot tell them apart.
    start()
    measurement.record(Event.START_JOB)
    for step in range(4):
        try:
            try:
                train([step])
                if step < 3:
                    raise MemoryError
            finally:
                measurement.record(Event.END_JOB)
        except MemoryError:
            measurement.record(Event.START_JOB)
    assert [attempt.outcome for attempt in summary().attempts] == [*["failed"] * 3, "completed"]
