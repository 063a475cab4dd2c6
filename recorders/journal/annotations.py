"""Checks stored values against the annotations of the classes that they are read into.

A field that is added to such a class is therefore read and checked with no change here.
"""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from recorders.config.size_limits import MAX_DEPTH

_Check = Callable[[Any], bool]
_T = TypeVar("_T")
#: Products of a few numbers below these bounds stay finite.
_MAX_FLOAT = 1e60
_MAX_AMOUNT = 1e30
_UNIONS = (typing.Union, types.UnionType)
_type_hints = functools.cache(typing.get_type_hints)


def matches(value: object, annotation: Any, *, amounts: bool = False) -> bool:
    """Says whether a value has that type. A list may stand for a tuple, as it does in JSON.

    Args:
        value: What was read.
        annotation: A type. The fields of dataclasses and named tuples are checked too.
        amounts: Whether every `float` is a setting or a length, and so cannot be negative.
    """
    return _check_for(annotation, amounts)(value)


def from_json(kind: type[_T], data: object) -> _T:
    """Builds a dataclass whose floats are amounts from a JSON object, skipping unknown keys.

    Raises ValueError, naming the field, if one is missing or has the wrong type.
    """
    if not isinstance(data, dict):
        raise ValueError("not an object")
    values = {}
    for name, annotation in _type_hints(kind).items():  # type: ignore[arg-type]
        if name in data:
            values[name] = _converted(data[name], annotation)
            if not matches(values[name], annotation, amounts=True):
                raise ValueError(f"bad {name}")
    try:
        return kind(**values)
    except TypeError:
        raise ValueError("a field is missing") from None


def _converted(value: Any, annotation: Any) -> Any:
    """Turns JSON's objects into dataclasses and its arrays into tuples, where those are due."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in _UNIONS and value is not None:
        return _converted(value, arguments[0])
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return from_json(annotation, value)
    if origin is tuple and isinstance(value, list):
        if ... in arguments:
            return tuple(_converted(item, arguments[0]) for item in value)
        return tuple(value)
    return value


@functools.cache
def _check_for(annotation: Any, amounts: bool) -> _Check:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is None:
        return _check_for_class(annotation, amounts)
    if origin is typing.Literal:
        return lambda value: value in arguments
    checks = [_check_for(argument, amounts) for argument in arguments if argument is not ...]
    if origin in _UNIONS:
        return lambda value: any(check(value) for check in checks)
    if issubclass(origin, Mapping):
        return functools.partial(_is_mapping_of, *checks)
    if origin is tuple and ... not in arguments:
        return functools.partial(_is_tuple_of, checks)
    return functools.partial(_is_sequence_of, checks[0])


def _check_for_class(kind: Any, amounts: bool) -> _Check:
    if kind is Any:
        return _is_shallow
    if kind is int:
        return lambda value: type(value) is int and -(2**63) <= value < 2**63
    if kind is float and amounts:
        return lambda value: type(value) in (int, float) and 0 <= value < _MAX_AMOUNT
    if kind is float:
        return lambda value: type(value) in (int, float) and abs(value) < _MAX_FLOAT
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        checks = {name: _check_for(hint, amounts) for name, hint in _type_hints(kind).items()}
        return functools.partial(_is_record_of, kind, checks)
    return lambda value: isinstance(value, kind)


def _is_shallow(value: Any, levels: int = MAX_DEPTH + 2) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(item, levels - 1) for item in items)


def _is_record_of(kind: Any, checks: Mapping[str, _Check], value: Any) -> bool:
    if type(value) is not kind:
        return False
    return all(check(getattr(value, name)) for name, check in checks.items())


def _is_mapping_of(check_key: _Check, check_value: _Check, value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return all(map(check_key, value)) and all(map(check_value, value.values()))


def _is_tuple_of(checks: list[_Check], value: Any) -> bool:
    if not isinstance(value, list | tuple) or len(value) != len(checks):
        return False
    return all(check(item) for check, item in zip(checks, value, strict=True))


def _is_sequence_of(check: _Check, value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(check, value))
