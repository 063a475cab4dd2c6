"""Real pauses of Python's garbage collector on one of four ranks, under a real torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import recorders

pytest.importorskip("torch")


@pytest.mark.slow
def test_garbage_collection_on_one_rank_is_named_with_its_cause():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command.append(Path(__file__).with_name("collecting_job.py"))
    subprocess.run(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=400)
    (finding,) = (
        f for f in recorders.summarize("runs/collecting").findings if f.kind == "straggler"
    )
    assert (finding.rank, finding.phase, finding.details["intermittent"]) == (2, "forward", True)
    assert finding.details["late_steps"] == pytest.approx(24, abs=4)
    assert finding.root_cause == "garbage_collection"
