"""Decides which hook starts and ends the measurement, and keeps hooks' errors out of training."""

from __future__ import annotations

import functools
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from recorders import Event, measurement

_P = ParamSpec("_P")
_R = TypeVar("_R")
_log = logging.getLogger("recorders")


@dataclass(frozen=True, kw_only=True)
class _TrainingCall:
    """A call of `fit` or `train` that is being measured."""

    session: Session
    thread: threading.Thread
    #: The call's frame, if it was found. Some frameworks do not say when a call has raised.
    frame: FrameType | None

    def is_running(self) -> bool:
        if not (self.session.active and self.thread.is_alive()):
            return False
        if self.frame is None:
            return self.thread is not threading.current_thread()
        innermost = sys._current_frames().get(self.thread.ident or 0)
        return any(frame is self.frame for frame in _outwards(innermost))


@dataclass(kw_only=True)
class _Shared:
    """What the sessions know about one measurement."""

    #: The config and keys that a session started it with. None if the user started it.
    arguments: tuple[Any, dict[str, Any]] | None = None
    job_is_open: bool = False
    training_call: _TrainingCall | None = None
    #: True once a call of `fit` or `train` has ended in it.
    has_trained: bool = False
    #: When its job ended, if it is kept only to see how the process ends.
    finished_ns: int | None = None


@dataclass
class _Registry:
    lock: threading.RLock = field(default_factory=threading.RLock)
    measurements: weakref.WeakKeyDictionary[Any, _Shared] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    def of(self, running: measurement.Measurement) -> _Shared:
        return self.measurements.setdefault(running, _Shared())

    def renew_lock(self) -> None:
        self.lock = threading.RLock()


_registry = _Registry()
os.register_at_fork(after_in_child=_registry.renew_lock)


class Session:
    """Holds the arguments of `measurement.initialize` until a hook needs the measurement.

    Creating one does nothing. A pickled or copied one keeps the arguments and is not started.
    """

    # While the interpreter shuts down it sets modules' globals to None. A class keeps its own.
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, config: Any = None, /, **keys: Any) -> None:
        self._config = config
        self._keys = keys
        self._joined: measurement.Measurement | None = None
        self._owner = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_joined": None, "_owner": False}

    @property
    def active(self) -> bool:
        """True from `start` to `end`, while the measurement lasts.

        It is False in a forked child, and while the interpreter shuts down.
        """
        if self._joined is None or self._is_finalizing():
            return False
        return self._joined is measurement.current()

    @property
    def follows_training(self) -> bool:
        """True if an earlier call of `fit` or `train` has ended in the same measurement."""
        return self._joined is not None and _registry.of(self._joined).has_trained

    def start(self, began_ns: int | None = None, /, **known: Any) -> None:
        """Opens the job, in the measurement already started or in a new one. May be repeated.

        Args:
            began_ns: The `time.monotonic_ns()` at which the job really began.
            **known: Keys that the framework knows, such as `rank`. The user's own win.

        Raises:
            ConfigError: The configuration is bad. So call this before training, and unguarded.
        """
        if self.active or self._is_finalizing():
            return
        with _registry.lock:
            running = measurement.current() if is_measuring() else None
            self._owner = running is None
            if running is None:
                running = self._initialize(known)
            else:
                self._warn_of_unused_arguments(_registry.of(running))
            self._joined = running
            shared = _registry.of(running)
            if not shared.job_is_open:
                shared.job_is_open = True
                measurement.record_at(began_ns or time.monotonic_ns(), Event.START_JOB)

    def start_training(self, functions: tuple[str, ...], /, **known: Any) -> bool:
        """Like `start`, for one call of a trainer. Returns False if the call is not measured.

        A process has one sequence of steps. So a call that begins while another is running, on
        another thread or inside it, is left out with a warning.

        Args:
            functions: The names of functions that last as long as the call. One is calling.
            **known: As for `start`.
        """
        with _registry.lock:
            if _running_call() is not None:
                _log.warning(
                    "This training is not measured, because another is being measured in the same"
                    " process. To measure trials side by side, give each a process of its own."
                )
                return False
            self.start(**known)
            if self._joined is None:
                return False
            frames = (f for f in _outwards(sys._getframe()) if f.f_code.co_name in functions)
            _registry.of(self._joined).training_call = _TrainingCall(
                session=self,
                thread=threading.current_thread(),
                frame=next(frames, None),
            )
            return True

    def end(self, error: BaseException | None = None) -> None:
        """Says that training returned, or raised `error`. Does nothing unless active.

        A measurement that this session started is shut down. One that the user started goes on,
        and so does its attempt unless training raised: more may follow, such as a second `fit`.
        """
        if not self.active:
            return
        with _registry.lock:
            shared = self._leave()
            failed = error is not None and not _is_pruning(error)
            if failed and error is not None:
                measurement.record_failure(error)
            if failed or self._owner:
                shared.job_is_open = False
                measurement.record(Event.END_JOB)
            if self._owner:
                measurement.shutdown()

    def end_training(self, error: BaseException | None = None) -> None:
        """Like `end`, for a call of a trainer, after which the program goes on.

        After a call that returned, a measurement that this session started ends its job and
        writes everything out. It stays until the process exits or another hook starts, so that a
        failure in the rest of the program becomes the attempt's outcome.
        """
        if not self.active or self._joined is None:
            return
        if error is not None or not self._owner:
            self.end(error)
            return
        with _registry.lock:
            running = self._joined
            _finish(running, self._leave())

    def _initialize(self, known: dict[str, Any]) -> measurement.Measurement:
        keys = {
            key: value
            for key, value in known.items()
            if f"RECORDERS_{key.upper()}" not in os.environ
        }
        # First, so that the new recorders find the ports and files of the old ones free.
        measurement.shutdown()
        running = measurement.initialize(self._config, **{**keys, **self._keys})
        _registry.of(running).arguments = (self._config, self._keys)
        return running

    def _leave(self) -> _Shared:
        assert self._joined is not None
        shared = _registry.of(self._joined)
        self._joined = None
        if shared.training_call is not None and shared.training_call.session is self:
            shared.training_call = None
            shared.has_trained = True
        return shared

    def _warn_of_unused_arguments(self, shared: _Shared) -> None:
        names = sorted(self._keys)
        if self._config is not None:
            names.insert(0, "config")
        # A hook that is made anew each epoch repeats the arguments that are in force.
        if names and shared.arguments != (self._config, self._keys):
            _log.warning(
                "A measurement is already running, so the hook's own arguments (%s) are not used."
                " Pass them to the first hook, or to measurement.initialize().",
                ", ".join(names),
            )


