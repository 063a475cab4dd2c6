"""Turns results into JSON and back, with their types. Nothing that is read can run code."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import json
from collections.abc import Mapping
from typing import Any

#: Only the dataclasses of these modules are ever built from a file.
_RECORD_MODULES = frozenset(
    {
        "recorders.analysis.fleet.facts",
        "recorders.analysis.step_profile",
        "recorders.job.model",
        "recorders.runs.cache.conditions",
        "recorders.runs.scheduler_facts",
        "recorders.summary.findings",
        "recorders.summary.run",
    }
)


def encode(value: object) -> bytes:
    """Return one line of JSON. Raises TypeError for a value that would not come back the same."""
    return json.dumps(_plain(value), separators=(",", ":")).encode()


def decode(data: bytes) -> Any:
    """Return the value that `encode` was given. Raises ValueError for anything else."""
    try:
        return json.loads(data, object_hook=_typed)
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"not an encoded value: {error}") from error


def _plain(value: Any) -> Any:
    """Return JSON values, in which an object has one key that names the type of its items."""
    kind = type(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if kind is list:
        return list(map(_plain, value))
    if kind is tuple:
        return {"tuple": list(map(_plain, value))}
    if isinstance(value, Mapping):
        return {"dict": [_plain(part) for item in value.items() for part in item]}
    if dataclasses.is_dataclass(kind) and kind.__module__ in _RECORD_MODULES:
        name = f"{kind.__module__}:{kind.__name__}"
        return {name: [_plain(getattr(value, field)) for field in _record_class(name)[1]]}
    raise TypeError(f"{kind.__name__} cannot be encoded")


def _typed(tagged: dict[str, list[Any]]) -> Any:
    ((name, items),) = tagged.items()
    if name == "tuple":
        return tuple(items)
    if name == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    record, fields = _record_class(name)
    return record(**dict(zip(fields, items, strict=True)))


@functools.cache
def _record_class(name: str) -> tuple[Any, list[str]]:
    """Return the dataclass of that name, and the names of its fields."""
    module, _, class_name = name.partition(":")
    if module not in _RECORD_MODULES:
        raise ValueError(f"{name} is not a result")
    record = getattr(importlib.import_module(module), class_name)
    if record.__module__ != module:
        raise ValueError(f"{name} is not a result")
    return record, [field.name for field in dataclasses.fields(record)]
