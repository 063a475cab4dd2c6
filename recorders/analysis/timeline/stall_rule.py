"""The thresholds for stalls. The ledger and the watchdog both apply them."""

from __future__ import annotations

from collections.abc import Sequence

from recorders.analysis.timeline.histogram import median
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.state import OTHER, STEP
from recorders.summary import CUSTOM

#: With fewer earlier samples than this, a label's typical time is not trusted.
ENOUGH_SAMPLES = 5
#: A stall takes more than this many times the typical time.
_TIMES_TYPICAL = 10
#: With no trusted typical time, it takes more than this many times `stall_after_seconds`.
_TIMES_WHEN_UNKNOWN = 30


def phase_name(label: str) -> str:
    """Return the name that the user gave a phase."""
    return label.removeprefix(CUSTOM)


def configured_limit(limits: StallLimits, label: str) -> int | None:
    """Return the label's entry in `stall_limits` in nanoseconds, if it has one."""
    seconds = limits.stall_limits.get(label, limits.stall_limits.get(phase_name(label)))
    return None if seconds is None else round(seconds * 1e9)


def floor(limits: StallLimits, label: str) -> int:
    """Return the lowest threshold that the label can have, whatever its samples."""
    configured = configured_limit(limits, label)
    if configured is not None:
        return configured
    shortest_ns = round(limits.stall_after_seconds * 1e9)
    # Unlabelled time has no typical length: it may be anything that the loop does not mark.
    return shortest_ns * _TIMES_WHEN_UNKNOWN if label == OTHER else shortest_ns


def limit(limits: StallLimits, label: str, earlier: Sequence[int], first_step: bool) -> int:
    """Return the self time, in nanoseconds, beyond which a step or phase has stalled.

    Args:
        limits: The process's settings.
        label: `step`, `other`, or the category of a phase.
        earlier: The self times of earlier spans of that label.
        first_step: Whether it is the first step of an attempt.
    """
    if label == STEP and len(earlier) < ENOUGH_SAMPLES:
        earlier = earlier[1:]  # The first step is not typical.
    young = first_step or len(earlier) < ENOUGH_SAMPLES
    return limit_for(limits, label, median(earlier) if earlier else 0, young, first_step)


def limit_for(limits: StallLimits, label: str, typical: int, young: bool, first_step: bool) -> int:
    """Return the same from a typical time. `young` is a first step, or a label with few samples."""
    configured = configured_limit(limits, "first_step" if first_step else label)
    if configured is not None:
        return configured
    threshold = max(floor(limits, label), _TIMES_TYPICAL * typical)
    if young:
        return max(threshold, round(limits.stall_after_seconds * 1e9) * _TIMES_WHEN_UNKNOWN)
    return threshold
