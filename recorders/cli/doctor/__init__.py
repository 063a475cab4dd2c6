"""`recorders doctor`: shows what a job started here would do, and tries it."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import click
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from recorders._text import printable
from recorders.cli._options import recorder_spec_option
from recorders.cli.doctor.checks import start_checks
from recorders.config.load import load_config
from recorders.config.schema import Config
from recorders.config.secrets import is_secret, mask
from recorders.errors import RecordersError
from recorders.job.identity import identify
from recorders.job.run_name import check_run_name
from recorders.samplers.registry import selected_samplers


@click.command("doctor")
@click.argument("config_file", required=False)
@click.option("--recorder-type", "--recorder_type", help="The recorders to try, such as gcp:gcp.")
@recorder_spec_option
@click.option("--dir", "directory", help="The directory of runs.")
@click.option("--role", help="Show the config of this role.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the checks.",
)
def command(
    config_file: str | None,
    recorder_type: str | None,
    recorder_spec: tuple[str, ...],
    directory: str | None,
    role: str | None,
    timeout: float,
) -> None:
    """Show the effective config and identity, and try each selected recorder and sampler.

    The config comes from CONFIG_FILE, RECORDERS_* variables and these options. Recorders get a
    made-up run named doctor-ID, so no real run's series is touched. The exit status is 1 if a
    check fails, and 2 if the config cannot be read.
    """
    keys = {
        "recorder_type": recorder_type,
        "recorder_spec": recorder_spec,
        "dir": directory,
        "role": role,
    }
    config = load_config(config_file, keys, os.environ)
    job = identify(config, os.environ)
    check_run_name(job.run)
    console = Console(highlight=False)
    _show(console, "Config", _settings(config))
    _show(console, "Identity", {k: v for k, v in asdict(job).items() if k != "metadata"})
    console.print("Checks", style="bold")
    failed = False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name, wait in list(start_checks(config, job, scratch, timeout)):
            try:
                verdict = Text("ok    ", "green")
                detail = wait()
            except Exception as error:
                ours = isinstance(error, RecordersError | TimeoutError)
                detail = str(error) if ours else f"{type(error).__name__}: {error}"
                verdict = Text("FAILED", "bold red")
                failed = True
            detail = printable(mask(mask(detail, config.recorder_spec), config.sampler_spec))
            console.print(Text.assemble("  ", verdict, f"  {name}: ", detail), soft_wrap=True)
    if not config.recorder_type:
        console.print("No recorder_type is set, so a job writes only its journal.")
    if failed:
        raise click.exceptions.Exit(1)


def _settings(config: Config) -> dict[str, Any]:
    settings = asdict(replace(config, recorder_spec={}, sampler_spec={}))
    settings |= settings.pop("limits") | settings.pop("rates")
    settings["recorder_spec"] = _masked(config.recorder_spec)
    settings["sampler_type"] = selected_samplers(config) or "none"
    settings["sampler_spec"] = _masked(config.sampler_spec)
    settings["dir"] = re.sub(r"(?<=://).*@", "***@", config.dir)
    settings["metadata"] = dict(config.metadata)
    return settings


def _masked(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: "***" if is_secret(key, value) else value for key, value in options.items()}


def _show(console: Console, title: str, values: Mapping[str, Any]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for key, value in values.items():
        if value not in (None, "", (), {}):
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            table.add_row(key, Text(printable(text)))
    console.print(title, style="bold")
    console.print(Padding.indent(table, 2))
    console.print()
