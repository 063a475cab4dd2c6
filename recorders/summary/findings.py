"""What went wrong in a run, on which process, why, and what to do about it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["crash", "hang", "straggler", "slowdown", "divergence", "crash_loop"]
Action = Literal["restart", "exclude_host", "stop", "none"]
RootCause = Literal[
    "gpu_out_of_memory",
    "host_out_of_memory",
    "gpu_hardware",
    "host_lost",
    "network",
    "storage",
    "data",
    "numerical",
    "user_code",
    "environment",
    "preempted",
    "garbage_collection",
    "cpu_contention",
    "peer_lost",
    "unknown",
]


@dataclass(frozen=True, kw_only=True)
class FindingKind:
    """What all findings of one kind have in common."""

    #: A heading for reports, such as "Crash loop".
    title: str
    #: Whether it can end an attempt.
    fatal: bool
    #: Whether the job takes no steps while it lasts.
    stops_progress: bool


#: Every kind of finding, in the order in which metrics and reports list them.
FINDING_KINDS: Mapping[Kind, FindingKind] = {
    "crash": FindingKind(title="Crash", fatal=True, stops_progress=True),
    "hang": FindingKind(title="Hang", fatal=True, stops_progress=True),
    "straggler": FindingKind(title="Straggler", fatal=False, stops_progress=False),
    "slowdown": FindingKind(title="Slowdown", fatal=False, stops_progress=False),
    "divergence": FindingKind(title="Divergence", fatal=False, stops_progress=False),
    "crash_loop": FindingKind(title="Crash loop", fatal=True, stops_progress=True),
}

#: Each root cause in plain words, written to follow "Cause: ".
ROOT_CAUSES: Mapping[RootCause, str] = {
    "gpu_out_of_memory": "the accelerator ran out of memory",
    "host_out_of_memory": "the host ran out of memory",
    "gpu_hardware": "a hardware fault in an accelerator",
    "host_lost": "a host went down or was cut off",
    "network": "a network failure",
    "storage": "a disk, file system or object store failed or was full",
    "data": "training data that is bad, missing or slow to load",
    "numerical": "a NaN, an infinity, an overflow or unstable training",
    "user_code": "an error in the training program or its settings",
    "environment": "missing or mismatched software, drivers or permissions",
    "preempted": "the scheduler or a user ended the job",
    "garbage_collection": "Python's garbage collector paused training",
    "cpu_contention": "the process did not get enough CPU time",
    "peer_lost": "another rank stopped answering, for a reason that was not recorded",
    "unknown": "unknown",
}

#: Each action as a sentence for the job's owner.
ACTIONS: Mapping[Action, str] = {
    "restart": "Restart the job.",
    "exclude_host": "Restart the job without this host, and have the host checked.",
    "stop": "Fix the cause first, because a restart will not help.",
    "none": "No restart is needed.",
}


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong, with the process that caused it where that is known."""

    #: A key of `FINDING_KINDS`.
    kind: Kind
    #: Stays the same while the finding's seconds and message change.
    id: str
    message: str
    rank: int | None = None
    role: str | None = None
    #: Where it happened. The host itself is at fault only if `action` is `exclude_host`.
    host: str | None = None
    step: int | None = None
    phase: str | None = None
    actor: str | None = None
    endpoint: str | None = None
    #: How long it hung, or what the straggler cost. Zero for a crash.
    seconds: float = 0.0
    #: When it began, in epoch seconds.
    time: float | None = None
    #: True while it is still going on.
    ongoing: bool = False
    #: Further evidence as JSON values: a traceback, stacks, the ranks that waited.
    details: Mapping[str, Any] = field(default_factory=dict)
    #: Why it happened: a key of `ROOT_CAUSES`.
    root_cause: RootCause = "unknown"
    #: The facts behind `root_cause`, one observed fact in each sentence.
    evidence: tuple[str, ...] = ()
    #: What to do about it: a key of `ACTIONS`.
    action: Action = "none"

    @property
    def title(self) -> str:
        """The plain name of its kind, such as "Crash loop"."""
        return FINDING_KINDS[self.kind].title

    @property
    def fatal(self) -> bool:
        """Whether a finding of its kind can end an attempt."""
        return FINDING_KINDS[self.kind].fatal

    @property
    def stops_progress(self) -> bool:
        """Whether the job takes no steps while a finding of its kind lasts."""
        return FINDING_KINDS[self.kind].stops_progress
