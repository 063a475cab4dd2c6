"""Names the rank that the others waited for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from recorders.analysis import lineup, stalls
from recorders.analysis.accounts import Stall
from recorders.analysis.deaths import SYNC, frozen_stacks, open_calls
from recorders.analysis.lineup import GRACE, TOLERANCE, Member
from recorders.analysis.rules import Limits
from recorders.analysis.sightings import Sighting, sight_between, sight_last, sight_stall
from recorders.analysis.stack_groups import group_stacks
from recorders.analysis.state import OTHER, STEP
from recorders.analysis.summary import Finding
from recorders.job.model import Job
from recorders.text import duration

#: How many ranks that did not stall are searched for the cause of a stall that is over.
_SEARCHED = 16
_STACK_GROUPS = 8


@dataclass
class _Episode:
    """A time in which some ranks of one world got nowhere, on the common clock."""

    start: int
    end: int
    #: None for a rank that gave up waiting, or froze, before it reached its limit.
    stalled: dict[Member, Stall | None] = field(default_factory=dict)

    @property
    def over(self) -> bool:
        return all(stall and stall.recovered for stall in self.stalled.values())

    @property
    def ongoing(self) -> bool:
        return any(
            member.account.outcome == "running" and not (stall and stall.recovered)
            for member, stall in self.stalled.items()
        )


def may_wait_for_leader(job: Job, limits: Limits, phase: str, own: int) -> bool:
    """Whether a rank that sees no other should keep calm: the leader may be saving a checkpoint."""
    longest = stalls.limit(limits, "checkpoint_save", [], first_step=False)
    return not job.leader and job.world_size > 1 and phase in (SYNC, STEP) and own <= longest


def find_hangs(members: Sequence[Member]) -> tuple[list[Finding], set[Member]]:
    """The findings, and the attempts whose end they explain."""
    roles = len({member.job.role for member in members}) > 1
    alone = len({member.key for member in members}) == 1
    by_world: defaultdict[int, list[Member]] = defaultdict(list)
    for member in members:
        by_world[member.world].append(member)
    findings: list[Finding] = []
    explained: set[Member] = set()
    for world in by_world.values():
        for episode in _episodes(world, alone=alone):
            seen = _sightings(episode, world)
            culprits = _culprits(episode, seen) if seen else []
            if not seen or _is_no_hang(episode, seen, culprits, alone=alone):
                continue
            crashed = any(_crashed(episode, culprit, seen) for culprit in culprits)
            if episode.ongoing or not crashed:
                findings.append(_finding(episode, seen, culprits, roles=roles, alone=alone))
            if not episode.over and not crashed:
                explained.update(sighting.member for sighting in seen)
    return findings, explained


def _episodes(world: Sequence[Member], *, alone: bool) -> list[_Episode]:
    spans: list[tuple[int, int, Member, Stall | None]] = []
    for member in world:
        account = member.account
        for stall in account.stalls:
            suspect = stall.suspect
            spans.append((suspect.start + member.shift, suspect.end + member.shift, member, stall))
        if all(stall.recovered for stall in account.stalls):
            gave_up = member.death and member.death.kind == "timeout" and not alone
            if gave_up or (account.ended_badly and _froze(member)):
                spans.append((min(member.progress, member.sign), member.sign, member, None))
    episodes: list[_Episode] = []
    for start, end, member, found in sorted(spans, key=lambda span: span[:2]):
        last = episodes[-1] if episodes else None
        # A stall that merely touches the one before it is another stall.
        if not last or min(end, last.end) - start < min(end - start, last.end - last.start) // 2:
            episodes.append(last := _Episode(start, end))
        last.end, before = max(last.end, end), last.stalled.get(member)
        if not before or (found and before.recovered >= found.recovered):
            last.stalled[member] = found
    return episodes


def _froze(member: Member) -> bool:
    """Whether the stacks show that it stood still, holding the GIL, beyond its limit."""
    account = member.account
    spans = [suspect for suspect in account.suspects if suspect.open]
    if not spans or not (stood := _stood_still(member)):
        return False
    span = spans[-1]
    limits = account.timeline.header.limits
    return span.own + stood > stalls.limit(limits, span.label, span.earlier, span.first_step)


def _stood_still(member: Member) -> int:
    """The time on faulthandler's timer, from a dump that begins `Timeout (0:01:15)!`."""
    clock = frozen_stacks(member.account).removeprefix("Timeout (").partition(")")[0]
    try:
        hours, minutes, seconds = map(float, clock.split(":"))
        return round((hours * 3600 + minutes * 60 + seconds) * 1e9)
    except (ValueError, OverflowError):
        return 0


