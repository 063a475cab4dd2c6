"""Separates the first failure from those that it caused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from recorders.analysis.diagnosis import ranks
from recorders.analysis.diagnosis.exit_cause import ExitCause
from recorders.analysis.diagnosis.phrases import SYNC, place
from recorders.analysis.diagnosis.ranks import GRACE, SECOND, RankAttempt
from recorders.analysis.timeline.histogram import median
from recorders.analysis.timeline.state import OTHER
from recorders.summary import CUSTOM, Finding

#: Processes that one signal ends do not all stop at the same instant.
_AT_ONCE = SECOND // 20
#: Where the others had no time to get far, this share of its usual stay makes a rank overdue.
_PROMPT_SHARE = 0.8


@dataclass(frozen=True)
class _Dead:
    member: RankAttempt
    death: ExitCause

    @property
    def time(self) -> int:
        return self.member.sign

    @property
    def unexplained(self) -> bool:
        """Something outside ended it without asking."""
        return self.death.kind == "silent" or self.death.details.get("signal") == "SIGKILL"


def recognise_victims(members: Sequence[RankAttempt]) -> None:
    """Marks as `peer` or `timeout` the errors that mean a lost rank but name no collective.

    One rank's broken connection may be any server's. When most ranks have one, and some do not,
    it is those that they lost.
    """
    for wave in _waves(members):
        for world in {dead.member.world for dead in wave if dead.death.unanswered}:
            lost = [
                dead
                for dead in wave
                if dead.member.world == world
                and (dead.death.unanswered or dead.death.kind in ("peer", "timeout"))
            ]
            job = lost[0].member.job
            # Of two ranks, torchrun would have ended the other without a word either way.
            pair = job.world_size == 2 and "torchrun" not in job.launchers
            if len(lost) < job.world_size and (pair or 2 * len(lost) > job.world_size):
                stuck = _outlived_the_wait(lost, members)
                for dead in lost:
                    if dead.death.unanswered:
                        late = stuck and dead.death.out_of_patience
                        dead.member.death = replace(dead.death, kind="timeout" if late else "peer")


def _outlived_the_wait(lost: Sequence[_Dead], members: Sequence[RankAttempt]) -> bool:
    """Whether a rank that they waited for was still alive well after they began to."""
    first, gone = lost[0], {dead.member for dead in lost}
    since = first.member.progress + _margin(lost)
    return any(
        member.world == first.member.world
        and member not in gone
        and member.start <= first.time
        and member.sign > since
        and not (member.death and member.death.kind == "own")
        for member in members
    )


def find_crashes(members: Sequence[RankAttempt], hung: Mapping[RankAttempt, bool]) -> list[Finding]:
    """One finding for each group of ranks that went down together.

    `hung` has those whose end a hang explains, and whether each was waiting for its culprit.
    One that was not may still have had a failure of its own.
    """
    roles = len({member.job.role for member in members}) > 1
    alone = len({member.key for member in members}) == 1
    findings = []
    for wave in _waves(members):
        if any(dead.member in hung for dead in wave):
            # NCCL's watchdog ends a rank that waits too long with SIGABRT.
            wave = [
                dead
                for dead in wave
                if dead.death.kind == "own"
                and dead.death.details.get("signal") != "SIGABRT"
                and ("signal" in dead.death.details or not hung.get(dead.member))
            ]
        if wave:
            findings.append(_finding(wave, members, roles=roles, alone=alone))
    return findings


def _waves(members: Sequence[RankAttempt]) -> list[list[_Dead]]:
    """A rank went down with an earlier one if it got no further, and ended before the restart."""
    deaths = [_Dead(member, member.death) for member in members if member.death]
    waves: list[tuple[list[_Dead], set[tuple[str, int]]]] = []
    for dead in sorted(deaths, key=lambda dead: dead.time):
        for wave, keys in reversed(waves[-8:]):
            if dead.member.key not in keys and _follows(dead, wave[0]):
                wave.append(dead)
                keys.add(dead.member.key)
                break
        else:
            waves.append(([dead], {dead.member.key}))
    return [wave for wave, _ in waves]


def _follows(dead: _Dead, first: _Dead) -> bool:
    member, restart = dead.member, first.member.successor
    if restart:
        # Its own start may be skewed, so ask which of the two attempts began nearer to it.
        later = abs(member.start - restart.start) < abs(member.start - first.member.start)
        if (later and member.start > first.time) or dead.time > restart.start + GRACE:
            return False
    if dead.death.kind == "own" and "signal" not in dead.death.details:
        return dead.time <= first.time + GRACE
    return member.progress <= first.time + GRACE


def _margin(wave: Sequence[_Dead]) -> int:
    """How much later than its last sign of life a silent rank may have died."""
    members = [dead.member for dead in wave]
    return 3 * max(member.drain for member in members) // 2 + ranks.tolerance(members) + _AT_ONCE


def _first(wave: list[_Dead]) -> list[_Dead]:
    """Those that may have failed first. One, where the evidence allows."""
    margin = _margin(wave)
    causes = [dead for dead in wave if dead.death.kind not in ("peer", "timeout")]
    if not causes:
        return wave
    early = [dead for dead in causes if dead.time <= causes[0].time + margin]
    if own := [dead for dead in early if dead.death.kind in ("own", "aborted")]:
        # Where a lost peer's error was not recognised, it still came in `sync`.
        outside = [dead for dead in own if dead.death.phase != SYNC]
        silent = [d for d in early if d.unexplained and d.death.phase != SYNC]
        if outside or not silent or len(own) == 1:
            return (outside or own)[:1]
    # A launcher sends SIGTERM because a rank has died.
    early = [dead for dead in early if dead.unexplained] or early
    lost = [dead for dead in wave if dead.death.kind == "peer"]
    if lost:
        # That error proves that one went before the launcher ended the rest, and by when.
        by = lost[0].time + ranks.tolerance(dead.member for dead in wave)
        early = [dead for dead in early if dead.death.kind != "silent" or dead.time <= by] or early
    comparable = len({dead.member.world for dead in early}) == 1
    if len(early) == 1 or not comparable or not all(_complete(dead.member) for dead in early):
        return early
    behind = _behind(early)
    if lost or (len(behind) == 1 and _overdue(behind[0], early)):
        return behind
    return early


def _behind(early: list[_Dead]) -> list[_Dead]:
    """Those that stand where the first of them stopped."""

    def spot(dead: _Dead) -> tuple[int | None, str]:
        return dead.member.account.position.step, dead.death.phase

    def reach(dead: _Dead) -> tuple[int, bool, int]:
        step, phase = spot(dead)
        return -1 if step is None else step, phase == SYNC, _moved(dead.member)

    last = spot(min(early, key=reach))
    return [dead for dead in early if spot(dead) == last]


def _overdue(last: _Dead, early: list[_Dead]) -> bool:
    """Whether it should have moved on by the time that the others did, had it lived as long."""
    usual, others = _usual(last.member), [dead for dead in early if dead is not last]
    if usual is None or last.death.phase == SYNC:
        return False
    if min(_moved(dead.member) for dead in others) <= last.time:
        return False
    stayed = max(dead.time for dead in others) - _moved(last.member)
    if _ends_the_rest(early):
        return stayed > _PROMPT_SHARE * usual
    return stayed > 2 * usual + _AT_ONCE + ranks.tolerance(
        d.member for d in early if d.member.drain
    )


def _ends_the_rest(dead: Sequence[_Dead]) -> bool:
    """torchrun ends its other workers within 0.1 s, so they get hardly any further."""
    jobs = [one.member.job for one in dead]
    return len({job.host for job in jobs}) == 1 and "torchrun" in jobs[0].launchers


def _complete(member: RankAttempt) -> bool:
    """Whether its last events are known, rather than left in a ring on another host."""
    timeline = member.account.timeline
    return not member.drain or bool(member.account.state.end) or timeline.salvaged


def _moved(member: RankAttempt) -> int:
    """When its training thread last went from one place to another."""
    account = member.account
    return max(account.position.since, account.progress) + member.shift


def _usual(member: RankAttempt) -> int | None:
    """How long it usually stays where it was last seen."""
    state, phase = member.account.timeline.state, member.account.position.phase
    if phase == OTHER:
        return member.account.end.totals.get(OTHER, 0) // max(1, member.account.end.rows)
    label = state.sections.get(phase) or state.labels.get(phase) or state.labels.get(CUSTOM + phase)
    return median(samples) if label and (samples := label.samples()) else None


def _finding(
    wave: list[_Dead], members: Sequence[RankAttempt], *, roles: bool, alone: bool
) -> Finding:
    first = _first(wave)
    chosen = set(map(id, first))
    others = [dead for dead in wave if id(dead) not in chosen]
    # The lowest rank, so that the id does not depend on whose last records were read.
    shown = min(first, key=lambda dead: (not dead.member.job.leader, dead.member.key))
    member, death = shown.member, shown.death
    step = member.account.position.step
    details: dict[str, Any] = dict(death.details)
    if len(first) == 1:
        where = place(step, death.phase, death.actor, death.endpoint)
        message = f"{ranks.subject([member.job], roles=roles)} {death.verb} {where}"
        message += f": {death.words.rstrip('.')}." if death.words else "."
        message += _comment(member, death, alone=alone)
        if death.kind == "silent" and _only_by_position(shown, others):
            message += " It is probably the first: it stopped while the others moved on."
    else:
        details["suspects"] = ranks.listing(dead.member for dead in first)
        message = _together(first, shown, wave, members, roles=roles)
    if others:
        details["brought_down"] = ranks.listing(dead.member for dead in others)
        names = ranks.name_ranks((dead.member.key for dead in others), roles=roles)
        message += f" Then {names} went down too."
    if death.kind in ("peer", "timeout"):
        # The cause lies with a rank that left no evidence.
        details["suspects"] = {}
    return Finding(
        "crash",
        f"crash/{member.id}",
        message,
        rank=member.job.rank if len(first) == 1 else None,
        role=ranks.common(dead.member.job.role for dead in first),
        host=ranks.common(dead.member.job.host for dead in first) or None,
        step=step,
        phase=ranks.common(dead.death.phase for dead in first),
        actor=ranks.common(dead.death.actor for dead in first),
        endpoint=ranks.common(dead.death.endpoint for dead in first),
        time=shown.time / 1e9,
        details=details,
    )


def _only_by_position(first: _Dead, others: Sequence[_Dead]) -> bool:
    silent = all(dead.death.kind == "silent" for dead in others)
    return bool(others) and silent and others[0].time <= first.time + _margin([first, *others])


def _comment(member: RankAttempt, death: ExitCause, *, alone: bool) -> str:
    if not member.account.ended_badly:
        return " The exception was caught, and no step followed."
    if death.kind in ("peer", "timeout") and member.job.world_size > 1:
        hint = ": `recorders report` compares them" if alone else ""
        return f" It was waiting for other ranks, so the cause is probably one of those{hint}."
    if death.kind != "silent":
        return ""
    if alone and member.job.world_size > 1:
        return " It was killed, perhaps by the launcher after another rank had failed."
    return " It left no traceback: it was killed, or its host was lost."


def _together(
    first: list[_Dead],
    shown: _Dead,
    wave: list[_Dead],
    members: Sequence[RankAttempt],
    *,
    roles: bool,
) -> str:
    step = shown.member.account.position.step
    when = "before the first step" if step is None else f"at step {step}"
    verb = ranks.common(dead.death.verb for dead in first) or "ended"
    verb = verb.replace("was ", "were ", 1) if verb.startswith("was ") else verb
    subject = ranks.subject([dead.member.job for dead in first], roles=roles)
    if shown.death.kind in ("peer", "timeout"):
        return (
            f"{subject} lost contact with another rank {when}, and none shows a cause of its own."
        )
    fallen = {dead.member for dead in first}
    present = [
        member
        for member in members
        if member in fallen
        or (
            member.start <= shown.time
            and (member.sign >= wave[0].time or member.account.outcome == "running")
            and not (member.successor and member.successor.start <= shown.time)
        )
    ]
    if len(present) == len(first) and shown.death.kind == "silent" and _ends_the_rest(first):
        return (
            f"All {len(first)} ranks {verb} together {when}. No single rank can be blamed: the job "
            "was ended, or one was killed and torchrun ended the rest. With handle_sigterm, the "
            "journals tell these apart."
        )
    if len(present) == len(first):
        return (
            f"All {len(first)} ranks {verb} together {when}. No single rank can be blamed: "
            "it looks as if the whole job was ended from outside."
        )
    host = ranks.common(dead.member.job.host for dead in first)
    if host and all(member in fallen for member in present if member.job.host == host):
        return f"{subject} {verb} together {when}, before any other host's: look at that host."
    return f"{subject} {verb} together {when}. Which of them was first cannot be told."
