"""Empty files by which processes know which findings have been posted."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from recorders._threads.deadline import start_with_deadline
from recorders.backends.notes import delete_old_notes, notes_directory
from recorders.journal.stores.local import FILE_MODE, make_directories
from recorders.journal.stores.locations import local_path

_TIMEOUT_SECONDS = 3
_NOTE_LIFE_SECONDS = 30 * 86400


class Markers:
    """Keeps markers in the run directory, or on this host where that cannot be written.

    A stalled file system may be what stopped the job, so it must not silence the alarm: after one
    timeout, the run directory is left alone.
    """

    def __init__(self, run_dir: str, url: str) -> None:
        """`url` is where the findings go. Each destination has markers of its own."""
        self._run_dir = run_dir
        self._url = url
        path = local_path(run_dir) if run_dir else None
        self._directory = os.path.join(path, "posted") if path else None
        #: Whether other hosts see the markers that this process adds.
        self.are_shared = self._directory is not None
        self._notes: Path | None = None

    def has(self, name: str) -> bool:
        """Says whether any process that this one can know of has added the marker."""
        if self._in_run_directory(os.path.exists, name):
            return True
        note = self._note(name)
        return note is not None and os.path.exists(note)

    def add(self, name: str) -> None:
        """Adds a marker to the run directory, or failing that to this host's notes."""
        self.claim(name)
        if not self.are_shared and (note := self._note(name)):
            with contextlib.suppress(OSError):
                note.touch()

    def add_if_first(self, name: str) -> bool:
        """Adds a marker, and says whether no process that this one can know of had added it."""
        if self.has(name):
            return False
        if self.claim(name):
            return True
        if self.are_shared:
            return False
        self.add(name)
        return True

    def claim(self, name: str) -> bool:
        """Adds a marker to the run directory, and says whether this process was the first."""
        return self.are_shared and self._in_run_directory(_create, name)

    def _in_run_directory(self, work: Callable[[str], bool], name: str) -> bool:
        if self._directory is None:
            return False
        call = partial(work, os.path.join(self._directory, _digest(self._url, name)))
        try:
            try:
                wait = start_with_deadline(call, _TIMEOUT_SECONDS)
            except RuntimeError:  # Python 3.12 starts no thread once the interpreter is exiting.
                return call()
            return wait()
        except OSError as error:
            self.are_shared = False
            if isinstance(error, TimeoutError):
                self._directory = None
            return False

    def _note(self, name: str) -> Path | None:
        if self._notes is None and self._run_dir:
            self._notes = notes_directory("webhook")
            delete_old_notes("webhook", _NOTE_LIFE_SECONDS)
        return self._notes / _digest(self._url, self._run_dir, name) if self._notes else None


def _create(path: str) -> bool:
    make_directories(os.path.dirname(path))
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, FILE_MODE))
    except FileExistsError:
        return False
    return True


def _digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:32]
