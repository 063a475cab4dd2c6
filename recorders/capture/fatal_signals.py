"""Points faulthandler at our file for the stacks of a fatal signal, and gives it back."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import signal
import sys
import weakref
from typing import Any

from recorders.capture.native_calls import signal_handler

_STDERR = 2
#: These runtimes cause SIGSEGV on purpose, and crash if another handler gets it before theirs.
#: PyArrow loads the first for HDFS.
_RUNTIMES_THAT_USE_SIGSEGV = ("libjvm.so", "libjulia.so.1")


class _Destination:
    """A file for faulthandler, which alone refers to it, and only while it writes there."""

    def __init__(self, descriptor: int, file: object = None) -> None:
        """It keeps `file` open. faulthandler would flush that file itself, which may block."""
        self._descriptor = descriptor
        self._file = file

    def fileno(self) -> int:
        return self._descriptor


def _is_loaded(library: str) -> bool:
    try:
        ctypes.PyDLL(library, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _take_over(destination: _Destination) -> object:
    """Points faulthandler at the destination, and returns the file that it wrote to before.

    No function tells that file, but it is the one that loses a reference. A bare descriptor leaves
    no such trace, and standard error then stands for it.
    """
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO, _Destination)
    # Older versions of Python show what the module holds, and newer ones the instances of `io`.
    found = (*gc.get_referents(faulthandler), *gc.get_referrers(*kinds))
    files = list({id(each): each for each in found if type(each) in kinds}.values())
    counts_before = list(map(sys.getrefcount, files))
    faulthandler.enable(destination)
    counts = list(map(sys.getrefcount, files))
    released = [
        file
        for file, before, after in zip(files, counts_before, counts, strict=True)
        if after < before
    ]
    return released[0] if len(released) == 1 else _STDERR


class FatalSignalHook:
    """Turns faulthandler on.

    Args:
        takes_over: Whether to do so even if it is on already. It has one destination, so the
            user's own goes silent until `remove`.
    """

    def __init__(self, *, takes_over: bool) -> None:
        self._takes_over = takes_over
        self._destination: weakref.ref[_Destination] | None = None
        #: The user's destination, or None if faulthandler was off.
        self._previous: Any = None
        self._handler = 0

    def install(self, descriptor: int) -> None:
        """Sends the stacks to the file, which must stay open until `remove`."""
        was_enabled = faulthandler.is_enabled()
        if was_enabled and not self._takes_over:
            return
        if not was_enabled and any(map(_is_loaded, _RUNTIMES_THAT_USE_SIGSEGV)):
            return
        destination = _Destination(descriptor)
        if was_enabled:
            self._previous = _take_over(destination)
        else:
            faulthandler.enable(destination)
        self._destination = weakref.ref(destination)
        self._handler = signal_handler(signal.SIGSEGV)

    def remove(self) -> None:
        """Restores the earlier setting, unless the user has made a new one. It does no I/O."""
        is_still_ours = self._destination is not None and self._destination() is not None
        previous = self._previous
        self._destination = None
        self._previous = None
        if not is_still_ours:
            return
        # Turning faulthandler off would also remove a handler that native code has set over it.
        if previous is None and signal_handler(signal.SIGSEGV) == self._handler:
            faulthandler.disable()
            return
        descriptor = _STDERR
        with contextlib.suppress(AttributeError, OSError, ValueError):
            descriptor = previous.fileno()
        faulthandler.enable(_Destination(descriptor, previous))