def _sightings(episode: _Episode, world: Sequence[Member]) -> list[Sighting]:
    """Empty if a rank was in a long phase that explains why the others waited."""
    middle = (episode.start + episode.end) // 2
    began = min(member.start for member in episode.stalled)
    keys = {member.key for member in episode.stalled}
    rest = [
        member
        for member in world
        if member.key not in keys
        and member.start <= middle
        and not (member.successor and member.successor.start <= middle)
        and (
            member.sign >= max(began, episode.start - GRACE) or member.account.outcome == "running"
        )
    ]
    others: list[Sighting] = []
    if not episode.over:
        # A rank that went on taking steps has no part in it.
        others = [sight_last(m) for m in rest if m.progress <= middle]
        # A long phase may just have ended, with the ranks that waited for it about to go on.
        recent = episode.end - 3 * max(member.drain for member in episode.stalled) - TOLERANCE
        for member in [m for m in rest if m.account.position.since + m.shift > recent][:_SEARCHED]:
            found = sight_between(member, episode.start, episode.end, None)
            if found and found.allowed:
                others = [*(other for other in others if other.member is not member), found]
    elif any(stall and stall.suspect.label == STEP for stall in episode.stalled.values()):
        first = next(stall for stall in episode.stalled.values() if stall)
        for member in rest[:_SEARCHED]:
            if found := sight_between(member, episode.start, episode.end, first.suspect.step):
                others.append(found)
    labels = {stall.suspect.label for stall in episode.stalled.values() if stall}
    if episode.over and labels == {STEP} and any(other.allowed for other in others):
        return []
    own = [
        sight_stall(m, stall) if stall else sight_last(m) for m, stall in episode.stalled.items()
    ]
    seen = sorted(own + others, key=lambda s: (not s.member.job.leader, s.member.key))
    if not episode.over:
        _mark_frozen(episode, seen)
    return seen


