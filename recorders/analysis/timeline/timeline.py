"""One process's history, in a form that answers questions without reading it all again."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from recorders._dataclasses import light_dataclass
from recorders._encoding import RECORD, Batch
from recorders.analysis.timeline import histogram, recurring, stall_archive, stall_rule
from recorders.analysis.timeline.block_sums import AttemptBlocks, BlockSums, summed_ranges
from recorders.analysis.timeline.dispatch import RecordDispatcher
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.pace import ForgottenPace, Pace, PaceSampler
from recorders.analysis.timeline.past_totals import PastTotals
from recorders.analysis.timeline.readings import Readings, is_readings_note
from recorders.analysis.timeline.rollup import SECTION, Note, Part, Pieces, Replay, Rollup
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
from recorders.analysis.timeline.step_columns import StepColumns
from recorders.events import Event
from recorders.job.model import Job

if TYPE_CHECKING:
    from recorders.summary import StepTimes

#: A rollup is due after this many records or this long. The first bounds what a reader replays.
#: The second bounds the error of a window whose edge must be interpolated.
ROLLUP_RECORDS = 4096
ROLLUP_NS = 300 * 10**9
#: Every rollup stores the whole state. Beyond this size (hundreds of attempts or rollbacks in one
#: process) a rollup waits for as many bytes of records, or the journal would grow quadratically.
_FREE_STATE_BYTES = 32768
#: What a bounded timeline keeps in full.
_KEPT_RECORDS = 131072
_KEPT_ROWS = 262144
#: Of a longer list of notes, the first and the last half of this many are kept.
_KEPT_NOTES = 200


@light_dataclass(frozen=True, kw_only=True)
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


def _kept(state: bytes, batches: list[Batch]) -> tuple[bytes, list[Batch]]:
    """Serve as a `Replay` that, unlike a closure, can be sent to another process."""
    return state, batches


class Timeline:
    """The state of one process, the columns of its steps, and its totals at every rollup.

    A `bounded` timeline, as in a training process, forgets the detail of old steps and stalls, and
    interpolates there. A reader's forgets nothing. All times are on the process's monotonic clock.
    """

    def __init__(
        self, header: Header, *, bounded: bool = False, state: State | None = None
    ) -> None:
        """Begin with no records, or with the state of a rollup."""
        self.header = header
        self.bounded = bounded
        self._use(state or State())
        #: Set by `observe`: its liveness, and how far what the process did is known.
        self.liveness = Liveness()
        self.seen = 0
        self.stall_archive = stall_archive.StallArchive(keep_each=not bounded)
        #: What its samplers have read.
        self.readings = Readings()
        #: For the ledger, which keeps here what it need not work out again for the next summary.
        self.ledger_cache: Any = None
        self._columns = StepColumns(keep_parts=not bounded)
        #: The sums of steps, and what is yet to be added: each rollup's step indexes and parts.
        self._blocks = AttemptBlocks()
        self._unsummed: list[tuple[range, Mapping[str, Part]]] = []
        self._pace = PaceSampler(self.owns, bounded=bounded)
        #: For the diagnosis, which keeps here what it found in samples that have not changed.
        self.pace_cache: dict[Any, Any] = {}
        self._notes: list[Note] = []
        self._past = PastTotals(header.limits)
        #: At the last rollup: the state, `reached`, and the time. While the state is unchanged,
        #: its snapshot may be left empty.
        self._rolled_state = b""
        self._rolled_reached = (0, 0)
        self._rolled_ns = 0
        #: Since the last rollup: the batches, and the notes of archived stalls and readings.
        self._pending: list[Batch] = []
        self._archive_notes: list[Note] = []

    def _use(self, state: State) -> None:
        self.state = state
        self._tracker = SpanTracker(self.header.limits, state)
        self._made_dispatcher: RecordDispatcher | None = None

    @property
    def _dispatcher(self) -> RecordDispatcher:
        """What changes the state. Most processes of a large run never need one."""
        if self._made_dispatcher is None:
            self._rolled_state = self._rolled_state or snapshot(self.state)
            self._made_dispatcher = RecordDispatcher(self._tracker)
        return self._made_dispatcher

    # The process.

    @property
    def job(self) -> Job:
        return self.header.job

    @property
    def notes(self) -> list[Note]:
        """Its failures, exits, stalls and recoveries, oldest first."""
        return self._notes + (self._made_dispatcher.notes if self._made_dispatcher else [])

    @property
    def last_seen_ns(self) -> int:
        """The time of the process's latest record."""
        return max(self.state.alive, self.state.last)

    @property
    def now(self) -> int | None:
        """The present, or None if the process is over."""
        return self.liveness.now_ns

    def observe(self, liveness: Liveness) -> None:
        """Say whether the process runs, and what else is known of it apart from its records."""
        self.seen = self.last_seen_ns
        if liveness.now_ns is not None:
            now_ns = max(liveness.now_ns, self.last_seen_ns)
            liveness = replace(liveness, now_ns=now_ns)
            if liveness.is_current:
                self.seen = now_ns
        self.liveness = liveness

    def epoch(self, mono_ns: int) -> float:
        """Return a time as epoch seconds."""
        return (mono_ns + self.header.offset_ns) / 1e9

    # Growing.

    def feed(self, batch: Batch) -> None:
        """Read the next batch. Records that have been read before are skipped."""
        self._dispatcher.feed(batch)
        # A replay needs no deferred values, so they are not kept.
        self._pending.append(replace(batch, late=()) if batch.late else batch)
        for attempt, stalls in self._tracker.settled:
            self._archive_notes.append(stall_archive.to_note(attempt, stalls))
            for stall in stalls:
                self.stall_archive.add(attempt, stall)
        self._tracker.settled.clear()
        for note in self._dispatcher.reading_notes:
            self._archive_notes.append(note)
            self.readings.add(note)
        self._dispatcher.reading_notes.clear()
        if self._dispatcher.revised_row is not None:
            self._pace.revise(self._dispatcher.revised_row)
            self._dispatcher.revised_row = None

    def add_note(self, event: Event, mono_ns: int, details: Mapping[str, Any]) -> None:
        """Read an event that is in no batch, such as an exit that a reader found out about."""
        self._dispatcher.note(event, mono_ns, details)

    @property
    def reached(self) -> tuple[int, int]:
        """Two readings of a process that agree on this have read the same records."""
        return self.state.next, self.state.lost

    @property
    def due(self) -> bool:
        """Whether it is time for a rollup."""
        self._rolled_ns = self._rolled_ns or self.last_seen_ns
        records = self.state.next - self._rolled_reached[0]
        if records * RECORD.size < len(self._rolled_state) - _FREE_STATE_BYTES:
            return False
        return records >= ROLLUP_RECORDS or self.last_seen_ns - self._rolled_ns >= ROLLUP_NS

    def roll_up(self, replay: Replay | None = None) -> Rollup:
        """Sum up what was fed since the last rollup. No answer depends on where rollups fall.

        Args:
            replay: Gets the batches again. Without it, they are kept in memory for `at`.
        """
        state = self.state
        tracker = self._tracker
        dispatcher = self._dispatcher
        for attempt in state.attempts:
            attempt.early = tracker.early(attempt)
        totals = tracker.totals(state.last)
        step_ns = array("q", tracker.steps.owns)
        histogram.add(state.histogram, tracker.steps.owns)
        parts = self._fresh_parts() | self._fresh_amounts()
        for label in (*state.labels.values(), *state.sections.values()):
            label.roll_up()
        rollup = Rollup(
            before=self._rolled_reached,
            after=self.reached,
            mark=totals,
            notes=dispatcher.notes + self._archive_notes,
            owns=step_ns,
            jumps=array("q", [number for jump in tracker.jumps for number in jump]),
            parts=parts,
            state=snapshot(state),
        )
        state_before = self._rolled_state
        batches = self._pending
        dispatcher.notes = []
        dispatcher.amount_parts = {}
        tracker.jumps = []
        self._pending = []
        self._archive_notes = []
        self._add(rollup, replay or partial(_kept, state_before, batches))
        self._continue_from(rollup)
        if self.bounded:
            self._forget(sum(map(len, batches)))
        return rollup

    def adopt(self, rollups: Sequence[tuple[Rollup, Replay]], state: State | None = None) -> None:
        """Take rollups in place of their records. On ValueError, nothing was taken.

        Args:
            rollups: The next rollups, each with the means to get its records.
            state: The state of the last of them, if the caller has restored it already.
        """
        if not rollups:
            return
        state = state or restore(rollups[-1][0].state, is_leader=self.job.leader)
        archived = [
            (note.attempt, stall)
            for rollup, _ in rollups
            for note in filter(stall_archive.is_archive_note, rollup.notes)
            for stall in stall_archive.from_note(note)
        ]
        if self._pending:
            self.roll_up()
        self._pace.revise(0)
        self._use(state)
        self.ledger_cache = None
        for attempt, stall in archived:
            self.stall_archive.add(attempt, stall)
        for rollup, replay in rollups:
            for note in filter(is_readings_note, rollup.notes):
                self.readings.add(note)
            self._add(rollup, None if self.bounded else replay)
            if self.bounded:
                self._forget(_KEPT_RECORDS)
        self._continue_from(rollups[-1][0])

    def keep_rows(self, rows: int) -> None:
        """Forget the columns of all but that many steps, once there are half as many again."""
        self._sum_up()
        self._pace.forget(self.step_count - rows)
        self._columns.keep(rows)

    def _continue_from(self, rollup: Rollup) -> None:
        self._rolled_state = rollup.state
        self._rolled_reached = self.reached
        self._rolled_ns = self.last_seen_ns

    def _fresh_parts(self) -> dict[str, Part]:
        labels = {**self.state.labels, **{SECTION + n: s for n, s in self.state.sections.items()}}
        return {
            name: Part(array("i", label.rows), array("f", label.owns))
            for name, label in labels.items()
            if label.rows
        }

    def _fresh_amounts(self) -> dict[str, Part]:
        return self._dispatcher.amount_parts if self.job.leader else {}

    def _add(self, rollup: Rollup, replay: Replay | None) -> None:
        self._columns.add(rollup)
        if not self.bounded:
            self._unsummed.append((range(rollup.first_index, rollup.mark.rows), rollup.parts))
        if self.job.leader:
            self._pace.add(len(rollup.owns), rollup.parts)
        self._notes += [
            note
            for note in rollup.notes
            if not stall_archive.is_archive_note(note) and not is_readings_note(note)
        ]
        del self._notes[_KEPT_NOTES // 2 : -_KEPT_NOTES // 2]
        self._past.add(rollup.mark, replay)

    def _forget(self, records: int) -> None:
        self._past.forget(records, kept_records=_KEPT_RECORDS, spacing_ns=ROLLUP_NS)
        self.keep_rows(_KEPT_ROWS)

    # What is open. Each `mono_ns` is at or after `last_seen_ns`.

    @property
    def open_attempt(self) -> AttemptState | None:
        """The attempt that has begun and not ended, if there is one."""
        return self._tracker.attempt

    def position(self, mono_ns: int) -> Position:
        """Return where the training thread is."""
        return self._tracker.position(mono_ns)

    def unfinished_step_ns(self, mono_ns: int) -> int | None:
        """Return the self time of the open step, if there is one."""
        return self._tracker.unfinished(mono_ns)

    def open_spans(self, mono_ns: int) -> list[StallCandidate]:
        """Return what is open on the training thread, however short, with the innermost last."""
        return self._tracker.open_spans(mono_ns)

    def stall_threshold_ns(self, span: StallCandidate) -> int:
        """Return the self time beyond which a span is a stall, by what is known so far."""
        return stall_rule.limit(self.header.limits, span.label, span.earlier, span.first_step)

    def is_stall(self, span: StallCandidate) -> bool:
        """Return whether an open span, or one that has just ended, is a stall."""
        return span.own > self.stall_threshold_ns(span)

    def learned_work(self) -> list[LearnedWork]:
        """Return the long work of the open attempt that proved to be no stall, oldest first."""
        known = self.open_attempt.recurrences if self.open_attempt else []
        return [recurring.describe(work) for work in known if work.was_suspected]

    # Totals.

    def at(self, mono_ns: int) -> Totals:
        """Return the totals at a time at or after the first attempt's start."""
        if mono_ns >= self.state.last:
            return self._tracker.totals(mono_ns)
        return self._past.at(mono_ns, self.state.attempts, self._since_rollup)

    def time_after(self, steps: int) -> int:
        """Return the time at which that many steps had finished. It must be at least one."""
        return self._past.time_after(steps, self.state.attempts, self._since_rollup)

    @property
    def estimated_times(self) -> set[int]:
        """The times at which `at` or `time_after` had to interpolate among dropped records."""
        return self._past.estimated_times

    def _since_rollup(self) -> tuple[bytes, Iterable[Batch]]:
        return self._rolled_state, self._pending

    # Steps. A row is the index of a step among all that the process has finished.

    @property
    def step_count(self) -> int:
        """How many steps the process has finished."""
        return self._tracker.rows()

    @property
    def first_row(self) -> int:
        """The index of the first step whose columns are kept."""
        return self._columns.first_index

    def recent_step_ns(self) -> list[int]:
        """Return the self times of the latest steps, oldest first."""
        return self._tracker.steps.samples()

    def early_step_ns(self, attempt: AttemptState) -> list[int]:
        """Return the self times of the steps that came right after an attempt's first."""
        return self._tracker.early(attempt)

    def owns(self, start: int = 0, end: int | None = None) -> array[int]:
        """Return the self times of the steps with those indexes, as far as they are kept."""
        end = self.step_count if end is None else end
        return self._columns.self_ns(start, end, self._tracker.steps.owns)

    def jumps(self) -> tuple[array[int], array[int]]:
        """Return the indexes and numbers of the steps whose number is not the last plus one.

        Where an index appears twice, the later one holds.
        """
        return self._columns.jumps(self._tracker.jumps)

    def parts(self) -> Pieces:
        """Return the pieces of each phase and section, with the step index that each counts from.

        A bounded timeline has only those since its last rollup.
        """
        return self._columns.parts(self._fresh_parts())

    def columns(self, start: int = 0) -> tuple[array[int], Pieces]:
        """Return `owns(start)` and `parts()`, with one pass over whatever is not in memory.

        The parts of the steps before that index may be left out.
        """
        return self.owns(start), self.parts()

    def long_section(self, index: int, least_ns: int) -> str | None:
        """Return the first section that once took at least that long in a step that is kept."""
        parts = self._parts_of_step(index) if index >= self.first_row else []
        long = {name for name, length_ns in parts if length_ns >= least_ns}
        return next((name for name in self.state.sections if SECTION + name in long), None)

    def _parts_of_step(self, index: int) -> list[tuple[str, float]]:
        return self._columns.parts_of_step(index, self._fresh_parts())

    def block_sums(self, steps: range) -> BlockSums:
        """Return the sums of the steps of one attempt, which have those indexes."""
        if self.bounded or steps not in summed_ranges(self.state.attempts, self.step_count):
            blocks = BlockSums()
            blocks.add(steps, self.first_row, *self.columns())
            return blocks
        self._sum_up()
        blocks = self._blocks.by_start.get(steps.start) or BlockSums()
        fresh_ns = self._tracker.steps.owns
        first_index = self._columns.end_index
        fresh = {name: [(first_index, part)] for name, part in self._fresh_parts().items()}
        if fresh or fresh_ns:
            blocks = blocks.copy()
            blocks.add(steps, first_index, fresh_ns, fresh)
        return blocks

    def _sum_up(self) -> None:
        for steps, parts in self._unsummed:
            self_ns = self._columns.self_ns(steps.start, steps.stop, ())
            self._blocks.add(self.state.attempts, steps.start, self_ns, parts)
        self._unsummed.clear()

    def forgotten_pace(self) -> ForgottenPace:
        """Return the samples of the steps that a bounded timeline has forgotten."""
        return self._pace.forgotten()

    def pace(self, steps: range) -> Pace:
        """Return a bounded sample of the steps with those indexes. Only a leader has one."""
        fresh = self._fresh_parts() | self._fresh_amounts()
        return self._pace.pace(steps, self.step_count, fresh)

    def numbering(
        self, steps: StepRange, end: tuple[int, int] | None = None
    ) -> Callable[[int], int]:
        """Return a function from a step's index to its number, good until the timeline grows.

        Args:
            steps: The range that the steps are in.
            end: The index and number of a later step in it, which help with forgotten steps.
        """
        return self._columns.numbering(steps, end, self._tracker.jumps)

    def total_before(self, row: int, steps: StepRange, end_row: int, end_total: int) -> int:
        """Return the self time of the steps before an index, given that before a later one."""
        known = min(max(row, self.first_row), end_row)
        total = end_total - sum(self.owns(known, end_row))
        if known == row:
            return total
        # The step is forgotten, so interpolate between the rollups on either side of it.
        low = (steps.row, steps.total)
        high = (known, total)
        for totals in self._past.around(row):
            if low[0] < totals.rows <= row:
                low = (totals.rows, totals.totals.get(STEP, 0))
            elif row < totals.rows < high[0]:
                high = (totals.rows, totals.totals.get(STEP, 0))
        return low[1] + (high[1] - low[1]) * (row - low[0]) // (high[0] - low[0])

    def step_histogram(self) -> histogram.Histogram:
        """Return a new histogram of the self times of all finished steps."""
        return histogram.add(histogram.merged([self.state.histogram]), self._tracker.steps.owns)

    def step_times(self) -> StepTimes:
        """Return the percentiles of all finished steps."""
        return histogram.step_times(self.step_histogram(), self.recent_step_ns())
