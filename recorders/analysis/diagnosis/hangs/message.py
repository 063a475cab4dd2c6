"""Words a hang, once it is known who caused it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from recorders._text import duration, printable
from recorders.analysis.diagnosis.evidence import Clue, Detection, RunView, Strength
from recorders.analysis.diagnosis.exit_cause import ExitCause, frozen_stacks
from recorders.analysis.diagnosis.hangs.collective_evidence import CollectiveEvidence
from recorders.analysis.diagnosis.hangs.culprits import is_stuck_in_clean_up
from recorders.analysis.diagnosis.hangs.positions import RankPosition
from recorders.analysis.diagnosis.hangs.stack_groups import innermost_user_line
from recorders.analysis.diagnosis.hangs.windows import StallWindow
from recorders.analysis.diagnosis.phrases import SYNC, name_ranks, place, subject
from recorders.summary import Finding


@dataclass(frozen=True, kw_only=True)
class Hang:
    """A stall window, with its ranks divided into cause and effect."""

    window: StallWindow
    positions: list[RankPosition]
    #: Empty if the stall is everyone's.
    culprits: list[RankPosition]
    collectives: CollectiveEvidence

    @property
    def named(self) -> list[RankPosition]:
        """The ranks that the finding is about."""
        return self.culprits or self.positions

    @cached_property
    def waiting(self) -> list[RankPosition]:
        """The ranks that waited for the culprits."""
        named = set(self.named)
        return [
            rank
            for rank in self.positions
            if rank not in named and (rank.stall or not rank.attempt.is_completed)
        ]

    def may_be_another_rank(self, run: RunView) -> bool:
        """Return whether the only rank in view may be waiting for one that is out of view."""
        rank = self.named[0]
        has_peers = run.is_alone and rank.attempt.job.world_size > 1
        return has_peers and rank.may_wait and not rank.is_frozen and not is_stuck_in_clean_up(rank)


def describe_hang(hang: Hang, run: RunView, detection: Detection) -> str:
    """Return the message of a hang."""
    message = _headline(hang, run, detection.finding)
    fault = hang.collectives.fault
    if fault and fault.kind == "mismatch":
        message += f" {hang.collectives.describe_mismatch(run)}"
    elif not hang.culprits and not detection.absence:
        message += " None of them stands out."
    elif hang.may_be_another_rank(run):
        message += " The cause may be another rank."
    timed_out = any(rank.gave_up and rank.attempt.ended_by("timeout") for rank in hang.waiting)
    if hang.waiting:
        names = name_ranks((rank.attempt.key for rank in hang.waiting), roles=run.has_roles)
        message += f" Meanwhile {names} waited"
        if all(rank.phase == SYNC for rank in hang.waiting):
            message += f" in {SYNC}"
        message += ", until a timeout." if timed_out else "."
    if hang.window.is_recovered:
        message += " It recovered."
    elif not hang.window.is_ongoing and not timed_out:
        message += _ending(hang, run)
    return message


def hang_clues(hang: Hang, run: RunView) -> list[Clue]:
    """Return what the culprit's position says about the cause."""
    rank = hang.named[0]
    who = subject([rank.attempt.job], roles=run.has_roles)
    clues = []
    line = innermost_user_line(rank.stacks)
    if line:
        clues.append(Clue(f"{who} stood at {printable(line)}."))
    if not hang.culprits:
        return clues
    if rank.is_late:
        clues.append(Clue(f"{who} moved on only after the others had given up waiting."))
    elif rank.attempt.is_suspended and not hang.window.is_recovered:
        clues.append(Clue(f"{who} is suspended, as by SIGSTOP."))
    elif rank.is_frozen:
        clues.append(Clue(f"{who} sent no heartbeat during the stall."))
    elif rank.phase == "data_loading":
        clues.append(Clue(f"{who} was waiting for its data loader."))
    elif rank.attempt.is_completed and not rank.stall and not hang.window.is_recovered:
        sentence = f"{who} completed while others still waited for it."
        clues.append(Clue(sentence, "user_code", Strength.LIKELY))
    return clues


def _headline(hang: Hang, run: RunView, finding: Finding) -> str:
    shown = hang.named[0]
    attempt = shown.attempt
    is_ongoing = hang.window.is_ongoing
    is_plural = len(hang.named) > 1
    has = "have" if is_plural else "has"
    stalled = f"{has} been stalled" if is_ongoing else "stalled"
    where = place(shown.step, shown.phase, finding.actor, finding.endpoint)
    length = duration(finding.seconds)
    if not hang.culprits:
        return f"All {len(hang.named)} ranks {stalled} for {length} {where}."
    who = subject([rank.attempt.job for rank in hang.named], roles=run.has_roles)
    if shown.is_late:
        return f"{who} arrived too late, after more than {length} {where}."
    if not hang.window.is_recovered:
        job = f"the job {'has been stalled' if is_ongoing else 'stalled'} for {length}"
        cause = attempt.exit_cause
        if attempt.is_completed and not shown.stall:
            return f"{who} finished at step {shown.step}, and {job}."
        if attempt.is_suspended:
            return f"{who} {'are' if is_plural else 'is'} suspended {where}, and {job}."
        if cause and is_stuck_in_clean_up(shown):
            return f"{who} {cause.verb} {where}{_quote(cause)} It is still cleaning up, and {job}."
        if cause and shown.is_frozen and cause.kind not in ("no_trace", "signal"):
            return f"{who} {cause.verb} {where}, and {job}."
    if not shown.is_frozen:
        return f"{who} {stalled} for {length} {where}."
    gave = f"{has} given" if is_ongoing else "gave"
    return f"{who} {gave} no sign of life for {length} {where}: {_why_frozen(shown, is_ongoing)}."


def _why_frozen(rank: RankPosition, is_ongoing: bool) -> str:
    if frozen_stacks(rank.attempt.ledger):
        return f"native code {'holds' if is_ongoing else 'held'} the GIL"
    if rank.attempt.exit_cause and is_ongoing:
        return "dead, suspended or cut off"
    return "suspended, cut off, or in native code that holds the GIL"


def _ending(hang: Hang, run: RunView) -> str:
    attempt = hang.named[0].attempt
    cause = attempt.exit_cause
    if not cause:
        return ""
    if len(hang.named) > 1 or any(rank.attempt.ledger.ended_badly for rank in hang.waiting):
        who = "the job"
    elif hang.waiting:
        who = name_ranks([attempt.key], roles=run.has_roles)
    else:
        who = "it"
    if cause.kind == "no_trace":
        return f" Then {who} was killed."
    return f" Then {who} {cause.verb}{_quote(cause)}"


def _quote(cause: ExitCause) -> str:
    """Return the end of a sentence, with the exception's first line if there is one."""
    return f": {cause.first_line.rstrip('.')}." if cause.first_line else "."
