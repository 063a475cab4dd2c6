"""What is known about a run: the data that recorders and reports format. Times are seconds."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from recorders.summary.findings import Finding, RootCause

Outcome = Literal["running", "completed", "failed", "terminated", "killed"]


@dataclass(frozen=True)
class Attempt:
    """One life of the job, on the leader's timeline."""

    #: Epoch seconds. `end` is the last sign of life, or now while it runs.
    start: float
    end: float
    first_step: int | None
    #: The last step it started.
    last_step: int | None
    outcome: Outcome
    #: What ended it, on evidence only: an exception's type, a signal, or a scheduler's word.
    reason: str | None = None
    host: str = ""
    world_size: int = 1
    job_id: str = ""
    #: The attempt's time by category, without the downtime before it.
    seconds: Mapping[str, float] = field(default_factory=dict)
    #: Its place in the whole run, from 1, also in the summary of a window.
    number: int = 1
    #: How long its process had been starting up before `start`, since the attempt before. The
    #: run counts that as `training_preparation`, and not as downtime.
    launch_seconds: float = 0.0
    #: How many accelerators it held, averaged over time if that changed.
    accelerators: float = 0.0


@dataclass(frozen=True)
class Incident:
    """One interruption and what it cost. Incidents never overlap, so their times can be added."""

    #: `restart`: an attempt ended badly. `rollback`: a process went back to an earlier step.
    #: `stall`: a step or phase stalled and recovered. `pause`: a completed run was continued.
    #: The first two are disruptions.
    kind: Literal["restart", "rollback", "stall", "pause"]
    #: When progress stopped, in epoch seconds.
    time: float
    #: An index into `Summary.attempts`.
    attempt: int
    step: int | None
    #: The attempt's reason or outcome, the rank that brought it down, or the phase that stalled.
    cause: str
    #: Stalled, before the attempt ended or recovered.
    notice_seconds: float = 0.0
    downtime_seconds: float = 0.0
    #: From the start of the next process to its first step, less the restore, plus that step's
    #: compilation. For a rollback, the time spent initialising again.
    startup_seconds: float = 0.0
    restore_seconds: float = 0.0
    redone_seconds: float = 0.0
    redone_steps: int = 0
    #: The sum of the five parts.
    seconds: float = 0.0
    cost: float | None = None
    #: The `id` of the finding that explains it, the culprit's host and the finding's root cause.
    finding_id: str | None = None
    host: str | None = None
    root_cause: RootCause = "unknown"
    #: Each part of `seconds` times the accelerators that the job had during it.
    accelerator_hours: float = 0.0


@dataclass(frozen=True)
class StepTimes:
    """The self time of finished steps: a step less the phases inside it."""

    #: `(mean seconds, count)` for each occupied bucket, rising. A bucket is under 0.8% wide.
    buckets: tuple[tuple[float, int], ...] = field(default=(), repr=False)
    count: int = 0
    total: float = 0.0
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    max: float | None = None
    #: The median of the last 50 steps, and their mean absolute distance from it.
    recent: float | None = None
    deviation: float | None = None

    def counts(self, bounds: Sequence[float], *, upper_inclusive: bool = True) -> list[int]:
        """Steps in each of the `len(bounds) + 1` buckets that the rising bounds make."""
        place = bisect_left if upper_inclusive else bisect_right
        counts = [0] * (len(bounds) + 1)
        for seconds, count in self.buckets:
            counts[place(bounds, seconds)] += count
        return counts


