"""Feeds recorders from outside the job, with the whole run's summary and the leader's entries."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from recorders._encoding import Decoder
from recorders.base import Recorder
from recorders.capture.recorder_threads import RecorderThreads
from recorders.config.schema import Config
from recorders.events import Entry
from recorders.job.model import Job
from recorders.journal import format
from recorders.journal.processes import Process
from recorders.journal.reader import Scanner, batches_in
from recorders.journal.stores.base import Store
from recorders.runs.run import Run
from recorders.summary import Summary

#: A slow recorder loses its oldest entries this many at a time.
_CHUNK_ENTRIES = 1024


class _Follower:
    """Decodes what is new in one process's files."""

    def __init__(self, store: Store, process: Process, *, from_start: bool) -> None:
        self._store = store
        self._process = process
        timeline = process.timeline
        start = 0 if from_start else timeline.state.next
        offset_ns = timeline.header.offset_ns
        self._decoder = Decoder(offset_ns, timeline.job.metadata, timeline.state.names, start)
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


class Forwarder:
    """Each recorder runs on its own thread, so none can hold up the watching."""

    def __init__(self, run: Run, recorders: Mapping[str, Recorder], config: Config) -> None:
        self._run = run
        self._recorders = recorders
        self._config = config
        #: What went wrong in the recorders, as in a summary's counters.
        self.counts: Counter[str] = Counter()
        self._threads: RecorderThreads | None = None
        self._followers: dict[Process, _Follower] = {}
        self._began_epoch_ns = time.time_ns()
        self._latest: tuple[Summary, Job] | None = None

    def feed(self, summary: Summary) -> None:
        """Passes on what a refresh found. A change of state or a new finding is sent at once."""
        if not self._recorders:
            return
        leader = self._run.leader
        threads = self._threads or self._start(leader)
        entries = self._new_entries(leader)
        for start in range(0, len(entries), _CHUNK_ENTRIES):
            threads.offer(entries[start : start + _CHUNK_ENTRIES])
        self._latest = (summary, leader)
        findings = [(finding.id, finding.ongoing) for finding in summary.findings]
        state = (summary.outcome, summary.stalled, len(summary.attempts), findings)
        threads.publish(partial(self._with_counts, summary), leader, state)

    def close(self) -> None:
        """Sends the final update, and waits `shutdown_seconds` at most."""
        if self._threads and self._latest:
            summary, leader = self._latest
            deadline = time.monotonic() + self._config.shutdown_seconds
            self._threads.publish_all(partial(self._with_counts, summary), leader, deadline)
            self._threads.join_until(deadline)

    def _with_counts(self, summary: Summary) -> Summary:
        return replace(summary, counters=dict(Counter(summary.counters) + self.counts.copy()))

    def _start(self, leader: Job) -> RecorderThreads:
        self._threads = RecorderThreads(
            self._recorders,
            leader,
            interval_seconds=self._config.interval_seconds,
            counts=self.counts,
            run_dir=self._run.store.location,
        )
        for thread in self._threads.threads:
            thread.start()
        return self._threads

    def _new_entries(self, leader: Job) -> list[Entry]:
        """Returns what the leader has recorded since the last call, or since watching began."""
        if not any(recorder.reads_entries for recorder in self._recorders.values()):
            return []
        entries: list[Entry] = []
        for process in self._run.processes:
            header = process.timeline.header
            if (header.job.role, header.job.rank) != (leader.role, leader.rank):
                continue
            if process not in self._followers:
                started_epoch_ns = header.start_ns + header.offset_ns
                is_new = self._latest is not None or started_epoch_ns > self._began_epoch_ns
                self._followers[process] = _Follower(self._run.store, process, from_start=is_new)
            entries += self._followers[process].fresh()
        return entries
