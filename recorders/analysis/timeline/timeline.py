"""One process's history, in a form that answers questions without reading it all again."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter, itemgetter
from typing import Any

from recorders._encoding import RECORD, Batch
from recorders.analysis.timeline import histogram, stall_rule
from recorders.analysis.timeline import replay as cuts
from recorders.analysis.timeline.dispatch import Note, RecordDispatcher
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.rollup import SECTION, Part, Replay, Rollup
from recorders.analysis.timeline.span_tracker import SpanTracker
from recorders.analysis.timeline.state import (
    STEP,
    AttemptState,
    LearnedWork,
    Position,
    StallCandidate,
    State,
    StepRange,
    Totals,
    restore,
    snapshot,
)
from recorders.events import Event
from recorders.job.model import Job
from recorders.summary import StepTimes

__all__ = ["SECTION", "Header", "Liveness", "Part", "Replay", "Rollup", "Timeline"]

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
_TIME, _ROWS = attrgetter("time"), attrgetter("rows")


@dataclass(frozen=True, kw_only=True)
class Liveness:
    """What is known about a process apart from its records."""

    #: The present on the process's monotonic clock, or None if the process is over.
    now_ns: int | None = None
    #: Every record up to now has been fed, so what is open has lasted until now. Otherwise
    #: nothing is known of the time since the process was last seen.
    is_current: bool = False
    #: The process is suspended.
    is_suspended: bool = False
    #: Its ring was read, so its last events are exact, and not up to one drain old.
    is_recovered: bool = False
    #: What faulthandler wrote for it.
    stacks: str = ""


class Timeline:
    """A meter, with the columns of its steps and a mark at every seal.

    A `bounded` timeline, as in a training process, forgets the detail of old steps, and
    interpolates there. A reader's forgets nothing.
    """

    def __init__(self, header: Header, *, bounded: bool = False) -> None:
        self.header = header
        self.bounded = bounded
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

    def observe(self, now: Liveness | int | None, *, direct: bool = False) -> None:
        """Says that the process runs at `now`, on its clock; or, with None, that it is over.

        `direct` means that every record up to now has been fed, so what is open has lasted until
        now. Otherwise nothing is known of the time since the last sign of life.
        """
        if isinstance(now, Liveness):
            self.stopped = now.is_suspended
            self.salvaged = now.is_recovered
            self.stacks = now.stacks
            direct = now.is_current
            now = now.now_ns
        alive = max(self.state.alive, self.state.last)
        self.now = None if now is None else max(now, alive)
        self.seen = self.now if direct and self.now is not None else alive

    @property
    def liveness(self) -> Liveness:
        """What `observe` was last told."""
        return Liveness(
            now_ns=self.now,
            is_current=self.seen == self.now,
            is_suspended=self.stopped,
            is_recovered=self.salvaged,
            stacks=self.stacks,
        )

    @property
    def last_seen_ns(self) -> int:
        """The monotonic time of the process's latest record."""
        return max(self.state.alive, self.state.last)

    @property
    def open_attempt(self) -> AttemptState | None:
        """The attempt that has begun and not ended, if there is one."""
        return self.meter.clockwork.attempt

    @property
    def step_count(self) -> int:
        """How many steps the process has finished."""
        return self.meter.clockwork.rows()

    def recent_step_ns(self) -> list[int]:
        """Return the self times of the latest steps, oldest first."""
        return self.meter.clockwork.steps.samples()

    def position(self, mono_ns: int) -> Position:
        """Return where the training thread is at a time at or after its latest record."""
        return self.meter.clockwork.position(mono_ns)

    def open_spans(self, mono_ns: int) -> list[StallCandidate]:
        """Return what is open on the training thread, however short, with the innermost last."""
        return self.meter.clockwork.open_spans(mono_ns)

    def stall_threshold_ns(self, span: StallCandidate) -> int:
        """Return the self time beyond which a span is a stall, by what is known so far."""
        return stall_rule.limit(self.header.limits, span.label, span.earlier, span.first_step)

    def is_stall(self, span: StallCandidate) -> bool:
        """Return whether an open span, or one that has just ended, is a stall."""
        return span.own > self.stall_threshold_ns(span)

    def learned_work(self) -> list[LearnedWork]:
        """Return the long work of the open attempt that proved to be no stall, oldest first."""
        return []

    def add_note(self, event: Event, mono_ns: int, details: Mapping[str, Any]) -> None:
        """Read an event that is in no batch, such as an exit that a reader found out about."""
        self.meter.note(event, mono_ns, details)

    # Growing.

    def feed(self, batch: Batch) -> None:
        self.meter.feed(batch)
        # A replay needs no deferred values, so they are not kept.
        self._pending.append(replace(batch, late=()) if batch.late else batch)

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
        if self.bounded:
            self._forget(sum(map(len, batches)))
        return rollup

    roll_up = seal

    def adopt(self, rollups: Sequence[tuple[Rollup, Replay]]) -> None:
        """Takes rollups instead of their records. On ValueError, nothing was taken."""
        if not rollups:
            return
        state = restore(rollups[-1][0].state)
        if self._pending:
            self.seal()
        self.meter = RecordDispatcher(SpanTracker(self.header.limits, state))
        for rollup, replay in rollups:
            self._add(rollup, None if self.bounded else replay)
            if self.bounded:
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
        if not self.bounded:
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
