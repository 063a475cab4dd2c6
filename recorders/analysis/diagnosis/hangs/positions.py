"""Where each rank was while some of them stalled."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from weakref import WeakKeyDictionary

from recorders._encoding import NO_STEP
from recorders.analysis.diagnosis.exit_cause import frozen_stacks, notes_of, text_in
from recorders.analysis.diagnosis.phrases import RESUMED, SYNC
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.goodput.attempts import AttemptLedger, Stall
from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.dispatch import Note
from recorders.analysis.timeline.state import OTHER, STEP
from recorders.analysis.timeline.timeline import SECTION, Timeline

# The answer needs a replay of records, and never changes. `watch` asks again at every refresh.
_spent: WeakKeyDictionary[Timeline, dict[tuple[int, int], str | None]] = WeakKeyDictionary()


@dataclass
class StallWindow:
    """A time in which some ranks of one world got nowhere, on the common clock."""

    start: int
    end: int
    #: None for a rank that gave up waiting, or froze, before it reached its limit.
    stalled: dict[RankAttempt, Stall | None] = field(default_factory=dict)

    @property
    def over(self) -> bool:
        return all(stall and stall.recovered for stall in self.stalled.values())

    @property
    def ongoing(self) -> bool:
        return any(
            member.account.outcome == "running" and not (stall and stall.recovered)
            for member, stall in self.stalled.items()
        )


@dataclass(eq=False)
class RankPosition:
    """One rank during a stall."""

    member: RankAttempt
    step: int | None
    #: The innermost section or phase, and the step or phase that it counts for.
    phase: str
    label: str
    #: When that began, on its own clock, and its own time so far.
    start: int
    own: int
    stall: Stall | None = None
    stacks: str = ""
    #: Not even its background thread ran.
    frozen: bool = False

    @property
    def may_wait(self) -> bool:
        """With no `sync` marked, a wait for other ranks looks like a long step."""
        return self.phase in (SYNC, STEP)

    @property
    def still_waiting(self) -> bool:
        """Whether it never got out of what may be a wait for other ranks."""
        return self.may_wait and self.stall is not None and not self.stall.recovered

    @property
    def gave_up(self) -> bool:
        """Whether it ended with an error that says that it was waiting for another rank."""
        death, recovered = self.member.death, self.stall and self.stall.recovered
        return not recovered and death is not None and death.kind in ("peer", "timeout")

    @property
    def allowed(self) -> bool:
        """Whether it is in a phase that may take this long, such as a checkpoint."""
        if self.stall or self.frozen or self.label in (STEP, OTHER):
            return False
        limits = self.member.account.timeline.header.limits
        return self.label != "data_loading" or self.label in limits.stall_limits


def sight_stall(member: RankAttempt, stall: Stall) -> RankPosition:
    account, suspect = member.account, stall.suspect
    notes = notes_of(account)
    note = _note_within(notes, suspect.start, suspect.end)
    step = None if suspect.step == NO_STEP else suspect.step
    phase, stacks = stall_rule.phase_name(suspect.label), note and text_in(note.details, "stacks")
    if suspect.open:
        phase, stacks = _last_phase(member), stacks or frozen_stacks(account)
    elif note:
        phase = text_in(note.details, "phase") or phase
    elif suspect.label == STEP and step is not None:
        phase = _long_section(account, step, suspect.start, stall.excess // 2) or phase
    # A watchdog that could run would have spoken soon after the limit.
    due = suspect.end - suspect.own + stall.limit + 3 * member.drain
    spoke = note or _note_within(notes, suspect.end, suspect.end + 3 * member.drain)
    late = spoke is not None and min(spoke.time, suspect.end) > due
    frozen = bool(member.drain) and stall.recovered and late
    if frozen and not stacks and account.timeline.stacks.count(RESUMED) == 1:
        # A dump has no time in it, so it can be placed only while it is the only one.
        stacks = account.timeline.stacks.partition(RESUMED)[0]
    rest = (suspect.start, suspect.own, stall, stacks or "", frozen)
    return RankPosition(member, step, phase, suspect.label, *rest)


def sight_last(member: RankAttempt) -> RankPosition:
    """Where a rank that has not stalled is now, or was when it ended."""
    account, phase = member.account, _last_phase(member)
    spans = [suspect for suspect in account.suspects if suspect.open]
    label, start = (spans[-1].label, spans[-1].start) if spans else (OTHER, account.position.since)
    own = account.end.time - max(account.position.since, account.progress)
    if member.death and phase != account.position.phase:
        own = account.end.time - account.progress
    stacks = frozen_stacks(account)
    return RankPosition(member, account.position.step, phase, label, start, own, stacks=stacks)


def sight_between(
    member: RankAttempt, start: int, end: int, step: int | None
) -> RankPosition | None:
    """The phase or unlabelled time that took most of that period, unless it was in steps."""
    account = member.account
    period = (start - member.shift, end - member.shift)
    known = _spent.setdefault(account.timeline, {})
    if period in known:
        label = known[period]
    else:
        before, after = account.at(period[0]), account.at(period[1])
        spent = {name: total - before.totals.get(name, 0) for name, total in after.totals.items()}
        label = max(spent, key=lambda name: spent[name], default=None)
        if (
            label == STEP
            or after.rows - before.rows > 2
            or 2 * spent.get(label or "", 0) < end - start
        ):
            label = None
        if period[1] < account.end.time:
            known[period] = label
    if label is None:
        return None
    return RankPosition(member, step, stall_rule.phase_name(label), label, period[0], end - start)


def _last_phase(member: RankAttempt) -> str:
    # An exception closes the blocks that it leaves, so the position no longer shows them.
    return member.death.phase if member.death else member.account.position.phase


def _note_within(notes: Sequence[Note], start: int, end: int) -> Note | None:
    return next((n for n in notes if n.event == "STALL" and start <= n.time <= end), None)


def _long_section(account: AttemptLedger, step: int, time: int, least: int) -> str | None:
    stretches = account.state.stretches
    index = bisect_right(stretches, time, key=lambda stretch: stretch.time) - 1
    if index < 0:
        return None
    stretch = stretches[index]
    end = stretches[index + 1].row if index + 1 < len(stretches) else account.end.rows
    numbering = account.timeline.numbering(stretch)
    row = stretch.row + bisect_left(range(stretch.row, end), step, key=numbering)
    for name, pieces in account.timeline.parts().items():
        if name.startswith(SECTION):
            # A section that is reported late is in a later piece.
            near = max(0, bisect_right(pieces, row, key=itemgetter(0)) - 2)
            for base, (rows, lengths) in pieces[near : near + 3]:
                if max(lengths) >= least and any(
                    base + at == row and length >= least
                    for at, length in zip(rows, lengths, strict=True)
                ):
                    return name.removeprefix(SECTION)
    return None
