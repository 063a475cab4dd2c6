"""Reads one process's files into a timeline. Each call reads only what is new."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

from recorders._encoding import NO_STEP, RECORD, Batch
from recorders.analysis.timeline.digested import DigestedTimeline
from recorders.analysis.timeline.dropped import DroppedRecords
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.rollup import Replay, Rollup
from recorders.analysis.timeline.state import restore, snapshot
from recorders.analysis.timeline.timeline import Timeline
from recorders.events import Event
from recorders.journal import dropped, file_names, format, validate
from recorders.journal.format import Frame
from recorders.journal.history import StoredHistory, batches_in, open_at_digest, replay_range
from recorders.journal.stores.base import Store

__all__ = ["ProcessReader", "Scanner", "batches_in", "read_batches", "read_frames"]

_CHUNK = 4 << 20
_NAMED_DAMAGE = 5


class Scanner:
    """Hands out a growing file piece by piece, keeping what could not be used yet."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = name
        #: The bytes read and not yet used, and where in the file they begin.
        self.data = b""
        self.offset = 0

    def pieces(self, size: int) -> Iterator[bool]:
        """Reads on up to `size`. After each piece, says if it was the last."""
        while (wanted := size - self.offset - len(self.data)) > 0:
            piece = self.store.read(self.name, self.offset + len(self.data), min(wanted, _CHUNK))
            self.data += piece
            yield len(piece) == wanted or not piece
            if not piece:
                return
            # No frame is this long, so the front is damage and need not be kept.
            self.use(max(0, len(self.data) - format.MAX_PAYLOAD - _CHUNK))

    def use(self, length: int) -> None:
        """Drops that many bytes from the front."""
        self.data = self.data[length:]
        self.offset += length


def read_batches(store: Store, name: str, size: int) -> Iterator[Batch]:
    """Yields every intact batch of a file."""
    return batches_in(read_frames(store, name, size))


def read_frames(store: Store, name: str, size: int) -> Iterator[Frame]:
    """Yields every intact frame of a file."""
    scanner = Scanner(store, name)
    for _ in scanner.pieces(size):
        frames = list(format.frames(scanner.data))
        scanner.use(frames[-1].end if frames else 0)
        yield from frames


