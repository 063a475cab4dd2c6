"""Feeds recorders from outside the job, with the whole run's summary and the leader's entries."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import replace

from recorders._encoding import Decoder
from recorders.analysis.timeline.timeline import Header
from recorders.base import Recorder, Update
from recorders.capture.recorder_threads import Worker
from recorders.config.schema import Config
from recorders.events import Entry, Event
from recorders.job.model import Job
from recorders.journal import format
from recorders.journal.processes import Process
from recorders.journal.reader import Scanner, batches_in
from recorders.journal.stores.local import Store
from recorders.runs.run import Run
from recorders.summary import Summary

#: Entries held for a recorder that is slow.
_BACKLOG = 50_000


class _Follower:
    """Decodes what is new in one process's files."""

    def __init__(self, store: Store, process: Process, *, from_start: bool) -> None:
        self._store, self._process = store, process
        timeline = process.timeline
        start = 0 if from_start else timeline.state.next
        offset, metadata = timeline.header.offset_ns, timeline.job.metadata
        self._decoder = Decoder(offset, metadata, timeline.state.names, start)
        self._scanners: dict[str, Scanner] = {}
        for name, size in () if from_start else process.reader.files.items():
            self._scanners[name] = Scanner(store, name)
            self._scanners[name].offset = size

    def fresh(self) -> Iterator[Entry]:
        for name, size in self._process.reader.files.items():
            scanner = self._scanners.setdefault(name, Scanner(self._store, name))
            for _ in scanner.pieces(size):
                frames = list(format.frames(scanner.data))
                scanner.use(frames[-1].end if frames else 0)
                for batch in batches_in(frames):
                    yield from self._decoder.entries(batch)


class _Adapter(Recorder):
    """A worker serves one process, and the leader is another process after each restart."""

    reads_entries = False

    def __init__(self, recorder: Recorder, job: Job) -> None:
        self.recorder, self.job = recorder, job
        self.entries: deque[Entry] = deque(maxlen=_BACKLOG if recorder.reads_entries else 0)

    def export(self, update: Update) -> None:
        entries = [self.entries.popleft() for _ in range(len(self.entries))]
        self.recorder.export(replace(update, entries=entries, job=self.job))

    def close(self) -> None:
        self.recorder.close()

    def default_interval_seconds(self, job: Job) -> float:
        return self.recorder.default_interval_seconds(job)


class Relay:
    """Each recorder runs on its own thread, so none can hold up the watching."""

    def __init__(self, run: Run, recorders: Mapping[str, Recorder], config: Config) -> None:
        self._run, self._recorders, self._config = run, recorders, config
        self._workers: list[tuple[Worker, _Adapter]] = []
        #: What went wrong in the recorders, as in a summary's counters.
        self.counts: Counter[str] = Counter()
        self._followers: dict[Process, _Follower] = {}
        self._began = time.time_ns()
        self._news: object = None
        self._latest: Summary | None = None

    def feed(self, summary: Summary) -> None:
        """Call it after each refresh. A change of state or a new finding is sent at once."""
        if not self._recorders:
            return
        leader = self._run.leader
        if not self._workers:
            self._start(leader)
        entries = self._entries(leader)
        self._latest = summary
        findings = [(finding.id, finding.ongoing) for finding in summary.findings]
        news, now = (
            (summary.outcome, summary.stalled, len(summary.attempts), findings),
            time.monotonic(),
        )
        for worker, adapter in self._workers:
            adapter.job = leader
            if adapter.recorder.reads_entries:
                lost = len(adapter.entries) + len(entries) - _BACKLOG
                self.counts[f"{worker.name}.dropped_entries"] += max(0, lost)
                adapter.entries.extend(entries)
            if news != self._news or worker.due <= now or len(adapter.entries) > _BACKLOG // 4:
                worker.due = now + worker.interval
                worker.deliver(self._counted(summary))
        self._news = news

    def close(self) -> None:
        """Sends the final update, and waits `shutdown_seconds` at most."""
        deadline = time.monotonic() + self._config.shutdown_seconds
        for worker, _ in self._workers:
            if self._latest:
                worker.deliver(self._counted(self._latest), deadline)
        for worker, _ in self._workers:
            worker.thread.join(max(0.0, deadline - time.monotonic()))

    def _counted(self, summary: Summary) -> Summary:
        return replace(summary, counters=dict(Counter(summary.counters) + self.counts.copy()))

    def _start(self, leader: Job) -> None:
        interval, location = self._config.interval_seconds, self._run.store.location
        for name, recorder in self._recorders.items():
            adapter = _Adapter(recorder, leader)
            worker = Worker(name, adapter, Header("", leader), interval, self.counts, location)
            worker.thread.start()
            self._workers.append((worker, adapter))

    def _entries(self, leader: Job) -> list[Entry]:
        """Those that the leader recorded since watching began."""
        if not any(recorder.reads_entries for recorder in self._recorders.values()):
            return []
        entries: list[Entry] = []
        for process in self._run.processes:
            header = process.timeline.header
            if (header.job.role, header.job.rank) != (leader.role, leader.rank):
                continue
            if process not in self._followers:
                new = self._latest is not None or header.start_ns + header.offset_ns > self._began
                self._followers[process] = _Follower(self._run.store, process, from_start=new)
            entries += self._followers[process].fresh()
        # A heartbeat with details is the journal's bookkeeping.
        return [e for e in entries if not (e.event is Event.HEARTBEAT and e.details)]
