"""Finds series of steps that all record the same events, and reads their times column by column.

A *cycle* is the records from one `START_STEP` up to the next. Most loops repeat one cycle, and then
each self time is a difference of two columns of times, which builtins work out far faster than the
handlers do. Only a series in which nothing happens is read this way. Anything that a rule might
care about, such as a long step or a checkpoint, is left to the handlers, which hold all the rules.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import add, sub
from typing import Any, NamedTuple, TypeVar

from recorders import _encoding
from recorders._encoding import RECORD
from recorders.analysis.timeline.span_tracker import NOTABLE_PHASES, SpanTracker
from recorders.analysis.timeline.state import OTHER, SpanStats
from recorders.events import Event

_Item = TypeVar("_Item")
#: A smaller batch, which finds the caches cold, or a shorter series is read faster by the handlers.
_FEWEST_RECORDS = 160
_FEWEST_CYCLES = 8
_MOST_CYCLES = 512
#: With no more records than this in a cycle, spans never nest too deep for the tracker.
_MOST_RECORDS = 100
#: A series with something unusual in it is tried again in pieces of this many cycles.
_PIECE_CYCLES = 32
#: A record is three words, and its code is the first byte of the last.
_WORDS = 3
_CODE_BYTE = 16
_EVENTS = {event.value: event for event in Event}
_START = re.escape(bytes([Event.START_STEP.value]))
_SERIES = re.compile(
    rb"(%b[^%b]{0,%d})(?=%b)\1{%d,%d}(?=%b)"
    % (_START, _START, _MOST_RECORDS - 1, _START, _FEWEST_CYCLES - 1, _MOST_CYCLES - 1, _START)
)


class Series(NamedTuple):
    """Cycles in a row that have the same codes. Another `START_STEP` follows the last."""

    #: The index of its first record, the records in a cycle, and the number of cycles.
    start: int
    period: int
    cycles: int

    @property
    def end(self) -> int:
        """The index of the `START_STEP` that follows it."""
        return self.start + self.period * self.cycles

    def pieces(self) -> list[Series]:
        """Return the shorter series to try when this one cannot be read as a whole."""
        if self.cycles <= _PIECE_CYCLES:
            return []
        return [
            Series(self.start + done * self.period, self.period, cycles)
            for done in range(0, self.cycles, _PIECE_CYCLES)
            if (cycles := min(_PIECE_CYCLES, self.cycles - done)) >= _FEWEST_CYCLES
        ]


def find_series(records: bytes) -> list[Series]:
    """Return the series among the records, in order."""
    if len(records) < _FEWEST_RECORDS * RECORD.size:
        return []
    return [
        Series(found.start(), len(found[1]), len(found[0]) // len(found[1]))
        for found in _SERIES.finditer(records[_CODE_BYTE :: RECORD.size])
    ]


class Columns:
    """The records of a series. A *place* is the index of a record within its cycle."""

    def __init__(self, records: bytes, series: Series) -> None:
        self.cycles = series.cycles
        self._period = series.period
        self._data = records[series.start * RECORD.size : (series.end + 1) * RECORD.size]
        self._words = memoryview(self._data).cast("q")
        #: By place.
        self._times: list[list[int]] = []
        #: When the step after the series starts.
        self.end_ns = self._words[-_WORDS]

    def common_tags(self) -> tuple[int, ...] | None:
        """Return the tags of a cycle, or None if the cycles differ in a name or a thread."""
        tags = self._words[2::_WORDS]
        data = tags.tobytes()
        cycle_bytes = self._period * tags.itemsize
        if data[cycle_bytes:] != data[:-cycle_bytes]:
            return None
        return tuple(tags[: self._period])

    def is_regular(self, first_step: int, first_ns: int, longest_ns: int) -> bool:
        """Return whether steps count up from that one, times never go back, and no cycle is long.

        Call it before `times`.
        """
        steps = self._words[1 :: _WORDS * self._period].tolist()
        if steps != list(range(first_step, first_step + len(steps))):
            return False
        times = self._words[::_WORDS].tolist()
        if times[0] != first_ns or times != sorted(times):
            return False
        length = self.cycles * self._period
        self._times = [
            times[place : place + length : self._period] for place in range(self._period + 1)
        ]
        if times[-1] - times[0] <= longest_ns:
            return True
        return bool(max(map(sub, self.times(self._period), self.times(0))) <= longest_ns)

    def times(self, place: int) -> list[int]:
        """Return each cycle's time at a place. The place after the last is the next step's."""
        return self._times[place]

    def last_record(self, place: int) -> tuple[int, int]:
        """Return the time and the argument at a place in the last cycle."""
        word = _WORDS * ((self.cycles - 1) * self._period + place)
        return self._words[word], self._words[word + 1]

    def floats(self, place: int) -> list[float]:
        """Return each cycle's value at a place."""
        words: Any = memoryview(self._data).cast("d")
        column: list[float] = words[_WORDS * place + 1 :: _WORDS * self._period].tolist()
        return column

    def self_times(self, intervals: Sequence[tuple[int, int]]) -> Iterator[int]:
        """Return, for each cycle, the sum of the times between those pairs of places."""
        lengths = [map(sub, self.times(end), self.times(start)) for start, end in intervals]
        total = lengths.pop()
        for more in lengths:
            total = map(add, total, more)
        return total


