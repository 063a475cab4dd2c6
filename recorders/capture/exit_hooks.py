"""Notices how the process ends, without changing how it ends."""

from __future__ import annotations

import atexit
import functools
import logging
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NoReturn

from recorders.capture import exceptions, exit_status, interrupt_status
from recorders.capture.sigterm import SigtermHook

_log = logging.getLogger("recorders")
#: Marks an exception that was being handled when a job began, and so is no failure of that job.
EARLIER_MARK = "_recorders_earlier"
#: Runs before the finalizers of multiprocessing's own queues and pools.
_FINALIZER_PRIORITY = 100


def _mark_current_exception() -> int:
    """Marks the exception that is being handled, and returns the mark.

    Keeping the exception would keep its tensors, and its `id` is soon another exception's.
    """
    mark = time.monotonic_ns()
    exception = sys.exc_info()[1]
    if exception is not None:
        vars(exception)[EARLIER_MARK] = mark
    return mark


def _replace_in_main(old: object, new: object) -> None:
    """Replaces the `exit` of a script that began with `from sys import exit`.

    Before Python 3.12, the original `sys.exit` makes no `SystemExit` object to read a code from.
    """
    names = getattr(sys.modules.get("__main__"), "__dict__", {})
    if sys.version_info < (3, 12) and names.get("exit") is old:
        names["exit"] = new


def _is_interactive() -> bool:
    """Says whether the process is at a prompt, where it outlives an exception."""
    return hasattr(sys, "ps1")


class ExitHooks:
    """Chains `sys.excepthook` and `sys.exit`, and watches `SystemExit` and, if asked, SIGTERM.

    At exit Python tells nobody the status, so without these a crash would pass for a success.
    """

    def __init__(
        self,
        shutdown: Callable[[], None],
        has_stepped_since: Callable[[int], bool],
        *,
        handle_sigterm: bool,
    ) -> None:
        self._shutdown = shutdown
        self._has_stepped_since = has_stepped_since
        self._is_active = True
        self._excepthook = sys.excepthook
        self._exit = sys.exit
        self._last_value_id = id(getattr(sys, "last_value", None))
        self._earlier_mark = _mark_current_exception()
        #: The monotonic time and code of the last `sys.exit`, which someone may yet catch.
        self._requested_exit: tuple[int, object] | None = None
        self._has_seen_status = False
        self._child_frame: FrameType | None = None
        self._finalizer: Any = None
        self._sigterm: SigtermHook | None = None

        @functools.wraps(sys.exit)
        def exit(code: Any = None, /) -> NoReturn:
            self._on_exit_call(code)
            self._exit(code)

        self._our_exit = exit
        sys.exit = exit
        _replace_in_main(self._exit, exit)
        sys.excepthook = self._on_exception
        exit_status.listen(self._on_system_exit)
        atexit.register(self._at_exit)
        self._follow_multiprocessing()
        if handle_sigterm:
            try:
                self._sigterm = SigtermHook(shutdown)
            except ValueError:
                _log.warning("handle_sigterm is ignored: initialize() ran off the main thread.")

    def job_started(self) -> None:
        self._earlier_mark = _mark_current_exception()
        self._requested_exit = None

    def record_current_exception(self) -> None:
        """Records the exception of a job that is being ended from a `finally` or an `except`."""
        exception = sys.exc_info()[1]
        if exception is not None and vars(exception).get(EARLIER_MARK) != self._earlier_mark:
            exceptions.record_failure(exception)

    def remove(self) -> None:
        """Restores each hook, unless someone has replaced it since."""
        self._is_active = False
        atexit.unregister(self._at_exit)
        interrupt_status.keep_after_shutdown()
        exit_status.listen(None)
        if self._finalizer:
            self._finalizer.cancel()
        self._child_frame = None
        if sys.excepthook == self._on_exception:
            sys.excepthook = self._excepthook
        if sys.exit is self._our_exit:
            sys.exit = self._exit
        _replace_in_main(self._our_exit, self._exit)
        if self._sigterm:
            self._sigterm.remove()

    def _follow_multiprocessing(self) -> None:
        """Hooks the end of one of its children, which catch everything and may skip `atexit`."""
        frame: FrameType | None = sys._getframe()
        while frame:
            module = frame.f_globals.get("__name__")
            if module == "multiprocessing.process" and frame.f_code.co_name == "_bootstrap":
                from multiprocessing.util import Finalize

                self._child_frame = frame
                self._finalizer = Finalize(None, self._at_exit, exitpriority=_FINALIZER_PRIORITY)
                return
            frame = frame.f_back

    def _on_exit_call(self, code: object) -> None:
        if self._is_active and threading.current_thread() is threading.main_thread():
            self._requested_exit = (time.monotonic_ns(), code)
            # As in `except Exception: log(); sys.exit(1)`.
            if code is not None and code != 0:
                self.record_current_exception()

    def _on_system_exit(self, exception: SystemExit) -> None:
        self._has_seen_status = True
        cause = exception.__context__
        # As in `except Exception: log(); exit(1)`.
        is_ours = cause is not None and vars(cause).get(EARLIER_MARK) != self._earlier_mark
        if cause is not None and is_ours and exception.code not in (None, 0):
            exceptions.record_failure(cause)
        exceptions.record_uncaught(exception)

    def _on_exception(
        self, kind: type[BaseException], exception: BaseException, traceback: TracebackType | None
    ) -> None:
        if self._is_active and not _is_interactive():
            interrupt_status.keep(exception)
            exceptions.record_uncaught(exception)
        self._excepthook(kind, exception, traceback)

    def _at_exit(self) -> None:
        if not self._is_active:
            return
        # Someone may have replaced our `excepthook` without calling it.
        exception = getattr(sys, "last_value", None)
        if exception is not None and id(exception) != self._last_value_id and not _is_interactive():
            interrupt_status.keep(exception)
            exceptions.record_uncaught(exception)
        elif self._child_frame and "exitcode" in self._child_frame.f_locals:
            exceptions.record_exit_code(self._child_frame.f_locals["exitcode"])
        elif self._requested_exit and not self._has_seen_status:
            requested_mono_ns, code = self._requested_exit
            if not self._has_stepped_since(requested_mono_ns):
                exceptions.record_exit_code(code)
        self._shutdown()
