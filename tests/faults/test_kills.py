"""SIGKILL loses no event whose `record` had returned, and what it leaves behind is cleared up."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import recorders
from recorders import Event, JournalError, measurement
from recorders.capture import pipeline
from recorders.journal import ring_recovery
from recorders.runs.run import Run
from tests.faults import killer
from tests.faults.jobs import on_another_host, rings, started_steps
from tests.support import eventually, report

RUN = "runs/job"


def check(run_dir, returned):
    run, by_thread = Run(run_dir).refresh(), defaultdict(list)
    for _, entry in run.entries():
        if entry.event is not Event.HEARTBEAT:
            by_thread[(entry.step or 0) // 10**9].append(
                (entry.event, entry.step, entry.name, entry.values)
            )
    for thread, count in enumerate(returned):
        found = by_thread[thread]
        # The call that was under way may have been written.
        assert len(found) - count in (0, 1), (run_dir, thread)
        assert found == [killer.expected(thread, n) for n in range(len(found))], (run_dir, thread)
    if any(returned):
        summary = run.summary()
        assert summary.outcome == "killed" and "lost_events" not in summary.counters, run_dir


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_sigkills_at_random_moments_lose_double_and_tear_nothing(long):
    kills, events = 2000 if long else 200, 0
    command = [sys.executable, killer.__file__, str(kills)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            for number in range(kills):
                returned = json.loads(process.stdout.readline())
                check(f"runs/kill{number}", returned)
                assert not os.listdir(os.environ["RECORDERS_RING_DIR"])
                shutil.rmtree(f"runs/kill{number}")
                events += sum(returned)
                os.write(process.stdin.fileno(), b"\n")
        finally:
            process.kill()
    assert events > 100 * kills


def killed(launch, **keys):
    """A job with 5 steps in its journal, and 5 more only in its ring."""
    job = launch()
    job(f"start(**{keys})")
    job("train(5, loss=1.0)")
    eventually(lambda: sum(p.stat().st_size > 1000 for p in Path().glob("*/*/*.journal")))
    eventually(lambda: job("ring_writer.current().ring.saved") > 15)
    job("writable.clear()")
    job("train(5, late=2.0)")
    job.kill()
    assert rings()


@pytest.mark.slow
def test_the_report_has_the_last_events_and_so_has_another_host_afterwards(launch, monkeypatch):
    killed(launch)
    found = report(RUN)
    assert (found["outcome"], found["last_step"], found["values"]["late"]) == ("killed", 9, 2.0)
    assert not rings() and report(RUN) == found
    with on_another_host(monkeypatch):
        assert recorders.summarize(RUN).to_dict() == found


@pytest.mark.slow
def test_readers_that_race_for_a_ring_all_see_each_event_once(launch):
    killed(launch)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(started_steps, [RUN] * 8)) == [list(range(10))] * 8
    assert len(list(Path(RUN).glob("*.tail"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_the_next_attempt_saves_the_ring(launch, monkeypatch, rank):
    killed(launch, rank=rank, world_size=2)
    measurement.initialize(run="job", rank=rank, world_size=2)
    eventually(lambda: len(rings()) == 1)
    measurement.shutdown()
    with on_another_host(monkeypatch):
        assert started_steps(RUN) == list(range(10))


@pytest.mark.slow
def test_a_ring_is_found_though_a_slow_directory_was_not_resolved(launch):
    Path("real").mkdir()
    Path("runs").symlink_to("real")
    job = launch()
    job("realpath = os.path.realpath")
    job(f"os.path.realpath = lambda p: time.sleep({pipeline._OPEN_SECONDS} * 4) or realpath(p)")
    job("writable.clear(); start(); train(5)")
    job.kill()
    assert started_steps(RUN) == list(range(5))


@pytest.mark.slow
def test_a_failure_outlives_a_kill_and_a_call_that_was_survived_is_none(launch):
    job = launch()
    job("writable.clear(); start()")
    source = """
for _ in range(15):
    train(1)
    try:
        with measurement.call(actor="a", endpoint="b"): 1 / 0
    except ZeroDivisionError: pass
measurement.record_failure(MemoryError())
for _ in range(20):
    measurement.record("nonsense"), running.summary()
"""
    job(f"exec({source!r})")
    job.kill()
    (attempt,) = recorders.summarize(RUN).attempts
    assert (attempt.outcome, attempt.reason, attempt.last_step) == ("failed", "MemoryError", 14)


@pytest.mark.slow
def test_a_deleted_run_does_not_haunt_the_next_of_its_name(launch):
    killed(launch)
    shutil.rmtree("runs")
    with pytest.raises(JournalError, match="no journal"):
        recorders.summarize(RUN)
    assert not os.path.exists("runs")
    with measurement.initialize(run="job"):
        measurement.record(Event.START_STEP, 0)
    summary = recorders.summarize(RUN)
    assert len(summary.attempts) == 1 and not summary.warnings and not rings()


def sweep_in(seconds, monkeypatch):
    later = time.time() + seconds
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        ring_recovery.sweep(os.environ["RECORDERS_RING_DIR"])


@pytest.mark.slow
def test_any_later_job_on_the_host_saves_a_ring_that_nobody_came_for(launch, monkeypatch):
    killed(launch)
    (dead,) = rings()
    launch()("start(run='alive')")
    monkeypatch.setattr(ring_recovery, "_SWEEP_AFTER_SECONDS", 0)
    measurement.initialize(run="another")
    eventually(lambda: not dead.exists())
    measurement.shutdown()
    sweep_in(365 * 86400, monkeypatch)
    assert len(rings()) == 1
    with on_another_host(monkeypatch):
        assert started_steps(RUN) == list(range(10))


@pytest.mark.slow
def test_a_ring_that_can_be_saved_nowhere_goes_a_week_after_its_death(launch, monkeypatch):
    killed(launch)
    os.rename("runs", "unmounted")
    # The file's own time is that of its making, which for a long job is long ago.
    os.utime(rings()[0], (0, 0))
    Path(os.environ["RECORDERS_RING_DIR"], "recorders-unfinished.ring").touch(0o600)
    sweep_in(6 * 86400, monkeypatch)
    assert len(rings()) == 2
    sweep_in(8 * 86400, monkeypatch)
    assert not rings()


@pytest.mark.slow
def test_a_crash_loop_with_no_directory_does_not_fill_tmpfs(monkeypatch):
    Path("runs").touch()
    for _ in range(40):
        with measurement.initialize(run="job", ring_events=64):
            pass
    assert len(rings()) == 40
    sweep_in(3600, monkeypatch)
    assert len(rings()) == 32
