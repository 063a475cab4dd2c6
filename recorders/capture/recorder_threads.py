"""A thread for each recorder, so that one that is slow or broken harms no other.

A training process and `recorders watch` both feed their recorders through `RecorderThreads`.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from recorders._encoding import Batch, Decoder
from recorders._threads import BackgroundThread
from recorders._threads.recorder_log import defer_warnings_to
from recorders._threads.throttled_log import ThrottledLog
from recorders.base import Recorder, Update
from recorders.events import Entry, Event
from recorders.job.model import Job

if TYPE_CHECKING:
    from recorders.summary import Summary

_log = logging.getLogger("recorders")
#: Records held for one recorder: 6 MB, which all recorders share.
BACKLOG = 262144
#: About what each of these takes in memory, in records.
_BATCH_WEIGHT = 16
_DEFERRED_VALUE_WEIGHT = 8
_DETAILS_WEIGHT = 64
_ENTRY_WEIGHT = 5

#: A process offers its own records, which are decoded only if read. A reader offers entries.
Chunk = Batch | list[Entry]


def _weight(chunk: Chunk) -> int:
    if isinstance(chunk, list):
        return _ENTRY_WEIGHT * len(chunk)
    extras = _DEFERRED_VALUE_WEIGHT * len(chunk.late) + _DETAILS_WEIGHT * len(chunk.notes)
    return _BATCH_WEIGHT + len(chunk) + extras


def _entry_count(chunk: Chunk) -> int:
    return len(chunk) if isinstance(chunk, list) else len(chunk) + len(chunk.late)


class _LazyEntries(Sequence[Entry]):
    """Decodes its chunks when it is first read."""

    def __init__(self, decoder: Decoder, chunks: Sequence[Chunk]) -> None:
        self._decoder = decoder
        self._chunks = chunks
        self._decoded: list[Entry] | None = None
        # Before Python 3.12, `cached_property` has one lock for all instances, and a child that is
        # forked while it is held never gets it.
        self._lock = threading.Lock()

    @property
    def _entries(self) -> list[Entry]:
        with self._lock:
            if self._decoded is None:
                self._decoded = list(self._decode())
            return self._decoded

    def _decode(self) -> Iterator[Entry]:
        for chunk in self._chunks:
            for entry in chunk if isinstance(chunk, list) else self._decoder.entries(chunk):
                # A heartbeat's details are for the journal's readers alone.
                if not (entry.event is Event.HEARTBEAT and entry.details):
                    yield entry

    def __reduce__(self) -> tuple[object, ...]:
        return list, (self._entries,)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | Sequence[Entry]:
        return self._entries[index]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class _Delivery(NamedTuple):
    summary: Summary
    job: Job
    #: Makes it the last.
    deadline: float | None
    #: Are set once it has been exported.
    waiters: list[threading.Event]


class _RecorderThread(BackgroundThread):
    """Calls one recorder. Every method but `run` returns at once."""

    def __init__(
        self, name: str, recorder: Recorder, interval_seconds: float, owner: RecorderThreads
    ) -> None:
        super().__init__(name)
        self.recorder_name = name
        self.interval_seconds = interval_seconds
        #: The `time.monotonic()` of the next export, or 0 for at once.
        self.due = 0.0
        self._recorder = recorder
        self._counts = owner.counts
        self._run_dir = owner.run_dir
        self._offset_ns = owner.offset_ns
        self._warn = owner.warn
        self._failures = ThrottledLog(f"The recorder {name}", owner.warn)
        self._lock = threading.Lock()
        self._chunks: deque[Chunk] = deque()
        self._weight = 0
        self._next_sequence = owner.next_sequence
        self._names = owner.names
        self._delivery: _Delivery | None = None
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def offer(self, chunk: Chunk) -> None:
        if not self._recorder.reads_entries:
            return
        with self._lock:
            self._chunks.append(chunk)
            self._weight += _weight(chunk)
            while self._weight > BACKLOG:
                dropped = self._chunks.popleft()
                self._weight -= _weight(dropped)
                self.count("dropped_entries", _entry_count(dropped))
            if self._weight > BACKLOG // 4 and not self._delivery:
                self.due = 0.0

    def deliver(self, delivery: _Delivery) -> None:
        """Asks for an export. A busy recorder gets only the newest summary."""
        with self._lock:
            replaced = self._delivery
            self._delivery = delivery
            if replaced:
                delivery.waiters.extend(replaced.waiters)
        if not replaced:
            self._wakeups.put(None)

    def count(self, name: str, amount: int = 1) -> None:
        self._counts[f"{self.recorder_name}.{name}"] += int(amount)

    def run(self) -> None:
        defer_warnings_to(self._warn)
        is_final = False
        while not is_final:
            self._wakeups.get()
            is_final = self._export()
        self._call(self._recorder.close)

    def _export(self) -> bool:
        """Exports the waiting delivery, and says whether it was the last."""
        with self._lock:
            delivery = self._delivery
            assert delivery
            self._delivery = None
            entries = self._take_entries(delivery.job)
        update = Update(
            entries=entries,
            summary=delivery.summary,
            job=delivery.job,
            final=delivery.deadline is not None,
            deadline=delivery.deadline,
            count=self.count,
            run_dir=self._run_dir,
        )
        if self._call(self._recorder.export, update):
            self._failures.succeeded()
        for waiter in delivery.waiters:
            waiter.set()
        return update.final

    def _take_entries(self, job: Job) -> _LazyEntries:
        chunks = self._chunks
        self._chunks = deque()
        self._weight = 0
        decoder = Decoder(self._offset_ns, job.metadata, self._names, self._next_sequence)
        if chunks and isinstance(last := chunks[-1], Batch):
            self._next_sequence = last.first + len(last)
        return _LazyEntries(decoder, chunks)

    def _call(self, method: Callable[..., Any], *args: object) -> bool:
        try:
            method(*args)
        except BaseException as error:  # Even `SystemExit` must not end this thread.
            self.count("export_errors")
            self._failures.failed(error)
            return False
        return True


class RecorderThreads:
    """Decides when each recorder exports. One thread at a time may call it."""

    def __init__(
        self,
        recorders: Mapping[str, Recorder],
        job: Job,
        *,
        interval_seconds: float | None,
        counts: Counter[str],
        run_dir: str,
        offset_ns: int = 0,
        warn: Callable[..., object] = _log.warning,
    ) -> None:
        """Makes the threads, for the caller to start.

        Args:
            recorders: By name.
            job: What a recorder chooses its default interval by.
            interval_seconds: The time between exports, or None for each recorder's default.
            counts: Where the recorders' failures are counted.
            run_dir: For `Update.run_dir`.
            offset_ns: What turns the times in offered batches into epoch nanoseconds.
            warn: Takes what `Logger.warning` takes.
        """
        self.counts = counts
        self.run_dir = run_dir
        self.offset_ns = offset_ns
        self.warn = warn
        #: What the batches offered so far have introduced and reached, for a recorder added later.
        self.names: dict[int, str] = {}
        self.next_sequence = 0
        self.threads: list[_RecorderThread] = []
        self._state: object = None
        self.add(recorders, job, interval_seconds)

    def add(
        self, recorders: Mapping[str, Recorder], job: Job, interval_seconds: float | None
    ) -> Sequence[BackgroundThread]:
        """Makes a thread for each recorder that has none, and returns those, not yet started."""
        present = {thread.recorder_name for thread in self.threads}
        added = [
            _RecorderThread(
                name, recorder, interval_seconds or recorder.default_interval_seconds(job), self
            )
            for name, recorder in recorders.items()
            if name not in present
        ]
        # A new list, because the drain thread may be going through the old one.
        self.threads = [*self.threads, *added]
        return added

    def offer(self, chunk: Chunk) -> None:
        """Keeps events for each recorder's next export."""
        if isinstance(chunk, Batch):
            self.names.update(chunk.names)
            self.next_sequence = chunk.first + len(chunk)
        for thread in self.threads:
            thread.offer(chunk)

    def next_due(self) -> float | None:
        """Returns the `time.monotonic()` of the next regular export, if there has been one."""
        return min((thread.due for thread in self.threads if thread.due), default=None)

    def make_due(self) -> None:
        """Brings every recorder's export forward to the next `publish`."""
        for thread in self.threads:
            thread.due = 0.0

    def publish(self, summarize: Callable[[], Summary], job: Job, state: object) -> None:
        """Starts an export on each recorder that is due.

        Args:
            summarize: Makes the summary. It is called only if a recorder is due.
            job: The process that the update speaks for.
            state: When it differs from the last call's, every recorder is due.
        """
        if state != self._state:
            self._state = state
            self.make_due()
        now = time.monotonic()
        due = [thread for thread in self.threads if thread.due <= now]
        if due:
            summary = self._summarize_for(due, summarize)
            for thread in due:
                thread.deliver(_Delivery(summary, job, deadline=None, waiters=[]))

    def publish_all(
        self, summarize: Callable[[], Summary], job: Job, deadline: float | None = None
    ) -> list[threading.Event]:
        """Starts an export on every recorder, and returns events that are set as they end.

        With a deadline, it is the final export.
        """
        threads = self.threads
        waiters = [threading.Event() for _ in threads]
        if threads:
            summary = self._summarize_for(threads, summarize)
            for thread, waiter in zip(threads, waiters, strict=True):
                thread.deliver(_Delivery(summary, job, deadline, [waiter]))
        return waiters

    def join_until(self, deadline: float) -> None:
        """Waits for the final exports, and counts and logs those that do not end in time."""
        for thread in self.threads:
            if not thread.join_until(deadline):
                thread.count("unfinished_at_exit")
                name = thread.recorder_name
                self.warn("The recorder %s did not finish within shutdown_seconds.", name)

    def _summarize_for(
        self, threads: Sequence[_RecorderThread], summarize: Callable[[], Summary]
    ) -> Summary:
        """Schedules these recorders' next exports, and returns the summary for this one."""
        now = time.monotonic()
        for thread in threads:
            thread.due = now + thread.interval_seconds
        return summarize()
