"""What the watcher tells others of one run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from recorders.events import Entry
from recorders.job.model import Job
from recorders.summary import Summary


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """The latest that is known of a run."""

    #: The run's path below the watched directory. It is also `run` in the summary and the leader.
    name: str
    #: Its directory, as a path or a URL.
    location: str
    summary: Summary
    leader: Job
    #: For how long all its processes have been over, or None while any of them runs.
    ended_seconds_ago: float | None = None

    @property
    def hangs(self) -> bool:
        """Whether a hang is going on, on any rank."""
        return any(finding.kind == "hang" and finding.ongoing for finding in self.summary.findings)


class Listener(Protocol):
    """Is told of runs, on the thread that drives the watcher. No method may block."""

    def update(self, status: RunStatus, entries: Sequence[Entry]) -> None:
        """Takes a run's status, which may be the last one again, and its leader's new entries."""

    def remove(self, location: str, *, is_deleted: bool) -> None:
        """Forgets a run that was deleted, or that ended too long ago."""
