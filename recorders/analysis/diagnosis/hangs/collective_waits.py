"""Tells from a rank's latest snapshot of its collectives whether it waits, or does nothing."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from recorders.analysis.diagnosis.hangs import snapshots
from recorders.analysis.diagnosis.hangs.snapshots import Snapshot, snapshot_in
from recorders.analysis.diagnosis.ranks import TOLERANCE, RankAttempt

#: A wait is first seen a little after it began, so this share of its timeout is all of it.
_TIMEOUT_SHARE = 0.75


def pending_ns(attempt: RankAttempt) -> int:
    """Return how long a collective has been pending, or had been when the attempt ended."""
    snapshot = _last_snapshot(attempt)
    if not snapshot or not snapshot.is_waiting:
        return 0
    return attempt.ledger.end.time - snapshot.since_ns


def idle_ns(attempt: RankAttempt) -> int:
    """Return how long the rank has not used the CPU, called a collective or recorded an event."""
    since_ns = attempt.ledger.timeline.state.status.get(snapshots.IDLE_SINCE_NS)
    if not isinstance(since_ns, int) or not _last_snapshot(attempt):
        return 0
    return attempt.ledger.end.time - max(since_ns, attempt.ledger.position.since)


def mark_timeouts(attempts: Iterable[RankAttempt]) -> None:
    """Mark as `timeout` the SIGABRTs that came when a collective had used up its time.

    NCCL's watchdog ends a process in that way, and Python sees no exception.
    """
    for attempt in attempts:
        cause = attempt.exit_cause
        snapshot = _last_snapshot(attempt) if cause and cause.signal == "SIGABRT" else None
        if not cause or not snapshot or not snapshot.waits_in:
            continue
        timeout_seconds = snapshot.waits_in.timeout_seconds
        if 0 < _TIMEOUT_SHARE * timeout_seconds <= pending_ns(attempt) / 1e9:
            attempt.exit_cause = replace(cause, kind="timeout")


def _last_snapshot(attempt: RankAttempt) -> Snapshot | None:
    """Return the snapshot that holds now, or that held when the attempt ended."""
    ledger = attempt.ledger
    status = ledger.timeline.state.status
    snapshot = snapshot_in(status, snapshots.SNAPSHOT)
    if not snapshot or not ledger.start.time <= snapshot.since_ns <= ledger.end.time:
        return None
    until_ns = status.get(snapshots.UNTIL_NS)
    if not isinstance(until_ns, int):
        return snapshot
    return snapshot if ledger.ended_badly and until_ns >= ledger.end.time - TOLERANCE else None
