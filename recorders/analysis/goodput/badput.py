"""Decides what stalled, what was start-up and what was wasted, and charges it to accounts."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from recorders.analysis.goodput.attempts import AttemptLedger, Loss, Stall
from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.histogram import median
from recorders.analysis.timeline.state import OTHER, RECENT, STEP, StallCandidate, StepRange


@dataclass
class _Work:
    """The part of a stretch that has not been wasted so far."""

    account: AttemptLedger
    stretch: StepRange
    #: From a row to its step.
    step_of: Callable[[int], int]
    end_row: int
    end_total: int


def charge_stalls(accounts: list[AttemptLedger]) -> None:
    """Stalls, and what first steps take beyond the typical step."""
    early = [account.timeline.meter.clockwork.early(account.state) for account in accounts]
    any_steps: list[int] = next(filter(None, early), [])
    # By label: the latest samples of the processes before this one.
    samples: dict[str, list[int]] = {}
    hindsight = _samples_of_those_that_trained(accounts)
    for index, account in enumerate(accounts):
        timeline = account.timeline
        for suspect in account.suspects:
            label, earlier = suspect.label, suspect.earlier
            if len(earlier) < stall_rule.ENOUGH_SAMPLES:
                earlier = samples.get(label, []) + earlier
            young = suspect.first_step or len(earlier) < stall_rule.ENOUGH_SAMPLES
            usual = earlier
            if young and label == STEP:
                usual = (
                    _less(early[index], suspect) or samples.get(STEP) or _less(any_steps, suspect)
                )
            elif young:
                # With so few before it, those that came after it say what is typical.
                own = _less(timeline.state.labels[label].samples(), suspect)
                usual = samples.get(label, []) + own or _less(hindsight.get(label, []), suspect)
            _judge(account, suspect, median(usual) if usual else None, young)
        if index + 1 < len(accounts) and accounts[index + 1].timeline is not timeline:
            for label, found in timeline.state.labels.items():
                own = found.samples()
                if label == STEP and found.count + len(found.owns) == len(own):
                    own = own[1:]  # The first step is not typical.
                for stall in account.stalls:
                    if not stall.recovered and stall.suspect.label == label:
                        own = _less(own, stall.suspect)  # Nor is what the attempt died of.
                samples[label] = (samples.get(label, []) + own)[-RECENT:]


def _samples_of_those_that_trained(accounts: list[AttemptLedger]) -> dict[str, list[int]]:
    """By label: those of the first process that reached a step and has any."""
    found: dict[str, list[int]] = {}
    for timeline in dict.fromkeys(a.timeline for a in accounts if a.state.stretches):
        for name, label in timeline.state.labels.items():
            found[name] = found.get(name) or label.samples()
    return found


def _less(samples: list[int], suspect: StallCandidate) -> list[int]:
    others = list(samples)
    if suspect.own in others and not (suspect.open or suspect.first_step):
        others.remove(suspect.own)
    return others


def _judge(
    account: AttemptLedger, suspect: StallCandidate, typical: int | None, young: bool
) -> None:
    label, own, total = suspect.label, suspect.own, suspect.total
    limits = account.timeline.header.limits
    limit = stall_rule.limit_for(limits, label, typical or 0, young, suspect.first_step)
    ongoing = suspect.open and account.outcome == "running"
    if own > limit:
        # With no typical time, only what passed the limit is known to be a stall.
        excess = max(0, own - (limit if typical is None else typical))
        fatal = account.ended_badly and (suspect.open or suspect.end > account.progress)
        account.stalls.append(Stall(suspect, excess, limit, not (ongoing or fatal)))
        if label != OTHER:
            account.charge(label, total - excess, total, "stall")
    if suspect.first_step and typical is None and ongoing:
        # Until a second step says otherwise, an unfinished first step is starting up.
        account.charge(STEP, total - own, total, "program_startup")
    elif suspect.first_step and typical is not None and own <= limit:
        account.charge(STEP, total - own, total - typical, "program_startup")


def charge_waste(accounts: list[AttemptLedger]) -> int | None:
    """Returns the last step that was kept."""
    # From `safe` on, which is what can still be wasted, the steps in `kept` never go back.
    kept: list[_Work] = []
    safe, payer = 0, Loss()
    for account in accounts:
        state = account.state
        total = account.end.totals.get(STEP, 0)
        unfinished = account.unfinished or 0
        for stretch, following in itertools.zip_longest(state.stretches, state.stretches[1:]):
            if stretch.kind == "rollback":
                payer = Loss()
                account.rollbacks.append((stretch, payer))
            if stretch.kind == "reset" or not state.numbered:
                safe = len(kept)
            while len(kept) > safe and _waste(kept[-1], stretch.step, payer):
                kept.pop()
            if following:
                row, end, last = (
                    following.row,
                    following.total,
                    (following.row - 1, following.previous),
                )
            else:
                row, end = account.end.rows, total - unfinished
                last = (row - (account.unfinished is None), state.last_step or 0)
            if row > stretch.row:
                step_of = account.timeline.numbering(stretch, last)
                kept.append(_Work(account, stretch, step_of, row, end))
        if not state.numbered:
            safe = len(kept)
        if state.stretches:
            payer = account.loss
        if account.ended_badly and account.unfinished is not None:
            payer.nanoseconds += account.charge(STEP, total - unfinished, total, "wasted_progress")
            payer.steps += 1
    return kept[-1].step_of(kept[-1].end_row - 1) if kept else None


def _waste(work: _Work, step: int, payer: Loss) -> bool:
    """Wastes the part from that step on, and says whether nothing is left."""
    account, stretch = work.account, work.stretch
    row = stretch.row + bisect_left(range(stretch.row, work.end_row), step, key=work.step_of)
    if row < work.end_row:
        total = account.timeline.total_before(row, stretch, work.end_row, work.end_total)
        payer.nanoseconds += account.charge(STEP, total, work.end_total, "wasted_progress")
        payer.steps += work.end_row - row
        account.wasted_rows.append((row, work.end_row))
        work.end_row, work.end_total = row, total
    return row == stretch.row
