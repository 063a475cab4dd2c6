"""Opens a journal at its last digest, and reads the part before that on demand."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from recorders._encoding import Batch
from recorders.analysis.timeline.digested import DigestedTimeline, Key
from recorders.analysis.timeline.rollup import Note, Replay, Rollup
from recorders.analysis.timeline.state import State, Totals, restore, snapshot
from recorders.errors import JournalError
from recorders.journal import digest, dropped, format, validate
from recorders.journal.format import Frame
from recorders.journal.stores.base import Store

#: The sizes of the reads that are tried in turn, at a journal's start and at its end.
_HEAD_BYTES = (4 << 10, 256 << 10)
_END_BYTES = (24 << 10, 128 << 10, 512 << 10, 2 << 20, 8 << 20, 32 << 20)
#: A search for a rollup ends within this many bytes of it, and it is the size of the first read.
_NEAR_BYTES = 128 << 10
_MAX_READ_BYTES = 1 << 20
_GUESSES = 4


class UnusableDigestError(JournalError):
    """The part of a journal that its digest stands for is damaged. It must be read whole."""


def batches_in(frames: Iterable[Frame]) -> Iterator[Batch]:
    """Yield the batches among those frames that can be read, with a gap for dropped ones."""
    for frame in frames:
        if frame.kind == format.BATCH:
            try:
                yield format.decode_batch(frame.payload)
            except ValueError:
                continue
        elif frame.kind == format.DROPPED:
            for records in dropped.dropped_in([frame]):
                yield from dropped.gap_batches(records)


def replay_range(store: Store, name: str, start: int, end: int) -> tuple[bytes, Iterable[Batch]]:
    """Return the state and batches of a range that begins with a rollup or the header."""
    frames = list(format.frames(store.read(name, start, end - start)))
    gone = next(dropped.dropped_in(frames), None)
    batches: Iterable[Batch] = gone or batches_in(frames)
    if frames and frames[0].kind == format.ROLLUP:
        with contextlib.suppress(ValueError):
            rollup = format.decode_rollup(frames[0].payload)[0]
            validate.state(restore(rollup.state, migrate=False), rollup)
            return rollup.state, batches
    return snapshot(State()), batches


class _Anchor(NamedTuple):
    """A rollup or the header: where its frame lies, and what had been reached there."""

    start: int
    end: int
    reached: tuple[int, int]
    totals: Totals


class StoredHistory:
    """The rollups between a journal's header and the end of a later rollup."""

    __slots__ = ("_first", "_name", "_store", "has_failed", "last")

    def __init__(self, store: Store, name: str, first: _Anchor, last: _Anchor) -> None:
        self._store = store
        self._name = name
        self._first = first
        self.last = last
        #: Set once it has raised `UnusableDigestError`.
        self.has_failed = False

    def extend(self, start: int, end: int, rollup: Rollup) -> None:
        """Take in everything up to a later rollup, whose frame lies there."""
        self.last = _Anchor(start, end, rollup.after, rollup.mark)

    def rollups(self, key: Key, above: int) -> Iterator[tuple[Rollup, Replay]]:
        """Yield the rollups in order, from the first whose totals have a key above that value.

        Raises:
            UnusableDigestError: What is read on the way is damaged or gone.
        """
        try:
            for rollup, replay in self._after(self._seek(key, above)):
                if getattr(rollup.mark, key) > above:
                    yield rollup, replay
        except (ValueError, OSError) as error:
            self.has_failed = True
            raise UnusableDigestError(
                f"Cannot read all of {self._store.location}/{self._name}: {error}. Try again "
                "with --read-all, which skips damage."
            ) from error

    def _seek(self, key: Key, value: int) -> _Anchor:
        """Return a late place before which no rollup has a key above the value."""
        low = self._first
        high_offset = self.last.start
        high_value = getattr(self.last.totals, key)
        for tries in itertools.count():
            low_value = getattr(low.totals, key)
            room = high_offset - low.end
            if value < low_value or room <= 2 * _NEAR_BYTES:
                break
            # A journal grows about evenly. If this one did not, the range is halved instead.
            share = min(1, (value - low_value) / max(1, high_value - low_value))
            ahead = int(share * room) - 2 * _NEAR_BYTES if tries < _GUESSES else room // 2
            offset = low.end + max(ahead, 2 * _NEAR_BYTES if tries < _GUESSES else 0)
            probe = self._first_after(offset)
            if probe and getattr(probe.totals, key) <= value:
                low = probe
            else:
                high_offset = offset
                high_value = getattr(probe.totals, key) if probe else high_value
        return low

    def _first_after(self, offset: int) -> _Anchor | None:
        """Return the first rollup that lies near after an offset."""
        for length in (_NEAR_BYTES, 8 * _NEAR_BYTES):
            data = self._store.read(self._name, offset, min(length, self.last.end - offset))
            if frame := format.next_frame(data, 0, format.ROLLUP):
                rollup = format.decode_rollup(frame.payload)[0]
                return _Anchor(offset + frame.start, offset + frame.end, rollup.after, rollup.mark)
        return None

    def _after(self, anchor: _Anchor) -> Iterator[tuple[Rollup, Replay]]:
        data = b""
        length = 2 * _NEAR_BYTES
        end = self.last.end
        while anchor.end < end:
            offset = anchor.end
            wanted = min(length, end - offset - len(data))
            piece = self._store.read(self._name, offset + len(data), wanted) if wanted else b""
            if not piece or len(data) > 2 * format.MAX_PAYLOAD:
                raise ValueError("a rollup is missing")
            data += piece
            length = min(2 * length, _MAX_READ_BYTES)
            position = 0
            while frame := format.next_frame(data, position, format.ROLLUP):
                rollup, covered = format.decode_rollup(frame.payload)
                is_next = (rollup.before, rollup.first_index) == (
                    anchor.reached,
                    anchor.totals.rows,
                )
                if not is_next or covered != zlib.crc32(memoryview(data)[position : frame.start]):
                    raise ValueError("it is damaged")
                start = offset + frame.start
                yield rollup, partial(replay_range, self._store, self._name, anchor.start, start)
                anchor = _Anchor(start, offset + frame.end, rollup.after, rollup.mark)
                position = frame.end
            data = data[position:]


