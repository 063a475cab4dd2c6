"""After Ctrl-C, a recorded process has the status that an unrecorded one has."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

JOB = """
import atexit, collections, contextlib, sys
from recorders import Event, Recorder, measurement, register_recorder

def evaluate_a_string():
    collections.namedtuple("Made", "late")

@register_recorder("late")
class Late(Recorder):
    def export(self, update):
        pass

    def close(self):
        evaluate_a_string()
        print('closed')

def start():
    if sys.argv[1] == "unrecorded":
        return contextlib.nullcontext()
    running = measurement.initialize(recorder_type="late", run="job")
    measurement.record(Event.START_STEP, 0)
    return running

"""

PROGRAMS = {
    "no block": "start(); raise KeyboardInterrupt",
    "block": "with start(): raise KeyboardInterrupt",
    "replaced excepthook": "start(); sys.excepthook = lambda *_: None; raise KeyboardInterrupt",
    "earlier handler": "atexit.register(evaluate_a_string); start(); raise KeyboardInterrupt",
    "later handler": "start(); atexit.register(evaluate_a_string); raise KeyboardInterrupt",
    "subclass": "start(); raise type('Stop', (KeyboardInterrupt,), {})",
    "hook that exits": "sys.excepthook = lambda *_: sys.exit(7); start(); raise KeyboardInterrupt",
    "caught and shown": (
        "start()\ntry: raise KeyboardInterrupt\n"
        "except KeyboardInterrupt: sys.excepthook(*sys.exc_info())"
    ),
    "caught by an interpreter": (
        "import code; start()\n"
        "code.InteractiveInterpreter(globals()).runsource('raise KeyboardInterrupt')"
    ),
}


def ending(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, timeout=120)
    assert result.stdout == (b"closed\n" if arguments[-1] == "recorded" else b"")
    assert b"Exception ignored" not in result.stderr
    return result.returncode


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_the_status_is_that_of_the_unrecorded_program(program):
    Path("job.py").write_text(JOB + program)
    assert ending("job.py", "recorded") == ending("job.py", "unrecorded")


@pytest.mark.parametrize("launch", [["job.py"], ["-m", "job"]], ids=["script", "module"])
def test_the_process_ends_by_sigint_although_a_recorder_evaluates_a_string(launch):
    Path("job.py").write_text(JOB + PROGRAMS["no block"])
    assert ending(*launch, "recorded") == -signal.SIGINT


def test_a_recorder_that_outlives_the_block_does_not_change_the_status():
    program = """
import threading
exiting, closed = threading.Event(), threading.Event()
close = Late.close
Late.close = lambda self: (exiting.wait(), close(self), closed.set())
atexit.register(lambda: (exiting.set(), closed.wait(60)))
with measurement.initialize(recorder_type="late", run="job", shutdown_seconds=0.05):
    raise KeyboardInterrupt
"""
    Path("job.py").write_text(JOB + program)
    assert ending("job.py", "recorded") == -signal.SIGINT
