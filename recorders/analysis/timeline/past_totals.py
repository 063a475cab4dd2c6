"""The totals of one process at each rollup, and from those its totals at any time in the past."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from operator import attrgetter

from recorders._encoding import Batch
from recorders.analysis.timeline.dropped import DroppedRecords
from recorders.analysis.timeline.replay import interpolated, replayed, replayed_time
from recorders.analysis.timeline.rollup import Replay
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.state import AttemptState, State, Totals, restore

#: How many answers of each kind are remembered.
_KEPT_ANSWERS = 64


class PastTotals:
    """Answers exactly where the records can be replayed, and interpolates where they are forgotten.

    A question takes the process's `attempts`, and `latest`, which gives the records since the last
    rollup. All times are on the process's monotonic clock.
    """

    def __init__(self, limits: StallLimits) -> None:
        self._limits = limits
        #: The totals at each rollup. `_replays[i]` leads to `_totals[i]`.
        self._totals: list[Totals] = []
        self._replays: list[Replay | None] = []
        #: How many records each of the latest replays holds.
        self._replayable: deque[int] = deque()
        self._totals_by_time: dict[int, Totals] = {}
        self._times_by_step_count: dict[int, int] = {}
        #: The times of the answers that were interpolated because their records had been dropped.
        self.estimated_times: set[int] = set()

    def add(self, totals: Totals, replay: Replay | None) -> None:
        """Keep the totals of the next rollup, and the means to replay what led to them."""
        self._totals.append(totals)
        self._replays.append(replay)

    def forget(self, records: int, *, kept_records: int, spacing_ns: int) -> None:
        """Forget the oldest replays, and thin out their totals. Call it after each `add`.

        Args:
            records: How many records the last replay holds.
            kept_records: How many records the replays may hold together.
            spacing_ns: How far apart thinning may leave two totals.
        """
        self._replayable.append(records)
        totals = self._totals
        while len(self._replayable) > 1 and sum(self._replayable) > kept_records:
            index = len(totals) - len(self._replayable)
            self._replayable.popleft()
            self._replays[index] = None
            if index >= 2 and totals[index].time - totals[index - 2].time <= spacing_ns:
                del totals[index - 1]
                del self._replays[index - 1]

    def at(self, mono_ns: int, attempts: Sequence[AttemptState], latest: Replay) -> Totals:
        """Return the totals at a time between the first attempt's start and the last record."""
        known = self._totals_by_time
        if mono_ns not in known:
            if len(known) > _KEPT_ANSWERS:
                known.clear()
            index = bisect_right(self._totals, mono_ns, key=attrgetter("time"))
            if records := self._records_before(index, latest):
                known[mono_ns] = self.replayed(*records, mono_ns, attempts)
            else:
                known[mono_ns] = self._interpolate(index, mono_ns, attempts)
        return known[mono_ns]

    def time_after(self, steps: int, attempts: Sequence[AttemptState], latest: Replay) -> int:
        """Return the time at which that many steps had finished. It must be at least one."""
        known = self._times_by_step_count
        if steps not in known:
            if len(known) > _KEPT_ANSWERS:
                known.clear()
            index = bisect_left(self._totals, steps, key=attrgetter("rows"))
            if records := self._records_before(index, latest):
                known[steps] = self.replayed_time(*records, steps, attempts)
            else:
                earlier = self._totals[index - 1] if index else attempts[0].start
                known[steps] = _time_between(earlier, self._totals[index], steps)
        return known[steps]

    def replayed(
        self, state: State, batches: Iterable[Batch], mono_ns: int, attempts: Sequence[AttemptState]
    ) -> Totals:
        """Return the totals at a time among the records that follow a state."""
        if not isinstance(batches, DroppedRecords):
            return replayed(self._limits, state, batches, mono_ns)
        self.estimated_times.add(mono_ns)
        return _totals_between(self._totals_of(state, attempts), batches.totals, mono_ns, attempts)

    def replayed_time(
        self, state: State, batches: Iterable[Batch], steps: int, attempts: Sequence[AttemptState]
    ) -> int:
        """Return when that many steps had finished, among the records that follow a state."""
        if not isinstance(batches, DroppedRecords):
            return replayed_time(self._limits, state, batches, steps)
        mono_ns = _time_between(self._totals_of(state, attempts), batches.totals, steps)
        self.estimated_times.add(mono_ns)
        return mono_ns

    def _totals_of(self, state: State, attempts: Sequence[AttemptState]) -> Totals:
        if not state.attempts:
            return attempts[0].start
        return replayed(self._limits, state, (), state.last)

    def around(self, step_index: int) -> list[Totals]:
        """Return the totals of the rollups on either side of a step."""
        index = bisect_right(self._totals, step_index, key=attrgetter("rows"))
        return self._totals[max(0, index - 1) : index + 1]

    def _records_before(self, index: int, latest: Replay) -> tuple[State, Iterable[Batch]] | None:
        """Return the state and records that lead to a rollup, or None if they are forgotten."""
        replay = latest if index == len(self._totals) else self._replays[index]
        if replay is None:
            return None
        state_before, batches = replay()
        # A replay gives only totals, and those are the same under every revision of the rules.
        return restore(state_before, migrate=False), batches

    def _interpolate(self, index: int, mono_ns: int, attempts: Sequence[AttemptState]) -> Totals:
        """Return the totals at a time before the rollup with that index."""
        earlier = self._totals[index - 1] if index else attempts[0].start
        return _totals_between(earlier, self._totals[index], mono_ns, attempts)


def _totals_between(
    earlier: Totals, later: Totals, mono_ns: int, attempts: Sequence[AttemptState]
) -> Totals:
    """Return interpolated totals. An attempt's own edges are used where they are nearer."""
    attempt = attempts[max(0, bisect_right(attempts, mono_ns, key=lambda a: a.start.time) - 1)]
    if earlier.time <= attempt.start.time:
        earlier = attempt.start
    if attempt.end and mono_ns < attempt.end.time <= later.time:
        later = attempt.end
    return interpolated(earlier, later, mono_ns)


def _time_between(earlier: Totals, later: Totals, steps: int) -> int:
    """Return the interpolated time at which that many steps had finished."""
    along_ns = (later.time - earlier.time) * (steps - earlier.rows)
    return earlier.time + along_ns // max(1, later.rows - earlier.rows)
