"""A digest: what every summary needs of all that a process did up to one of its rollups."""

from __future__ import annotations

from typing import NamedTuple

from recorders.analysis.timeline.block_sums import AttemptBlocks
from recorders.analysis.timeline.pace import ForgottenPace


class Digest(NamedTuple):
    """Its size is bounded, however many steps the process takes."""

    #: The breaks in the numbering of steps, as in a rollup. None if there are too many.
    jumps: list[int] | None
    blocks: AttemptBlocks
    #: Only the leader has these two. The readings are as `Readings.latest` gives them.
    pace: ForgottenPace | None
    readings: dict[str, dict[str, float]] | None