def is_measuring() -> bool:
    """Returns whether there is a measurement that a hook would join."""
    running = measurement.current()
    return running is not None and _registry.of(running).finished_ns is None


def is_training() -> bool:
    """Returns whether a call of `fit` or `train` is being measured, on any thread."""
    return _running_call() is not None


@contextmanager
def job_continued() -> Iterator[None]:
    """Makes the block part of a job that has only just finished, such as its final save.

    A hang in the block is then found. Long after the end, as in a notebook, this does nothing.
    """
    running = measurement.current()
    shared = _Shared() if running is None else _registry.of(running)
    finished_ns = shared.finished_ns
    if running is None or finished_ns is None or shared.job_is_open:
        yield
        return
    if time.monotonic_ns() - finished_ns > running.config.limits.stall_after_seconds * 1e9:
        yield
        return
    shared.job_is_open = True
    measurement.record(Event.RESUME_JOB)
    try:
        yield
    finally:
        if running is measurement.current():
            _finish(running, shared)


def _finish(running: measurement.Measurement, shared: _Shared) -> None:
    shared.job_is_open = False
    measurement.record(Event.END_JOB)
    shared.finished_ns = time.monotonic_ns()
    running.flush()


def _running_call() -> _TrainingCall | None:
    running = measurement.current()
    call = None if running is None else _registry.of(running).training_call
    return call if call is not None and call.is_running() else None


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_pruning(error: BaseException) -> bool:
    """Returns whether this is the exception with which Optuna stops an unpromising trial."""
    return any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__)


def guarded(function: Callable[_P, _R]) -> Callable[_P, _R | None]:
    """Makes a hook's own code harmless: an `Exception` gives None, and the first is logged.

    Never put it around a call of the user's or the framework's code.
    """
    failed = False
    is_finalizing = sys.is_finalizing

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        nonlocal failed
        try:
            return function(*args, **kwargs)
        except Exception:
            if not failed and not is_finalizing():
                failed = True
                _log.warning(
                    "%s.%s failed. Training goes on, but some of its time may be unlabelled.",
                    function.__module__,
                    function.__qualname__,
                    exc_info=True,
                )
            return None

    return wrapper
