"""Puts every rank's attempts on one clock, and names ranks in sentences."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recorders._text import printable
from recorders.analysis.diagnosis.exit_cause import ExitCause, death_of, last_sign
from recorders.analysis.goodput.attempts import AttemptLedger, RankLedger
from recorders.analysis.timeline.histogram import median
from recorders.job.model import Job

SECOND = 10**9
#: How far two hosts' clocks may still disagree after they have been lined up.
TOLERANCE = SECOND
#: How long a launcher takes to end the other ranks. torchrun waits 30 s before SIGKILL.
GRACE = 35 * SECOND
#: A header's `silence_seconds` is this plus two drains.
_SILENCE_SECONDS = 30
_LISTED_RANGES = 8


@dataclass(eq=False)
class RankAttempt:
    """One attempt of one rank. Its times are epoch nanoseconds as the leader's host counts them."""

    account: AttemptLedger
    #: Ranks of one world are numbered together, and may wait for each other.
    world: int
    #: What turns its own clock into the common one.
    shift: int
    death: ExitCause | None
    #: The same rank's next attempt.
    successor: RankAttempt | None = None

    @property
    def job(self) -> Job:
        return self.account.timeline.job

    @property
    def key(self) -> tuple[str, int]:
        return self.job.role, self.job.rank

    @property
    def id(self) -> str:
        """Made of what the process itself knows, so it is the same live and offline."""
        return f"{self.account.timeline.header.id}/{self.account.index}"

    @property
    def start(self) -> int:
        return self.account.start.time + self.shift

    @property
    def progress(self) -> int:
        return self.account.progress + self.shift

    @property
    def sign(self) -> int:
        """Its death, or else its last sign of life."""
        return (self.death.time if self.death else last_sign(self.account)) + self.shift

    @property
    def drain(self) -> int:
        return drain_of(self.account)


def drain_of(account: AttemptLedger) -> int:
    """How far its journal may lag behind it; zero for an imported history."""
    silence = account.timeline.header.silence_seconds
    return round(max(0.0, silence - _SILENCE_SECONDS) / 2 * SECOND)


def worlds(ranks: Mapping[tuple[str, int], RankLedger]) -> dict[str, int]:
    """A number for each role. Roles of one size that share no rank number have the same."""
    numbers: defaultdict[str, set[int]] = defaultdict(set)
    sizes: dict[str, int] = {}
    for (role, rank), books in ranks.items():
        numbers[role].add(rank)
        sizes[role] = books.accounts[-1].timeline.job.world_size if books.accounts else 0
    found: list[tuple[int, set[int]]] = []
    result = {}
    for role, own in numbers.items():
        fits = (
            i for i, (size, taken) in enumerate(found) if size == sizes[role] and not taken & own
        )
        result[role] = index = next(fits, len(found))
        if index == len(found):
            found.append((sizes[role], set()))
        found[index][1].update(own)
    return result


def line_up(
    ranks: Mapping[tuple[str, int], RankLedger], leader: tuple[str, int]
) -> list[RankAttempt]:
    """The leader's attempts come first."""
    world_of = worlds(ranks)
    ordered = sorted(ranks, key=lambda key: (key != leader, key))
    skews = _skews([(world_of[key[0]], ranks[key].accounts) for key in ordered])
    members = []
    for key in ordered:
        own = [
            RankAttempt(a, world_of[key[0]], a.epoch_ns(-skews.get(_host(a), 0)), death_of(a))
            for a in ranks[key].accounts
        ]
        for earlier, later in itertools.pairwise(own):
            earlier.successor = later
        members += own
    return members


def _host(account: AttemptLedger) -> str:
    return account.timeline.job.host


def _skews(ranks: Sequence[tuple[int, list[AttemptLedger]]]) -> dict[str, int]:
    """How far each host's wall clock is ahead. Ranks finish a first step together."""
    references: dict[int, dict[int | None, list[tuple[AttemptLedger, int]]]] = {}
    samples: defaultdict[str, list[int]] = defaultdict(list)
    trusted = {_host(account) for account in ranks[0][1]} if ranks else set()
    for world, accounts in ranks:
        by_step: dict[int | None, list[tuple[AttemptLedger, int]]] = {}
        for account in accounts:
            if mark := account.state.first_step_end:
                moment = (account, account.epoch_ns(mark.time))
                by_step.setdefault(account.state.first_step, []).append(moment)
        reference = references.setdefault(world, by_step) if by_step else {}
        for step, own in by_step.items():
            theirs = reference.get(step, [])
            # With an attempt missing on one side, there is no telling which go together.
            if reference is not by_step and len(own) == len(theirs):
                for (account, time), (other, other_time) in zip(own, theirs, strict=True):
                    if _host(account) != _host(other):
                        samples[_host(account)].append(time - other_time)
    skews = {host: median(found) for host, found in samples.items() if host not in trusted}
    return {host: skew for host, skew in skews.items() if abs(skew) > TOLERANCE}


def tolerance(members: Iterable[RankAttempt]) -> int:
    return TOLERANCE if len({member.job.host for member in members}) > 1 else 0


def ranges(numbers: Iterable[int]) -> str:
    """Such as `0, 2-5`, cut short if it is long."""
    ordered = sorted(set(numbers))
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(ordered), lambda item: item[1] - item[0])
    ]
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    rest = sum(map(len, runs[_LISTED_RANGES:]))
    return ", ".join(shown[:_LISTED_RANGES]) + (f" and {rest} more" if rest else "")


def name_ranks(keys: Iterable[tuple[str, int]], *, roles: bool) -> str:
    """Such as `ranks 0, 2-3`; with `roles`, `trainer ranks 0-1 and evaluator rank 0`."""
    by_role: defaultdict[str, set[int]] = defaultdict(set)
    for role, rank in keys:
        by_role[f"{printable(role)} " if roles else ""].add(rank)
    return " and ".join(
        f"{role}rank{'s' * (len(found) > 1)} {ranges(found)}" for role, found in by_role.items()
    )


def subject(jobs: Sequence[Job], *, roles: bool) -> str:
    """Begins a sentence: `Rank 2 on n1`."""
    names = name_ranks(((job.role, job.rank) for job in jobs), roles=roles)
    host = common(job.host for job in jobs)
    return (f"The {names}" if roles else f"R{names[1:]}") + (
        f" on {printable(host)}" if host else ""
    )


def listing(members: Iterable[RankAttempt]) -> dict[str, Any]:
    """Rank numbers by role, for a finding's details."""
    by_role: dict[str, Any] = {}
    for role, rank in sorted({member.key for member in members}):
        by_role.setdefault(role, []).append(rank)
    return by_role


def common(values: Iterable[Any]) -> Any:
    """The value that all share, else None."""
    found = set(values)
    return found.pop() if len(found) == 1 else None
