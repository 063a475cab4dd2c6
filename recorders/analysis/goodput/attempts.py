"""One rank's attempts, with what stalled, what was start-up and what was wasted.

Each judgement is a *charge*: a range of one label's running total that belongs to another category.
The breakdown between any two marks is then their difference, less the charges that fall inside.
"""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from recorders.analysis.timeline.state import (
    STEP,
    AttemptState,
    Position,
    StallCandidate,
    StepRange,
    Totals,
)
from recorders.analysis.timeline.timeline import Timeline
from recorders.summary import Outcome

_CATEGORY_OF = {STEP: "productive", "compilation": "program_startup"}


class Charge(NamedTuple):
    label: str
    low: int
    high: int
    category: str


class Stall(NamedTuple):
    """A step or phase that passed its limit. Unlabelled time can too, but stays `other`."""

    suspect: StallCandidate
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
class AttemptLedger:
    """One attempt, judged. Times are on the clock of its timeline."""

    timeline: Timeline
    #: An index into the timeline's own attempts.
    index: int
    state: AttemptState
    #: The downtime before it.
    gap: int
    #: The totals as far as it was seen, and the end of its elapsed time, which may be later.
    end: Totals
    until: int
    outcome: Outcome
    #: Where it is or was last, when a step last started or ended, and an unfinished step's time.
    position: Position
    progress: int
    unfinished: int | None
    suspects: list[StallCandidate]
    stalls: list[Stall] = field(default_factory=list)
    #: By label, in order. None overlaps another.
    charges: dict[str, list[Charge]] = field(default_factory=dict)
    #: Ranges of rows that were done again.
    wasted_rows: list[tuple[int, int]] = field(default_factory=list)
    #: What its end cost, and each rollback within it.
    loss: Loss = field(default_factory=Loss)
    rollbacks: list[tuple[StepRange, Loss]] = field(default_factory=list)
    #: How long it had waited in unlabelled time when it ended, on the evidence of a diagnosis.
    final_wait_ns: int = 0

    @property
    def start(self) -> Totals:
        return self.state.start

    @property
    def ended_badly(self) -> bool:
        return self.outcome not in ("running", "completed")

    def epoch_ns(self, time: int) -> int:
        return time + self.timeline.header.offset_ns

    def at(self, time: int) -> Totals:
        if time <= self.start.time:
            return self.start
        return self.end if time >= self.end.time else self.timeline.at(time)

    def breakdown(self, start: Totals, end: Totals) -> Counter[str]:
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

    def kept_rows(self, start: Totals, end: Totals) -> int:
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


@dataclass(frozen=True)
class RankLedger:
    """The attempts of one rank in the latest run under this name."""

    attempts: list[AttemptLedger]
    #: The last step that finished and was kept.
    last_kept: int | None
    warnings: list[str]
    #: False while it cannot be told whether a running attempt continues a completed run.
    settled: bool
    #: Epoch nanoseconds halfway to the runs before and after it under the same name, if any.
    period: tuple[float, float]

    @property
    def accounts(self) -> list[AttemptLedger]:
        """The earlier name of `attempts`."""
        return self.attempts
