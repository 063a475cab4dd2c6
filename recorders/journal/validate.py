"""Refuses stored content that no writer would produce. A checksum only shows that it is unchanged.

Each function raises ValueError, which readers take for damage.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recorders._encoding import NAME_MASK, RECORD, LateValue, any_top_bit, clip
from recorders.analysis.timeline.dispatch import CAPACITY_KEYS, Note
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.rollup import Rollup
from recorders.analysis.timeline.state import BETWEEN, OTHER, STEP, State, Totals
from recorders.events import Event
from recorders.journal.annotations import matches

#: Sequence numbers stay below this, so that no sum of them overflows.
_MAX_SEQUENCE = 2**60
_MAX_RANKS = 2**31
_MAX_WINDOWS = 256
#: The byte of a record that holds the sign of its time.
_TIME_SIGN_BYTE = 7
#: The types of the details that readers rely on. Any other detail may be any JSON value.
_DETAILS: Mapping[str, Any] = {
    **dict.fromkeys(("type", "message", "place", "traceback", "stacks", "signal", "reason"), str),
    **dict.fromkeys(("phase", "actor", "endpoint", "follows"), str),
    **dict.fromkeys(("code", "step", "clock_shift_ns", "follows_until"), int),
    **dict.fromkeys(("seconds", *CAPACITY_KEYS), float),
    "counters": dict[str, int],
}


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"bad {what}")


def header(found: Header) -> Header:
    """Checks the ranges of a header whose types are right."""
    job = found.job
    _require(0 <= job.rank < _MAX_RANKS and 0 <= job.world_size <= _MAX_RANKS, "rank")
    _require(len(found.window_seconds) <= _MAX_WINDOWS and found.start_ns >= 0, "header")
    _require(min(found.window_seconds, default=0) >= 0, "window_seconds")
    return found


def records(first: int, data: bytes) -> None:
    """Checks that the records are whole, and that no time is negative."""
    _require(0 <= first < _MAX_SEQUENCE and len(data) % RECORD.size == 0, "records")
    _require(not any_top_bit(data, _TIME_SIGN_BYTE), "records")


def names(found: Mapping[Any, Any]) -> dict[int, str]:
    """Returns a batch's names by number."""
    _require(all(0 <= int(number) <= NAME_MASK for number in found), "names")
    return {int(number): clip(str(name)) for number, name in found.items()}


def details(note: Any) -> dict[str, Any]:
    """Returns an event's details without those whose values have the wrong type."""
    _require(isinstance(note, dict), "note")
    return {
        key: value
        for key, value in note.items()
        if value is None or matches(value, _DETAILS.get(key, Any))
    }


def late_value(item: Any) -> LateValue:
    """Returns a deferred value from its JSON."""
    time, thread, step, name, value = item
    _require(matches((time, thread, step), tuple[int, int, int]) and time >= 0, "value")
    return time, thread, step, clip(str(name)), float(value)


def rollup(found: Rollup) -> Rollup:
    """Checks all of a rollup but its state, which is read for the last of many rollups only."""
    _require(matches([found.before, found.after], list[tuple[int, int]]), "sequence numbers")
    _require(0 <= found.after[0] < _MAX_SEQUENCE, "sequence numbers")
    _require(matches(found.mark, Totals) and found.mark.time >= 0, "mark")
    _require(len(found.jumps) % 2 == 0 and min(found.owns, default=0) >= 0, "steps")
    for note in found.notes:
        _require(matches(note, Note) and note.event in Event.__members__, "note")
        typed = note.details.keys() & _DETAILS.keys()
        _require(len(details({key: note.details[key] for key in typed})) == len(typed), "note")
    return found


def state(found: State, rolled_up: Rollup) -> None:
    """Checks what the ledger's indexes, divisions and loops rely on."""
    _require(matches(found, State) and details(found.status) == found.status, "state")
    _require([span.label.name for span in found.fixed] == [STEP, OTHER, BETWEEN], "state")
    _require(all(name == label.name for name, label in found.labels.items()), "labels")
    _require((found.next, found.lost) == rolled_up.after and found.last >= 0, "state")
    rows = found.labels[STEP].count
    _require(rows == rolled_up.mark.rows, "state")
    _require(all(len(b) == 3 and b[0] > 0 for b in found.histogram.values()), "histogram")
    spans = [*found.fixed, *(span for spans in found.open_phases.values() for span in spans)]
    amounts = [span.own for span in spans] + [label.total for label in found.labels.values()]
    _require(min(amounts) >= 0 and (found.attempts or not sum(amounts)), "totals")
    reached = (0, 0)
    origin = found.attempts[0].start.time if found.attempts else found.last
    _require(sum(amounts) == found.last - origin, "totals")
    for attempt in found.attempts:
        _require(attempt.end is not None or attempt is found.attempts[-1], "attempt")
        _require((attempt.end is None) == (attempt.position is None), "attempt")
        _require(bool(attempt.stretches) == (attempt.first_step is not None), "attempt")
        _require(all(len(amount) == 2 for amount in attempt.amounts.values()), "amounts")
        _require(all(suspect.label in found.labels for suspect in attempt.suspects), "stall")
        for mark in filter(None, (attempt.start, attempt.end)):
            totals = mark.totals.values()
            _require(min(totals, default=0) >= 0 and sum(totals) == mark.time - origin, "totals")
        places = [
            (attempt.start.time, attempt.start.rows),
            *((stretch.time, stretch.row) for stretch in attempt.stretches),
            (attempt.end.time, attempt.end.rows) if attempt.end else (found.last, rows),
        ]
        for time, row in places:
            _require(reached[0] <= time <= found.last and reached[1] <= row <= rows, "order")
            reached = (time, row)
