"""`recorders run`: wraps a command, and records how it really began and ended."""

from __future__ import annotations

import contextlib
import os
import resource
import select
import signal
import sys
from typing import NoReturn

import click

from recorders._text import printable
from recorders._threads import BackgroundThread
from recorders.config.masking import known_secrets, mask_secrets
from recorders.job.run_name import check_run_name
from recorders.journal.stores.locations import local_path
from recorders.runs import failure_report
from recorders.runs.command_end import CommandEnd, record_end
from recorders.runs.supervisor import ChildResult, supervise
from recorders.runs.verdict import EXIT_STATUSES, Verdict, verdict

#: A stalled file system must not keep the scheduler from restarting the job.
_SAVE_SECONDS = 30.0
#: Nor must a reader of the output that has stopped reading.
_OUTPUT_SECONDS = 10.0
_SAY_SECONDS = 1.0
_STDERR = 2


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--run", "name", metavar="NAME", help="Sets RECORDERS_RUN for the command.")
@click.option("--dir", "directory", metavar="DIR", help="Sets RECORDERS_DIR for the command.")
@click.option(
    "--keep-stderr/--no-keep-stderr",
    default=True,
    envvar="RECORDERS_KEEP_STDERR",
    show_envvar=True,
    help="Save the last 8 KB of a failed command's stderr, with secrets masked. On by default.",
)
@click.option(
    "--termination-log",
    metavar="FILE",
    help="Write a failure's cause here. In Kubernetes, /dev/termination-log by default.",
)
@click.option(
    "--exit-verdict",
    is_flag=True,
    help="After a failure, exit with 3 if the verdict is to stop, and 4 if to exclude a host.",
)
@click.argument("arguments", nargs=-1, required=True, metavar="-- COMMAND...")
def command(
    name: str | None,
    directory: str | None,
    keep_stderr: bool,
    termination_log: str | None,
    exit_verdict: bool,
    arguments: tuple[str, ...],
) -> None:
    """Run a command, and record its true start, its exit code or signal, and why it failed.

    Signals are passed on, and this ends as the command did, by the same code or signal. A command
    that records nothing itself still gets an attempt in the run.
    """
    environ = dict(os.environ)
    if name is not None:
        check_run_name(name)
        environ["RECORDERS_RUN"] = name
    if directory is not None:
        # The command may change its directory before it starts to record.
        path = local_path(directory) if directory else None
        environ["RECORDERS_DIR"] = path or directory
    try:
        child = supervise(arguments, environ, keep_stderr=keep_stderr)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        _say(f"cannot start {printable(arguments[0])!r}: {cause}. Check its name and PATH.")
        # As a shell does.
        sys.exit(126 if isinstance(error, PermissionError) else 127)
    aftermath = _Aftermath(child, environ, termination_log, wants_verdict=exit_verdict)
    saving = BackgroundThread("save", aftermath.run)
    if not saving.try_start():
        aftermath.run()
    saving.join(_SAVE_SECONDS)
    if child.relay:
        child.relay.wait_until_written(_OUTPUT_SECONDS)
    for words in aftermath.messages:
        _say(words)
    if not aftermath.is_saved and saving.is_alive():
        _say("the run's directory does not answer, so the command's end was not recorded.")
    _end_like(_status_by(aftermath.verdict, child.status) if exit_verdict else child.status)


class _Aftermath:
    """What is done once the command has ended. Any of it may block, and none of it may raise."""

    def __init__(
        self,
        child: ChildResult,
        environ: dict[str, str],
        termination_log: str | None,
        *,
        wants_verdict: bool,
    ) -> None:
        self._child = child
        self._environ = environ
        self._termination_log = termination_log or failure_report.termination_log_of(environ)
        self._wants_verdict = wants_verdict
        self.is_saved = False
        self.verdict: Verdict | None = None
        self.messages: list[str] = []

    def run(self) -> None:
        try:
            end = record_end(self._child, self._environ)
        except Exception as error:
            self.messages.append(f"the command's end was not recorded: {printable(error)}")
            return
        self.is_saved = True
        if end and end.is_whole_attempt and "RECORDERS_RUN" not in self._environ:
            self.messages.append(
                "the command recorded nothing itself, so its attempt is in "
                f"{printable(end.run_dir)}. Choose the place with --run and --dir."
            )
        if end and self._child.status:
            try:
                self._report(end)
            except Exception as error:
                self.messages.append(f"the failure was not reported: {printable(error)}")

    def _report(self, end: CommandEnd) -> None:
        secrets = known_secrets(self._child.command, self._environ)
        failure_report.tell_torchrun(end, self._environ)
        if self._wants_verdict:
            self.verdict = verdict(end.run_dir)
            self.messages.append(mask_secrets(str(self.verdict), secrets))
        if self._termination_log:
            found = self.verdict or failure_report.quick_verdict(end)
            if found and found.action != "none":
                text = mask_secrets(str(found), secrets)
                failure_report.write_termination_log(self._termination_log, text)


def _status_by(found: Verdict | None, status: int) -> int:
    """Return the verdict's status, or else the command's, unless that would pass for a verdict."""
    if found and found.exit_status:
        return found.exit_status
    return 1 if status and status in EXIT_STATUSES.values() else status


def _say(words: str) -> None:
    """Print a message, unless stderr is closed or nobody is reading it."""
    with contextlib.suppress(OSError):
        data = f"recorders run: {words}\n".encode(errors="replace")
        while data and select.select([], [_STDERR], [], _SAY_SECONDS)[1]:
            data = data[os.write(_STDERR, data[: select.PIPE_BUF]) :]


def _end_like(status: int) -> NoReturn:
    if status < 0:
        # The child has left its own core, if any.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
        # A container's first process cannot be ended by a signal of its own.
        status = 128 - status
    sys.exit(status)
