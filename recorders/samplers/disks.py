"""Reads the free space of directories, any of which may be on a mount that has stalled."""

from __future__ import annotations

import os
import threading

from recorders._threads import BackgroundThread
from recorders._threads.wakeup import Wakeup
from recorders.samplers.base import Reading

_TIMEOUT_SECONDS = 1.0


class Disks:
    """Asks on a thread of its own, so that a stalled mount does not end the other readings.

    The thread lasts until `close`. Some versions of Python start none at exit, which is when the
    sample after a failure is taken.
    """

    def __init__(self, directories: tuple[str, ...]) -> None:
        self._directories = directories
        self._thread = BackgroundThread("disks", self._answer)
        self._wakeup = Wakeup()
        self._readings: list[Reading] = []
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._is_closed = False

    def read(self) -> list[Reading]:
        """Returns the free space and the size of the directories that answer in time."""
        if not self._directories or not self._is_idle.is_set():
            return []
        if self._thread.ident is None:
            self._thread = BackgroundThread("disks", self._answer)
            if not self._thread.try_start():
                return []
        self._readings = []
        self._is_idle.clear()
        self._wakeup.notify(None)
        self._is_idle.wait(_TIMEOUT_SECONDS)
        return self._readings.copy()

    def close(self) -> None:
        """Ends the thread, unless a mount holds it."""
        self._is_closed = True
        self._wakeup.notify(None)
        if self._is_idle.is_set():
            self._thread.join(_TIMEOUT_SECONDS)

    def _answer(self) -> None:
        while self._wakeup.wait() and not self._is_closed:
            for directory in self._directories:
                self._readings += _space(directory)
            self._is_idle.set()


def _space(directory: str) -> list[Reading]:
    try:
        space = os.statvfs(directory)
    except (OSError, ValueError):
        return []
    if not space.f_blocks:
        return []
    return [
        Reading("disk_free_bytes", space.f_bavail * space.f_frsize, directory),
        Reading("disk_size_bytes", space.f_blocks * space.f_frsize, directory),
    ]
