"""Logs on a thread of its own, because a handler may block for ever, as on a full pipe."""

from __future__ import annotations

import logging
from collections import deque

from recorders._threads import BackgroundThread
from recorders._threads.recorder_log import is_stderr_full
from recorders._threads.wakeup import Wakeup

_log = logging.getLogger("recorders")
_MAX_WAITING_LINES = 256
_RETRY_SECONDS = 1.0


class LogThread(BackgroundThread):
    """Its methods take what a logger's take, and return at once."""

    def __init__(self) -> None:
        super().__init__("log")
        self._lines: deque[tuple[int, str, tuple[object, ...]]] = deque(maxlen=_MAX_WAITING_LINES)
        self._wakeup = Wakeup()
        self._is_stopping = False

    def warning(self, message: str, *args: object) -> None:
        self._add(logging.WARNING, message, args)

    def error(self, message: str, *args: object) -> None:
        self._add(logging.ERROR, message, args)

    def stop(self) -> None:
        """Lets the thread end once it has logged what it can."""
        self._is_stopping = True
        self._wakeup.notify(None)

    def _add(self, level: int, message: str, args: tuple[object, ...]) -> None:
        self._lines.append((level, message, args))
        self._wakeup.notify(None)

    def run(self) -> None:
        while True:
            is_last_round = self._is_stopping
            # Blocked in a write, this thread would hold locks that Python needs in order to exit.
            while self._lines and not is_stderr_full():
                level, message, args = self._lines.popleft()
                try:
                    _log.log(level, message, *args)
                except Exception:
                    continue  # A handler of the user's raised. The next line may fare better.
            if is_last_round:
                return
            self._wakeup.wait(_RETRY_SECONDS if self._lines else None)
