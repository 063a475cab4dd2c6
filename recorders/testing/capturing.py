"""A recorder for tests of training code."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from recorders.base import Recorder, Update
from recorders.errors import RecordersError
from recorders.events import Entry
from recorders.registry import register_recorder
from recorders.summary import Summary


@register_recorder("capture")
class CapturingRecorder(Recorder):
    """Keeps every update in memory, for a test to read.

    Updates arrive on another thread. All are there once `measurement.shutdown()` has returned.
    """

    _latest: ClassVar[CapturingRecorder | None] = None

    def __init__(self) -> None:
        self.updates: list[Update] = []
        self.closed = False
        CapturingRecorder._latest = self

    @staticmethod
    def latest() -> CapturingRecorder:
        """The one that was made last, as by `initialize(recorder_type="capture")`."""
        if CapturingRecorder._latest is None:
            raise RecordersError('Nothing is captured yet. Set recorder_type="capture".')
        return CapturingRecorder._latest

    @property
    def entries(self) -> list[Entry]:
        """Every entry so far, in order."""
        return [entry for update in self.updates for entry in update.entries]

    @property
    def summary(self) -> Summary:
        """The latest summary."""
        if not self.updates:
            raise RecordersError("No update has arrived yet. Call measurement.shutdown() first.")
        return self.updates[-1].summary

    def export(self, update: Update) -> None:
        self.updates.append(replace(update, entries=tuple(update.entries)))

    def close(self) -> None:
        self.closed = True
