"""Workers on this host: the same results, the limits that they keep, and how they end."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import recorders
from recorders.analysis.timeline.digested import DigestedTimeline
from recorders.journal import host, processes
from recorders.runs import directory
from recorders.runs.reader import Reader
from recorders.runs.workers import base, local, ranks
from recorders.runs.workers.local import LocalWorkers, usable_cpus
from recorders.samplers import kernel_files
from recorders.samplers.cgroup import Cgroups
from tests.support import digested_runs, eventually, python
from tests.support.jsonl_runs import imported, invoke, restarted, summary


def square_or_die(number):
    if number == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return number * number


def announce_and_wait(name):
    Path(name).write_text(str(os.getpid()))
    time.sleep(600)


@pytest.fixture
def runs():
    for number in range(4):
        imported(restarted(host=f"n{number}"), f"runs/{number}")
    Path("runs/logs").mkdir()


@pytest.fixture
def started(monkeypatch):
    """The workers that have been started."""
    seen = []
    start = LocalWorkers._start

    def counted(workers):
        start(workers)
        seen.append(list(workers._processes.values())[-1])

    monkeypatch.setattr(LocalWorkers, "_start", counted)
    return seen


def fleet(*args):
    return json.loads(invoke("fleet", "runs", "--json", *args).stdout)


def test_quick_work_starts_no_worker(runs, started, monkeypatch):
    monkeypatch.setattr(local, "START_AFTER_SECONDS", 600)
    invoke("report", "runs/0", "--workers", 2)
    assert (fleet("--workers", 2)["runs"], started) == (4, [])


@pytest.mark.slow
def test_workers_read_a_fleet_to_the_same_result_and_fill_the_cache(runs, started, monkeypatch):
    alone = fleet("--workers", 1, "--no-cache")
    monkeypatch.setattr(LocalWorkers, "is_worthwhile", lambda *_: True)
    # This process can no longer work anything out.
    monkeypatch.setattr(directory, "_try_work_out", lambda *_: None)
    assert fleet("--workers", 2) == alone == fleet("--workers", 1)
    assert [process.returncode for process in started] == [-signal.SIGKILL] * 2


@pytest.mark.parametrize("program", ["/bin/false", "/no/such/python"])
def test_if_no_worker_can_run_this_process_does_the_work(runs, monkeypatch, program):
    monkeypatch.setattr(LocalWorkers, "is_worthwhile", lambda *_: True)
    monkeypatch.setattr(sys, "executable", program)
    assert fleet("--workers", 2)["runs"] == 4


@pytest.mark.slow
def test_a_killed_worker_loses_only_the_item_that_it_had():
    workers = LocalWorkers(2)
    try:
        results = dict(workers.map(square_or_die, range(8)))
    finally:
        workers.close()
    assert results == {number: number * number for number in range(8) if number != 3}


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once(runs):
    Path("script.py").write_text(
        "from recorders.cli import main\n"
        "from recorders.runs.workers.local import LocalWorkers\n"
        "open('starts', 'a').write('x')\n"
        "LocalWorkers.is_worthwhile = lambda *_: True\n"
        "main(['fleet', 'runs', '--json', '--workers', '2'])\n"
    )
    result = python("import runpy; runpy.run_path('script.py', run_name='__main__')")
    assert (json.loads(result.stdout)["runs"], result.stderr) == (4, "")
    assert Path("starts").read_text() == "x"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_busy_workers_end_with_their_parent(number):
    source = f"""
import contextlib, signal, sys
sys.path[:] = {sys.path!r}
from recorders.runs.workers.local import LocalWorkers
from tests.runs.test_workers import announce_and_wait
signal.signal(signal.SIGINT, signal.default_int_handler)
with contextlib.suppress(KeyboardInterrupt), contextlib.closing(LocalWorkers(2)) as workers:
    list(workers.map(announce_and_wait, ["a", "b"]))
