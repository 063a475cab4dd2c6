"""The processes of a run, from their journals and from their rings on this host."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from recorders._encoding import Decoder, clip
from recorders.analysis.timeline.timeline import Liveness, Timeline
from recorders.config.schema import Config
from recorders.events import Entry, Event
from recorders.journal import file_names, host, ring_recovery
from recorders.journal.reader import ProcessReader, read_batches
from recorders.journal.stores.base import Store
from recorders.journal.stores.locations import is_url, last_part

_STACKS_BYTES = 32768
_REQUESTS_AT_ONCE = 32
#: A smaller run is read whole. That is quick, and finds damage wherever it is.
LARGE_RUN_BYTES = 64 << 20
#: A reader that follows a run for days begins again at a journal's digest each time that the
#: journal has grown by this much, so that its memory does not grow with the steps.
REOPEN_BYTES = 2 << 20
#: How faulthandler words each fatal signal.
_FATAL = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}


class Process:
    """One process of a run, as a reader sees it."""

    def __init__(self, store: Store, reader: ProcessReader) -> None:
        self._store = store
        self.reader = reader
        #: What faulthandler last wrote for it.
        self.stacks = ""
        self.stacks_size = 0
        #: The size of its journal when that was last opened at a digest, or when that was tried.
        self.opened_size = 0
        self._exit: Entry | None = None

    @property
    def timeline(self) -> Timeline:
        return self.reader.timeline

    def warnings(self) -> list[str]:
        """Returns a sentence for each kind of damage to its files."""
        # A notebook's process lives on after its job.
        attempts = self.timeline.state.attempts
        ended = bool(attempts and attempts[-1].end)
        return self.reader.damage(over=ended or self.timeline.liveness.now_ns is None)

    def look_at(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Takes the sizes of all its files, and returns those of the ones that hold records."""
        self.reader.listed = sizes
        records = {}
        for name, size in sizes.items():
            parts = file_names.parse_name(name)
            if parts and parts.behind:
                self.reader.promise(*parts.behind)
            elif not name.endswith(file_names.STACKS):
                records[name] = size
            elif size != self.stacks_size:
                data = self._store.read(name, max(0, size - 4 * _STACKS_BYTES), 4 * _STACKS_BYTES)
                self.stacks = data.decode(errors="replace")
                self.stacks_size = size
        return records

    def entries(self) -> Iterator[Entry]:
        """Reads its records again, as far as the last refresh did."""
        decoder = Decoder(self.timeline.header.offset_ns, self.timeline.job.metadata)
        for name, size in self.reader.files.items():
            for batch in read_batches(self._store, name, size):
                yield from decoder.entries(batch)
        for batch in self.reader.unsaved:
            yield from decoder.entries(batch)
        if self._exit:
            yield self._exit

    def note_fatal_signal(self) -> None:
        """Makes an entry of the stacks that a dead process left."""
        if self._exit or not self.stacks:
            return
        _, fatal, words = self.stacks.rpartition("Fatal Python error: ")
        details = {"stacks": clip(fatal + words, _STACKS_BYTES) if fatal else self.stacks}
        if signal := fatal and _FATAL.get(words.partition("\n")[0]):
            details["signal"] = signal
        timeline = self.timeline
        when = timeline.last_seen_ns
        if timeline.open_attempt:
            timeline.add_note(Event.EXIT, when, details)
            self._exit = Entry(
                event=Event.EXIT,
                time_ns=when + timeline.header.offset_ns,
                details=details,
                metadata=timeline.job.metadata,
            )


class Unread(NamedTuple):
    """What is left to read of one process."""

    reader: ProcessReader
    #: The sizes of its journal and tails.
    files: dict[str, int]
    use_digest: bool

    def read(self, location: str, progress: Callable[[int], object]) -> None:
        """Reads it, calling `progress` with each number of bytes that is done."""
        if self.use_digest and (skipped := self.reader.skip_to_digest(self.files, location)):
            progress(skipped)
        self.reader.read(self.files, progress)


