"""Real training processes that a test steers line by line, and file systems that it can break."""

import ast
import contextlib
import os
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import recorders
from recorders import Event
from recorders.journal import host
from tests.support import eventually

#: Runs each line that it is sent, and answers with the value.
_PUPPET = """
import os, signal, sys, threading, time
from recorders import Event, measurement
from recorders.capture import ring_writer

step = 0

def start(**keys):
    global running
    running = measurement.initialize(**{"run": "job", "drain_seconds": 0.05, **keys})
    measurement.record(Event.START_JOB)

def train(count, seconds=0.0, **values):
    global step
    for step in range(step, step + count):
        measurement.record(Event.START_STEP, step)
        if seconds:
            time.sleep(seconds)
        measurement.record(Event.END_STEP, step, **values)
    step += 1
    return step

def train_for(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        train(1, 0.005)
    return step

writable, pwrite = threading.Event(), os.pwrite
writable.set()
os.pwrite = lambda *args: writable.wait() and pwrite(*args)

for line in sys.stdin:
    try:
        code = compile(line, "line", "eval")
    except SyntaxError:
        code = compile(line, "line", "exec")
    print(repr(eval(code)), flush=True)
"""


class Job:
    """`job("train(5)")` runs that in the process. `writable.clear()` makes its writes block."""

    def __init__(self, prefix=(), env=None):
        descriptor, self._log = tempfile.mkstemp(".log", dir=".")
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-c", _PUPPET],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=descriptor,
            text=True,
            env={**os.environ, **(env or {})},
        )
        os.close(descriptor)

    def send(self, line):
        print(line, file=self.process.stdin, flush=True)

    def __call__(self, line):
        self.send(line)
        assert select.select([self.process.stdout], [], [], 120)[0], f"{line} hangs"
        answer = self.process.stdout.readline()
        assert answer, self.log
        return ast.literal_eval(answer)

    @property
    def log(self):
        return Path(self._log).read_text()

    def end(self):
        """Lets the script run to its end, and returns its status."""
        self.process.communicate(timeout=120)
        return self.process.returncode

    def kill(self):
        self.process.kill()
        self.process.wait()
        for pipe in (self.process.stdin, self.process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()


class Disk:
    """A small tmpfs at `path`, in a mount namespace that only commands after `prefix` are in."""

    def __init__(self, path, size):
        self.path = path
        script = 'mount -t tmpfs -o size="$1" tmpfs "$0" && echo mounted && read line'
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", script, path, size],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.mounted = bool(self._holder.stdout.readline())
        self.prefix = ["nsenter", f"--target={self._holder.pid}", "--mount", "--wd"]

    def run(self, *command, check=True):
        command = [*self.prefix, *map(str, command)]
        return subprocess.run(command, capture_output=True, text=True, check=check).stdout

    def fill(self):
        self.run("dd", "if=/dev/zero", f"of={self.path}/filler", "bs=4k", check=False)

    def free(self):
        self.run("rm", f"{self.path}/filler")

    def remount(self, mode):
        self.run("mount", "-o", f"remount,{mode}", self.path)

    def copy(self):
        """The run as a directory that is in no namespace and has no ring."""
        # A file that is being renamed may be gone before it is copied.
        eventually(self._copied)
        return "copy/job"

    def _copied(self):
        shutil.rmtree("copy", ignore_errors=True)
        os.mkdir("copy")
        return not subprocess.run([*self.prefix, "cp", "-r", f"{self.path}/job", "copy"]).returncode

    def close(self):
        self._holder.communicate(b"\n")


@contextlib.contextmanager
def on_another_host(monkeypatch):
    """Readers then see neither the processes nor their rings."""
    with monkeypatch.context() as patch:
        patch.setattr(host, "clock", lambda: "elsewhere")
        patch.setenv("RECORDERS_RING_DIR", "nowhere")
        yield


def started_steps(run_dir):
    found = recorders.read_entries(run_dir)
    return [entry.step for _, entry in found if entry.event is Event.START_STEP]


def rings():
    return sorted(Path(os.environ["RECORDERS_RING_DIR"]).glob("*.ring"))
