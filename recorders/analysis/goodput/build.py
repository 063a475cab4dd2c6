"""Builds the ledger of one rank from the processes that were that rank."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from recorders.analysis.goodput.attempts import AttemptLedger, RankLedger
from recorders.analysis.goodput.badput import Waste, add_loss, charge_waste
from recorders.analysis.goodput.process_order import ProcessInterval, in_turn
from recorders.analysis.goodput.stalls import StallJudge
from recorders.analysis.goodput.sums import SumsCache
from recorders.analysis.timeline.state import STEP, Position
from recorders.analysis.timeline.timeline import Timeline

_Period = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class _LastBuild:
    """A training process's last whole ledger. It holds while only the running attempt grows."""

    timelines: list[Timeline]
    shape: object
    ledger: RankLedger
    judge: StallJudge
    waste: Waste


def build_rank_ledger(
    timelines: Sequence[Timeline], earlier_runs: int = 0, within: _Period | None = None
) -> RankLedger:
    """Return the attempts of one run, with their stalls, start-up and waste.

    Args:
        timelines: The processes that were one rank, in any order. If a training process puts its
            own last, its earlier attempts are not worked out again for every summary.
        earlier_runs: How far to go back among the runs that used the name.
        within: The leader's `period`, for another rank. The leader decides where runs begin.
    """
    live = timelines[-1] if timelines and not earlier_runs and within is None else None
    shape = _shape(timelines) if live and live.bounded and _is_running(live) else None
    last = live.ledger_cache if live and shape else None
    if last and last.shape == shape and last.timelines == timelines and last.judge.is_current():
        return _with_latest_attempt(last)

    intervals, warnings = in_turn(timelines)
    attempts = [attempt for interval in intervals for attempt in _attempts(interval)]
    is_leader = within is None
    if within:
        attempts = [a for a in attempts if within[0] <= a.epoch_ns(a.start.time) < within[1]]
    else:
        attempts, within = _choose_run(_runs(attempts), earlier_runs, warnings)
    if not attempts:
        return RankLedger(
            attempts=[], last_kept=None, warnings=warnings, settled=True, period=within
        )
    attempts[0].gap = 0
    attempts[0].launch_ns = 0
    judge = StallJudge(attempts)
    # Goodput is the leader's. Another rank's waste would have to be fetched, and is never shown.
    waste = charge_waste(attempts) if is_leader else Waste()
    warnings += dict.fromkeys(w for attempt in attempts for w in attempt.timeline.state.warnings)
    ledger = RankLedger(
        attempts=attempts,
        last_kept=waste.last_kept,
        warnings=warnings,
        settled=_is_settled(attempts),
        period=within,
    )
    has_rival = any(interval.had_rival for interval in intervals[-1:])
    if live and shape and attempts[-1].timeline is live and not has_rival:
        ledger = replace(ledger, cache=SumsCache())
        live.ledger_cache = _LastBuild(
            timelines=list(timelines), shape=shape, ledger=ledger, judge=judge, waste=waste
        )
    return ledger


def _is_running(timeline: Timeline) -> bool:
    attempt = timeline.open_attempt
    return attempt is not None and timeline.now is not None and attempt.verdict != "failed"


def _shape(timelines: Sequence[Timeline]) -> object:
    """Return what the earlier attempts depend on, apart from the samples that a judge consults."""
    state = timelines[-1].state
    ranges = state.attempts[-1].stretches
    return (
        list(map(attrgetter("state.next", "liveness.now_ns"), timelines[:-1])),
        [state.status.get(key) for key in ("follows", "follows_until", "clock_shift_ns")],
        len(state.attempts),
        ranges[:1],
        sum(steps.kind == "rollback" for steps in ranges),
        len(state.warnings),
        dict(state.capacity),
    )


def _with_latest_attempt(last: _LastBuild) -> RankLedger:
    before = last.ledger.attempts[-1]
    timeline = before.timeline
    attempt = _open_attempt(timeline, timeline.now or 0, is_running=True)
    attempt.gap = before.gap
    attempt.launch_ns = before.launch_ns
    last.judge.judge(attempt)
    last_kept = charge_waste([attempt]).last_kept
    for (_, loss), earlier in zip(attempt.rollbacks, last.waste.earlier_losses, strict=True):
        add_loss(loss, earlier)
    return replace(
        last.ledger,
        attempts=[*last.ledger.attempts[:-1], attempt],
        last_kept=last.waste.last_kept_earlier if last_kept is None else last_kept,
    )


def _is_settled(attempts: list[AttemptLedger]) -> bool:
    if attempts[-1].outcome != "running":
        return True
    telling = (a for a in reversed(attempts) if a.state.stretches or a.outcome == "completed")
    return next(telling, attempts[-1]).outcome != "completed"


