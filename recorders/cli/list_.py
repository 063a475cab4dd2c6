"""`recorders list`: the recorders and samplers, and their options."""

from __future__ import annotations

import inspect
import re
from typing import Any

import click
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from recorders._text import printable
from recorders.config.convert import describe
from recorders.config.recorder_names import BUILT_IN_SAMPLERS, recorder_name
from recorders.config.recorder_options import REQUIRED, options_of
from recorders.config.secrets import is_secret
from recorders.errors import ConfigError
from recorders.registry import RECORDERS, PluginImportError, Registry, UnknownRecorderError
from recorders.samplers.registry import SAMPLERS


@click.command("list")
@click.argument("names", nargs=-1)
def command(names: tuple[str, ...]) -> None:
    """List the recorders and samplers, and their options.

    NAMES are values of recorder_type or sampler_type, such as gcp or my.module:mine. The default
    is all that are built in or installed.
    """
    console = Console(highlight=False)
    registries: tuple[Registry[Any], ...] = (RECORDERS, SAMPLERS)
    for registry in registries:
        items = [item for item in names if _registry_of(item) is registry]
        for item in items if names else registry.names():
            _show(console, registry, item)
        if items or not names:
            noun = registry.noun
            console.print(
                f"Select with {noun}_type=NAME; set options with {noun}_spec=NAME.KEY=VALUE."
            )
        if registry is RECORDERS and not names:
            console.print("\nSamplers\n", style="bold underline")


def _registry_of(item: str) -> Registry[Any]:
    """Returns the registry that has the plugin. Raises `ConfigError` if neither can load it."""
    registry: Registry[Any] = RECORDERS
    try:
        registry.find(item)
    except UnknownRecorderError:
        # Looking for a recorder has imported the item's module, so a sampler is known by now.
        if not SAMPLERS.exists(recorder_name(item)):
            raise
        registry = SAMPLERS
    except PluginImportError:
        # The `host` of `host:host` is no module.
        if item.partition(":")[0] not in BUILT_IN_SAMPLERS:
            raise
        registry = SAMPLERS
    registry.find(item)
    return registry


def _show(console: Console, registry: Registry[Any], item: str) -> None:
    name = recorder_name(item)
    try:
        cls = registry.find(item)
    except ConfigError as error:
        console.print(Text.assemble((printable(name), "bold"), "  ", (str(error), "red"), "\n"))
        return
    purpose = inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0]
    console.print(Text.assemble((name, "bold"), "  ", printable(" ".join(purpose.split()))))
    try:
        registry.check_extra(name)
    except ConfigError as error:
        console.print(Padding.indent(Text(str(error), "yellow"), 2))
    console.print(Padding.indent(_options(cls), 2))
    console.print()


def _options(cls: type[Any]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    meanings = _meanings(cls)
    for key, option in options_of(cls).items():
        facts = describe(option.annotation)
        if option.default is REQUIRED:
            facts += "; required"
        elif isinstance(option.default, bool):
            facts += f"; default {str(option.default).lower()}"
        elif option.default not in (None, "", (), {}) and not is_secret(key, option.default):
            facts += f"; default {option.default}"
        meaning = f"{meanings[key]} " if key in meanings else ""
        text = Text.assemble(printable(meaning), (printable(f"[{facts}]"), "dim"))
        table.add_row(Text(key), text)
    return table


def _meanings(cls: type[Any]) -> dict[str, str]:
    """The entries under `Args:` in the docstring of the class or of its constructor."""
    text = "\n".join(inspect.cleandoc(part.__doc__ or "") for part in (cls, cls.__init__))
    entries = re.findall(r"(?m)^( +)(\w+): (.*(?:\n\1 +.*)*)", text)
    return {key: " ".join(meaning.split()) for _, key, meaning in entries}
