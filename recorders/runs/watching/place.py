"""One directory under the watched one: a run, a folder of runs, or neither as yet."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from recorders.errors import RecordersError
from recorders.events import Entry
from recorders.journal import file_names
from recorders.journal.stores import open_store
from recorders.journal.stores.base import Store
from recorders.journal.stores.locations import is_url
from recorders.runs.search import MAX_DEPTH, is_hidden
from recorders.runs.watching.budget import Budget
from recorders.runs.watching.followed_run import FollowedRun
from recorders.runs.watching.status import RunStatus

#: For this long after its end, a run is likely to restart, and is watched as closely as before.
_ACTIVE_SECONDS = 600.0
#: A directory is listed this often even if its modification time stands still. A rank that was
#: taken for dead may go on in its old journal, and a mounted bucket has no such times.
_RELIST_SECONDS = 600.0
#: A second change within this time may leave a directory's modification time as it is.
_TIME_GRAIN_SECONDS = 2.0
#: A file system's clock may be behind by this much.
_CLOCK_MARGIN_SECONDS = 3600.0
_RETRY_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What all places of one watcher share."""

    #: A run is followed until it has been over for this long.
    keep_seconds: float
    follows_entries: bool
    #: For looking at runs that go on or have just ended, at finished runs, and at folders.
    active_runs: Budget
    idle_runs: Budget
    folders: Budget
    summaries: Budget


@dataclass(kw_only=True)
class Look:
    """What one look at a place found."""

    #: None unless it is a run that is followed.
    status: RunStatus | None = None
    entries: Sequence[Entry] = ()
    #: Whether it is a run that ended too long ago to be followed.
    is_old_run: bool = False
    #: The directories inside it, by location. A run has none that matter.
    children: dict[str, Store] = field(default_factory=dict)
    error: str | None = None
    #: The seconds until the next look.
    pause_seconds: float = 0.0


