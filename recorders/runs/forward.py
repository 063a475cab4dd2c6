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
from recorders.journal.history import batches_in
from recorders.journal.processes import Process
from recorders.journal.reader import Scanner
from recorders.journal.stores.base import Store
from recorders.runs.run import Run
from recorders.summary import Summary

#: A slow recorder loses its oldest entries this many at a time.
_CHUNK_ENTRIES = 1024
#: The fewest steps of one rank that are kept for comparing it with the others.
_LEAST_KEPT_ROWS = 2000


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


class LeaderEntries:
    """Follows what a run's leader records, from the moment at which this is made."""

    def __init__(self, run: Run, since_epoch_ns: int | None = None) -> None:
        """A process that started after `since_epoch_ns` is read from its start."""
        self._run = run
        self._since_epoch_ns = since_epoch_ns or time.time_ns()
        self._followers: dict[Process, _Follower] = {}
        self._followed_ids: set[str] = set()

    def take(self) -> list[Entry]:
        """Returns the entries that the run's refreshes have found since the last call."""
        leader_key = self._run.leader_key
        is_first_call = not self._followed_ids
        followers = {}
        entries: list[Entry] = []
        for process in self._run.processes:
            header = process.timeline.header
            if (header.job.role, header.job.rank) != leader_key:
                continue
            follower = self._followers.get(process)
            if follower is None:
                is_recent = header.start_ns + header.offset_ns > self._since_epoch_ns
                # A journal that was replaced, as by `compact`, is not passed on a second time.
                is_new = header.id not in self._followed_ids and (is_recent or not is_first_call)
                follower = _Follower(self._run.store, process, from_start=is_new)
                self._followed_ids.add(header.id)
            followers[process] = follower
            entries += follower.fresh()
        self._followers = followers
        return entries


def forget_old_steps(run: Run, kept_rows: int) -> None:
    """Keeps about that many steps of the other ranks together. Goodput needs all the leader's."""
    leader_key = run.leader_key
    rows = max(_LEAST_KEPT_ROWS, kept_rows // len(run.processes))
    for process in run.processes:
        if (process.timeline.job.role, process.timeline.job.rank) != leader_key:
            process.timeline.keep_rows(rows)


def state_of(summary: Summary) -> object:
    """Returns a value that changes whenever a summary has news that should be sent at once."""
    findings = [(finding.id, finding.ongoing) for finding in summary.findings]
    return summary.outcome, summary.stalled, len(summary.attempts), findings


def with_counts(summary: Summary, counts: Counter[str]) -> Summary:
    """Returns the summary with the watcher's own counts added to its counters."""
    return replace(summary, counters=dict(Counter(summary.counters) + counts.copy()))


class Forwarder:
    """Each recorder runs on its own thread, so none can hold up the watching."""

    def __init__(self, run: Run, recorders: Mapping[str, Recorder], config: Config) -> None:
        self._run = run
        self._recorders = recorders
        self._config = config
        #: What went wrong in the recorders, as in a summary's counters.
        self.counts: Counter[str] = Counter()
        self._threads: RecorderThreads | None = None
        self._entries = LeaderEntries(run)
        self._latest: tuple[Summary, Job] | None = None

    def feed(self, summary: Summary) -> None:
        """Passes on what a refresh found. A change of state or a new finding is sent at once."""
        if not self._recorders:
            return
        leader = self._run.leader
        threads = self._threads or self._start(leader)
        reads_entries = any(recorder.reads_entries for recorder in self._recorders.values())
        entries = self._entries.take() if reads_entries else []
        for start in range(0, len(entries), _CHUNK_ENTRIES):
            threads.offer(entries[start : start + _CHUNK_ENTRIES])
        self._latest = (summary, leader)
        threads.publish(partial(with_counts, summary, self.counts), leader, state_of(summary))

    def close(self) -> None:
        """Sends the final update, and waits `shutdown_seconds` at most."""
        if self._threads and self._latest:
            summary, leader = self._latest
            deadline = time.monotonic() + self._config.shutdown_seconds
            self._threads.publish_all(partial(with_counts, summary, self.counts), leader, deadline)
            self._threads.join_until(deadline)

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
