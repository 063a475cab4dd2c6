"""`recorders doctor` judges the room for a ring as a job does."""

import re
from pathlib import Path

from recorders.journal import ring_space
from tests.support.jsonl_runs import invoke


def doctor(monkeypatch, budget_bytes, status):
    Path("rings").mkdir()
    monkeypatch.setenv("RECORDERS_RING_DIR", "rings")
    monkeypatch.setattr(ring_space, "budget_bytes", lambda directory: budget_bytes)
    return " ".join(invoke("doctor", status=status).output.split())


def test_the_size_is_that_of_the_ring_that_a_job_gets(monkeypatch):
    printed = doctor(monkeypatch, 6 * 2**20, status=0)
    ring_space.create_ring("rings", "recorders-test", 131072, b"")
    (ring,) = Path("rings").iterdir()
    said_mib = float(re.search(r"a ring takes ([0-9.]+) MiB", printed)[1])
    assert abs(said_mib - ring.stat().st_size / 2**20) < 0.01 and said_mib < 1


def test_a_directory_whose_tenth_holds_no_ring_fails(monkeypatch):
    assert "left for rings" in doctor(monkeypatch, 4096, status=1)
