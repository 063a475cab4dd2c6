"""A rollup: what a run of records came to, stored so that a reader need not replay them."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from recorders._encoding import Batch
from recorders.analysis.timeline.state import Totals

#: Begins the name of a section among a rollup's `parts`.
SECTION = "section:"
#: Begins the name of an amount, such as `tokens`. Its part holds amounts in place of self times.
AMOUNT = "amount:"


class Note(NamedTuple):
    """A failure, exit, stall or recovery, with the details that `Event` lists."""

    time: int
    #: The event's name.
    event: str
    #: An index into the process's attempts; -1 before the first.
    attempt: int
    details: Mapping[str, Any]


class Part(NamedTuple):
    """Each run of a phase or section: the index of the step then unfinished, and its self time."""

    rows: array[int]
    nanoseconds: array[float]


#: By name: the pieces of a phase or section, each with the step index that it counts from.
Pieces = dict[str, list[tuple[int, Part]]]


class Rollup(NamedTuple):
    """The result of the records since the previous rollup, and the state after them."""

    #: The next sequence number and the count of lost records: before these records, and after.
    before: tuple[int, int]
    after: tuple[int, int]
    #: The running totals after the last record.
    mark: Totals
    notes: Sequence[Note]
    #: The self time of each step that finished.
    owns: array[int]
    #: For each break in the numbering of steps: the step's index, then its number.
    jumps: array[int]
    #: By phase, or by `section:` or `amount:` and name. Only the leader stores amounts. Step
    #: indexes count from this rollup's first step.
    parts: dict[str, Part]
    state: bytes

    @property
    def first_index(self) -> int:
        """The index of its first step among all that the process has finished."""
        return self.mark.rows - len(self.owns)


#: Returns the state before a rollup's records, and their batches.
Replay = Callable[[], tuple[bytes, Iterable[Batch]]]
