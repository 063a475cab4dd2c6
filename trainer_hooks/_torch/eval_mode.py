"""Hears that a model goes into evaluation mode, at no cost to its forward passes.

This wraps `torch.nn.Module.train`, which `eval` calls. Anything on the model itself would get into
its copies and pickles.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

_listener: weakref.WeakMethod[Callable[[], None]] | None = None
#: Our stand-in for `Module.train`, while the class has it or something that wraps it.
_wrapper: Any = None


def watch_eval_mode(listener: Callable[[], None]) -> None:
    """Calls that method, in place of any earlier one, when any module is put in evaluation mode."""
    global _listener, _wrapper
    _listener = weakref.WeakMethod(listener)
    if _wrapper is None:
        _wrapper = _wrapped(torch.nn.Module.train)
        torch.nn.Module.train = _wrapper  # type: ignore[method-assign]


def stop_watching_eval_mode() -> None:
    """Puts `Module.train` back, unless somebody else has replaced it since."""
    global _listener, _wrapper
    _listener = None
    if _wrapper is not None and torch.nn.Module.train is _wrapper:
        torch.nn.Module.train = vars(_wrapper)["__wrapped__"]  # type: ignore[method-assign]
        _wrapper = None


def _wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
    # A plain function, unlike those of `Patches`, since it runs for each layer of a model.
    @functools.wraps(original)
    def train(self: torch.nn.Module, mode: bool = True) -> Any:
        result = original(self, mode)
        if not mode and not is_compiling():
            listener = _listener() if _listener else None
            if listener is not None:
                listener()
        return result

    return train