def interleaved(columns: Sequence[Iterable[_Item]]) -> Iterable[_Item]:
    """Return the items of the columns cycle by cycle, in the order in which they were recorded."""
    return columns[0] if len(columns) == 1 else chain.from_iterable(zip(*columns, strict=True))


class _Span:
    """A step, phase or section of a cycle."""

    def __init__(self, label: SpanStats) -> None:
        self.label = label
        #: The pairs of places between which it is the innermost.
        self.intervals: list[tuple[int, int]] = []
        #: Whether it ends after the cycle's step has.
        self.is_after_step = False


class _Stack:
    """The open spans of one kind. The innermost gets the time."""

    def __init__(self, *spans: _Span) -> None:
        self.spans = list(spans)
        self._since = 0

    def advance(self, place: int) -> None:
        if self.spans:
            self.spans[-1].intervals.append((self._since, place))
        self._since = place


class Cycle:
    """What each cycle with certain tags adds to a process's totals."""

    def __init__(self, tracker: SpanTracker, tags: Sequence[int], labels: Sequence[Any]) -> None:
        """Takes each record's tag, and the label that its handler would get."""
        self._tracker = tracker
        self._step = _Span(tracker.steps)
        self._unlabelled = _Span(tracker.label(OTHER))
        self._phases = _Stack(self._unlabelled, self._step)
        self._sections = _Stack()
        #: The phases and sections of each label, in the order of their ends.
        self._ended: dict[int, list[_Span]] = {}
        #: The place of the last record that shows the process alive without ending a step or phase.
        self._alive_place: int | None = None
        #: The place of `END_STEP`, or that of the next step.
        self._step_end_place = len(tags)
        #: By name: the places of the values.
        self.value_places: dict[str, list[int]] = {}
        self.thread = _thread_of(tags[0])
        #: False if only the handlers can read it.
        self.is_plain = all(map(self._add, range(1, len(tags)), tags[1:], labels[1:]))
        self._phases.advance(len(tags))
        open_spans = {*self._phases.spans, *self._sections.spans}
        self.is_plain = self.is_plain and open_spans <= {self._unlabelled, self._step}
        #: Nothing in a shorter cycle can be a stall, nor a wait that is worth keeping.
        self.longest_ns = min(label.floor for label in tracker.state.labels.values()) // 2

    def _add(self, place: int, tag: int, label: Any) -> bool:
        """Add the next record, and return whether it is a plain one."""
        code = tag & (_encoding.CODE_MASK | _encoding.NOTED)
        event = _EVENTS.get(code)
        if code == _encoding.VALUE:
            self.value_places.setdefault(label, []).append(place)
            return True
        if event is Event.HEARTBEAT:
            self._alive_place = place
            return True
        if event is None or _thread_of(tag) != self.thread:
            return False
        if event is Event.END_STEP:
            self._phases.advance(place)
            self._step_end_place = place
            return self._phases.spans.pop() is self._step
        if not isinstance(label, SpanStats):
            return False
        if event.span_kind == "section":
            self._alive_place = place
            return self._add_span_event(self._sections, place, event, label)
        if event.span_kind == "phase" and label.name not in NOTABLE_PHASES:
            return self._add_span_event(self._phases, place, event, label)
        return False

    def _add_span_event(self, stack: _Stack, place: int, event: Event, label: SpanStats) -> bool:
        stack.advance(place)
        if event.is_start:
            stack.spans.append(_Span(label))
            return True
        if not stack.spans or stack.spans[-1].label is not label:
            return False
        span = stack.spans.pop()
        span.is_after_step = place > self._step_end_place
        self._ended.setdefault(id(label), []).append(span)
        return True

    def add_times(self, columns: Columns) -> None:
        """Add the steps, phases and sections of a regular series to the totals."""
        tracker = self._tracker
        first_row = len(tracker.steps.owns)
        for spans in self._ended.values():
            label = spans[0].label
            label.owns += interleaved([columns.self_times(span.intervals) for span in spans])
            starts = [first_row + span.is_after_step for span in spans]
            label.rows += interleaved([range(start, start + columns.cycles) for start in starts])
        unlabelled_ns = sum(
            sum(columns.times(end)) - sum(columns.times(start))
            for start, end in self._unlabelled.intervals
        )
        if self._alive_place is not None:
            tracker.touch(columns.last_record(self._alive_place)[0], self.thread)
        tracker.add_steady_steps(
            list(columns.self_times(self._step.intervals)), unlabelled_ns, columns.end_ns
        )


def _thread_of(tag: int) -> int:
    return tag >> _encoding.THREAD_SHIFT & _encoding.THREAD_MASK
