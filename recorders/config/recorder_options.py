"""A plugin's options: read from its constructor, and filled from its key in the config."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_type_hints

from recorders._text import did_you_mean, printable
from recorders.config.convert import convert, describe
from recorders.config.secrets import is_secret
from recorders.errors import ConfigError

REQUIRED: Any = inspect.Parameter.empty


class UnknownOptionError(ConfigError):
    """`recorder_spec` or `sampler_spec` has a key that no selected plugin takes."""


class Option(NamedTuple):
    """One keyword argument of a plugin's constructor."""

    annotation: Any
    default: Any


def options_of(cls: type[Any]) -> dict[str, Option]:
    """The class's named options."""
    return {
        name: Option(_annotation(cls, parameter), parameter.default)
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    }


def _annotation(cls: type[Any], parameter: inspect.Parameter) -> Any:
    if parameter.annotation is not REQUIRED:
        # One at a time, so that a name imported only for type checkers spoils only its option.
        holder = types.SimpleNamespace(__annotations__={"option": parameter.annotation})
        scope = getattr(inspect.unwrap(cls.__init__), "__globals__", {})
        try:
            return get_type_hints(holder, scope)["option"]
        except Exception:
            pass
    return type(parameter.default) if type(parameter.default) in (str, int, float, bool) else Any


def _takes_any(cls: type[Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(cls).parameters.values())


def assign_options(
    classes: Mapping[str, type[Any]],
    spec: Mapping[str, Any],
    exists: Callable[[str], bool],
    noun: str,
) -> dict[str, dict[str, Any]]:
    """Returns each selected plugin's keyword arguments, converted.

    Options addressed to a plugin that exists but is not selected are left out, so that one
    config serves any selection. `noun` is the kind of plugin, for messages.
    """
    options = {name: options_of(cls) for name, cls in classes.items()}
    given: dict[str, dict[str, Any]] = {name: {} for name in classes}
    for key, value in spec.items():
        name, dot, option = key.partition(".")
        if not dot:
            option = key
            takers = [n for n in classes if key in options[n]]
            takers = takers or [n for n, cls in classes.items() if _takes_any(cls)]
            if not takers and isinstance(value, Mapping) and exists(key):
                continue
        elif name in classes:
            takers = [name] if option in options[name] or _takes_any(classes[name]) else []
        elif exists(name):
            continue
        else:
            takers = []
        if not takers:
            offered = {name: options[name]} if dot and name in classes else options
            raise _unknown(key, offered, noun)
        if len(takers) > 1:
            choices = " or ".join(f"{taker}.{printable(key)}" for taker in takers)
            raise ConfigError(
                f"The option {key!r} in {noun}_spec fits several {noun}s. Write {choices}."
            )
        given[takers[0]][option] = value
    return {name: _arguments(name, options[name], given[name], noun) for name in classes}


def _unknown(
    key: str, options: Mapping[str, Mapping[str, Option]], noun: str
) -> UnknownOptionError:
    known = [f"{name}.{o}" if "." in key else o for name, some in options.items() for o in some]
    takes = "; ".join(f"{name} takes {', '.join(some) or 'none'}" for name, some in options.items())
    return UnknownOptionError(
        f"Unknown option {key[:80]!r} in {noun}_spec.{did_you_mean(key, known)} Options: {takes}."
    )


def _arguments(
    name: str, options: Mapping[str, Option], given: dict[str, Any], noun: str
) -> dict[str, Any]:
    for key, option in options.items():
        if key in given:
            show = not is_secret(key, given[key])
            given[key] = convert(
                given[key], option.annotation, f"The option {name}.{key}", show=show
            )
        elif option.default is REQUIRED:
            raise ConfigError(
                f"The {noun} {name!r} needs the option {key!r} ({describe(option.annotation)}). "
                f"Add {name}.{key}=VALUE to {noun}_spec."
            )
    return given
