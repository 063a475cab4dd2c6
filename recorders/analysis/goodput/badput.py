"""Decides which steps were wasted, and which disruption wasted them."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from recorders.analysis.goodput.attempts import AttemptLedger, Loss
from recorders.analysis.timeline.state import STEP, StepRange


@dataclass(kw_only=True)
class _Work:
    """The part of a range of steps that has not been wasted so far."""

    attempt: AttemptLedger
    steps: StepRange
    #: From a step's index to its number.
    step_of: Callable[[int], int]
    end_row: int
    end_total: int

    def last_step(self) -> int:
        return self.step_of(self.end_row - 1)


@dataclass(kw_only=True)
class Waste:
    """What `charge_waste` found besides the charges."""

    #: The last step that was kept: of all attempts, and of those before the latest.
    last_kept: int | None = None
    last_kept_earlier: int | None = None
    #: For each rollback of the latest attempt: the part of its loss that earlier attempts did.
    earlier_losses: list[Loss] = field(default_factory=list)


def charge_waste(attempts: Sequence[AttemptLedger]) -> Waste:
    """Charge the steps that were done again, and the step that each attempt died in."""
    kept: list[_Work] = []
    # What is before this index in `kept` cannot be wasted. After it, step numbers never go back.
    safe = 0
    loss = Loss()
    waste = Waste()
    for attempt in attempts:
        state = attempt.state
        waste.earlier_losses = []
        for steps, following in itertools.zip_longest(state.stretches, state.stretches[1:]):
            earlier = Loss()
            if steps.kind == "rollback":
                loss = Loss()
                attempt.rollbacks.append((steps, loss))
                waste.earlier_losses.append(earlier)
            if steps.kind == "reset" or not state.numbered:
                safe = len(kept)
            while len(kept) > safe:
                work = kept[-1]
                wasted = _waste_from(work, steps.step)
                add_loss(loss, wasted)
                if work.attempt is not attempt:
                    add_loss(earlier, wasted)
                if work.end_row > work.steps.row:
                    break
                kept.pop()
            work = _work_of(attempt, steps, following)
            if work.end_row > steps.row:
                kept.append(work)
        if not state.numbered:
            safe = len(kept)
        if state.stretches:
            loss = attempt.loss
        if attempt.ended_badly and attempt.unfinished is not None:
            total = attempt.end.totals.get(STEP, 0)
            wasted_ns = attempt.charge(STEP, total - attempt.unfinished, total, "wasted_progress")
            add_loss(loss, Loss(wasted_ns, steps=1))
    waste.last_kept = kept[-1].last_step() if kept else None
    before = (work.last_step() for work in reversed(kept) if work.attempt is not attempts[-1])
    waste.last_kept_earlier = next(before, None)
    return waste


def add_loss(loss: Loss, more: Loss) -> None:
    """Add the second loss to the first."""
    loss.nanoseconds += more.nanoseconds
    loss.steps += more.steps


def _work_of(attempt: AttemptLedger, steps: StepRange, following: StepRange | None) -> _Work:
    if following:
        end_row = following.row
        end_total = following.total
        last = (end_row - 1, following.previous)
    else:
        end_row = attempt.end.rows
        end_total = attempt.end.totals.get(STEP, 0) - (attempt.unfinished or 0)
        last_row = end_row - 1 if attempt.unfinished is None else end_row
        last = (last_row, attempt.state.last_step or 0)
    step_of = attempt.timeline.numbering(steps, last)
    return _Work(
        attempt=attempt, steps=steps, step_of=step_of, end_row=end_row, end_total=end_total
    )


def _waste_from(work: _Work, step: int) -> Loss:
    """Waste the part of the work from that step on, and return what it was."""
    attempt = work.attempt
    row = work.steps.row + bisect_left(range(work.steps.row, work.end_row), step, key=work.step_of)
    if row >= work.end_row:
        return Loss()
    total = attempt.timeline.total_before(row, work.steps, work.end_row, work.end_total)
    loss = Loss(attempt.charge(STEP, total, work.end_total, "wasted_progress"), work.end_row - row)
    attempt.wasted_rows.append((row, work.end_row))
    work.end_row = row
    work.end_total = total
    return loss


def unsaved_ns(attempts: Sequence[AttemptLedger]) -> int:
    """Return the productive time since the last checkpoint."""
    attempt = next((a for a in reversed(attempts) if a.state.stretches), None)
    if attempt is None:
        return 0
    # An attempt or a rollback starts from a checkpoint, whether or not its saving was recorded.
    ranges = attempt.state.stretches
    loaded = next((steps for steps in reversed(ranges) if steps.kind != "reset"), ranges[0])
    end_total = attempt.end.totals.get(STEP, 0)
    saved_total = max(loaded.total, _saved_total(attempt, loaded))
    saved = attempt.end._replace(totals={**attempt.end.totals, STEP: min(saved_total, end_total)})
    return attempt.breakdown(saved, attempt.end)["productive"]


def _saved_total(attempt: AttemptLedger, loaded: StepRange) -> int:
    if attempt.state.saved_totals:
        return attempt.state.saved_totals[-1]
    row = min(attempt.timeline.state.saved_row, attempt.end.rows)
    if attempt.end.saves == attempt.start.saves or row <= loaded.row:
        return 0
    # The rollups of the first release have only the index of the step after the save.
    finished_total = attempt.end.totals.get(STEP, 0) - (attempt.unfinished or 0)
    return attempt.timeline.total_before(row, loaded, attempt.end.rows, finished_total)
