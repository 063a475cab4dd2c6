"""Replaces methods of single objects, and puts them back. Classes are never touched."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    """The replacements that one hook has made."""

    def __init__(self) -> None:
        self._made: list[tuple[dict[str, Any], str, Any, Any]] = []

    def add(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Makes `target.name(...)` call `wrapper(original, ...)`, if there is such a method."""
        original = getattr(target, name, None)
        if original is None:
            return

        @functools.wraps(original, updated=())
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        # Straight into the dictionary: frameworks track what is assigned to their objects.
        attributes = vars(target)
        self._made.append((attributes, name, attributes.get(name, _ABSENT), replacement))
        attributes[name] = replacement

    def undo(self) -> None:
        """Puts back every original, except where something else has since taken the place."""
        while self._made:
            attributes, name, previous, replacement = self._made.pop()
            if attributes.get(name) is not replacement:
                continue
            if previous is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = previous
