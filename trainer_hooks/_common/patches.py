"""Times a function or method for which its framework offers no callback."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

_ABSENT = object()


class _Patch:
    """Stands in for a function. A copy or a pickle gets what its owner then has under the name."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._original = getattr(owner, name)
        functools.update_wrapper(self, self._original, updated=())
        self.owner = owner
        self.name = name
        self.before = vars(owner).get(name, _ABSENT)
        #: None once the patch is undone.
        self.around: Callable[..., Any] | None = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        around = self.around
        if around is None:
            return self._original(*args, **kwargs)
        return around(self._original, *args, **kwargs)

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.owner, ModuleType):
            return pkgutil.resolve_name, (f"{self.owner.__name__}:{self.name}",)
        return getattr, (self.owner, self.name)


class Patches:
    """A set of replaced attributes of objects, classes or modules. A copy of the set is empty."""

    def __init__(self) -> None:
        self._made: list[_Patch] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Patches, ()

    def add(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Sends calls to `around(original, *args, **kwargs)`.

        A method that this version of the framework lacks is passed over: its time stays unlabelled.
        """
        if callable(getattr(owner, name, None)):
            patch = _Patch(owner, name, around)
            self._made.append(patch)
            _assign(owner, name, patch)

    def undo(self) -> None:
        """Puts the originals back. What somebody else has set since stays as they set it."""
        while self._made:
            patch = self._made.pop()
            patch.around = None  # Whoever has wrapped or kept it now gets the original's behaviour.
            if vars(patch.owner).get(patch.name) is patch:
                _assign(patch.owner, patch.name, patch.before)


def _assign(owner: object, name: str, value: object) -> None:
    """Sets an attribute, or removes it, unseen by frameworks that track what is assigned."""
    if isinstance(owner, type):
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    elif value is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value
