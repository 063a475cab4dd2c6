"""The rule for stalls. The ledger and the watchdog both apply it."""

from __future__ import annotations

from collections.abc import Sequence

from recorders.analysis.timeline.histogram import median
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.state import OTHER, STEP
from recorders.summary import CUSTOM

ENOUGH_SAMPLES = 5
_TIMES_TYPICAL = 10
_TIMES_PATIENCE = 30


def phase_name(label: str) -> str:
    return label.removeprefix(CUSTOM)


def _set_limit(limits: StallLimits, label: str) -> int | None:
    seconds = limits.stall_limits.get(label, limits.stall_limits.get(phase_name(label)))
    return None if seconds is None else round(seconds * 1e9)


def floor(limits: StallLimits, label: str) -> int:
    """The lowest limit that the label can have, whatever its samples."""
    found = _set_limit(limits, label)
    if found is not None:
        return found
    patience = round(limits.stall_after_seconds * 1e9)
    # Unlabelled time has no typical length: it may be anything that the loop does not mark.
    return patience * _TIMES_PATIENCE if label == OTHER else patience


def limit(limits: StallLimits, label: str, earlier: Sequence[int], first_step: bool) -> int:
    """The own time, in nanoseconds, beyond which a step or phase has stalled."""
    if label == STEP and len(earlier) < ENOUGH_SAMPLES:
        earlier = earlier[1:]  # The first step is not typical.
    young = first_step or len(earlier) < ENOUGH_SAMPLES
    return limit_for(limits, label, median(earlier) if earlier else 0, young, first_step)


def limit_for(limits: StallLimits, label: str, typical: int, young: bool, first_step: bool) -> int:
    """The same from a typical time. `young` is a first step, or anything with few samples."""
    lowest, patience = floor(limits, label), round(limits.stall_after_seconds * 1e9)
    if first_step:
        found = _set_limit(limits, "first_step")
        if found is not None:
            return found
    elif label == OTHER or _set_limit(limits, label) is not None:
        return lowest
    return max(lowest, _TIMES_TYPICAL * typical, patience * _TIMES_PATIENCE if young else 0)
