"""Where and when to look in the readings for the cause of a detection."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from recorders._text import printable
from recorders.analysis.diagnosis.evidence import Detection, RunView
from recorders.analysis.diagnosis.phrases import subject
from recorders.analysis.diagnosis.ranks import SECOND, RankAttempt
from recorders.analysis.timeline.readings import HAS_FAULTS, Point, Readings, Series

#: A sample may come this long after what it shows, and a count may rise this long before the
#: failure that it causes.
_AFTER_NS = 60 * SECOND
_BEFORE_NS = 60 * SECOND


@dataclass(frozen=True, kw_only=True)
class Scene:
    """A detection's ranks and period. Its times are aligned nanoseconds."""

    detection: Detection
    run: RunView
    #: The first culprit, or the leader if the detection is of the whole job.
    culprit: RankAttempt
    since_ns: int
    until_ns: int
    #: The attempts of that time in which some fault was read, the culprit's first.
    faulty: Sequence[RankAttempt]

    def who(self, attempt: RankAttempt) -> str:
        """Return a rank's name and host, to begin a sentence."""
        return subject([attempt.job], roles=self.run.has_roles)

    def peers(self) -> list[RankAttempt]:
        """Return the other attempts that ran at that time."""
        return [
            attempt
            for attempt in self.run.attempts
            if attempt is not self.culprit and _overlaps(attempt, self.since_ns, self.until_ns)
        ]

    def host_reader(self) -> RankAttempt:
        """Return the attempt that read what belongs to the culprit's host."""
        job = self.culprit.job
        if job.local_rank == 0:
            return self.culprit
        firsts = (a for a in self.peers() if a.job.host == job.host and a.job.local_rank == 0)
        return next(firsts, self.culprit)

    def points(self, attempt: RankAttempt, series: Series | None) -> list[Point]:
        """Return an attempt's points up to the sample that its end or the detection's brought."""
        if series is None:
            return []
        until_ns = self.until_ns + _AFTER_NS
        if attempt.successor:
            until_ns = min(until_ns, attempt.successor.start_ns)
        return series.points(until_ns - attempt.shift_ns)

    def rise(self, attempt: RankAttempt, series: Series | None) -> int:
        """Return how much a count that starts at zero rose around the detection."""
        points = self.points(attempt, series)
        if series is None or not points:
            return 0
        # A rank may have been stuck for long before it failed.
        since_ns = max(min(self.since_ns, attempt.progress_ns) - _BEFORE_NS, attempt.start_ns)
        return round(points[-1].value - (series.at(since_ns - attempt.shift_ns) or 0))


def scene_of(detection: Detection, run: RunView) -> Scene | None:
    """Return the scene of a detection, or None if it has no time or no rank."""
    finding = detection.finding
    if finding.time is None:
        return None
    since_ns = round(finding.time * SECOND)
    involved = list(
        dict.fromkeys(itertools.chain(detection.culprits, detection.ended, detection.stalled))
    )
    within_ns = detection.end_aligned_ns or since_ns
    involved = involved or [a for a in run.leader_attempts if a.is_current_at(within_ns)]
    if not involved:
        return None
    culprit = involved[0]
    if finding.kind == "crash":
        until_ns = since_ns
    else:
        until_ns = detection.end_aligned_ns or culprit.last_seen_ns
        # One finding may cover several attempts, and its end is then that of the worst.
        since_ns = max(since_ns, culprit.start_ns)
    if finding.kind == "slowdown" and not detection.culprits:
        involved += [
            a for a in run.attempts if a is not culprit and _overlaps(a, since_ns, until_ns)
        ]
    return Scene(
        detection=detection,
        run=run,
        culprit=culprit,
        since_ns=since_ns,
        until_ns=until_ns,
        faulty=[a for a in involved if a.ledger.timeline.state.status.get(HAS_FAULTS)],
    )


def readings_of(attempt: RankAttempt) -> Readings:
    """Return the readings of an attempt's process."""
    return attempt.ledger.timeline.readings


def host_name(attempt: RankAttempt) -> str:
    """Return an attempt's host, safe to print."""
    return printable(attempt.job.host) or "its host"


def gpu_name(attempt: RankAttempt, uuid: str) -> str:
    """Return a GPU's name as `nvidia-smi` numbers it, and its host."""
    index = readings_of(attempt).get("gpu_index", uuid)
    name = f"GPU {index.latest:.0f}" if index else printable(uuid)
    return f"{name} on {host_name(attempt)}"


def _overlaps(attempt: RankAttempt, since_ns: int, until_ns: int) -> bool:
    if attempt.start_ns > until_ns or attempt.last_seen_ns < since_ns - _BEFORE_NS:
        return False
    return not attempt.successor or attempt.successor.start_ns > since_ns + SECOND
