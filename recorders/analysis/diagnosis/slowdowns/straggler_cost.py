"""Lays what stragglers cost onto the leader's steps, which are the ones that goodput counts."""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from recorders.analysis.diagnosis.evidence import Detection, RunView
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.goodput.slow_steps import SlowSteps
from recorders.analysis.timeline.state import STEP, AttemptState
from recorders.summary import CUSTOM


def straggler_steps(run: RunView) -> list[SlowSteps]:
    """Return the leader's steps that stragglers made longer. No two of the ranges overlap."""
    found = [detection for detection in run.detections if detection.finding.kind == "straggler"]
    if not found:
        return []
    leaders = run.leader_attempts
    by_attempt: dict[int, list[SlowSteps]] = {}
    for detection in found:
        for steps in _spread(detection, leaders):
            by_attempt.setdefault(id(steps.attempt), []).append(steps)
    return [steps for own in by_attempt.values() for steps in _slowest(own[0].attempt, own)]


def _spread(detection: Detection, leaders: list[RankAttempt]) -> Iterator[SlowSteps]:
    """Yield the straggler's cost, spread evenly over the steps in which it was slow."""
    finding = detection.finding
    if not detection.culprits or detection.culprits[0].world != leaders[0].world:
        return
    job = leaders[0].job
    is_leader = finding.role == job.role and job.rank in finding.details.get("ranks", ())
    labels = leaders[-1].ledger.timeline.state.labels
    is_phase = finding.phase != STEP and {finding.phase, f"{CUSTOM}{finding.phase}"} & labels.keys()
    if is_leader and is_phase:
        # The leader spent that time in a phase, so it was never productive.
        return
    whole = {**finding.details, "time": finding.time, "seconds": finding.seconds}
    for stretch in finding.details.get("stretches") or [whole]:
        starts = [attempt.start_ns / 1e9 for attempt in leaders]
        attempt = leaders[max(0, bisect_right(starts, stretch["time"]) - 1)]
        ranges = list(_rows_between(attempt, stretch["first_step"], stretch["last_step"]))
        steps = sum(map(len, ranges))
        for rows in ranges:
            yield SlowSteps(attempt.ledger.state, rows, stretch["seconds"] * 1e9 / steps)


def _rows_between(attempt: RankAttempt, first_step: int, last_step: int) -> Iterator[range]:
    """Yield the indexes of an attempt's steps that have a number from the first to the last."""
    ledger = attempt.ledger
    stretches = ledger.state.stretches
    ends = [*(steps.row for steps in stretches[1:]), ledger.end.rows]
    for steps, end in zip(stretches, ends, strict=False):
        rows = range(steps.row, end)
        number = ledger.timeline.numbering(steps)
        low = bisect_left(rows, first_step, key=number)
        if within := rows[low : bisect_right(rows, last_step, key=number)]:
            yield within


def _slowest(attempt: AttemptState, ranges: list[SlowSteps]) -> Iterator[SlowSteps]:
    """Yield each step's largest loss, because ranks that are slow together are waited for once."""
    borders = sorted({edge for steps in ranges for edge in (steps.rows.start, steps.rows.stop)})
    for start, end in itertools.pairwise(borders):
        if losses := [steps.lost_ns for steps in ranges if start in steps.rows]:
            yield SlowSteps(attempt, range(start, end), max(losses))
