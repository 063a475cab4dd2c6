"""`recorders run`, around real commands."""

import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import recorders
from recorders import Event
from tests.support import cli, eventually

JOB = """
import ctypes, os, pathlib, signal, sys, time
from recorders import Event, measurement
time.sleep(float(os.environ.get("IMPORTS", 0)))
measurement.initialize(run="own", dir="elsewhere")
measurement.record(Event.START_JOB)
for step in range(50):
    measurement.record(Event.START_STEP, step)
"""
WAIT = "pathlib.Path('ready').touch()\ntime.sleep(100)"


def command(ending):
    return ["recorders", "run", "--", sys.executable, "-c", JOB + ending]


def exits(run_dir):
    return [e.details for _, e in recorders.read_entries(run_dir) if e.event is Event.EXIT]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "outcome", "reason"),
    [
        ("", 0, "completed", None),
        ("os._exit(0)", 0, "completed", None),
        ("os._exit(7)", 7, "failed", "exit code 7"),
        ("measurement.shutdown(); sys.exit(3)", 3, "failed", "exit code 3"),
        ("raise ValueError", 1, "failed", "ValueError"),
        ("os.kill(os.getpid(), 9)", -9, "terminated", "SIGKILL"),
        ("ctypes.string_at(0)", -11, "terminated", "SIGSEGV"),
    ],
)
def test_the_status_is_kept_and_recorded_in_the_run_that_the_child_chose(
    ending, status, outcome, reason
):
    assert subprocess.run(command(ending), capture_output=True).returncode == status
    # Before any reader could have saved the ring.
    assert not os.listdir(os.environ["RECORDERS_RING_DIR"]) and not Path("runs").exists()
    summary = recorders.summarize("elsewhere/own")
    (attempt,) = summary.attempts
    assert (attempt.outcome, attempt.reason, attempt.last_step) == (outcome, reason, 49)
    assert (len(summary.findings), summary.warnings) == (int(status != 0), ())
    expected = {"code": status} if status >= 0 else {"signal": reason}
    assert expected in exits("elsewhere/own")


@pytest.mark.slow
def test_the_attempt_runs_from_the_true_start_to_the_true_end(monkeypatch):
    monkeypatch.setenv("IMPORTS", "1")
    monkeypatch.setenv("RECORDERS_DRAIN_SECONDS", "100")
    before = time.time()
    subprocess.run(command("time.sleep(1); os._exit(1)"))
    (attempt,) = recorders.summarize("elsewhere/own").attempts
    assert before < attempt.start and attempt.start + 2 < attempt.end < time.time()


@pytest.mark.slow
def test_an_empty_tail_is_not_overwritten():
    ending = "time.sleep(0.5); os.kill(os.getpid(), 9)"
    subprocess.run(command(ending), env={**os.environ, "RECORDERS_DRAIN_SECONDS": "0.2"})
    assert len(list(Path("elsewhere/own").glob("*.tail"))) == 2
    summary = recorders.summarize("elsewhere/own")
    assert (summary.attempts[0].reason, summary.warnings) == ("SIGKILL", ())


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_is_forwarded_and_ends_the_wrapper_too(number):
    # Under nohup the job would inherit an ignored SIGHUP, as it should.
    with subprocess.Popen(["env", "--default-signal", *command(WAIT)]) as wrapper:
        eventually(Path("ready").exists)
        wrapper.send_signal(number)
    assert wrapper.returncode == -number
    assert recorders.summarize("elsewhere/own").attempts[0].reason == number.name


@pytest.mark.slow
@pytest.mark.parametrize("typed", [True, False])
def test_an_interrupt_arrives_once_whether_it_was_typed_or_sent(typed):
    counting = (
        "signal.pthread_sigmask(signal.SIG_BLOCK, {2})\npathlib.Path('ready').touch()\n"
        "signal.sigwait({2})\nsys.exit(20 if signal.sigtimedwait({2}, 1) else 10)"
    )
    ours, theirs = pty.openpty()
    child = [sys.executable, "-c", f"import pathlib, signal, sys\n{counting}"]
    wrapped = ["setsid", "--ctty", "recorders", "run", "--", *child]
    with subprocess.Popen(wrapped, stdin=theirs) as wrapper:
        eventually(Path("ready").exists)
        os.write(ours, b"\x03") if typed else wrapper.send_signal(signal.SIGINT)
    os.close(ours), os.close(theirs)
    assert wrapper.returncode == 10


@pytest.mark.slow
def test_a_command_that_records_nothing_gets_an_attempt_each_time():
    for code in (3, 0):
        script = f"echo out; echo err >&2; sleep 0.2; exit {code}"
        result = cli("run", "--run=plain", "--dir=there", "sh", "-c", script, "secret-token")
        assert (result.returncode, result.stdout, result.stderr) == (code, "out\n", "err\n")
    first, second = recorders.summarize("there/plain").attempts
    assert (first.reason, second.outcome) == ("exit code 3", "completed")
    assert first.end - first.start >= 0.2
    assert not any(b"secret-token" in path.read_bytes() for path in Path("there/plain").iterdir())


@pytest.mark.slow
def test_a_shells_word_for_a_signal_is_understood():
    Path("job.py").write_text(JOB + "os.kill(os.getpid(), 9)")
    assert cli("run", "--", "sh", "-c", f"{sys.executable} job.py; exit $?").returncode == 137
    assert recorders.summarize("elsewhere/own").attempts[0].reason == "SIGKILL"


@pytest.mark.slow
def test_workers_that_could_not_register_get_no_second_journal():
    script = "import recorders.measurement as m; m.initialize().__enter__()"
    result = cli("run", "--run=r", "env", "-u", "_RECORDERS_REGISTER", sys.executable, "-c", script)
    assert result.returncode == 0
    assert len(list(Path("runs/r").glob("*.journal"))) == 1


@pytest.mark.slow
def test_a_directory_that_cannot_be_written_does_not_change_the_status():
    Path("file").touch()
    result = cli("run", "--dir=file/runs", "--", "sh", "-c", "exit 5")
    assert result.returncode == 5 and "was not recorded" in result.stderr


@pytest.mark.slow
def test_the_command_does_not_inherit_pythons_signal_settings():
    result = cli("run", "--run=r", "sh", "-c", "yes | head -1")
    assert (result.returncode, result.stdout, result.stderr) == (0, "y\n", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--", "no-such-program"], 127, "cannot start 'no-such-program'"),
        (["--", "/"], 126, "cannot start"),
        (["--", ""], 127, "cannot start"),
        (["--run=a/b", "true"], 2, "slash"),
        ([], 2, "COMMAND"),
    ],
)
def test_bad_input_is_explained(arguments, status, words):
    result = cli("run", *arguments)
    assert result.returncode == status and words in result.stderr
    assert "Traceback" not in result.stderr
