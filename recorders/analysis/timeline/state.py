"""What is remembered about one process while its records are read.

Times are nanoseconds on the process's monotonic clock. The *self time* of a step or phase is its
length less that of the phases inside it. A *step index* counts the steps that the process has
finished, whatever their numbers.

Rollups store these classes: a dataclass by its field names, and a named tuple in its order. So
some fields keep short names, such as `own` for a self time and `row` for a step index.
"""

from __future__ import annotations

import json
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal, NamedTuple

from recorders._dataclasses import light_dataclass
from recorders._encoding import NO_STEP, bits_float
from recorders.analysis.timeline import losses
from recorders.analysis.timeline.histogram import Histogram
from recorders.analysis.timeline.step_rule import REINIT_PHASES

#: Labels besides the phases: a step's self time, unlabelled time, and time between attempts.
STEP = "step"
OTHER = "other"
BETWEEN = "between"
SAVE = "checkpoint_save"
RESTORE = "checkpoint_restore"
#: How many of a label's latest samples make its typical time.
RECENT = 50
#: How many times long work must come before it counts as recurring.
RECURRENCES = 5
#: How many of an attempt's latest stages or trials are told apart.
MAX_STAGES = 32
#: Raise this when the state or the rules that fill it change, and extend `_migrate`.
REVISION = 4
#: A shorter wait at an attempt's end is not worth a replay of the records.
_SHORTEST_FINAL_WAIT_NS = 30 * 10**9
#: Nor are the values of fewer steps than this, which show neither a slowdown nor a jump.
_FEWEST_STEPS_WITH_VALUES = 16


class Totals(NamedTuple):
    """The running totals at one instant. The time between two instants is their difference."""

    time: int
    #: Steps finished so far.
    rows: int
    #: Self time by label.
    totals: dict[str, int]
    #: Checkpoints saved so far.
    saves: int = 0


class StepRange(NamedTuple):
    """The start of a series of steps whose numbers do not go back."""

    kind: Literal["attempt", "rollback", "reset"]
    step: int
    row: int
    #: The total of the label `step` when it began.
    total: int
    time: int
    #: The step before it, and the time since that step spent restoring and initialising again.
    previous: int
    restore: int
    reinit: int = 0


class StallCandidate(NamedTuple):
    """A step or phase that was long enough to be a stall. The ledger decides whether it is one."""

    label: str
    start: int
    end: int
    #: Its self time.
    own: int
    #: The label's total at `end`.
    total: int
    step: int
    first_step: bool
    #: Five copies of the typical time, or the fewer than five samples that there were.
    earlier: list[int]
    #: It never ended.
    open: bool
    #: How many of its label had ended before it. For unlabelled time, how many steps had.
    ordinal: int = -1


class LearnedWork(NamedTuple):
    """Long work that looked like stalls until it kept coming."""

    #: `recurring`: it comes at a steady period. `pace`: every span now takes this long.
    kind: Literal["recurring", "pace"]
    label: str
    #: When the first of them began, and their typical self time.
    since_ns: int
    typical_ns: int


#: What a period is counted in: step numbers, spans of the label, or nanoseconds between two.
PeriodUnit = Literal["step", "ordinal", "time"]


@light_dataclass(slots=True, kw_only=True)
class Recurrence:
    """Long work of one label that comes at a steady period."""

    label: str
    unit: PeriodUnit
    period: int
    #: False if the period varies a little from one time to the next.
    is_exact: bool
    #: Where it last came, in the period's unit.
    last: int
    since_ns: int
    #: Its median self time when it was learned, and its latest self times.
    typical_ns: int
    recent_ns: list[int]
    #: Whether any of the first few passed the threshold for a stall.
    was_suspected: bool


class Standstill(NamedTuple):
    """A long time in which the process is known not to have worked."""

    start: int
    end: int
    #: True if it waited for other ranks, and False if it did nothing at all.
    is_waiting: bool


class Position(NamedTuple):
    """Where the training thread is."""

    step: int | None
    #: The innermost phase or section, else `step` or `other`.
    phase: str
    #: When it got there.
    since: int