@dataclass(frozen=True)
class Window:
    """The breakdown of the run's most recent stretch."""

    #: The window's nominal length. `elapsed_seconds` is less while the run is younger.
    window_seconds: int
    elapsed_seconds: float
    goodput: float
    seconds: Mapping[str, float]
    slice_efficiency: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Advice:
    """One thing to know or change, in a plain sentence."""

    kind: Literal["checkpoint_interval", "lost_time"]
    message: str
    #: The figures behind the sentence.
    figures: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Summary:
    """The state of a run so far."""

    run: str
    metadata: Mapping[str, Any] = field(default_factory=dict)
    #: True when the totals cover every attempt of the run. False in a process that is not the
    #: leader, and in the leader until it has read the earlier attempts: they then cover this
    #: process alone, and must not be published as the run's.
    whole_run: bool = True
    outcome: Outcome = "running"
    #: Epoch seconds; None before the first event.
    start: float | None = None
    end: float | None = None
    elapsed_seconds: float = 0.0
    #: `productive` over elapsed, from 0 to 1.
    goodput: float = 0.0
    seconds: Mapping[str, float] = field(default_factory=dict)
    #: The same in integers, which add up to the elapsed time exactly.
    nanoseconds: Mapping[str, int] = field(default_factory=dict, repr=False)
    windows: tuple[Window, ...] = ()

    #: The last step that the latest attempt started.
    last_step: int | None = None
    #: The last step that finished and was kept.
    last_productive_step: int | None = None
    kept_steps: int = 0
    redone_steps: int = 0
    #: Checkpoints that the training thread saved. Saves with no step between them count as one.
    checkpoints: int = 0
    step_time: StepTimes = field(default_factory=StepTimes)
    #: The same for the latest process alone. It only grows, so it suits a cumulative histogram.
    process_step_time: StepTimes = field(default_factory=StepTimes, repr=False)
    #: The latest of each of the loop's values. They may be NaN or infinite.
    values: Mapping[str, float] = field(default_factory=dict)
    #: Time in sections, and in phases on other threads. Neither is a category. Where a hook times
    #: sections on only some steps, so does the total.
    section_seconds: Mapping[str, float] = field(default_factory=dict)
    background_seconds: Mapping[str, float] = field(default_factory=dict)
    #: How many times each phase ran on the training thread.
    phase_counts: Mapping[str, int] = field(default_factory=dict)

    #: Where a running job is: a phase, a section, `step` or `other`.
    phase: str | None = None
    stalled: bool = False
    #: While it runs: the time since a step last started or ended, or since the job began.
    seconds_since_step: float | None = None

    disruptions: int = 0
    attempts: tuple[Attempt, ...] = ()
    incidents: tuple[Incident, ...] = ()
    findings: tuple[Finding, ...] = ()
    advice: tuple[Advice, ...] = ()

    accelerator_hours: float = 0.0
    productive_accelerator_hours: float = 0.0
    #: Where known: `tokens_per_second`, `samples_per_second` and `mfu` over productive time,
    #: and each with the prefix `effective_` over elapsed time.
    throughput: Mapping[str, float] = field(default_factory=dict)
    #: Money by category; empty without a price.
    cost: Mapping[str, float] = field(default_factory=dict)

    #: What went wrong in measuring, by name, such as `lost_events` or `gcp.export_errors`.
    counters: Mapping[str, int] = field(default_factory=dict)
    #: What a reader should know before trusting the numbers, in sentences.
    warnings: tuple[str, ...] = ()
    #: Productive time since the last checkpoint. It is lost if a failed run is never resumed.
    unsaved_seconds: float = 0.0
    #: Stalls that count in `seconds` and are not in `incidents`. A training process lists only the
    #: latest of each attempt. A reader lists all.
    unlisted_stalls: int = 0
    #: What it ran on at the end: `accelerators`, and whatever `Event.CAPACITY` stated.
    capacity: Mapping[str, float] = field(default_factory=dict)
    #: The shares of `total_slices` that were `stepping` and `available`, averaged over time.
    #: Empty unless the job stated its slices.
    slice_efficiency: Mapping[str, float] = field(default_factory=dict)
    #: Time between `start` and `end` that the reader left out. It is not in `elapsed_seconds`.
    excluded_seconds: float = 0.0
    #: Productive time beyond the run's own healthy pace, from slowdowns and stragglers. Noise is
    #: not counted, and no second is counted twice.
    slow_step_seconds: float = 0.0

    @property
    def effective_goodput(self) -> float:
        """Productive time less `slow_step_seconds`, over elapsed time, from 0 to 1."""
        if not self.elapsed_seconds:
            return self.goodput
        return max(0.0, self.goodput - self.slow_step_seconds / self.elapsed_seconds)

    #: What the samplers last read in the latest process, by name and then by device. The device is
    #: "" where a reading has none.
    readings: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def largest_losses(self) -> list[tuple[str, float]]:
        """Return the categories of badput that took any time, with their seconds, largest first."""
        losses = [item for item in self.seconds.items() if item[0] != "productive" and item[1] > 0]
        return sorted(losses, key=lambda item: -item[1])

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON values, as `recorders report --json` prints them."""
        data = asdict(self)
        del data["nanoseconds"], data["process_step_time"], data["step_time"]["buckets"]
        data["effective_goodput"] = self.effective_goodput
        return {key: strict_json(value) for key, value in data.items()}


def strict_json(value: Any) -> Any:
    """Returns the value with lists for tuples, and None for NaN and the infinities."""
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float) and value - value != 0:
        return None
    return value
