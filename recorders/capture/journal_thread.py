"""Writes the journal on a thread of its own, so that a stalled directory holds up nothing else."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from itertools import accumulate, islice, takewhile

from recorders._encoding import Batch
from recorders._threads import THREAD_PREFIX
from recorders._threads.throttled_log import ThrottledLog
from recorders._threads.wakeup import Wakeup
from recorders.analysis.timeline.timeline import Header
from recorders.journal import format
from recorders.journal.ring import Ring
from recorders.journal.stores.local import Appender, Vanished

#: What is held while the directory cannot be written. Beyond it the oldest goes, and readers see
#: the gap by its sequence numbers.
BACKLOG_BYTES = 16 << 20
#: Whatever their size, these stay: the last few say how the job ended.
_KEPT_FRAMES = 8
_RETRY_SECONDS = 1.0
#: A backlog is written in pieces of about this size, so a little room is enough to make progress.
_WRITE_BYTES = 1 << 20


class JournalThread:
    def __init__(
        self,
        where: str,
        header: Header,
        ring: Ring,
        counts: Counter[str],
        open_file: Callable[[], Appender],
        behind: Callable[[int | None], object],
        closed: Callable[[], object],
    ) -> None:
        """Calls the three functions on its thread. They may block and raise OSError.

        After each failure `behind` gets the sequence number that is due, and None after a success.
        """
        self._header, self._ring, self._counts = header, ring, counts
        self._open_file, self._behind, self._closed = open_file, behind, closed
        self._file: Appender | None = None
        self._lock = threading.Lock()
        #: Frames, each with the sequence number that follows it.
        self._backlog: deque[tuple[bytes, int]] = deque()
        self._size = self._reached = 0
        self._names: dict[int, str] = {}
        #: Set when frames that introduced names may not have reached the file.
        self._names_missing = self._header_missing = False
        self._deadline: float | None = None
        self._bell = Wakeup()
        self._troubles = ThrottledLog(f"Writing the journal in {where}")
        #: From when this is set, each write first checks that the file is still there: no later
        #: one would find out.
        self.ending = False
        #: Set after the first try at opening the file.
        self.tried = threading.Event()
        #: Whether everything was written in the end.
        self.complete = False
        self.thread = threading.Thread(
            target=self._serve, name=THREAD_PREFIX + "journal", daemon=True
        )

    def add(self, data: bytes, batch: Batch | None, reached: int) -> None:
        with self._lock:
            self._names.update(batch.names if batch else {})
            idle = not self._backlog
            self._backlog.append((data, reached))
            self._size, self._reached = self._size + len(data) + 100, reached
            while self._size > BACKLOG_BYTES and len(self._backlog) > _KEPT_FRAMES:
                self._size -= len(self._backlog.popleft()[0]) + 100
                self._names_missing = True
        if idle:
            self._bell.ring(None)

    def finish(self, deadline: float) -> None:
        self._deadline = deadline
        self._bell.ring(None)

    def _serve(self) -> None:
        while True:
            deadline = self._deadline
            # At the end, once more: the first try may only find that the file was deleted.
            written = self._try() or (deadline is not None and self._try())
            self.tried.set()
            with contextlib.suppress(OSError):
                self._behind(None if written else self._reached)
            if deadline is not None:
                break
            self._bell.wait(None if written else _RETRY_SECONDS)
        try:
            if self._file:
                self._file.close(deadline)
            self.complete = written
        except Exception as error:
            self._troubles.failed(error)
        with contextlib.suppress(OSError):
            self._closed()

    def _try(self) -> bool:
        try:
            self._write()
        except Exception as error:
            if isinstance(error, Vanished) and self._file:
                file, self._file = self._file, None
                with contextlib.suppress(OSError):
                    file.close(time.monotonic())
            self._counts["journal_errors"] += 1
            self._troubles.failed(error)
            return False
        self._troubles.succeeded()
        return True

    def _write(self) -> None:
        if not self._file:
            self._file = self._open_file()
            self._header_missing = True
            self._names_missing = self._names_missing or self._ring.saved > 0
        if self._header_missing:
            self._file.append(format.encode_header(self._header))
            self._header_missing = False
        while self._backlog:
            if self.ending:
                self._file.append(b"")
            with self._lock:
                sizes = accumulate((len(frame) for frame, _ in self._backlog), initial=0)
                count = sum(1 for _ in takewhile(_WRITE_BYTES.__gt__, sizes))
                frames = list(islice(self._backlog, count))
                names = dict(self._names) if self._names_missing else {}
            data = [format.encode_batch(Batch(0, b"", names))] if names else []
            self._file.append(b"".join(data + [frame for frame, _ in frames]))
            self._ring.saved = frames[-1][1]
            with self._lock:
                written = {id(item) for item in frames}
                if self._backlog and id(self._backlog[0]) in written and names:
                    self._names_missing = False
                while self._backlog and id(self._backlog[0]) in written:
                    self._size -= len(self._backlog.popleft()[0]) + 100
