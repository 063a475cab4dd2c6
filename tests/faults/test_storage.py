"""Whatever happens to the run's directory or to tmpfs, training goes on and the report says so."""

import errno
import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

import recorders
from recorders import Event, measurement
from recorders.journal.stores import local as store
from recorders.runs.run import Run
from tests.faults.jobs import on_another_host, rings, started_steps
from tests.support import cli, eventually, report

RUN = "runs/job"
#: A step of 5 ms never meets this limit, and an outage that is taken for one step does.
SHORT_FUSE = "stall_limits={'step': 2, 'other': 2}"
SMALL_BACKLOG = "from recorders.capture import journal_thread; journal_thread.BACKLOG_BYTES = 2000"


def report_on(disk):
    command = (sys.executable, "-m", "recorders", "report", f"{disk.path}/job", "--json")
    return json.loads(disk.run(*command))


def has_steps(run_dir):
    try:
        return bool(started_steps(run_dir))
    except recorders.JournalError:
        return False


def assert_no_hang(found):
    assert not found["seconds"]["stall"] and not found["stalled"]
    assert "hang" not in [finding["kind"] for finding in found["findings"]]


def assert_gap(found, run_dir, seconds):
    """Events are counted as lost, and that long went to `other`."""
    lost = found["counters"]["lost_events"]
    assert found["seconds"]["other"] >= seconds
    assert_no_hang(found)
    assert f"{lost} event(s) were lost" in " ".join(cli("report", run_dir).stdout.split())


@pytest.mark.slow
def test_a_disk_that_is_full_for_a_while_loses_nothing(launch, disk):
    job = launch(disk.prefix)
    job(f"start(dir={disk.path!r}, {SHORT_FUSE}); train(10)")
    eventually(lambda: "journal" in disk.run("ls", f"{disk.path}/job", check=False))
    disk.fill()
    job("train(1000, loss=1.0)")
    eventually(lambda: "No space left" in job.log)
    found = report_on(disk)
    assert (found["outcome"], found["last_step"]) == ("running", 1009)
    assert found["counters"]["journal_errors"]
    disk.free()
    eventually(lambda: "recovered" in job.log)
    assert job.end() == 0 and job.log.count("Writing the journal") == 2 and disk.path in job.log
    assert started_steps(disk.copy()) == list(range(1010)) and len(os.listdir("copy/job")) == 1
    summary = recorders.summarize("copy/job")
    assert summary.outcome == "completed" and set(summary.counters) == {"journal_errors"}
    assert "could not be written" in cli("report", "copy/job").stdout


@pytest.mark.slow
def test_a_disk_that_stays_full_is_no_death_and_no_goodput_to_another_host(
    launch, disk, monkeypatch
):
    job = launch(disk.prefix)
    job("from recorders.capture import pipeline; pipeline._SILENCE_SECONDS = 5")
    job(f"start(dir={disk.path!r}, {SHORT_FUSE}); train(10)")
    # The job is idle meanwhile, and starting a report could take longer than its limit.
    eventually(lambda: "journal" in disk.run("ls", f"{disk.path}/job", check=False))
    eventually(lambda: has_steps(disk.copy()))
    disk.fill()
    job("train(1000)")
    steps = job("train_for(6)")
    with on_another_host(monkeypatch):
        running = recorders.summarize(disk.copy()).to_dict()
        assert running["outcome"] == "running" and running["seconds"]["productive"] < 1
        assert "lacks its last" in running["warnings"][0]
        assert_no_hang(running)
    assert job.end() == 0
    over = report(disk.copy())
    assert_gap(over, "copy/job", 5)
    assert over["counters"]["lost_events"] >= 2 * (steps - len(started_steps("copy/job")))
    assert "how it ended is not known" in over["warnings"][0]

    # Its own host has the ring, and saves it once there is room.
    assert report_on(disk)["kept_steps"] == steps and rings()
    disk.free()
    assert report_on(disk)["outcome"] == "completed" and not rings()
    assert started_steps(disk.copy()) == list(range(steps))
    assert "lost_events" not in report("copy/job")["counters"]


@pytest.mark.slow
def test_a_read_only_directory_is_one_warning_and_recorders_still_work(launch, disk):
    disk.remount("ro")
    job = launch(disk.prefix, env={"HOME": disk.path})
    job(f"os.chdir({disk.path!r})")
    job("start(recorder_type='capture'); train_for(2.5); measurement.shutdown()")
    job("from recorders.testing import CapturingRecorder; seen = CapturingRecorder.latest()")
    steps = job("step")
    assert job("seen.summary.kept_steps") == steps and job.end() == 0
    (warning,) = [line for line in job.log.splitlines() if "journal" in line]
    assert f"{disk.path}/runs/job" in warning and "Read-only" in warning
    disk.path += "/runs"
    found = report_on(disk)
    assert found["kept_steps"] == steps and found["counters"]["journal_errors"]


