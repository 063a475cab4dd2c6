"""Logs a repeated failure without filling the training output."""

from __future__ import annotations

import logging
import time

from recorders._text import printable
from recorders.errors import RecordersError

_log = logging.getLogger("recorders")
_FREE_LINES = 2
_QUIET_SECONDS = 1800.0


class ThrottledLog:
    """The first failure, a reminder every half hour, and each logged failure's recovery."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._failures = self._lines = 0
        self._logged_at = 0.0
        self._logged = False

    def failed(self, error: BaseException) -> None:
        self._failures += 1
        now = time.monotonic()
        fresh = self._failures == 1 and self._lines < _FREE_LINES
        if not fresh and now - self._logged_at < _QUIET_SECONDS:
            return
        self._lines, self._logged_at, self._logged = self._lines + 1, now, True
        try:
            cause = (
                str(error)
                if isinstance(error, RecordersError)
                else f"{type(error).__name__}: {error}"
            )
        except Exception:
            cause = type(error).__name__
        times = "" if self._failures == 1 else f" {self._failures} times"
        _log.warning(
            "%s failed%s, and training goes on. %s", self._subject, times, printable(cause[:2000])
        )

    def succeeded(self) -> None:
        if self._logged:
            _log.warning("%s recovered after %d failure(s).", self._subject, self._failures)
        self._failures, self._logged = 0, False
