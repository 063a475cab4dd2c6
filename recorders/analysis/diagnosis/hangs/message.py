"""Words a hang, once it is known who caused it."""

from __future__ import annotations

from typing import Any

from recorders._text import duration
from recorders.analysis.diagnosis import ranks
from recorders.analysis.diagnosis.exit_cause import frozen_stacks, open_calls, stood_still
from recorders.analysis.diagnosis.hangs.positions import RankPosition, StallWindow
from recorders.analysis.diagnosis.hangs.stack_groups import group_stacks
from recorders.analysis.diagnosis.phrases import SYNC, place
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.summary import Finding

NONE_STANDS_OUT = " None of them stands out."
_STACK_GROUPS = 8


def describe(
    episode: StallWindow,
    seen: list[RankPosition],
    culprits: list[RankPosition],
    *,
    roles: bool,
    alone: bool,
) -> Finding:
    """With no culprits, the stall is everyone's. `alone` means that no other rank is in view."""
    named = culprits or seen
    shown, member = named[0], named[0].member
    seconds = _length(episode, seen, shown) / 1e9
    details: dict[str, Any] = {}
    actor = endpoint = None
    if not episode.over and len(named) == 1:
        actor, endpoint, details = open_calls(member.account)
        if member.death and actor is None:
            actor, endpoint = member.death.actor, member.death.endpoint
    where = place(shown.step, shown.phase, actor, endpoint)
    message = _headline(episode, named, bool(culprits), where, duration(seconds), roles=roles)
    if not culprits:
        details["suspects"] = {}
    elif len(culprits) > 1:
        details["suspects"] = ranks.listing(sighting.member for sighting in culprits)
    elif alone and shown.may_wait and member.job.world_size > 1 and not shown.frozen:
        details["suspects"] = {}
        message += " The cause may be another rank."

    chosen = set(named)
    others = [
        s for s in seen if s not in chosen and (s.stall or s.member.account.outcome != "completed")
    ]
    timed_out = any(
        s.gave_up and s.member.death and s.member.death.kind == "timeout" for s in others
    )
    if others:
        details["waiting"] = ranks.listing(sighting.member for sighting in others)
        names = ranks.name_ranks((sighting.member.key for sighting in others), roles=roles)
        message += f" Meanwhile {names} waited"
        message += f" in {SYNC}" * all(sighting.phase == SYNC for sighting in others)
        message += ", until a timeout." if timed_out else "."
    if episode.over:
        details["recovered"] = True
        message += " It recovered."
    elif not episode.ongoing and not timed_out:
        whole = len(named) > 1 or any(s.member.account.ended_badly for s in others)
        message += _ending(member, "the job" if whole else _it(member, others, roles=roles))
    if groups := group_stacks({s.member: s.stacks for s in seen if s.stacks}):
        # The culprit's stack matters most, however few share it.
        groups.sort(key=lambda group: member not in group[0])
        details["stack_groups"] = [
            {"ranks": ranks.listing(group), "stacks": text}
            for group, text in groups[:_STACK_GROUPS]
        ]
    return Finding(
        "hang",
        f"hang/{member.id}/{shown.start}",
        message,
        rank=member.job.rank if len(named) == 1 else None,
        role=ranks.common(sighting.member.job.role for sighting in named),
        host=ranks.common(sighting.member.job.host for sighting in named) or None,
        step=shown.step,
        phase=ranks.common(sighting.phase for sighting in named),
        actor=actor,
        endpoint=endpoint,
        seconds=seconds,
        time=episode.start / 1e9,
        ongoing=episode.ongoing,
        details=details,
    )


def _length(episode: StallWindow, seen: list[RankPosition], shown: RankPosition) -> int:
    if stalls := [sighting.stall.suspect.own for sighting in seen if sighting.stall]:
        return max(stalls)
    return max(episode.end - episode.start, stood_still(shown.member.account))


def _headline(
    episode: StallWindow,
    named: list[RankPosition],
    blamed: bool,
    where: str,
    length: str,
    *,
    roles: bool,
) -> str:
    shown, member, many = named[0], named[0].member, len(named) > 1
    has = "have" if many else "has"
    stalled = f"{has} been stalled" if episode.ongoing else "stalled"
    if not blamed:
        return f"All {len(named)} ranks {stalled} for {length} {where}.{NONE_STANDS_OUT}"
    subject = ranks.subject([sighting.member.job for sighting in named], roles=roles)
    if not episode.over:
        job = f"the job {'has been ' * episode.ongoing}stalled for {length}"
        if member.account.outcome == "completed" and not shown.stall:
            return f"{subject} finished at step {shown.step}, and {job}."
        if member.account.timeline.stopped:
            return f"{subject} {'are' if many else 'is'} suspended {where}, and {job}."
        if shown.frozen and member.death and member.death.kind not in ("silent", "told"):
            return f"{subject} {member.death.verb} {where}, and {job}."
    if not shown.frozen:
        return f"{subject} {stalled} for {length} {where}."
    why = "suspended, cut off, or in native code that holds the GIL"
    if frozen_stacks(member.account):
        why = f"native code {'holds' if episode.ongoing else 'held'} the GIL"
    elif member.death and episode.ongoing:
        why = "dead, suspended or cut off"
    gave = f"{has} given" if episode.ongoing else "gave"
    return f"{subject} {gave} no sign of life for {length} {where}: {why}."


def _it(member: RankAttempt, others: list[RankPosition], *, roles: bool) -> str:
    return ranks.name_ranks([member.key], roles=roles) if others else "it"


def _ending(member: RankAttempt, subject: str) -> str:
    death = member.death
    if not death:
        return ""
    if death.kind == "silent":
        return f" Then {subject} was killed."
    return f" Then {subject} {death.verb}" + (
        f": {death.words.rstrip('.')}." if death.words else "."
    )