"""
    command = [sys.executable, "-c", source]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as parent:
        try:
            paths = [Path("a"), Path("b")]
            eventually(lambda: all(path.exists() and path.read_text() for path in paths))
            pids = [int(path.read_text()) for path in paths]
            workers = [(pid, host.process_start_id(pid)) for pid in pids]
            os.killpg(parent.pid, number)
            assert parent.communicate(timeout=60)[1] == b""
        finally:
            parent.kill()
    eventually(lambda: all(host.process_state(*worker) == "dead" for worker in workers))


@pytest.mark.parametrize(
    ("cpus", "files", "expected"),
    [
        (8, {"job/cpu.max": "max 100000"}, 8),
        (200, {}, 16),
        (8, {"job/cpu.max": "600000 100000", "cpu.max": "350000 100000"}, 3),
        (8, {"job/cpu.max": "50000 100000"}, 1),
        (8, {"job/cpu.cfs_quota_us": "200000", "job/cpu.cfs_period_us": "100000"}, 2),
        (8, {"job/cpu.cfs_quota_us": "-1", "job/cpu.cfs_period_us": "100000"}, 8),
        (8, {"job/memory.max": str(1200 << 20), "job/memory.current": str(100 << 20)}, 4),
    ],
)
def test_workers_keep_to_the_affinity_and_the_cgroups(tmp_path, monkeypatch, cpus, files, expected):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    tree["proc/meminfo"] = "MemTotal: 99000000 kB\nMemAvailable: 90000000 kB\n"
    tree["proc/self/cgroup"] = "0::/job\n"
    tree["proc/self/mountinfo"] = "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
    for name, text in tree.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cpus)))
    assert usable_cpus(Cgroups(str(tmp_path))) == expected


@pytest.mark.parametrize(
    ("count", "seconds", "done", "left", "expected"),
    [
        (2, 0.5, 10, 1000, False),
        (2, 1.0, 50, 1000, True),
        (1, 1.0, 50, 1000, False),
        (2, 1.0, 50, 20, False),
        (16, 30.0, 1, 1, False),
        (2, 1.0, 800, 16_000, False),
        (2, 1.0, 350, 16_000, False),
        (8, 1.0, 800, 16_000, True),
    ],
)
def test_workers_start_only_where_they_save_time(count, seconds, done, left, expected):
    assert LocalWorkers(count).is_worthwhile(seconds, done, left) == expected


def test_time_spent_waiting_for_a_cpu_is_not_a_reason_to_start_workers(monkeypatch):
    monkeypatch.setattr(base, "time", SimpleNamespace(monotonic=lambda: 10.0))
    monkeypatch.setattr(kernel_files, "read_text", lambda path: "1000000000 7000000000 12\n")
    assert base.work_clock() == 3.0


@pytest.mark.slow
def test_workers_share_a_runs_ranks_to_the_same_result(started, monkeypatch):
    with monkeypatch.context() as small:
        digested_runs.shrink_limits(small)
        digested_runs.random_run("runs/job", seed=6)
    damaged = max(Path("runs/job").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-9])
    monkeypatch.setattr(ranks, "_LEAST_JOURNALS", 2)
    alone = summary("runs/job", "--no-cache", "--workers", 1)
    assert alone["findings"] and "damaged or cut" in alone["warnings"][0]
    read_here = []
    read = processes.Unread.read
    monkeypatch.setattr(processes.Unread, "read", lambda *args: read_here.append(read(*args)))
    monkeypatch.setattr(LocalWorkers, "is_worthwhile", lambda _, seconds, done, left: done == 1)
    assert (summary("runs/job", "--workers", 2), len(read_here), len(started)) == (alone, 1, 2)


def test_a_reader_from_a_worker_fetches_what_lies_before_its_digest(monkeypatch):
    class InProcess:
        is_remote = True

        def is_worthwhile(self, seconds, done, left):
            return True

        def map(self, function, items):
            return reversed(list(enumerate(map(function, items))))

    digested_runs.shrink_limits(monkeypatch)
    digested_runs.random_run("runs/job", seed=6)
    run = Reader(workers=InProcess()).open("runs/job", lambda *_: None).run
    assert all(isinstance(process.timeline, DigestedTimeline) for process in run.processes)
    since = run.summary().start + 50
    assert run.summary(since) == recorders.summarize("runs/job", since, read_all=True)
