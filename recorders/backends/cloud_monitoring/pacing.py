"""Chooses the times of points, so that no series gets two within 5 s, even across restarts.

Waiting out the 5 s would hold up every exit. The service accepts points dated a little ahead, so
a write that cannot be put off takes the next free time instead, and any other is skipped. The next
process must then know which times are taken. On the same host it reads a note, written before
each request. From another host it works out the latest time its predecessors could have taken.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from recorders.backends.cloud_monitoring.limits import MAX_AHEAD_SECONDS
from recorders.backends.notes import notes_directory
from recorders.base import Update

SECOND = 10**9
#: The service's 5 s, and a margin.
SPACING_NS = 5_250_000_000
#: The furthest ahead that a point is dated. It leaves a minute for a fast clock.
MAX_LEAD_NS = (MAX_AHEAD_SECONDS - 60) * SECOND
_RESET_GAP_NS = SECOND // 100


def _taken_unseen(update: Update, started_ns: int, *, noted: bool, writes_ahead: int) -> int:
    """The latest time that an earlier process may have used unknown to this host's note, or 0.

    A process leaves the times taken one spacing ahead of the clock at most, or `writes_ahead`
    spacings beyond where it found them.
    """
    summary = update.summary
    job = update.job
    if not (job.leader and summary.whole_run):
        return 0 if noted else started_ns + SPACING_NS
    taken = 0
    elsewhere = False
    for attempt, successor in pairwise(summary.attempts):
        # A journal may lack an attempt's last moments, but it was over when the next one began.
        over_ns = int(min(successor.start, attempt.end + MAX_AHEAD_SECONDS) * SECOND)
        elsewhere = attempt.host != job.host or (elsewhere and taken + SPACING_NS > over_ns)
        taken = max(taken + writes_ahead * SPACING_NS, over_ns + SPACING_NS)
        taken = min(taken, over_ns + MAX_LEAD_NS)
    return min(taken, started_ns + MAX_LEAD_NS) if elsewhere or not noted else 0


class Pacer:
    """The times of one group of series, whose points are always written together."""

    def __init__(self, key: Sequence[object], started_ns: int, *, writes_ahead: int) -> None:
        """`key` names the series. By `started_ns`, their earlier writers had all stopped.

        `writes_ahead` is how many of a short-lived process's writes cannot be put off.
        """
        self._writes_ahead = writes_ahead
        self._name = hashlib.sha256(ascii(tuple(key)).encode()).hexdigest()[:32]
        self._started_ns = started_ns
        self._last_ns = self._previous_ns = 0
        #: The start of a cumulative point: after every point that another process wrote.
        self.since_ns = 0

    def claim(self, update: Update, *, lead_ns: int) -> int | None:
        """Takes the next free time, or returns None if that is over `lead_ns` ahead."""
        now_ns = time.time_ns()
        directory = notes_directory("gcp")
        note = directory / self._name if directory else None
        taken = max(self._last_ns, _read(note))
        if taken > now_ns + MAX_AHEAD_SECONDS * SECOND:
            # Nobody dates a point that far ahead, so the clock has been set back.
            taken = 0
            self._started_ns = now_ns
        if not self._last_ns:
            unseen = _taken_unseen(
                update, self._started_ns, noted=taken > 0, writes_ahead=self._writes_ahead
            )
            taken = max(taken, unseen)
        time_ns = max(now_ns, taken + SPACING_NS)
        if time_ns > now_ns + lead_ns:
            return None
        continues = 0 < self._last_ns == taken
        self._previous_ns = taken
        self._last_ns = time_ns
        if not continues:
            self.restart_cumulative()
        _write(note, time_ns)
        return time_ns

    def restart_cumulative(self) -> None:
        """Starts cumulative series afresh, between the time just taken and the one before."""
        earliest_ns = min(self._started_ns, self._last_ns - _RESET_GAP_NS)
        self.since_ns = max(self._previous_ns + _RESET_GAP_NS, earliest_ns)


def _read(note: Path | None) -> int:
    try:
        return int(note.read_bytes()) if note else 0
    except (OSError, ValueError):
        return 0


def _write(note: Path | None, time_ns: int) -> None:
    if note:
        with contextlib.suppress(OSError):
            # In place and without truncating, so that SIGKILL cannot leave the note empty.
            descriptor = os.open(note, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, b"%020d" % time_ns)
            finally:
                os.close(descriptor)
