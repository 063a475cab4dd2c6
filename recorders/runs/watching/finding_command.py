"""Runs the user's command for each new finding, for `recorders watch --on-finding`."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections import deque
from dataclasses import asdict, dataclass

from recorders._text import printable
from recorders._threads import BackgroundThread
from recorders._threads.recorder_log import recorder_log
from recorders.backends.many_runs import ManyRunsRecorder
from recorders.backends.webhook.markers import Markers
from recorders.backends.webhook.selection import MAX_AGE_SECONDS, by_urgency, is_old
from recorders.base import Recorder, Update
from recorders.errors import ConfigError
from recorders.summary import Finding, strict_json

_MAX_AT_ONCE = 4
_MAX_WAITING = 10_000
_STDERR = 2
_SHELL_OPERATORS = {"|", "||", "&&", ";", "&", "<", ">", ">>", "2>", "2>&1"}


@dataclass(frozen=True, kw_only=True)
class _Call:
    finding: Finding
    run: str
    run_dir: str
    metadata: object
    markers: Markers


class FindingCommand:
    """Runs a command once for each finding, a few at a time, on threads of its own.

    Args:
        command: A program and its arguments, quoted as for a shell. No shell ever sees it.
        timeout_seconds: After this long, the command and whatever it started are killed.

    Raises:
        ConfigError: The command is malformed, or its program cannot be found.
    """

    def __init__(self, command: str, timeout_seconds: float) -> None:
        self._arguments = _split(command)
        self._timeout_seconds = timeout_seconds
        self._changed = threading.Condition()
        self._waiting: deque[_Call] = deque()
        self._threads = 0
        self._processes: set[subprocess.Popen[bytes]] = set()

    def recorder(self) -> Recorder:
        """Returns a recorder that hands this the new findings of the run that it is fed."""
        return _FindingRecorder(self)

    def markers(self, run_dir: str) -> Markers:
        """Returns the markers of the findings that this command has been run for."""
        return Markers(run_dir, shlex.join(self._arguments))

    def submit(self, call: _Call) -> bool:
        """Queues a call, and returns False if too many are waiting."""
        with self._changed:
            if len(self._waiting) >= _MAX_WAITING:
                return False
            self._waiting.append(call)
            if self._threads < _MAX_AT_ONCE and BackgroundThread("command", self._work).try_start():
                self._threads += 1
        return True

    def wait(self) -> None:
        """Waits until the command has run for every finding."""
        with self._changed:
            self._changed.wait_for(lambda: not self._threads)

    def stop(self, grace_seconds: float) -> None:
        """Leaves the waiting findings to the next watcher, and kills what outlasts the grace."""
        with self._changed:
            self._waiting.clear()
            self._changed.wait_for(lambda: not self._threads, grace_seconds)
            for process in self._processes:
                _kill(process)

    def _work(self) -> None:
        # The command would inherit this thread's blocked signals.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        while call := self._next_call():
            try:
                problem = self._run(call)
            except Exception as error:
                problem = f"could not be started ({printable(error)})"
            if problem:
                recorder_log.warning(
                    "The --on-finding command %s, for the %s in %s. It is not tried again.",
                    *(problem, call.finding.title.lower(), printable(call.run)),
                )

    def _next_call(self) -> _Call | None:
        with self._changed:
            if self._waiting:
                return self._waiting.popleft()
            self._threads -= 1
            self._changed.notify_all()
            return None

    def _run(self, call: _Call) -> str | None:
        """Runs the command unless some watcher has, and returns what went wrong."""
        # The marker comes first: a command that drains a host must not run twice.
        if not call.markers.add_if_first(_key(call.finding)):
            return None
        facts = {"run": call.run, "run_dir": call.run_dir, "metadata": call.metadata}
        text = json.dumps(strict_json({**asdict(call.finding), **facts}))
        # Unlike a pipe, a file never waits for a command that does not read it.
        with tempfile.TemporaryFile() as stdin:
            stdin.write(f"{text}\n".encode())
            stdin.seek(0)
            process = subprocess.Popen(
                self._arguments, stdin=stdin, stdout=_STDERR, start_new_session=True
            )
        with self._changed:
            self._processes.add(process)
        try:
            status = process.wait(self._timeout_seconds)
        except subprocess.TimeoutExpired:
            _kill(process)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(self._timeout_seconds)
            return f"was killed after {self._timeout_seconds:g} s (see --on-finding-timeout)"
        finally:
            with self._changed:
                self._processes.discard(process)
        return f"ended with status {status}" if status else None


class _FindingRecorder(ManyRunsRecorder):
    """Picks one run's new findings."""

    reads_entries = False

    def __init__(self, command: FindingCommand) -> None:
        self._command = command
        self._markers: Markers | None = None
        #: The ids of the findings that were old at first sight, and the keys of those handed on.
        self._old: set[str] = set()
        self._seen: set[str] = set()

    def for_run(self) -> Recorder:
        return _FindingRecorder(self._command)

    def export(self, update: Update) -> None:
        summary = update.summary
        if self._markers is None:
            self._markers = self._command.markers(update.run_dir)
            self._old = {f.id for f in summary.findings if is_old(f, summary, MAX_AGE_SECONDS)}
        for finding in by_urgency(summary.findings):
            if finding.id in self._old or _key(finding) in self._seen:
                continue
            call = _Call(
                finding=finding,
                run=update.job.run,
                run_dir=update.run_dir,
                metadata=summary.metadata,
                markers=self._markers,
            )
            if self._command.submit(call):
                self._seen |= {finding.id, _key(finding)}


def _key(finding: Finding) -> str:
    """Returns what the command runs once for. A host is often blamed only by later evidence."""
    return f"{finding.id}/{finding.host}" if finding.action == "exclude_host" else finding.id


def _split(command: str) -> list[str]:
    try:
        arguments = shlex.split(command)
    except ValueError as error:
        raise ConfigError(f"--on-finding cannot be split into words: {error}.") from None
    if not arguments:
        raise ConfigError("--on-finding is empty. Give a program and its arguments.")
    if operators := _SHELL_OPERATORS.intersection(arguments):
        raise ConfigError(
            f"--on-finding has {min(operators)!r} in it, but no shell runs the command. "
            "Put it in a script."
        )
    if not shutil.which(arguments[0]):
        raise ConfigError(
            f"--on-finding names {arguments[0]!r}, which is not a program on PATH or an "
            "executable file."
        )
    return arguments


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
