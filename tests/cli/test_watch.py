"""`recorders watch`, beside real jobs."""

import contextlib
import http.server
import io
import json
import os
import pty
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from rich.console import Console

from recorders.analysis.summarize import build_rank_ledgers
from recorders.report import watch_view
from recorders.runs.run import Run
from tests.support import cli, eventually, rank_histories

JOB = """
import os, sys, time
from recorders import Event, measurement
with measurement.initialize(run="r", stall_after_seconds=1, drain_seconds=0.1):
    for step in range(int(sys.argv[1]), 10**6):
        with measurement.phase("data_loading"):
            while os.path.exists("stuck"):
                time.sleep(0.01)
        measurement.record(Event.START_STEP, step)
        time.sleep(0.01)
        measurement.record(Event.END_STEP, step, loss=0.5)
        if os.path.exists("done"):
            break
"""
RECORDER = """
import json
from recorders import Recorder, register_recorder

@register_recorder("lines")
class Lines(Recorder):
    def __init__(self, *, path: str):
        self.path = path

    def export(self, update):
        steps = [e.step for e in update.entries if e.event.name == "START_STEP"]
        findings = [finding.kind for finding in update.summary.findings]
        seen = dict(pid=update.job.pid, outcome=update.summary.outcome, final=update.final)
        with open(self.path, "a") as file:
            print(json.dumps({**seen, "steps": steps, "findings": findings}), file=file)
"""


@contextlib.contextmanager
def started(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def job(first=0):
    return started(sys.executable, "-c", JOB, str(first), stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def watch(*args):
    command = ("recorders", "watch", "runs/r", "--interval=0.1", *args)
    env = {**os.environ, "PYTHONPATH": "."}
    with open("out", "w") as out, started(*command, stdout=out, stderr=out, env=env) as process:
        yield process


def shown(words):
    return eventually(lambda: words in Path("out").read_text())


def reached(step):
    run = Run("runs/r")
    eventually(lambda: run.refresh().processes and (run.summary().last_step or 0) > step)


@pytest.mark.slow
def test_watch_waits_for_the_run_follows_a_hang_and_ends_with_the_run():
    with watch() as watcher:
        shown("Waiting for a job")
        with job():
            reached(10)
            assert cli("watch", "runs/r", "--once").returncode == 0
            Path("stuck").touch()
            shown("has been stalled")
            probe = cli("watch", "runs/r", "--once", "--json")
            Path("stuck").unlink()
            shown("It recovered")
            assert cli("watch", "runs/r", "--once").returncode == 0
            Path("done").touch()
            assert watcher.wait(60) == 0
    (rank,) = json.loads(probe.stdout)["ranks"]
    assert (probe.returncode, rank["state"], rank["phase"]) == (1, "stalled", "data_loading")
    out = Path("out").read_text()
    assert out.count("has been stalled") == 1 and "completed" in out and "\x1b" not in out


@pytest.mark.slow
def test_watch_feeds_recorders_the_leaders_entries_and_its_death():
    Path("lines.py").write_text(RECORDER)

    def updates():
        lines = Path("updates").read_text().split("\n")[:-1] if Path("updates").exists() else []
        return [json.loads(line) for line in lines]

    with watch("--recorder-type=lines:lines", "--recorder-spec=path=updates") as watcher:
        shown("Waiting for a job")
        with job() as first:
            reached(10)
        eventually(lambda: any(u["outcome"] == "killed" for u in updates()))
        assert cli("watch", "runs/r", "--once").returncode == 0
        with job(100_000) as second:
            reached(100_010)
            eventually(lambda: updates()[-1]["pid"] == second.pid)
            watcher.terminate()
            assert watcher.wait(60) == 0
    death = next(update for update in updates() if update["outcome"] == "killed")
    assert (death["pid"], death["findings"][-1]) == (first.pid, "crash")
    assert [update["final"] for update in updates()] == [False] * (len(updates()) - 1) + [True]
    steps = [step for update in updates() for step in update["steps"] if step < 100_000]
    assert steps == list(range(Run("runs/r").refresh().summary().attempts[0].last_step + 1))


@pytest.mark.slow
def test_a_webhook_gets_the_rank_at_fault_once():
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    ranks = rank_histories.job()
    ranks[3].into(10, "forward").raises("boom", "forward")
    for rank in ranks[:3]:
        rank.into(10, "sync").raises(rank_histories.LOST, "sync")
    rank_histories.write(ranks, "runs/r")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"url=http://127.0.0.1:{server.server_port}/"
        for _ in range(2):
            options = ("--once", "--recorder-type=webhook", "--recorder-spec", url)
            # The scripted run is long past, and old findings are not posted by default.
            options += ("--recorder-spec", "max_age_seconds=1e12")
            assert cli("watch", "runs/r", *options, env={"no_proxy": "*"}).returncode == 0
        server.shutdown()
    assert [post["finding"]["rank"] for post in posts] == [3]


@pytest.mark.slow
def test_a_probe_does_not_feed_the_jobs_own_recorders():
    rank_histories.write([rank.end() for rank in rank_histories.job()], "runs/r")
    assert cli("watch", "runs/r", "--once", env={"RECORDERS_RECORDER_TYPE": "nope"}).returncode == 0


@pytest.mark.slow
def test_on_a_terminal_markup_and_escapes_stay_text():
    ranks = rank_histories.job(2, host="[red]\x1b]0;x\x07")
    ranks[1].into(10, "forward").enter("[/b]\x1b[9z").raises("[blink]\x1b[8z", "[/b]\x1b[9z")
    ranks[0].end()
    rank_histories.write(ranks, "runs/r")
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "200"}
    data = b""
    with started("recorders", "watch", "runs/r", stdout=theirs, env=env) as watcher:
        os.close(theirs)
        # The run has failed, so `watch` waits for a restart until it is told to end.
        while b"[blink]" not in data:
            data += os.read(ours, 65536)
        watcher.terminate()
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 65536):
                data += chunk
        assert watcher.wait(60) == 0
    os.close(ours)
    for out in (data.decode(), cli("watch", "runs/r", "--once").stdout):
        assert all(text in out for text in ("[red]\\x1b]0;x", "[/b]\\x1b[9z", "[blink]\\x1b[8z"))
        assert not any(text in out for text in ("\x1b]0;", "\x1b[9z", "\x1b[8z"))