class CapacityChange(NamedTuple):
    """The capacity that holds from one instant on. See `Event.CAPACITY`."""

    at: Totals
    capacity: dict[str, float]


@dataclass(slots=True)
class SpanStats:
    """The totals and samples of a phase, of a section, or of steps."""

    name: str
    #: Of what ended before the last rollup.
    total: int = 0
    count: int = 0
    #: An array, since a reader of thousands of processes holds many of these.
    recent: Sequence[int] = field(default_factory=partial(array, "q"))
    #: Since the last rollup: the self times, and for each the index of the step then unfinished.
    owns: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    #: Nothing shorter can be a stall.
    floor: int = 0

    @property
    def finished_count(self) -> int:
        """How many have ended."""
        return self.count + len(self.owns)

    def finished_ns(self) -> int:
        """Return the self time of all that have ended."""
        return self.total + sum(self.owns)

    def samples(self) -> list[int]:
        """Return the latest self times, oldest first."""
        return [*self.recent, *self.owns[-RECENT:]][-RECENT:]

    def roll_up(self) -> None:
        """Move what ended since the last rollup into the totals."""
        self.total = self.finished_ns()
        self.count = self.finished_count
        self.recent = array("q", self.samples())
        self.owns = []
        self.rows = []


@dataclass(slots=True)
class Span:
    """An open step, phase or section. A section's `own` counts the sections inside it instead."""

    label: SpanStats
    start: int
    own: int = 0


@light_dataclass(slots=True, kw_only=True)
class AttemptState:
    """One attempt. A process has several if it starts a job again after ending one."""

    start: Totals
    #: Set by `END_JOB`.
    end: Totals | None = None
    #: Whether it has had its `START_JOB`.
    announced: bool = False
    first_step: int | None = None
    last_step: int | None = None
    numbered: bool = True
    first_step_start: Totals | None = None
    first_step_end: Totals | None = None
    #: The self times of the steps that followed the first, up to `RECENT`.
    early: list[int] = field(default_factory=list)
    #: Its outcome, if an event has told it.
    verdict: Literal["failed", "terminated"] | None = None
    reason: str | None = None
    #: When it failed. A step that starts later opens the next attempt.
    failed_at: int | None = None
    #: As they were at `END_JOB`: when a step last started or ended, the self time of the step
    #: that was cut short, if any, and where the training thread was.
    progress: int = 0
    unfinished: int | None = None
    position: Position | None = None
    #: Its ranges of steps.
    stretches: list[StepRange] = field(default_factory=list)
    #: Its stall candidates, less the older ones, which are in the `StallArchive`.
    suspects: list[StallCandidate] = field(default_factory=list)
    recurrences: list[Recurrence] = field(default_factory=list)
    standstills: list[Standstill] = field(default_factory=list)
    #: For `tokens`, `samples` and `flops`: their sum, and how many there were.
    amounts: dict[str, list[float]] = field(default_factory=dict)
    #: For the same names: the step that the latest belonged to, and how many were not the first
    #: of their step.
    amount_repeats: dict[str, tuple[int, int]] = field(default_factory=dict)
    #: The total of the label `step` that each of its last two checkpoints holds.
    saved_totals: list[int] = field(default_factory=list)
    #: The steps at which its latest checkpoints were saved.
    saved_steps: list[int] = field(default_factory=list)
    #: By name: its training losses, and the norm of its gradient.
    loss_tracks: dict[str, losses.LossTrack] = field(default_factory=dict)
    #: The step index at which each of its latest stages or trials began, up to `MAX_STAGES`.
    stage_rows: list[int] = field(default_factory=list)


