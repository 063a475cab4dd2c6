"""Finding and following the runs under a directory."""

import os
import shutil
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from recorders._encoding import encode
from recorders.journal import format
from recorders.journal.stores import open_store
from recorders.runs.run import Run
from recorders.runs.search import holds_runs
from recorders.runs.watching import watcher, workers
from recorders.runs.watching.budget import Budget
from recorders.runs.watching.watcher import Watcher
from tests.support import eventually, recent_runs

DAY = 86400


class Watching:
    """Drives a watcher, and listens to it."""

    def __init__(self, interval_seconds=0.01, keep_seconds=DAY):
        self.looks = Counter()
        self.removed = []
        self.watcher = Watcher(
            open_store("runs"), [self], interval_seconds=interval_seconds, keep_seconds=keep_seconds
        )

    def update(self, status, entries):
        self.looks[status.name] += 1

    def remove(self, location, *, is_deleted):
        self.removed.append((os.path.basename(location), is_deleted))

    @property
    def outcomes(self):
        return {status.name: status.summary.outcome for status in self.watcher.runs.values()}

    def until(self, condition):
        eventually(lambda: self.watcher.advance() or condition())
        return self

    def once(self):
        return self.until(lambda: self.watcher.has_seen_all)

    def more_looks(self, name, count):
        target = self.looks[name] + count
        return self.until(lambda: self.looks[name] >= target)


@pytest.fixture
def summaries(monkeypatch):
    """Counts the summaries of each run."""
    counts = Counter()
    summary = Run.summary

    def counted(run):
        counts[run.name] += 1
        return summary(run)

    monkeypatch.setattr(Run, "summary", counted)
    return counts


def test_runs_of_one_name_in_different_folders_stay_apart():
    recent_runs.completed("runs/vision/base")
    recent_runs.crashed("runs/speech/base")
    assert Watching().once().outcomes == {"vision/base": "completed", "speech/base": "failed"}


def test_a_link_to_a_run_or_to_a_parent_adds_no_run():
    recent_runs.completed("runs/a")
    recent_runs.completed("elsewhere/a")
    recent_runs.completed("runs/.trash/b")
    os.symlink("a", "runs/latest")
    os.symlink(".", "runs/loop")
    os.mkdir("runs/linked")
    os.symlink("../../elsewhere/a", "runs/linked/a")
    assert Watching().once().outcomes.keys() == {"a", "linked/a"}


def test_new_resumed_and_deleted_runs_are_noticed():
    watching = Watching().once()
    recent_runs.completed("runs/team/a", ago=60)
    watching.until(lambda: watching.outcomes == {"team/a": "completed"})
    recent_runs.running("runs/team/a", first=10)
    watching.until(lambda: watching.outcomes == {"team/a": "running"})
    shutil.rmtree("runs/team")
    watching.until(lambda: not watching.outcomes)
    assert watching.removed == [("a", True)]


def test_a_run_that_ended_long_ago_is_not_read_until_it_resumes(monkeypatch):
    recent_runs.crashed("runs/old", ago=3 * DAY)
    with monkeypatch.context() as patch:
        patch.delattr(Run, "refresh")
        watching = Watching().once()
    assert (watching.outcomes, len(watching.watcher.old_runs)) == ({}, 1)
    recent_runs.running("runs/old", size=4, first=10)
    watching.until(lambda: watching.outcomes == {"old": "running"})
    assert not watching.watcher.old_runs


def test_an_old_run_that_was_copied_just_now_is_still_old():
    recent_runs.killed("runs/copy", ago=3 * DAY)
    watching = Watching().once()
    assert (watching.outcomes, len(watching.watcher.old_runs)) == ({}, 1)


def test_a_run_is_dropped_once_it_has_been_over_for_long_enough(monkeypatch):
    recent_runs.completed("runs/a")
    watching = Watching().once()
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 2 * DAY)
    watching.until(lambda: watching.removed == [("a", False)])


def test_a_finished_run_is_summarised_once(summaries):
    recent_runs.completed("runs/a")
    Watching().more_looks("a", 5)
    assert summaries == {"a": 1}