def _mark_frozen(episode: _Episode, seen: Sequence[Sighting]) -> None:
    members = [sighting.member for sighting in seen]
    margin = 2 * max(member.drain for member in members) + lineup.tolerance(members)
    latest = max(member.sign for member in members)
    limits = [stall.limit for stall in episode.stalled.values() if stall]
    # One that ended after the stall was plain to see did not cause it.
    plain = episode.start + max(margin, min(limits, default=(episode.end - episode.start) // 2))
    for sighting in seen:
        member = sighting.member
        if member.account.outcome == "completed":
            continue
        gone = member.sign <= plain and latest - member.sign > margin
        waited = member.death is not None and member.death.kind in ("peer", "timeout", "aborted")
        stuck = member.account.timeline.stopped or bool(frozen_stacks(member.account))
        sighting.frozen = stuck or (gone and not waited)


def _culprits(episode: _Episode, seen: list[Sighting]) -> list[Sighting]:
    """Empty if the stall is everyone's."""
    done = [s for s in seen if not episode.over and s.member.account.outcome == "completed"]
    done = [sighting for sighting in done if not sighting.stall]
    active = [sighting for sighting in seen if sighting not in done] if done else seen
    if stopped := [s for s in active if s.member.account.timeline.stopped and not episode.over]:
        return stopped if len(stopped) < len(seen) or len(seen) == 1 else []
    frozen = [sighting for sighting in active if sighting.frozen]
    live = [sighting for sighting in active if not sighting.frozen]
    # A collective that holds the GIL silences the ranks that wait in it.
    if frozen and live and (len(frozen) <= len(live) or all(s.may_wait for s in live)):
        return frozen
    suspects = [s for s in active if s.phase != SYNC and not _gave_up(s)] or active
    places = Counter((sighting.step, sighting.phase) for sighting in suspects)
    if len(places) > 1:
        phases = Counter(sighting.phase for sighting in suspects)

        def order(s: Sighting) -> tuple[int, bool, int]:
            return -1 if s.step is None else s.step, s.label == STEP, phases[s.phase]

        least = min(map(order, suspects))
        suspects = [sighting for sighting in suspects if order(sighting) == least]
    if len(suspects) < len(active):
        return suspects
    if done and all(s.phase == SYNC or (s.may_wait and len(done) <= len(active)) for s in active):
        return done
    if len(active) == 1:
        return active
    groups = group_stacks({sighting: sighting.stacks for sighting in active if sighting.stacks})
    if len(groups) == 2 and 2 * len(groups[1][0]) <= len(groups[0][0]):
        return groups[1][0]
    return []


def _gave_up(sighting: Sighting) -> bool:
    death = sighting.member.death
    fatal = not (sighting.stall and sighting.stall.recovered)
    return fatal and death is not None and death.kind in ("peer", "timeout")


def _is_no_hang(
    episode: _Episode, seen: list[Sighting], culprits: list[Sighting], *, alone: bool
) -> bool:
    if alone:
        only = seen[0]
        limits = only.member.account.timeline.header.limits
        calm = may_wait_for_leader(only.member.job, limits, only.phase, only.own)
        return (
            calm
            and not only.frozen
            and not (only.member.death and only.member.death.kind == "aborted")
        )
    if episode.over:
        return False
    deaths = [sighting.member.death for sighting in seen]
    if any(death and death.kind in ("timeout", "aborted") for death in deaths):
        return False
    waiting = all(s.label == STEP or s.phase == SYNC for s in seen if s.stall)
    stuck = any(s.frozen and not _compiling(s) for s in culprits)
    return waiting and not stuck and any(s.allowed or _compiling(s) for s in seen)


def _compiling(sighting: Sighting) -> bool:
    """Whether its Python stands still in a phase that may take this long."""
    member = sighting.member
    alive = member.account.outcome == "running" and not member.account.timeline.stopped
    held = alive and bool(frozen_stacks(member.account))
    return held and not sighting.stall and sighting.label not in (STEP, OTHER, "data_loading")


def _crashed(episode: _Episode, culprit: Sighting, seen: Sequence[Sighting]) -> bool:
    """Whether it was dead, rather than stuck, while the others waited."""
    member, death = culprit.member, culprit.member.death
    if not death or not culprit.frozen or episode.over or frozen_stacks(member.account):
        return False
    if death.kind != "silent":
        return True
    # Had it died, torchrun would have ended the other ranks of its host at once, and their
    # connections to it would have broken rather than timed out.
    beside = [s.member for s in seen if not s.frozen and s.member.job.host == member.job.host]
    timed_out = any(s.member.death and s.member.death.kind == "timeout" for s in seen)
    return not (beside and (timed_out or "torchrun" in member.job.launchers))


def _finding(
    episode: _Episode, seen: list[Sighting], culprits: list[Sighting], *, roles: bool, alone: bool
) -> Finding:
    named = culprits or seen
    shown, member = named[0], named[0].member
    chosen = set(named)
    others = [
        s for s in seen if s not in chosen and (s.stall or s.member.account.outcome != "completed")
    ]
    length = (
        max(s.stall.suspect.own if s.stall else 0 for s in seen) or episode.end - episode.start
    )
    seconds = max(length, 0 if shown.stall else _stood_still(member)) / 1e9
    details: dict[str, Any] = {}
    actor = endpoint = None
    if not episode.over and len(named) == 1:
        actor, endpoint, details = open_calls(member.account)
        if member.death and actor is None:
            actor, endpoint = member.death.actor, member.death.endpoint
    where = lineup.place(shown.step, shown.phase, actor, endpoint)
    message = _sentence(episode, named, bool(culprits), where, duration(seconds), roles=roles)
    if alone and shown.may_wait and member.job.world_size > 1 and not shown.frozen:
        message += " It may be waiting for another rank: `recorders report` compares them."
    if len(named) > 1 or (alone and shown.may_wait and member.job.world_size > 1):
        details["suspects"] = lineup.listing(s.member for s in culprits if len(culprits) > 1)
    if others:
        details["waiting"] = lineup.listing(sighting.member for sighting in others)
        names = lineup.name_ranks((sighting.member.key for sighting in others), roles=roles)
        phase = lineup.common(sighting.phase for sighting in others)
        inside = f" in {SYNC}" if phase == SYNC else ""
        ending = ", and then timed out" if any(_timed_out(s) for s in others) else ""
        message += f" Meanwhile {names} waited{inside}{ending}."
    if episode.over:
        message += " It recovered."
    elif not episode.ongoing and not any(_timed_out(s) for s in others):
        message += _ending(member)
    if groups := group_stacks({s.member: s.stacks for s in seen if s.stacks}):
        # The culprit's stack matters most, however few share it.
        groups.sort(key=lambda group: member not in group[0])
        details["stack_groups"] = [
            {"ranks": lineup.listing(group), "stacks": text}
            for group, text in groups[:_STACK_GROUPS]
        ]
    return Finding(
        "hang",
        f"hang/{member.id}/{shown.start}",
        message,
        rank=member.job.rank if len(named) == 1 else None,
        role=lineup.common(s.member.job.role for s in named),
        host=lineup.common(s.member.job.host for s in named) or None,
        step=shown.step,
        phase=lineup.common(s.phase for s in named),
        actor=actor,
        endpoint=endpoint,
        seconds=seconds,
        time=episode.start / 1e9,
        ongoing=episode.ongoing,
        details=details,
    )


def _timed_out(sighting: Sighting) -> bool:
    return _gave_up(sighting) and sighting.member.death.kind == "timeout"  # type: ignore[union-attr]


def _sentence(
    episode: _Episode, named: list[Sighting], blamed: bool, where: str, length: str, *, roles: bool
) -> str:
    member, many = named[0].member, len(named) > 1
    has = ("have" if many else "has") if episode.ongoing else ""
    stalled = f"{has} been stalled" if has else "stalled"
    job = "the job has been stalled" if has else "the job stalled"
    if not blamed:
        return f"All {len(named)} ranks {stalled} for {length} {where}, and none stands out."
    subject = lineup.subject([sighting.member.job for sighting in named], roles=roles)
    if member.account.outcome == "completed" and not episode.over and not named[0].stall:
        return f"{subject} finished at step {named[0].step}, and {job} for {length}."
    if member.account.timeline.stopped and not episode.over:
        return f"{subject} {'are' if many else 'is'} suspended {where}, for {length} so far."
    if not named[0].frozen:
        return f"{subject} {stalled} for {length} {where}."
    if not episode.over and member.death and member.death.kind != "silent":
        return f"{subject} {member.death.verb} {where}, and {job} for {length}."
    why = "suspended, cut off, or in native code that holds the GIL"
    if frozen_stacks(member.account):
        why = "native code holds the GIL" if has else "native code held the GIL"
    elif member.death and has:
        why = "dead, suspended or cut off"
    gave = f"{has} given" if has else "gave"
    return f"{subject} {gave} no sign of life for {length} {where}: {why}."


def _ending(member: Member) -> str:
    death = member.death
    if not death:
        return ""
    if death.kind == "silent":
        return " Then it was killed."
    return f" Then it {death.verb}" + (f": {death.words.rstrip('.')}." if death.words else ".")
