"""Predicts a rollup's columns from the records, so that a step's length is not stored twice.

A prediction is the time between the records of two tags, such as a step's start and its end. Only
what a column differs by is stored, so a wrong prediction costs room and nothing else.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from operator import sub
from typing import NamedTuple

#: How many of a column's values are looked up to find its prediction.
_PROBES = 8
_FLOAT_BYTES = 4


class Prediction(NamedTuple):
    """Value k is the time from record `start_index + k` of one tag to `end_index + k` of another.

    It is zero where there is no such record. In a column of four bytes, it is the bits of a float.
    """

    start_tag: int
    end_tag: int
    start_index: int
    end_index: int


class Durations:
    """The times of a chunk's records, by tag."""

    def __init__(self, tags: Sequence[int], times: Sequence[int]) -> None:
        self._tags = tags
        self._times = times
        self._known: dict[int, dict[int, Prediction]] = {}

    @cached_property
    def _times_by_tag(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for tag, time in zip(self._tags, self._times, strict=True):
            found[tag].append(time)
        return dict(found)

    def predict(self, prediction: Prediction, count: int, item_bytes: int) -> list[int]:
        """Return that many predicted values."""
        start_tag, end_tag, start_index, end_index = prediction
        unknown = min(count, max(0, -start_index, -end_index))
        if unknown == count:
            return [0] * count
        starts = self._times_by_tag[start_tag][start_index + unknown : start_index + count]
        ends = self._times_by_tag[end_tag][end_index + unknown : end_index + count]
        values = list(map(sub, ends, starts))
        if item_bytes == _FLOAT_BYTES:
            values = array("i", array("f", values).tobytes()).tolist()
        return [0] * unknown + values + [0] * (count - unknown - len(values))

    def find(self, column: array[int]) -> Prediction | None:
        """Return a prediction that gets most of a column right, if there is one."""
        if len(column) < _PROBES:
            return None
        known = self._by_value(column.itemsize)
        for index in range(len(column) - 1, -1, -(len(column) // _PROBES)):
            if found := known.get(column[index]):
                shifted = found._replace(
                    start_index=found.start_index - index, end_index=found.end_index - index
                )
                predicted = self.predict(shifted, len(column), column.itemsize)
                if 2 * list(map(sub, column, predicted)).count(0) > len(column):
                    return shifted
        return None

    def _by_value(self, item_bytes: int) -> dict[int, Prediction]:
        """Return, for each length of a span, a prediction that begins with it."""
        if item_bytes not in self._known:
            known = self._known[item_bytes] = {}
            for tag, times in self._times_by_tag.items():
                # An end's tag is its start's plus one. A chunk may begin inside a span, and a step
                # that has no end lasts until the next one starts.
                ends = self._times_by_tag.get(tag + 1)
                if tag % 2 == 0:
                    end_tag = tag + 1 if ends else tag
                    shift = 0 if ends and ends[0] >= times[0] else 1
                    values = self.predict(
                        Prediction(tag, end_tag, 0, shift), len(times), item_bytes
                    )
                    for index, value in enumerate(values):
                        known[value] = Prediction(tag, end_tag, index, index + shift)
        return self._known[item_bytes]
