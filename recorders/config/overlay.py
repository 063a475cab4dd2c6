"""Lays one JSON-like value over another, by TorchX's rules.

The markers are plain data, so they mean the same in Python, in a file and in the environment.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

from recorders._text import printable
from recorders.config.size_limits import check_bounds, is_list
from recorders.errors import ConfigError

#: As a key's value in an overlay: removes the key.
DELETE: Final = "$delete"
REPLACE: Final = "$replace"


class OverlayError(ConfigError, TypeError):
    """A value in an overlay does not have the type of the one it replaces."""


def replace(value: Any) -> dict[str, Any]:
    """Marks a value that takes the old one's place whole, whatever the types."""
    return {REPLACE: value}


def apply_overlay(base: Any, overlay: Any, path: str = "") -> Any:
    """Returns `base` with `overlay` laid over it. The result shares no container with either.

    Dicts are upserted, recursively; lists are appended; anything else is replaced. An int may
    stand for a float. None may be replaced by anything, and may replace a primitive. `path` is
    put in front of the dotted paths in messages.

    Raises:
        OverlayError: A value's type differs from that of the one it replaces.
        ConfigError: Either argument has a cycle, is over 64 deep or is over 1 MiB.
    """
    check_bounds(base, "The overlay's base")
    check_bounds(overlay, "The overlay")
    return _apply(_copy(base), overlay, path)


def is_delete(value: Any) -> bool:
    """Whether the value is the delete marker."""
    return isinstance(value, str) and value == DELETE


def is_replace(value: Any) -> bool:
    """Whether the value is a replace marker and nothing else."""
    return isinstance(value, Mapping) and list(value) == [REPLACE]


def _apply(base: Any, overlay: Any, path: str) -> Any:
    """Like `apply_overlay`, but free to change `base`."""
    if is_replace(overlay):
        return _copy(overlay[REPLACE])
    old, new = _kind(base), _kind(overlay)
    where = printable(path) or "the top level"
    if new == "dict" and old in ("dict", "None"):
        if REPLACE in overlay:
            raise OverlayError(f"At {where}, {REPLACE!r} has other keys beside it. Move them in.")
        merged = base or {}
        for key, value in overlay.items():
            if is_delete(value):
                merged.pop(key, None)
            else:
                merged[key] = _apply(merged.get(key), value, f"{path}.{key}" if path else str(key))
        return merged
    if old == new == "list":
        return base + _copy(overlay)
    if (old, new) == ("float", "int") and overlay.bit_length() < 1024:
        return float(overlay)
    if old in (new, "None") or (new == "None" and old not in ("dict", "list")):
        return _copy(overlay)
    raise OverlayError(
        f"The overlay has type {new} at {where}, where the value it replaces has type {old}. "
        f'Give a value of type {old}, or write {{"{REPLACE}": VALUE}} to change the type.'
    )


def _kind(value: Any) -> str:
    if isinstance(value, Mapping):
        return "dict"
    if is_list(value):
        return "list"
    for primitive in (bool, int, float, str):
        if isinstance(value, primitive):
            return primitive.__name__
    return "None" if value is None else type(value).__name__


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if is_list(value) else value
