"""Loads the leader's earlier attempts, off the training thread."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import replace

from recorders._threads import BackgroundThread
from recorders._threads.throttled_log import ThrottledLog
from recorders.analysis.goodput.process_order import in_turn
from recorders.analysis.timeline.timeline import Timeline
from recorders.capture.log_thread import LogThread
from recorders.capture.process_files import ProcessFiles
from recorders.capture.ring_writer import RingWriter
from recorders.errors import JournalError
from recorders.events import Event
from recorders.journal import file_names, ring_recovery
from recorders.journal.processes import Processes

_RETRY_SECONDS = 15.0


class HistoryThread(BackgroundThread):
    """In every process it also recovers the rings that dead processes left on the host."""

    def __init__(self, files: ProcessFiles, writer: RingWriter, log: LogThread) -> None:
        super().__init__("history")
        self._store = files.store
        self._header = files.header
        self._writer = writer
        subject = f"Reading the earlier attempts in {files.run_dir}"
        self._failures = ThrottledLog(subject, log.warning)
        self._stop_request = threading.Event()
        #: None in any process but the leader, and until they have been read.
        self.timelines: list[Timeline] | None = None
        #: Set after the first try.
        self.has_tried = threading.Event()

    def stop(self) -> None:
        self._stop_request.set()

    def wait_for_first_try(self, seconds: float) -> None:
        if self.is_alive():
            self.has_tried.wait(seconds)

    def run(self) -> None:
        if self._header.job.leader:
            while not self._load() and not self._stop_request.wait(_RETRY_SECONDS):
                pass
        self.has_tried.set()
        with contextlib.suppress(Exception):
            if not self._header.job.leader:
                ring_recovery.rings_of(self._store, [self._header.ring_dir])
            ring_recovery.sweep(self._header.ring_dir)

    def _load(self) -> bool:
        """Reads the earlier attempts, and returns False if it is worth trying again."""
        job = self._header.job
        try:
            processes = Processes(
                self._store,
                prefix=file_names.prefix_of(job),
                ring_dirs=[self._header.ring_dir],
                bounded=True,
            ).refresh(skip=self._header.id)
            timelines = [p.timeline for p in processes if p.timeline.job.role == job.role]
            intervals = in_turn(timelines)[0]
        except Exception as error:
            self._failures.failed(error)
            self.has_tried.set()
            return isinstance(error, JournalError)
        self._failures.succeeded()
        for timeline in timelines:
            timeline.observe(replace(timeline.liveness, now_ns=None))
        # Whatever the wall clocks say, readers then know which attempt came first.
        status: dict[str, object] = {"follows": None, "follows_until": None}
        if intervals:
            previous = intervals[-1].timeline
            status = {"follows": previous.header.id, "follows_until": previous.state.alive}
        self._writer.note(Event.HEARTBEAT, status)
        self.timelines = timelines
        self._writer.wake(None)
        return True
