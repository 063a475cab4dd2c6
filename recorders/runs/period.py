"""The time that a report covers, and the rates that it uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from recorders.analysis.fleet.periods import merge_periods
from recorders.runs.run import Run
from recorders.summary import Summary


@dataclass(frozen=True, kw_only=True)
class Period:
    """The time that a report covers, in epoch seconds."""

    since: float | None = None
    until: float | None = None
    exclude: Sequence[tuple[float, float]] = ()
    #: As for `summarize`.
    rates: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_window(self) -> bool:
        """Whether it has a start or an end."""
        return self.since is not None or self.until is not None

    def summary(self, run: Run, since: float | None = None, until: float | None = None) -> Summary:
        """Return the run's summary for this period, or for a part of it."""
        since = self.since if since is None else since
        until = self.until if until is None else until
        return run.summary(since, until, exclude=self.exclude, **self.rates)

    def included_seconds(self, start: float, end: float) -> float:
        """Return the length of an interval, less what is excluded of it."""
        return sum(last - first for first, last in self.included_parts(start, end))

    def included_parts(self, start: float, end: float) -> Iterator[tuple[float, float]]:
        """Yield the parts of an interval that are not excluded."""
        for first, last in (*merge_periods(self.exclude), (end, end)):
            if start < min(first, end):
                yield start, min(first, end)
            start = max(start, last)

    def clamped(self, start: float, end: float) -> Period:
        """Return this period with each of its times moved to the nearest between those two.

        All times before a run mean the same to it, and so do all times after it. So `--since 7d`,
        which is another time at every call, is the same period for all but the runs that it cuts.
        """

        def clamp(moment: float) -> float:
            return min(max(moment, start), end)

        return replace(
            self,
            since=None if self.since is None else clamp(self.since),
            until=None if self.until is None else clamp(self.until),
            exclude=[(clamp(first), clamp(last)) for first, last in self.exclude],
        )