def _attempts(interval: ProcessInterval) -> Iterator[AttemptLedger]:
    timeline = interval.timeline
    previous_end_ns = None
    for index, state in enumerate(timeline.state.attempts):
        is_cut = interval.superseded and not (state.end and state.end.time < interval.until)
        if is_cut:
            attempt = _superseded_attempt(timeline, index, interval.until)
        elif state.end and state.position:
            attempt = AttemptLedger(
                timeline=timeline,
                index=index,
                state=state,
                gap=0,
                end=state.end,
                until=state.end.time,
                outcome=state.verdict or "completed",
                position=state.position,
                progress=state.progress,
                unfinished=state.unfinished,
                suspects=state.suspects,
            )
        else:
            attempt = _open_attempt(timeline, interval.until, is_running=interval.running)
        if previous_end_ns is None:
            attempt.gap = interval.gap
            attempt.launch_ns = interval.launch_ns
        else:
            attempt.gap = state.start.time - previous_end_ns
        yield attempt
        if is_cut:
            return
        previous_end_ns = attempt.until


def _open_attempt(timeline: Timeline, until_ns: int, *, is_running: bool) -> AttemptLedger:
    """Return the process's last attempt, which has had no `END_JOB`."""
    state = timeline.state.attempts[-1]
    seen_ns = max(timeline.seen, timeline.last_seen_ns) if is_running else until_ns
    return AttemptLedger(
        timeline=timeline,
        index=len(timeline.state.attempts) - 1,
        state=state,
        gap=0,
        end=timeline.at(seen_ns),
        until=max(seen_ns, until_ns),
        outcome="running" if is_running else state.verdict or "killed",
        position=timeline.position(seen_ns),
        progress=timeline.state.progress,
        unfinished=timeline.unfinished_step_ns(seen_ns),
        suspects=state.suspects + timeline.open_spans(seen_ns),
    )


def _superseded_attempt(timeline: Timeline, index: int, until_ns: int) -> AttemptLedger:
    """Return an attempt as it was when another process took over its rank."""
    state = timeline.state.attempts[index]
    end = timeline.at(until_ns) if until_ns > state.start.time else state.start
    ranges = [steps for steps in state.stretches if steps.time < end.time]
    step = None
    unfinished_ns = None
    if ranges:
        step = timeline.numbering(ranges[-1])(end.rows)
        unfinished_ns = 0
        if ranges[-1].row >= timeline.first_row:
            finished_ns = ranges[-1].total + sum(timeline.owns(ranges[-1].row, end.rows))
            unfinished_ns = max(0, end.totals.get(STEP, 0) - finished_ns)
    first_start, first_end = (
        totals if totals and totals.time < end.time else None
        for totals in (state.first_step_start, state.first_step_end)
    )
    return AttemptLedger(
        timeline=timeline,
        index=index,
        state=replace(
            state,
            stretches=ranges,
            last_step=step,
            first_step_start=first_start,
            first_step_end=first_end,
        ),
        gap=0,
        end=end,
        until=end.time,
        outcome=state.verdict or ("completed" if state.end else "killed"),
        position=Position(step, STEP, end.time),
        progress=end.time,
        unfinished=unfinished_ns,
        suspects=[span for span in state.suspects if span.end <= end.time],
    )


def _runs(attempts: list[AttemptLedger]) -> list[list[AttemptLedger]]:
    """Split the attempts where training started over from its first step after a completed one."""
    runs: list[list[AttemptLedger]] = [[]]
    first_step = None
    # How many attempts of the run there are up to a completed one that no step has followed.
    completed = None
    for attempt in attempts:
        run = runs[-1]
        step = attempt.state.first_step
        if step is not None:
            if completed is not None and _starts_over(attempt, run[completed - 1], first_step):
                runs[-1:] = [run[:completed], run[completed:]]
                first_step = None
            first_step = step if first_step is None else min(first_step, step)
            completed = None
        runs[-1].append(attempt)
        if attempt.outcome == "completed":
            completed = len(runs[-1])
    return runs


def _starts_over(attempt: AttemptLedger, completed: AttemptLedger, first_step: int | None) -> bool:
    is_same_process = completed.timeline is attempt.timeline
    if first_step is None:
        # It completed without a step. In the same process, that was a prelude to training.
        return not is_same_process
    if is_same_process and any(steps.kind == "reset" for steps in attempt.state.stretches[:1]):
        return False
    return (attempt.state.first_step or 0) <= first_step


def _choose_run(
    runs: list[list[AttemptLedger]], earlier_runs: int, warnings: list[str]
) -> tuple[list[AttemptLedger], _Period]:
    """Return the attempts and period of a run, and add a warning if earlier ones are hidden."""
    if len(runs) > 1 and not earlier_runs:
        warnings.append(
            f"Training started over after a completed attempt, so this is a new run under an "
            f"old name. The journals of the {len(runs) - 1} earlier run(s) are kept."
        )
    index = len(runs) - 1 - earlier_runs
    if index < 0:
        return [], (0, 0)
    midpoints = [
        (one[-1].epoch_ns(one[-1].until) + other[0].epoch_ns(other[0].start.time)) / 2
        for one, other in itertools.pairwise(runs)
    ]
    borders = [-math.inf, *midpoints, math.inf]
    return runs[index], (borders[index], borders[index + 1])
