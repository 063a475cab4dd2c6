"""What every hook shares: who starts and ends the measurement, and never raising into training."""

from __future__ import annotations

import functools
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from recorders import Event, measurement

_P = ParamSpec("_P")
_R = TypeVar("_R")
_log = logging.getLogger("recorders")


class Session:
    """Holds the arguments of `measurement.initialize` until a hook needs the measurement.

    Creating one does nothing. A pickled or copied one keeps the arguments and is not started.
    """

    def __init__(self, config: Any = None, /, **keys: Any) -> None:
        self._config = config
        self._keys = keys
        self._joined: measurement.Measurement | None = None
        self._owner = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_joined": None, "_owner": False}

    @property
    def active(self) -> bool:
        """True from `start` to `end`, while the measurement lasts. False in a forked child."""
        return self._joined is not None and self._joined is measurement.current()

    def start(self, began_ns: int | None = None, /, **known: Any) -> None:
        """Opens the job, in the measurement already started or in a new one. May be repeated.

        `known` holds keys that the framework knows, such as `rank`; the user's own win.
        `began_ns` is a `time.monotonic_ns()` at which the job really began.
        Raises `ConfigError` for bad configuration, so call it before training and unguarded.
        """
        if self.active:
            return
        running = measurement.current()
        self._owner = running is None
        if running is None:
            keys = {k: v for k, v in known.items() if f"RECORDERS_{k.upper()}" not in os.environ}
            running = measurement.initialize(self._config, **{**keys, **self._keys})
            _started_with[:] = [running, self._config, self._keys]
        else:
            self._warn_of_unused_arguments(running)
        self._joined = running
        if running not in _open_jobs:
            _open_jobs.add(running)
            measurement.record_at(began_ns or time.monotonic_ns(), Event.START_JOB)

    def end(self, error: BaseException | None = None) -> None:
        """Says that training returned, or raised `error`. Does nothing unless active.

        A measurement that this session started is shut down. One that the user started goes on,
        and so does its attempt unless training raised: more may follow, such as a second `fit`.
        """
        if not self.active:
            return
        joined, self._joined = self._joined, None
        if error is not None:
            measurement.record_failure(error)
        if error is not None or self._owner:
            _open_jobs.discard(joined)
            measurement.record(Event.END_JOB)
        if self._owner:
            measurement.shutdown()

    @contextmanager
    def running(self, **known: Any) -> Iterator[None]:
        """`start`, then `end` with the block's outcome. An exception passes through unchanged."""
        self.start(**known)
        try:
            yield
        except BaseException as error:
            self.end(error)
            raise
        self.end()

    def _warn_of_unused_arguments(self, running: measurement.Measurement) -> None:
        names = ["config"] * (self._config is not None) + sorted(self._keys)
        # A hook that is made anew each epoch repeats the arguments that are in force.
        if names and _started_with != [running, self._config, self._keys]:
            _log.warning(
                "A measurement is already running, so the hook's own arguments (%s) are not used."
                " Pass them to the first hook, or to measurement.initialize().",
                ", ".join(names),
            )


#: The latest measurement that a session started, with its config and keys.
_started_with: list[Any] = []
#: The measurements in which a session has opened the job.
_open_jobs: weakref.WeakSet[Any] = weakref.WeakSet()


def guarded(function: Callable[_P, _R]) -> Callable[_P, _R | None]:
    """Makes a hook's own code harmless: an `Exception` gives None, and the first is logged.

    Never put it around a call of the user's or the framework's code.
    """
    failed = False

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        nonlocal failed
        try:
            return function(*args, **kwargs)
        except Exception:
            if not failed:
                failed = True
                _log.warning(
                    "%s.%s failed. Training goes on, but some of its time may be unlabelled.",
                    function.__module__,
                    function.__qualname__,
                    exc_info=True,
                )
            return None

    return wrapper
