"""Keeps our own work from changing the exit status of a process that Ctrl-C ends.

After an uncaught `KeyboardInterrupt`, Python sets a flag and so ends by SIGINT. Before 3.14, any
`exec` or `eval` of a string, on any thread, clears that flag, and the status is then 1
(https://github.com/python/cpython/issues/128130). Many imports do that, through `namedtuple`.
So the flag is set again at the very end, unless the program's own code has cleared it too.
"""

from __future__ import annotations

import atexit
import sys
from types import FrameType
from typing import Any

#: The module and function at the bottom of the stack, in a script and under `python -m`.
_ENTRY_POINTS = (("__main__", "<module>"), ("runpy", "_run_module_as_main"))
#: The restorer is an attribute of `sys`, the one module that Python is sure to clear at exit.
_ATTRIBUTE = "_recorders_interrupt_status"


def keep(exception: BaseException) -> None:
    """Keeps the status that this exception gives the process, if it is an uncaught Ctrl-C."""
    is_needed = sys.version_info < (3, 14) and not hasattr(sys, _ATTRIBUTE)
    if is_needed and _is_uncaught_interrupt(exception):
        setattr(sys, _ATTRIBUTE, _Restorer())


def keep_after_shutdown() -> None:
    """Looks again at exit if Ctrl-C causes this shutdown, since a thread of ours may outlive it."""
    if isinstance(sys.exc_info()[1], KeyboardInterrupt):
        atexit.unregister(_keep_at_exit)
        atexit.register(_keep_at_exit)


def _keep_at_exit() -> None:
    if (exception := getattr(sys, "last_value", None)) is not None:
        keep(exception)


def _is_uncaught_interrupt(exception: BaseException) -> bool:
    # A program may pass one that it has caught to `sys.excepthook`, and go on.
    if type(exception) is not KeyboardInterrupt or not exception.__traceback__:
        return False
    frame = exception.__traceback__.tb_frame
    is_entry_point = (frame.f_globals.get("__name__"), frame.f_code.co_name) in _ENTRY_POINTS
    return is_entry_point and not frame.f_back and getattr(sys, "last_value", None) is exception


class _Restorer:
    """Sets the flag when Python clears its modules, by which time no other thread can run."""

    def __init__(self) -> None:
        # Python keeps an audit hook for ever, so it must refer to neither `self` nor a global.
        cleared_by_program = self._cleared_by_program = set[bool]()
        current_frame = sys._getframe

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "exec" and getattr(arguments[0], "co_filename", None) == "<string>":
                frame: FrameType | None = current_frame().f_back
                while frame and not str(frame.f_globals.get("__name__")).startswith("recorders."):
                    frame = frame.f_back
                if not frame:
                    cleared_by_program.add(True)

        sys.addaudithook(audit)

    def __del__(self) -> None:
        if not self._cleared_by_program:
            try:  # noqa: SIM105 - `contextlib` may be gone
                exec("raise KeyboardInterrupt", {})
            except KeyboardInterrupt:
                pass
