"""Spaces repeated work so that it takes about a fixed share of one core."""

from __future__ import annotations

import threading

#: One costly run may slow the others down only as much as a run of this cost does.
_MAX_SHARED_COST_SECONDS = 0.05


class Budget:
    """One kind of work that is done for many runs, such as summarising. Any thread may call it.

    Args:
        share: The part of a core that all of it may take.
        shortest_seconds: The period when there is CPU time to spare.
        longest_seconds: The period is not stretched beyond this for the sake of other runs.
        is_first_typical: Whether the work costs about as much the first time as later.
    """

    def __init__(
        self,
        *,
        share: float,
        shortest_seconds: float,
        longest_seconds: float,
        is_first_typical: bool = False,
    ) -> None:
        self._first_cost_seconds = _MAX_SHARED_COST_SECONDS if is_first_typical else 0.0
        self._share = share
        self._shortest_seconds = shortest_seconds
        self._longest_seconds = longest_seconds
        self._lock = threading.Lock()
        #: By run: its last cost, and what it adds to the total.
        self._costs: dict[object, tuple[float, float]] = {}
        self._total_seconds = 0.0

    def charge(self, run: object, cpu_seconds: float) -> float:
        """Notes what the work took for a run, and returns the seconds until it is due again."""
        with self._lock:
            last_seconds, old_part = self._costs.get(run, (self._first_cost_seconds, 0.0))
            # One high cost, as of a first reading or a garbage collection, says little of the next.
            cost_seconds = min(cpu_seconds, last_seconds)
            part = min(cost_seconds, _MAX_SHARED_COST_SECONDS)
            self._costs[run] = (cpu_seconds, part)
            self._total_seconds += part - old_part
            round_seconds = min(self._total_seconds / self._share, self._longest_seconds)
        return max(self._shortest_seconds, round_seconds, cost_seconds / self._share)

    def forget(self, run: object) -> None:
        """Gives a run's part of the budget to the others."""
        with self._lock:
            self._total_seconds -= self._costs.pop(run, (0.0, 0.0))[1]
