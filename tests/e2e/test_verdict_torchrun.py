"""Evidence and verdicts under a real torchrun."""

import json
from pathlib import Path

import pytest

from tests.support import cli

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

BUG = """
import os, pathlib, time
from recorders import Event, measurement

def read_label(row):
    return row["label"]

with measurement.initialize() as current:
    for step in range(5):
        measurement.record(Event.START_STEP, step)
    up = pathlib.Path("up-" + os.environ["TORCHELASTIC_RESTART_COUNT"])
    if current.job.rank == 0:
        up.touch()
        time.sleep(600)
    while not up.exists():
        time.sleep(0.05)
    read_label({})
"""


def torchrun(source, *flags):
    Path("train.py").write_text(source)
    wrapper = ("run", "--run=r", "--exit-verdict", "--termination-log=log", "--")
    launcher = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    result = cli(*wrapper, *launcher, *flags, "train.py", timeout=400)
    return result, json.loads(cli("verdict", "runs/r", "--json").stdout)


def test_an_import_error_stops_the_job_though_no_worker_recorded_anything():
    result, verdict = torchrun("import os\nimport no_such_package\n")
    assert (result.returncode, verdict["action"]) == (3, "stop"), result.stderr
    assert verdict["root_cause"] == "environment"
    assert "No module named 'no_such_package'" in " ".join(verdict["evidence"])
    assert "train.py:2 in <module>" in " ".join(verdict["evidence"])
    assert "No module named 'no_such_package'" in Path("log").read_text()
    assert "ChildFailedError" in cli("stacks", "runs/r", "--stderr").stdout


def test_a_crash_loop_stops_the_job_and_torchruns_summary_says_why():
    result, verdict = torchrun(BUG, "--max-restarts=2")
    assert (result.returncode, verdict["action"]) == (3, "stop"), result.stderr
    assert (verdict["root_cause"], verdict["exclude_hosts"]) == ("user_code", [])
    assert "3 attempts in a row ended with KeyError" in verdict["message"]
    assert "train.py:6 in read_label" in " ".join(verdict["evidence"])
    summary = result.stderr.partition("Root Cause (first observed failure)")[2].partition("====")[0]
    assert "traceback : Rank 1 on " in summary and "(user_code)" in summary
