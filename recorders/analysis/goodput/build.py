"""From the processes that were one rank to its books: the attempts of one run, judged."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from recorders.analysis.goodput.attempts import AttemptLedger, RankLedger
from recorders.analysis.goodput.badput import charge_stalls, charge_waste
from recorders.analysis.goodput.process_order import ProcessInterval, in_turn
from recorders.analysis.timeline.state import STEP, Position
from recorders.analysis.timeline.timeline import Timeline


def build_rank_ledger(
    timelines: Sequence[Timeline], earlier_runs: int = 0, within: tuple[float, float] | None = None
) -> RankLedger:
    """Takes the processes that were one rank, in any order.

    With `earlier_runs`, goes back that many among the runs that used the name. The leader decides
    where runs begin, so other ranks are judged `within` its period instead.
    """
    turns, warnings = in_turn(timelines)
    accounts = [account for turn in turns for account in _accounts(turn)]
    if within:
        accounts = [a for a in accounts if within[0] <= a.epoch_ns(a.start.time) < within[1]]
    else:
        runs = _runs(accounts)
        if len(runs) > 1 and not earlier_runs:
            warnings.append(
                f"Training started over after a completed attempt, so this is a new run under an "
                f"old name. The journals of the {len(runs) - 1} earlier run(s) are kept."
            )
        borders = [
            (one[-1].epoch_ns(one[-1].until) + other[0].epoch_ns(other[0].start.time)) / 2
            for one, other in itertools.pairwise(runs)
        ]
        index = len(runs) - 1 - earlier_runs
        borders = [-math.inf, *borders, math.inf]
        accounts, within = (
            (runs[index], (borders[index], borders[index + 1])) if index >= 0 else ([], (0, 0))
        )
    if accounts:
        accounts[0].gap = 0
    charge_stalls(accounts)
    last_kept = charge_waste(accounts)
    return RankLedger(accounts, last_kept, warnings, _settled(accounts), within)


def _settled(accounts: list[AttemptLedger]) -> bool:
    if not accounts or accounts[-1].outcome != "running":
        return True
    telling = (a for a in reversed(accounts) if a.state.stretches or a.outcome == "completed")
    return next(telling, accounts[-1]).outcome != "completed"


def _accounts(turn: ProcessInterval) -> Iterator[AttemptLedger]:
    timeline, clockwork = turn.timeline, turn.timeline.meter.clockwork
    gap, previous_end = turn.gap, None
    for index, state in enumerate(timeline.state.attempts):
        gap = gap if previous_end is None else state.start.time - previous_end
        if turn.superseded and not (state.end and state.end.time < turn.until):
            yield _superseded(turn, index, gap)
            return
        if state.end and state.position:
            previous_end = state.end.time
            closed = (state.position, state.progress, state.unfinished, state.suspects)
            outcome = state.verdict or "completed"
            yield AttemptLedger(
                timeline, index, state, gap, state.end, state.end.time, outcome, *closed
            )
        else:
            yield AttemptLedger(
                timeline,
                index,
                state,
                gap,
                clockwork.mark(turn.seen),
                turn.until,
                "running" if turn.running else state.verdict or "killed",
                clockwork.position(turn.seen),
                timeline.state.progress,
                clockwork.unfinished(turn.seen),
                state.suspects + clockwork.open_spans(turn.seen),
            )


def _superseded(turn: ProcessInterval, index: int, gap: int) -> AttemptLedger:
    """The attempt as it was when another process took over its rank."""
    timeline, state = turn.timeline, turn.timeline.state.attempts[index]
    end = timeline.at(turn.until) if turn.until > state.start.time else state.start
    suspects = [suspect for suspect in state.suspects if suspect.end <= end.time]
    stretches = [stretch for stretch in state.stretches if stretch.time < end.time]
    step = timeline.numbering(stretches[-1])(end.rows) if stretches else None
    first = [
        mark if mark and mark.time < end.time else None
        for mark in (state.first_step_start, state.first_step_end)
    ]
    state = replace(
        state,
        stretches=stretches,
        last_step=step,
        first_step_start=first[0],
        first_step_end=first[1],
    )
    unfinished = None
    if stretches:
        finished = sum(timeline.owns(stretches[-1].row, end.rows)) + stretches[-1].total
        known = stretches[-1].row >= timeline.first_row
        unfinished = max(0, end.totals.get(STEP, 0) - finished) if known else 0
    outcome = state.verdict or ("completed" if state.end else "killed")
    where = (Position(step, STEP, end.time), end.time, unfinished, suspects)
    return AttemptLedger(timeline, index, state, gap, end, end.time, outcome, *where)


def _runs(accounts: list[AttemptLedger]) -> list[list[AttemptLedger]]:
    """Splits where training started over from its first step after a completed attempt."""
    runs: list[list[AttemptLedger]] = [[]]
    first_step = completed = None
    for account in accounts:
        run, step = runs[-1], account.state.first_step
        if step is not None:
            if completed is None:
                over = False
            elif first_step is None:
                # It completed without a step. In the same process, that was a prelude to training.
                over = run[completed - 1].timeline is not account.timeline
            else:
                over = step <= first_step
            if over:
                runs[-1:] = [run[:completed], run[completed:]]
                first_step = None
            first_step = step if first_step is None else min(first_step, step)
            completed = None
        runs[-1].append(account)
        if account.outcome == "completed":
            completed = len(runs[-1])
    return runs
