"""Turns what people type into the type that a config key or a recorder's option is declared with.

A value may be a secret, so no message shows text unless the caller asks for it.
"""

from __future__ import annotations

import enum
import math
import numbers
import os
import re
import types
from collections import abc
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from recorders._text import printable
from recorders.config.size_limits import check_bounds, is_list, too_deep
from recorders.errors import ConfigError

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTH |= dict.fromkeys(("false", "no", "off", "0"), False)
_NOTHING = ("", "none", "null")
_COLLECTIONS: dict[Any, type] = {
    **dict.fromkeys((list, abc.Sequence, abc.Iterable, abc.Collection), list),
    tuple: tuple,
    set: set,
    frozenset: frozenset,
}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
#: Too short for a token, and not a `key=value` that a missing comma joined on.
_SHORT_WORD = re.compile(r"""[\w .,%$"'+-]{0,12}""")
_WORDS = {str: "text", int: "an integer", float: "a number", bool: "true or false"}


class WrongTypeError(ConfigError, TypeError):
    """A value cannot be read as the type of its key or option."""


class WrittenFloat(float):
    """A number from a file that remembers its spelling, so that `run: 1.10` is not run 1.1."""

    text: str

    @classmethod
    def of(cls, text: str) -> WrittenFloat:
        number = cls(text)
        number.text = text
        return number


def convert(value: Any, annotation: Any, name: str, *, show: bool = False) -> Any:
    """Returns the value as the annotated type; a type unknown here takes any value as it is.

    Raises:
        WrongTypeError: Names `name`, the type wanted and the type given. With `show`, it also
            quotes a short word that was given for a number, a truth value or a choice.
    """
    try:
        return _convert(value, annotation, name)
    except ConfigError:
        raise
    except (TypeError, ValueError, OverflowError):
        raise WrongTypeError(
            f"{printable(name)} must be {describe(annotation)}, "
            f"but it is {_given(value, show and _is_plain(annotation))}. Correct the value."
        ) from None


def _given(value: Any, show: bool) -> str:
    if isinstance(value, str):
        harmless = show and _SHORT_WORD.fullmatch(value)
        return repr(value) if harmless else "text that does not read as one"
    if isinstance(value, float) and math.isnan(value):
        return "NaN"
    if isinstance(value, bool | float):
        return f"the {'bool' if isinstance(value, bool) else 'float'} {value}"
    return "None" if value is None else f"of type {type(value).__name__}"


def _is_plain(annotation: Any) -> bool:
    """Whether this type is a number, a truth value or a choice, which no secret is."""
    kind, arguments = _split(annotation)
    if kind is Union:
        return all(map(_is_plain, arguments))
    return kind in (int, float, bool, Literal, type(None))


def describe(annotation: Any) -> str:
    """What to write for a value of this type, in words."""
    kind, arguments = _split(annotation)
    if kind is Union:
        return " or ".join(dict.fromkeys(describe(a) for a in arguments if a is not type(None)))
    if kind is Literal:
        return "one of " + ", ".join(str(choice) for choice in arguments)
    if kind in _COLLECTIONS:
        return "a list"
    if kind in _MAPPINGS:
        return "a mapping (JSON, or key=value pairs)"
    if _is_subclass(kind, enum.Enum):
        return "one of " + ", ".join(member.name.lower() for member in kind)
    return "a path" if _is_subclass(kind, os.PathLike) else _WORDS.get(kind, "any value")


