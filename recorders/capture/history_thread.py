"""Loads the leader's earlier attempts, off the training thread."""

from __future__ import annotations

import contextlib
import threading

from recorders._threads import THREAD_PREFIX
from recorders._threads.throttled_log import ThrottledLog
from recorders.analysis.goodput.process_order import in_turn
from recorders.analysis.timeline.timeline import Header, Timeline
from recorders.capture.ring_writer import RingWriter
from recorders.errors import JournalError
from recorders.events import Event
from recorders.journal import format, ring_recovery
from recorders.journal.processes import Processes
from recorders.journal.stores.local import Store

_RETRY_SECONDS = 15.0


class History:
    """Every process also saves what dead processes of its run left on its host."""

    def __init__(self, store: Store, where: str, header: Header, intake: RingWriter) -> None:
        self._store, self._header, self._intake = store, header, intake
        self._troubles = ThrottledLog(f"Reading the earlier attempts in {where}")
        #: None in any process but the leader, and until they have been read.
        self.timelines: list[Timeline] | None = None
        #: Set after the first try.
        self.tried = threading.Event()
        self.stop = threading.Event()
        self.thread = threading.Thread(
            target=self._serve, name=THREAD_PREFIX + "history", daemon=True
        )

    def _serve(self) -> None:
        if self._header.job.leader:
            while not self._load() and not self.stop.wait(_RETRY_SECONDS):
                pass
        self.tried.set()
        with contextlib.suppress(Exception):
            if not self._header.job.leader:
                ring_recovery.rings_of(self._store, [self._header.ring_dir])
            ring_recovery.sweep(self._header.ring_dir)

    def _load(self) -> bool:
        """Says whether there is no need to try again."""
        job = self._header.job
        try:
            processes = Processes(
                self._store,
                prefix=format.prefix_of(job),
                ring_dirs=[self._header.ring_dir],
                bounded=True,
            ).refresh(skip=self._header.id)
            timelines = [p.timeline for p in processes if p.timeline.job.role == job.role]
            turns = in_turn(timelines)[0]
        except Exception as error:
            self._troubles.failed(error)
            self.tried.set()
            return isinstance(error, JournalError)
        self._troubles.succeeded()
        for timeline in timelines:
            timeline.observe(None)
        # Whatever the wall clocks say, readers then know which attempt came first.
        last = turns[-1].timeline if turns else None
        status = {"follows": last and last.header.id, "follows_until": last and last.state.alive}
        self._intake.note(Event.HEARTBEAT, status)
        self.timelines = timelines
        self._intake.wake(None)
        return True
