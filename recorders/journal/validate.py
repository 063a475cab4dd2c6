"""Refuses stored content that no writer would produce. A checksum only shows that it is unchanged.

Each function raises ValueError, which readers take for damage.
"""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from recorders._encoding import NAME_MASK, RECORD, LateValue, clip
from recorders.analysis.timeline.dispatch import Note
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.rollup import Rollup
from recorders.analysis.timeline.state import BETWEEN, OTHER, STEP, State, Totals
from recorders.config.size_limits import MAX_DEPTH
from recorders.events import Event

_Test = Callable[[Any], bool]
#: Sequence numbers stay below this, so that no sum of them overflows.
_MAX_SEQUENCE = 2**60
_MAX_RANKS = 2**31
_MAX_WINDOWS = 256
_DETAILS: Mapping[str, Any] = {
    **dict.fromkeys(("type", "message", "place", "traceback", "stacks", "signal", "reason"), str),
    **dict.fromkeys(("phase", "actor", "endpoint", "follows"), str),
    **dict.fromkeys(("code", "step", "clock_shift_ns", "follows_until"), int),
    **dict.fromkeys(("seconds", "accelerators", "accelerators_per_rank"), float),
    **dict.fromkeys(("workers", "slices", "total_slices"), float),
    "counters": dict[str, int],
}


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"bad {what}")


def _shallow(value: Any, room: int = MAX_DEPTH + 2) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return room > 0 and all(_shallow(item, room - 1) for item in items)


@functools.cache
def _test(kind: Any) -> _Test:
    """Whether a value has that annotation's type. A list may stand for a tuple, as in JSON."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return _shallow
    if kind is int:
        return lambda value: type(value) is int and -(2**63) <= value < 2**63
    if kind is float:
        return lambda value: type(value) in (int, float) and abs(value) < 1e60
    if origin is typing.Literal:
        return arguments.__contains__
    if origin is None:
        if not (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")):
            return lambda value: isinstance(value, kind)
        named = [(name, _test(hint)) for name, hint in typing.get_type_hints(kind).items()]
        return lambda value: type(value) is kind and all(t(getattr(value, n)) for n, t in named)
    tests = [_test(argument) for argument in arguments if argument is not ...]
    if origin in (typing.Union, types.UnionType):
        return lambda value: any(test(value) for test in tests)
    if issubclass(origin, Mapping):
        return lambda value: (
            isinstance(value, dict)
            and all(map(tests[0], value))
            and all(map(tests[1], value.values()))
        )
    if origin is tuple and ... not in arguments:
        return lambda value: (
            isinstance(value, list | tuple)
            and len(value) == len(tests)
            and all(test(item) for test, item in zip(tests, value, strict=True))
        )
    return lambda value: isinstance(value, list | tuple) and all(map(tests[0], value))


def header(found: Header) -> Header:
    job = found.job
    _require(_test(tuple[str, ...])(job.launchers) and _shallow(job.metadata), "job")
    _require(_test(dict[str, str])(job.variables), "variables")
    _require(0 <= job.rank < _MAX_RANKS and 0 <= job.world_size <= _MAX_RANKS, "rank")
    _require(len(found.window_seconds) <= _MAX_WINDOWS and found.start_ns >= 0, "header")
    return found


def records(first: int, data: bytes) -> None:
    # A time is negative if its last byte has the high bit.
    whole = len(data) % RECORD.size == 0
    _require(0 <= first < _MAX_SEQUENCE and whole and data[7 :: RECORD.size].isascii(), "records")


def names(found: Mapping[Any, Any]) -> dict[int, str]:
    _require(all(0 <= int(number) <= NAME_MASK for number in found), "names")
    return {int(number): clip(str(name)) for number, name in found.items()}


def details(note: Any) -> dict[str, Any]:
    """The note without the keys whose values have the wrong type."""
    _require(isinstance(note, dict), "note")
    return {
        key: value
        for key, value in note.items()
        if value is None or _test(_DETAILS.get(key, Any))(value)
    }


def late_value(item: Any) -> LateValue:
    time, thread, step, name, value = item
    _require(all(map(_test(int), (time, thread, step))) and time >= 0, "value")
    return time, thread, step, clip(str(name)), float(value)


def rollup(found: Rollup) -> Rollup:
    """All but its state, which is read for the last of many rollups only."""
    pair = _test(tuple[int, int])
    _require(pair(found.before) and pair(found.after), "sequence numbers")
    _require(0 <= found.after[0] < _MAX_SEQUENCE, "sequence numbers")
    _require(_test(Totals)(found.mark) and found.mark.time >= 0, "mark")
    _require(len(found.jumps) % 2 == 0 and min(found.owns, default=0) >= 0, "steps")
    for note in found.notes:
        _require(_test(Note)(note) and note.event in Event.__members__, "note")
        _require(details(note.details) == note.details, "note")
    return found


def state(found: State, sealed: Rollup) -> None:
    """Checks what the ledger's indexes, divisions and loops rely on."""
    _require(_test(State)(found) and details(found.status) == found.status, "state")
    _require([span.label.name for span in found.fixed] == [STEP, OTHER, BETWEEN], "state")
    _require(all(name == label.name for name, label in found.labels.items()), "labels")
    _require((found.next, found.lost) == sealed.after and found.last >= 0, "state")
    rows = found.labels[STEP].count
    _require(rows == sealed.mark.rows, "state")
    _require(all(len(b) == 3 and b[0] > 0 for b in found.histogram.values()), "histogram")
    spans = [*found.fixed, *(span for spans in found.open_phases.values() for span in spans)]
    amounts = [span.own for span in spans] + [label.total for label in found.labels.values()]
    _require(min(amounts) >= 0 and (found.attempts or not sum(amounts)), "totals")
    reached, origin = (0, 0), found.attempts[0].start.time if found.attempts else found.last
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
