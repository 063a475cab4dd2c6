"""What a recorder is, and what it is handed."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from recorders import summary as summary_types
from recorders.events import Entry
from recorders.job.model import Job

if TYPE_CHECKING:
    from recorders.summary.findings import Kind


def _discard(name: str, amount: int) -> None:
    """Stands in for the counters of an update that was built by hand."""


@dataclass(frozen=True)
class Update:
    """One delivery to a recorder."""

    #: The events since this recorder's last call, decoded only if read.
    entries: Sequence[Entry]
    # Unquoted, Python 3.15's `dataclass` would look the name up, and so load the result types.
    summary: "summary_types.Summary"  # noqa: UP037
    job: Job
    #: True for the last update before `close`.
    final: bool = False
    #: On the final update, the `time.monotonic()` after which nobody waits for the recorder.
    deadline: float | None = None
    #: `count("refused_points", 3)` adds to the summary's counter `<recorder>.refused_points`.
    count: Callable[[str, int], None] = field(default=_discard, repr=False, compare=False)
    #: `DIR/RUN`, which may be a URL. A recorder may keep files of its own in a directory inside it.
    run_dir: str = ""


@dataclass(frozen=True, kw_only=True)
class DoctorCheck:
    """How `recorders doctor` tries a recorder. By default it exports a short made-up run."""

    #: If set, nothing is exported and this module is only imported. It is for a recorder that
    #: writes into something that the user has open.
    import_only: str | None = None
    #: If set, the run has a finding of this kind, for a recorder that sends nothing without one.
    finding_kind: Kind | None = None
    #: The directory that each option names. Each is checked, and the made-up run goes elsewhere.
    directories: Mapping[str, str] = field(default_factory=dict)
    #: The counters that fail the check. None: those with `error`, `fail` or `refused` in the name.
    failure_counters: tuple[str, ...] | None = None


class Recorder(abc.ABC):
    """Sends a job's measurements somewhere.

    The constructor's keyword arguments are the recorder's options, converted from `recorder_spec`
    by their annotations. It only validates them: it runs inside `initialize()`, so it must not
    open a connection or start a thread.
    """

    #: Set to False if `export` reads only the summary. No entries are then kept for it.
    reads_entries: ClassVar[bool] = True

    @abc.abstractmethod
    def export(self, update: Update) -> None:
        """Runs on this recorder's own thread, and may block or raise.

        It is called when the job starts, every interval even when nothing happened, and once more
        before `close`. A stall, a recovery or a filling backlog brings a call forward. An
        exception is counted and its message logged, sparingly; the update is not sent again.
        """

    def close(self) -> None:  # noqa: B027
        """Releases what `export` opened. Runs once, on the same thread."""

    def default_interval_seconds(self, job: Job) -> float:
        """Returns the time between exports if the config sets no `interval_seconds`."""
        return 10.0

    def doctor_check(self) -> DoctorCheck:
        """Returns how `recorders doctor` should try this recorder."""
        return DoctorCheck()
