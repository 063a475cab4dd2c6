"""Runs a training script with known delays, kills it, resumes it, and checks the breakdown.

A script spends time with `delay("data_loading", 0.05)`, which notes how long the sleep really took,
so the comparison holds on a loaded machine. It calls `die_at(step)` inside each step.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from tests.support import ROOT

RUN = "job"


@contextmanager
def timed(category):
    """Notes the block's time under the category, in a file that outlives a kill."""
    start = time.monotonic()
    yield
    line = json.dumps([category, time.monotonic() - start])
    with open(f"spent-{os.environ.get('RANK', '0')}.jsonl", "a") as file:
        file.write(line + "\n")


def delay(category, seconds):
    with timed(category):
        time.sleep(seconds)


def die_at(step):
    """Sends this process SIGKILL if the test asked for that at this step."""
    if os.environ.get("DIE_AT") == str(step):
        os.kill(os.getpid(), signal.SIGKILL)


def run(script, *args, env=None, ranks=None, status=0, timeout=500):
    """Runs a script file in the current directory, as the run `RUN`; with `ranks`, in torchrun."""
    launcher = []
    if ranks:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [sys.executable, *launcher, str(script), *map(str, args)],
        env={
            **os.environ,
            "PYTHONPATH": str(ROOT),
            "RECORDERS_RUN": RUN,
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            **(env or {}),
        },
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == status, result.stdout[-2000:] + result.stderr[-6000:]
    assert "Training goes on, but" not in result.stderr, result.stderr
    return result


def kill_and_resume(script, *args, die_at, env=None):
    """Runs the script until it kills itself in that step, then to its end. Returns the summary."""
    run(script, *args, env={**(env or {}), "DIE_AT": str(die_at)}, status=-signal.SIGKILL)
    run(script, *args, env=env)
    return summary()


def summary(run=RUN):
    import recorders

    return recorders.summarize(Path("runs", run))


def entries(rank=0, run=RUN):
    import recorders

    return [entry for job, entry in recorders.read_entries(Path("runs", run)) if job.rank == rank]


def steps(rank=0, run=RUN):
    """The number of every step that the rank started, in order."""
    return [entry.step for entry in entries(rank, run) if entry.event.name == "START_STEP"]


def spent(rank=0):
    """The seconds that the script's own clock saw, by category, over all attempts."""
    totals = Counter()
    for line in Path(f"spent-{rank}.jsonl").read_text().splitlines():
        category, seconds = json.loads(line)
        totals[category] += seconds
    return totals


def assert_close(seconds, *categories, rank=0):
    """Each category of `seconds` is within 10% of what the script spent on it."""
    truth = spent(rank)
    wrong = {
        name: {"reported": seconds.get(name, 0), "spent": truth[name]}
        for name in categories
        if not truth[name] or abs(seconds.get(name, 0) - truth[name]) > 0.1 * truth[name]
    }
    assert not wrong, wrong
