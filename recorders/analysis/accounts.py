"""Judges one rank's attempts: what stalled, what was start-up and what was wasted.

Each judgement is a *charge*: a range of one label's running total that belongs to another category.
The breakdown between any two marks is then their difference, less the charges that fall inside.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from recorders.analysis import stalls
from recorders.analysis.histogram import median
from recorders.analysis.sequence import Turn, in_turn
from recorders.analysis.state import OTHER, STEP, AttemptState, Mark, Position, Stretch, Suspect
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
    charges: list[Charge] = field(default_factory=list)
    #: Ranges of rows that were done again.
    wasted_rows: list[tuple[int, int]] = field(default_factory=list)
    #: What its end cost, and each rollback within it.
    loss: Loss = field(default_factory=Loss)
    rollbacks: list[tuple[Stretch, Loss]] = field(default_factory=list)

    @property
    def state(self) -> AttemptState:
        return self.timeline.state.attempts[self.index]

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
        for label, low, high, category in self.charges:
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
        charged = 0
        taken = sorted(
            c for c in self.charges if c.label == label and c.high > low and c.low < high
        )
        for _, before, after, _ in (*taken, Charge(label, high, high, category)):
            if before > low:
                self.charges.append(Charge(label, low, before, category))
                charged += before - low
            low = max(low, after)
        return charged


@dataclass
class _Work:
    """The part of a stretch that has not been wasted so far."""

    account: Account
    stretch: Stretch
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
    undecided = len(accounts) > 1 and accounts[-2].outcome == "completed"
    undecided = undecided and accounts[-1].outcome == "running" and not accounts[-1].state.stretches
    return Books(accounts, last_kept, warnings, not undecided, within)


def _accounts(turn: Turn) -> Iterator[Account]:
    timeline, clockwork = turn.timeline, turn.timeline.meter.clockwork
    gap, previous_end = turn.gap, None
    for index, state in enumerate(timeline.state.attempts):
        gap = gap if previous_end is None else state.start.time - previous_end
        if state.end and state.position:
            previous_end = state.end.time
            closed = (state.position, state.progress, state.unfinished, state.suspects)
            outcome = state.verdict or "completed"
            yield Account(timeline, index, gap, state.end, state.end.time, outcome, *closed)
        else:
            yield Account(
                timeline,
                index,
                gap,
                clockwork.mark(turn.seen),
                turn.until,
                "running" if turn.running else state.verdict or "killed",
                clockwork.position(turn.seen),
                timeline.state.progress,
                clockwork.unfinished(turn.seen),
                state.suspects + clockwork.open_spans(turn.seen),
            )


def _runs(accounts: list[Account]) -> list[list[Account]]:
    """Splits where training started over from its first step after a completed attempt."""
    runs: list[list[Account]] = [[]]
    first_step = completed = None
    for account in accounts:
        run, step = runs[-1], account.state.first_step
        if step is not None:
            if completed is not None and first_step is not None and step <= first_step:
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
    samples: dict[str, list[int]] = {}
    for index, account in enumerate(accounts):
        timeline = account.timeline
        for suspect in account.suspects:
            label, earlier = suspect.label, suspect.earlier
            if len(earlier) < stalls.ENOUGH_SAMPLES:
                earlier = samples.get(label, []) + earlier
            limit = stalls.limit(timeline.header.limits, label, earlier, suspect.first_step)
            usual = earlier
            if suspect.first_step:
                usual = early[index] or samples.get(STEP) or next(filter(None, early), [])
            typical = median(usual) if usual else None
            if suspect.own > limit:
                # With no typical time, only what passed the limit is known to be a stall.
                excess = max(0, suspect.own - (limit if typical is None else typical))
                ongoing = suspect.open and account.outcome == "running"
                fatal = account.ended_badly and (suspect.open or suspect.end > account.progress)
                account.stalls.append(Stall(suspect, excess, limit, not (ongoing or fatal)))
                if label != OTHER:
                    account.charge(label, suspect.total - excess, suspect.total, "stall")
            if suspect.first_step:
                if typical is None:
                    # Until a second step says otherwise, an unfinished first step is starting up.
                    running = suspect.open and account.outcome == "running"
                    typical = 0 if running else suspect.own
                low = suspect.total - suspect.own
                if suspect.own <= limit or not usual:
                    account.charge(STEP, low, suspect.total - typical, "program_startup")
        if index + 1 < len(accounts) and accounts[index + 1].timeline is not timeline:
            for label, found in timeline.state.labels.items():
                own = found.samples()
                if label == STEP and found.count + len(found.owns) == len(own):
                    own = own[1:]  # The first step is not typical.
                samples[label] = (samples.get(label, []) + own)[-50:]


def _charge_waste(accounts: list[Account]) -> int | None:
    kept: list[_Work] = []
    # How many of the first in `kept` can no longer be wasted, and who pays for what is.
    safe, payer = 0, Loss()
    for account in accounts:
        state = account.state
        total = account.end.totals.get(STEP, 0)
        unfinished = account.unfinished or 0
        ends = [(stretch.row, stretch.total) for stretch in state.stretches[1:]]
        for stretch, end in zip(
            state.stretches, [*ends, (account.end.rows, total - unfinished)], strict=False
        ):
            if stretch.kind == "rollback":
                payer = Loss()
                account.rollbacks.append((stretch, payer))
            if stretch.kind == "reset" or not state.numbered:
                safe = len(kept)
            for work in kept[safe:]:
                _waste(work, stretch.step, payer)
            kept[safe:] = [work for work in kept[safe:] if work.end_row > work.stretch.row]
            kept.append(_Work(account, stretch, *end))
        if state.stretches:
            payer = account.loss
        if account.ended_badly and account.unfinished is not None:
            payer.nanoseconds += account.charge(STEP, total - unfinished, total, "wasted_progress")
            payer.steps += 1
    for work in reversed(kept):
        if work.end_row > work.stretch.row:
            return work.account.timeline.numbering(work.stretch)(work.end_row - 1)
    return None


def _waste(work: _Work, step: int, payer: Loss) -> None:
    """Wastes the part from that step on."""
    account, stretch = work.account, work.stretch
    rows = range(stretch.row, work.end_row)
    row = stretch.row + bisect_left(rows, step, key=account.timeline.numbering(stretch))
    if row == work.end_row:
        return
    total = account.timeline.total_before(row, stretch, work.end_row, work.end_total)
    payer.nanoseconds += account.charge(STEP, total, work.end_total, "wasted_progress")
    payer.steps += work.end_row - row
    account.wasted_rows.append((row, work.end_row))
    work.end_row, work.end_total = row, total
