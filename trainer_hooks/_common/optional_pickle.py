"""Pickles an object so that it loads with this package, and as a plainer object without it."""

from __future__ import annotations

import importlib.util
import operator
import pkgutil
from collections.abc import Callable
from typing import Any


class _CallOnLoad:
    """Is pickled as a call, and so loads as that call's result."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._function = function
        self._args = args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, self._args

    def __call__(self, *args: Any) -> Any:
        return self._function(*self._args)(*args)


def reduce_with_fallback(
    restore: Callable[[Any, Any], Any], plain: object, state: object
) -> tuple[Any, ...]:
    """Returns a `__reduce__` value that refers only to the standard library.

    It loads as `restore(plain, state)`, or as `plain` where this package is not installed.

    Args:
        restore: A module-level function of this package.
        plain: What to load without the package.
        state: Data that holds no object of the package.
    """
    package = __name__.partition(".")[0]
    is_installed = _CallOnLoad(operator.truth, _CallOnLoad(importlib.util.find_spec, package))
    # Both functions take the same arguments.
    names = ("operator:getitem", f"{__name__}:load")
    load = _CallOnLoad(pkgutil.resolve_name, _CallOnLoad(operator.getitem, names, is_installed))
    return load, ((plain, state, f"{restore.__module__}:{restore.__name__}"), 0)


def load(parts: tuple[Any, Any, str], _: int) -> Any:
    """Restores the whole object. Pickles refer to this name."""
    plain, state, restore_name = parts
    return pkgutil.resolve_name(restore_name)(plain, state)
