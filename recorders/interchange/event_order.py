"""Puts one rank's lines in the order they must have happened in, whatever order they came in.

Simulated and coarse clocks give many events the same time. Their order decides which phase is the
inner one and which attempt a step is in, so it is worked out from the events alone.
"""

from __future__ import annotations

import itertools
import math
from array import array
from bisect import bisect_right
from collections import defaultdict
from functools import cached_property

from recorders._encoding import NO_STEP
from recorders.events import Event
from recorders.interchange.event_table import Rows, Table

#: A phase, section or call: its start's code, its name or id, and its thread.
_Span = tuple[int, object, int]
_PARTS = range(Event.START_ACCELERATOR_INIT.value, Event.END_CALL.value + 1)
_STARTS = frozenset(Event(code) for code in _PARTS[::2])
_ENDS = frozenset(Event(code) for code in _PARTS[1::2])
_STEPS = (Event.START_STEP, Event.END_STEP)
_MAX_OPEN = 256
# The order within an instant: what was open ends, and then what is new begins.
(
    _GAP,
    _CLOSING,
    _STEP_CLOSING,
    _OLD_FATE,
    _OLD_END,
    _LAUNCH,
    _JOB,
    _EMPTY,
    _STEP,
    _OPENING,
    _REST,
    _END,
) = range(12)


def in_order(table: Table, rows: Rows) -> Rows:
    """Drops the lines that are copies of others."""
    result = array("I")
    for own in _by_clock(table, sorted(rows, key=table.times.__getitem__)):
        result.extend(_Orderer(table, own).run())
    return result


def _by_clock(table: Table, rows: Rows) -> list[Rows]:
    """Each host's rows, if the lines show whose they are. Skew can make their attempts overlap."""
    shapes = table.shapes(rows)
    hosts = {shape.facts.host: array("I") for shape in shapes}
    begun = {shape.facts.host for shape in shapes if shape.event is Event.START_JOB}
    if len(hosts) < 2 or "" in hosts or hosts.keys() != begun:
        return [rows]
    for row in rows:
        hosts[table.shape(row).facts.host].append(row)
    return list(hosts.values())


