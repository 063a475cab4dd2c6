"""Finds the recorders that `recorder_type` names, and builds them from `recorder_spec`."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from recorders._moved import MOVED_MODULES
from recorders._text import did_you_mean, printable
from recorders._threads.private_random import isolate_sdk_random
from recorders.base import Recorder
from recorders.config.recorder_names import BUILT_IN, recorder_name
from recorders.config.recorder_options import assign_options
from recorders.config.schema import Config
from recorders.config.secrets import mask
from recorders.errors import ConfigError, RecordersError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

__all__ = ["register_recorder"]

_Class = TypeVar("_Class", bound=type[Recorder])
_registered: dict[str, type[Recorder]] = {}


class UnknownRecorderError(ConfigError):
    """`recorder_type` names a recorder that does not exist."""


class MissingExtraError(ConfigError):
    """A built-in recorder's SDK is not installed."""


class PluginImportError(ConfigError):
    """The module that should hold a recorder cannot be imported."""


def register_recorder(name: str) -> Callable[[_Class], _Class]:
    """A class decorator that makes a `Recorder` selectable as `name`.

    Raises:
        ConfigError: The name is malformed or another class has it, or the class is no `Recorder`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise ConfigError(
            f"{name!r} cannot be a recorder's name. Use letters, digits, _ and -, "
            'as in @register_recorder("mine").'
        )

    def register(cls: _Class) -> _Class:
        if not (isinstance(cls, type) and issubclass(cls, Recorder)):
            raise ConfigError(f"The recorder {name!r} must be a subclass of recorders.Recorder.")
        # The same class may come again: a module is reloaded, a notebook's cell is run twice.
        holder = _registered.get(name, cls)
        owner = BUILT_IN[name][0] if name in BUILT_IN else holder.__module__
        modules = {owner, cls.__module__} - {"__main__", "__mp_main__"}
        if name in BUILT_IN:
            taken = cls.__module__ != owner
        else:
            taken = len(modules) > 1 or holder.__qualname__ != cls.__qualname__
        if taken:
            raise ConfigError(
                f"The recorder name {name!r} is taken by a class in {owner}. "
                f"Register {cls.__qualname__} under another name."
            )
        _registered[name] = cls
        return cls

    return register


def create_recorders(config: Config) -> dict[str, Recorder]:
    """Builds the selected recorders, by registered name. No vendor's SDK is imported.

    Raises:
        ConfigError: A subclass of its own for an unknown recorder, a missing extra, a plugin that
            fails to import, an unknown option and a value of the wrong type.
    """
    classes = {recorder_name(item): find_recorder(item) for item in config.recorder_type}
    if not classes:
        if loose := [key for key in config.recorder_spec if "." not in key]:
            logging.getLogger("recorders").warning(
                "recorder_spec sets %r, but no recorder_type is set: only the journal is written.",
                loose[0],
            )
        return {}
    for name in classes:
        check_extra(name)
    recorders = {}
    for name, arguments in assign_options(classes, config.recorder_spec, _exists).items():
        try:
            recorders[name] = classes[name](**arguments)
        except Exception as error:
            cause = str(error) if isinstance(error, ValueError) else _cause(error)
            kind = type(error) if isinstance(error, ConfigError) else ConfigError
            # Not chained: the traceback would show what the mask hides.
            raise kind(
                f"The recorder {name!r} refused its options: {printable(mask(cause, arguments))}"
            ) from None
    return recorders


def find_recorder(recorder_type: str) -> type[Recorder]:
    """Resolves `name`, `builtin:name` or `module:name`, importing what that takes."""
    module = recorder_type.rpartition(":")[0].strip()
    name = recorder_name(recorder_type)
    if not re.fullmatch(r"(\w+(\.\w+)*)?", module) or not re.fullmatch(r"[\w-]+", name):
        raise _unknown(recorder_type, recorder_type)
    module = MOVED_MODULES.get(module, module)
    if module in BUILT_IN:
        importlib.import_module(BUILT_IN[module][0])
    elif module and name in BUILT_IN and module != BUILT_IN[name][0]:
        raise _unknown(recorder_type, name)
    elif module:
        _import_plugin(recorder_type, module)
    elif name in BUILT_IN:
        importlib.import_module(BUILT_IN[name][0])
    elif name not in _registered and (entry_point := _entry_points().get(name)):
        _load_entry_point(entry_point)
    if name not in _registered or (module in BUILT_IN and name != module):
        raise _unknown(recorder_type, name)
    cls = _registered[name]
    if inspect.isabstract(cls):
        missing = ", ".join(sorted(cls.__abstractmethods__))
        raise ConfigError(f"The recorder {name!r} is abstract. Give {cls.__name__} its {missing}.")
    return cls


def known_names() -> list[str]:
    """The names of all built-in, registered and installed recorders."""
    return list(dict.fromkeys([*BUILT_IN, *_registered, *_entry_points()]))


def check_extra(name: str) -> None:
    """Raises `MissingExtraError` if a built-in's SDK is absent. Imports nothing."""
    for module in BUILT_IN[name][1] if name in BUILT_IN else ():
        if not _installed(module):
            raise MissingExtraError(
                f"The recorder {name!r} needs {module}, which is not installed. {_install(name)}"
            )


