"""Publishes a journal as immutable segments, and spools it locally until then."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from recorders._threads import THREAD_PREFIX
from recorders._threads.throttled_log import ThrottledLog
from recorders.journal.stores.local import Store
from recorders.journal.stores.segments import Segment

#: What is kept through an outage. Beyond it the scribe holds, and then drops, what comes.
SPOOL_BYTES = 64 << 20
#: This many segments of one generation are replaced by one, until they add up to this size.
_FAN_IN = 16
_MERGED_BYTES = 8 << 20
_FIRST_PAUSE_SECONDS = 1.0
_RETRY_SECONDS = 15.0


def read_spool(data: bytes) -> tuple[Segment, bytes]:
    """A spool is the offset of its first byte in the journal, then the unpublished bytes."""
    start = int.from_bytes(data[:8], "little")
    return Segment(start, start + len(data[8:])), data[8:]


class Uploader:
    """An `Appender` whose `append` does no network I/O."""

    def __init__(self, store: Store, name: str, spool: str | None, interval: float) -> None:
        self._store, self._name, self._spool, self._interval = store, name, spool, interval
        self._lock = threading.Lock()
        #: The journal from `_start` on: published segments that may yet be merged, then the rest.
        self._data, self._start, self._published = bytearray(), 0, 0
        #: Those segments, each with how many times its bytes were merged.
        self._segments: list[tuple[Segment, int]] = []
        self._spooled = False
        self._deadline: float | None = None
        self._closing = threading.Event()
        self._troubles = ThrottledLog(f"Uploading the journal to {store.location}")
        self._thread = threading.Thread(
            target=self._serve, name=THREAD_PREFIX + "upload", daemon=True
        )
        self._thread.start()

    def append(self, data: bytes) -> None:
        if not data:
            return
        with self._lock:
            if self._unpublished() + len(data) > SPOOL_BYTES:
                raise OSError("the store has been out of reach for so long that the spool is full")
            self._data += data
            self._write_spool(data)

    def close(self, deadline: float) -> None:
        self._deadline = deadline
        self._closing.set()
        self._thread.join(max(0.0, deadline - time.monotonic()) * 0.9)
        if self._unpublished():
            raise OSError("the last events were not uploaded; the next reader on this host will")

    def _unpublished(self) -> int:
        return self._start + len(self._data) - self._published

    def _write_spool(self, data: bytes = b"") -> None:
        """Appends the data, or with none writes the spool anew. A full tmpfs stops no upload."""
        if not self._spool:
            return
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_CLOEXEC
        draft = f"{self._spool}.draft"
        try:
            if data and self._spooled:
                with open(os.open(self._spool, flags | os.O_APPEND), "wb") as file:
                    file.write(data)
                return
            with open(os.open(draft, flags | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(self._published.to_bytes(8, "little"))
                file.write(self._data[self._published - self._start :])
            os.replace(draft, self._spool)
            self._spooled = True
        except OSError:
            self._spooled = False
            with contextlib.suppress(OSError):
                os.unlink(draft)

    def _serve(self) -> None:
        # Often at first: a job that dies young should leave a trace too.
        pause = min(_FIRST_PAUSE_SECONDS, self._interval)
        succeeded = self._try()
        while not self._closing.wait(pause if succeeded else min(pause, _RETRY_SECONDS)):
            succeeded, pause = self._try(), min(pause * 2, self._interval)
        assert self._deadline is not None
        failures = 0
        while not self._try() and time.monotonic() < self._deadline:
            time.sleep(min(1.0, 0.1 * failures))
            failures += 1

    def _try(self) -> bool:
        try:
            while self._unpublished() and self._upload():
                pass
        except Exception as error:
            # One failure at exit is usual: the library closes its session before we are done.
            if not self._closing.is_set():
                self._troubles.failed(error)
            return False
        self._troubles.succeeded()
        return True

    def _upload(self) -> bool:
        """Writes one object, and says whether there was too much for one."""
        waiting = self._unpublished()
        end = self._published + min(waiting, _MERGED_BYTES)
        full = end - self._start >= _MERGED_BYTES
        # The new segment takes in those that it completes a set of, so merging costs no request.
        kept, generation = 0 if full else len(self._segments), 0
        while kept >= _FAN_IN - 1 and self._segments[kept - _FAN_IN + 1][1] == generation:
            kept, generation = kept - _FAN_IN + 1, generation + 1
        replaced = [segment for segment, _ in self._segments[kept:]]
        segment = Segment(replaced[0].start if replaced else self._published, end)
        data = bytes(self._data[segment.start - self._start : end - self._start])
        self._store.create(segment.name_in(self._name), data)
        with self._lock:
            self._published = end
            self._segments[kept:] = [] if full else [(segment, generation)]
            if full:
                del self._data[: end - self._start]
                self._start = end
            self._write_spool()
        # Without the right to delete, they stay and do no harm.
        with contextlib.suppress(OSError):
            for old in replaced:
                self._store.delete(old.name_in(self._name))
        return waiting > _MERGED_BYTES
