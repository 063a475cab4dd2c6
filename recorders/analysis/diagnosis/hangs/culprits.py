"""The rules that name the ranks that the others waited for."""

from __future__ import annotations

from collections import Counter

from recorders.analysis.diagnosis.hangs.collectives import CollectiveFault
from recorders.analysis.diagnosis.hangs.positions import RankPosition
from recorders.analysis.diagnosis.hangs.stack_groups import group_stacks
from recorders.analysis.diagnosis.hangs.windows import StallWindow
from recorders.analysis.diagnosis.phrases import SYNC
from recorders.analysis.diagnosis.ranks import RankAttempt, finished_early
from recorders.analysis.timeline.state import STEP

Positions = list[RankPosition]
Fault = CollectiveFault[RankAttempt] | None


class _Ranks:
    """The ranks in a stall window, divided into those that had completed and the rest."""

    def __init__(self, window: StallWindow, positions: Positions, fault: Fault) -> None:
        self.window = window
        self.positions = positions
        self.fault = fault
        self.finished: Positions = []
        self.active: Positions = []
        for rank in positions:
            is_finished = rank.attempt.is_completed and not rank.stall and not window.is_recovered
            (self.finished if is_finished else self.active).append(rank)


def find_culprits(window: StallWindow, positions: Positions, fault: Fault) -> Positions:
    """Return the ranks that the others waited for, or none if the stall is everyone's.

    The first rule that picks any rank decides. A rule that picks all of several ranks ends the
    search with no culprit.
    """
    ranks = _Ranks(window, positions, fault)
    for rule in _RULES:
        culprits = rule(ranks)
        if culprits:
            return [] if len(culprits) == len(positions) > 1 else culprits
    return []


def _suspended(ranks: _Ranks) -> Positions:
    if ranks.window.is_recovered:
        return []
    return [rank for rank in ranks.active if rank.attempt.is_suspended]


def _stuck_in_clean_up(ranks: _Ranks) -> Positions:
    if ranks.window.is_recovered:
        return []
    return [rank for rank in ranks.active if is_stuck_in_clean_up(rank)]


def is_stuck_in_clean_up(rank: RankPosition) -> bool:
    """Return whether it raised an exception of its own, and never got out of handling it."""
    cause = rank.attempt.exit_cause
    return cause is not None and cause.kind == "error" and cause.is_unwinding


def _arrived_late(ranks: _Ranks) -> Positions:
    return [rank for rank in ranks.active if rank.is_late]


def _stopped_heartbeat(ranks: _Ranks) -> Positions:
    frozen = [rank for rank in ranks.active if rank.is_frozen]
    live = [rank for rank in ranks.active if not rank.is_frozen]
    # A collective that holds the GIL silences the ranks that wait in it.
    if live and (len(frozen) <= len(live) or all(rank.may_wait for rank in live)):
        return frozen
    return []


def _wrong_collective(ranks: _Ranks) -> Positions:
    """Pick the ranks in a different collective or stuck in a finished one, or else all suspects."""
    fault = ranks.fault
    if not fault or fault.kind == "missing":
        return []
    blamed = set(fault.culprits or fault.suspects)
    return [rank for rank in ranks.positions if rank.attempt in blamed]


def _missing_from_collective(ranks: _Ranks) -> Positions:
    """Pick the ranks that others wait for in a collective, and that wait for nobody."""
    fault = ranks.fault
    absent = set(fault.culprits) if fault else set()
    missing = [rank for rank in ranks.active if rank.attempt in absent and not rank.gave_up]
    # On gloo, a blocked `recv` looks like having nothing pending.
    outside_sync = [rank for rank in missing if rank.phase != SYNC]
    if len(outside_sync) > 1:
        return _least_advanced(outside_sync)
    return outside_sync or missing


def _ran_out_of_steps(ranks: _Ranks) -> Positions:
    """Pick the ranks that completed just before the step in which all others wait."""
    if not all(rank.may_wait or rank.gave_up for rank in ranks.active):
        return []
    early = finished_early(
        [rank.attempt for rank in ranks.finished], [rank.attempt for rank in ranks.active]
    )
    return [rank for rank in ranks.finished if rank.attempt in early]


def _left_the_loop(ranks: _Ranks) -> Positions:
    """Pick the few ranks that never began the others' step, even if they then timed out."""
    if ranks.window.is_recovered or not ranks.active:
        return []
    lowest = min(map(_step_number, ranks.active))
    behind = [rank for rank in ranks.active if _step_number(rank) == lowest]
    ahead = [rank for rank in ranks.active if _step_number(rank) > lowest]
    has_left = all(rank.attempt.ledger.unfinished is None for rank in behind)
    if has_left and len(behind) < len(ahead) and all(rank.may_wait for rank in ahead):
        return behind
    return []


def _not_waiting(ranks: _Ranks) -> Positions:
    """Pick the ranks outside `sync`, and of those the earliest step and then the rarest phase."""
    working = [rank for rank in ranks.active if rank.phase != SYNC and not rank.gave_up]
    suspects = _least_advanced(working or ranks.active)
    return suspects if len(suspects) < len(ranks.active) else []


def _least_advanced(suspects: Positions) -> Positions:
    phases = Counter(rank.phase for rank in suspects)

    def order(rank: RankPosition) -> tuple[int, bool, int]:
        return _step_number(rank), rank.label == STEP, phases[rank.phase]

    if len({(rank.step, rank.phase) for rank in suspects}) > 1:
        least = min(map(order, suspects))
        suspects = [rank for rank in suspects if order(rank) == least]
    return suspects


def _finished(ranks: _Ranks) -> Positions:
    """Pick the ranks that completed while all others wait."""
    are_few = len(ranks.finished) <= len(ranks.active)
    is_waiting = [
        rank.phase == SYNC or rank.gave_up or (rank.may_wait and are_few) for rank in ranks.active
    ]
    return ranks.finished if all(is_waiting) else []


def _only_rank(ranks: _Ranks) -> Positions:
    return ranks.active if len(ranks.active) == 1 else []


def _different_stack(ranks: _Ranks) -> Positions:
    groups = group_stacks({rank: rank.stacks for rank in ranks.active if rank.stacks})
    if len(groups) == 2 and 2 * len(groups[1][0]) <= len(groups[0][0]):
        return groups[1][0]
    return []


def _step_number(rank: RankPosition) -> int:
    return -1 if rank.step is None else rank.step


_RULES = (
    _suspended,
    _stuck_in_clean_up,
    _arrived_late,
    _stopped_heartbeat,
    _ran_out_of_steps,
    _wrong_collective,
    _left_the_loop,
    _missing_from_collective,
    _not_waiting,
    _finished,
    _only_rank,
    _different_stack,
)
