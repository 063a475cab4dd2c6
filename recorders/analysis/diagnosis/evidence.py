"""What detectors are given, and what they hand back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from recorders.analysis.diagnosis.ranks import RankAttempt, RankKey
from recorders.analysis.goodput.attempts import AttemptLedger
from recorders.job.model import Job
from recorders.summary.findings import Finding, RootCause


class Strength(IntEnum):
    """How firmly a clue points to its root cause. The strongest clue decides."""

    #: It is worth telling, but points to no cause.
    FACT = 0
    #: It shows only that something else failed first.
    SYMPTOM = 1
    #: It usually means this cause, as `KeyError` means a bug.
    LIKELY = 2
    #: It names the cause.
    DIRECT = 3
    #: The user's own rule names the cause.
    CONFIGURED = 4


@dataclass(frozen=True)
class Clue:
    """One observed fact, and what it says about the root cause."""

    sentence: str
    root_cause: RootCause = "unknown"
    strength: Strength = Strength.FACT
    #: The fault lies in the culprit's host, so another host would do better.
    blames_host: bool = False
    #: The same program on the same software will fail in the same way.
    is_permanent: bool = False
    #: The attempt in which the fault was seen, if the clue tells. It need not be the detector's.
    culprit: RankAttempt | None = None
    #: The UUID of the GPU that is at fault.
    gpu: str | None = None


@dataclass(frozen=True, kw_only=True)
class SchedulerFacts:
    """What the scheduler knows about a run. Only a reader outside the job can ask it."""

    #: Its word on how each of the leader's attempts ended, such as `preempted`.
    end_reasons: Mapping[AttemptLedger, str] = field(default_factory=dict)
    #: Gives the hosts that were allocated to a process's attempt, or none if that is not known.
    expected_hosts: Callable[[Job], Sequence[str]] = lambda job: ()


@dataclass(frozen=True, kw_only=True)
class Absence:
    """The ranks and hosts that left no journal in the latest attempt of one world."""

    present: Sequence[RankAttempt]
    #: None where several roles are numbered together.
    role: str | None
    ranks: Sequence[int]
    hosts: Sequence[str]
    sentence: str


@dataclass(kw_only=True, eq=False)
class Detection:
    """What a detector found, before it has a root cause, an action and a message."""

    #: Its kind, id and place. The message is still empty.
    finding: Finding
    #: Words the message. It is called once, when everything below is known.
    describe: Callable[[Detection], str]
    #: The attempts that are at fault, or among which the fault is.
    culprits: Sequence[RankAttempt] = ()
    #: The attempts whose end it explains, with True for those that were only waiting.
    ended: Mapping[RankAttempt, bool] = field(default_factory=dict)
    #: The attempts that lost time in it, and when it was over.
    stalled: Sequence[RankAttempt] = ()
    end_aligned_ns: int = 0
    #: The detector's own clues. Those of `root_cause.CLUE_SOURCES` are added to them.
    clues: Sequence[Clue] = ()
    #: These two are set after all detectors have run.
    absence: Absence | None = None
    scheduler_reason: str | None = None


@dataclass(kw_only=True)
class RunView:
    """A run as detectors see it."""

    #: Every rank's attempts on one clock, the leader's first.
    attempts: Sequence[RankAttempt]
    leader: RankKey
    #: Whether there are several roles, so that messages must name them.
    has_roles: bool
    #: Whether only one rank is in view, as in a training process.
    is_alone: bool
    #: Whether this is one of a training process's regular exports, so that another soon follows.
    is_routine: bool = False
    #: What the detectors before this one have found.
    detections: list[Detection] = field(default_factory=list)
    #: A detector adds a sentence here when it cannot tell something.
    warnings: list[str] = field(default_factory=list)

    @property
    def leader_attempts(self) -> list[RankAttempt]:
        return [attempt for attempt in self.attempts if attempt.key == self.leader]
