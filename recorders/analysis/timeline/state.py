"""What the meter remembers about a process, and its snapshot as JSON.

Times are nanoseconds on the process's own monotonic clock. A *row* is the index of a finished step
among all that the process finished. The *own* time of a step or phase is its length less that of
the phases inside it.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from recorders._encoding import NO_STEP
from recorders.analysis.timeline.histogram import Histogram

#: Labels besides the phases: a step's own time, unlabelled time, and time between attempts.
STEP, OTHER, BETWEEN = "step", "other", "between"
#: How many of a label's latest samples make its typical time.
RECENT = 50


class Totals(NamedTuple):
    """The running totals at one instant. The time between two marks is their difference."""

    time: int
    rows: int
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
    #: The step before it, and the time spent restoring since that step began.
    previous: int
    restore: int


class StallCandidate(NamedTuple):
    """A step or phase that was long enough to be a stall. The ledger decides."""

    label: str
    start: int
    end: int
    own: int
    #: The label's total at `end`.
    total: int
    step: int
    first_step: bool
    #: Five samples' worth of their median, or the fewer than five that there were.
    earlier: list[int]
    #: It never ended.
    open: bool


class LearnedWork(NamedTuple):
    """Long work that looked like stalls until it kept coming."""

    #: `recurring`: it comes at a steady period. `pace`: every span now takes this long.
    kind: Literal["recurring", "pace"]
    label: str
    #: When the first of them began, and their typical self time.
    since_ns: int
    typical_ns: int


class Position(NamedTuple):
    """Where the training thread is."""

    step: int | None
    #: The innermost phase or section, else `step` or `other`.
    phase: str
    #: When it got there.
    since: int


@dataclass(slots=True)
class SpanStats:
    """A phase, a section, or steps."""

    name: str
    #: Of what ended before the last seal.
    total: int = 0
    count: int = 0
    recent: list[int] = field(default_factory=list)
    #: Since the last seal: the own times, and for each the row that was then unfinished.
    owns: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    #: Nothing shorter is a suspect.
    floor: int = 0

    def samples(self) -> list[int]:
        return (self.recent + self.owns[-RECENT:])[-RECENT:]

    def fold(self) -> None:
        self.total, self.count = self.total + sum(self.owns), self.count + len(self.owns)
        self.recent, self.owns, self.rows = self.samples(), [], []


@dataclass(slots=True)
class Span:
    """An open step, phase or section. A section's `own` counts the sections inside it instead."""

    label: SpanStats
    start: int
    own: int = 0


@dataclass(slots=True)
class AttemptState:
    """One attempt. A process has several if it starts a job again after ending one."""

    start: Totals
    #: Set by `END_JOB`.
    end: Totals | None = None
    announced: bool = False
    first_step: int | None = None
    last_step: int | None = None
    numbered: bool = True
    first_step_start: Totals | None = None
    first_step_end: Totals | None = None
    #: The own times of the steps that followed the first, up to `RECENT`.
    early: list[int] = field(default_factory=list)
    verdict: Literal["failed", "terminated"] | None = None
    reason: str | None = None
    #: When it failed. A step that starts later opens the next attempt.
    failed_at: int | None = None
    #: As they were at `END_JOB`: when a step last started or ended, the own time of the step
    #: that was cut short, if any, and where the training thread was.
    progress: int = 0
    unfinished: int | None = None
    position: Position | None = None
    stretches: list[StepRange] = field(default_factory=list)
    suspects: list[StallCandidate] = field(default_factory=list)
    #: For `tokens`, `samples` and `flops`: their sum, and how many there were.
    amounts: dict[str, list[float]] = field(default_factory=dict)


@dataclass(slots=True)
class State:
    """Everything needed to carry on from a seal."""

    #: The next sequence number.
    next: int = 0
    names: dict[int, str] = field(default_factory=dict)
    attempts: list[AttemptState] = field(default_factory=list)
    #: The last instant at which time changed hands, and the last sign of life.
    last: int = 0
    alive: int = 0
    #: The training thread.
    thread: int = -1
    #: The last step started, when a step last started or ended, and whether it is still open.
    step: int = NO_STEP
    progress: int = 0
    stepping: bool = False
    #: Set when the next step must take the careful path.
    irregular: bool = True
    #: Time spent restoring since the last step began; None if there was no restore.
    restore: int | None = None
    #: When the current gap began: events were lost, and no step or phase has begun since.
    gap_start: int | None = None
    #: Checkpoints saved, and the rows there were if the last step that had started was finished,
    #: at the latest save. Saves with no step between them are one checkpoint.
    saves: int = 0
    saved_row: int = -1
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
    #: The meter's own counts, and the bookkeeping that heartbeats carry.
    counters: dict[str, int] = field(default_factory=dict)
    status: dict[str, Any] = field(default_factory=dict)
    lost: int = 0
    unaccounted: int = 0


def _plain(value: Any) -> Any:
    if isinstance(value, Span):
        return [value.label.name, value.start, value.own]
    if isinstance(value, SpanStats):
        return [value.name, value.total, value.count, value.recent]
    return {item.name: getattr(value, item.name) for item in fields(value)}


def snapshot(state: State) -> bytes:
    """Only right just after a seal: it leaves out each label's `owns` and `rows`."""
    return json.dumps(state, default=_plain, separators=(",", ":")).encode()


def restore(data: bytes) -> State:
    """Raises ValueError if the data is no snapshot."""
    try:
        return _restore(State(**json.loads(data)))
    except (TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError("not a snapshot") from error


def _restore(state: Any) -> State:
    def by_number(items: dict[str, Any]) -> dict[int, Any]:
        return {int(key): value for key, value in items.items()}

    def spans(items: list[Any], labels: dict[str, SpanStats]) -> list[Span]:
        return [Span(labels[name], start, own) for name, start, own in items]

    state.labels = {name: SpanStats(*item) for name, item in state.labels.items()}
    state.sections = {name: SpanStats(*item) for name, item in state.sections.items()}
    state.fixed = spans(state.fixed, state.labels)
    state.open_phases = {int(t): spans(s, state.labels) for t, s in state.open_phases.items()}
    state.open_sections = {int(t): spans(s, state.sections) for t, s in state.open_sections.items()}
    state.names, state.histogram = by_number(state.names), by_number(state.histogram)
    state.open_calls = {int(key): tuple(call) for key, call in state.open_calls.items()}
    state.values = {name: tuple(value) for name, value in state.values.items()}
    state.attempts = [AttemptState(**item) for item in state.attempts]
    for attempt in state.attempts:
        for name in ("start", "end", "first_step_start", "first_step_end"):
            setattr(attempt, name, getattr(attempt, name) and Totals(*getattr(attempt, name)))
        attempt.position = attempt.position and Position(*attempt.position)
        attempt.stretches = [StepRange(*item) for item in attempt.stretches]
        attempt.suspects = [StallCandidate(*item) for item in attempt.suspects]
    result: State = state
    return result