def open_at_digest(
    store: Store, name: str, size: int, location: str
) -> tuple[DigestedTimeline, StoredHistory] | None:
    """Return a timeline that has reached a journal's last digest, or None if none can be used.

    Args:
        store: The run's directory.
        name: The journal's name.
        size: Its size.
        location: The store's location, for the message about a journal of a later format.
    """
    if size < digest.LEAST_JOURNAL_BYTES:
        return None
    try:
        return _open(store, name, size, location)
    except (ValueError, UnusableDigestError):
        return None


def _open(
    store: Store, name: str, size: int, location: str
) -> tuple[DigestedTimeline, StoredHistory]:
    heads = (format.frame_at(store.read(name, 0, length), 0) for length in _HEAD_BYTES)
    head = next(filter(None, heads), None)
    if head is None or head.kind != format.HEADER:
        raise ValueError("no header")
    header = format.decode_header(head.payload, f"{location}/{name}")
    last, rollup, trailer = _last_digest(store, name, size)
    state = restore(rollup.state, is_leader=header.job.leader)
    validate.state(state, rollup)
    stored = digest.decode(trailer, state, rollup.mark.rows)
    if last.start != head.end + stored.offset:
        raise ValueError("frames were lost or repeated")
    if header.job.leader != (stored.digest.pace is not None):
        raise ValueError("the digest is another process's")
    notes: list[Note] = []
    for offset, length in stored.noted:
        noted = format.frame_at(store.read(name, head.end + offset, length), 0)
        if noted is None or noted.kind != format.ROLLUP:
            raise ValueError("a rollup with notes is damaged")
        notes += format.decode_rollup(noted.payload)[0].notes
    first = _Anchor(0, head.end, (0, 0), Totals(header.start_ns, 0, {}))
    history = StoredHistory(store, name, first, last)
    timeline = DigestedTimeline(
        header,
        history,
        digest=stored.digest,
        rollup=rollup,
        state=state,
        notes=[*notes, *rollup.notes],
    )
    return timeline, history


def _last_digest(store: Store, name: str, size: int) -> tuple[_Anchor, Rollup, bytes]:
    """Return the last rollup that has a digest, with its place and the digest's bytes."""
    data = b""
    for length in _END_BYTES:
        offset = max(0, size - length)
        piece = store.read(name, offset, size - len(data) - offset)
        if len(piece) != size - len(data) - offset:
            break
        data = piece + data
        position = len(piece) + len(format.ROLLUP) - 1
        while (position := data.rfind(format.ROLLUP, 0, position)) >= 0:
            frame = format.frame_at(data, position)
            if frame is None:
                continue
            rollup, _, trailer = format.decode_rollup_and_trailer(frame.payload)
            if not trailer:
                raise ValueError("no digest was written")
            if trailer != digest.ELSEWHERE:
                anchor = _Anchor(offset + position, offset + frame.end, rollup.after, rollup.mark)
                return anchor, rollup, trailer
        if not offset:
            break
    raise ValueError("no digest is near the end")
