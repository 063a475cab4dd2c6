"""Puts one rank's lines in the order they must have happened in, whatever order they came in.

Simulated and coarse clocks give many events the same time. Their order decides which phase is the
inner one and which attempt a step is in, so it is worked out from the events alone.
"""

from __future__ import annotations

import enum
import itertools
import math
from array import array
from bisect import bisect_right
from collections import defaultdict
from functools import cached_property

from recorders._encoding import NO_STEP
from recorders.analysis.spans import SpanKey, find_start, span_key
from recorders.events import Event
from recorders.interchange.event_table import Rows, Table

#: The starts and ends of phases, sections and calls.
_PARTS = frozenset(event for event in Event if event.span_kind in ("phase", "section", "call"))
_STARTS = frozenset(event for event in _PARTS if event.is_start)
_ENDS = _PARTS - _STARTS
_STEPS = (Event.START_STEP, Event.END_STEP)
#: At a restart within one instant, these belong to the attempt that ends.
_ENDING_EVENTS = (Event.FAILURE, Event.EXIT, Event.HEARTBEAT, Event.STALL)
_MAX_OPEN = 256
#: Takes the place of an open span that has been paired. No end matches it.
_PAIRED = SpanKey(start=Event.GAP, name=None, thread=0)


class _Place(enum.IntEnum):
    """The order within an instant: what was open ends, and then what is new begins."""

    GAP = enum.auto()
    CLOSING = enum.auto()
    STEP_CLOSING = enum.auto()
    OLD_OUTCOME = enum.auto()
    OLD_END = enum.auto()
    LAUNCH = enum.auto()
    JOB = enum.auto()
    EMPTY = enum.auto()
    STEP = enum.auto()
    OPENING = enum.auto()
    REST = enum.auto()
    END = enum.auto()


_FIXED_PLACES = {
    Event.GAP: _Place.GAP,
    Event.PAUSE_STEP: _Place.STEP_CLOSING,
    Event.LAUNCH: _Place.LAUNCH,
    Event.START_JOB: _Place.JOB,
    Event.RESUME_JOB: _Place.JOB,
    Event.RESET_STEPS: _Place.EMPTY,
}


def in_order(table: Table, rows: Rows) -> Rows:
    """Returns the rows in order, without those that are copies of others."""
    result = array("I")
    for own in _by_clock(table, sorted(rows, key=table.times.__getitem__)):
        result.extend(_Orderer(table, own).run())
    return result


def _by_clock(table: Table, rows: Rows) -> list[Rows]:
    """Splits the rows by host, if all lines name theirs. Skew can make attempts overlap."""
    shapes = table.shapes(rows)
    hosts = {shape.facts.host: array("I") for shape in shapes}
    begun = {shape.facts.host for shape in shapes if shape.event is Event.START_JOB}
    if len(hosts) < 2 or "" in hosts or hosts.keys() != begun:
        return [rows]
    for row in rows:
        hosts[table.shape(row).facts.host].append(row)
    return list(hosts.values())


