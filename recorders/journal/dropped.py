"""The frame that takes the place of dropped batches, and the rollup that follows it.

Any other rollup is a cache. This one is all that is left of its records, so it is part of the
format: every later release must read it, by the rules under which it was made if need be.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any

from recorders._encoding import NOTED, RECORD, Batch
from recorders.analysis.timeline.dropped import DroppedRecords, Sample, TrendPoint
from recorders.analysis.timeline.rollup import Rollup
from recorders.analysis.timeline.state import REVISION, State, Totals, restore
from recorders.errors import JournalError
from recorders.events import Entry, Event
from recorders.journal import format, validate
from recorders.journal.annotations import matches

_FRAME_FRONT_BYTES = 16


def encode_text(dropped: DroppedRecords) -> bytes:
    """Return the JSON with which the frame's payload begins."""
    content = {item.name: getattr(dropped, item.name) for item in fields(dropped)}
    return json.dumps(content, separators=(",", ":")).encode()


def can_fill(text: bytes, length: int) -> bool:
    """Return whether a frame of that length can hold the text."""
    return len(text) <= length - _FRAME_FRONT_BYTES <= format.MAX_PAYLOAD


def encode_frame(text: bytes, length: int) -> bytes:
    """Return a frame of that length, so that no offset in the journal changes."""
    return format.frame(format.DROPPED, text.ljust(length - _FRAME_FRONT_BYTES, b"\0"))


def decode(payload: bytes) -> DroppedRecords:
    """Read a frame's payload. Raises ValueError if it is malformed."""
    try:
        content = json.loads(payload.partition(b"\0")[0])
        dropped = DroppedRecords(
            **{item.name: content[item.name] for item in fields(DroppedRecords)}
        )
        counts = [dropped.first, dropped.next, dropped.events, dropped.next_step_index]
        totals = Totals(*dropped.totals)
        if not (matches(counts, list[int]) and matches(totals, Totals) and min(counts) >= 0):
            raise ValueError("bad counts")
        return replace(
            dropped,
            totals=totals,
            names=validate.names(dropped.names),
            step_trend=_trend(dropped.step_trend),
            value_trends={name: _trend(trend) for name, trend in dropped.value_trends.items()},
        )
    except (TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError("not a frame of dropped records") from error


def _trend(points: Any) -> list[TrendPoint]:
    def sample(value: Any, step: Any) -> Sample:
        return float(value), None if step is None else int(step)

    return [
        (int(mono_ns), int(count), sample(*low), sample(*median), sample(*high))
        for mono_ns, count, low, median, high in points
    ]


def gap_batches(dropped: DroppedRecords) -> list[Batch]:
    """Return batches that decode to one `GAP` in the place of the dropped events."""
    gap = RECORD.pack(dropped.totals.time, 0, NOTED | Event.GAP.value)
    notes = {0: {"events": dropped.events, "dropped": True}}
    return [Batch(dropped.first, gap, dropped.names, notes), Batch(dropped.next, b"")]


def replay(state: bytes, dropped: DroppedRecords) -> tuple[bytes, DroppedRecords]:
    """Serve as a `Replay` that can be sent to another process."""
    return state, dropped


def is_dropped(entry: Entry) -> bool:
    """Return whether an entry stands for dropped events."""
    return entry.event is Event.GAP and bool(entry.details.get("dropped"))


def dropped_in(frames: Iterable[format.Frame]) -> Iterator[DroppedRecords]:
    """Yield what those frames say of dropped records."""
    for frame in frames:
        if frame.kind == format.DROPPED:
            with contextlib.suppress(ValueError):
                yield decode(frame.payload)


def kept_state(rollup: Rollup, *, is_leader: bool, where: str) -> State:
    """Return the state of a rollup whose records are dropped, and so cannot be replayed.

    Raises:
        ValueError: It is damaged.
        JournalError: A later release made it.
    """
    try:
        state = restore(rollup.state, is_leader=is_leader)
    except ValueError:
        if _revision(rollup) > REVISION:
            raise JournalError(
                f"A later release dropped the events of {where}. Upgrade recorders to read it."
            ) from None
        state = restore(rollup.state, migrate=False)
        state.revision = REVISION
    validate.state(state, rollup)
    return state


def _revision(rollup: Rollup) -> int:
    try:
        return int(json.loads(rollup.state)["revision"])
    except (TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError("not a snapshot") from error
