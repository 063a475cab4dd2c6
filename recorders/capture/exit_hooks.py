"""Notices how the process ends, without changing how it ends."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NoReturn

from recorders.capture import exceptions

_log = logging.getLogger("recorders")
_MARK = "_recorders_ambient"


def _mark_current_exception() -> int:
    """Keeping an exception would keep its tensors, and its `id` is soon another exception's."""
    mark = time.monotonic_ns()
    if (exception := sys.exc_info()[1]) is not None:
        vars(exception)[_MARK] = mark
    return mark


class Exits:
    """Chains `sys.excepthook`, `sys.exit` and, if asked, the handler of SIGTERM.

    At exit Python tells nobody the status, so without these a crash would pass for a success.
    """

    def __init__(
        self,
        shutdown: Callable[[], None],
        stepped_since: Callable[[int], bool],
        *,
        handle_sigterm: bool,
    ) -> None:
        self._shutdown, self._stepped_since = shutdown, stepped_since
        self._active = True
        self._excepthook, self._exit = sys.excepthook, sys.exit
        self._last_value = id(getattr(sys, "last_value", None))
        #: What was being handled when the job began is no failure of the job.
        self._ambient = _mark_current_exception()
        #: The time and code of the last `sys.exit`, which someone may yet catch.
        self._requested: tuple[int, object] | None = None
        self._sigterm: Any = None
        self._child_frame: FrameType | None = None
        self._finalizer: Any = None

        @functools.wraps(sys.exit)
        def exit(code: Any = None, /) -> NoReturn:
            if self._active and threading.current_thread() is threading.main_thread():
                self._requested = (time.monotonic_ns(), code)
                # As in `except Exception: log(); sys.exit(1)`.
                if code is not None and code != 0:
                    self.note_current_exception()
            self._exit(code)

        self._our_exit = exit
        sys.excepthook, sys.exit = self._on_exception, exit
        atexit.register(self._at_exit)
        self._follow_multiprocessing()
        if handle_sigterm:
            try:
                self._sigterm = signal.signal(signal.SIGTERM, self._on_sigterm) or signal.SIG_DFL
            except ValueError:
                _log.warning("handle_sigterm is ignored: initialize() ran off the main thread.")

    def job_started(self) -> None:
        self._ambient, self._requested = _mark_current_exception(), None

    def note_current_exception(self) -> None:
        """For a job that is ended from a `finally` or an `except`."""
        exception = sys.exc_info()[1]
        if exception is not None and vars(exception).get(_MARK) != self._ambient:
            exceptions.record_failure(exception)

    def remove(self) -> None:
        """Restores each hook, unless someone has chained to it since."""
        self._active = False
        atexit.unregister(self._at_exit)
        if self._finalizer:
            self._finalizer.cancel()
        self._child_frame = None
        if sys.excepthook == self._on_exception:
            sys.excepthook = self._excepthook
        if sys.exit is self._our_exit:
            sys.exit = self._exit
        if self._sigterm is not None and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            with contextlib.suppress(ValueError):
                signal.signal(signal.SIGTERM, self._sigterm)

    def _follow_multiprocessing(self) -> None:
        """Its children catch every exception themselves, and may skip `atexit`."""
        frame: FrameType | None = sys._getframe()
        while frame:
            module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
            if (module, function) == ("multiprocessing.process", "_bootstrap"):
                from multiprocessing.util import Finalize

                self._child_frame = frame
                self._finalizer = Finalize(None, self._at_exit, exitpriority=100)
                return
            frame = frame.f_back

    def _on_exception(
        self, kind: type[BaseException], exception: BaseException, traceback: TracebackType | None
    ) -> None:
        # At a prompt, the process lives on.
        if self._active and not hasattr(sys, "ps1"):
            exceptions.record_failure(exception)
        self._excepthook(kind, exception, traceback)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        if self._active and self._sigterm != signal.SIG_IGN:
            exceptions.record_signal(number)
        if callable(self._sigterm):
            self._sigterm(number, frame)
        elif self._sigterm != signal.SIG_IGN:
            self._shutdown()
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    def _at_exit(self) -> None:
        if not self._active:
            return
        # Someone may have replaced our `excepthook` without calling it.
        exception = getattr(sys, "last_value", None)
        if exception is not None and id(exception) != self._last_value and not hasattr(sys, "ps1"):
            exceptions.record_failure(exception)
        elif self._child_frame and "exitcode" in self._child_frame.f_locals:
            exceptions.record_exit_code(self._child_frame.f_locals["exitcode"])
        elif self._requested and not self._stepped_since(self._requested[0]):
            exceptions.record_exit_code(self._requested[1])
        self._shutdown()
