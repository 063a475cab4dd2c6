"""`recorders verdict`: tells a script whether to restart a job."""

from __future__ import annotations

import sys

import click

from recorders.cli._options import print_json
from recorders.runs.verdict import verdict


@click.command("verdict")
@click.argument("run_dir")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--hosts", is_flag=True, help="Print only the hosts to exclude, with commas.")
def command(run_dir: str, as_json: bool, hosts: bool) -> None:
    """Say whether to restart a job, restart it without a host, or stop.

    RUN_DIR is DIR/RUN, a path or a URL. The exit status is 0 to restart or do nothing, 3 to stop,
    4 to exclude a host, and 2 if RUN_DIR cannot be used.
    """
    if as_json and hosts:
        raise click.UsageError("Give --json or --hosts, not both.")
    found = verdict(run_dir)
    if as_json:
        print_json(found.to_dict())
    else:
        click.echo(",".join(found.exclude_hosts) if hosts else str(found))
    sys.exit(found.exit_status)
