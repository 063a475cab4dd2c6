"""`recorders watch DIR`, and the options that it shares with one run."""

import contextlib
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from recorders.journal.stores import open_store
from recorders.report.html.live_pages import page_name
from recorders.runs.run import Run
from tests.cli.test_watch import JOB, RECORDER, shown, started
from tests.journal.test_object_storage import server, store  # noqa: F401
from tests.support import cli, eventually, recent_runs

pytestmark = pytest.mark.slow

APPEND = "--on-finding=sh -c 'cat >> calls'"


@contextlib.contextmanager
def watch(*args):
    command = (sys.executable, "-m", "recorders", "watch", "runs", "--interval=0.05", *args)
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([".", os.environ.get("PYTHONPATH", "")])}
    with open("out", "w") as out, started(*command, stdout=out, stderr=out, env=env) as process:
        yield process


def lines_of(path):
    text = Path(path).read_text() if Path(path).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def test_once_lists_every_run_and_fails_only_for_a_hang():
    recent_runs.crashed("runs/[red]\x1b[2J")
    recent_runs.completed("runs/old", ago=3 * 86400)
    result = cli("watch", "runs", "--once")
    assert result.returncode == 0 and "\x1b" not in result.stdout
    headline, _, row = result.stdout.splitlines()
    assert headline == "1 run: 1 failed; 1 that ended earlier left out"
    assert row.startswith("[red]\\x1b[2J  failed") and row.endswith("Crash, rank 3 on n1")

    recent_runs.running("runs/team/stuck", stalled_seconds=100)
    result = cli("watch", "runs", "--once", "--json", "--keep=7d")
    data = json.loads(result.stdout)
    assert (result.returncode, data["unreadable"], data["old_runs"]) == (1, {}, 0)
    assert [run["run"] for run in data["runs"]] == ["team/stuck", "[red]\x1b[2J", "old"]
    assert data["runs"][0]["run_dir"] == os.path.realpath("runs/team/stuck")


def test_all_takes_an_empty_directory_for_one_of_runs():
    result = cli("watch", "runs", "--all", "--once", "--json")
    assert json.loads(result.stdout) == {"runs": [], "unreadable": {}, "old_runs": 0}


def test_a_watcher_that_starts_before_any_run_follows_a_real_jobs_hang_and_death():
    Path("lines.py").write_text(RECORDER)
    with watch(APPEND, "--recorder-type=lines:lines", "--recorder-spec=path=updates") as watcher:
        shown("Waiting for a job")
        recent_runs.completed("runs/first")
        shown("first: completed")
        with started(sys.executable, "-c", JOB, "0") as job:
            eventually(lambda: _steps() > 10)
            Path("stuck").touch()
            shown("r: Hang")
            eventually(lambda: lines_of("calls"))
        shown("r: killed")
        watcher.terminate()
        assert watcher.wait(60) == 0
    calls = lines_of("calls")
    assert (calls[0]["run"], calls[0]["kind"]) == ("r", "hang")
    assert len({call["id"] for call in calls}) == len(calls)
    updates = [update for update in lines_of("updates") if update["pid"] == job.pid]
    assert [update["final"] for update in updates] == [False] * (len(updates) - 1) + [True]
    assert [step for update in updates for step in update["steps"]] == list(range(_steps() + 1))


def _steps():
    run = Run("runs/r").refresh()
    return (run.summary().last_step or 0) if run.processes else 0


def test_json_has_a_line_for_each_summary_and_for_a_deletion():
    recent_runs.completed("runs/a")
    with watch("--json"):
        eventually(lambda: lines_of("out"))
        os.rename("runs/a", "gone")
        eventually(lambda: "removed" in lines_of("out")[-1])
    first, *_, last = lines_of("out")
    assert (first["run"], first["outcome"]) == ("a", "completed")
    assert last == {"run": "a", "run_dir": first["run_dir"], "removed": "deleted"}


def test_pages_follow_the_runs_and_an_unchanged_one_is_left_alone():
    name = "<b>a b?#"
    recent_runs.completed(f"runs/{name}")
    recent_runs.completed("runs/b", ago=60)
    index = Path("site/index.html")
    page = Path("site", page_name(name))
    other = Path("site", page_name("b"))
    with watch("--html=site") as watcher:
        eventually(lambda: index.exists() and index.read_text().count("<a href") == 2)
        written = page.stat()
        recent_runs.crashed("runs/b", first=0)
        eventually(lambda: "CUDA out of memory" in other.read_text())
        shutil.rmtree("runs/b")
        eventually(lambda: not other.exists())
        watcher.terminate()
        assert watcher.wait(60) == 0
    assert (page.stat().st_ino, page.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)
    assert set(os.listdir("site")) == {"index.html", "plotly.min.js", page.name}
    assert re.findall('<a href="(.*?)"', index.read_text()) == [page.name]
    assert "&lt;b&gt;a b?#" in index.read_text() and name not in page.read_text()
    assert written.st_size < 500_000


def test_page_names_are_safe_and_distinct():
    names = ["a/b", "a-b", "a b", "A/b", "../..", "index", "\udcff", "x" * 999, "x" * 998]
    pages = {page_name(name).lower() for name in names}
    assert len(pages) == len(names)
    assert all(re.fullmatch(r"run-[a-z0-9_-]{1,100}\.html", page) for page in pages)


def test_one_run_gets_pages_and_the_command_too():
    recent_runs.crashed("runs/a")
    result = cli("watch", "runs/a", "--once", "--json", "--html=site", f"{APPEND[:-1]}; echo hi'")
    assert json.loads(result.stdout)["outcome"] == "failed" and "hi" in result.stderr
    assert [call["rank"] for call in lines_of("calls")] == [3]
    (link,) = re.findall('<a href="(.*?)"', Path("site/index.html").read_text())
    assert "CUDA out of memory" in Path("site", link).read_text()


def test_the_runs_in_a_bucket_are_found_with_the_times_of_their_files(store):  # noqa: F811
    recent_runs.completed(f"{store.dir}/vision/base")
    recent_runs.crashed(f"{store.dir}/speech/base")
    times = open_store(f"{store.dir}/vision/base").modified_times()
    assert list(times.values()) == pytest.approx([time.time()] * 2, abs=86400)
    runs = json.loads(cli("watch", store.dir, "--once", "--json").stdout)["runs"]
    outcomes = {run["run"]: run["outcome"] for run in runs}
    assert outcomes == {"vision/base": "completed", "speech/base": "failed"}
