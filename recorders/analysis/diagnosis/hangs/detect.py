"""Names the rank that the others waited for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from recorders.analysis.diagnosis import ranks
from recorders.analysis.diagnosis.exit_cause import frozen_stacks, stood_still
from recorders.analysis.diagnosis.hangs.message import describe
from recorders.analysis.diagnosis.hangs.positions import (
    RankPosition,
    StallWindow,
    sight_between,
    sight_last,
    sight_stall,
)
from recorders.analysis.diagnosis.hangs.stack_groups import group_stacks
from recorders.analysis.diagnosis.phrases import SYNC, may_wait_for_leader
from recorders.analysis.diagnosis.ranks import GRACE, TOLERANCE, RankAttempt
from recorders.analysis.goodput.attempts import Stall
from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.state import OTHER, STEP
from recorders.summary import Finding

#: How many ranks that did not stall are searched for the cause of a stall that is over.
_SEARCHED = 16


def find_hangs(members: Sequence[RankAttempt]) -> tuple[list[Finding], dict[RankAttempt, bool]]:
    """The findings, and the attempts whose end they explain: true for one that was only waiting."""
    roles = len({member.job.role for member in members}) > 1
    alone = len({member.key for member in members}) == 1
    by_world: defaultdict[int, list[RankAttempt]] = defaultdict(list)
    for member in members:
        by_world[member.world].append(member)
    findings: list[Finding] = []
    explained: dict[RankAttempt, bool] = {}
    for world in by_world.values():
        for episode in _episodes(world, alone=alone):
            seen = _sightings(episode, world)
            culprits = _culprits(episode, seen) if seen else []
            if not seen or _is_no_hang(episode, seen, culprits, alone=alone):
                continue
            crashed = any(_crashed(episode, culprit, seen) for culprit in culprits)
            if episode.ongoing or not crashed:
                findings.append(describe(episode, seen, culprits, roles=roles, alone=alone))
            if not episode.over and not crashed:
                blamed = set(culprits or seen)
                explained.update({s.member: s not in blamed and s.still_waiting for s in seen})
    # Ranks that gave up on one culprit at different times make episodes with the same id.
    findings.sort(key=lambda finding: (finding.ongoing, finding.seconds))
    return list({finding.id: finding for finding in findings}.values()), explained


def _episodes(world: Sequence[RankAttempt], *, alone: bool) -> list[StallWindow]:
    spans: list[tuple[int, int, RankAttempt, Stall | None]] = []
    for member in world:
        account = member.account
        for stall in account.stalls:
            suspect = stall.suspect
            spans.append((suspect.start + member.shift, suspect.end + member.shift, member, stall))
        if all(stall.recovered for stall in account.stalls):
            gave_up = member.death and member.death.kind == "timeout" and not alone
            if gave_up or (account.ended_badly and _froze(member)):
                spans.append((min(member.progress, member.sign), member.sign, member, None))
    episodes: list[StallWindow] = []
    for start, end, member, found in sorted(spans, key=lambda span: span[:2]):
        last = episodes[-1] if episodes else None
        # A stall that merely touches the one before it is another stall.
        if not last or min(end, last.end) - start < min(end - start, last.end - last.start) // 2:
            episodes.append(last := StallWindow(start, end))
        last.end, before = max(last.end, end), last.stalled.get(member)
        if not before or (found and before.recovered >= found.recovered):
            last.stalled[member] = found
    return episodes


def _froze(member: RankAttempt) -> bool:
    """Whether the stacks show that it stood still, holding the GIL, beyond its limit."""
    account = member.account
    spans = [suspect for suspect in account.suspects if suspect.open]
    if not spans or not (stood := stood_still(member.account)):
        return False
    span = spans[-1]
    limits = account.timeline.header.limits
    return span.own + stood > stall_rule.limit(limits, span.label, span.earlier, span.first_step)


def _sightings(episode: StallWindow, world: Sequence[RankAttempt]) -> list[RankPosition]:
    """Empty if a wait that is over was for a rank in a long phase, or for one that had died."""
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
    others: list[RankPosition] = []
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
        if any(m.account.ended_badly and m.sign <= middle for m in rest):
            return []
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


def _mark_frozen(episode: StallWindow, seen: Sequence[RankPosition]) -> None:
    members = [sighting.member for sighting in seen]
    margin = 2 * max(member.drain for member in members) + ranks.tolerance(members)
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


def _culprits(episode: StallWindow, seen: list[RankPosition]) -> list[RankPosition]:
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
    suspects = [s for s in active if s.phase != SYNC and not s.gave_up] or active
    places = Counter((sighting.step, sighting.phase) for sighting in suspects)
    if len(places) > 1:
        phases = Counter(sighting.phase for sighting in suspects)

        def order(s: RankPosition) -> tuple[int, bool, int]:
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


def _is_no_hang(
    episode: StallWindow, seen: list[RankPosition], culprits: list[RankPosition], *, alone: bool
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
    if episode.ongoing and any(_lags(episode, sighting) for sighting in seen):
        return True
    deaths = [sighting.member.death for sighting in seen]
    if any(death and death.kind in ("timeout", "aborted") for death in deaths):
        return False
    waiting = all(s.label == STEP or s.phase == SYNC for s in seen if s.stall)
    stuck = any(s.frozen and not _compiling(s) for s in culprits)
    return waiting and not stuck and any(s.allowed or _compiling(s) for s in seen)


def _lags(episode: StallWindow, sighting: RankPosition) -> bool:
    """Whether its journal has yet to reach the stall's start, so that it only looks behind."""
    member = sighting.member
    running = member.account.outcome == "running" and not sighting.frozen
    return running and bool(member.drain) and member.sign < episode.start and not sighting.stall


def _compiling(sighting: RankPosition) -> bool:
    """Whether it lives, if only in native code, in a phase that may take this long."""
    member = sighting.member
    alive = member.account.outcome == "running" and not member.account.timeline.stopped
    return alive and not sighting.stall and sighting.label not in (STEP, OTHER, "data_loading")


def _crashed(episode: StallWindow, culprit: RankPosition, seen: Sequence[RankPosition]) -> bool:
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
