"""Times a method of one object, where its framework offers no callback."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class _Patch:
    """Stands in for a bound method. A copy or a pickle of its owner gets the plain method."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._original = getattr(owner, name)
        functools.update_wrapper(self, self._original, updated=())
        self._place = (owner, name)
        self._around = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._place


class Patches:
    """A set of replaced methods. Classes are never changed. A copy of the set is empty."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str, _Patch, object]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Patches, ()

    def add(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Sends calls to `around(original, *args, **kwargs)`.

        A method that this version of the framework lacks is passed over: its time stays unlabelled.
        """
        if callable(getattr(owner, name, None)):
            patch = _Patch(owner, name, around)
            self._made.append((owner, name, patch, vars(owner).get(name, _ABSENT)))
            # Straight into the dictionary: frameworks track what is assigned to their objects.
            vars(owner)[name] = patch

    def undo(self) -> None:
        """Puts the methods back, except one that somebody else has replaced since."""
        while self._made:
            owner, name, patch, before = self._made.pop()
            if vars(owner).get(name) is not patch:
                continue
            if before is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = before
