"""Events on their way into a run, in columns: millions of `Entry` objects would take gigabytes."""

from __future__ import annotations

import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from recorders._encoding import NO_STEP
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.timeline import Timeline
from recorders.events import Entry, Event

#: Indexes into a table.
Rows = Sequence[int]
#: Times that passed through a float on their way differ by up to a quarter of 2**10 nanoseconds.
_BLUR_BITS = 10


class Facts(NamedTuple):
    """What a line says about its process. Each is empty or zero when it says nothing."""

    host: str = ""
    world_size: int = 0
    run: str = ""
    #: As JSON, so that it can be hashed.
    metadata: str = ""


class Shape(NamedTuple):
    """What many rows have in common."""

    event: Event
    name: str | None = None
    thread: int = 0
    #: The names of the values.
    keys: tuple[str, ...] = ()
    facts: Facts = Facts()


class _Cursor:
    """Stands in for `Entry`, which is frozen and so costs as much to make as to encode."""

    __slots__ = ("details", "event", "name", "step", "thread", "time_ns", "values")


class Table:
    def __init__(self) -> None:
        self.times, self.steps = array("q"), array("q")
        self._shape_of, self._firsts, self._numbers = array("I"), array("Q"), array("d")
        self._shapes: list[Shape] = []
        self._indexes: dict[Shape, int] = {}
        self.details: dict[int, Mapping[str, Any]] = {}

    def intern(self, shape: Shape) -> int:
        if shape not in self._indexes:
            self._indexes[shape] = len(self._shapes)
            self._shapes.append(shape)
        return self._indexes[shape]

    def add(
        self, time_ns: int, shape: int, step: int = NO_STEP, values: Iterable[float] = ()
    ) -> int:
        """Takes a shape from `intern`, and returns the new row."""
        self._firsts.append(len(self._numbers))
        if values:
            self._numbers.extend(values)
        self.times.append(time_ns)
        self.steps.append(step)
        self._shape_of.append(shape)
        return len(self.times) - 1

    def extend(self, entries: Iterable[Entry], facts: Facts) -> Rows:
        first = len(self.times)
        for entry in entries:
            shape = Shape(entry.event, entry.name, entry.thread, tuple(entry.values), facts)
            step = NO_STEP if entry.step is None else entry.step
            row = self.add(entry.time_ns, self.intern(shape), step, entry.values.values())
            if entry.details:
                self.details[row] = entry.details
        return range(first, len(self.times))

    def shape(self, row: int) -> Shape:
        return self._shapes[self._shape_of[row]]

    def shapes(self, rows: Rows) -> list[Shape]:
        """The different ones, in order of appearance."""
        return [self._shapes[i] for i in dict.fromkeys(map(self._shape_of.__getitem__, rows))]

    def values(self, row: int) -> dict[str, float]:
        keys = enumerate(self._shapes[self._shape_of[row]].keys, self._firsts[row])
        return {key: self._numbers[index] for index, key in keys}

    def entries(self, rows: Rows, offset_ns: int) -> Iterator[Entry]:
        """On a clock with that offset. Each is good only until the next is taken."""
        nothing: dict[str, Any] = {}
        entry: Any = _Cursor()
        for row in rows:
            entry.event, entry.name, entry.thread, keys, _ = self._shapes[self._shape_of[row]]
            step = self.steps[row]
            entry.time_ns, entry.step = (
                self.times[row] - offset_ns,
                None if step == NO_STEP else step,
            )
            entry.values = self.values(row) if keys else nothing
            entry.details = self.details.get(row, nothing)
            yield entry

    def without(self, rows: Rows, others: Rows) -> Rows:
        """The rows that are not the same event as one of the others. Each of those matches once."""
        kinds: dict[object, int] = {}
        kind_of = [
            kinds.setdefault(shape[:4] if shape.event is Event.VALUES else shape[:3], len(kinds))
            for shape in self._shapes
        ]

        def key(row: int) -> int:
            what = kind_of[self._shape_of[row]] << 64 | self.steps[row] - NO_STEP
            return what << 64 | self.times[row] >> _BLUR_BITS

        known, left = Counter(map(key, others)), array("I")
        for row in rows:
            exact = key(row)
            for near in (exact, exact - 1, exact + 1):
                if known.get(near):
                    known[near] -= 1
                    break
            else:
                left.append(row)
        return left


class Remains(NamedTuple):
    """What a reader knows of a process's end beyond its events. Findings depend on it."""

    #: What faulthandler wrote.
    stacks: str = ""
    #: It is known to be dead, and its last events to be exact.
    salvaged: bool = False
    #: Its last event is not in its journal: readers derive it from the stacks.
    derived: bool = False

    @classmethod
    def of(cls, timeline: Timeline) -> Remains:
        attempts = timeline.state.attempts
        died = timeline.now is None and bool(attempts) and not attempts[-1].end
        header = timeline.header
        # Without a tail, a copy of a process that has only just died would pass for running.
        silence = time.time_ns() - header.offset_ns - timeline.state.alive
        recent = abs(silence) < (header.silence_seconds + 1) * 1e9
        salvaged = bool(header.silence_seconds) and (timeline.salvaged or recent)
        return cls(timeline.stacks, died and salvaged, died and bool(timeline.stacks))


class Exported:
    """The lines of one process of an export, which say in what order they came."""

    def __init__(self) -> None:
        self.header: Header | None = None
        self.remains = Remains()
        self.rows, self.sequence = array("I"), array("q")

    def in_order(self) -> Rows:
        by_number = dict(zip(self.sequence, self.rows, strict=True))
        return array("I", map(by_number.__getitem__, sorted(by_number)))


class ParsedEvents:
    """Everything that was read for one import."""

    def __init__(self, only_run: str | None = None) -> None:
        self.table, self.only_run = Table(), only_run
        #: By role, rank and process id.
        self.exported: dict[tuple[str, int, str], Exported] = {}
        #: Other lines, by role ("" where none is given) and rank, in no order.
        self.loose: defaultdict[tuple[str, int], array[int]] = defaultdict(lambda: array("I"))
        #: The names of the runs that the loose lines say they belong to.
        self.runs: set[str] = set()
        #: What was read and not used, to tell the user.
        self.ignored_fields: set[str] = set()
        self.skipped = 0

    def wants(self, run: str) -> bool:
        return not run or self.only_run in (None, run)
