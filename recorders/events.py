"""The vocabulary: events, and the entry that one recorded event becomes."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

__all__ = ["PHASES", "Entry", "Event"]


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

    #: The pump's sign of life, about once a second. Some carry bookkeeping in their details.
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

    # Enum's own hash is a Python function, which would double the cost of `record()`.
    __hash__ = object.__hash__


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