@pytest.mark.slow
def test_a_thousand_ranks_fit_one_screen_with_the_culprit_first():
    ranks = rank_histories.job(1024, steps=6)
    for number, rank in enumerate(ranks):
        rank.into(6, "data_loading" if number == 700 else "sync").wait(65).running = True
    timelines = [rank.timeline() for rank in ranks]
    states = watch_view.rank_states(build_rank_ledgers(timelines, timelines[0].job))
    console = Console(file=io.StringIO(), width=80)
    console.print(watch_view.screen(rank_histories.summary(ranks), states, 80, 24))
    lines = console.file.getvalue().splitlines()
    assert len(lines) < 24
    assert lines[-2].split()[:5] == ["700", "n350", "stalled", "5", "data_loading"]
    assert lines[-1].startswith("0-699, 701-1023") and "sync" in lines[-1]


@pytest.mark.slow
def test_a_run_that_has_not_begun_passes_a_probe():
    result = cli("watch", "runs/none", "--once")
    assert result.returncode == 0 and "no journal" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["runs", "--recorder-type=mlflow"], "cannot take a directory"),
        (["runs", "--keep=soon"], "not a length of time"),
        (["runs", "--on-finding=no-such-program"], "not a program"),
        (["runs", "--html=runs/r/../../" + "x" * 300], "writable directory"),
        ([__file__], "is a file"),
        (["runs/r", "--recorder-type=nope"], "nope"),
        (["runs/r", "--recorder-spec=a=b"], "needs --recorder-type"),
        (["runs/r", "--interval=nan"], "--interval"),
    ],
)
def test_bad_input_is_explained(arguments, words):
    rank_histories.write([rank.end() for rank in rank_histories.job(1)], "runs/r")
    result = cli("watch", *arguments)
    assert result.returncode == 2 and words in result.stderr