#: Reads some of the processes elsewhere, and yields their indexes with readers to go on with.
ReadElsewhere = Callable[[Store, Sequence[Unread]], Iterator[tuple[int, ProcessReader]]]


class Processes:
    """Follows a run's directory. Each refresh reads only what is new."""

    def __init__(
        self,
        store: Store,
        *,
        prefix: str = "",
        ring_dirs: Sequence[str] = (),
        bounded: bool = False,
        use_digests: bool = False,
        reopens: bool = False,
        read_elsewhere: ReadElsewhere | None = None,
    ) -> None:
        """Reads nothing yet.

        Args:
            store: The run's directory.
            prefix: Only the files whose names begin with it are read.
            ring_dirs: Where to look for rings, in place of the usual directories.
            bounded: Whether the timelines forget the detail of old steps.
            use_digests: Whether a large run's journals are opened at their digests. A timeline
                may then raise `UnusableDigestError`, and the next refresh reads its journal whole.
            reopens: Whether any journal is opened at its digest after each `REOPEN_BYTES`.
            read_elsewhere: Is offered the processes of which nothing has been read yet.
        """
        self._use_digests = use_digests
        self._reopens = reopens
        self._read_elsewhere = read_elsewhere
        #: The stems of the processes whose digests have proved unusable.
        self._read_whole: set[str] = set()
        self.store = store
        self._prefix = prefix
        self._bounded = bounded
        self._ring_dirs = {*ring_dirs} or {
            Config.ring_dir,
            os.environ.get("RECORDERS_RING_DIR", ""),
        }
        self._processes: dict[str, Process] = {}

    def refresh(
        self, progress: Callable[[int, int], object] | None = None, skip: str = ""
    ) -> list[Process]:
        """Reads what is new, and returns all processes.

        Args:
            progress: Is called with the bytes read and the bytes to read.
            skip: The id of a process to leave out.
        """
        rings = self._rings()
        self._read(progress, skip)
        clock = host.clock()
        headers = [process.timeline.header for process in self._processes.values()]
        if elsewhere := {h.ring_dir for h in headers if h.clock == clock} - self._ring_dirs - {""}:
            self._ring_dirs |= elsewhere
            rings = self._rings()
            self._read(None, skip)
        for stem, found in rings.items():
            if stem.startswith(self._prefix) and found.header.id != skip:
                self._process(stem + file_names.JOURNAL).reader.set_header(found.header)
        for stem, process in self._processes.items():
            self._observe(process, rings.get(stem), clock)
        return list(self._processes.values())

    @cached_property
    def _location(self) -> str:
        return self.store.location

    def _rings(self) -> dict[str, ring_recovery.FoundRing]:
        rings = ring_recovery.rings_of(self.store, self._ring_dirs)
        return {file_names.stem_of(found.header): found for found in rings}

    def _process(self, name: str) -> Process:
        parts = file_names.parse_name(name)
        assert parts
        if parts.stem not in self._processes:
            run = last_part(self._location)
            reader = ProcessReader(self.store, name, run, bounded=self._bounded)
            self._processes[parts.stem] = Process(self.store, reader)
        return self._processes[parts.stem]

    def _read(self, progress: Callable[[int, int], object] | None, skip: str) -> None:
        files: dict[Process, dict[str, int]] = {}
        listed: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for name, size in sorted(self.store.files(self._prefix).items()):
            parts = file_names.parse_name(name)
            if parts and parts.process_id != skip and (size or parts.behind):
                listed[parts.stem][name] = size
        for stem, process in list(self._processes.items()):
            if process.reader.outdated(listed.get(stem, {})):
                del self._processes[stem]
            if process.reader.has_unusable_digest:
                self._read_whole.add(stem)
        is_large = sum(sum(sizes.values()) for sizes in listed.values()) > LARGE_RUN_BYTES
        digested = set()
        for stem, sizes in listed.items():
            process = self._process(stem + file_names.JOURNAL)
            if self._reopens and stem not in self._read_whole:
                self._reopen(process, stem + file_names.JOURNAL, sizes)
            files[process] = process.look_at(sizes)
            if self._use_digests and is_large and stem not in self._read_whole:
                digested.add(process)
        done = 0
        total = sum(sum(f.values()) - sum(p.reader.files.values()) for p, f in files.items())

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            if progress:
                progress(min(done, total), total)

        def unread(process: Process) -> Unread:
            return Unread(process.reader, files[process], process in digested)

        def read(process: Process) -> None:
            unread(process).read(self._location, advance)

        if self._read_elsewhere:
            new = [process for process in files if not process.reader.files]
            for index, reader in self._read_elsewhere(self.store, list(map(unread, new))):
                new[index].reader = reader
                advance(sum(files.pop(new[index]).values()))
        if is_url(self.store.location) and not self._bounded:
            from concurrent.futures import ThreadPoolExecutor

            # Each request waits on the network for far longer than its answer takes to parse.
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                list(pool.map(read, files))
        else:
            for process in files:
                read(process)

    def _reopen(self, process: Process, name: str, sizes: Mapping[str, int]) -> None:
        """Gives the process a reader that begins at its last digest, if that is due."""
        size = sizes.get(name, 0)
        if size - process.opened_size < REOPEN_BYTES:
            return
        process.opened_size = size
        old = process.reader
        # A new reader would not know of damage, or of an end that is in no journal.
        if old.files and (old.has_damage or old.timeline.now is None):
            return
        reader = ProcessReader(self.store, name, last_part(self._location))
        if reader.skip_to_digest(sizes, self._location):
            process.reader = reader

    def _observe(self, process: Process, found: ring_recovery.FoundRing | None, clock: str) -> None:
        """Tells the process's timeline whether it still runs."""
        header = process.timeline.header
        is_here = found is not None or (bool(clock) and header.clock == clock)
        state = host.process_state(header.job.pid, header.birth) if is_here else None
        if found:
            liveness = _liveness_from_ring(process, found, state)
        elif process.reader.has_tail or state == "dead":
            liveness = Liveness()
        else:
            liveness = _liveness_from_journal(process, state, is_here=is_here)
        is_over = liveness.now_ns is None
        if is_over:
            process.reader.close()
        process.timeline.observe(
            replace(
                liveness,
                is_suspended=state == "stopped",
                is_recovered=found is not None or process.reader.has_tail,
                stacks=process.stacks,
            )
        )
        if is_over:
            process.note_fatal_signal()


