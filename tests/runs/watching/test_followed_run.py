"""Following one run for a long time."""

import math
import time
from dataclasses import replace
from pathlib import Path

import pytest

from recorders import Event, Job
from recorders.analysis.timeline.header import Header
from recorders.journal import file_names, format, processes
from recorders.journal.stores import open_store
from recorders.runs import forward
from recorders.runs.run import Run
from recorders.runs.watching import followed_run
from recorders.runs.watching.budget import Budget

STEPS = 3000
RANKS = 3


@pytest.fixture
def grow(monkeypatch):
    """Writes a live run in pieces of 500 steps. Rank 0 is slow from some step on."""
    monkeypatch.syspath_prepend(Path(__file__).parents[3])
    from benchmarks import histories

    def pieces(slow_from):
        offset_ns = time.time_ns() - 2 * STEPS * 10**9
        Path("run").mkdir()
        frames = {}
        for rank in range(RANKS):
            job = Job("run", rank=rank, world_size=RANKS, leader=not rank, host=f"n{rank}")
            header = Header(file_names.new_id(0), job, offset_ns=offset_ns, silence_seconds=10**6)
            seconds = list(histories.rank_seconds(0, STEPS, seed=rank, slowdown=1.0))
            if not rank:
                slow = list(histories.rank_seconds(0, STEPS, seed=rank, slowdown=1.2))
                seconds[slow_from:] = slow[slow_from:]
            path = Path("run", file_names.journal_name(header))
            path.write_bytes(format.encode_header(header))
            frames[path] = histories.each_frame(seconds, is_leader=not rank)
        for first in range(0, STEPS + 500, 500):
            for path, own in frames.items():
                with path.open("ab") as file:
                    file.write(b"".join(own[first : first + 500]))
            yield first + 500

    return pieces


def follow():
    budget = Budget(share=math.inf, shortest_seconds=0, longest_seconds=0)
    return followed_run.FollowedRun(open_store("run"), "run", budget, 1)


@pytest.mark.slow
def test_a_new_straggler_is_found_within_four_summaries_and_then_is_in_each(grow):
    followed = follow()
    for written in grow(slow_from=500):
        followed.read(lambda *_: None)
        found = [[f.kind for f in followed.status().summary.findings] for _ in range(4)]
        if written == 1000:
            assert found[-1] == ["straggler"]
        else:
            assert found == [["straggler"] if written > 1000 else []] * 4


@pytest.mark.slow
def test_a_run_that_is_opened_again_as_it_grows_gives_the_same_answers(grow, monkeypatch):
    monkeypatch.setattr(processes, "REOPEN_BYTES", 100_000)
    monkeypatch.setattr(followed_run, "_KEPT_ROWS", 0)
    monkeypatch.setattr(forward, "_LEAST_KEPT_ROWS", 400)
    followed = follow()
    steps = []
    for _ in grow(slow_from=0):
        entries = followed.read(lambda *_: None)
        steps += [entry.step for entry in entries if entry.event is Event.END_STEP]
        summary = followed.status(force=True).summary
        assert [(found.kind, found.rank) for found in summary.findings] == [("straggler", 0)]
    assert steps == list(range(STEPS))
    whole = Run("run", read_all=True).refresh().summary()
    # The straggler is judged by the latest steps only.
    rest = {"findings": (), "advice": (), "slow_step_seconds": 0.0}
    assert replace(summary, **rest) == replace(whole, **rest)
    assert summary.findings[0].id == whole.findings[0].id
    leader = followed._run.leader_ledger.attempts[0].timeline
    assert leader._base.rows > STEPS // 2, "it still holds what came before its last digest"
