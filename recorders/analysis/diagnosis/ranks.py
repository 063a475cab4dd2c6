"""Puts every rank's attempts on one clock."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recorders.analysis.diagnosis.exit_cause import (
    ExitCause,
    ExitKind,
    exit_cause_of,
    last_event_ns,
)
from recorders.analysis.goodput.attempts import AttemptLedger, RankLedger
from recorders.analysis.timeline.histogram import median
from recorders.analysis.timeline.state import OTHER
from recorders.job.model import Job
from recorders.summary import CUSTOM

#: A role and a rank.
RankKey = tuple[str, int]

SECOND = 10**9
#: How far two hosts' clocks may still disagree after they have been lined up.
TOLERANCE = SECOND
#: How long a launcher takes to end the other ranks. torchrun waits 30 s before SIGKILL.
GRACE = 35 * SECOND
#: A header with no `flush_seconds` has this plus two flushes as its `silence_seconds`.
_OLD_SILENCE_SECONDS = 30
#: How many steps a rank can start without its peers, when its device works asynchronously.
_STEPS_AHEAD = 2


@dataclass(eq=False, kw_only=True)
class RankAttempt:
    """One attempt of one rank. Its times are aligned: epoch nanoseconds on the leader's host."""

    ledger: AttemptLedger
    #: Ranks of one world are numbered together, and may wait for each other.
    world: int
    #: What to add to a time on the process's own clock to align it.
    shift_ns: int
    exit_cause: ExitCause | None
    #: The same rank's next attempt.
    successor: RankAttempt | None = None

    @property
    def job(self) -> Job:
        return self.ledger.timeline.job

    @property
    def key(self) -> RankKey:
        return self.job.role, self.job.rank

    @property
    def id(self) -> str:
        """Made of what the process itself knows, so it is the same live and offline."""
        return f"{self.ledger.timeline.header.id}/{self.ledger.index}"

    @property
    def start_ns(self) -> int:
        return self.ledger.start.time + self.shift_ns

    @property
    def progress_ns(self) -> int:
        """When a step last started or ended."""
        return self.ledger.progress + self.shift_ns

    @property
    def moved_ns(self) -> int:
        """When its training thread last entered or left a step, phase or section."""
        return max(self.ledger.position.since, self.ledger.progress) + self.shift_ns

    @property
    def last_seen_ns(self) -> int:
        """When it failed, or else when it last recorded anything."""
        if self.exit_cause and not self.is_running:
            return self.exit_cause.mono_ns + self.shift_ns
        return last_event_ns(self.ledger) + self.shift_ns

    @property
    def flush_ns(self) -> int:
        return flush_ns_of(self.ledger)

    @property
    def step(self) -> int | None:
        """The last step that it started."""
        return self.ledger.position.step

    @property
    def phase(self) -> str:
        """Where it is, or was when it failed. An exception closes the blocks that it leaves."""
        return self.exit_cause.phase if self.exit_cause else self.ledger.position.phase

    @property
    def is_running(self) -> bool:
        return self.ledger.outcome == "running"

    @property
    def is_completed(self) -> bool:
        return self.ledger.outcome == "completed"

    @property
    def is_suspended(self) -> bool:
        return self.ledger.timeline.liveness.is_suspended

    def ended_by(self, *kinds: ExitKind) -> bool:
        """Return whether its exit cause is of one of these kinds."""
        return self.exit_cause is not None and self.exit_cause.kind in kinds

    def is_current_at(self, aligned_ns: int) -> bool:
        """Return whether it was its rank's latest attempt at that time."""
        if self.successor and self.successor.start_ns <= aligned_ns:
            return False
        return self.start_ns <= aligned_ns

    def unlabelled_ns(self) -> int:
        """Return the unlabelled time that it has spent since it last moved."""
        ledger = self.ledger
        since_ns = max(ledger.position.since, ledger.progress)
        if not self.exit_cause or since_ns < self.exit_cause.mono_ns:
            return ledger.end.time - since_ns
        # Recording a failure counts as a move, so only the last step tells when this began.
        return ledger.end.totals.get(OTHER, 0) - ledger.at(ledger.progress).totals.get(OTHER, 0)

    def recent_lengths_ns(self, phase: str) -> list[int]:
        """Return how long its latest stays in a section or phase took, the last one last."""
        state = self.ledger.timeline.state
        stats = state.sections.get(phase) or state.labels.get(phase)
        stats = stats or state.labels.get(CUSTOM + phase)
        return stats.samples() if stats else []


