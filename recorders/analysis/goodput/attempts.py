"""One rank's attempts, with what stalled, what was start-up and what was wasted.

Each such decision is a *charge*: a range of one label's running total that belongs to another
category. The breakdown between two instants is the difference of their totals, with the charges
that fall between them moved to their categories.
"""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from recorders.analysis.timeline.state import (
    OTHER,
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
    """A range of a label's running total, and the category that it belongs to."""

    label: str
    low: int
    high: int
    category: str


class Stall(NamedTuple):
    """A step or phase that passed its threshold. Unlabelled time can too, but stays `other`."""

    suspect: StallCandidate
    #: Its self time beyond the typical, and its threshold.
    excess: int
    limit: int
    #: False if it is still going on, or the attempt ended badly with no progress after it.
    recovered: bool


@dataclass
class Loss:
    """Work that one disruption cost."""

    nanoseconds: int = 0
    steps: int = 0


@dataclass(eq=False, kw_only=True)
class AttemptLedger:
    """One attempt. Times are on the monotonic clock of its timeline.

    It is not changed once its rank's ledger is built, and may be part of the next one too.
    """

    timeline: Timeline
    #: An index into the timeline's own attempts.
    index: int
    state: AttemptState
    #: The time since the attempt before, and the last part of that, in which its process was
    #: already starting up.
    gap: int
    launch_ns: int = 0
    #: The totals as far as it was seen, and the end of its elapsed time, which may be later.
    end: Totals
    until: int
    outcome: Outcome
    #: Where it is or was last, when a step last started or ended, and an unfinished step's time.
    position: Position
    progress: int
    unfinished: int | None
    #: Its stall candidates that are not archived, and what is still open.
    suspects: list[StallCandidate]
    #: In a bounded timeline, only the latest.
    stalls: list[Stall] = field(default_factory=list)
    #: By label, in order. None overlaps another.
    charges: dict[str, list[Charge]] = field(default_factory=dict)
    #: Ranges of the indexes of steps that were done again.
    wasted_rows: list[tuple[int, int]] = field(default_factory=list)
    #: What its end cost, and each rollback within it.
    loss: Loss = field(default_factory=Loss)
    rollbacks: list[tuple[StepRange, Loss]] = field(default_factory=list)
    #: How long it had waited in unlabelled time when it ended, on the evidence of a diagnosis.
    final_wait_ns: int = 0
    #: The earlier waits in unlabelled time, which it came out of, on the same evidence.
    recovered_waits: Sequence[StallCandidate] = ()

    @property
    def start(self) -> Totals:
        return self.state.start

    @property
    def ended_badly(self) -> bool:
        return self.outcome not in ("running", "completed")

    @property
    def stalled_wait_ns(self) -> int:
        """The part of `final_wait_ns` that was unlabelled time after the last progress."""
        if self.final_wait_ns <= 0:
            return 0
        return min(self.final_wait_ns, self._unlabelled_since_progress_ns)

    @cached_property
    def _unlabelled_since_progress_ns(self) -> int:
        return self.end.totals.get(OTHER, 0) - self.at(self.progress).totals.get(OTHER, 0)

    def epoch_ns(self, mono_ns: int) -> int:
        """Return a time of this attempt as epoch nanoseconds."""
        return mono_ns + self.timeline.header.offset_ns

    def at(self, mono_ns: int) -> Totals:
        """Return the totals at a time, or at the nearer end of the attempt if it is outside."""
        if mono_ns <= self.start.time:
            return self.start
        return self.end if mono_ns >= self.end.time else self.timeline.at(mono_ns)

    def breakdown(self, start: Totals, end: Totals) -> Counter[str]:
        """Return the nanoseconds in each category between two instants."""
        result: Counter[str] = Counter()
        for label, total in end.totals.items():
            if amount := total - start.totals.get(label, 0):
                result[_CATEGORY_OF.get(label, label)] += amount

        def move(label: str, amount: int, category: str) -> None:
            if amount > 0:
                result[_CATEGORY_OF.get(label, label)] -= amount
                result[category] += amount

        archive = self.timeline.stall_archive
        for label in archive.labels():
            low = start.totals.get(label, 0)
            move(label, archive.stalled_ns(label, low, end.totals.get(label, 0)), "stall")
        unlabelled_ns = self.end.totals.get(OTHER, 0)
        final_ns = unlabelled_ns - self.stalled_wait_ns
        waits = [Charge(OTHER, final_ns, unlabelled_ns, "stall")]
        for span in self.recovered_waits:
            waits.append(Charge(OTHER, span.total - span.own, min(span.total, final_ns), "stall"))
        for label, low, high, category in itertools.chain(*self.charges.values(), waits):
            low = max(low, start.totals.get(label, 0))
            high = min(high, end.totals.get(label, 0))
            if high > low:
                move(label, high - low - archive.stalled_ns(label, low, high), category)
        return result

    def kept_rows(self, start: Totals, end: Totals) -> int:
        """Return how many steps finished between two instants and were not done again."""
        wasted = (min(high, end.rows) - max(low, start.rows) for low, high in self.wasted_rows)
        return end.rows - start.rows - sum(max(0, rows) for rows in wasted)

    def step_at(self, row: int) -> int:
        """Return the number of the step with that index. The attempt must have started one."""
        ranges = self.state.stretches
        steps = ranges[max(0, bisect_right(ranges, row, key=attrgetter("row")) - 1)]
        return self.timeline.numbering(steps)(row)

    def charge(self, label: str, low: int, high: int, category: str) -> int:
        """Charge what is not charged yet of a range, and return how much that was."""
        charges = self.charges.setdefault(label, [])
        charged_ns = 0
        index = bisect_right(charges, low, key=attrgetter("high"))
        while low < high:
            taken = charges[index] if index < len(charges) else Charge(label, high, high, category)
            end = min(taken.low, high)
            if end > low:
                charges.insert(index, Charge(label, low, end, category))
                charged_ns += end - low - self.timeline.stall_archive.stalled_ns(label, low, end)
                index += 1
            low = taken.high
            index += 1
        return charged_ns


@dataclass(frozen=True, kw_only=True)
class RankLedger:
    """The attempts of one rank in one run."""

    attempts: list[AttemptLedger]
    #: The last step that finished and was kept.
    last_kept: int | None
    warnings: list[str]
    #: False while it cannot be told whether a running attempt continues a completed run.
    settled: bool
    #: Epoch nanoseconds halfway to the runs before and after it under the same name, if any.
    period: tuple[float, float]
    #: In a training process: where the sums of its earlier attempts are kept between summaries.
    cache: Any = field(default=None, compare=False, repr=False)
