"""Reads the small text files in /proc and /sys, and turns their counters into rates."""

from __future__ import annotations

import os
from collections.abc import Hashable

_READ_BYTES = 65536


def read_text(path: str) -> str:
    """Returns a file's text, or "" if it cannot be read. Hosts differ in which files they have."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
    except OSError:
        return ""
    try:
        return os.fsdecode(b"".join(iter(lambda: os.read(descriptor, _READ_BYTES), b"")))
    except OSError:
        return ""
    finally:
        os.close(descriptor)


def read_number(path: str, column: int = 0) -> int | None:
    """Returns one of the whole numbers on a file's line, or None if it is missing or a word."""
    words = read_text(path).split()
    if column < len(words) and words[column].isdecimal():
        return int(words[column])
    return None


def read_table(path: str) -> dict[str, int]:
    """Returns the numbers of a file whose lines are a name and a number, by name."""
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdecimal()}


class Counters:
    """Remembers counters that only grow, and says how they have grown."""

    def __init__(self) -> None:
        self._previous: dict[Hashable, tuple[int, int]] = {}
        self._rises: dict[Hashable, int] = {}

    def rise(self, key: Hashable, count: int) -> int:
        """Returns the growth since the counter was first seen. A reset loses none of it."""
        before, _ = self._previous.get(key, (count, 0))
        self._previous[key] = (count, 0)
        growth = count - before if count >= before else count
        self._rises[key] = self._rises.get(key, 0) + growth
        return self._rises[key]

    def share(self, key: Hashable, part: int, whole: int) -> float | None:
        """Returns the growth of `part` over that of `whole` since the last call, from 0 to 1.

        The first call, and one after a reset, gives None.
        """
        before = self._previous.get(key)
        self._previous[key] = (part, whole)
        if before is None or part < before[0] or whole < before[1]:
            return None
        if whole == before[1]:
            return 0.0
        return min(1.0, (part - before[0]) / (whole - before[1]))
