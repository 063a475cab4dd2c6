"""A `dataclass` for the internal classes that every job imports as it starts.

The standard decorator compiles up to six methods for each class, which was a fifth of our start-up.
This one gives classes ready-made methods. They are real dataclasses, but an instance takes a few
microseconds longer to make, and `inspect.signature` does not show the fields. So keep the standard
decorator for public classes, and for those that are made for each event.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import MISSING
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

__all__ = ["light_dataclass"]


def _light_dataclass(
    *, frozen: bool = False, kw_only: bool = False, slots: bool = False
) -> Callable[[type], type]:
    """Returns a class decorator. A class may not be both `frozen` and have `slots`."""
    assert not (frozen and slots), "copying it would need methods that are not here"

    def decorate(declared: type) -> type:
        cls: Any = dataclasses.dataclass(
            init=False, repr=False, eq=False, kw_only=kw_only, slots=slots
        )(declared)
        fields = dataclasses.fields(cls)
        key = attrgetter(*(field.name for field in fields if field.compare))

        def equals(self: object, other: object) -> Any:
            return key(self) == key(other) if type(other) is type(self) else NotImplemented

        cls.__init__ = _initializer(fields)
        cls.__repr__ = _repr
        cls.__eq__ = equals
        cls.__hash__ = (lambda self: hash(key(self))) if frozen else None
        if frozen:
            cls.__setattr__ = _refuse_change
            cls.__delattr__ = _refuse_change
        result: type = cls
        return result

    return decorate


def _initializer(fields: tuple[dataclasses.Field[Any], ...]) -> Callable[..., None]:
    names = dict.fromkeys(field.name for field in fields)
    positional = [field.name for field in fields if not field.kw_only]
    defaults = {field.name: field.default for field in fields if field.default is not MISSING}
    factories: dict[str, Any] = {
        field.name: field.default_factory
        for field in fields
        if field.default_factory is not MISSING
    }
    assign = object.__setattr__

    def initialize(self: object, /, *args: object, **keywords: object) -> None:
        given = dict(zip(positional, args, strict=False), **keywords)
        if len(given) != len(args) + len(keywords):
            raise TypeError(f"{type(self).__name__}() got too many arguments, or one twice")
        values = defaults | given
        for name, factory in factories.items():
            if name not in values:
                values[name] = factory()
        if values.keys() != names.keys():
            wrong = sorted(values.keys() ^ names.keys())
            raise TypeError(f"{type(self).__name__}() lacks or does not take the arguments {wrong}")
        for name in names:
            assign(self, name, values[name])

    return initialize


def _repr(self: Any) -> str:
    shown = (field.name for field in dataclasses.fields(self) if field.repr)
    arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
    return f"{type(self).__qualname__}({arguments})"


def _refuse_change(self: object, name: str, value: object = None) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"cannot change the field {name!r}")


if TYPE_CHECKING:
    from dataclasses import dataclass as light_dataclass
else:
    light_dataclass = _light_dataclass
