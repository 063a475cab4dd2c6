"""Passes a command's stderr on unchanged, and keeps its end.

The copying is done by a process of its own, which lives until the last writer has gone. So the
command can go on writing if the supervisor is killed, and so can a daemon that it leaves behind.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import stat
import termios
import threading
import time
from collections import deque
from typing import NamedTuple

_STDOUT = 1
_STDERR = 2
_READ_BYTES = 65536
#: Far more than is saved, because progress bars and colours are taken out afterwards.
_KEPT_BYTES = 65536
#: While nobody reads the output, this much is held. Then the command waits, as it would on a pipe.
_BACKLOG_BYTES = 16 * 2**20
#: The most that a pipe holds, and so the most that a command can have written before it ended.
_PIPE_BYTES = 2**20
_POLL_SECONDS = 0.05
_ANSWER_SECONDS = 10.0
_WINDOW_SIZE_BYTES = 8


class Chunk(NamedTuple):
    """Some output, and when it was read."""

    mono_ns: int
    data: bytes


class StderrRelay:
    """The supervisor's side of the relay. Create it while no other thread runs.

    Raises:
        OSError: Stderr is closed, or no pipe, terminal or process could be made.
    """

    def __init__(self) -> None:
        #: The command's descriptors that lead to the relay. Two streams with one destination
        #: share it, because their order would be lost otherwise.
        self.descriptors = (_STDOUT, _STDERR) if _share_destination() else (_STDERR,)
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            source, self.write_end = _open_terminal() if os.isatty(_STDERR) else os.pipe()
            theirs.callback(os.close, source)
            ours.callback(os.close, self.write_end)
            self._control, control = socket.socketpair()
            theirs.enter_context(control)
            ours.enter_context(self._control)
            if os.fork() == 0:
                try:
                    _close_all_but({_STDERR, source, control.fileno()})
                    _Copier(source, control).run()
                finally:
                    os._exit(0)
            ours.pop_all()

    def close_write_end(self) -> None:
        """Let go of the end that the command now holds."""
        os.close(self.write_end)

    def read_tail(self) -> list[Chunk]:
        """Return the latest output, or none if the relay has died. Call it once, at the end."""
        try:
            self._control.settimeout(_ANSWER_SECONDS)
            self._control.sendall(b"?")
            with self._control.makefile("rb", buffering=0) as answer:
                size = int(answer.readline())
            data = b""
            while len(data) < size and (more := self._control.recv(size - len(data))):
                data += more
            return [Chunk(mono_ns, text.encode("latin-1")) for mono_ns, text in json.loads(data)]
        except (OSError, ValueError):
            return []

    def wait_until_written(self, seconds: float) -> None:
        """Wait for what came before `read_tail` to be passed on. After that it goes on alone."""
        with self._control, contextlib.suppress(OSError):
            self._control.settimeout(seconds)
            self._control.recv(1)


def _share_destination() -> bool:
    errors = os.fstat(_STDERR)
    if stat.S_ISCHR(errors.st_mode) and not os.isatty(_STDERR):
        return False
    try:
        return os.path.samestat(os.fstat(_STDOUT), errors)
    except OSError:
        return False


def _open_terminal() -> tuple[int, int]:
    """Return both ends of a terminal like the real one, which leaves the bytes as they are."""
    source, write_end = os.openpty()
    with contextlib.suppress(termios.error):
        settings = termios.tcgetattr(write_end)
        settings[1] &= ~termios.OPOST
        termios.tcsetattr(write_end, termios.TCSANOW, settings)
    _copy_window_size(source)
    return source, write_end


def _copy_window_size(terminal: int) -> None:
    with contextlib.suppress(OSError):
        size = fcntl.ioctl(_STDERR, termios.TIOCGWINSZ, bytes(_WINDOW_SIZE_BYTES))
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)


def _close_all_but(kept: set[int]) -> None:
    """Close the other descriptors, so that nobody waits for the relay to let go of them."""
    for name in os.listdir("/dev/fd"):
        if int(name) not in kept:
            with contextlib.suppress(OSError):
                os.close(int(name))


class _Copier:
    """The relay's process. One thread reads, and another writes, since a write may block."""

    def __init__(self, source: int, control: socket.socket) -> None:
        self._source = source
        self._control = control
        self._is_open = True
        self._tail: deque[Chunk] = deque()
        self._tail_bytes = 0
        self._changed = threading.Condition()
        self._backlog: deque[bytes] = deque()
        self._read_bytes = 0
        self._written_bytes = 0
        self._writer = threading.Thread(target=self._write_forever, daemon=True)

    def run(self) -> None:
        """Copy until every writer has closed its end, and answer the supervisor on the way."""
        # A signal to the whole job must not cut off what the job then has to say.
        stays = {signal.SIGWINCH, signal.SIGTSTP, signal.SIGTTOU}
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - stays)
        signal.signal(signal.SIGWINCH, lambda *_: _copy_window_size(self._source))
        os.set_blocking(self._source, False)
        with contextlib.suppress(RuntimeError):
            self._writer.start()
        self._copy_until_asked()
        with self._control, contextlib.suppress(OSError):
            self._answer()
        while self._is_open:
            self._wait_for_writer(_BACKLOG_BYTES)
            select.select([self._source], [], [])
            self._read()
        self._wait_for_writer(0)

    def _copy_until_asked(self) -> None:
        while True:
            has_room = self._read_bytes - self._written_bytes < _BACKLOG_BYTES
            watched = [self._control.fileno()]
            if self._is_open and has_room:
                watched.append(self._source)
            ready, _, _ = select.select(watched, [], [], None if has_room else _POLL_SECONDS)
            if self._control.fileno() in ready:
                return
            if ready:
                self._read()

    def _answer(self) -> None:
        """Send the tail, and return when it has been passed on. Raises if the supervisor died."""
        limit_bytes = self._read_bytes + _PIPE_BYTES
        while self._read_bytes < limit_bytes and self._read():
            pass
        self._control.recv(1)
        tail = json.dumps([(mono_ns, data.decode("latin-1")) for mono_ns, data in self._tail])
        self._control.sendall(f"{len(tail)}\n{tail}".encode())
        self._wait_for_writer(0)

    def _read(self) -> bool:
        """Take what has been written, and return whether there was any."""
        try:
            data = os.read(self._source, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            # A terminal reports its end with EIO.
            data = b""
        if not data:
            self._is_open = False
            return False
        self._tail.append(Chunk(time.monotonic_ns(), data))
        self._tail_bytes += len(data)
        while self._tail_bytes - len(self._tail[0].data) >= _KEPT_BYTES:
            self._tail_bytes -= len(self._tail.popleft().data)
        if self._writer.ident is None:
            _write(data)
            return True
        with self._changed:
            self._backlog.append(data)
            self._read_bytes += len(data)
            self._changed.notify_all()
        return True

    def _wait_for_writer(self, backlog_bytes: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._read_bytes - self._written_bytes <= backlog_bytes)

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                data = self._backlog.popleft()
            _write(data)
            with self._changed:
                self._written_bytes += len(data)
                self._changed.notify_all()


def _write(data: bytes) -> None:
    """Write to the real stderr. What a closed pipe or a full disk refuses is dropped."""
    while data:
        try:
            data = data[os.write(_STDERR, data) :]
        except BlockingIOError:
            select.select([], [_STDERR], [])
        except OSError:
            return
