"""Works out how a journal reads once its old events are dropped. Nothing here writes.

Events go a stretch at a time: all the batches between two rollups. A frame of the same length takes
their place, and compresses to almost nothing, so every offset that a reader or a digest holds stays
right. A stretch with damage or with a frame of another kind is kept.
"""

from __future__ import annotations

import contextlib
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from recorders._encoding import CODE_MASK, FILLER, LENGTH, RECORD, VALUE, Batch
from recorders.analysis.timeline.dropped import DroppedRecords
from recorders.analysis.timeline.rollup import Rollup
from recorders.analysis.timeline.state import REVISION, restore
from recorders.analysis.timeline.timeline import Timeline
from recorders.journal import dropped, format
from recorders.journal.compacted.container import Read, read_pieces
from recorders.journal.compacted.trends import SampleReader, TimedSample, thin

#: A process's trends have about this many points, and at least one for each stretch.
_TREND_POINTS = 200
#: Trends are thinned further until they take no more than this share of their stretch.
_MAX_TREND_SHARE = 1 / 32
#: Where a rollup's payload has the checksum of its stretch.
_COVERED = slice(4, 8)
_CODE_BYTE = 16


@dataclass(kw_only=True)
class _Stretch:
    """The frames from one rollup, or the header, to the end of the next rollup."""

    start: int
    batches: list[Batch] = field(default_factory=list)
    checksum: int = 0
    #: False if it holds anything but batches before the rollup.
    is_plain: bool = True
    earlier_drop: DroppedRecords | None = None


class Replacement(NamedTuple):
    """New content for a range of a journal that ends with a rollup."""

    start: int
    rollup_start: int
    end: int
    #: The JSON of the frame that replaces the batches. If it is empty, they stay, and the rollup's
    #: checksum is spoilt so that readers replay them.
    text: bytes
    #: The frame of a rollup made by today's rules, if the stored one is not that.
    new_rollup: bytes
    events: int
    #: The times of the previous rollup and of this one, on the monotonic clock.
    since_ns: int
    until_ns: int


class DropPlan:
    """The replacements for one journal."""

    def __init__(self, replacements: list[Replacement]) -> None:
        self._replacements = replacements

    @property
    def drops(self) -> list[Replacement]:
        """The replacements that drop events."""
        return [item for item in self._replacements if item.text]

    def keep_between(self, first_ns: int, last_ns: int) -> None:
        """Keep after all the stretches that touch a period on the monotonic clock."""
        start = bisect_left(self._replacements, first_ns, key=attrgetter("until_ns"))
        end = bisect_right(self._replacements, last_ns, key=attrgetter("since_ns"))
        touched = self._replacements[start:end]
        self._replacements[start:end] = [
            item._replace(text=b"") for item in touched if item.new_rollup
        ]

    def edit(self, read: Read) -> Read:
        """Return a reader of the journal as it will be, given one of the journal as it is."""
        replacements = self._replacements if self.drops else []

        def read_edited(offset: int, size: int) -> bytes:
            data = bytearray(read(offset, size))
            first = bisect_right(replacements, offset, key=attrgetter("end"))
            for item in replacements[first:]:
                if item.start >= offset + len(data):
                    break
                new = _new_bytes(item, read)
                start = max(item.end - len(new), offset)
                end = min(item.end, offset + len(data))
                if start < end:
                    skipped = start - (item.end - len(new))
                    data[start - offset : end - offset] = new[skipped : skipped + end - start]
            return bytes(data)

        return read_edited


def _new_bytes(item: Replacement, read: Read) -> bytes:
    """Return the bytes with which the range will end."""
    is_new = item.text and item.new_rollup
    rollup = item.new_rollup if is_new else read(item.rollup_start, item.end - item.rollup_start)
    frame = format.frame_at(rollup, 0)
    if frame is None:
        raise OSError("it changed while it was read")
    front = b""
    if item.text:
        front = dropped.encode_frame(item.text, item.end - item.start - len(rollup))
    payload = bytearray(frame.payload)
    payload[_COVERED] = zlib.crc32(front).to_bytes(4, "little")
    return front + format.frame(format.ROLLUP, bytes(payload))


