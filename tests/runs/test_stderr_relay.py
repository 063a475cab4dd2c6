"""The output of a command under `recorders run` is what it would be without it."""

import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest

import recorders
from tests.support import cli, eventually

pytestmark = pytest.mark.slow


def wrapped(source):
    return ["recorders", "run", "--run=r", "--", sys.executable, "-c", f"import os, sys\n{source}"]


def saved():
    return recorders.summarize("runs/r").findings[-1].details.get("stderr")


def test_every_byte_passes_and_only_the_end_is_saved():
    source = "sys.stderr.buffer.write(bytes(range(256)) * 9999 + b'\\nlast\\n'); print(1); exit(1)"
    result = subprocess.run(wrapped(source), capture_output=True)
    assert (result.stdout, result.stderr) == (b"1\n", bytes(range(256)) * 9999 + b"\nlast\n")
    assert saved().endswith("\nlast\n")
    assert 8000 < len(saved().encode()) <= 8192


def test_two_streams_with_one_destination_keep_their_order():
    source = "for n in range(2000): os.write(1 + n % 2, b'%d\\n' % n)"
    with open("log", "wb") as log:
        subprocess.run(wrapped(source), stdout=log, stderr=log, check=True)
    assert Path("log").read_text().split() == [str(n) for n in range(2000)]


def test_a_terminal_stays_a_terminal_of_the_same_size():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 31, 97, 0, 0))
    source = "print(*os.get_terminal_size(2), '\\x1b[31mred', file=sys.stderr); exit(1)"
    subprocess.run(wrapped(source), stderr=theirs)
    os.close(theirs)
    shown = b""
    while not shown.endswith(b"\n"):
        shown += os.read(ours, 100)
    os.close(ours)
    assert shown == b"97 31 \x1b[31mred\r\n"
    assert saved() == "97 31 red\n"


def test_a_pipe_that_nobody_reads_holds_up_nothing_and_loses_nothing():
    source = "sys.stderr.write('x' * 3_000_000); open('done', 'w'); exit(5)"
    with subprocess.Popen(wrapped(source), stderr=subprocess.PIPE) as wrapper:
        eventually(lambda: list(Path().glob("runs/r/*.journal")))
        assert Path("done").exists()
        assert wrapper.stderr.read() == b"x" * 3_000_000
    assert wrapper.returncode == 5


@pytest.mark.parametrize("destination", ["closed pipe", "full disk"])
def test_a_destination_that_refuses_output_does_not_end_the_command(destination):
    if destination == "full disk":
        descriptor = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, descriptor = os.pipe()
        os.close(reader)
    source = "for n in range(50_000): print(n, file=sys.stderr)\nexit(5)"
    assert subprocess.run(wrapped(source), stderr=descriptor).returncode == 5
    os.close(descriptor)
    assert saved().endswith("49999\n")


def test_a_command_runs_with_stderr_closed():
    assert subprocess.run(["sh", "-c", 'exec "$@" 2>&-', "-", *wrapped("exit(5)")]).returncode == 5


@pytest.mark.parametrize("leaving", ["os.kill(parent, 9)", "os.fork() and os._exit(0)"])
def test_output_still_passes_after_the_wrapper_has_gone(leaving):
    source = (
        f"import time\nparent = os.getppid()\n{leaving}\n"
        "while not os.path.exists('gone'): time.sleep(0.05)\n"
        "print('late', file=sys.stderr)"
    )
    with subprocess.Popen(wrapped(source), stderr=subprocess.PIPE) as wrapper:
        try:
            wrapper.wait(60)
        finally:
            Path("gone").touch()
        assert wrapper.stderr.read() == b"late\n"


def test_secrets_reach_the_output_but_no_file():
    script = 'echo "$1 $MY_TOKEN" >&2; exit 1'
    arguments = ("--termination-log=log", "sh", "-c", script, "--password", "from-a-flag")
    result = cli("run", "--run=r", *arguments, env={"MY_TOKEN": "from-a-variable"})
    assert (result.stderr, saved()) == ("from-a-flag from-a-variable\n", "*** ***\n")
    files = [Path("log"), *Path("runs/r").iterdir()]
    assert not any(b"from-a-" in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    ("flags", "env"), [(["--no-keep-stderr"], {}), ([], {"RECORDERS_KEEP_STDERR": "false"})]
)
def test_switched_off_the_command_gets_the_real_stderr(flags, env):
    script = "test -f /dev/stderr && echo words >&2 && exit 5"
    with open("log", "wb") as log:
        command = ["recorders", "run", "--run=r", *flags, "sh", "-c", script]
        assert subprocess.run(command, stderr=log, env={**os.environ, **env}).returncode == 5
    assert (Path("log").read_text(), saved()) == ("words\n", None)


def test_nothing_is_saved_of_a_command_that_succeeds():
    cli("run", "--run=r", "sh", "-c", "echo words >&2")
    assert not any("stderr" in entry.details for _, entry in recorders.read_entries("runs/r"))
