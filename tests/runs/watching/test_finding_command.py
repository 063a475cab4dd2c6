"""The command of `watch --on-finding`."""

import json
import os
import shlex
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest

from recorders import ConfigError, Job, Summary, Update
from recorders.runs.watching.finding_command import FindingCommand
from recorders.summary import Attempt, Finding
from tests.support import eventually

APPEND = "sh -c 'cat >> calls'"


@pytest.fixture(autouse=True)
def _own_notes(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("tmp")))


def update(*findings, run_dir="run"):
    attempt = Attempt(0, time.time(), 0, 9, "failed")
    summary = Summary("r", {"team": "a"}, outcome="failed", attempts=(attempt,), findings=findings)
    return Update((), summary, Job("r"), run_dir=os.path.abspath(run_dir))


def crash(name="c", ago=0.0, message="boom"):
    return Finding("crash", name, message, host="n1", time=time.time() - ago)


def watch(command, *updates, timeout_seconds=60):
    command = FindingCommand(command, timeout_seconds)
    recorder = command.recorder()
    for item in updates:
        recorder.export(item)
    command.wait()


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def test_the_command_gets_the_finding_and_its_run_as_json():
    watch(APPEND, update(crash(message="$(touch ran); `touch ran`")))
    (call,) = calls()
    assert (call["kind"], call["host"], call["run"]) == ("crash", "n1", "r")
    assert (call["message"], call["metadata"]) == ("$(touch ran); `touch ran`", {"team": "a"})
    assert call["run_dir"] == os.path.abspath("run") and not Path("ran").exists()


def test_no_shell_expands_the_arguments():
    watch("touch '$HOME' *", update(crash()))
    assert Path("$HOME").exists() and Path("*").exists()


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_finding_runs_the_command_once_even_for_a_second_watcher(is_writable):
    if not is_writable:
        Path("run").touch()
    for _ in range(2):
        watch(APPEND, update(crash()), update(crash()))
    assert len(calls()) == 1


def test_a_finding_that_comes_to_blame_its_host_runs_the_command_once_more():
    blaming = replace(crash(), action="exclude_host")
    for _ in range(2):
        watch(APPEND, update(crash()), update(blaming), update(blaming), update(crash()))
    assert sorted(call["action"] for call in calls()) == ["exclude_host", "none"]


def test_an_old_finding_is_not_news():
    watch(APPEND, update(crash("old", ago=7200), crash("new")))
    assert [call["id"] for call in calls()] == ["new"]


def test_a_failing_command_is_logged_and_the_next_finding_still_runs_it(caplog):
    watch("sh -c 'cat >> calls; exit 3'", update(crash("a")), update(crash("a"), crash("b")))
    assert len(calls()) == 2 and caplog.text.count("ended with status 3") == 2


def test_a_command_that_outlasts_its_timeout_is_killed(caplog):
    watch("sleep 600", update(crash(message="x" * 10**6)), timeout_seconds=0.05)
    assert "was killed after 0.05 s" in caplog.text


def test_a_slow_command_holds_up_no_other_and_is_killed_with_its_children_at_the_end():
    script = "if grep -q LINGER; then sleep 600 & echo $! > p; mv p pid; wait; else touch quick; fi"
    command = FindingCommand(shlex.join(["sh", "-c", script]), 600)
    recorder = command.recorder()
    recorder.export(update(crash("a", message="LINGER")))
    eventually(Path("pid").exists)
    recorder.export(update(crash("b")))
    eventually(Path("quick").exists)
    command.stop(0)
    command.wait()
    stat = Path(f"/proc/{int(Path('pid').read_text())}/stat")

    def has_ended():
        try:
            return ") Z" in stat.read_text()
        except OSError:
            return True

    eventually(has_ended)


def test_the_command_can_receive_signals():
    source = "import signal as s; open('mask', 'w').write(str(s.pthread_sigmask(s.SIG_BLOCK, ())))"
    watch(shlex.join([sys.executable, "-c", source]), update(crash()))
    assert Path("mask").read_text() == "set()"


@pytest.mark.parametrize(
    ("command", "words"),
    [("", "empty"), ("cat 'a", "cannot be split"), ("cat | wc", "no shell"), ("./no", "program")],
)
def test_a_command_that_cannot_work_is_refused(command, words):
    with pytest.raises(ConfigError, match=words):
        FindingCommand(command, 1)
