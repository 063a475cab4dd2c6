"""What is fixed for the life of a process. The field names are keys in a journal's first frame."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from recorders._dataclasses import light_dataclass
from recorders.analysis.timeline.settings import Rates, StallLimits
from recorders.job.model import Job


@light_dataclass(frozen=True)
class Header:
    """The identity, clock and settings of one process."""

    #: Unique to the process.
    id: str
    job: Job
    #: When it began to measure, on its monotonic clock, and what to add to get epoch nanoseconds.
    start_ns: int = 0
    offset_ns: int = 0
    #: Processes with the same non-empty `clock` share a monotonic clock.
    clock: str = ""
    limits: StallLimits = field(default_factory=StallLimits)
    rates: Rates = field(default_factory=Rates)
    window_seconds: tuple[int, ...] = ()
    #: After this much silence a reader that cannot see the process takes it for dead.
    silence_seconds: float = 0.0
    #: For a reader on the same host: the process start id, which tells the process from a later
    #: one with the same pid, and where its ring is.
    birth: str = ""
    ring_dir: str = ""
    #: The longest that an event normally waits to reach the journal. None if it is not known, as
    #: in the journals of the first release.
    flush_seconds: float | None = None
    #: What wrote the journal if the process itself did not, such as `imported`.
    origin: str = ""
    #: How long the process had existed at `start_ns`. Zero if it is not known.
    process_age_seconds: float = 0.0
    #: The user's own rules for telling the root cause of a failure from its text.
    root_cause_rules: Mapping[str, str] = field(default_factory=dict)