class _Orderer:
    """Follows what is open in rows that are sorted by time, to break their ties."""

    def __init__(self, table: Table, rows: Rows) -> None:
        self._table = table
        self._rows = rows
        self._open: list[SpanKey] = []
        self._step: int | None = None
        self._running = False

    def run(self) -> Rows:
        result = array("I")
        table = self._table
        for time, found in itertools.groupby(self._rows, key=table.times.__getitem__):
            rows = list(found)
            if len(rows) > 1:
                rows = self._untie(time, rows)
            result.extend(rows)
            for row in rows:
                self._follow(row)
        return result

    def _key(self, row: int) -> SpanKey:
        shape = self._table.shape(row)
        name = shape.name
        if shape.event.span_kind == "call":
            name = self._table.details.get(row, {}).get("id")
        return span_key(shape.event, name, shape.thread)

    def _follow(self, row: int) -> None:
        shape = self._table.shape(row)
        event = shape.event
        if event is Event.START_STEP:
            self._step = self._table.steps[row]
            self._running = True
            if self._open:
                self._open = [
                    key
                    for key in self._open
                    if key.thread != shape.thread or key.start is Event.START_CALL
                ]
        elif event in (Event.END_STEP, Event.PAUSE_STEP):
            self._step = None
        elif event in _STARTS:
            self._open.append(self._key(row))
            del self._open[:-_MAX_OPEN]
        elif event in _ENDS:
            if (index := find_start(self._open, self._key(row))) is not None:
                del self._open[index]
        elif event in (Event.START_JOB, Event.END_JOB):
            if self._running:
                self._open = []
                self._step = None
            self._running = event is Event.START_JOB
        elif event is Event.RESUME_JOB:
            self._running = True

    @cached_property
    def _ends(self) -> dict[tuple[Event, object], list[int]]:
        ends = defaultdict(list)
        for row in self._rows:
            if self._table.shape(row).event in _ENDS:
                ends[self._key(row)[:2]].append(self._table.times[row])
        return ends

    def _end_of(self, start: int, time: int) -> float:
        event, name, _ = self._key(start)
        times = self._ends.get((event, name)) or self._ends.get((event, None), [])
        index = bisect_right(times, time)
        return times[index] if index < len(times) else math.inf

    def _distinct(self, rows: list[int]) -> list[int]:
        """Sorts by content and drops copies. Phases may repeat within an instant; steps may not."""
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
            event = Event(code)
            repeats = event in _PARTS or (step == NO_STEP and event in _STEPS)
            count = len(same) // common if repeats else 1
            kept += [row for _, row in sorted(same)[-count:]]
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
        restarts = self._running and (Event.START_JOB in events or Event.RESUME_JOB in events)
        still_open = list(self._open)
        step = self._step
        starts: defaultdict[object, list[int]] = defaultdict(list)
        unnumbered = {event: itertools.count() for event in _STEPS}
        places: dict[int, tuple[float, ...]] = {}
        for row, event in zip(rows, events, strict=True):
            number = table.steps[row]
            if event is Event.END_STEP and step is not None and NO_STEP in (number, step):
                number = step
            if event is Event.END_STEP and number == step:
                places[row] = (_Place.STEP_CLOSING,)
                step = None
            elif event in _STEPS:
                number = next(unnumbered[event]) if number == NO_STEP else number
                late = event is Event.END_STEP and table.steps[row] == NO_STEP
                places[row] = (_Place.STEP, math.inf if late and len(rows) == 2 else number)
            elif event in _STARTS:
                # Rows are sorted by code, so a start comes before the end that may pair with it.
                starts[self._key(row)[:2]].append(row)
                starts[event, None].append(row)
            elif event in _ENDS:
                waiting = starts[self._key(row)[:2]]
                while waiting and waiting[-1] in places:
                    waiting.pop()
                if (index := find_start(still_open, self._key(row))) is not None:
                    places[row] = (_Place.CLOSING, -index)
                    still_open[index] = _PAIRED
                elif waiting:
                    places[waiting.pop()] = places[row] = (_Place.EMPTY, len(places))
                else:
                    places[row] = (_Place.REST,)
            else:
                places[row] = (_place(event, restarts),)
        opening = [row for row in rows if row not in places]
        for row in opening:
            # Of two that start together, the one that ends later is the outer one.
            places[row] = (_Place.OPENING, -self._end_of(row, time) if len(opening) > 1 else 0)
        return sorted(rows, key=places.__getitem__)


def _place(event: Event, restarts: bool) -> int:
    if event is Event.END_JOB:
        return _Place.OLD_END if restarts else _Place.END
    if restarts and event in _ENDING_EVENTS:
        return _Place.OLD_OUTCOME
    return _FIXED_PLACES.get(event, _Place.REST)


def attempts(table: Table, rows: Rows) -> list[Rows]:
    """Cuts the rows that `in_order` gave wherever a process began."""
    return [attempt for own in _by_clock(table, rows) for attempt in _cut(table, own)]


def _cut(table: Table, rows: Rows) -> list[Rows]:
    cuts = [0]
    begun = False
    # A process's heartbeat that says which one it `follows` can come before its START_JOB.
    first_heartbeat = None
    for index, row in enumerate(rows):
        event = table.shape(row).event
        if begun and (event is Event.START_JOB or event is Event.LAUNCH):
            cuts.append(index if first_heartbeat is None else first_heartbeat)
            begun = False
        if event is not Event.HEARTBEAT:
            first_heartbeat = None
        elif "follows" in table.details.get(row, ()):
            first_heartbeat = index
        begun = begun or event is Event.START_STEP or event is Event.START_JOB
    return [rows[low:high] for low, high in itertools.pairwise([*cuts, len(rows)]) if high > low]