@contextlib.contextmanager
def importing_sdk(name: str) -> Iterator[None]:
    """Goes around a built-in's imports on its own thread, and names the extra if one fails.

    It also keeps the SDK off the global `random`, which is the trainer's.
    A mismatched protobuf, for one, makes an installed SDK raise `TypeError` at import.
    """
    isolate_sdk_random()
    try:
        yield
    except Exception as error:
        raise RecordersError(
            f"The SDK of the recorder {name!r} failed to import ({_cause(error)}). {_install(name)}"
        ) from error


def _install(name: str) -> str:
    return f'Install the extra {name!r}: run pip install ".[{name}]" in a clone of recorders.'


def _cause(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error}")


def _installed(module: str) -> bool:
    """Like `find_spec`, but without importing the parent packages."""
    if module in sys.modules:
        return sys.modules[module] is not None
    first, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(first)
    except ValueError:  # Imported already, and made without a spec.
        return True
    for part in rest:
        if spec is None:
            break
        # Under its last name alone: a nested namespace package would look its parent up.
        paths = list(spec.submodule_search_locations or ())
        spec = importlib.machinery.PathFinder.find_spec(part, paths)
        if spec is not None and spec.loader is None:
            spec.submodule_search_locations = [f"{path}/{part}" for path in paths]
    # A bare directory, such as the `wandb` that W&B leaves in the working one, is no install.
    return spec is not None and (bool(rest) or spec.origin is not None)


def _exists(name: str) -> bool:
    return name in BUILT_IN or name in _registered or name in _entry_points()


def _entry_points() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points

    return {entry_point.name: entry_point for entry_point in entry_points(group="recorders")}


def _import_plugin(recorder_type: str, module: str) -> None:
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:
        absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(
            f"{error.name}."
        )
        fix = (
            "Check its spelling, and install it or put it on PYTHONPATH."
            if absent
            else "Repair it or install what it needs, or take it out of recorder_type."
        )
        raise PluginImportError(
            f"The module {module!r} of the recorder {recorder_type!r} failed to import "
            f"({_cause(error)}). {fix}"
        ) from error


def _load_entry_point(entry_point: EntryPoint) -> None:
    """Its target is a module that registers the name, or a class, decorated or not."""
    _import_plugin(entry_point.name, entry_point.module)
    if entry_point.name in _registered:
        return
    try:
        register_recorder(entry_point.name)(entry_point.load())
    except (AttributeError, ConfigError) as error:
        raise PluginImportError(
            f"The entry point {entry_point.name!r} = {entry_point.value!r} gives no recorder. "
            "Point it at a subclass of recorders.Recorder, or at a module that registers that name."
        ) from error


def _unknown(recorder_type: str, name: str) -> UnknownRecorderError:
    known = known_names()
    return UnknownRecorderError(
        f"Unknown recorder {recorder_type[:80]!r}.{did_you_mean(name, known)} "
        f"The known ones are {', '.join(known)}; put commas between several. For your own, write "
        "my.module:name, where that module has @register_recorder('name')."
    )
