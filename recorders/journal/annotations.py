"""Checks stored values against the annotations of the classes that they are read into.

A field that is added to such a class is therefore read and checked with no change here. A report
checks thousands of states, so each annotation is compiled into one expression, once.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import types
import typing
from array import array
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from recorders.config.size_limits import MAX_DEPTH

_Check = Callable[[Any], bool]
_Convert = Callable[[Any], Any]
_T = TypeVar("_T")
#: Products of a few numbers below these bounds stay finite.
_MAX_FLOAT = 1e60
_MAX_AMOUNT = 1e30
_UNIONS = (typing.Union, types.UnionType)
_INTEGERS = frozenset((int,))
_INTEGER_LIMIT = 2**63
_CONTAINERS = (dict, list)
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
    record: _T = _built(kind, data)
    if not matches(record, kind, amounts=True):
        hints = _type_hints(kind).items()  # type: ignore[arg-type]
        bad = (n for n, hint in hints if not matches(getattr(record, n), hint, amounts=True))
        raise ValueError(f"bad {next(bad)}")
    return record


def _built(kind: Any, data: object) -> Any:
    if not isinstance(data, dict):
        raise ValueError("not an object")
    values = {name: data[name] for name in _type_hints(kind) if name in data}
    for name, convert in _converters(kind):
        if name in values:
            values[name] = convert(values[name])
    try:
        return kind(**values)
    except TypeError:
        raise ValueError("a field is missing") from None


@functools.cache
def _converters(kind: Any) -> list[tuple[str, _Convert]]:
    converters = ((name, _converter(hint)) for name, hint in _type_hints(kind).items())
    return [(name, convert) for name, convert in converters if convert]


def _converter(annotation: Any) -> _Convert | None:
    """Returns what turns JSON's objects into dataclasses and arrays into tuples, if that is due."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return functools.partial(_built, annotation)
    if origin in _UNIONS and (inner := _converter(arguments[0])):
        return lambda value: None if value is None else inner(value)
    if origin is tuple:
        each = (_converter(arguments[0]) if ... in arguments else None) or (lambda item: item)
        return lambda value: tuple(map(each, value)) if isinstance(value, list) else value
    return None


@functools.cache
def _check_for(annotation: Any, amounts: bool) -> _Check:
    """Compiles a check. Its source is made of our own annotations, never of what was read."""
    writer = _ExpressionWriter(amounts=amounts)
    test = writer.test_of_record if _is_record(annotation) else writer.test
    check: _Check = eval(f"lambda value: {test('value', annotation)}", writer.constants)
    return check


def _is_record(annotation: Any) -> bool:
    return dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields")


class _ExpressionWriter:
    """Writes Python expressions that are true if a value has a type."""

    def __init__(self, *, amounts: bool) -> None:
        self._amounts = amounts
        self._serials = itertools.count()
        #: What the expressions refer to, by name.
        self.constants: dict[str, Any] = {}

    def test(self, value: str, annotation: Any) -> str:
        """Returns the expression for a value, which is given as an expression too."""
        origin = typing.get_origin(annotation)
        arguments = typing.get_args(annotation)
        if origin is None:
            return self._test_of_class(value, annotation)
        if origin is typing.Literal:
            return f"{value} in {self._constant(arguments)}"
        if origin in _UNIONS:
            return f"({' or '.join(self.test(value, argument) for argument in arguments)})"
        if issubclass(origin, Mapping):
            keys = self._test_of_each(value, arguments[0])
            values = self._test_of_each(f"{value}.values()", arguments[1])
            return f"(isinstance({value}, dict) and (not {value} or {keys} and {values}))"
        is_sequence = f"isinstance({value}, {self._constant((list, tuple, array))})"
        if origin is tuple and ... not in arguments:
            items = (self.test(f"{value}[{place}]", item) for place, item in enumerate(arguments))
            return f"({is_sequence} and len({value}) == {len(arguments)} and {' and '.join(items)})"
        return f"({is_sequence} and (not {value} or {self._test_of_each(value, arguments[0])}))"

    def test_of_record(self, value: str, kind: Any) -> str:
        """Returns the expression for a dataclass or a named tuple, with all its fields."""
        fields = (self.test(f"{value}.{name}", hint) for name, hint in _type_hints(kind).items())
        return f"type({value}) is {self._constant(kind)} and {' and '.join(fields)}"

    def _test_of_each(self, values: str, annotation: Any) -> str:
        if annotation is int:
            return f"{self._constant(_are_integers)}({values})"
        item = f"item_{next(self._serials)}"
        return f"all({self.test(item, annotation)} for {item} in {values})"

    def _test_of_class(self, value: str, kind: Any) -> str:
        if kind is Any:
            return f"{self._constant(_is_shallow)}({value})"
        if kind is int:
            return f"(type({value}) is int and {-_INTEGER_LIMIT} <= {value} < {_INTEGER_LIMIT})"
        if kind is float:
            bounds = f"-{_MAX_FLOAT} < {value} < {_MAX_FLOAT}"
            if self._amounts:
                bounds = f"0 <= {value} < {_MAX_AMOUNT}"
            return f"(type({value}) in (int, float) and {bounds})"
        if _is_record(kind):
            return f"{self._constant(_check_for(kind, self._amounts))}({value})"
        return f"isinstance({value}, {self._constant(kind)})"

    def _constant(self, value: object) -> str:
        name = f"constant_{next(self._serials)}"
        self.constants[name] = value
        return name


def _are_integers(values: Collection[Any]) -> bool:
    """Checks one or more values without a call for each. Most of a stored state is such lists."""
    if type(values) is array:
        return values.typecode == "q"
    if not _INTEGERS.issuperset(map(type, values)):
        return False
    return bool(min(values) >= -_INTEGER_LIMIT and max(values) < _INTEGER_LIMIT)


def _is_shallow(value: Any, levels: int = MAX_DEPTH + 2) -> bool:
    if not isinstance(value, _CONTAINERS):
        return True
    items = value.values() if isinstance(value, dict) else value
    nested = [item for item in items if isinstance(item, _CONTAINERS)]
    return levels > 0 and all(_is_shallow(item, levels - 1) for item in nested)