def test_only_news_brings_a_live_runs_summary_forward(summaries, monkeypatch):
    monkeypatch.setattr(watcher, "_SLOW_INTERVALS", 10**6)
    (rank,) = recent_runs.running("runs/a", size=1, marks=False)
    (journal,) = Path("runs/a").iterdir()
    saved = len(list(rank)[1])

    def append():
        nonlocal saved
        with journal.open("ab") as file:
            for batch in encode(list(rank)[1][saved:]):
                file.write(format.encode_batch(replace(batch, first=saved)))
                saved += len(batch)

    watching = Watching().once()
    rank.step(10)
    append()
    watching.more_looks("a", 4)
    assert summaries == {"a": 1}
    rank.raises("boom", "step")
    append()
    watching.until(lambda: any(run.summary.findings for run in watching.watcher.runs.values()))


def test_a_silent_death_is_news(monkeypatch):
    monkeypatch.setattr(watcher, "_SLOW_INTERVALS", 10**6)
    recent_runs.running("runs/a")
    watching = Watching().once()
    now_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now_ns() + 3700 * 10**9)
    watching.until(lambda: watching.outcomes == {"a": "killed"})


def test_a_run_that_breaks_the_analysis_hides_no_other(monkeypatch):
    recent_runs.completed("runs/bad")
    recent_runs.completed("runs/good")
    summary = Run.summary
    monkeypatch.setattr(Run, "summary", lambda run: 1 / 0 if run.name == "bad" else summary(run))
    watching = Watching().once()
    assert watching.outcomes == {"good": "completed"}
    assert "ZeroDivisionError" in watching.watcher.errors[str(Path("runs/bad").resolve())]


@pytest.mark.slow
def test_runs_that_do_not_answer_hold_up_no_other(monkeypatch):
    for number in range(3):
        recent_runs.completed(f"runs/a{number}")
    recent_runs.completed("runs/z")
    answer = threading.Event()
    refresh = Run.refresh

    def stalled(run, progress):
        if run.name != "z":
            answer.wait(120)
        return refresh(run, progress)

    monkeypatch.setattr(Run, "refresh", stalled)
    watching = Watching()
    try:
        watching.until(lambda: "z" in watching.outcomes)
        monkeypatch.setattr(watcher, "_NO_ANSWER_SECONDS", 0)
        watching.once()
        assert sum("/runs/a" in error for error in watching.watcher.errors.values()) == 3
        monkeypatch.setattr(watcher, "_NO_ANSWER_SECONDS", 120)
    finally:
        answer.set()
    watching.until(lambda: len(watching.outcomes) == 4 and not watching.watcher.errors)


def test_threads_that_were_added_for_a_hold_up_end_with_it(monkeypatch):
    monkeypatch.setattr(workers, "_OVERDUE_SECONDS", 0.01)
    pool = workers.Workers("test")
    gate = threading.Event()
    began = []
    for _ in range(4):
        pool.submit(lambda: began.append(None) or gate.wait(120))
    eventually(lambda: pool.start_threads() or len(began) == 4)
    monkeypatch.setattr(workers, "_OVERDUE_SECONDS", 120)
    threads = []
    for _ in range(20):
        pool.submit(lambda: threads.append(threading.current_thread()))
    gate.set()
    eventually(lambda: pool.start_threads() or pool.is_idle)
    assert len(threads) == 20 and len(set(threads)) == 1


def test_a_folder_with_no_run_below_it_holds_no_runs():
    os.makedirs("runs/checkpoints/step1")
    Path("runs/checkpoints/notes.journal").touch()
    assert not holds_runs(open_store("runs"))
    recent_runs.completed("runs/team/a")
    assert holds_runs(open_store("runs"))


def test_a_budget_stretches_the_period_with_the_number_of_runs():
    budget = Budget(share=0.1, shortest_seconds=2, longest_seconds=60, is_first_typical=True)
    periods = [budget.charge(run, 0.01) for run in range(1000)]
    assert (periods[0], periods[199], periods[-1]) == (2, pytest.approx(20), 60)
    for run in range(1, 1000):
        budget.forget(run)
    assert budget.charge(0, 0.01) == 2


def test_a_huge_run_waits_for_its_own_cost_and_the_others_do_not():
    budget = Budget(share=0.1, shortest_seconds=2, longest_seconds=60)
    assert [budget.charge("huge", 10) for _ in range(2)] == [2, 100]
    assert budget.charge("small", 0.01) == 2
