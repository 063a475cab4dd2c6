"""Keeps an attempt's list of stall candidates short: recurring work and old stalls leave it."""

from __future__ import annotations

from recorders.analysis.timeline import recurring, stall_rule
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.state import OTHER, AttemptState, StallCandidate

#: When an attempt has twice this many candidates, all but this many are archived.
KEPT_CANDIDATES = 64
_MAX_RECURRENCES = 16


def consider(limits: StallLimits, attempt: AttemptState, span: StallCandidate) -> bool:
    """Make a span a candidate unless the process's own samples clear it, and return whether."""
    if span.first_step:
        # The ledger needs every first step, to tell how much of it was start-up.
        threshold_ns = 0
    elif len(span.earlier) < stall_rule.ENOUGH_SAMPLES:
        threshold_ns = stall_rule.floor(limits, span.label)
    else:
        threshold_ns = _threshold_ns(limits, span)
    is_candidate = span.own > threshold_ns
    if not span.open:
        for work in recurring.find_due(attempt.recurrences, span):
            recurring.note_occurrence(work, span, is_stall=is_candidate)
    if is_candidate:
        attempt.suspects.append(span)
        # A limit that the user set for this label is never overruled.
        if stall_rule.configured_limit(limits, span.label) is None:
            _learn_recurring_work(limits, attempt)
    return is_candidate


def take_settled(attempt: AttemptState, progress_ns: int) -> list[StallCandidate]:
    """Remove and return the older candidates that are stalls whatever comes later.

    Args:
        attempt: The open attempt, which has just got a new candidate.
        progress_ns: When a step last started or ended.
    """
    candidates = attempt.suspects
    if len(candidates) < 2 * KEPT_CANDIDATES or len(candidates) % KEPT_CANDIDATES:
        return []
    settled: list[StallCandidate] = []
    kept: list[StallCandidate] = []
    for span in candidates[:-KEPT_CANDIDATES]:
        has_typical = len(span.earlier) >= stall_rule.ENOUGH_SAMPLES or span.label == OTHER
        has_recovered = not span.open and span.end <= progress_ns
        if has_typical and has_recovered and not span.first_step:
            settled.append(span)
        else:
            kept.append(span)
    candidates[:-KEPT_CANDIDATES] = kept
    return settled


def _threshold_ns(limits: StallLimits, span: StallCandidate) -> int:
    return stall_rule.limit(limits, span.label, span.earlier, span.first_step)


def _learn_recurring_work(limits: StallLimits, attempt: AttemptState) -> None:
    learned = recurring.learn(attempt.suspects[-2 * KEPT_CANDIDATES :])
    if learned is None:
        return
    work, spans = learned
    work.was_suspected = any(span.own > _threshold_ns(limits, span) for span in spans)
    attempt.suspects[:] = [span for span in attempt.suspects if span not in spans]
    attempt.recurrences.append(work)
    del attempt.recurrences[:-_MAX_RECURRENCES]
