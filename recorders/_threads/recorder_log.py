"""The logger of recorders. It never waits for a full stderr.

A thread that is blocked in a write holds locks that Python needs in order to exit.
"""

from __future__ import annotations

import logging
import select
import threading
from collections.abc import Callable
from typing import Any

_STDERR = 2
_this_thread = threading.local()


def is_stderr_full() -> bool:
    """Says whether a write to stderr would wait, as on a pipe that nobody reads."""
    try:
        return not select.select([], [_STDERR], [], 0)[1]
    except OSError:
        return False


def defer_warnings_to(warn: Callable[..., object]) -> None:
    """Sets what takes this thread's warnings while stderr is full. Other lines are dropped."""
    _this_thread.warn = warn


class _RecorderLog(logging.LoggerAdapter):  # type: ignore[type-arg]
    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if not is_stderr_full():
            self.logger.log(level, msg, *args, **kwargs)
        elif level >= logging.WARNING and (warn := getattr(_this_thread, "warn", None)):
            warn(msg, *args)


recorder_log = _RecorderLog(logging.getLogger("recorders"))