class _Orderer:
    def __init__(self, table: Table, rows: Rows) -> None:
        self._table, self._rows = table, rows
        self._open: list[_Span] = []
        self._step: int | None = None
        self._running = False

    def run(self) -> Rows:
        result, table = array("I"), self._table
        for time, found in itertools.groupby(self._rows, key=table.times.__getitem__):
            rows = list(found)
            if len(rows) > 1:
                rows = self._untie(time, rows)
            result.extend(rows)
            for row in rows:
                self._follow(row)
        return result

    def _span(self, row: int) -> _Span:
        event, name, thread, _, _ = self._table.shape(row)
        return event.value & ~1, self._table.details.get(row, {}).get("id", name), thread

    def _find(self, end: int, spans: list[_Span]) -> int | None:
        """The span that this row ends. It may have begun on another thread."""
        code, name, thread = self._span(end)
        found = [i for i, span in enumerate(spans) if span[0] == code and name in (None, span[1])]
        return max(found, key=lambda i: (spans[i][2] == thread, i), default=None)

    def _follow(self, row: int) -> None:
        shape = self._table.shape(row)
        event = shape.event
        if event is Event.START_STEP:
            self._step, self._running = self._table.steps[row], True
            if self._open:
                call = Event.START_CALL.value
                self._open = [s for s in self._open if s[2] != shape.thread or s[0] == call]
        elif event is Event.END_STEP:
            self._step = None
        elif event in _STARTS:
            self._open.append(self._span(row))
            del self._open[:-_MAX_OPEN]
        elif event in _ENDS:
            if (index := self._find(row, self._open)) is not None:
                del self._open[index]
        elif event in (Event.START_JOB, Event.END_JOB):
            if self._running:
                self._open, self._step = [], None
            self._running = event is Event.START_JOB

    @cached_property
    def _ends(self) -> dict[tuple[int, object], list[int]]:
        ends = defaultdict(list)
        for row in self._rows:
            if self._table.shape(row).event in _ENDS:
                ends[self._span(row)[:2]].append(self._table.times[row])
        return ends

    def _end_of(self, start: int, time: int) -> float:
        code, name, _ = self._span(start)
        times = self._ends.get((code, name)) or self._ends.get((code, None), [])
        index = bisect_right(times, time)
        return times[index] if index < len(times) else math.inf

    def _distinct(self, rows: list[int]) -> list[int]:
        """Sorted by content. Phases may really repeat within an instant; jobs and steps do not."""
        table = self._table
        copies = defaultdict(list)
        for row in rows:
            event, name, thread, keys, facts = table.shape(row)
            values = repr(table.values(row)) if keys else ""
            details = repr(table.details.get(row))
            copies[event.value, table.steps[row], name or "", thread, values, details].append(
                (facts, row)
            )
        common = math.gcd(*map(len, copies.values()))
        kept = []
        for (code, step, *_), same in sorted(copies.items()):
            repeats = code in _PARTS or (step == NO_STEP and Event(code) in _STEPS)
            kept += [row for _, row in sorted(same)[-(len(same) // common if repeats else 1) :]]
        return kept

    def _untie(self, time: int, rows: list[int]) -> list[int]:
        table = self._table
        if len(rows) == 2:
            # By far the most common tie: one step ends as the next starts.
            for end, start in (rows, rows[::-1]):
                if (
                    table.shape(end).event is Event.END_STEP
                    and table.shape(start).event is Event.START_STEP
                    and table.steps[end] == self._step
                ):
                    return [end, start]
        rows = self._distinct(rows)
        events = [table.shape(row).event for row in rows]
        restarts = self._running and Event.START_JOB in events
        still_open, step = list(self._open), self._step
        starts: defaultdict[object, list[int]] = defaultdict(list)
        unnumbered = {event: itertools.count() for event in _STEPS}
        places: dict[int, tuple[float, ...]] = {}
        for row, event in zip(rows, events, strict=True):
            number = table.steps[row]
            if event is Event.END_STEP and step is not None and NO_STEP in (number, step):
                number = step
            if event is Event.END_STEP and number == step:
                places[row], step = (_STEP_CLOSING,), None
            elif event in _STEPS:
                number = next(unnumbered[event]) if number == NO_STEP else number
                late = event is Event.END_STEP and table.steps[row] == NO_STEP
                places[row] = (_STEP, math.inf if late and len(rows) == 2 else number)
            elif event in _STARTS:
                # Rows are sorted by code, so a start comes before the end that may pair with it.
                starts[self._span(row)[:2]].append(row)
                starts[event.value, None].append(row)
            elif event in _ENDS:
                waiting = starts[self._span(row)[:2]]
                while waiting and waiting[-1] in places:
                    waiting.pop()
                if (index := self._find(row, still_open)) is not None:
                    places[row] = (_CLOSING, -index)
                    still_open[index] = (0, None, 0)
                elif waiting:
                    places[waiting.pop()] = places[row] = (_EMPTY, len(places))
                else:
                    places[row] = (_REST,)
            else:
                places[row] = (_place(event, restarts),)
        opening = [row for row in rows if row not in places]
        for row in opening:
            # Of two that start together, the one that ends later is the outer one.
            places[row] = (_OPENING, -self._end_of(row, time) if len(opening) > 1 else 0)
        return sorted(rows, key=places.__getitem__)


def _place(event: Event, restarts: bool) -> int:
    if event is Event.END_JOB:
        return _OLD_END if restarts else _END
    if restarts and event in (Event.FAILURE, Event.EXIT, Event.HEARTBEAT, Event.STALL):
        return _OLD_FATE
    return {Event.GAP: _GAP, Event.LAUNCH: _LAUNCH, Event.START_JOB: _JOB}.get(event, _REST)


def attempts(table: Table, rows: Rows) -> list[Rows]:
    """Cuts the rows that `in_order` gave wherever a process began."""
    return [attempt for own in _by_clock(table, rows) for attempt in _cut(table, own)]


def _cut(table: Table, rows: Rows) -> list[Rows]:
    cuts, begun = [0], False
    # A process's heartbeat that says which one it `follows` can come before its START_JOB.
    herald = None
    for index, row in enumerate(rows):
        event = table.shape(row).event
        if begun and (event is Event.START_JOB or event is Event.LAUNCH):
            cuts.append(index if herald is None else herald)
            begun = False
        if event is not Event.HEARTBEAT:
            herald = None
        elif "follows" in table.details.get(row, ()):
            herald = index
        begun = begun or event is Event.START_STEP or event is Event.START_JOB
    return [rows[low:high] for low, high in itertools.pairwise([*cuts, len(rows)]) if high > low]
