"""Finds plugins by name and builds them from their options, and holds the recorders.

The samplers have a `Registry` of their own, in `recorders.samplers.registry`.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from recorders._moved import MOVED_MODULES
from recorders._text import did_you_mean, printable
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
_AnyClass = TypeVar("_AnyClass", bound=type)
_Plugin = TypeVar("_Plugin")
_NAME = r"[\w-]+"


class UnknownRecorderError(ConfigError):
    """`recorder_type` or `sampler_type` names a plugin that does not exist."""


class MissingExtraError(ConfigError):
    """A built-in plugin's SDK is not installed."""


class PluginImportError(ConfigError):
    """The module that should hold a plugin cannot be imported."""


class Registry(Generic[_Plugin]):
    """The plugins of one kind.

    Args:
        noun: What one is called. The config keys are this with `_type` and `_spec`.
        base: The class that they derive from.
        built_in: Each built-in's module, and the modules that the extra of its name installs.
        group: The entry-point group in which other packages offer theirs.
    """

    def __init__(
        self,
        *,
        noun: str,
        base: type,
        built_in: Mapping[str, tuple[str, tuple[str, ...]]],
        group: str,
    ) -> None:
        self.noun = noun
        self._base = base
        self._built_in = built_in
        self._group = group
        self._registered: dict[str, type[_Plugin]] = {}

    def register(self, name: str) -> Callable[[_AnyClass], _AnyClass]:
        """Returns a class decorator that makes a plugin selectable as `name`."""
        if not isinstance(name, str) or not re.fullmatch(_NAME, name):
            raise ConfigError(
                f"{name!r} cannot be a {self.noun}'s name. Use letters, digits, _ and -, "
                f'as in @register_{self.noun}("mine").'
            )

        def register(cls: _AnyClass) -> _AnyClass:
            self._add(name, cls)
            return cls

        return register

    def create(self, selected: Iterable[str], spec: Mapping[str, Any]) -> dict[str, _Plugin]:
        """Builds the selected plugins, by registered name. No vendor's SDK is imported.

        Raises:
            ConfigError: A subclass of its own for an unknown plugin, a missing extra, a plugin
                that fails to import, an unknown option and a value of the wrong type.
        """
        classes = {recorder_name(item): self.find(item) for item in selected}
        if not classes:
            return {}
        for name in classes:
            self.check_extra(name)
        plugins = {}
        for name, arguments in assign_options(classes, spec, self.exists, self.noun).items():
            try:
                plugins[name] = classes[name](**arguments)
            except Exception as error:
                cause = str(error) if isinstance(error, ValueError) else _cause(error)
                cause = printable(mask(cause, arguments))
                kind = type(error) if isinstance(error, ConfigError) else ConfigError
                # Not chained: the traceback would show what the mask hides.
                raise kind(f"The {self.noun} {name!r} refused its options: {cause}") from None
        return plugins

    def find(self, item: str) -> type[_Plugin]:
        """Resolves `name`, `builtin:name` or `module:name`, importing what that takes."""
        built_in = self._built_in
        module = item.rpartition(":")[0].strip()
        name = recorder_name(item)
        if not re.fullmatch(r"(\w+(\.\w+)*)?", module) or not re.fullmatch(_NAME, name):
            raise self._unknown(item, item)
        module = MOVED_MODULES.get(module, module)
        if module in built_in:
            importlib.import_module(built_in[module][0])
        elif module and name in built_in and module != built_in[name][0]:
            raise self._unknown(item, name)
        elif module:
            self._import(item, module)
        elif name in built_in:
            importlib.import_module(built_in[name][0])
        elif name not in self._registered and (entry_point := self._entry_points().get(name)):
            self._load(entry_point)
        if name not in self._registered or (module in built_in and name != module):
            raise self._unknown(item, name)
        cls = self._registered[name]
        if inspect.isabstract(cls):
            missing = ", ".join(sorted(vars(cls)["__abstractmethods__"]))
            raise ConfigError(
                f"The {self.noun} {name!r} is abstract. Give {cls.__name__} its {missing}."
            )
        return cls

    def names(self) -> list[str]:
        """Returns the names of all built-in, registered and installed plugins."""
        return list(dict.fromkeys([*self._built_in, *self._registered, *self._entry_points()]))

    def exists(self, name: str) -> bool:
        """Says whether the name is among `names`."""
        return name in self._built_in or name in self._registered or name in self._entry_points()

    def has_extra(self, name: str) -> bool:
        """Says whether a built-in's SDK is installed. Imports nothing."""
        return all(map(_installed, self._built_in[name][1]))

    def check_extra(self, name: str) -> None:
        """Raises `MissingExtraError` if a built-in's SDK is absent. Imports nothing."""
        for module in self._built_in[name][1] if name in self._built_in else ():
            if not _installed(module):
                raise MissingExtraError(
                    f"The {self.noun} {name!r} needs {module}, which is not installed. "
                    f"{_install(name)}"
                )

    def _add(self, name: str, cls: type) -> None:
        if not (isinstance(cls, type) and issubclass(cls, self._base)):
            raise ConfigError(
                f"The {self.noun} {name!r} must be a subclass of recorders.{self._base.__name__}."
            )
        # The same class may come again: a module is reloaded, a notebook's cell is run twice.
        holder = self._registered.get(name, cls)
        if name in self._built_in:
            owner = self._built_in[name][0]
            is_taken = cls.__module__ != owner
        else:
            owner = holder.__module__
            modules = {owner, cls.__module__} - {"__main__", "__mp_main__"}
            is_taken = len(modules) > 1 or holder.__qualname__ != cls.__qualname__
        if is_taken:
            raise ConfigError(
                f"The {self.noun} name {name!r} is taken by a class in {owner}. "
                f"Register {cls.__qualname__} under another name."
            )
        self._registered[name] = cast("type[_Plugin]", cls)

    def _entry_points(self) -> dict[str, EntryPoint]:
        from importlib.metadata import entry_points

        return {entry_point.name: entry_point for entry_point in entry_points(group=self._group)}

    def _import(self, item: str, module: str) -> None:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            fix = f"Repair it or install what it needs, or take it out of {self.noun}_type."
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                fix = "Check its spelling, and install it or put it on PYTHONPATH."
            raise PluginImportError(
                f"The module {module!r} of the {self.noun} {item!r} failed to import "
                f"({_cause(error)}). {fix}"
            ) from error

    def _load(self, entry_point: EntryPoint) -> None:
        """Loads an entry point: a module that registers the name, or a class, decorated or not."""
        self._import(entry_point.name, entry_point.module)
        if entry_point.name in self._registered:
            return
        try:
            self.register(entry_point.name)(entry_point.load())
        except (AttributeError, ConfigError) as error:
            raise PluginImportError(
                f"The entry point {entry_point.name!r} = {entry_point.value!r} gives no "
                f"{self.noun}. Point it at a subclass of recorders.{self._base.__name__}, or at a "
                "module that registers that name."
            ) from error

    def _unknown(self, item: str, name: str) -> UnknownRecorderError:
        known = self.names()
        return UnknownRecorderError(
            f"Unknown {self.noun} {item[:80]!r}.{did_you_mean(name, known)} "
            f"The known ones are {', '.join(known)}; put commas between several. For your own, "
            f"write my.module:name, where that module has @register_{self.noun}('name')."
        )


