"""Decides which findings are news, and in which order to post them."""

from __future__ import annotations

import time
from collections.abc import Iterable
from itertools import pairwise

from recorders.summary import Finding, Summary

#: By default, a finding that ended longer ago than this is not news.
MAX_AGE_SECONDS = 3600.0


def urgency(finding: Finding) -> tuple[bool, bool, bool, float]:
    """Returns a key that is larger for a graver finding, and among equals for a newer one."""
    is_crash = finding.kind in ("crash", "crash_loop")
    is_stopped = finding.stops_progress and (is_crash or finding.ongoing)
    return finding.action == "stop", is_stopped, finding.fatal, finding.time or 0.0


def by_urgency(findings: Iterable[Finding]) -> list[Finding]:
    """Returns the findings with the most urgent first."""
    return sorted(findings, key=urgency, reverse=True)


def is_old(finding: Finding, summary: Summary, max_age_seconds: float) -> bool:
    """Says whether the finding ended too long ago to be news."""
    if finding.ongoing or finding.time is None:
        return False
    known_since = finding.time + finding.seconds
    if finding.kind == "crash":
        # A killed attempt reports nothing, so its death is news when the next attempt starts.
        for attempt, successor in pairwise(summary.attempts):
            if attempt.outcome == "killed" and attempt.start <= finding.time < successor.start:
                known_since = successor.start
    now = summary.attempts[-1].end if summary.outcome == "running" else time.time()
    return now - known_since > max_age_seconds


def was_probably_posted(finding: Finding, summary: Summary) -> bool:
    """Guesses, for a run without markers: an attempt posts all but its own silent death."""
    *earlier, current = summary.attempts
    if not earlier or finding.time is None or finding.time >= current.start:
        return False
    last = earlier[-1]
    return not (finding.kind == "crash" and last.outcome == "killed" and finding.time >= last.start)