def _split(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if kind is Annotated:
        return _split(arguments[0])
    return Union if kind is types.UnionType else kind, arguments


def _is_subclass(kind: Any, parent: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, parent)


def _convert(value: Any, annotation: Any, name: str) -> Any:
    kind, arguments = _split(annotation)
    if kind is Union:
        return _first_that_fits(value, arguments, name)
    if kind is Literal:
        return _choose(value, [(choice, choice) for choice in arguments])
    if kind in _WORDS:
        return _scalar(value, kind)
    if kind in _COLLECTIONS:
        items = _items(value, name)
        fixed = kind is tuple and arguments and ... not in arguments
        wanted = arguments if fixed else (arguments[:1] or (Any,)) * len(items)
        return _COLLECTIONS[kind](
            convert(item, item_type, f"Item {index} of {name}")
            for index, (item, item_type) in enumerate(zip(items, wanted, strict=True), 1)
        )
    if kind in _MAPPINGS:
        key_type, item_type = arguments or (Any, Any)
        return {
            convert(key, key_type, f"A key of {name}"): convert(item, item_type, f"{name}.{key}")
            for key, item in _pairs(value, name).items()
        }
    if _is_subclass(kind, enum.Enum):
        spellings = [(word, member) for member in kind for word in (member.value, member.name)]
        return value if isinstance(value, kind) else _choose(value, spellings)
    if _is_subclass(kind, os.PathLike):
        from pathlib import Path

        return Path(os.path.expanduser(_scalar(value, str)))
    return value


def _first_that_fits(value: Any, choices: tuple[Any, ...], name: str) -> Any:
    if type(None) in choices:
        # Where text is allowed, "none" may be meant as text.
        nothing = ("",) if str in choices else _NOTHING
        if value is None or (isinstance(value, str) and value.strip().lower() in nothing):
            return None
        choices = tuple(choice for choice in choices if choice is not type(None))
    if len(choices) == 1:
        return _convert(value, choices[0], name)
    if type(value) in choices and not isinstance(value, str):
        return value
    if isinstance(value, str) and str in choices and not value.lstrip().startswith(("{", "[")):
        choices = tuple(c for c in choices if _split(c)[0] not in (*_COLLECTIONS, *_MAPPINGS))
    # Nearly anything reads as text, so text is tried last.
    for choice in sorted(choices, key=lambda choice: choice is str):
        try:
            return _convert(value, choice, name)
        except (TypeError, ValueError, OverflowError):
            continue
    raise TypeError


def _choose(value: Any, spellings: list[tuple[Any, Any]]) -> Any:
    exact = [m for word, m in spellings if type(word) is type(value) and word == value]
    loose = [m for word, m in spellings if str(word).lower() == str(value).strip().lower()]
    if not exact and not loose:
        raise ValueError
    return (exact or loose)[0]


def _scalar(value: Any, kind: type) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if kind is bool:
        return _choose(str(value), list(_TRUTH.items()))
    if isinstance(value, bool):
        raise TypeError
    if kind is str:
        if isinstance(value, WrittenFloat):
            return value.text
        return str(value) if isinstance(value, numbers.Integral) else str.strip(os.fspath(value))
    if not isinstance(value, str | numbers.Real):
        raise TypeError
    number = float(value)
    if math.isnan(number) or (kind is int and not number.is_integer()):
        raise ValueError
    try:
        return kind(value)
    except ValueError:
        return int(number)  # Written as "8.0" or "1e3".


def _items(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):
        if value.lstrip().startswith("["):
            return list(parse_json(value, name))
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, numbers.Real):
        return [value]
    if is_list(value) or isinstance(value, abc.Set):
        return list(value)
    raise TypeError


def _pairs(value: Any, name: str) -> dict[Any, Any]:
    if isinstance(value, str):
        is_json = value.lstrip().startswith(("{", "["))
        value = parse_json(value, name) if is_json else _split_pairs(value)
    if hasattr(value, "items"):
        return {k.strip() if isinstance(k, str) else k: item for k, item in value.items()}
    if not is_list(value):
        raise TypeError
    pairs: dict[Any, Any] = {}
    for index, item in enumerate(value, 1):
        if isinstance(item, abc.Mapping):  # YAML's `- key: value`.
            pairs.update(item)
            continue
        key, equals, text = item.partition("=") if isinstance(item, str) else ("", "", "")
        if not equals or not re.fullmatch(r"[^:?]+", key.strip()):
            raise WrongTypeError(
                f"Item {index} of {printable(name)} is not key=value. "
                "Write a mapping, JSON, or pairs such as a=1,b=2."
            )
        pairs[key.strip()] = text.strip()
    return pairs


def _split_pairs(text: str) -> list[str]:
    """Cuts at each comma that is outside brackets and has a `key=` after it."""
    pairs: list[list[str]] = []
    depth = 0
    for piece in text.strip(", \t\r\n").split(","):
        if not pairs or (depth <= 0 and re.match(r"\s*[\w./-]+\s*=", piece)):
            pairs.append([])
            depth = 0
        pairs[-1].append(piece)
        depth += sum(map(piece.count, "[{")) - sum(map(piece.count, "]}"))
    return [",".join(pieces) for pieces in pairs if any(pieces)]


def unique_keys(pairs: abc.Iterable[tuple[Any, Any]], what: str) -> dict[Any, Any]:
    """Makes a dict, and raises `ConfigError` rather than let one of two equal keys win."""
    result = {}
    for key, value in pairs:
        if key in result:
            raise ConfigError(f"{printable(what)} has the key {key!r} twice. Remove one.")
        result[key] = value
    return result


def parse_json(text: str, what: str) -> Any:
    """Reads JSON within the bounds on configuration, or raises `ConfigError`."""
    import json

    what = printable(what)
    check_bounds(text, what)
    try:
        value = json.loads(
            text.strip(),
            parse_float=WrittenFloat.of,
            object_pairs_hook=lambda pairs: unique_keys(pairs, what),
        )
    except RecursionError:
        raise too_deep(what) from None
    except ConfigError:
        raise
    except ValueError as error:
        raise WrongTypeError(
            f"{what} is not valid JSON: {error}. "
            "JSON has double quotes, no comments and no comma after the last item."
        ) from None
    check_bounds(value, what)
    return value
