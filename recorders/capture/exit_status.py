"""Learns the status of a process that ends by `SystemExit`, however that was raised.

Python calls no hook for an uncaught `SystemExit`, and has let go of it before `atexit` runs. All
that it does with it is read its `code`, with no Python frame left on the stack. So that attribute
is replaced by a property, which behaves as the original does.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
from collections.abc import Callable
from typing import Any

#: The dictionary behind the read-only view that `vars` gives.
_ATTRIBUTES: dict[str, Any] = gc.get_referents(vars(SystemExit))[0]
_ORIGINAL = vars(SystemExit)["code"]
_listener: Callable[[SystemExit], object] | None = None


def _read_code(exception: SystemExit) -> object:
    if _listener and sys._getframe().f_back is None:
        # If a signal's handler raised in here, Python would exit with 1 and not with the code.
        with contextlib.suppress(BaseException):
            _listener(exception)
    return _ORIGINAL.__get__(exception)


_WATCHED = property(_read_code, _ORIGINAL.__set__, _ORIGINAL.__delete__, _ORIGINAL.__doc__)


def listen(listener: Callable[[SystemExit], object] | None) -> None:
    """Calls the listener with the `SystemExit` that ends the process. None undoes that."""
    global _listener
    _listener = listener
    if _ATTRIBUTES["code"] is _ORIGINAL or _ATTRIBUTES["code"] is _WATCHED:
        _ATTRIBUTES["code"] = _WATCHED if listener else _ORIGINAL
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
