"""Events on their way into a run, in columns: millions of `Entry` objects would take gigabytes."""

from __future__ import annotations

import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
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
    """Events as rows. What many rows share is kept once, as their shape."""

    def __init__(self) -> None:
        self.times = array("q")
        self.steps = array("q")
        self._shape_of = array("I")
        #: For each row, where its values begin among the numbers.
        self._firsts = array("Q")
        self._numbers = array("d")
        self._shapes: list[Shape] = []
        self._indexes: dict[Shape, int] = {}
        self.details: dict[int, Mapping[str, Any]] = {}

    def intern(self, shape: Shape) -> int:
        """Returns the shape's number."""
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
        """Adds one process's entries, and returns their rows."""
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
        """Returns the rows' different shapes, in order of appearance."""
        return [self._shapes[i] for i in dict.fromkeys(map(self._shape_of.__getitem__, rows))]

    def values(self, row: int) -> dict[str, float]:
        keys = enumerate(self._shapes[self._shape_of[row]].keys, self._firsts[row])
        return {key: self._numbers[index] for index, key in keys}

    def entries(self, rows: Rows, offset_ns: int) -> Iterator[Entry]:
        """Yields entries on a clock with that offset. Each is good only until the next is taken."""
        nothing: dict[str, Any] = {}
        entry: Any = _Cursor()
        for row in rows:
            entry.event, entry.name, entry.thread, keys, _ = self._shapes[self._shape_of[row]]
            step = self.steps[row]
            entry.time_ns = self.times[row] - offset_ns
            entry.step = None if step == NO_STEP else step
            entry.values = self.values(row) if keys else nothing
            entry.details = self.details.get(row, nothing)
            yield entry

    def without(self, rows: Rows, others: Rows) -> Rows:
        """Returns the rows that are not the same event as one of the others, which match once."""
        kinds: dict[object, int] = {}
        kind_of = {}
        for index in set(map(self._shape_of.__getitem__, chain(rows, others))):
            shape = self._shapes[index]
            keys = shape.keys if shape.event is Event.VALUES else ()
            kind = (shape.event, shape.name, shape.thread, keys)
            kind_of[index] = kinds.setdefault(kind, len(kinds))

        def key(row: int) -> int:
            what = kind_of[self._shape_of[row]] << 64 | self.steps[row] - NO_STEP
            return what << 64 | self.times[row] >> _BLUR_BITS

        known = Counter(map(key, others))
        left = array("I")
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
    """What a reader knows of a process's end beyond its events. The names are JSON keys."""

    #: What faulthandler wrote.
    stacks: str = ""
    #: It is known to be dead, and its last events to be exact, as when its ring was recovered.
    salvaged: bool = False
    #: Its last event is not in its journal: readers derive it from the stacks.
    derived: bool = False

    @classmethod
    def of(cls, timeline: Timeline) -> Remains:
        """Returns what a reader has found out about the process."""
        header = timeline.header
        liveness = timeline.liveness
        died = liveness.now_ns is None and timeline.open_attempt is not None
        # Without a tail, a copy of a process that has only just died would pass for running.
        silence_ns = time.time_ns() - header.offset_ns - timeline.state.alive
        is_recent = abs(silence_ns) < (header.silence_seconds + 1) * 1e9
        is_exact = bool(header.silence_seconds) and (liveness.is_recovered or is_recent)
        return cls(
            stacks=liveness.stacks,
            salvaged=died and is_exact,
            derived=died and bool(liveness.stacks),
        )


class Exported:
    """The lines of one process of an export, which say in what order they came."""

    def __init__(self) -> None:
        self.header: Header | None = None
        self.remains = Remains()
        self.rows = array("I")
        self.sequence = array("q")

    def update(self, other: Exported) -> None:
        """Adds more lines of the same process."""
        self.rows.extend(other.rows)
        self.sequence.extend(other.sequence)
        self.header = other.header or self.header
        if any(other.remains):
            self.remains = other.remains

    def in_order(self) -> Rows:
        """Returns the rows in the order in which they were exported, without copies."""
        by_number = dict(zip(self.sequence, self.rows, strict=True))
        return array("I", map(by_number.__getitem__, sorted(by_number)))


class LoggedCheckpoint(NamedTuple):
    """A save or restore, as one worker's Orbax logged it."""

    start_ns: int
    end_ns: int
    phase: str
    step: int
    #: Whether it is on Cloud Storage.
    is_remote: bool


class RunEvents:
    """The events of one run, or of a part of one."""

    def __init__(self, table: Table) -> None:
        self.table = table
        #: The lines of an export, by role, rank and process id.
        self.exported: defaultdict[tuple[str, int, str], Exported] = defaultdict(Exported)
        #: Other lines, by role ("" where none is given) and rank, in no order.
        self.loose: defaultdict[tuple[str, int], array[int]] = defaultdict(lambda: array("I"))
        #: Entries of ml-goodput-measurement's log, which become rows once all are read: the time,
        #: event code, step and name of each. They are sets, since saved logs may overlap.
        self.logged: set[tuple[int, int, int, str]] = set()
        self.checkpoints: set[LoggedCheckpoint] = set()
        #: Its slice counts: the time, and the active, total and available slices.
        self.slice_counts: set[tuple[int, int, int, int]] = set()

    def __len__(self) -> int:
        exported = sum(len(process.rows) for process in self.exported.values())
        return exported + sum(map(len, self.loose.values()))

    def update(self, other: RunEvents) -> None:
        """Adds another part of the same run."""
        for key, process in other.exported.items():
            self.exported[key].update(process)
        for rank, rows in other.loose.items():
            self.loose[rank].extend(rows)
        self.logged |= other.logged
        self.checkpoints |= other.checkpoints
        self.slice_counts |= other.slice_counts


class Source(NamedTuple):
    """The lines of one file that name one run."""

    #: An index into `ParsedEvents.files`.
    file: int
    #: Empty for the lines that name none.
    run: str


class ParsedEvents:
    """Everything that was read for one import."""

    def __init__(self, only_run: str | None = None) -> None:
        self.table = Table()
        self.only_run = only_run
        #: The names of the files so far. The last is being read.
        self.files: list[str] = []
        self.sources: dict[Source, RunEvents] = {}
        #: What was read and not used, to tell the user.
        self.ignored_fields: set[str] = set()
        self.skipped = 0

    def wants(self, run: str) -> bool:
        """Says whether lines that name this run are to be imported."""
        return not run or self.only_run in (None, run)

    def events_of(self, run: str) -> RunEvents:
        """Returns where to put the present file's lines that name this run."""
        source = Source(file=len(self.files) - 1, run=run)
        if source not in self.sources:
            self.sources[source] = RunEvents(self.table)
        return self.sources[source]
