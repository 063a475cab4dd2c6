"""Each fault of the example job, under a real torchrun with four ranks."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

import recorders
from recorders.runs.run import Run
from tests.support import ROOT, cli, eventually

pytest.importorskip("torch")
OTHERS = {"trainer": [0, 1, 3]}


@contextlib.contextmanager
def torchrun(fault, *args, wrapped=None):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["--no-python", "recorders", "run", "--", sys.executable] * (wrapped == "workers")
    command += [ROOT / "examples/torchrun_faults.py", f"--fault={fault}", *args]
    command = ["recorders", "run", "--", *command] if wrapped == "launcher" else command
    with open("log", "w") as log:
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        job = subprocess.Popen(command, env=env, stdout=log, stderr=log)
    try:
        yield job
    finally:
        if job.poll() is None:
            job.terminate()
            kill_workers(fault)
            job.wait(60)


def kill_workers(fault):
    """torchrun would wait 30 s for a worker that is suspended."""
    for process in Run(f"runs/{fault}").refresh().processes:
        if process.timeline.liveness.is_suspended:
            os.kill(process.timeline.job.pid, signal.SIGKILL)


def findings(fault):
    run = Run(f"runs/{fault}").refresh()
    return run.summary().findings if run.processes else ()


def pinned(fault):
    (finding,) = findings(fault)
    return finding.kind, finding.rank, finding.phase, finding.step


@pytest.mark.slow
def test_a_clean_run_has_no_finding():
    with torchrun("none", "--stall-after=30") as job:
        assert job.wait(300) == 0
    summary = recorders.summarize("runs/none")
    assert (summary.outcome, summary.findings, summary.warnings) == ("completed", (), ())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [("sigkill", "went silent"), ("segfault", "SIGSEGV"), ("exception", "the loss is NaN")],
)
def test_a_crash_is_pinned_on_its_rank_and_not_on_those_it_brought_down(fault, words):
    with torchrun(fault, "--stall-after=30") as job:
        assert job.wait(300) != 0
    assert pinned(fault) == ("crash", 2, "forward", 20)
    (finding,) = findings(fault)
    assert words in finding.message
    assert finding.details["brought_down"] == OTHERS
    if fault != "sigkill":
        assert "in forward" in finding.details.get("stacks", finding.details.get("traceback"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "phase", "step"), [("stuck-loader", "data_loading", 19), ("sigstop", "forward", 20)]
)
def test_a_hang_is_pinned_while_it_lasts_and_after_the_others_time_out(fault, phase, step):
    with torchrun(fault, "--give-up-after=20") as job:
        eventually(lambda: any(f.ongoing and f.seconds > 6 for f in findings(fault)), 300)
        probe = cli("watch", f"runs/{fault}", "--once", "--json")
        (live,) = json.loads(probe.stdout)["findings"]
        assert (probe.returncode, live["rank"], live["phase"]) == (1, 2, phase)
        eventually(lambda: recorders.summarize(f"runs/{fault}").outcome != "running")
        kill_workers(fault)
        job.wait(120)
    assert pinned(fault) == ("hang", 2, phase, step)
    (finding,) = findings(fault)
    assert (finding.id, finding.ongoing) == (live["id"], False)
    assert finding.details["waiting"] == OTHERS
    assert OTHERS in [group["ranks"] for group in finding.details["stack_groups"]]
    assert cli("watch", f"runs/{fault}", "--once").returncode == 0


@pytest.mark.slow
def test_a_timeout_before_the_stall_limit_still_names_the_stuck_loader():
    with torchrun("stuck-loader", "--stall-after=60", "--give-up-after=5") as job:
        assert job.wait(300) != 0
    assert pinned("stuck-loader") == ("hang", 2, "data_loading", 19)


@pytest.mark.slow
def test_a_rank_20_percent_slow_is_the_straggler():
    with torchrun("slow", "--stall-after=30") as job:
        assert job.wait(300) == 0
    assert pinned("slow")[:3] == ("straggler", 2, "forward")
    (finding,) = findings("slow")
    assert finding.details["excess_seconds"] == pytest.approx(0.01, rel=0.4)


@pytest.mark.slow
def test_wrapped_workers_have_the_signal_that_killed_them():
    with torchrun("sigkill", "--stall-after=30", wrapped="workers") as job:
        assert job.wait(300) != 0
    assert pinned("sigkill") == ("crash", 2, "forward", 20)
    assert findings("sigkill")[0].details["signal"] == "SIGKILL"


@pytest.mark.slow
def test_sigterm_to_a_wrapped_torchrun_blames_no_rank_and_is_no_preemption():
    with torchrun("none", "--steps=100000", "--stall-after=30", wrapped="launcher") as job:
        run = Run("runs/none")
        eventually(lambda: run.refresh().processes and (run.summary().last_step or 0) > 5, 300)
        job.terminate()
        assert job.wait(120) != 0
    summary = recorders.summarize("runs/none")
    (finding,) = summary.findings
    assert (summary.outcome, summary.attempts[0].reason) == ("terminated", "SIGTERM")
    assert finding.rank is None
    assert "SIGTERM" in finding.message and "preempt" not in finding.message
