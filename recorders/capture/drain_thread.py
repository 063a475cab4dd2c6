"""The background thread that empties the ring into the journal, the ledger and the recorders."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from recorders._encoding import NO_STEP, RECORD, Batch
from recorders._threads import THREAD_PREFIX
from recorders._threads.throttled_log import ThrottledLog
from recorders._threads.wakeup import Wakeup
from recorders.analysis import counters
from recorders.analysis.timeline.timeline import Header
from recorders.capture.history_thread import History
from recorders.capture.journal_thread import JournalThread
from recorders.capture.recorder_threads import Worker
from recorders.capture.ring_writer import RingWriter
from recorders.capture.stack_dumps import Dumper
from recorders.capture.watchdog import ABORT_STATUS, Watchdog
from recorders.config.schema import Config
from recorders.events import Event
from recorders.job.model import Job
from recorders.journal import format, host
from recorders.journal.ring import FILLING
from recorders.journal.writer import FrameWriter
from recorders.summary import Summary

_log = logging.getLogger("recorders")
_BATCH_RECORDS = 16384
#: In a burst the ring is emptied ahead of the ledger, into at most this many batches: 12 MB.
_BURST_BATCHES = 32
_HOLE_SECONDS = 2.0
_HISTORY_SECONDS = 2.0
_VALUE_SECONDS = 0.2
_CLOCK_JUMP_NS = 10**9
#: Counters that are worth a line in the training output, once each.
_LOGGED = ("lost_events", "dropped_names", "dropped_values", "bad_events", "step_resets")


def blank_summary(job: Job) -> Summary:
    return Summary(job.run, job.metadata, whole_run=False)


class DrainThread:
    def __init__(
        self,
        config: Config,
        header: Header,
        intake: RingWriter,
        bell: Wakeup,
        scribe: JournalThread,
        history: History,
        workers: Sequence[Worker],
        dumper: Dumper,
        release: Callable[[bool], object],
    ) -> None:
        """Calls `release` last, with whether the journal has everything."""
        self._config, self._intake, self._bell = config, intake, bell
        self._scribe, self._history, self._workers = scribe, history, workers
        self._dumper, self._release = dumper, release
        if workers:
            # Now, because a fork in the middle of an import on our thread would leave it locked.
            importlib.import_module("recorders.analysis.summarize")
        self._framer = FrameWriter(header)
        self.timeline = self._framer.timeline
        self._watchdog = Watchdog(config, self.timeline, intake)
        self._lock = threading.RLock()
        self._troubles = ThrottledLog("The pump")
        #: The next record to take, and our own last heartbeat: all before that has been claimed.
        self._next = self._claimed = 0
        self._stuck_since: float | None = None
        self._started = self._beaten = time.monotonic()
        self._status: dict[str, object] = {}
        self._warned: set[str] = set()
        self._news: object = None
        #: Taken from the ring and not yet digested.
        self._backlog: deque[Batch] = deque()
        self._summarizing, self._latest = False, blank_summary(header.job)
        self._deadline: float | None = None
        self._stopped_ns = 0
        self.thread = threading.Thread(target=self._serve, name=THREAD_PREFIX + "pump", daemon=True)

    def stop(self, deadline: float) -> None:
        self._stopped_ns, self._deadline = time.monotonic_ns(), deadline
        self._bell.ring(None)

    def summary(self) -> Summary:
        """Of everything recorded so far."""
        with self._lock:
            if self._summarizing:
                return self._latest  # A signal handler has interrupted this very method.
            try:
                self._summarizing = True
                self._note_status()
                self._drain()
                self._latest = self._summary()
            finally:
                self._summarizing = False
            return self._latest

    def stepped_since(self, monotonic_ns: int) -> bool:
        if self._lock.acquire(timeout=1):
            try:
                self._drain()
            finally:
                self._lock.release()
        return self.timeline.state.progress > monotonic_ns

    def _serve(self) -> None:
        limits = self._config.limits
        soonest = min([limits.stall_after_seconds, *limits.stall_limits.values()])
        pause = min(self._config.drain_seconds, max(0.05, soonest / 4))
        while self._deadline is None and not self._watchdog.abort:
            now = time.monotonic()
            # One that fell due during the last tick must not wait a whole pause.
            waits = [max(w.due - now, 0.001) for w in self._workers if w.due]
            self._bell.wait(min([pause, *waits]), self._pressing)
            if self._deadline is None and not self._guarded(self._tick):
                time.sleep(0.05)
        if self._watchdog.abort:
            self.stop(time.monotonic() + self._config.shutdown_seconds)
        self._guarded(self._finish, lock=False)
        if self._watchdog.abort:
            os._exit(ABORT_STATUS)

    def _pressing(self, reason: object) -> bool:
        """Lets a burst that the ring can hold pass undisturbed: a drain competes for the GIL."""
        return reason is not FILLING or self._intake.ring.half_full(self._next)

    def _guarded(self, action: Callable[[], None], lock: bool = True) -> bool:
        try:
            with self._lock if lock else contextlib.nullcontext():
                action()
        except Exception as error:
            self._failed(error)
            return False
        return True

    def _failed(self, error: Exception) -> None:
        self._intake.counts["internal_errors"] += 1
        self._troubles.failed(error)

    def _tick(self) -> None:
        self._dumper.postpone()
        if time.monotonic() - self._beaten >= 0.9 * self._config.drain_seconds:
            self._heartbeat()
        self._note_status()
        now = time.monotonic_ns()
        caught_up = self._drain(lambda: self._export(None))
        if caught_up and self._watchdog.check(max(now, self.timeline.state.last)):
            self._drain()
            for worker in self._workers:
                worker.due = 0.0
        self._export(None)
        self._warn()

    def _heartbeat(self) -> None:
        self._beaten = time.monotonic()
        tag = self._intake.tag(Event.HEARTBEAT, None)
        self._claimed = self._intake.write(time.monotonic_ns(), NO_STEP, tag)

    def _note_status(self) -> None:
        """Puts what only this process knows into its journal, whenever that changes."""
        status: dict[str, object] = {}
        if counts := +self._intake.counts.copy():
            status["counters"] = dict(counts)
        shift = host.offset_ns() - self.timeline.header.offset_ns
        known = self.timeline.state.status.get("clock_shift_ns", 0)
        if abs(shift - known) > _CLOCK_JUMP_NS:
            status["clock_shift_ns"] = shift
        if status and status != self._status:
            self._status = status
            self._intake.note(Event.HEARTBEAT, status)

    def _warn(self) -> None:
        for name, count in counters.counters([self.timeline]).items():
            if name in _LOGGED and name not in self._warned:
                self._warned.add(name)
                _log.warning("%s", *counters.warnings({name: count}, [self.timeline]))

    # The ring.

    def _drain(self, between: Callable[[], object] = lambda: None) -> bool:
        """Says whether it got everything. In a burst that does not end, it stops after a while."""
        backlog, limit = self._backlog, time.monotonic() + self._config.drain_seconds
        while True:
            more = True
            while (
                more and len(backlog) < _BURST_BATCHES and (not backlog or time.monotonic() < limit)
            ):
                batch = self._take()
                more = len(batch) > _BATCH_RECORDS // 2
                if batch.records or batch.late:
                    backlog.append(batch)
            if backlog:
                self._digest(backlog.popleft())
            if not backlog:
                return not more and self._stuck_since is None
            between()

    def _take(self) -> Batch:
        intake = self._intake
        first, data = intake.ring.take(self._next, _BATCH_RECORDS)
        self._next = first + len(data) // RECORD.size
        if data or self._next >= self._claimed:
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = time.monotonic()
        elif time.monotonic() - self._stuck_since > _HOLE_SECONDS or self._deadline:
            intake.ring.give_up_on(first)
            intake.counts["lost_events"] += 1
            return self._take()
        names = dict(intake.fresh_names.popleft() for _ in range(len(intake.fresh_names)))
        notes = intake.take_notes(first, data)
        if names and not data:
            intake.fresh_names.extendleft(names.items())
            names = {}
        return Batch(first, data, names, notes, intake.late.collect(_VALUE_SECONDS))

    def _digest(self, batch: Batch) -> None:
        try:
            data = self._framer.add(batch)
        except Exception as error:
            # A fault in the ledger must not cost the events.
            data = format.encode_batch(batch)
            self._failed(error)
        self._scribe.add(data, batch, batch.first + len(batch))
        for worker in self._workers:
            worker.offer(batch)

    # The recorders.

    def _summary(self) -> Summary:
        # A process with only a journal may never need it, and starts sooner without.
        from recorders.analysis.summarize import build_summary

        timeline, earlier = self.timeline, self._history.timelines
        # Records that wait to be digested may say that what looks open has long ended.
        direct = timeline.state.next == self._next and self._stuck_since is None
        timeline.observe(time.monotonic_ns(), direct=direct)
        summary = build_summary([*(earlier or []), timeline], timeline.job)
        if earlier is None or not timeline.state.attempts:
            if earlier:
                summary = build_summary([timeline], timeline.job)
            return replace(summary, whole_run=False)
        return summary

    def _export(self, deadline: float | None) -> None:
        now, state = time.monotonic(), self.timeline.state
        if deadline is None:
            if not state.attempts and now - self._started < self._config.drain_seconds * 10:
                intervals = [worker.interval for worker in self._workers]
                if now - self._started < min(intervals, default=0):
                    return
            if not self._history.tried.is_set() and now - self._started < _HISTORY_SECONDS:
                return
            verdict = state.attempts and (state.attempts[-1].verdict, state.attempts[-1].end)
            news = (len(state.attempts), verdict, self._history.timelines is None)
            if news != self._news:
                self._news = news
                for worker in self._workers:
                    worker.due = 0.0
        due = [worker for worker in self._workers if deadline is not None or worker.due <= now]
        for worker in due:
            worker.due = now + worker.interval
        if due:
            try:
                summary = self._summary()
            except Exception as error:
                summary = blank_summary(self.timeline.job)
                self._failed(error)
            for worker in due:
                worker.deliver(summary, deadline)

    def _finish(self) -> None:
        assert self._deadline is not None
        deadline = self._deadline

        def share(part: float) -> float:
            return max(0.0, deadline - time.monotonic()) * part

        self._dumper.stop()
        self._scribe.ending = True
        # First, so that the job has ended even if the process is killed during the waits below.
        self._guarded(self._end_job)
        self._intake.late.stop(share(0.2))
        self._history.tried.wait(share(0.3))
        self._history.stop.set()
        self._guarded(self._final_export)
        # The journal gets the recorders' last failures, and a little time to write them.
        end = deadline - min(0.25, share(0.1))
        for worker in self._workers:
            worker.thread.join(max(0.0, end - time.monotonic()))
            if worker.thread.is_alive():
                self._intake.counts[f"{worker.name}.unfinished_at_exit"] += 1
                _log.warning("The recorder %s did not finish within shutdown_seconds.", worker.name)
        self._guarded(self._last_frames)
        self._scribe.finish(deadline)
        self._scribe.thread.join(share(0.95))
        self._release(self._scribe.complete)
        self._history.thread.join(min(0.1, share(0.5)))

    def _catch_up(self) -> None:
        assert self._deadline is not None
        self._note_status()
        while not self._drain() and time.monotonic() < self._deadline:
            pass

    def _end_job(self) -> None:
        """A job that is still open ends when it was stopped, with the outcome known by then."""
        self._catch_up()
        if self.timeline.meter.clockwork.attempt:
            tag = self._intake.tag(Event.END_JOB, None)
            self._claimed = self._intake.write(self._stopped_ns, NO_STEP, tag)
            self._catch_up()

    def _last_frames(self) -> None:
        self._catch_up()
        self._scribe.add(self._framer.rollup(), None, self._next)

    def _final_export(self) -> None:
        assert self._deadline is not None
        self._catch_up()
        self._warn()
        self._export(self._deadline - min(0.3, self._config.shutdown_seconds / 10))
