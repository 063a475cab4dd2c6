"""Keeps the long times in which a process is known to have waited for others, or done nothing.

They are evidence for a reader of all ranks, who can tell whether any rank was working meanwhile.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.state import OTHER, STEP, AttemptState, Standstill

#: The section in which a rank waits for the others.
SYNC = "sync"
#: The details of heartbeats that follow the collectives. See `diagnosis.hangs.snapshots`.
_SNAPSHOT = "collectives"
_UNTIL_NS = "collectives_until_ns"
_IDLE_SINCE_NS = "collectives_idle_since_ns"
_MAX_STANDSTILLS = 256


def note(limits: StallLimits, attempt: AttemptState, standstill: Standstill) -> None:
    """Keep a standstill that has ended, if it was long enough to be part of a stall."""
    shortest_ns = min(stall_rule.floor(limits, STEP), stall_rule.floor(limits, OTHER))
    # Evidence of idleness comes late, so it may cover only part of a stall.
    if attempt.first_step_end and standstill.end - standstill.start > shortest_ns // 2:
        attempt.standstills.append(standstill)
        del attempt.standstills[:-_MAX_STANDSTILLS]


def ended_by_heartbeat(
    status: Mapping[str, Any], details: Mapping[str, Any], mono_ns: int
) -> Standstill | None:
    """Return the standstill that a heartbeat's details end, given the status before them."""
    snapshot = status.get(_SNAPSHOT)
    if not isinstance(snapshot, Mapping) or status.get(_UNTIL_NS) is not None:
        return None
    has_ended = details.get(_UNTIL_NS) is not None
    is_waiting = snapshot.get("is_waiting") is True
    if is_waiting:
        since_ns = snapshot.get("since_ns")
    else:
        since_ns = status.get(_IDLE_SINCE_NS)
        has_ended = has_ended or details.get(_IDLE_SINCE_NS, since_ns) is None
    if has_ended and isinstance(since_ns, int):
        return Standstill(start=since_ns, end=mono_ns, is_waiting=is_waiting)
    return None
