"""The older stalls of a process, whose verdict is final.

They leave the state, so that a rollup stores each of them once, and they are kept as running sums,
so that the stalled time in any range costs the same however many there are.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator

from recorders.analysis.timeline.rollup import Note
from recorders.analysis.timeline.state import OTHER, StallCandidate
from recorders.events import Event

#: The key in the details of the notes that carry archived stalls in a rollup.
_KEY = "archived"
_MAX_NS = 2**63


class _Ranges:
    """Rising ranges of one label's running total, with the length of all before each."""

    def __init__(self) -> None:
        self._lows = array("q")
        self._highs = array("q")
        self._before = array("q")

    def add(self, low: int, high: int) -> None:
        low = max(low, self._highs[-1] if self._highs else 0)
        if low < high:
            self._before.append(self.length_below(low))
            self._lows.append(low)
            self._highs.append(high)

    def length_below(self, total: int) -> int:
        index = bisect_right(self._lows, total) - 1
        if index < 0:
            return 0
        return self._before[index] + min(total, self._highs[index]) - self._lows[index]


class StallArchive:
    """A training process keeps only the sums. A reader keeps each stall too."""

    def __init__(self, *, keep_each: bool) -> None:
        self._keep_each = keep_each
        self._ranges: dict[str, _Ranges] = {}
        self._stalls: dict[int, list[StallCandidate]] = {}
        self._unlisted: Counter[int] = Counter()

    def add(self, attempt: int, stall: StallCandidate) -> None:
        """Add a stall of the attempt with that index. Those of one label must come in order."""
        if self._keep_each:
            self._stalls.setdefault(attempt, []).append(stall)
        if stall.label == OTHER:
            return
        if not self._keep_each:
            self._unlisted[attempt] += 1
        if stall.label not in self._ranges:
            self._ranges[stall.label] = _Ranges()
        self._ranges[stall.label].add(stall.total - stall.own + stall.earlier[0], stall.total)

    def labels(self) -> Iterable[str]:
        """Return the labels that have stalled time here."""
        return self._ranges.keys()

    def stalled_ns(self, label: str, low: int, high: int) -> int:
        """Return the stalled time within a range of a label's running total."""
        ranges = self._ranges.get(label)
        if ranges is None or high <= low:
            return 0
        return ranges.length_below(high) - ranges.length_below(low)

    def stalls(self, attempt: int) -> list[StallCandidate]:
        """Return the stalls that are kept of the attempt with that index."""
        return self._stalls.get(attempt, [])

    def unlisted(self, attempt: int) -> int:
        """Return how many of that attempt's stalls are only in the sums."""
        return self._unlisted[attempt]


def to_note(attempt: int, stalls: list[StallCandidate]) -> Note:
    """Return the note in which a rollup stores stalls that have left the state."""
    return Note(stalls[-1].end, Event.STALL.name, attempt, {_KEY: [list(s) for s in stalls]})


def is_archive_note(note: Note) -> bool:
    """Return whether `to_note` made the note."""
    return note.attempt >= 0 and note.details.keys() == {_KEY}


def from_note(note: Note) -> Iterator[StallCandidate]:
    """Yield the stalls in a note that `to_note` made. Raises ValueError if it is malformed."""
    try:
        for row in note.details[_KEY]:
            stall = StallCandidate(*row)
            numbers = (stall.start, stall.end, stall.own, stall.total, stall.step, *stall.earlier)
            if not all(type(number) is int and abs(number) < _MAX_NS for number in numbers):
                raise ValueError("bad archived stall")
            if not isinstance(stall.label, str) or not (stall.earlier or stall.label == OTHER):
                raise ValueError("bad archived stall")
            yield stall
    except TypeError as error:
        raise ValueError("bad archived stall") from error
