"""Runs a command as `recorders run` does, and notes what the command itself cannot."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from recorders._threads import BackgroundThread
from recorders.capture import supervisor_link
from recorders.capture.supervisor_link import Registration
from recorders.journal import host
from recorders.runs.stderr_relay import Chunk, StderrRelay
from recorders.samplers.cgroup import Cgroups

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
FORWARDED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
#: A terminal sends these to every process of the foreground job, and so to the child already.
_TYPED = (signal.SIGINT, signal.SIGQUIT)
_SI_KERNEL = 0x80
_OOM_POLL_SECONDS = 5.0
#: A cgroup may be shared, so only its latest kills count. A launcher takes up to 30 s to end.
_OOM_WINDOW_SECONDS = 60.0


@dataclass
class ChildResult:
    """What the supervisor saw of its child."""

    command: Sequence[str]
    start_mono_ns: int
    pid: int = 0
    end_mono_ns: int = 0
    #: The exit code, or minus the signal.
    status: int = 0
    registered: list[Registration] = field(default_factory=list)
    #: By a process's stem: the first signal to end the job that came in its lifetime, and when.
    signalled: dict[str, tuple[int, int]] = field(default_factory=dict)
    #: The end of its stderr, if it failed and that was kept.
    stderr: Sequence[Chunk] = ()
    #: The OOM kills in its cgroup shortly before its end. None if they cannot be counted.
    oom_kills: int | None = None
    #: It may still be passing the last output on.
    relay: StderrRelay | None = None


class RecentOomKills:
    """Counts the kills for lack of memory in this cgroup, over about the last minute."""

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._readings: deque[tuple[float, int]] = deque()

    def count(self, mono_seconds: float) -> int | None:
        """Take a reading, and return the rise."""
        total = self._cgroups.oom_kills()
        if total is None:
            return None
        self._readings.append((mono_seconds, total))
        window_start = mono_seconds - _OOM_WINDOW_SECONDS
        while len(self._readings) > 1 and self._readings[1][0] <= window_start:
            self._readings.popleft()
        return total - self._readings[0][1]

    @contextlib.contextmanager
    def polling(self) -> Iterator[None]:
        """Take a reading every few seconds, on a thread of its own."""
        is_done = threading.Event()

        def poll() -> None:
            while not is_done.wait(_OOM_POLL_SECONDS):
                self.count(time.monotonic())

        thread = BackgroundThread("oom-kills", poll)
        thread.try_start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()


def supervise(
    command: Sequence[str], environ: Mapping[str, str], *, keep_stderr: bool = True
) -> ChildResult:
    """Run the command to its end. Raises OSError if it cannot be started.

    Call it on the main thread, with no other thread running. It leaves `FORWARDED` blocked, so
    that a second Ctrl-C does not cut the saving short.
    """
    waited = {*FORWARDED, signal.SIGCHLD}
    # With the default action, some systems drop SIGCHLD even while it is blocked.
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, waited)
    with contextlib.ExitStack() as stack:
        child = ChildResult(command=command, start_mono_ns=time.monotonic_ns())
        # Without a relay, too, the command must run all the same.
        with contextlib.suppress(OSError):
            child.relay = StderrRelay() if keep_stderr else None
        oom_kills = RecentOomKills(Cgroups())
        oom_kills.count(time.monotonic())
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
        child.pid = _spawn(command, variables, mask, child.relay)
        stack.enter_context(oom_kills.polling())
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
    child.oom_kills = oom_kills.count(time.monotonic())
    if child.relay:
        tail = child.relay.read_tail()
        child.stderr = tail if status else ()
    return child


def _spawn(
    command: Sequence[str],
    environ: Mapping[str, str],
    signal_mask: Iterable[int],
    relay: StderrRelay | None,
) -> int:
    actions = []
    if relay:
        actions = [(os.POSIX_SPAWN_DUP2, relay.write_end, number) for number in relay.descriptors]
    try:
        return os.posix_spawnp(
            command[0],
            list(command),
            environ,
            file_actions=actions,
            setsigmask=signal_mask,
            # Python ignores these two, which the command must not inherit.
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
    finally:
        if relay:
            relay.close_write_end()


def _reap(child: int) -> int | None:
    """Return the child's status if it has ended. A container's first process reaps orphans too."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid in (0, child):
            return os.waitstatus_to_exitcode(status) if pid else None


def _next_signal(waited: set[signal.Signals]) -> tuple[int, bool]:
    """Wait for a signal, and return it and whether it was typed at a terminal."""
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
