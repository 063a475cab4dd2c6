"""Sees SIGTERM under `handle_sigterm`, whoever sets a handler for it and whenever."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

from recorders.capture import exceptions


class _Handler:
    """Stands in for the user's handler, or for the default action."""

    def __init__(self, hook: SigtermHook, users: Any) -> None:
        self._hook = hook
        self.users = users

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._hook.on_signal(self.users, number, frame)


def _users_view(handler: Any) -> Any:
    return handler.users if isinstance(handler, _Handler) else handler


class SigtermHook:
    """Keeps our handler in front of the user's, who goes on seeing only their own.

    It wraps the functions in `_signal`, which `signal.signal` and `signal.getsignal` call however
    they were imported.
    """

    def __init__(self, shutdown: Callable[[], None]) -> None:
        """Raises ValueError off the main thread. `shutdown` runs before the default action."""
        self._shutdown: Callable[[], None] | None = shutdown
        self._has_seen_signal = False
        self._set_handler = _signal.signal
        self._get_handler = _signal.getsignal
        handler = self._get_handler(signal.SIGTERM)
        # None stands for a handler of native code, which Python can neither call nor put back.
        if handler is not None:
            self._signal(signal.SIGTERM, _users_view(handler))
        _signal.signal = self._signal
        _signal.getsignal = self._getsignal

    def _signal(self, number: int, handler: Any, /) -> Any:
        if number == signal.SIGTERM and self._shutdown:
            # A handler that restores the default and raises the signal again means to die at once.
            is_default = handler == signal.SIG_DFL and not self._has_seen_signal
            if callable(handler) or is_default:
                handler = _Handler(self, handler)
        return _users_view(self._set_handler(number, handler))

    def _getsignal(self, number: int, /) -> Any:
        return _users_view(self._get_handler(number))

    def on_signal(self, users: Any, number: int, frame: FrameType | None) -> None:
        """Records the signal, and then does what the process would have done."""
        self._has_seen_signal = True
        if self._shutdown:
            exceptions.record_signal(number)
        if callable(users):
            users(number, frame)
            return
        if self._shutdown:
            self._shutdown()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    def remove(self) -> None:
        """Leaves the handler as the user last set it."""
        self._shutdown = None
        if _signal.signal == self._signal:
            _signal.signal = self._set_handler
        if _signal.getsignal == self._getsignal:
            _signal.getsignal = self._get_handler
        handler = self._get_handler(signal.SIGTERM)
        if isinstance(handler, _Handler):
            # Off the main thread ours must stay. It then only passes the signal on.
            with contextlib.suppress(ValueError):
                self._set_handler(signal.SIGTERM, handler.users)
