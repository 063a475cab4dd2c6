"""A process that is frozen and resumed carries on, and the frozen time trips nothing."""

import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import recorders
from recorders import Event
from tests.support import eventually

pytestmark = pytest.mark.slow

BUSY_JOB = """
import ast, copy, os, pprint
from recorders import Event, measurement
measurement.initialize(run="r", drain_seconds=0.01, {keys})
tree = ast.parse("(" * 15 + "x" + " + 1)" * 15)
step = 0
while not os.path.exists("stop"):
    measurement.record(Event.START_STEP, step)
    pprint.pformat(ast.dump(copy.deepcopy(tree)))
    step += 1
    if step == 10:
        print("go", flush=True)
"""


@contextlib.contextmanager
def running(source):
    with open("log", "w") as log:
        job = subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, stderr=log)
    with job:
        try:
            assert job.stdout.readline() == b"go\n"
            yield job
        finally:
            job.kill()


def suspend(job, seconds):
    job.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    job.send_signal(signal.SIGCONT)


def finish(job):
    Path("stop").touch()
    return job.wait(120)


def dumps():
    return "".join(path.read_text() for path in Path("runs/r").glob("*.stacks"))


def test_a_job_survives_many_suspensions_and_no_running_stack_is_read(pytestconfig):
    with running(BUSY_JOB.format(keys="stall_after_seconds=0.02")) as job:
        for _ in range(2000 if pytestconfig.getoption("--long") else 40):
            time.sleep(0.025)
            suspend(job, 0.03)
        # These outlast the shortest time that the GIL timer can have.
        for _ in range(2):
            time.sleep(0.1)
            suspend(job, 1.5)
        assert finish(job) == 0
    assert not dumps()


def test_frozen_time_trips_neither_the_watchdog_nor_an_abort_but_readers_see_it():
    limits = "stall_after_seconds=0.05, stall_limits={'step': 1.5}, abort_after_seconds=1.5"
    with running(BUSY_JOB.format(keys=limits)) as job:
        suspend(job, 3)
        time.sleep(0.3)
        assert finish(job) == 0
    assert Path("log").read_text() == "" and not dumps()
    assert not [e for _, e in recorders.read_entries("runs/r") if e.event is Event.STALL]
    assert [finding.kind for finding in recorders.summarize("runs/r").findings] == ["hang"]


def test_a_hang_with_the_gil_held_is_still_dumped_after_a_suspension():
    source = (
        "import ctypes\nfrom recorders import measurement\n"
        "measurement.initialize(run='r', stall_after_seconds=1)\n"
        "def native():\n    print('go', flush=True)\n    ctypes.PyDLL(None).pause()\n"
        "__import__('time').sleep(0.3)\nnative()"
    )
    with running(source) as job:
        suspend(job, 0.2)
        eventually(lambda: "in native" in dumps(), seconds=60)