@pytest.mark.slow
def test_a_deleted_directory_is_made_again_and_the_loss_is_counted(launch):
    job = launch()
    job("from recorders.journal.stores import local; local.CHECK_SECONDS = 0.1")
    job(f"start({SHORT_FUSE}); train(3000, loss=1.0)")
    with pytest.MonkeyPatch.context() as patch, on_another_host(patch):
        watcher = Run(RUN)
        eventually(lambda: watcher.refresh().processes and watcher.summary().last_step == 2999)
    shutil.rmtree("runs")
    eventually(lambda: job("train(1, loss=2.0)") and "recovered" in job.log)
    steps = job("train(5, 0.01, loss=3.0)")
    assert job.end() == 0
    found = report(RUN)
    assert (found["outcome"], found["last_step"]) == ("completed", steps - 1)
    assert found["values"] == {"loss": 3.0} and found["counters"]["lost_events"] > 9000
    assert_gap(found, RUN, 0)
    assert watcher.refresh().summary().to_dict() == found


@pytest.mark.slow
@pytest.mark.parametrize("head_start", [0, 0.3])
def test_a_directory_deleted_just_before_the_end_still_gets_a_count(launch, head_start):
    job = launch()
    # With a head start, the last frames are written before the thread is told to finish.
    job("from recorders.capture.journal_thread import JournalThread; finish = JournalThread.finish")
    job(f"JournalThread.finish = lambda *args: time.sleep({head_start}) or finish(*args)")
    job("start(); train(100)")
    eventually(lambda: job("ring_writer.current().ring.saved") > 200)
    shutil.rmtree("runs")
    assert job.end() == 0
    assert report(RUN)["counters"]["lost_events"] > 200 and not rings()


@pytest.mark.parametrize("fault", ["moved back", "replaced by a copy", "emptied"])
def test_a_journal_that_is_tampered_with_is_carried_on(fault, monkeypatch):
    monkeypatch.setattr(store, "CHECK_SECONDS", 0)
    running = measurement.initialize(run="job", drain_seconds=0.05)
    (path,) = eventually(lambda: [p for p in Path(RUN).glob("*.journal") if p.stat().st_size])
    saved = path.read_bytes()
    measurement.record(Event.START_STEP, 0)
    eventually(lambda: path.stat().st_size > len(saved) + 100)
    if fault == "moved back":
        with monkeypatch.context() as patch:
            patch.setattr(store, "make_directories", lambda path: None)
            os.rename(RUN, "aside")
            eventually(lambda: running.summary().counters)
            os.rename("aside", RUN)
    elif fault == "emptied":
        path.write_bytes(b"")
    else:
        Path("copy").write_bytes(saved)
        os.replace("copy", path)
    eventually(lambda: running.summary().counters)
    measurement.record(Event.START_STEP, 1)
    measurement.shutdown()
    summary = recorders.summarize(RUN)
    assert (summary.outcome, summary.last_step) == ("completed", 1) and not rings()
    assert ("lost_events" in summary.counters) == (fault != "moved back")


def test_a_quota_that_shows_only_at_the_sync_loses_nothing(monkeypatch):
    def fsync(descriptor):
        os.ftruncate(descriptor, 0)
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        running = measurement.initialize(run="job")
        measurement.record(Event.START_STEP, 0)
        eventually(lambda: running.summary().counters)
    measurement.shutdown()
    assert started_steps(RUN) == [0] and len(recorders.summarize(RUN).warnings) == 1


@pytest.mark.slow
def test_a_stalled_directory_holds_up_neither_training_nor_a_reader_nor_the_exit(launch):
    job = launch()
    job(f"start(shutdown_seconds=1, {SHORT_FUSE}); train(10); writable.clear()")
    steps = job("train_for(2.5)")
    found = recorders.summarize(RUN).to_dict()
    assert (found["outcome"], found["last_step"]) == ("running", steps - 1)
    assert_no_hang(found)
    began = time.monotonic()
    job.send("sys.exit(7)")
    assert job.end() == 7 and time.monotonic() - began < 8
    assert started_steps(RUN) == list(range(steps))
    assert recorders.summarize(RUN).attempts[0].reason == "exit code 7"


@pytest.mark.slow
@pytest.mark.parametrize("end", ["recovers", "exits", "is killed"])
def test_a_stall_that_outlasts_ring_and_backlog_is_a_gap(launch, end):
    job = launch()
    job(SMALL_BACKLOG)
    job(f"start(ring_events=64, shutdown_seconds=3, {SHORT_FUSE}); train(10, 0.005)")
    job("measurement.record(Event.START_STEP, step); step += 1")
    eventually(lambda: job("ring_writer.current().ring.saved") > 22)
    job("writable.clear(); train_for(2.5); train(200, 0.001)")
    running = recorders.summarize(RUN).to_dict()
    assert running["outcome"] == "running" and running["seconds"]["other"] > 2
    assert_no_hang(running)
    if end == "recovers":
        job("writable.set(); train(10, 0.005)")
    steps = job("step")
    job.kill() if end == "is killed" else job.end()
    found = report(RUN)
    assert found["outcome"] == ("killed" if end == "is killed" else "completed")
    assert found["last_step"] == steps - 1
    assert found["counters"]["lost_events"] >= 2 * (steps - len(started_steps(RUN))) - 1 > 0
    assert_gap(found, RUN, 1)