class Place:
    """Looks at one directory, on one thread at a time."""

    def __init__(
        self,
        store: Store,
        *,
        location: str,
        name: str,
        depth: int,
        settings: Settings,
        since_epoch_ns: int,
    ) -> None:
        """The entries of a process that started after `since_epoch_ns` are all passed on."""
        self.location = location
        self.name = name
        self.depth = depth
        #: The `time.monotonic()` of the store's last answer while a look waits for it, else None.
        self.waiting_since: float | None = None
        self._store = store
        self._settings = settings
        self._last = Look()
        self._run: FollowedRun | None = None
        self._ended_epoch_s = 0.0
        self._entries_since_epoch_ns = since_epoch_ns
        self._began_cpu = 0.0
        #: At the last listing: the sizes of its journals as a hash, and its modification time.
        self._journals_hash: int | None = None
        self._modified_ns: int | None = None
        self._relist_due = 0.0
        self._budget = settings.folders

    def look(self) -> Look:
        """Returns what the directory holds now. It may block, and never raises."""
        self._note_answer()
        self._began_cpu = time.thread_time()
        try:
            look = self._look()
        except Exception as error:
            # Even a fault of ours on one run must not stop the others.
            look = self._failed(error)
        self.waiting_since = None
        self._last = replace(look, entries=(), error=None, pause_seconds=0.0)
        budget = self._budget_after(look)
        if budget is not self._budget:
            self._budget.forget(self)
            self._budget = budget
        look.pause_seconds += budget.charge(self, time.thread_time() - self._began_cpu)
        return look

    def close(self) -> None:
        """Gives its part of the budgets back."""
        self._release_run()
        self._budget.forget(self)

    def _budget_after(self, look: Look) -> Budget:
        if self._run or self._has_just_ended() or not self.depth:
            return self._settings.active_runs
        return (
            self._settings.idle_runs if look.status or look.is_old_run else self._settings.folders
        )

    def _has_just_ended(self) -> bool:
        return time.time() - self._ended_epoch_s < _ACTIVE_SECONDS

    def _note_answer(self, *progress: int) -> None:
        self.waiting_since = time.monotonic()

    def _look(self) -> Look:
        if self._run:
            if self._run.ended_epoch_s is None:
                self._forget_listing()
            else:
                self._journals_hash = self._list_journals()
            return self._look_at_run(self._run)
        if not (self._has_just_ended() or self._may_have_changed()):
            return self._as_before()
        last_hash = self._journals_hash
        self._journals_hash = self._list_journals()
        if self._journals_hash is None:
            return Look(children=self._children())
        if self._journals_hash == last_hash:
            return self._as_before()
        last_written = max(self._store.modified_times().values(), default=time.time())
        if self._is_too_old(last_written + _CLOCK_MARGIN_SECONDS):
            return Look(is_old_run=True)
        since_ns = self._entries_since_epoch_ns if self._settings.follows_entries else None
        self._run = FollowedRun(self._store, self.name, self._settings.summaries, since_ns)
        return self._look_at_run(self._run)

    def _list_journals(self) -> int | None:
        """Returns a hash of the names and sizes of the processes' files, or None without any."""
        files = self._store.files().items()
        journals = frozenset((name, size) for name, size in files if file_names.parse_name(name))
        return hash(journals) if journals else None

    def _look_at_run(self, run: FollowedRun) -> Look:
        entries = run.read(self._note_answer)
        self.waiting_since = None
        self._ended_epoch_s = run.ended_epoch_s or 0.0
        # The listing must be from before the reading, or a change between them would be missed.
        may_release = not run.has_live_process and self._journals_hash is not None
        # The last summary comes a while after the end, when the scheduler knows the reason.
        is_settled = may_release and not self._has_just_ended()
        began_cpu = time.thread_time()
        status = run.status(force=is_settled)
        # Summaries have a budget of their own.
        self._began_cpu += time.thread_time() - began_cpu
        has_completed = status is not None and status.summary.outcome == "completed"
        if is_settled or (may_release and has_completed) or not run.has_journals:
            self._release_run()
        if run.ended_epoch_s is None:
            return Look(status=status, entries=entries)
        return self._ended(status, entries)

    def _as_before(self) -> Look:
        if self._last.status:
            return self._ended(self._last.status, ())
        return Look(is_old_run=self._last.is_old_run, children=self._last.children)

    def _ended(self, status: RunStatus | None, entries: Sequence[Entry]) -> Look:
        if status is None:
            return Look()
        if self._is_too_old(self._ended_epoch_s):
            return Look(is_old_run=True)
        ago_seconds = max(0.0, time.time() - self._ended_epoch_s)
        return Look(status=replace(status, ended_seconds_ago=ago_seconds), entries=entries)

    def _failed(self, error: Exception) -> Look:
        message = str(error)
        if isinstance(error, OSError):
            message = f"Cannot read {self.location}: {error}"
        elif not isinstance(error, RecordersError):
            message = f"Cannot summarize {self.location}: {error!r}"
        if not isinstance(error.__cause__ or error, OSError):
            self._release_run()
        self._forget_listing()
        return replace(self._last, error=message, pause_seconds=_RETRY_SECONDS)

    def _release_run(self) -> None:
        """Frees a run's journals. They are read again if its files change."""
        if self._run:
            self._settings.summaries.forget(self._run)
            self._run = None
            self._entries_since_epoch_ns = time.time_ns()

    def _forget_listing(self) -> None:
        self._journals_hash = None
        self._modified_ns = None

    def _is_too_old(self, epoch_s: float) -> bool:
        return time.time() - epoch_s > self._settings.keep_seconds

    def _may_have_changed(self) -> bool:
        """Says whether to list the directory. One `stat` answers for most that are idle."""
        if is_url(self.location):
            return True
        try:
            modified_ns = os.stat(self.location).st_mtime_ns
        except (FileNotFoundError, NotADirectoryError):
            self._modified_ns = None
            return True
        now = time.monotonic()
        if modified_ns == self._modified_ns and now < self._relist_due:
            return False
        is_certain = abs(time.time() - modified_ns / 1e9) > _TIME_GRAIN_SECONDS
        self._modified_ns = modified_ns if is_certain else None
        self._relist_due = now + _RELIST_SECONDS
        return True

    def _children(self) -> dict[str, Store]:
        if self.depth >= MAX_DEPTH:
            return {}
        children = {}
        for child in self._store.children():
            self._note_answer()
            location = child.location
            if not is_hidden(child):
                # A link may come to point elsewhere, so a directory is opened by its real path.
                children[location] = child if is_url(location) else open_store(location)
        if children.keys() == self._last.children.keys():
            return self._last.children
        return children
