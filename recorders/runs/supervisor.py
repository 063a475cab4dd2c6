"""Runs a command as `recorders run` does, and records what the command itself cannot."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from recorders import _encoding
from recorders._encoding import FILLER, RECORD, Batch
from recorders.analysis.timeline.header import Header
from recorders.capture import supervisor_link
from recorders.capture.supervisor_link import Registration
from recorders.config.load import load_config
from recorders.config.schema import check_run_name
from recorders.events import Entry, Event
from recorders.job.identity import identify
from recorders.journal import file_names, host
from recorders.journal.processes import Process, Processes
from recorders.journal.stores import open_store
from recorders.journal.stores.base import Store
from recorders.journal.stores.locations import run_location
from recorders.journal.writer import write_journal, write_tail

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
FORWARDED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
#: A terminal sends these to every process of the foreground job, and so to the child already.
_TYPED = (signal.SIGINT, signal.SIGQUIT)
_SI_KERNEL = 0x80


@dataclass
class ChildResult:
    """What the supervisor saw of its child."""

    start_mono_ns: int
    pid: int = 0
    end_mono_ns: int = 0
    #: The exit code, or minus the signal.
    status: int = 0
    registered: list[Registration] = field(default_factory=list)
    #: By a process's stem: the first signal to end the job that came in its lifetime, and when.
    signalled: dict[str, tuple[int, int]] = field(default_factory=dict)


def supervise(command: Sequence[str], environ: Mapping[str, str]) -> ChildResult:
    """Runs the command to its end. Raises OSError if it cannot be started.

    Call it on the main thread, with no other thread running. It leaves `FORWARDED` blocked, so
    that a second Ctrl-C does not cut the saving short.
    """
    waited = {*FORWARDED, signal.SIGCHLD}
    # With the default action, some systems drop SIGCHLD even while it is blocked.
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, waited)
    with contextlib.ExitStack() as stack:
        child = ChildResult(start_mono_ns=time.monotonic_ns())
        variables = dict(environ)
        register = None
        # With nowhere to write, the command must run all the same.
        for directory in (None, "/dev/shm"):
            with contextlib.suppress(OSError):
                file = tempfile.NamedTemporaryFile(prefix="recorders-run-", dir=directory)  # noqa: SIM115
                register = stack.enter_context(file).fileno()
                variables[supervisor_link.REGISTER_VARIABLE] = file.name
                break
        variables[host.LAUNCH_VARIABLE] = f"{os.getpid()}:{child.start_mono_ns}"
        # Python ignores these two, which the command must not inherit.
        defaults = (signal.SIGPIPE, signal.SIGXFSZ)
        child.pid = os.posix_spawnp(
            command[0], list(command), variables, setsigmask=mask, setsigdef=defaults
        )
        while (status := _reap(child.pid)) is None:
            number, typed = _next_signal(waited)
            if number in _ENDING and register is not None:
                for found in supervisor_link.registrations(register):
                    if host.process_state(found.pid, found.process_start_id) != "dead" or typed:
                        child.signalled.setdefault(found.stem, (number, time.monotonic_ns()))
            if number != signal.SIGCHLD and not (typed and _in_our_group(child.pid)):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(child.pid, number)
        child.end_mono_ns = time.monotonic_ns()
        child.status = status
        child.registered = [] if register is None else supervisor_link.registrations(register)
    return child


def _reap(child: int) -> int | None:
    """Returns the child's status if it has ended. A container's first process reaps orphans too."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid in (0, child):
            return os.waitstatus_to_exitcode(status) if pid else None


def _next_signal(waited: set[signal.Signals]) -> tuple[int, bool]:
    """Waits for a signal, and returns it and whether it was typed at a terminal."""
    if hasattr(signal, "sigwaitinfo"):
        info = signal.sigwaitinfo(waited)
        return info.si_signo, info.si_signo in _TYPED and info.si_code == _SI_KERNEL
    number = signal.sigwait(waited)
    return number, number in _TYPED and os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()


def _in_our_group(pid: int) -> bool:
    try:
        return os.getpgid(pid) == os.getpgrp()
    except OSError:
        return True