class ProcessReader:
    """One process's journal, and the tails that others wrote for it after its death."""

    def __init__(self, store: Store, name: str, run: str, *, bounded: bool = False) -> None:
        self._store = store
        self._bounded = bounded
        self._name = name
        self._run = run
        #: What lies before the digest, if reading began at one.
        self._history: StoredHistory | None = None
        #: Sizes by name, as last read: the journal, then the tails in order.
        self.files: dict[str, int] = {}
        #: Batches that are in no file: the ring of a live process, or one that could not be saved.
        self.unsaved: list[Batch] = []
        self._scanners: dict[str, Scanner] = {}
        self._has_header = False
        self._saved = 0
        #: Consecutive batches that have been read and not yet fed.
        self._queued: list[Batch] = []
        #: Where the last intact frame of each file ended, and the ranges that held none.
        self._intact: dict[str, int] = {}
        self._damage: list[tuple[str, int, int]] = []
        #: Where the last rollup or the header began and ended, if the timeline was rolled up there.
        self._anchor: tuple[int, int] | None = None
        self._trust_rollups = True
        #: What the previous frame said, if it stood for dropped records.
        self._dropped: DroppedRecords | None = None
        #: The furthest sequence number and time that the process is known to have reached.
        self.promised = (0, 0)
        self._lost_at_end = 0
        #: The sizes of all its files at the last look, whatever they hold.
        self.listed: Mapping[str, int] = {}

    @cached_property
    def timeline(self) -> Timeline:
        """What has been read. Until a header is found, the file's name stands in for one."""
        return Timeline(file_names.header_from_name(self._name, self._run), bounded=self._bounded)

    @property
    def _has_records(self) -> bool:
        return "timeline" in vars(self) and self.timeline.state.next > 0

    @property
    def has_unusable_digest(self) -> bool:
        """Whether damage was met behind the digest, so that the journal must be read whole."""
        return self._history is not None and self._history.has_failed

    @property
    def has_damage(self) -> bool:
        """Whether any bytes before its last intact frame were skipped."""
        return bool(self._damage)

    @property
    def has_tail(self) -> bool:
        return any(name.endswith(file_names.TAIL) for name in self.files)

    @property
    def missing(self) -> int:
        """How many records are known to follow the last that was read."""
        return self._lost_at_end or max(0, self.promised[0] - self.timeline.state.next)

    def promise(self, sequence: int, time: int) -> None:
        """Notes that the process had reached that sequence number at that time."""
        self.promised = max(self.promised, (sequence, time))

    def close(self) -> None:
        """Turns what is missing at the end into a gap, now that the process is over."""
        if not self._lost_at_end and (missing := self.missing):
            sequence, time = self.promised
            self.feed(Batch(sequence, RECORD.pack(time, NO_STEP, Event.HEARTBEAT.value)))
            self._lost_at_end = missing

    def outdated(self, files: Mapping[str, int]) -> bool:
        """Says whether one of its files was cut or deleted, or a gap may now be filled."""
        if self.has_unusable_digest or (self._lost_at_end and files != self.listed):
            return True
        return any(files.get(name, 0) < scanner.offset for name, scanner in self._scanners.items())

    def skip_to_digest(self, files: Mapping[str, int], location: str) -> int:
        """Begins at the journal's last digest, if it has one and nothing has been read yet.

        Args:
            files: The sizes of the process's journal and tails.
            location: The store's location, for the message about a journal of a later format.

        Returns:
            How many bytes were passed over.
        """
        if self._scanners or self._has_records or self._bounded:
            return 0
        opened = open_at_digest(self._store, self._name, files.get(self._name, 0), location)
        if opened is None:
            return 0
        self.timeline, self._history = opened
        last = self._history.last
        self._has_header = True
        self._anchor = (last.start, last.end)
        self._saved = self.timeline.state.next
        self._intact[self._name] = last.end
        self._scanners[self._name] = Scanner(self._store, self._name)
        self._scanners[self._name].offset = last.end
        return last.end

    def read(self, files: Mapping[str, int], progress: Callable[[int], object]) -> None:
        """Reads on, up to these sizes of the process's journal and tails."""
        is_first = not self.files
        self.files = dict(sorted(files.items(), key=lambda item: _order(item[0])))
        for name, size in self.files.items():
            scanner = self._scanners.setdefault(name, Scanner(self._store, name))
            done = scanner.offset + len(scanner.data)
            for last in scanner.pieces(size):
                progress(scanner.offset + len(scanner.data) - done)
                done = scanner.offset + len(scanner.data)
                self._scan(scanner, last)
            # A network file system may show a file's new length before its content.
            scanner.data = b""
            if is_first and name == self._name:
                self._put_away_end()

    def _put_away_end(self) -> None:
        """Frees the records after a digested journal's last rollup, which can be read again."""
        end = self._intact.get(self._name, 0)
        if not isinstance(self.timeline, DigestedTimeline) or not self._anchor or self._damage:
            return
        if end > self._anchor[1]:
            replay = partial(replay_range, self._store, self._name, self._anchor[0], end)
            self.timeline.put_away(replay)

    def set_header(self, header: Header) -> None:
        """Uses this header, unless one was found already or records have been read."""
        if not self._has_header and not self._has_records:
            self.timeline = Timeline(header, bounded=self._bounded)
            self._has_header = True

    def feed(self, batch: Batch) -> None:
        """Takes records from the process's ring."""
        self.unsaved = [b for b in self.unsaved if b.first + len(b) > self._saved] + [batch]
        self.timeline.feed(batch)

    def damage(self, *, over: bool) -> list[str]:
        """Describes the damage. An unfinished last frame counts only once the process is over."""
        ranges = list(self._damage)
        if over:
            ends = ((name, self._intact.get(name, 0), size) for name, size in self.files.items())
            ranges += [end for end in ends if end[1] < end[2]]
        found = [
            f"{name} is damaged or cut at offset {start}: {end - start} byte(s) were skipped, and "
            "every intact record was read."
            for name, start, end in ranges[:_NAMED_DAMAGE]
        ]
        if len(ranges) > _NAMED_DAMAGE:
            found.append(
                f"{ranges[-1][0]} is damaged in {len(ranges) - _NAMED_DAMAGE} more place(s)."
            )
        if found and not self._has_header:
            found.append(
                f"{ranges[0][0]} has lost its header: host, metadata and limits are unknown."
            )
        if self.missing:
            found.append(
                f"The journal of rank {self.timeline.job.rank} lacks its last {self.missing} "
                "event(s), which could not be written or are damaged, so "
                + ("how it ended is not known." if over else "what it does now is not known.")
            )
        return found

    def _scan(self, scanner: Scanner, last: bool) -> None:
        data = scanner.data
        position = 0
        while True:
            if (
                self._trust_rollups
                and self._anchor
                and self._anchor[1] == scanner.offset + position
            ):
                position = self._adopt(scanner, position)
                waiting = len(data) - position < _CHUNK and not last
                if waiting and not format.next_frame(data, position, format.ROLLUP):
                    break
            frame = format.next_frame(data, position)
            if frame is None:
                break
            position = frame.end
            self._take(scanner, frame)
        self._feed_queued()
        scanner.use(position)

    def _queue(self, batch: Batch) -> None:
        """Holds a batch back to be fed with the next ones, since each feeding has a fixed cost."""
        if self._queued:
            last = self._queued[-1]
            if batch.names or last.late or batch.first != last.first + len(last):
                self._feed_queued()
        self._queued.append(batch)

    def _feed_queued(self) -> None:
        batches = self._queued
        if not batches:
            return
        self._queued = []
        notes = {number: note for batch in batches for number, note in batch.notes.items()}
        if len(batches) > 1 and len(notes) == sum(len(batch.notes) for batch in batches):
            records = b"".join([batch.records for batch in batches])
            batches = [Batch(batches[0].first, records, batches[0].names, notes, batches[-1].late)]
        for batch in batches:
            self.timeline.feed(batch)

    def _adopt(self, scanner: Scanner, start: int) -> int:
        """Skips the frames that rollups vouch for, and returns where that ends."""
        assert self._anchor
        data = scanner.data
        position = start
        anchor = self._anchor
        reached = self.timeline.reached
        rollups: list[tuple[Rollup, Replay]] = []
        rows = self.timeline.step_count
        try:
            while frame := format.next_frame(data, position, format.ROLLUP):
                rollup, covered = format.decode_rollup(frame.payload)
                if rollup.before != reached:
                    break
                if covered != zlib.crc32(memoryview(data)[position : frame.start]):
                    break
                here = (scanner.offset + frame.start, scanner.offset + frame.end)
                rows += len(rollup.owns)
                if rollup.mark.rows != rows:
                    raise ValueError("its steps do not add up")
                rollups.append(
                    (rollup, partial(replay_range, self._store, scanner.name, anchor[0], here[0]))
                )
                position = frame.end
                anchor = here
                reached = rollup.after
            if rollups:
                state = restore(rollups[-1][0].state, is_leader=self.timeline.job.leader)
                validate.state(state, rollups[-1][0])
                self.timeline.adopt(rollups, state)
        except ValueError:
            self._trust_rollups = False
            return start
        if rollups:
            self._anchor_at(*anchor, rollups[-1][0])
            self._saved = reached[0]
            self._intact[scanner.name] = anchor[1]
        return position

    def _take(self, scanner: Scanner, frame: Frame) -> None:
        name = scanner.name
        start = scanner.offset + frame.start
        end = scanner.offset + frame.end
        try:
            if frame.kind == format.BATCH:
                batch = format.decode_batch(frame.payload)
            elif frame.kind == format.HEADER:
                header = format.decode_header(frame.payload, f"{self._store.location}/{name}")
        except ValueError:
            return
        if (intact := self._intact.get(name, 0)) < start:
            self._damage.append((name, intact, start))
        self._intact[name] = end
        journal = name.endswith(file_names.JOURNAL)
        gone = self._dropped
        if frame.kind == format.BATCH and self._anchor and self._trust_rollups:
            self._dropped = None
            self._saved = max(self._saved, batch.first + len(batch))
            self._queue(batch)
            return
        self._feed_queued()
        self._dropped = next(dropped.dropped_in([frame]), None)
        if frame.kind == format.BATCH:
            self._saved = max(self._saved, batch.first + len(batch))
            self.timeline.feed(batch)
            # With no usable rollups to follow, memory would grow.
            if not (self._anchor and self._trust_rollups) and self.timeline.due:
                self.timeline.roll_up()
        elif frame.kind == format.HEADER:
            self.set_header(header)
            if journal and not self.timeline.state.next and not self._anchor:
                self._anchor = (start, end)
        elif frame.kind == format.ROLLUP and journal:
            is_adopted = gone is not None and self._adopt_kept(gone, name, frame, start)
            if not is_adopted:
                self._roll_up_at(name, frame, start, end)

    def _adopt_kept(self, gone: DroppedRecords, name: str, frame: Frame, start: int) -> bool:
        """Takes the rollup of dropped records, even if others are not trusted. Says if it could."""
        try:
            rollup = format.decode_rollup(frame.payload)[0]
            timeline = self.timeline
            if (rollup.before, rollup.first_index) != (timeline.reached, timeline.step_count):
                raise ValueError("what came before it is damaged")
            where = f"{self._store.location}/{name}"
            state = dropped.kept_state(rollup, is_leader=timeline.job.leader, where=where)
            replay = partial(dropped.replay, snapshot(timeline.state), gone)
            timeline.adopt([(rollup, replay)], state)
        except ValueError:
            # The records then count as lost, and the later ones may use their names.
            self.timeline.feed(Batch(0, b"", gone.names))
            return False
        self._saved = rollup.after[0]
        self._anchor_at(start, start + frame.end - frame.start, rollup)
        return True

    def _roll_up_at(self, name: str, frame: Frame, start: int, end: int) -> None:
        """Rolls up where the writer did, so that later rollups can be used if both agree."""
        try:
            rollup = format.decode_rollup(frame.payload)[0]
            agreed = rollup.after == self.timeline.reached
            self.promise(rollup.after[0], rollup.mark.time)
        except ValueError:
            agreed = False
        if agreed and self._anchor and not self._bounded:
            self.timeline.roll_up(partial(replay_range, self._store, name, self._anchor[0], start))
        else:
            self.timeline.roll_up()
        self._anchor = None
        if agreed:
            self._anchor_at(start, end, rollup)

    def _anchor_at(self, start: int, end: int, rollup: Rollup) -> None:
        """Notes that the timeline has just been rolled up as far as the rollup that lies there."""
        self._anchor = (start, end)
        if self._history and isinstance(self.timeline, DigestedTimeline) and not self._damage:
            self._history.extend(start, end, rollup)
            self.timeline.note_history_extended()


def _order(name: str) -> int:
    """Sorts a process's journal before its tails, and those by their first record."""
    parsed = file_names.parse_name(name)
    return -1 if parsed is None or parsed.first_sequence is None else parsed.first_sequence