def flush_ns_of(ledger: AttemptLedger) -> int:
    """Return how far a process's journal may lag behind it. It is zero for an imported history."""
    header = ledger.timeline.header
    seconds = header.flush_seconds
    if seconds is None:
        seconds = (header.silence_seconds - _OLD_SILENCE_SECONDS) / 2
    return round(max(0.0, seconds) * SECOND)


def worlds(ranks: Mapping[RankKey, RankLedger]) -> dict[str, int]:
    """Return each role's world. Roles of one size with no rank number in common share one."""
    numbers: defaultdict[str, set[int]] = defaultdict(set)
    sizes: dict[str, int] = {}
    for (role, rank), rank_ledger in ranks.items():
        numbers[role].add(rank)
        sizes[role] = (
            rank_ledger.attempts[-1].timeline.job.world_size if rank_ledger.attempts else 0
        )
    found: list[tuple[int, set[int]]] = []
    result = {}
    for role, own in numbers.items():
        fits = (
            i for i, (size, taken) in enumerate(found) if size == sizes[role] and not taken & own
        )
        index = next(fits, len(found))
        result[role] = index
        if index == len(found):
            found.append((sizes[role], set()))
        found[index][1].update(own)
    return result


def align_attempts(ranks: Mapping[RankKey, RankLedger], leader: RankKey) -> list[RankAttempt]:
    """Return the attempts of all ranks on one clock, the leader's first."""
    world_of = worlds(ranks)
    ordered = sorted(ranks, key=lambda key: (key != leader, key))
    skews = _skews([(world_of[key[0]], ranks[key].attempts) for key in ordered])
    attempts = []
    for key in ordered:
        own = [
            RankAttempt(
                ledger=ledger,
                world=world_of[key[0]],
                shift_ns=ledger.epoch_ns(-skews.get(_host(ledger), 0)),
                exit_cause=exit_cause_of(ledger),
            )
            for ledger in ranks[key].attempts
        ]
        for earlier, later in itertools.pairwise(own):
            earlier.successor = later
        attempts += own
    return attempts


def _host(ledger: AttemptLedger) -> str:
    return ledger.timeline.job.host


def _skews(ranks: Sequence[tuple[int, list[AttemptLedger]]]) -> dict[str, int]:
    """Return how far each host's wall clock is ahead. Ranks finish a first step together."""
    references: dict[int, dict[int | None, list[tuple[AttemptLedger, int]]]] = {}
    samples: defaultdict[str, list[int]] = defaultdict(list)
    trusted = {_host(ledger) for ledger in ranks[0][1]} if ranks else set()
    for world, ledgers in ranks:
        by_step: dict[int | None, list[tuple[AttemptLedger, int]]] = {}
        for ledger in ledgers:
            if mark := ledger.state.first_step_end:
                moment = (ledger, ledger.epoch_ns(mark.time))
                by_step.setdefault(ledger.state.first_step, []).append(moment)
        reference = references.setdefault(world, by_step) if by_step else {}
        for step, own in by_step.items():
            theirs = reference.get(step, [])
            # With an attempt missing on one side, there is no telling which go together.
            if reference is not by_step and len(own) == len(theirs):
                for (ledger, time), (other, other_time) in zip(own, theirs, strict=True):
                    if _host(ledger) != _host(other):
                        samples[_host(ledger)].append(time - other_time)
    skews = {host: median(found) for host, found in samples.items() if host not in trusted}
    return {host: skew for host, skew in skews.items() if abs(skew) > TOLERANCE}


def tolerance_ns(attempts: Iterable[RankAttempt]) -> int:
    """Return how far the aligned times of these attempts may disagree."""
    return TOLERANCE if len({attempt.job.host for attempt in attempts}) > 1 else 0


def listing(attempts: Iterable[RankAttempt]) -> dict[str, Any]:
    """Return rank numbers by role, for a finding's details."""
    by_role: dict[str, Any] = {}
    for role, rank in sorted({attempt.key for attempt in attempts}):
        by_role.setdefault(role, []).append(rank)
    return by_role


def finished_early(
    attempts: Iterable[RankAttempt], waiting: Sequence[RankAttempt]
) -> list[RankAttempt]:
    """Return the attempts that completed just short of the step in which others needed them."""
    steps = [attempt.step for attempt in waiting if attempt.step is not None]
    if not steps:
        return []
    return [
        attempt
        for attempt in attempts
        if attempt.is_completed
        and not attempt.exit_cause
        and attempt.step is not None
        and 0 < min(steps) - attempt.step <= _STEPS_AHEAD
    ]
