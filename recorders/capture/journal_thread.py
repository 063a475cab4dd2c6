"""Writes the journal on a thread of its own, so that a stalled directory holds up nothing else."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter, deque
from typing import NamedTuple

from recorders._encoding import Batch
from recorders._threads import BackgroundThread
from recorders._threads.throttled_log import ThrottledLog
from recorders._threads.wakeup import Wakeup
from recorders.capture.log_thread import LogThread
from recorders.capture.process_files import ProcessFiles
from recorders.journal import format
from recorders.journal.stores.base import Appender, Vanished

#: What is held while the directory cannot be written. Beyond it the oldest goes, and readers see
#: the gap by its sequence numbers.
BACKLOG_BYTES = 16 << 20
#: What a frame takes in memory besides its data.
_FRAME_OVERHEAD_BYTES = 100
#: Whatever their size, these stay: the last few say how the job ended.
_KEPT_FRAMES = 8
_RETRY_SECONDS = 1.0
#: A backlog is written in pieces of about this size, so a little room is enough to make progress.
_WRITE_BYTES = 1 << 20


class _Frame(NamedTuple):
    data: bytes
    #: The sequence number that follows its last record.
    next_sequence: int


class JournalThread(BackgroundThread):
    """Appends frames to the journal, and holds them while it cannot."""

    def __init__(self, files: ProcessFiles, counts: Counter[str], log: LogThread) -> None:
        super().__init__("journal")
        self._files = files
        self._counts = counts
        self._failures = ThrottledLog(f"Writing the journal in {files.run_dir}", log.warning)
        self._wakeup = Wakeup()
        self._file: Appender | None = None
        self._lock = threading.Lock()
        self._backlog: deque[_Frame] = deque()
        self._backlog_bytes = 0
        self._next_sequence = 0
        self._names: dict[int, str] = {}
        #: Set when frames that introduced names may not have reached the file.
        self._are_names_missing = False
        self._is_header_missing = False
        self._flush_requests: deque[tuple[float, threading.Event]] = deque()
        self._deadline: float | None = None
        #: From when this is set, each write first checks that the file is still there: no later
        #: one would find out.
        self.is_ending = False
        #: Set after the first try at opening the file.
        self.has_tried = threading.Event()
        #: Whether everything was written in the end.
        self.is_complete = False

    def add(self, data: bytes, batch: Batch | None, next_sequence: int) -> None:
        """Queues encoded frames, and returns at once."""
        with self._lock:
            if batch is not None:
                self._names.update(batch.names)
            was_idle = not self._backlog
            self._backlog.append(_Frame(data, next_sequence))
            self._backlog_bytes += len(data) + _FRAME_OVERHEAD_BYTES
            self._next_sequence = next_sequence
            while self._backlog_bytes > BACKLOG_BYTES and len(self._backlog) > _KEPT_FRAMES:
                self._drop_oldest()
                self._are_names_missing = True
        if was_idle:
            self._wakeup.notify(None)

    def request_flush(self, deadline: float) -> threading.Event:
        """Returns an event that is set after one try at publishing all that has been added."""
        done = threading.Event()
        self._flush_requests.append((deadline, done))
        self._wakeup.notify(None)
        return done

    def finish(self, deadline: float) -> None:
        """Lets the thread write what is left, and end."""
        self._deadline = deadline
        self._wakeup.notify(None)

    def run(self) -> None:
        while True:
            deadline = self._deadline
            flush_count = len(self._flush_requests)
            # At the end, once more: the first try may only find that the file was deleted.
            is_written = self._try_write() or (deadline is not None and self._try_write())
            self.has_tried.set()
            with contextlib.suppress(OSError):
                self._files.mark_behind(None if is_written else self._next_sequence)
            with contextlib.suppress(OSError):
                self._files.stacks.mark_resumed()
            for _ in range(flush_count):
                self._flush(*self._flush_requests.popleft())
            if deadline is not None:
                break
            self._wakeup.wait(None if is_written else _RETRY_SECONDS)
        self._close(deadline, is_written)

    def _flush(self, deadline: float, done: threading.Event) -> None:
        # The store counts and retries a failed upload itself.
        with contextlib.suppress(Exception):
            if self._file:
                self._file.flush(deadline)
        done.set()

    def _close(self, deadline: float, is_written: bool) -> None:
        try:
            if self._file:
                self._file.close(deadline)
            self.is_complete = is_written
        except Exception as error:
            self._failures.failed(error)
        self._file = None
        self._backlog.clear()
        with contextlib.suppress(OSError):
            self._files.stacks.close()

    def _try_write(self) -> bool:
        try:
            self._write()
        except Exception as error:
            if isinstance(error, Vanished) and self._file:
                with contextlib.suppress(OSError):
                    self._file.close(time.monotonic())
                self._file = None
            self._counts["journal_errors"] += 1
            self._failures.failed(error)
            return False
        self._failures.succeeded()
        return True

    def _write(self) -> None:
        if not self._file:
            self._file = self._files.open_journal()
            self._is_header_missing = True
            if self._files.ring.saved > 0:
                self._are_names_missing = True
        if self._is_header_missing:
            self._file.append(format.encode_header(self._files.header))
            self._is_header_missing = False
        while self._backlog:
            if self.is_ending:
                self._file.append(b"")
            self._write_oldest(self._file)

    def _write_oldest(self, file: Appender) -> None:
        frames = []
        size = 0
        with self._lock:
            for frame in self._backlog:
                if size >= _WRITE_BYTES:
                    break
                frames.append(frame)
                size += len(frame.data)
            names = dict(self._names) if self._are_names_missing else {}
        pieces = [format.encode_batch(Batch(0, b"", names))] if names else []
        file.append(b"".join(pieces + [frame.data for frame in frames]))
        self._files.ring.saved = frames[-1].next_sequence
        # Meanwhile `add` may have dropped some of these frames, or later ones as well.
        written = {id(frame) for frame in frames}
        with self._lock:
            if names and self._backlog and id(self._backlog[0]) in written:
                self._are_names_missing = False
            while self._backlog and id(self._backlog[0]) in written:
                self._drop_oldest()

    def _drop_oldest(self) -> None:
        self._backlog_bytes -= len(self._backlog.popleft().data) + _FRAME_OVERHEAD_BYTES
