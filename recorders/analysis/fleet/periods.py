"""Joins periods of time that overlap."""

from __future__ import annotations

from collections.abc import Iterable


def merge_periods(periods: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Returns the fewest pairs of a start and an end that cover the same time, in order."""
    merged: list[tuple[float, float]] = []
    for start, end in sorted(periods):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
