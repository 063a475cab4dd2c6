"""The `recorders` command. Each subcommand is the `command` of the module with its name."""

from __future__ import annotations

import importlib
from typing import Any

import click

from recorders.errors import RecordersError

_MODULES = {
    "demo": "demo",
    "report": "report",
    "compare": "compare",
    "fleet": "fleet",
    "watch": "watch",
    "run": "run",
    "verdict": "verdict",
    "stacks": "stacks",
    "import": "import_",
    "export": "export",
    "compact": "compact",
    "describe": "describe",
    "list": "list_",
    "doctor": "doctor",
}


class _Refusal(click.ClickException):
    # Status 1 is left to commands, for "it ran, and found something wrong".
    exit_code = 2


class _Commands(click.Group):
    """Imports a subcommand only when it is used, and prints our errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{_MODULES[cmd_name]}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RecordersError as error:
            raise _Refusal(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="recorders")
def main() -> None:
    """Where a training job's time went, and what broke."""