RECORDERS: Registry[Recorder] = Registry(
    noun="recorder", base=Recorder, built_in=BUILT_IN, group="recorders"
)
check_extra = RECORDERS.check_extra


def register_recorder(name: str) -> Callable[[_Class], _Class]:
    """Returns a class decorator that makes a `Recorder` selectable in `recorder_type`.

    Args:
        name: The name to select it by.

    Raises:
        ConfigError: The name is malformed or another class has it, or the class is no `Recorder`.
    """
    return RECORDERS.register(name)


def create_recorders(config: Config) -> dict[str, Recorder]:
    """Builds the recorders that the config selects, as `Registry.create` does."""
    loose = [key for key in config.recorder_spec if "." not in key]
    if loose and not config.recorder_type:
        logging.getLogger("recorders").warning(
            "recorder_spec sets %r, but no recorder_type is set: only the journal is written.",
            loose[0],
        )
    return RECORDERS.create(config.recorder_type, config.recorder_spec)


@contextlib.contextmanager
def importing_sdk(name: str) -> Iterator[None]:
    """Goes around a built-in's imports on its own thread, and names the extra if one fails.

    It also keeps the SDK off the global `random`, which is the trainer's.
    A mismatched protobuf, for one, makes an installed SDK raise `TypeError` at import.
    """
    from recorders._threads.private_random import isolate_sdk_random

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