@light_dataclass(slots=True, kw_only=True)
class State:
    """Everything needed to carry on from a rollup."""

    revision: int = REVISION
    #: The next sequence number.
    next: int = 0
    names: dict[int, str] = field(default_factory=dict)
    attempts: list[AttemptState] = field(default_factory=list)
    #: The time up to which the totals are complete, and that of the latest other record.
    last: int = 0
    alive: int = 0
    #: The training thread.
    thread: int = -1
    #: The last step started, when a step last started or ended, and whether it is still open.
    step: int = NO_STEP
    progress: int = 0
    stepping: bool = False
    #: Set when the next step must take the slow path.
    irregular: bool = True
    #: Time spent restoring since the last step began. None if the model was not loaded again.
    restore: int | None = None
    #: Time spent initialising again since the last step began.
    reinit: int = 0
    #: Set by `RESET_STEPS`, until the next step.
    reset_expected: bool = False
    #: When the current gap began: events were lost, and no step or phase has begun since.
    gap_start: int | None = None
    #: Checkpoints saved, and how many steps had started at the latest save. Saves with no step
    #: between them are one checkpoint.
    saves: int = 0
    saved_row: int = -1
    #: The total of the label `step`, and the step, when the latest save on another thread began.
    saving_total: int = 0
    saving_step: int = NO_STEP
    #: The length that the next `SECTION_TIME` has.
    length: int = 0
    labels: dict[str, SpanStats] = field(default_factory=dict)
    sections: dict[str, SpanStats] = field(default_factory=dict)
    #: The spans of `STEP`, `OTHER` and `BETWEEN`, which are used again and again.
    fixed: list[Span] = field(default_factory=list)
    #: By thread, outermost first.
    open_phases: dict[int, list[Span]] = field(default_factory=dict)
    open_sections: dict[int, list[Span]] = field(default_factory=dict)
    #: By id: name, start and thread.
    open_calls: dict[int, tuple[str, int, int]] = field(default_factory=dict)
    background: dict[str, int] = field(default_factory=dict)
    histogram: Histogram = field(default_factory=dict)
    #: By name: the time and the bits of the latest.
    values: dict[str, tuple[int, int]] = field(default_factory=dict)
    #: Faults found in the records, and the details that heartbeats carry.
    counters: dict[str, int] = field(default_factory=dict)
    status: dict[str, Any] = field(default_factory=dict)
    #: The sentences of `WARNING` events.
    warnings: list[str] = field(default_factory=list)
    #: The first value of each key of `CAPACITY` events, and each later change.
    capacity: dict[str, float] = field(default_factory=dict)
    capacity_changes: list[CapacityChange] = field(default_factory=list)
    #: Records that were lost, and the length of the gaps that have ended.
    lost: int = 0
    unaccounted: int = 0


def snapshot(state: State) -> bytes:
    """Return the state as JSON. It is complete only just after a rollup."""
    return json.dumps(state, default=_to_json, separators=(",", ":")).encode()


