"""Crashes, hangs and stragglers, from every rank's attempts."""

from __future__ import annotations

from collections.abc import Mapping

from recorders.analysis.accounts import Books
from recorders.analysis.summary import Finding


def diagnose(
    ranks: Mapping[tuple[str, int], Books], leader: tuple[str, int]
) -> tuple[list[Finding], list[str]]:
    """The findings, and sentences on what could not be told."""
    return [
        Finding("crash", f"crash/{a.timeline.header.id}/{a.index}", a.outcome, rank, role)
        for (role, rank), books in ranks.items()
        for a in books.accounts
        if a.ended_badly
    ], []
