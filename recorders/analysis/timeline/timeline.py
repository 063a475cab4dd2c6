"""One process's history, in a form that answers questions without reading it all again."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import NamedTuple

from recorders._encoding import RECORD, Batch
from recorders.analysis.timeline import histogram
from recorders.analysis.timeline import replay as cuts
from recorders.analysis.timeline.dispatch import Note, RecordDispatcher
from recorders.analysis.timeline.settings import Rates, StallLimits
from recorders.analysis.timeline.span_tracker import SpanTracker
from recorders.analysis.timeline.state import STEP, State, StepRange, Totals, restore, snapshot
from recorders.job.model import Job
from recorders.summary import StepTimes

#: A seal is due after this many records or this long. The first bounds what a reader replays; the
#: second bounds the error of a window whose edge must be interpolated.
SEAL_RECORDS = 4096
SEAL_NANOSECONDS = 300 * 10**9
#: Every seal stores the whole state. Beyond this size (hundreds of stalls or rollbacks in one
#: process) a seal waits for as many bytes of records, or the journal would grow quadratically.
_FREE_STATE_BYTES = 32768
#: What a bounded timeline keeps in full.
_KEPT_RECORDS = 131072
_KEPT_ROWS = 262144
#: Of a longer list of notes, the first and the last half of this many are kept.
_KEPT_NOTES = 200
SECTION = "section:"
_TIME, _ROWS = attrgetter("time"), attrgetter("rows")


@dataclass(frozen=True)
class Header:
    """What is fixed for the life of a process."""

    #: Unique to the process.
    id: str
    job: Job
    #: When it began to measure, on its own clock, and what to add to get epoch nanoseconds.
    start_ns: int = 0
    offset_ns: int = 0
    #: Processes with the same non-empty `clock` share a monotonic clock.
    clock: str = ""
    limits: StallLimits = field(default_factory=StallLimits)
    rates: Rates = field(default_factory=Rates)
    window_seconds: tuple[int, ...] = ()
    #: After this much silence a reader that cannot see the process takes it for dead.
    silence_seconds: float = 0.0
    #: For a reader on the same host: what tells the process from a later one with its pid, and
    #: where its ring is.
    birth: str = ""
    ring_dir: str = ""


class Part(NamedTuple):
    """Each time a phase or section ran: the row that was then unfinished, and its own time."""

    rows: array[int]
    nanoseconds: array[float]


class Rollup(NamedTuple):
    """What the records between two seals came to."""

    #: The next sequence number and the count of lost records: at the earlier seal, and at this.
    before: tuple[int, int]
    after: tuple[int, int]
    mark: Totals
    notes: Sequence[Note]
    #: For each step finished: its own time. For each break in their numbering: row, then step.
    owns: array[int]
    jumps: array[int]
    #: By phase, or by `section:` and name. Rows count from this rollup's first.
    parts: dict[str, Part]
    state: bytes


#: Gives the state at the start of a stretch of records, and its batches.
Replay = Callable[[], tuple[bytes, Iterable[Batch]]]


class Timeline:
    """A meter, with the columns of its steps and a mark at every seal.

    A `bounded` timeline, as in a training process, forgets the detail of old steps, and
    interpolates there. A reader's forgets nothing.
    """

    def __init__(self, header: Header, *, bounded: bool = False) -> None:
        self.header, self._bounded = header, bounded
        self.meter = RecordDispatcher(SpanTracker(header.limits, State()))
        #: Set by `observe`.
        self.now: int | None = None
        self.seen = 0
        #: What a reader can add: the process is suspended; what faulthandler wrote for it.
        self.stopped, self.stacks = False, ""
        #: Its ring was read, so its last events are exact rather than up to a drain old.
        self.salvaged = False
        self._owns, self._first_row = array("q"), 0
        self._jump_rows, self._jump_steps = array("q"), array("q")
        self._parts: dict[str, list[tuple[int, Part]]] = {}
        self._notes: list[Note] = []
        self._marks: list[Totals] = []
        #: `_replays[i]` leads to `_marks[i]`.
        self._replays: list[Replay | None] = []
        self._replayable: deque[int] = deque()
        self._sealed = snapshot(self.state)
        self._reached, self._sealed_at = (0, 0), 0
        self._pending: list[Batch] = []
        self._cuts: dict[int, Totals] = {}

    @property
    def job(self) -> Job:
        return self.header.job

    @property
    def state(self) -> State:
        return self.meter.state

    @property
    def notes(self) -> list[Note]:
        return self._notes + self.meter.notes

    @property
    def first_row(self) -> int:
        """The first row whose columns are kept."""
        return self._first_row

    def epoch(self, time: int) -> float:
        """Epoch seconds for a time on this process's clock."""
        return (time + self.header.offset_ns) / 1e9

    def observe(self, now: int | None, *, direct: bool = False) -> None:
        """Says that the process runs at `now`, on its clock; or, with None, that it is over.

        `direct` means that every record up to now has been fed, so what is open has lasted until
        now. Otherwise nothing is known of the time since the last sign of life.
        """
        alive = max(self.state.alive, self.state.last)
        self.now = None if now is None else max(now, alive)
        self.seen = self.now if direct and self.now is not None else alive

    # Growing.

    def feed(self, batch: Batch) -> None:
        self.meter.feed(batch)
        self._pending.append(batch)

    @property
    def reached(self) -> tuple[int, int]:
        """Two readings of a process that agree on this have read the same records."""
        return self.state.next, self.state.lost

    @property
    def due(self) -> bool:
        """Whether it is time to seal."""
        state = self.state
        alive = max(state.alive, state.last)
        self._sealed_at = self._sealed_at or alive
        records = state.next - self._reached[0]
        return records * RECORD.size >= len(self._sealed) - _FREE_STATE_BYTES and (
            records >= SEAL_RECORDS or alive - self._sealed_at >= SEAL_NANOSECONDS
        )

    def seal(self, replay: Replay | None = None) -> Rollup:
        """Folds what was fed since the last seal. No answer depends on where seals fall.

        The batches are kept for `at`, unless `replay` can get them again.
        """
        state, clockwork = self.state, self.meter.clockwork
        for attempt in state.attempts:
            attempt.early = clockwork.early(attempt)
        mark, owns = clockwork.mark(state.last), array("q", clockwork.steps.owns)
        histogram.add(state.histogram, clockwork.steps.owns)
        parts = self._fresh_parts()
        for label in (*state.labels.values(), *state.sections.values()):
            label.fold()
        jumps = array("q", [number for jump in clockwork.jumps for number in jump])
        rollup = Rollup(
            self._reached, self.reached, mark, self.meter.notes, owns, jumps, parts, snapshot(state)
        )
        before, batches = self._sealed, self._pending
        self.meter.notes, clockwork.jumps, self._pending = [], [], []
        self._add(rollup, replay or (lambda: (before, batches)))
        self._sealed_as(rollup)
        if self._bounded:
            self._forget(sum(map(len, batches)))
        return rollup

    def adopt(self, rollups: Sequence[tuple[Rollup, Replay]]) -> None:
        """Takes rollups instead of their records. On ValueError, nothing was taken."""
        if not rollups:
            return
        state = restore(rollups[-1][0].state)
        if self._pending:
            self.seal()
        self.meter = RecordDispatcher(SpanTracker(self.header.limits, state))
        for rollup, replay in rollups:
            self._add(rollup, None if self._bounded else replay)
            if self._bounded:
                self._forget(_KEPT_RECORDS)
        self._sealed_as(rollups[-1][0])

    def _sealed_as(self, rollup: Rollup) -> None:
        self._sealed, self._sealed_at = rollup.state, max(self.state.alive, self.state.last)
        self._reached = self.reached

    def _fresh_parts(self) -> dict[str, Part]:
        labels = {**self.state.labels, **{SECTION + n: s for n, s in self.state.sections.items()}}
        return {
            name: Part(array("i", label.rows), array("f", label.owns))
            for name, label in labels.items()
            if label.rows
        }

    def _add(self, rollup: Rollup, replay: Replay | None) -> None:
        if not self._bounded:
            for name, part in rollup.parts.items():
                self._parts.setdefault(name, []).append((self._first_row + len(self._owns), part))
        self._owns.extend(rollup.owns)
        self._jump_rows.extend(rollup.jumps[::2])
        self._jump_steps.extend(rollup.jumps[1::2])
        self._notes += rollup.notes
        del self._notes[_KEPT_NOTES // 2 : -_KEPT_NOTES // 2]
        self._marks.append(rollup.mark)
        self._replays.append(replay)

    def _forget(self, records: int) -> None:
        self._replayable.append(records)
        while len(self._replayable) > 1 and sum(self._replayable) > _KEPT_RECORDS:
            index = len(self._marks) - len(self._replayable)
            self._replayable.popleft()
            self._replays[index] = None
            marks = self._marks
            if index >= 2 and marks[index].time - marks[index - 2].time <= SEAL_NANOSECONDS:
                del marks[index - 1], self._replays[index - 1]
        self.keep_rows(_KEPT_ROWS)

    def keep_rows(self, rows: int) -> None:
        """Forgets the columns of all but that many steps, once there are half as many again."""
        if len(self._owns) > rows * 3 // 2:
            self._first_row += len(self._owns) - rows
            del self._owns[:-rows]
            old = max(0, bisect_right(self._jump_rows, self._first_row) - 1)
            del self._jump_rows[:old], self._jump_steps[:old]
            for pieces in self._parts.values():
                del pieces[: max(0, bisect_right(pieces, self._first_row, key=itemgetter(0)) - 1)]

    # Answering.

    def at(self, time: int) -> Totals:
        """The totals at a time from the first attempt's start to the last sign of life."""
        if time >= self.state.last:
            return self.meter.clockwork.mark(time)
        if time not in self._cuts:
            if len(self._cuts) > 64:
                self._cuts.clear()
            self._cuts[time] = self._cut(time)
        return self._cuts[time]

    def _cut(self, time: int) -> Totals:
        index = bisect_right(self._marks, time, key=_TIME)
        batches: Iterable[Batch]
        if index == len(self._marks):
            before, batches = self._sealed, self._pending
        elif replay := self._replays[index]:
            before, batches = replay()
        else:
            attempts = self.state.attempts
            attempt = attempts[max(0, bisect_right(attempts, time, key=lambda a: a.start.time) - 1)]
            earlier, later = self._marks[max(0, index - 1)], self._marks[index]
            if not index or earlier.time <= attempt.start.time:
                earlier = attempt.start
            if attempt.end and time < attempt.end.time <= later.time:
                later = attempt.end
            return cuts.interpolated(earlier, later, time)
        return cuts.replayed(self.header.limits, restore(before), batches, time)

    def owns(self, start: int = 0, end: int | None = None) -> array[int]:
        """The own times of those rows, as far as they are kept."""
        fresh, sealed = self.meter.clockwork.steps.owns, self._first_row + len(self._owns)
        end = sealed + len(fresh) if end is None else end
        owns = self._owns[max(0, start - self._first_row) : max(0, end - self._first_row)]
        owns.extend(fresh[max(0, start - sealed) : max(0, end - sealed)])
        return owns

    def jumps(self) -> tuple[array[int], array[int]]:
        """Rows, and their steps. Each other row's step is one more than that of the row before.

        Where a row appears twice, the later one holds.
        """
        rows, steps = self._jump_rows[:], self._jump_steps[:]
        for row, step in self.meter.clockwork.jumps:
            rows.append(row)
            steps.append(step)
        return rows, steps

    def parts(self) -> dict[str, list[tuple[int, Part]]]:
        """By name: pieces, each with the row that its own rows count from. Not when bounded."""
        parts = {name: list(pieces) for name, pieces in self._parts.items()}
        for name, part in self._fresh_parts().items():
            parts.setdefault(name, []).append((self._first_row + len(self._owns), part))
        return parts

    def numbering(
        self, stretch: StepRange, end: tuple[int, int] | None = None
    ) -> Callable[[int], int]:
        """A function from a row of the stretch to its step, good until the next `feed` or `seal`.

        `end`, a later row of the stretch and its step, helps to number rows that are forgotten.
        """
        rows, steps, fresh = self._jump_rows, self._jump_steps, self.meter.clockwork.jumps
        if end and rows and stretch.row < rows[0] < end[0]:
            end = (rows[0], steps[0])

        def step_of(row: int) -> int:
            if index := bisect_right(fresh, row, key=itemgetter(0)):
                return fresh[index - 1][1] + row - fresh[index - 1][0]
            if index := bisect_right(rows, row):
                return steps[index - 1] + row - rows[index - 1]
            if end and end[0] > stretch.row:
                along = (end[1] - stretch.step) * (row - stretch.row) // (end[0] - stretch.row)
                return stretch.step + along
            return stretch.step + row - stretch.row

        return step_of

    def total_before(self, row: int, stretch: StepRange, end_row: int, end_total: int) -> int:
        """The total of steps' own time before a row, given the total before a later one."""
        known = min(max(row, self._first_row), end_row)
        total = end_total - sum(self.owns(known, end_row))
        if known == row:
            return total
        # The row is forgotten, so interpolate between the seals on either side of it.
        low, high = (stretch.row, stretch.total), (known, total)
        index = bisect_right(self._marks, row, key=_ROWS)
        for mark in self._marks[max(0, index - 1) : index + 1]:
            point = (mark.rows, mark.totals.get(STEP, 0))
            if low[0] < mark.rows < high[0]:
                low, high = (point, high) if mark.rows <= row else (low, point)
        return low[1] + (high[1] - low[1]) * (row - low[0]) // (high[0] - low[0])

    def step_histogram(self) -> histogram.Histogram:
        sealed = histogram.merged([self.state.histogram])
        return histogram.add(sealed, self.meter.clockwork.steps.owns)

    def step_times(self) -> StepTimes:
        return histogram.step_times(self.step_histogram(), self.meter.clockwork.steps.samples())
