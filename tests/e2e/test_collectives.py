"""Wrong collectives, under a real torchrun with three gloo ranks."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from recorders.analysis.diagnosis.hangs import snapshots
from recorders.runs.run import Run
from tests.support import cli, eventually

pytest.importorskip("torch")
pytestmark = pytest.mark.slow
LONG_SECONDS = 600


@contextlib.contextmanager
def torchrun(fault, *, timeout=LONG_SECONDS, stall_after=2, **env):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [Path(__file__).with_name("collectives_job.py"), fault]
    command += [str(timeout), str(stall_after)]
    with open("log", "w") as log:
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **env}
        job = subprocess.Popen(command, env=env, stdout=log, stderr=log)
    try:
        yield job
    finally:
        job.terminate()
        job.wait(120)


def findings(fault):
    run = Run(f"runs/{fault}").refresh()
    return run.summary().findings if run.processes else ()


def rows(finding):
    listed = finding.details.get("collectives", ())
    return [(row["ranks"]["trainer"], row["operation"]) for row in listed]


def ongoing_hang(fault):
    """Waits until all three ranks' collectives are in a hang that is going on."""

    def complete():
        hangs = [finding for finding in findings(fault) if finding.ongoing]
        return [hang for hang in hangs if sum(len(ranks) for ranks, _ in rows(hang)) == 3]

    eventually(complete, 300)
    (finding,) = complete()
    return finding


def test_a_rank_that_skips_a_collective_is_named_when_its_barrier_meets_the_others():
    with torchrun("skip"):
        finding = ongoing_hang("skip")
    assert (finding.rank, finding.root_cause) == (1, "user_code")
    assert rows(finding) == [([1], "barrier"), ([0, 2], "all_reduce")]


def test_a_different_collective_is_named_after_a_timeout_far_below_the_stall_limit():
    with torchrun("different", timeout=6, stall_after=60) as job:
        assert job.wait(300) != 0
    (finding,) = findings("different")
    assert (finding.kind, finding.rank, finding.step) == ("hang", 1, 7)
    assert rows(finding) == [([1], "broadcast"), ([0, 2], "all_reduce")]
    assert "rank 1 called broadcast of Float [16]" in " ".join(
        cli("report", "runs/different", "--html", "page.html").stdout.split()
        + cli("report", "runs/different").stdout.split()
    )
    assert "trainer 0, 2: all_reduce of Float [16]" in Path("page.html").read_text()


def test_the_rank_that_aborts_at_a_larger_tensor_is_not_blamed_for_it():
    with torchrun("size", stall_after=60, SURVIVE_SIGTERM="1") as job:
        assert job.wait(300) != 0
    (finding,) = findings("size")
    statuses = {
        process.timeline.job.rank: process.timeline.state.status
        for process in Run("runs/size").refresh().processes
    }
    saved = {rank for rank, status in statuses.items() if snapshots.FAILURE_SNAPSHOT in status}
    assert "SIGABRT" in finding.message
    assert 1 in saved
    # If both innocent ranks abort, nothing is left to compare rank 1's call with.
    assert finding.rank == (1 if len(saved) > 1 else None)


def test_an_idle_rank_between_steps_is_found_long_before_the_limit_for_unlabelled_time():
    with torchrun("idle", stall_after=4):
        finding = ongoing_hang("idle")
    assert (finding.rank, finding.phase) == (1, "other")
    assert finding.seconds < 30 * 4
    assert rows(finding) == [([1], None), ([0, 2], "barrier")]
