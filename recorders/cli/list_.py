"""`recorders list`: the recorders and their options."""

from __future__ import annotations

import inspect
import re

import click
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from recorders._text import printable
from recorders.base import Recorder
from recorders.config.convert import describe
from recorders.config.recorder_names import recorder_name
from recorders.config.recorder_options import REQUIRED, is_secret, options_of
from recorders.errors import ConfigError
from recorders.registry import check_extra, find_recorder, known_names


@click.command("list")
@click.argument("names", nargs=-1)
def command(names: tuple[str, ...]) -> None:
    """List the recorders and their options.

    NAMES are values of recorder_type, such as gcp or my.module:mine. The default is all that are
    built in or installed.
    """
    console = Console(highlight=False)
    for item in names or known_names():
        name = recorder_name(item)
        try:
            cls = find_recorder(item)
        except ConfigError as error:
            if names:
                raise
            console.print(Text.assemble((printable(name), "bold"), "  ", (str(error), "red"), "\n"))
            continue
        purpose = inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0]
        console.print(Text.assemble((name, "bold"), "  ", printable(" ".join(purpose.split()))))
        try:
            check_extra(name)
        except ConfigError as error:
            console.print(Padding.indent(Text(str(error), "yellow"), 2))
        console.print(Padding.indent(_options(cls), 2))
        console.print()
    console.print("Select with recorder_type=NAME; set options with recorder_spec=NAME.KEY=VALUE.")


def _options(cls: type[Recorder]) -> Table:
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


def _meanings(cls: type[Recorder]) -> dict[str, str]:
    """The entries under `Args:` in the docstring of the class or of its constructor."""
    text = "\n".join(inspect.cleandoc(part.__doc__ or "") for part in (cls, cls.__init__))
    entries = re.findall(r"(?m)^( +)(\w+): (.*(?:\n\1 +.*)*)", text)
    return {key: " ".join(meaning.split()) for _, key, meaning in entries}