def restore(data: bytes, *, migrate: bool = True, is_leader: bool = False) -> State:
    """Return the state of a snapshot.

    Args:
        data: What `snapshot` gave, in this release or an earlier one.
        migrate: Whether the state must be what today's rules would have come to.
        is_leader: Whether it is the leader's, whose amounts and losses are needed step by step.

    Raises:
        ValueError: The data is no snapshot, or one that today's rules cannot carry on from.
    """
    try:
        state = _from_json(State(**{"revision": 1, **json.loads(data)}))
        if migrate and state.revision != REVISION:
            _migrate(state, is_leader=is_leader)
    except (TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError("not a snapshot") from error
    return state


def _migrate(state: State, *, is_leader: bool) -> None:
    """Take over a state of an earlier revision, unless today's rules would have given another.

    The reader then replays the records, which is slower and gives the right result.
    """
    if state.revision not in range(1, REVISION):
        raise ValueError("a later revision")
    if state.revision < 2:
        _check_accounting(state)
    if state.revision < 3:
        _check_values(state, is_leader=is_leader)
    # Only the latest waits are known. An earlier one between steps stays unlabelled.
    sync = state.sections.get("sync")
    if sync and max(sync.recent, default=0) > _SHORTEST_FINAL_WAIT_NS:
        raise ValueError("whether it waited between steps is not known")
    state.revision = REVISION


def _check_values(state: State, *, is_leader: bool) -> None:
    """Raise ValueError if the history of the loop's values, which the state lacks, matters."""
    latest = [bits for name, (_, bits) in state.values.items() if losses.is_followed(name)]
    if not all(math.isfinite(bits_float(bits)) for bits in latest):
        raise ValueError("when its loss turned non-finite is not known")
    has_values = latest or any(attempt.amounts for attempt in state.attempts)
    if is_leader and has_values and state.labels[STEP].count >= _FEWEST_STEPS_WITH_VALUES:
        raise ValueError("the loss and the amounts of each step are not known")


def _check_accounting(state: State) -> None:
    """Raise ValueError if today's rules of accounting may differ from the first release's."""
    if SAVE in state.background:
        raise ValueError("what its background saves hold is not known")
    latest = {name: label.total for name, label in state.labels.items()}
    for attempt in state.attempts:
        if len(attempt.suspects) >= RECURRENCES:
            raise ValueError("its stalls may be recurring work")
        died_unlabelled = attempt.verdict and attempt.position and attempt.position.phase == OTHER
        idle_ns = attempt.end.time - attempt.progress if attempt.end else 0
        if died_unlabelled and idle_ns > _SHORTEST_FINAL_WAIT_NS:
            raise ValueError("how long it waited before it ended is not known")
        before = attempt.first_step_start
        after = attempt.end.totals if attempt.end else latest
        if before and any(after.get(n, 0) > before.totals.get(n, 0) for n in REINIT_PHASES):
            raise ValueError("it may have rolled back by initialising again")


def _to_json(value: Any) -> Any:
    if isinstance(value, Span):
        return [value.label.name, value.start, value.own]
    if isinstance(value, SpanStats):
        return [value.name, value.total, value.count, list(value.recent)]
    return {item.name: getattr(value, item.name) for item in fields(value)}


def _from_json(state: Any) -> State:
    """Turn the lists and string keys of JSON back into the state's types, in place."""

    def by_number(items: dict[str, Any]) -> dict[int, Any]:
        return {int(key): value for key, value in items.items()}

    def spans(items: list[Any], labels: dict[str, SpanStats]) -> list[Span]:
        return [Span(labels[name], start, self_ns) for name, start, self_ns in items]

    def stats(name: str, total: int, count: int, recent: list[int]) -> SpanStats:
        return SpanStats(name, total, count, array("q", recent))

    state.labels = {name: stats(*item) for name, item in state.labels.items()}
    state.sections = {name: stats(*item) for name, item in state.sections.items()}
    state.fixed = spans(state.fixed, state.labels)
    state.open_phases = {int(t): spans(s, state.labels) for t, s in state.open_phases.items()}
    state.open_sections = {int(t): spans(s, state.sections) for t, s in state.open_sections.items()}
    state.names = by_number(state.names)
    state.histogram = by_number(state.histogram)
    state.open_calls = {int(key): tuple(call) for key, call in state.open_calls.items()}
    state.values = {name: tuple(value) for name, value in state.values.items()}
    state.capacity_changes = [
        CapacityChange(Totals(*at), capacity) for at, capacity in state.capacity_changes
    ]
    state.attempts = [_attempt_from_json(AttemptState(**item)) for item in state.attempts]
    result: State = state
    return result


def _attempt_from_json(attempt: Any) -> Any:
    for name in ("start", "end", "first_step_start", "first_step_end"):
        if getattr(attempt, name) is not None:
            setattr(attempt, name, Totals(*getattr(attempt, name)))
    if attempt.position is not None:
        attempt.position = Position(*attempt.position)
    attempt.stretches = [StepRange(*item) for item in attempt.stretches]
    attempt.suspects = [StallCandidate(*item) for item in attempt.suspects]
    attempt.recurrences = [Recurrence(**item) for item in attempt.recurrences]
    attempt.loss_tracks = {name: losses.from_json(t) for name, t in attempt.loss_tracks.items()}
    attempt.standstills = [Standstill(*item) for item in attempt.standstills]
    attempt.amount_repeats = {name: tuple(item) for name, item in attempt.amount_repeats.items()}
    if not all(item.period > 0 and item.recent_ns for item in attempt.recurrences):
        raise ValueError("bad recurring work")
    return attempt