def _liveness_from_ring(
    process: Process, found: ring_recovery.FoundRing, state: str | None
) -> Liveness:
    """Feeds the process what its ring holds beyond its journal, and returns its liveness."""
    now_ns = time.monotonic_ns()
    sequence = process.timeline.state.next
    batch = found.read(sequence)
    # What a live process has drained and not yet written is not lost: wait for it.
    is_current = batch.first == sequence
    if batch.records and (is_current or not found.live):
        process.reader.feed(batch)
    # A child that was forked outside Python may hold the lock after its parent's death.
    is_running = found.live and state != "dead"
    return Liveness(now_ns=now_ns if is_running else None, is_current=is_current)


def _liveness_from_journal(process: Process, state: str | None, *, is_here: bool) -> Liveness:
    """Returns the liveness of a process whose ring cannot be seen. A long silence means death."""
    timeline = process.timeline
    header = timeline.header
    now_ns = time.monotonic_ns()
    if not is_here:
        shift_ns = timeline.state.status.get("clock_shift_ns")
        now_ns = time.time_ns() - header.offset_ns - (shift_ns if isinstance(shift_ns, int) else 0)
    last_seen_ns = max(timeline.last_seen_ns, process.reader.promised[1], header.start_ns)
    is_running = state is not None or abs(now_ns - last_seen_ns) < header.silence_seconds * 1e9
    return Liveness(
        now_ns=now_ns if is_running else None,
        is_current=state == "stopped" and not process.reader.missing,
    )
