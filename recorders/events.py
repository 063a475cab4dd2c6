"""The vocabulary: events, and the entry that one recorded event becomes."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

__all__ = ["PHASES", "Entry", "Event", "SpanKind"]

#: What a start and its end enclose.
SpanKind = Literal["job", "step", "phase", "section", "call"]


class Event(enum.Enum):
    """An instant in a job's life. A `START_` and its `END_` enclose a span of time.

    The values are stored in journals: never renumber one. An end is its start plus one.
    """

    START_JOB = 2
    END_JOB = 3
    START_STEP = 4
    END_STEP = 5
    START_ACCELERATOR_INIT = 6
    END_ACCELERATOR_INIT = 7
    START_TRAINING_PREPARATION = 8
    END_TRAINING_PREPARATION = 9
    START_DATA_LOADING = 10
    END_DATA_LOADING = 11
    START_COMPILATION = 12
    END_COMPILATION = 13
    START_CHECKPOINT_SAVE = 14
    END_CHECKPOINT_SAVE = 15
    START_CHECKPOINT_RESTORE = 16
    END_CHECKPOINT_RESTORE = 17
    START_EVALUATION = 18
    END_EVALUATION = 19
    #: A phase of your own. Takes `custom_badput_event_type=` (or `name=`).
    START_CUSTOM_BADPUT_EVENT = 20
    END_CUSTOM_BADPUT_EVENT = 21
    #: A timed part of a step. Takes `name=`.
    START_SECTION = 22
    END_SECTION = 23
    #: Written by `measurement.call`. Details: `actor`, `endpoint`, and `id` to pair the two.
    START_CALL = 24
    END_CALL = 25

    #: Shows that the process is alive, about once a second. Some carry counters as details.
    HEARTBEAT = 32
    #: Values logged away from a step's end: `record(Event.VALUES, step, accuracy=0.9)`.
    VALUES = 33
    #: A section timed elsewhere, such as on a device. Takes a step, `name=` and `seconds=`,
    #: which its entry has among the details.
    SECTION_TIME = 34
    #: An exception. Details: `type`, `message`, `place`, `traceback`, `fatal`, and where known
    #: `phase`, `actor` and `endpoint`.
    FAILURE = 35
    #: How the process is ending. Details, where known: `signal` (a name), `code`, `reason`,
    #: `stacks`.
    EXIT = 36
    #: The watchdog saw a stall. Details: `phase`, `step`, `seconds`, `stacks`.
    STALL = 37
    #: The stall is over. Details: `seconds`.
    RECOVERY = 38
    #: Events were lost just before this instant. Details: `events`.
    GAP = 39
    #: The process was started, as `recorders run` saw it.
    LAUNCH = 40
    #: A sentence for `Summary.warnings`, such as what a hook cannot tell:
    #: `record(Event.WARNING, message="...")`. A sentence that is repeated is shown once.
    WARNING = 41
    #: What the job runs on from now on: `record(Event.CAPACITY, accelerators=64, slices=2)`.
    #: Details, each optional: `accelerators` (of the whole job) or `accelerators_per_rank`,
    #: `workers` (the number of ranks), `slices` (in use), `available_slices` and `total_slices`.
    #: One that is left out keeps its value. The first value of each also holds before it.
    CAPACITY = 42
    #: The next step begins a new count on purpose, as in the next trial or stage. If its number
    #: goes back, no earlier work is wasted, whatever was restored or prepared in between.
    RESET_STEPS = 43
    #: Takes back the last `END_JOB`, because more of the job followed, such as a final save. The
    #: attempt goes on until the next `END_JOB`. It does nothing after a failure.
    RESUME_JOB = 44
    #: The open step stops here unfinished, and unlabelled time follows. The next `START_STEP`
    #: resumes it. If none comes, it is not counted as a step.
    PAUSE_STEP = 45

    # Enum's own hash is a Python function, which would double the cost of `record()`.
    __hash__ = object.__hash__

    @property
    def span_kind(self) -> SpanKind | None:
        """The kind of span that this event starts or ends, or None if it stands alone."""
        return _SPAN_KINDS.get(self)

    @property
    def is_start(self) -> bool:
        """Whether this event starts a span."""
        return self in _END_OF

    @property
    def is_end(self) -> bool:
        """Whether this event ends a span."""
        return self in _START_OF

    @property
    def partner(self) -> Event | None:
        """The end of this start or the start of this end, or None if it stands alone."""
        return _END_OF.get(self) or _START_OF.get(self)

    @property
    def phase_name(self) -> str | None:
        """The key in `PHASES` of the phase that this event starts or ends, if there is one."""
        return _PHASE_NAMES.get(self)


#: The phases that have events of their own, by name, with their start and end.
PHASES: Mapping[str, tuple[Event, Event]] = {
    name: (Event[f"START_{name.upper()}"], Event[f"END_{name.upper()}"])
    for name in (
        "accelerator_init",
        "training_preparation",
        "data_loading",
        "compilation",
        "checkpoint_save",
        "checkpoint_restore",
        "evaluation",
    )
}

_PHASE_NAMES = {event: name for name, pair in PHASES.items() for event in pair}
_END_OF = {event: Event(event.value + 1) for event in Event if event.name.startswith("START_")}
_START_OF = {end: start for start, end in _END_OF.items()}
_KINDS_OF_STARTS: dict[Event, SpanKind] = {
    Event.START_JOB: "job",
    Event.START_STEP: "step",
    Event.START_SECTION: "section",
    Event.START_CALL: "call",
}
_SPAN_KINDS: dict[Event, SpanKind] = {
    event: _KINDS_OF_STARTS.get(start, "phase")
    for start, end in _END_OF.items()
    for event in (start, end)
}


@dataclass(frozen=True, slots=True)
class Entry:
    """One recorded event."""

    event: Event
    #: Nanoseconds since the epoch. Within a process, differences come from a monotonic clock.
    time_ns: int
    #: The step given with the event, if one was.
    step: int | None = None
    #: The name of a custom phase or of a section.
    name: str | None = None
    #: The loop's own numbers. They may be NaN or infinite.
    values: Mapping[str, float] = field(default_factory=dict)
    #: JSON values that some events carry; see `Event`.
    details: Mapping[str, Any] = field(default_factory=dict)
    #: A small number that tells the process's threads apart.
    thread: int = 0
    #: The job's metadata: the same object on every entry of a process.
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def time(self) -> float:
        """Seconds since the epoch."""
        return self.time_ns / 1e9