@pytest.mark.slow
def test_a_mount_that_never_answers_does_not_hold_the_start_or_the_exit(launch, disk):
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")
    # A FUSE mount with no server behind it. It goes with the process that holds descriptor 9.
    options = "fd=9,rootmode=40000,user_id=0,group_id=0"
    mount = f'exec 9<>/dev/fuse && mount -i -t fuse -o {options} dead "$0" && exec "$@"'
    job = launch([*disk.prefix, "sh", "-c", mount, disk.path])
    job(f"start(dir={disk.path!r}, shutdown_seconds=1, recorder_type='capture'); train(100)")
    job("measurement.shutdown(); from recorders.testing import CapturingRecorder")
    assert job("CapturingRecorder.latest().summary.kept_steps") == 100
    assert job("any(thread.name == 'recorders-journal' for thread in threading.enumerate())")
    job.send("sys.exit(3)")
    assert job.end() == 3
    assert started_steps(f"{disk.path}/job") == list(range(100))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["missing", "full"])
def test_without_tmpfs_events_go_through_memory(launch, request, fault):
    disk = request.getfixturevalue("disk") if fault == "full" else None
    if disk:
        disk.fill()
    job = launch(disk.prefix if disk else ())
    job(f"start(ring_dir={disk.path if disk else 'missing'!r}); train(100, loss=1.0)")
    assert not disk or disk.run("ls", "-A", disk.path) == "filler\n"
    eventually(lambda: os.path.isdir(RUN) and job("ring_writer.current().ring.saved") > 300)
    job.kill()
    assert job.log.count("\n") == 1 and "Set ring_dir" in job.log
    found = report(RUN)
    assert (found["outcome"], found["last_step"]) == ("killed", 99)
    assert found["counters"] == {"memory_ring": 1} and "no ring" in found["warnings"][0]


@pytest.mark.slow
def test_a_tmpfs_that_fills_later_does_not_touch_the_ring(launch, disk):
    disk.remount("size=112m")  # The least that allows a ring of this size.
    job = launch(disk.prefix)
    job(f"start(ring_dir={disk.path!r}, ring_events=32768)")
    disk.fill()
    for _ in range(4):
        job("train(5000, loss=1.0); running.summary()")
    assert job.end() == 0 and started_steps(RUN) == list(range(20_000))


@pytest.mark.slow
def test_a_burst_that_overruns_the_ring_is_counted_exactly(launch):
    job = launch()
    job("start(ring_events=64); sys.setswitchinterval(100)")
    # With the interpreter to itself, the loop also runs over its own note.
    steps = job("measurement.record_signal(15) or train(50_000)")
    assert job.end() == 0 and job.log.count("were lost") == 1
    entries = [entry for _, entry in recorders.read_entries(RUN)]
    lost = sum(entry.details["events"] for entry in entries if entry.event is Event.GAP)
    order = [(e.step, e.event.value) for e in entries if e.step is not None]
    assert order == sorted(set(order)) and order[-1][0] == steps - 1
    (process,) = Run(RUN).refresh().processes
    kept = sum(entry.event is not Event.GAP for entry in entries)
    assert kept + lost == process.timeline.state.next and lost >= 2 * steps - len(order) > 0
    found = report(RUN)
    assert found["counters"]["lost_events"] == lost and found["outcome"] == "terminated"
    assert_gap(found, RUN, 0)


@pytest.mark.slow
def test_a_rank_whose_journal_has_a_gap_is_not_blamed_for_a_hang(launch):
    jobs = [launch(), launch()]
    for rank, job in enumerate(jobs):
        job(SMALL_BACKLOG)
        job(f"start(rank={rank}, world_size=2, ring_events=64, {SHORT_FUSE}); train(10, 0.005)")
    jobs[1]("writable.clear()")
    jobs[0].send("train(700, 0.005)")
    jobs[1]("train(700, 0.005)")
    assert not recorders.summarize(RUN).findings
    jobs[1]("writable.set()")
    assert [job.end() for job in jobs] == [0, 0]
    found = report(RUN)
    assert found["counters"]["lost_events"] and not found["findings"]


@pytest.mark.slow
def test_four_writers_and_a_reader_need_neither_locks_nor_mappings(launch):
    jobs = [launch() for _ in range(4)]
    for rank, job in enumerate(jobs):
        job("import fcntl, mmap; fcntl.flock = mmap.mmap = lambda *args: os.close(-1)")
        job(f"start(rank={rank}, world_size=4)")
    for job in jobs:
        job.send("train(200, 0.002)")
    watcher = Run(RUN)
    eventually(lambda: watcher.refresh().processes and watcher.summary().last_step == 199)
    assert [job.end() for job in jobs] == [0] * 4
    seen = [(j.rank, e.step) for j, e in watcher.refresh().entries() if e.event is Event.END_STEP]
    assert seen == [(rank, step) for rank in range(4) for step in range(200)]
    assert watcher.summary().counters == {"memory_ring": 4}
