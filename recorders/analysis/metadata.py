"""Reads a run's metadata as flat keys and plain text."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any


def flatten(metadata: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is set, with a dotted key such as `mesh.dp` if it is nested."""
    for key, value in metadata.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def lookup(metadata: Mapping[str, Any], key: str) -> Any:
    """Return the value or the whole mapping under a key that may be dotted, or None."""
    if key in metadata:
        return metadata[key]
    for name, value in metadata.items():
        if isinstance(value, Mapping) and key.startswith(f"{name}."):
            found = lookup(value, key.removeprefix(f"{name}."))
            if found is not None:
                return found
    return None


def value_text(value: object) -> str:
    """Return a string as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, sort_keys=True, default=str)
