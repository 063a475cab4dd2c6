"""Judges one rank's attempts: what stalled, what was start-up and what was wasted.

Each judgement is a *charge*: a range of one label's running total that belongs to another category.
The breakdown between any two marks is then their difference, less the charges that fall inside.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from recorders.analysis import stalls
from recorders.analysis.histogram import median
from recorders.analysis.sequence import Turn, in_turn
from recorders.analysis.state import (
    OTHER,
    RECENT,
    STEP,
    AttemptState,
    Mark,
    Position,
    Stretch,
    Suspect,
)
from recorders.analysis.summary import Outcome
from recorders.analysis.timeline import Timeline

_CATEGORY_OF = {STEP: "productive", "compilation": "program_startup"}


class Charge(NamedTuple):
    label: str
    low: int
    high: int
    category: str


class Stall(NamedTuple):
    """A step or phase that passed its limit. Unlabelled time can too, but stays `other`."""

    suspect: Suspect
    #: Its own time beyond the typical, and its limit.
    excess: int
    limit: int
    #: False if it is still going on, or the attempt ended badly with no progress after it.
    recovered: bool


@dataclass
class Loss:
    """Work that one disruption cost."""

    nanoseconds: int = 0
    steps: int = 0


@dataclass(eq=False)
class Account:
    """One attempt, judged. Times are on the clock of its timeline."""

    timeline: Timeline
    #: An index into the timeline's own attempts.
    index: int
    state: AttemptState
    #: The downtime before it.
    gap: int
    #: The totals as far as it was seen, and the end of its elapsed time, which may be later.
    end: Mark
    until: int
    outcome: Outcome
    #: Where it is or was last, when a step last started or ended, and an unfinished step's time.
    position: Position
    progress: int
    unfinished: int | None
    suspects: list[Suspect]
    stalls: list[Stall] = field(default_factory=list)
    #: By label, in order. None overlaps another.
    charges: dict[str, list[Charge]] = field(default_factory=dict)
    #: Ranges of rows that were done again.
    wasted_rows: list[tuple[int, int]] = field(default_factory=list)
    #: What its end cost, and each rollback within it.
    loss: Loss = field(default_factory=Loss)
    rollbacks: list[tuple[Stretch, Loss]] = field(default_factory=list)

    @property
    def start(self) -> Mark:
        return self.state.start

    @property
    def ended_badly(self) -> bool:
        return self.outcome not in ("running", "completed")

    def epoch_ns(self, time: int) -> int:
        return time + self.timeline.header.offset_ns

    def at(self, time: int) -> Mark:
        if time <= self.start.time:
            return self.start
        return self.end if time >= self.end.time else self.timeline.at(time)

    def breakdown(self, start: Mark, end: Mark) -> Counter[str]:
        """Nanoseconds by category between two marks."""
        result: Counter[str] = Counter()
        for label, total in end.totals.items():
            if amount := total - start.totals.get(label, 0):
                result[_CATEGORY_OF.get(label, label)] += amount
        for label, low, high, category in itertools.chain(*self.charges.values()):
            amount = min(high, end.totals.get(label, 0)) - max(low, start.totals.get(label, 0))
            if amount > 0:
                result[_CATEGORY_OF.get(label, label)] -= amount
                result[category] += amount
        return result

    def kept_rows(self, start: Mark, end: Mark) -> int:
        wasted = (min(high, end.rows) - max(low, start.rows) for low, high in self.wasted_rows)
        return end.rows - start.rows - sum(max(0, rows) for rows in wasted)

    def charge(self, label: str, low: int, high: int, category: str) -> int:
        """Charges what is not charged yet of the range, and says how much that was."""
        charges, charged = self.charges.setdefault(label, []), 0
        index = bisect_right(charges, low, key=attrgetter("high"))
        while low < high:
            before, after = charges[index][1:3] if index < len(charges) else (high, high)
            if (end := min(before, high)) > low:
                charges.insert(index, Charge(label, low, end, category))
                charged, index = charged + end - low, index + 1
            low, index = after, index + 1
        return charged


@dataclass
class _Work:
    """The part of a stretch that has not been wasted so far."""

    account: Account
    stretch: Stretch
    #: From a row to its step.
    step_of: Callable[[int], int]
    end_row: int
    end_total: int


@dataclass(frozen=True)
class Books:
    """The attempts of one rank in the latest run under this name."""

    accounts: list[Account]
    #: The last step that finished and was kept.
    last_kept: int | None
    warnings: list[str]
    #: False while it cannot be told whether a running attempt continues a completed run.
    settled: bool
    #: Epoch nanoseconds halfway to the runs before and after it under the same name, if any.
    period: tuple[float, float]


def judge(
    timelines: Sequence[Timeline], earlier_runs: int = 0, within: tuple[float, float] | None = None
) -> Books:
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
    _charge_stalls(accounts)
    last_kept = _charge_waste(accounts)
    return Books(accounts, last_kept, warnings, _settled(accounts), within)


def _settled(accounts: list[Account]) -> bool:
    if not accounts or accounts[-1].outcome != "running":
        return True
    telling = (a for a in reversed(accounts) if a.state.stretches or a.outcome == "completed")
    return next(telling, accounts[-1]).outcome != "completed"


def _accounts(turn: Turn) -> Iterator[Account]:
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
            yield Account(timeline, index, state, gap, state.end, state.end.time, outcome, *closed)
        else:
            yield Account(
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


def _superseded(turn: Turn, index: int, gap: int) -> Account:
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
    return Account(timeline, index, state, gap, end, end.time, outcome, *where)


def _runs(accounts: list[Account]) -> list[list[Account]]:
    """Splits where training started over from its first step after a completed attempt."""
    runs: list[list[Account]] = [[]]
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


def _charge_stalls(accounts: list[Account]) -> None:
    """Stalls, and what first steps take beyond the typical step."""
    early = [account.timeline.meter.clockwork.early(account.state) for account in accounts]
    any_steps: list[int] = next(filter(None, early), [])
    # By label: the latest samples of the processes before this one.
    samples: dict[str, list[int]] = {}
    for index, account in enumerate(accounts):
        timeline = account.timeline
        for suspect in account.suspects:
            label, earlier = suspect.label, suspect.earlier
            if len(earlier) < stalls.ENOUGH_SAMPLES:
                earlier = samples.get(label, []) + earlier
            young = suspect.first_step or len(earlier) < stalls.ENOUGH_SAMPLES
            usual = earlier
            if young and label == STEP:
                usual = (
                    _less(early[index], suspect) or samples.get(STEP) or _less(any_steps, suspect)
                )
            elif young:
                # With so few before it, those that came after it say what is typical.
                usual = samples.get(label, []) + _less(
                    timeline.state.labels[label].samples(), suspect
                )
            _judge(account, suspect, median(usual) if usual else None, young)
        if index + 1 < len(accounts) and accounts[index + 1].timeline is not timeline:
            for label, found in timeline.state.labels.items():
                own = found.samples()
                if label == STEP and found.count + len(found.owns) == len(own):
                    own = own[1:]  # The first step is not typical.
                samples[label] = (samples.get(label, []) + own)[-RECENT:]


def _less(samples: list[int], suspect: Suspect) -> list[int]:
    others = list(samples)
    if suspect.own in others and not (suspect.open or suspect.first_step):
        others.remove(suspect.own)
    return others


def _judge(account: Account, suspect: Suspect, typical: int | None, young: bool) -> None:
    label, own, total = suspect.label, suspect.own, suspect.total
    limits = account.timeline.header.limits
    limit = stalls.limit_for(limits, label, typical or 0, young, suspect.first_step)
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


def _charge_waste(accounts: list[Account]) -> int | None:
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
