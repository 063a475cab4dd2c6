"""Publishes a journal as immutable segments, and spools it locally until then."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from recorders._threads import BackgroundThread
from recorders._threads.throttled_log import ThrottledLog
from recorders.journal.stores.base import Store
from recorders.journal.stores.segments import Segment
from recorders.journal.stores.spool import Spool

_log = logging.getLogger("recorders")

#: What is kept in memory through an outage. Beyond it, the journal thread holds and then drops.
SPOOL_BYTES = 64 << 20
#: This many segments of one generation are replaced by one, until they add up to this size.
_FAN_IN = 16
_MERGED_BYTES = 8 << 20
_FIRST_PAUSE_SECONDS = 1.0
_RETRY_SECONDS = 15.0
#: `close` waits for this part of its time, so that its caller can still report a failure.
_CLOSE_FRACTION = 0.9


class _Published(NamedTuple):
    segment: Segment
    #: How many times its bytes were merged.
    generation: int


class Uploader:
    """An `Appender` whose `append` does no network I/O."""

    def __init__(
        self,
        store: Store,
        name: str,
        spool: str | None,
        interval: float,
        warn: Callable[..., object] = _log.warning,
    ) -> None:
        """Starts the upload thread.

        Args:
            store: The run's directory.
            name: The file that the segments make up.
            spool: The path of a file that keeps what is not yet uploaded, or None for no file.
            interval: Seconds between uploads.
            warn: Logs a failure. It takes what `Logger.warning` takes.
        """
        self._store = store
        self._name = name
        self._spool = Spool(spool) if spool else None
        self._interval = min(interval, threading.TIMEOUT_MAX)
        self._lock = threading.Lock()
        #: The journal from `_start` on: published segments that may yet be merged, then the rest.
        self._data = bytearray()
        self._start = 0
        self._published = 0
        self._segments: list[_Published] = []
        self._deadline: float | None = None
        self._closing = threading.Event()
        #: Set to upload before the interval is over.
        self._upload_now = threading.Event()
        self._uploaded = threading.Condition(self._lock)
        self._failures = ThrottledLog(f"Uploading the journal to {store.location}", warn)
        self._thread = BackgroundThread("upload", self._serve)
        self._thread.start()

    def append(self, data: bytes) -> None:
        if not data:
            return
        with self._lock:
            if self._unpublished() + len(data) > SPOOL_BYTES:
                raise OSError("the store has been out of reach for so long that the spool is full")
            self._data += data
            self._update_spool()

    def flush(self, deadline: float) -> None:
        self._upload_now.set()
        timeout = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
        with self._uploaded:
            if not self._uploaded.wait_for(lambda: not self._unpublished(), timeout):
                raise OSError("the store did not take the latest events in time")

    def close(self, deadline: float) -> None:
        self._deadline = deadline
        self._closing.set()
        self._upload_now.set()
        now = time.monotonic()
        self._thread.join_until(now + (deadline - now) * _CLOSE_FRACTION)
        if self._unpublished():
            raise OSError("the last events were not uploaded; the next reader on this host will")

    def _unpublished(self) -> int:
        return self._start + len(self._data) - self._published

    def _update_spool(self) -> None:
        if self._spool:
            self._spool.update(
                Segment(start=self._published, end=self._start + len(self._data)),
                lambda offset: bytes(self._data[offset - self._start :]),
            )

    def _serve(self) -> None:
        # Often at first: a job that dies young should leave a trace too.
        pause = min(_FIRST_PAUSE_SECONDS, self._interval)
        succeeded = self._try()
        while True:
            self._upload_now.wait(pause if succeeded else min(pause, _RETRY_SECONDS))
            self._upload_now.clear()
            if self._closing.is_set():
                break
            succeeded = self._try()
            pause = min(pause * 2, self._interval)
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
                self._failures.failed(error)
            return False
        self._failures.succeeded()
        return True

    def _upload(self) -> bool:
        """Writes one object, and says whether there was too much for one."""
        waiting = self._unpublished()
        end = self._published + min(waiting, _MERGED_BYTES)
        full = end - self._start >= _MERGED_BYTES
        kept, generation = self._merge_plan(full=full)
        replaced = [published.segment for published in self._segments[kept:]]
        segment = Segment(start=replaced[0].start if replaced else self._published, end=end)
        data = bytes(self._data[segment.start - self._start : end - self._start])
        self._store.create(segment.name_in(self._name), data)
        with self._lock:
            self._published = end
            self._segments[kept:] = [] if full else [_Published(segment, generation)]
            if full:
                del self._data[: end - self._start]
                self._start = end
            self._update_spool()
            self._uploaded.notify_all()
        # Without the right to delete, they stay and do no harm.
        with contextlib.suppress(OSError):
            for old in replaced:
                self._store.delete(old.name_in(self._name))
        return waiting > _MERGED_BYTES

    def _merge_plan(self, *, full: bool) -> tuple[int, int]:
        """Returns how many published segments stay, and the generation of the next one.

        The next segment takes in those that it completes a set of, so merging costs no request.
        """
        kept = 0 if full else len(self._segments)
        generation = 0
        others = _FAN_IN - 1
        while kept >= others and self._segments[kept - others].generation == generation:
            kept -= others
            generation += 1
        return kept, generation
