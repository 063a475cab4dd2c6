"""A thread for each recorder, so that one that is slow or broken harms no other."""

from __future__ import annotations

import queue
import threading
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any, overload

from recorders._encoding import Batch, Decoder
from recorders._threads import THREAD_PREFIX
from recorders._threads.throttled_log import ThrottledLog
from recorders.analysis.timeline.timeline import Header
from recorders.base import Recorder, Update
from recorders.events import Entry, Event
from recorders.summary import Summary

#: Records held for one recorder: 6 MB, which all recorders share.
BACKLOG = 262144


def _weight(batch: Batch) -> int:
    """About its size in memory, in records."""
    return 16 + len(batch) + 8 * len(batch.late) + 64 * len(batch.notes)


class _Entries(Sequence[Entry]):
    """Decodes its batches when it is first read."""

    def __init__(self, decoder: Decoder, batches: Sequence[Batch]) -> None:
        self._decoder, self._batches = decoder, batches
        self._decoded: list[Entry] | None = None
        # Before Python 3.12, `cached_property` has one lock for all instances, and a child that is
        # forked while it is held never gets it.
        self._lock = threading.Lock()

    @property
    def _entries(self) -> list[Entry]:
        with self._lock:
            if self._decoded is None:
                found = (entry for batch in self._batches for entry in self._decoder.entries(batch))
                # A heartbeat with details is the journal's bookkeeping.
                self._decoded = [e for e in found if not (e.event is Event.HEARTBEAT and e.details)]
            return self._decoded

    def __reduce__(self) -> tuple[object, ...]:
        return list, (self._entries,)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | Sequence[Entry]:
        return self._entries[index]

    def __iter__(self) -> Any:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class Worker:
    """Calls one recorder. Every method but the thread's own returns at once."""

    def __init__(
        self,
        name: str,
        recorder: Recorder,
        header: Header,
        interval: float | None,
        counts: Counter[str],
        run_dir: str,
    ) -> None:
        self._run_dir = run_dir
        self.name, self._recorder, self._header, self._counts = name, recorder, header, counts
        self.interval = interval or recorder.default_interval_seconds(header.job)
        #: The `time.monotonic()` of the next export.
        self.due = 0.0
        self._lock = threading.Lock()
        self._batches: deque[Batch] = deque()
        self._weight = self._next = 0
        self._names: dict[int, str] = {}
        self._delivery: tuple[Summary, float | None] | None = None
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._troubles = ThrottledLog(f"The recorder {name}")
        self.thread = threading.Thread(target=self._serve, name=THREAD_PREFIX + name, daemon=True)

    def offer(self, batch: Batch) -> None:
        if not self._recorder.reads_entries:
            return
        with self._lock:
            self._names.update(batch.names)
            self._batches.append(batch)
            self._weight += _weight(batch)
            while self._weight > BACKLOG:
                dropped = self._batches.popleft()
                self._weight -= _weight(dropped)
                self._count("dropped_entries", len(dropped) + len(dropped.late))
            if self._weight > BACKLOG // 4 and not self._delivery:
                self.due = 0.0

    def deliver(self, summary: Summary, deadline: float | None = None) -> None:
        """With a deadline, it is the last. A busy recorder gets only the newest summary."""
        with self._lock:
            waiting, self._delivery = self._delivery, (summary, deadline)
        if not waiting:
            self._wake.put(None)

    def _count(self, name: str, amount: int = 1) -> None:
        self._counts[f"{self.name}.{name}"] += int(amount)

    def _serve(self) -> None:
        deadline = None
        while deadline is None:
            self._wake.get()
            with self._lock:
                assert self._delivery
                (summary, deadline), self._delivery = self._delivery, None
                batches, self._batches, self._weight = self._batches, deque(), 0
                entries = self._entries(batches, self._names)
            job, final = self._header.job, deadline is not None
            update = Update(entries, summary, job, final, deadline, self._count, self._run_dir)
            if self._try(self._recorder.export, update):
                self._troubles.succeeded()
            del update, entries, batches
        self._try(self._recorder.close)

    def _entries(self, batches: Sequence[Batch], names: Mapping[int, str]) -> _Entries:
        decoder = Decoder(self._header.offset_ns, self._header.job.metadata, names, self._next)
        if batches:
            self._next = batches[-1].first + len(batches[-1])
        return _Entries(decoder, batches)

    def _try(self, method: Any, *args: object) -> bool:
        try:
            method(*args)
        except BaseException as error:  # Even `SystemExit` must not end this thread.
            self._count("export_errors")
            self._troubles.failed(error)
            return False
        return True
