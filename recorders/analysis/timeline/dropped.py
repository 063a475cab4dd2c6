"""What is left of the records between two rollups once `recorders compact` has dropped them."""

from __future__ import annotations

from collections.abc import Iterator

from recorders._dataclasses import light_dataclass
from recorders._encoding import Batch
from recorders.analysis.timeline.state import Totals

#: The warning of a summary that had to interpolate.
ESTIMATED_WARNING = (
    "Some figures are estimates, because they cut the run at a time whose events were dropped by "
    "`recorders compact`. At each such cut, up to about five minutes are shared out evenly."
)

#: A value, and its step if it has one.
Sample = tuple[float, int | None]
#: A time on the monotonic clock, a count of samples, and their lowest, median and highest.
TrendPoint = tuple[int, int, Sample, Sample, Sample]


@light_dataclass(frozen=True, kw_only=True)
class DroppedRecords:
    """Stands for dropped batches, and yields none. The field names are keys in a journal."""

    #: The sequence number of the first record, and the one that follows the last.
    first: int
    next: int
    #: How many events the records made up.
    events: int
    #: The totals after them.
    totals: Totals
    #: The index of the next step to start.
    next_step_index: int
    #: The names that they introduced, by number.
    names: dict[int, str]
    #: For the leader: the self times of its steps in seconds, and its values by name.
    step_trend: list[TrendPoint]
    value_trends: dict[str, list[TrendPoint]]

    def __iter__(self) -> Iterator[Batch]:
        return iter(())
