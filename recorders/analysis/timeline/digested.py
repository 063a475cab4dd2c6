"""A timeline that begins near a journal's end, and fetches what came before only when asked."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Protocol, TypeVar

from recorders._encoding import Batch
from recorders.analysis.timeline import stall_archive
from recorders.analysis.timeline.digest import Digest
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.readings import READINGS, Readings, Series, is_readings_note
from recorders.analysis.timeline.rollup import Note, Pieces, Replay, Rollup
from recorders.analysis.timeline.state import State, StepRange, Totals, restore
from recorders.analysis.timeline.step_columns import LATE_STEPS, StepColumns
from recorders.analysis.timeline.timeline import Timeline
from recorders.events import Event

#: The earlier steps are kept in memory, once fetched, if there are at most this many.
_KEPT_STEPS = 32_768
#: How many answers of each kind are remembered, so that the next summary need not fetch them.
_KEPT_ANSWERS = 256

#: The fields of `Totals` that rollups can be looked up by.
Key = Literal["time", "rows"]
_Answer = TypeVar("_Answer")


class History(Protocol):
    """The stored rollups of a process, at least up to the one that its digest came with."""

    def rollups(self, key: Key, above: int) -> Iterator[tuple[Rollup, Replay]]:
        """Yield the rollups in order, from the first whose totals have a key above that value."""


def _readings_with(latest: dict[str, dict[str, float]]) -> Readings:
    readings = Readings()
    for name, by_device in latest.items():
        values = {device: {name: value} for device, value in by_device.items()}
        readings.add(Note(0, Event.HEARTBEAT.name, -1, {READINGS: values}))
    return readings


class _DeferredReadings(Readings):
    """Readings whose series are put together when they are first looked at."""

    def __init__(self, history: History, latest: dict[str, dict[str, float]] | None) -> None:
        self._history = history
        self._whole: Readings | None = None
        #: Until then: the notes since the digest, and the latest values if the digest has them.
        self._later: list[Note] = []
        self._recent = None if latest is None else _readings_with(latest)

    def add(self, note: Note) -> None:
        if self._whole:
            self._whole.add(note)
            return
        if self._recent:
            self._recent.add(note)
        self._later.append(note)

    def drop_notes(self) -> None:
        self._later = []

    def latest(self) -> dict[str, dict[str, float]]:
        return self._recent.latest() if self._recent else super().latest()

    @property
    def series(self) -> dict[tuple[str, str], Series]:  # type: ignore[override]
        if self._whole is None:
            whole = Readings()
            for rollup, _ in self._history.rollups("rows", -1):
                for note in filter(is_readings_note, rollup.notes):
                    whole.add(note)
            for note in self._later:
                whole.add(note)
            self._whole = whole
            self._later = []
            self._recent = None
        return self._whole.series


class DigestedTimeline(Timeline):
    """Gives the same answers as a timeline that has read everything."""

    def __init__(
        self,
        header: Header,
        history: History,
        *,
        digest: Digest,
        rollup: Rollup,
        state: State,
        notes: Sequence[Note],
    ) -> None:
        """Begin after a rollup. Raises ValueError if the notes are malformed.

        Args:
            header: The process's header.
            history: Fetches that rollup and the earlier ones.
            digest: The digest of all those rollups.
            rollup: The rollup that the digest came with.
            state: Its state, restored.
            notes: The notes of all those rollups. Readings may be left out.
        """
        super().__init__(header, state=state)
        self._history = history
        self._base = rollup.mark
        self._base_sequence = rollup.after[0]
        self._deferred = _DeferredReadings(history, digest.readings)
        self.readings = self._deferred
        for note in filter(stall_archive.is_archive_note, notes):
            for stall in stall_archive.from_note(note):
                self.stall_archive.add(note.attempt, stall)
        self._columns.first_index = rollup.mark.rows
        self._has_jumps = digest.jumps is not None
        jumps = array("q", digest.jumps or ())
        self._add(rollup._replace(notes=notes, owns=array("q"), jumps=jumps, parts={}), None)
        self._continue_from(rollup._replace(state=b""))
        self._blocks = digest.blocks
        self._unsummed.clear()
        #: The columns of the records before this sequence number are not in memory.
        self._first_held_sequence = rollup.after[0]
        #: The last step index that they can say something about.
        self._unread_rows = rollup.mark.rows
        #: Steps before this index count as forgotten.
        self._first_row = 0
        self._is_trimmed = False
        self._answers: dict[tuple[object, ...], Any] = {}
        if digest.pace:
            # The later samples come from the few rollups that the process itself still held.
            rollups = self._unread(digest.pace.steps)
            self._pace.resume(digest.pace, rollups[0].first_index)
            for earlier in rollups:
                self._pace.add(len(earlier.owns), earlier.parts)
            self._hold(rollups)

    def note_history_extended(self) -> None:
        """Note that the history now holds all records that have been read."""
        self._deferred.drop_notes()

    def put_away(self, replay: Replay) -> None:
        """Roll up, and free all that only the feeding of further records needs."""
        stored_rows = self._columns.end_index
        self.roll_up(replay)
        self._stored_rows = stored_rows
        self._use(self.state)
        self._rolled_state = b""

    def _add(self, rollup: Rollup, replay: Replay | None) -> None:
        super()._add(rollup, replay)
        #: The steps up to the last rollup that a reader of everything would have too.
        self._stored_rows = rollup.mark.rows

    def _remembered(self, question: tuple[object, ...], find: Callable[[], _Answer]) -> _Answer:
        if question not in self._answers:
            if len(self._answers) >= _KEPT_ANSWERS:
                self._answers.clear()
            self._answers[question] = find()
        answer: _Answer = self._answers[question]
        return answer

    # Totals.

    def at(self, mono_ns: int) -> Totals:
        if mono_ns >= self._base.time:
            return super().at(mono_ns)
        attempts = self.state.attempts
        return self._remembered(
            ("at", mono_ns),
            lambda: self._past.replayed(*self._records("time", mono_ns), mono_ns, attempts),
        )

    def time_after(self, steps: int) -> int:
        if steps > self._base.rows:
            return super().time_after(steps)
        attempts = self.state.attempts
        return self._remembered(
            ("time", steps),
            lambda: self._past.replayed_time(*self._records("rows", steps - 1), steps, attempts),
        )

    def _records(self, key: Key, above: int) -> tuple[State, Iterable[Batch]]:
        _, replay = next(self._history.rollups(key, above))
        state, batches = replay()
        return restore(state, migrate=False), batches

    # Steps.

    @property
    def first_row(self) -> int:
        return self._first_row

    def keep_rows(self, rows: int) -> None:
        self._is_trimmed = True
        if self._stored_rows - self._first_row > rows * 3 // 2:
            self._first_row = self._stored_rows - rows
            self._sum_up()
            self._columns.forget_before(self._first_row)

    def _unread(self, start: int, end: int | None = None) -> list[Rollup]:
        """Return the rollups that are not in memory and hold something of those steps."""
        return [rollup._replace(notes=(), state=b"") for rollup in self._each_unread(start, end)]

    def _each_unread(self, start: int, end: int | None) -> Iterator[Rollup]:
        if start > self._unread_rows:
            return
        for rollup, _ in self._history.rollups("rows", start - 1):
            if rollup.after[0] > self._first_held_sequence:
                return
            yield rollup
            if end is not None and rollup.mark.rows >= end:
                return

    def _hold(self, rollups: Sequence[Rollup]) -> None:
        """Keep the columns of the rollups that come right before those in memory."""
        if rollups:
            self._columns.prepend(_columns_of(rollups))
            self._first_held_sequence = rollups[0].before[0]
            self._unread_rows = rollups[0].first_index if self._first_held_sequence else -1

    def owns(self, start: int = 0, end: int | None = None) -> array[int]:
        start = max(start, self._first_row)
        end = self.step_count if end is None else end
        unread_end = min(end, self._columns.first_index)
        if start >= unread_end:
            return super().owns(start, end)

        def fetch() -> array[int]:
            rollups = self._each_unread(start + 1, unread_end)
            first = next(rollups)
            self_ns = first.owns[start - first.first_index :]
            for rollup in rollups:
                self_ns.extend(rollup.owns)
            return self_ns[: unread_end - start]

        is_short = unread_end - start <= _KEPT_STEPS
        earlier = self._remembered(("owns", start, unread_end), fetch) if is_short else fetch()
        return earlier + super().owns(start, end)

    def parts(self) -> Pieces:
        return self.columns()[1]

    def columns(self, start: int = 0) -> tuple[array[int], Pieces]:
        start = max(start, self._first_row)
        unread_count = self._columns.first_index - start
        rollups = self._unread(start)
        if not rollups or self._is_trimmed or unread_count <= _KEPT_STEPS:
            self._hold(rollups)
            return self.owns(start), super().parts()
        earlier = _columns_of(rollups)
        pieces = earlier.parts({})
        for name, later in super().parts().items():
            pieces.setdefault(name, []).extend(later)
        return earlier.self_ns(start, earlier.end_index, ()) + super().owns(start), pieces

    def _parts_of_step(self, index: int) -> list[tuple[str, float]]:
        def fetch() -> list[tuple[str, float]]:
            rollups = self._unread(index, index + LATE_STEPS + 1)
            return _columns_of(rollups).parts_of_step(index, {}) if rollups else []

        question = ("parts", index, self._first_held_sequence)
        return self._remembered(question, fetch) + super()._parts_of_step(index)

    def jumps(self) -> tuple[array[int], array[int]]:
        self._fetch_jumps()
        return super().jumps()

    def numbering(
        self, steps: StepRange, end: tuple[int, int] | None = None
    ) -> Callable[[int], int]:
        def step_of(index: int) -> int:
            self._fetch_jumps()
            return Timeline.numbering(self, steps, end)(index)

        return super().numbering(steps, end) if self._has_jumps else step_of

    def _fetch_jumps(self) -> None:
        if not self._has_jumps:
            jumps = array("q")
            for rollup, _ in self._history.rollups("rows", -1):
                if rollup.after[0] > self._base_sequence:
                    break
                jumps.extend(rollup.jumps)
            self._columns.prepend_jumps(jumps)
            self._has_jumps = True


def _columns_of(rollups: Sequence[Rollup]) -> StepColumns:
    columns = StepColumns(keep_parts=True)
    columns.first_index = rollups[0].first_index
    for rollup in rollups:
        columns.add(rollup)
    return columns