def record_end(child: ChildResult, environ: Mapping[str, str]) -> str | None:
    """Recovers the rings of the command's processes, and adds how each ended.

    If the command recorded nothing, writes its whole attempt and returns the run's directory.
    Raises OSError and RecordersError.
    """
    if not child.registered:
        return _record_attempt(child, environ)
    # A process may measure several times over. Only the last time was cut short by its end.
    last = {(found.pid, found.process_start_id): found for found in child.registered}
    for found in child.registered:
        store = open_store(found.run_dir)
        reader = Processes(store, prefix=f"{found.stem}.", ring_dirs=[found.ring_dir], bounded=True)
        for process in reader.refresh():
            if (
                last[found.pid, found.process_start_id] is found
                and process.timeline.liveness.now_ns is None
            ):
                _append(store, process, _ending(child, found, process, only=len(last) == 1))
    return None


def _exit(status: int) -> dict[str, Any]:
    if status >= 0:
        return {"code": status}
    try:
        return {"signal": signal.Signals(-status).name}
    except ValueError:
        return {"signal": f"signal {-status}"}


def _ending(
    child: ChildResult, found: Registration, process: Process, *, only: bool
) -> list[Entry]:
    state = process.timeline.state
    attempt = state.attempts[-1] if state.attempts else None
    last_seen_ns = process.timeline.last_seen_ns
    if found.pid == child.pid:
        entries = [Entry(Event.EXIT, child.end_mono_ns, details=_exit(child.status))]
        # After `os._exit(0)`, only the status says that all went well.
        if not child.status and attempt and not attempt.end:
            entries.append(Entry(Event.END_JOB, child.end_mono_ns))
        return entries
    # A launcher or a shell stands in between, and its status need not be this process's.
    if not attempt or attempt.end or attempt.verdict:
        return []
    if found.stem in child.signalled:
        number, when = child.signalled[found.stem]
        return [Entry(Event.EXIT, max(when, last_seen_ns), details=_exit(-number))]
    if only and child.status > 128 and child.status - 128 in signal.valid_signals():
        return [Entry(Event.EXIT, last_seen_ns, details=_exit(128 - child.status))]
    return []


def _append(store: Store, process: Process, entries: list[Entry]) -> None:
    if not entries:
        return
    header = process.timeline.header
    first = process.timeline.state.next
    batch = next(_encoding.encode(entries))
    data = batch.records
    # An empty ring's tail has this very name, and a reader may be holding it. A record whose
    # number has been seen is skipped, so begin one earlier.
    if first and file_names.tail_name(header, first) in process.reader.files:
        first -= 1
        data = RECORD.pack(0, 0, FILLER) + data
    write_tail(store, header, Batch(first, data, notes=batch.notes))


def _record_attempt(child: ChildResult, environ: Mapping[str, str]) -> str | None:
    config = load_config(None, {}, environ)
    job = replace(identify(config, environ), pid=child.pid)
    check_run_name(job.run)
    run_dir = run_location(config.dir, job.run)
    store = open_store(run_dir)
    offset = host.offset_ns()
    # A command such as `srun` starts its workers on hosts from which they cannot register.
    prefix = file_names.prefix_of(job)
    rings = [config.ring_dir]
    for process in Processes(store, prefix=prefix, ring_dirs=rings, bounded=True).refresh():
        timeline = process.timeline
        if timeline.state.alive + timeline.header.offset_ns >= child.start_mono_ns + offset:
            return None
    header = Header(
        id=file_names.new_id(offset),
        job=job,
        start_ns=child.start_mono_ns,
        offset_ns=offset,
        clock=host.clock(),
        limits=config.limits,
        rates=config.rates,
        window_seconds=config.window_seconds,
        root_cause_rules=config.root_cause_rules,
    )
    entries = [
        Entry(Event.LAUNCH, child.start_mono_ns),
        Entry(Event.START_JOB, child.start_mono_ns),
        Entry(Event.EXIT, child.end_mono_ns, details=_exit(child.status)),
        Entry(Event.END_JOB, child.end_mono_ns),
    ]
    write_journal(store, header, entries)
    return run_dir
