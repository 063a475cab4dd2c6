"""Logs a repeated failure without filling the training output."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from recorders._text import printable
from recorders.errors import RecordersError

_log = logging.getLogger("recorders")
#: This many series of failures are logged as they begin. Later ones wait for the reminder.
_IMMEDIATE_LINES = 2
_REMINDER_SECONDS = 1800.0
_MAX_CAUSE_CHARACTERS = 2000


class ThrottledLog:
    """Logs the first failure, a reminder every half hour, and each logged failure's recovery."""

    def __init__(self, subject: str, warn: Callable[..., object] = _log.warning) -> None:
        """`subject` begins each line, and `warn` takes what `Logger.warning` takes."""
        self._subject = subject
        self._warn = warn
        self._failures = 0
        self._lines = 0
        self._logged_at = 0.0
        self._is_logged = False

    def failed(self, error: BaseException) -> None:
        self._failures += 1
        now = time.monotonic()
        is_immediate = self._failures == 1 and self._lines < _IMMEDIATE_LINES
        if not is_immediate and now - self._logged_at < _REMINDER_SECONDS:
            return
        self._lines += 1
        self._logged_at = now
        self._is_logged = True
        times = "" if self._failures == 1 else f" {self._failures} times"
        self._warn("%s failed%s, and training goes on. %s", self._subject, times, _cause(error))

    def succeeded(self) -> None:
        if self._is_logged:
            self._warn("%s recovered after %d failure(s).", self._subject, self._failures)
        self._failures = 0
        self._is_logged = False


def _cause(error: BaseException) -> str:
    try:
        cause = str(error)
    except Exception:
        return type(error).__name__
    if not isinstance(error, RecordersError):
        cause = f"{type(error).__name__}: {cause}"
    return printable(cause[:_MAX_CAUSE_CHARACTERS])
