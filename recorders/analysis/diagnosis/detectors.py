"""Crashes, hangs and stragglers, from every rank's attempts.

A training process runs this over its own rank at every export, so that case must stay cheap.
"""

from __future__ import annotations

from collections.abc import Mapping

from recorders.analysis.diagnosis.crashes import find_crashes, recognise_victims
from recorders.analysis.diagnosis.hangs.detect import find_hangs
from recorders.analysis.diagnosis.ranks import line_up
from recorders.analysis.goodput.attempts import RankLedger
from recorders.summary import Finding


def diagnose(
    ranks: Mapping[tuple[str, int], RankLedger], leader: tuple[str, int]
) -> tuple[list[Finding], list[str]]:
    """The findings in order of time, and sentences on what could not be told."""
    members = line_up(ranks, leader)
    recognise_victims(members)
    findings, hung = find_hangs(members)
    findings += find_crashes(members, hung)
    notes: list[str] = []
    if len(ranks) > 1:
        # It needs numpy, which a training process must not be made to import.
        from recorders.analysis.diagnosis.stragglers.detect import find_stragglers

        slow, notes = find_stragglers(members)
        findings += slow
    return sorted(findings, key=lambda finding: finding.time or 0), notes
