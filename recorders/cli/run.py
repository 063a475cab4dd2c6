"""`recorders run`: wraps a command, and records how it really began and ended."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
from typing import NoReturn

import click

from recorders._text import printable
from recorders._threads import BackgroundThread
from recorders.config.schema import check_run_name
from recorders.journal.stores.locations import local_path
from recorders.runs.supervisor import ChildResult, record_end, supervise

#: A stalled file system must not keep the scheduler from restarting the job.
_SAVE_SECONDS = 30.0


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--run", "name", metavar="NAME", help="Sets RECORDERS_RUN for the command.")
@click.option("--dir", "directory", metavar="DIR", help="Sets RECORDERS_DIR for the command.")
@click.argument("arguments", nargs=-1, required=True, metavar="-- COMMAND...")
def command(name: str | None, directory: str | None, arguments: tuple[str, ...]) -> None:
    """Run a command, and record its true start and its exit code or signal.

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
        child = supervise(arguments, environ)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        _say(f"cannot start {printable(arguments[0])!r}: {cause}. Check its name and PATH.")
        # As a shell does.
        sys.exit(126 if isinstance(error, PermissionError) else 127)
    saving = BackgroundThread("save", lambda: _save(child, environ))
    if not saving.try_start():
        _save(child, environ)
    saving.join(_SAVE_SECONDS)
    if saving.is_alive():
        _say("the run's directory does not answer, so the command's end was not recorded.")
    _end_like(child.status)


def _say(words: str) -> None:
    with contextlib.suppress(OSError):
        click.echo(f"recorders run: {words}", err=True)


def _save(child: ChildResult, environ: dict[str, str]) -> None:
    try:
        run_dir = record_end(child, environ)
    except Exception as error:
        _say(f"the command's end was not recorded: {printable(error)}")
        return
    if run_dir and "RECORDERS_RUN" not in environ:
        _say(
            f"the command recorded nothing itself, so its attempt is in {printable(run_dir)}. "
            "Choose the place with --run and --dir."
        )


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