def plan_drop(read: Read, size: int, timeline: Timeline, before_ns: int) -> DropPlan:
    """Return the plan that drops every stretch which ends before a time.

    Args:
        read: Reads the journal.
        size: Its size.
        timeline: The process, read to its end.
        before_ns: A time on its monotonic clock.
    """
    # The stored rollups may be of an earlier release, or count on records that were damaged since.
    replayed = Timeline(timeline.header, bounded=True)
    samples = SampleReader(timeline)
    spacing_ns = max(1, (timeline.last_seen_ns - timeline.header.start_ns) // _TREND_POINTS)
    replacements = []
    for stretch, rollup_start, frame in _stretches(read, size):
        if earlier := stretch.earlier_drop:
            samples.read(dropped.gap_batches(earlier))
            samples.move_to(earlier.totals.time, earlier.next_step_index)
            if not _adopt(replayed, frame):
                break
            continue
        since_ns = replayed.state.last
        for batch in stretch.batches:
            replayed.feed(batch)
        if replayed.last_seen_ns >= before_ns:
            break
        rollup = replayed.roll_up()
        steps, values = samples.read(stretch.batches) if timeline.job.leader else ([], {})
        is_current = _is_current(frame, stretch, rollup)
        new_rollup = b"" if is_current else format.encode_rollup(rollup, 0)
        end = rollup_start + frame.end - frame.start
        content = DroppedRecords(
            first=rollup.before[0],
            next=rollup.after[0],
            events=sum(map(_count_events, stretch.batches)),
            totals=rollup.mark,
            next_step_index=samples.next_step_index,
            names={key: name for batch in stretch.batches for key, name in batch.names.items()},
            step_trend=[],
            value_trends={},
        )
        room = (end - len(new_rollup) if new_rollup else rollup_start) - stretch.start
        text = _text_with_trends(content, steps, values, spacing_ns, room)
        can_drop = stretch.is_plain and content.events and (is_current or new_rollup)
        if not (can_drop and dropped.can_fill(text, room)):
            text = b""
        if text or not is_current:
            replacement = Replacement(
                start=stretch.start,
                rollup_start=rollup_start,
                end=end,
                text=text,
                new_rollup=new_rollup,
                events=content.events,
                since_ns=since_ns,
                until_ns=rollup.mark.time,
            )
            replacements.append(replacement)
    return DropPlan(replacements)


def _stretches(read: Read, size: int) -> Iterator[tuple[_Stretch, int, format.Frame]]:
    """Yield each stretch, with the offset and the frame of its rollup."""
    stretch = _Stretch(start=0)
    for offset, frame, piece in read_pieces(read, size):
        kind = frame.kind if frame else None
        if frame and kind == format.ROLLUP and len(frame.payload) >= _COVERED.stop:
            yield stretch, offset, frame
            stretch = _Stretch(start=offset + len(piece))
        elif kind == format.HEADER and not offset:
            stretch = _Stretch(start=len(piece))
        else:
            stretch.checksum = zlib.crc32(piece, stretch.checksum)
            try:
                if frame and kind == format.DROPPED:
                    stretch.earlier_drop = dropped.decode(frame.payload)
                elif frame and kind == format.BATCH:
                    stretch.batches.append(format.decode_batch(frame.payload))
                else:
                    stretch.is_plain = False
            except ValueError:
                stretch.is_plain = False


def _adopt(timeline: Timeline, frame: format.Frame) -> bool:
    """Carry a timeline over a stretch that was dropped before, or return False."""
    with contextlib.suppress(ValueError):
        rollup = format.decode_rollup(frame.payload)[0]
        if rollup.before == timeline.reached:
            state = dropped.kept_state(rollup, is_leader=timeline.job.leader, where="this journal")
            timeline.adopt([(rollup, lambda: (b"", ()))], state)
            return True
    return False


def _is_current(frame: format.Frame, stretch: _Stretch, replayed: Rollup) -> bool:
    """Return whether today's rules made a stored rollup, from the records that are still there."""
    try:
        stored, covered = format.decode_rollup(frame.payload)
        revision = restore(stored.state, migrate=False).revision
    except ValueError:
        return False
    is_same = (stored.before, stored.after) == (replayed.before, replayed.after)
    return is_same and revision == REVISION and covered == stretch.checksum


def _count_events(batch: Batch) -> int:
    codes = batch.records[_CODE_BYTE :: RECORD.size]
    return sum(code & CODE_MASK not in (FILLER, VALUE, LENGTH) for code in codes)


def _text_with_trends(
    content: DroppedRecords,
    steps: list[TimedSample],
    values: dict[str, list[TimedSample]],
    spacing_ns: int,
    room: int,
) -> bytes:
    all_samples = [samples for samples in (steps, *values.values()) if samples]
    longest_ns = max((samples[-1][0] - samples[0][0] for samples in all_samples), default=0)
    while True:
        trends = {name: thin(samples, spacing_ns) for name, samples in values.items()}
        thinned = replace(content, step_trend=thin(steps, spacing_ns), value_trends=trends)
        text = dropped.encode_text(thinned)
        if len(text) <= room * _MAX_TREND_SHARE or spacing_ns > longest_ns:
            return text
        spacing_ns *= 2
