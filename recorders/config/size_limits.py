"""How large and how deep a piece of configuration may be."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from recorders.errors import ConfigError

MAX_DEPTH = 64
MAX_BYTES = 1 << 20


def too_deep(what: str) -> ConfigError:
    return ConfigError(f"{what} is nested more than {MAX_DEPTH} deep. Flatten it.")


def too_large(what: str) -> ConfigError:
    return ConfigError(
        f"{what} is over 1 MiB, counting a repeated part (a YAML alias) each time it is used. "
        "Keep bulky data in a file of its own, and give its path."
    )


def cyclic(what: str) -> ConfigError:
    return ConfigError(f"{what} contains itself. Remove the cycle.")


def is_list(value: Any) -> bool:
    """Whether the value is a list, a tuple or a config library's like of them."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def check_bounds(value: Any, what: str) -> None:
    """Raises `ConfigError` for a cycle, nesting over 64 deep, or over about 1 MiB as JSON.

    A shared part is walked once, so a billion laughs take no longer than their source text.
    """
    # Each container is held here, so that its id cannot be reused. No measure yet: still open.
    seen: dict[int, tuple[Any, tuple[int, int] | None]] = {}

    def measure(part: Any, depth: int) -> tuple[int, int]:
        """The part's bytes and height."""
        if isinstance(part, str):
            return len(part.encode(errors="replace")) + 2, 0
        if isinstance(part, bytes):
            return len(part), 0
        if not isinstance(part, Mapping) and not is_list(part):
            return 1, 0
        if id(part) in seen:
            known = seen[id(part)][1]
            if known is None:
                raise cyclic(what)
            if depth + known[1] > MAX_DEPTH:
                raise too_deep(what)
            return known
        if depth == MAX_DEPTH:
            raise too_deep(what)
        seen[id(part)] = part, None
        size, height = 1, 1
        for item in chain.from_iterable(part.items()) if isinstance(part, Mapping) else part:
            item_size, item_height = measure(item, depth + 1)
            size, height = size + item_size + 1, max(height, item_height + 1)
            if size > MAX_BYTES:
                raise too_large(what)
        seen[id(part)] = part, (size, height)
        return size, height

    if measure(value, 0)[0] > MAX_BYTES:
        raise too_large(what)
