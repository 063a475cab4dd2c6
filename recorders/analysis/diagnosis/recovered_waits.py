"""Finds the hangs between steps that a job came out of, such as ten minutes in a barrier.

Unlabelled time may be an evaluation that nobody marked. It is a stall only where the leader waited
for the others while none of them was working.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from recorders._encoding import NO_STEP
from recorders.analysis.diagnosis.evidence import Clue, Detection, RunView
from recorders.analysis.diagnosis.phrases import common, subject
from recorders.analysis.diagnosis.ranks import RankAttempt, listing
from recorders.analysis.timeline import recurring, stall_rule
from recorders.analysis.timeline.state import OTHER, STEP, StallCandidate, Standstill
from recorders.summary import Finding

#: Evidence about a rank must cover this share of the leader's wait.
_COVERED_SHARE = 0.7


@dataclass(frozen=True, kw_only=True)
class RecoveredWait:
    """Unlabelled time of the leader's in which the whole job stood still."""

    leader: RankAttempt
    span: StallCandidate
    #: The ranks that waited, and those that did nothing or had stalled in something else.
    waiting: Sequence[RankAttempt]
    absent: Sequence[RankAttempt]


def find_recovered_waits(run: RunView) -> list[RecoveredWait]:
    """Return the waits, and add a hang to the run's detections for each that has none yet."""
    if run.is_alone:
        return []
    waits = [wait for leader in run.leader_attempts for wait in _waits_of(leader, run)]
    for wait in waits:
        middle_ns = (wait.span.start + wait.span.end) // 2 + wait.leader.shift_ns
        known = [found for found in run.detections if _is_hang_at(found, middle_ns)]
        if not known:
            run.detections.append(_detection(wait, run))
        for found in known:
            found.stalled = list(dict.fromkeys([*found.stalled, wait.leader]))
    return waits


def _is_hang_at(detection: Detection, aligned_ns: int) -> bool:
    finding = detection.finding
    start_ns = (finding.time or 0) * 1e9
    return finding.kind == "hang" and start_ns <= aligned_ns <= detection.end_aligned_ns


def _waits_of(leader: RankAttempt, run: RunView) -> Iterator[RecoveredWait]:
    for span in _irregular(list(_long_waits(leader))):
        start_ns = span.start + leader.shift_ns
        end_ns = span.end + leader.shift_ns
        ranks = [a for a in run.attempts if a.world == leader.world and a.is_current_at(start_ns)]
        waiting = []
        absent = []
        for rank in ranks:
            covering = [each for each in _evidence(rank) if _covers(rank, each, start_ns, end_ns)]
            if any(each.is_waiting for each in covering):
                waiting.append(rank)
            elif covering:
                absent.append(rank)
        if len(waiting) + len(absent) == len(ranks) >= leader.job.world_size:
            yield RecoveredWait(leader=leader, span=span, waiting=waiting, absent=absent)


def _long_waits(leader: RankAttempt) -> Iterator[StallCandidate]:
    """Yield the leader's waits in unlabelled time that lasted longer than a step may."""
    ledger = leader.ledger
    # A wait can be known twice, from its section and from its collective.
    counted_until_ns = 0
    for start_ns, end_ns, is_waiting in sorted(ledger.state.standstills):
        # One that the attempt never got past belongs to its end.
        is_fatal = ledger.ended_badly and start_ns >= ledger.progress
        if not is_waiting or is_fatal or (start_ns + end_ns) // 2 < counted_until_ns:
            continue
        before = ledger.at(max(start_ns, counted_until_ns))
        total_ns = ledger.at(end_ns).totals.get(OTHER, 0)
        waited_ns = total_ns - before.totals.get(OTHER, 0)
        if waited_ns > _limit_ns(leader):
            counted_until_ns = end_ns
            yield StallCandidate(
                label=OTHER,
                start=before.time,
                end=before.time + waited_ns,
                own=waited_ns,
                total=total_ns,
                step=ledger.step_at(before.rows - 1) if ledger.state.stretches else NO_STEP,
                first_step=False,
                earlier=[],
                open=False,
                ordinal=before.rows,
            )


def _limit_ns(leader: RankAttempt) -> int:
    limits = leader.ledger.timeline.header.limits
    configured_ns = stall_rule.configured_limit(limits, OTHER)
    if configured_ns is not None:
        return configured_ns
    return stall_rule.limit(limits, STEP, leader.recent_lengths_ns(STEP), first_step=False)


def _irregular(spans: list[StallCandidate]) -> list[StallCandidate]:
    """Return the spans that are not recurring work."""
    learned = (recurring.learn(spans[:count]) for count in range(1, len(spans) + 1))
    regular = {span.start for work in learned if work for span in work[1]}
    return [span for span in spans if span.start not in regular]


def _evidence(rank: RankAttempt) -> Iterator[Standstill]:
    """Yield the times in which the rank is known not to have worked."""
    yield from rank.ledger.state.standstills
    for stall in rank.ledger.stalls:
        if stall.suspect.label != OTHER:
            yield Standstill(start=stall.suspect.start, end=stall.suspect.end, is_waiting=False)


def _covers(rank: RankAttempt, standstill: Standstill, start_ns: int, end_ns: int) -> bool:
    low_ns = max(standstill.start + rank.shift_ns, start_ns)
    high_ns = min(standstill.end + rank.shift_ns, end_ns)
    if high_ns - low_ns < _COVERED_SHARE * (end_ns - start_ns):
        return False
    if standstill.is_waiting or any(s.suspect.end == standstill.end for s in rank.ledger.stalls):
        return True
    # A rank may use no CPU in a phase, such as a save to slow storage, that is within its limit.
    before, after = (rank.ledger.at(ns - rank.shift_ns).totals for ns in (low_ns, high_ns))
    return after.get(OTHER, 0) - before.get(OTHER, 0) >= _COVERED_SHARE * (high_ns - low_ns)


def _detection(wait: RecoveredWait, run: RunView) -> Detection:
    span = wait.span
    leader = wait.leader
    step = None if span.step == NO_STEP else span.step
    place = "between steps" if step is None else f"after step {step}"
    waiters = subject([rank.job for rank in wait.waiting], roles=run.has_roles)
    message = f"{waiters} waited for {span.own / 1e9:.1f} s {place}, and then went on."
    details = {"recovered": True, "waiting": listing(wait.waiting)}
    if wait.absent:
        who = subject([rank.job for rank in wait.absent], roles=run.has_roles)
        message += f" {who} did no work in that time, and did not wait either."
    if len(wait.absent) != 1:
        details["suspects"] = listing(wait.absent)
    finding = Finding(
        kind="hang",
        id=f"hang/{leader.id}/{span.start}",
        message="",
        rank=wait.absent[0].job.rank if len(wait.absent) == 1 else None,
        role=common(rank.job.role for rank in wait.absent or wait.waiting),
        host=common(rank.job.host for rank in wait.absent or wait.waiting) or None,
        step=step,
        phase=OTHER,
        seconds=span.own / 1e9,
        time=(span.start + leader.shift_ns) / 1e9,
        details=details,
    )
    return Detection(
        finding=finding,
        describe=lambda _: message,
        culprits=wait.absent,
        stalled=[*wait.waiting, *wait.absent],
        end_aligned_ns=span.end + leader.shift_ns,
        clues=[Clue("Every rank was waiting for the others, or was not working.")],
    )
