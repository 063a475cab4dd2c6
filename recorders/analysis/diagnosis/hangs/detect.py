"""Makes one finding for each stall window that is a hang."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

from recorders.analysis.diagnosis.evidence import Detection, RunView
from recorders.analysis.diagnosis.exit_cause import frozen_ns, frozen_stacks, open_calls
from recorders.analysis.diagnosis.hangs.collective_evidence import evidence_during
from recorders.analysis.diagnosis.hangs.culprits import find_culprits, is_stuck_in_clean_up
from recorders.analysis.diagnosis.hangs.message import Hang, describe_hang, hang_clues
from recorders.analysis.diagnosis.hangs.participants import find_positions
from recorders.analysis.diagnosis.hangs.positions import RankPosition
from recorders.analysis.diagnosis.hangs.stack_groups import group_stacks
from recorders.analysis.diagnosis.hangs.windows import StallWindow, find_windows
from recorders.analysis.diagnosis.phrases import SYNC, common, may_wait_for_leader
from recorders.analysis.diagnosis.ranks import RankAttempt, listing
from recorders.analysis.timeline.state import OTHER, STEP
from recorders.summary import Finding

_STACK_GROUPS = 8


def find_hangs(run: RunView) -> list[Detection]:
    """Return the hangs of every world."""
    worlds: defaultdict[int, list[RankAttempt]] = defaultdict(list)
    for attempt in run.attempts:
        worlds[attempt.world].append(attempt)
    found = [
        _detection(hang, run)
        for world in worlds.values()
        for hang in _hangs_of(world, run.is_alone)
    ]
    # Ranks that gave up on one culprit at different times make windows with the same id.
    found.sort(key=lambda detection: (detection.finding.ongoing, detection.finding.seconds))
    by_id: dict[str, Detection] = {}
    for detection in found:
        shorter = by_id.get(detection.finding.id)
        if shorter:
            detection.ended = {**shorter.ended, **detection.ended}
            detection.stalled = [*shorter.stalled, *detection.stalled]
        by_id[detection.finding.id] = detection
    return list(by_id.values())


def _hangs_of(world: list[RankAttempt], alone: bool) -> list[Hang]:
    hangs = []
    late: set[RankAttempt] = set()
    for window in find_windows(world, alone=alone):
        # A rank that came too late goes on to wait for the ranks that had given up on it.
        if late.issuperset(window.stalled) and not window.is_ongoing:
            continue
        positions = find_positions(window, world)
        if not positions:
            continue
        collectives = evidence_during(window, positions)
        culprits = find_culprits(window, positions, collectives.fault)
        hang = Hang(window=window, positions=positions, culprits=culprits, collectives=collectives)
        if _is_expected_alone(positions[0]) if alone else _is_expected(hang):
            continue
        late.update(rank.attempt for rank in culprits if rank.is_late)
        if window.is_ongoing or not _is_crash(hang):
            hangs.append(hang)
    return hangs


def _is_expected_alone(rank: RankPosition) -> bool:
    """Return whether the only rank in view may just be waiting for the leader."""
    if rank.is_frozen or rank.attempt.ended_by("aborted") or is_stuck_in_clean_up(rank):
        return False
    limits = rank.attempt.ledger.timeline.header.limits
    return may_wait_for_leader(rank.attempt.job, limits, rank.phase, rank.self_ns)


def _is_expected(hang: Hang) -> bool:
    """Return whether the ranks wait for one in a long phase, or it is too early to tell."""
    window = hang.window
    if window.is_recovered:
        return False
    if window.is_ongoing and any(_lags(window, rank) for rank in hang.positions):
        return True
    if any(rank.attempt.ended_by("timeout", "aborted") for rank in hang.positions):
        return False
    if any(rank.is_frozen and not _may_be_compiling(rank) for rank in hang.culprits):
        return False
    stalled = [rank for rank in hang.positions if rank.stall]
    return all(rank.label == STEP or rank.phase == SYNC for rank in stalled) and any(
        rank.is_in_long_phase or _may_be_compiling(rank) for rank in hang.positions
    )


def _lags(window: StallWindow, rank: RankPosition) -> bool:
    """Return whether its journal has yet to reach the stall, so that it only looks behind."""
    attempt = rank.attempt
    if not attempt.is_running or rank.is_frozen or rank.stall or not attempt.flush_ns:
        return False
    return attempt.last_seen_ns < window.start_ns


def _may_be_compiling(rank: RankPosition) -> bool:
    """Return whether it lives, if only in native code, in a phase that may take this long."""
    is_alive = rank.attempt.is_running and not rank.attempt.is_suspended
    return is_alive and not rank.stall and rank.label not in (STEP, OTHER, "data_loading")


def _is_crash(hang: Hang) -> bool:
    """Return whether a culprit had failed, and was not merely stuck, while the others waited."""
    return not hang.window.is_recovered and any(_had_failed(rank, hang) for rank in hang.culprits)


def _had_failed(culprit: RankPosition, hang: Hang) -> bool:
    attempt = culprit.attempt
    if is_stuck_in_clean_up(culprit):
        return True
    if not attempt.exit_cause or not culprit.is_frozen or frozen_stacks(attempt.ledger):
        return False
    if not attempt.ended_by("no_trace"):
        return True
    # Had it died, torchrun would have ended the other ranks of its host at once, and their
    # connections to it would have broken, not timed out.
    has_neighbour = any(
        not rank.is_frozen and rank.attempt.job.host == attempt.job.host for rank in hang.positions
    )
    timed_out = any(rank.attempt.ended_by("timeout") for rank in hang.positions)
    return not (has_neighbour and (timed_out or "torchrun" in attempt.job.launchers))


def _detection(hang: Hang, run: RunView) -> Detection:
    window = hang.window
    named = hang.named
    shown = named[0]
    attempt = shown.attempt
    actor = None
    endpoint = None
    details: dict[str, Any] = {}
    if not window.is_recovered and len(named) == 1:
        actor, endpoint, details = open_calls(attempt.ledger)
        if attempt.exit_cause and actor is None:
            actor = attempt.exit_cause.actor
            endpoint = attempt.exit_cause.endpoint
    finding = Finding(
        kind="hang",
        id=f"hang/{attempt.id}/{shown.start_mono_ns}",
        message="",
        rank=attempt.job.rank if len(named) == 1 else None,
        role=common(rank.attempt.job.role for rank in named),
        host=common(rank.attempt.job.host for rank in named) or None,
        step=shown.step,
        phase=common(rank.phase for rank in named),
        actor=actor,
        endpoint=endpoint,
        seconds=_length_ns(hang) / 1e9,
        time=window.start_ns / 1e9,
        ongoing=window.is_ongoing,
        details=details | _details(hang, run),
    )
    ended = {}
    if not window.is_recovered and not _is_crash(hang):
        blamed = set(named)
        ended = {
            rank.attempt: rank not in blamed and rank.is_still_waiting for rank in hang.positions
        }
    return Detection(
        finding=finding,
        describe=partial(describe_hang, hang, run),
        culprits=[rank.attempt for rank in named],
        ended=ended,
        stalled=list(window.stalled),
        end_aligned_ns=window.end_ns,
        clues=[*hang.collectives.clues(run), *hang_clues(hang, run)],
    )


def _length_ns(hang: Hang) -> int:
    lengths = [rank.stall.suspect.own for rank in hang.positions if rank.stall]
    if lengths:
        return max(lengths)
    return max(hang.window.end_ns - hang.window.start_ns, frozen_ns(hang.named[0].attempt.ledger))


def _details(hang: Hang, run: RunView) -> dict[str, Any]:
    details = hang.collectives.details()
    if not hang.culprits or hang.may_be_another_rank(run):
        details["suspects"] = {}
    elif len(hang.culprits) > 1:
        details["suspects"] = listing(rank.attempt for rank in hang.culprits)
    if hang.waiting:
        details["waiting"] = listing(rank.attempt for rank in hang.waiting)
    if hang.window.is_recovered:
        details["recovered"] = True
    elif any(rank.attempt.ended_by("aborted") for rank in hang.positions):
        details["aborted"] = True
    groups = group_stacks({rank.attempt: rank.stacks for rank in hang.positions if rank.stacks})
    if groups:
        # The culprit's stack matters most, however few share it.
        groups.sort(key=lambda group: hang.named[0].attempt not in group[0])
        details["stack_groups"] = [
            {"ranks": listing(attempts), "stacks": text}
            for attempts, text in groups[:_STACK_GROUPS]
        ]
    return details
