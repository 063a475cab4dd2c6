"""Moves records from the ring to the timeline, the journal and the recorders."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from recorders._encoding import NO_STEP, RECORD, Batch
from recorders._threads.throttled_log import ThrottledLog
from recorders.analysis.timeline.header import Header
from recorders.capture.journal_thread import JournalThread
from recorders.capture.log_thread import LogThread
from recorders.capture.recorder_threads import RecorderThreads
from recorders.capture.ring_writer import RingWriter
from recorders.events import Event
from recorders.journal import format, host
from recorders.journal.writer import FrameWriter

_BATCH_RECORDS = 32768
#: In a burst the ring is emptied ahead of the timeline, into at most this many batches: 12 MB.
_BURST_BATCHES = 16
#: How long a slot that was claimed and never written may hold up the later ones.
_UNWRITTEN_SLOT_SECONDS = 2.0
_TENSOR_WAIT_SECONDS = 0.2
_CLOCK_JUMP_NS = 10**9
#: How long one call may go on taking records in a burst that does not end.
_LONGEST_DRAIN_SECONDS = 10.0


class RingReader:
    """Takes batches from the ring, in order."""

    def __init__(self, writer: RingWriter) -> None:
        self._writer = writer
        self.next_sequence = 0
        #: The sequence number of our own latest record. Every slot before it has been claimed.
        self._claimed_sequence = 0
        self._blocked_since: float | None = None
        #: Set at shutdown, when there is no time to wait for an unwritten slot.
        self.is_hurried = False

    @property
    def is_blocked(self) -> bool:
        """Whether an unwritten slot holds up later records."""
        return self._blocked_since is not None

    def write_own(self, event: Event, mono_ns: int) -> None:
        """Writes an event of ours, by which an unwritten slot before it can be told."""
        tag = self._writer.tag(event, None)
        self._claimed_sequence = self._writer.cursor.write(mono_ns, NO_STEP, tag)

    def take(self) -> Batch:
        writer = self._writer
        first, records = writer.ring.take(self.next_sequence, _BATCH_RECORDS)
        self.next_sequence = first + len(records) // RECORD.size
        if records or self.next_sequence >= self._claimed_sequence:
            self._blocked_since = None
        elif self._blocked_since is None:
            self._blocked_since = time.monotonic()
        elif self.is_hurried or time.monotonic() - self._blocked_since > _UNWRITTEN_SLOT_SECONDS:
            writer.ring.give_up_on(first)
            writer.counts["lost_events"] += 1
            return self.take()
        names = {}
        if records:
            names = dict(writer.fresh_names.popleft() for _ in range(len(writer.fresh_names)))
        details = writer.take_details(first, records)
        return Batch(first, records, names, details, writer.tensors.collect(_TENSOR_WAIT_SECONDS))


class Drain:
    """Owns the process's timeline. Hold `lock` to call a method or to read the timeline."""

    def __init__(
        self,
        *,
        header: Header,
        interval_seconds: float,
        writer: RingWriter,
        journal: JournalThread,
        recorders: RecorderThreads,
        log: LogThread,
    ) -> None:
        self.lock = threading.RLock()
        self.reader = RingReader(writer)
        self._frames = FrameWriter(header)
        self.timeline = self._frames.timeline
        self._longest_seconds = min(interval_seconds, _LONGEST_DRAIN_SECONDS)
        self._writer = writer
        self._journal = journal
        self._recorders = recorders
        self._failures = ThrottledLog("Draining the ring", log.warning)
        self._status: dict[str, object] = {}
        #: Taken from the ring and not yet passed on.
        self._backlog: deque[Batch] = deque()
        self._is_closed = False

    @property
    def is_current(self) -> bool:
        """Whether the timeline has every record that has been taken, and none is held up."""
        return self.timeline.state.next == self.reader.next_sequence and not self.reader.is_blocked

    def drain(self, between_batches: Callable[[], object] = lambda: None) -> bool:
        """Empties the ring, and returns False if a burst or an unwritten slot left some behind."""
        if self._is_closed:
            return True
        deadline = time.monotonic() + self._longest_seconds
        while True:
            has_more = self._fill_backlog(deadline)
            if self._backlog:
                self._pass_on(self._backlog.popleft())
            if not self._backlog:
                return not has_more and not self.reader.is_blocked
            between_batches()

    def catch_up(self, deadline: float) -> None:
        """Drains until nothing is left, or until a `time.monotonic()`."""
        self.record_status()
        while not self.drain() and time.monotonic() < deadline:
            pass

    def record_status(self) -> None:
        """Puts what only this process knows into its journal, whenever that changes."""
        status: dict[str, object] = {}
        if self._writer.counts and (counts := +self._writer.counts.copy()):
            status["counters"] = dict(counts)
        # One pair of readings is quick, but a suspension between them looks like a jump.
        if self._is_clock_jump(time.time_ns() - time.monotonic_ns()):
            offset_ns = host.offset_ns()
            if self._is_clock_jump(offset_ns):
                status["clock_shift_ns"] = offset_ns - self.timeline.header.offset_ns
        if status and status != self._status and not self._is_closed:
            self._status = status
            self._writer.note(Event.HEARTBEAT, status)

    def _is_clock_jump(self, offset_ns: int) -> bool:
        shift_ns: int = self.timeline.state.status.get("clock_shift_ns", 0)
        return abs(offset_ns - self.timeline.header.offset_ns - shift_ns) > _CLOCK_JUMP_NS

    def close(self) -> None:
        """Adds the journal's last rollup. The ring is not read again."""
        self._is_closed = True
        self._journal.add(self._frames.rollup(), None, self.reader.next_sequence)

    def count_error(self, error: Exception) -> None:
        """Counts and logs a fault of our own."""
        self._writer.counts["internal_errors"] += 1
        self._failures.failed(error)

    def _fill_backlog(self, deadline: float) -> bool:
        """Takes batches, and says whether the ring may hold more."""
        while len(self._backlog) < _BURST_BATCHES:
            if self._backlog and time.monotonic() >= deadline:
                break
            batch = self.reader.take()
            if batch.records or batch.late:
                self._backlog.append(batch)
            if len(batch) <= _BATCH_RECORDS // 2:
                return False
        return True

    def _pass_on(self, batch: Batch) -> None:
        try:
            data = self._frames.add(batch)
        except Exception as error:
            # A fault in the analysis must not cost the events.
            data = format.encode_batch(batch)
            self.count_error(error)
        self._journal.add(data, batch, batch.first + len(batch))
        self._recorders.offer(batch)
