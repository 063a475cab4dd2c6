"""The few facts about one run that a fleet report needs. Times are epoch seconds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from recorders.summary.findings import RootCause


@dataclass(frozen=True, kw_only=True)
class WeekUse:
    """What a run used in one week."""

    #: The week's Monday, such as `2026-01-05`. Weeks are in UTC.
    week: str
    accelerator_hours: float
    productive_accelerator_hours: float
    #: The part of the productive hours that slow steps took beyond a healthy pace.
    slow_accelerator_hours: float


@dataclass(frozen=True, kw_only=True)
class AttemptFacts:
    """One attempt."""

    number: int
    start: float
    end: float
    outcome: str
    reason: str | None
    job_id: str
    accelerators: float
    #: The time since the previous attempt, less the queue wait.
    downtime_seconds: float
    #: The part of that time in which the job waited in the scheduler's queue. None if not known.
    queue_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Loss:
    """An incident, or a finding about slow steps, with what it cost."""

    #: An incident's kind or a finding's.
    kind: str
    time: float
    root_cause: RootCause
    #: Where the culprit ran, if one was found.
    host: str | None
    gpu: str | None
    seconds: float
    accelerator_hours: float
    #: True for an incident, False for slowness.
    is_incident: bool
    #: True if it ended an attempt or sent the job back to a checkpoint.
    is_failure: bool
    #: True if the program, its user or a service that it calls explains it as well as a machine.
    is_software: bool = False
    message: str


@dataclass(frozen=True, kw_only=True)
class HostUse:
    """A period in which a run held a host."""

    host: str
    start: float
    end: float
    #: The UUIDs of the GPUs that a sampler saw in use.
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """One run."""

    #: Its path below the fleet's directory, which no other run of the fleet has.
    name: str
    outcome: str
    start: float
    end: float
    #: Its metadata by dotted key, and Slurm's facts under keys such as `slurm.user`.
    labels: Mapping[str, str]
    weeks: tuple[WeekUse, ...]
    attempts: tuple[AttemptFacts, ...]
    losses: tuple[Loss, ...]
    hosts: tuple[HostUse, ...]
    #: Whether a period cuts it at a time whose events were dropped.
    is_estimated: bool = False
