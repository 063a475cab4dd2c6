"""`recorders describe`: what Slurm says about a job."""

from __future__ import annotations

import json

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from recorders._text import printable
from recorders.job.slurm.describe import Description, Role, describe

_STYLES = {"RUNNING": "green", "COMPLETED": "green", "PENDING": "yellow", "UNKNOWN": "yellow"}


@click.command("describe")
@click.argument("job", metavar="slurm://JOB_ID")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--timeout-seconds",
    type=click.FloatRange(0.1, 3600),
    default=15,
    show_default=True,
    help="How long to wait for each of Slurm's commands.",
)
def command(job: str, as_json: bool, timeout_seconds: float) -> None:
    """Show a Slurm job's state, hosts and resources.

    JOB_ID is 1234, an array task (1234_5), a whole array (1234_*), or one component of a
    heterogeneous job (1234+1).
    """
    found = describe(job, timeout_seconds=timeout_seconds)
    if as_json:
        click.echo(json.dumps(found.to_dict(), indent=2))
        return
    console = Console(highlight=False)
    console.print(_headline(found))
    for role in found.roles:
        console.print()
        _print_role(console, role)
    if "_" in found.job_id and "_" not in job and not found.job_id.endswith(("*", "]")):
        array = found.job_id.partition("_")[0]
        console.print(f"\nThis is one task of an array. For all, describe 'slurm://{array}_*'.")


def _state(state: str) -> Text:
    return Text(state, _STYLES.get(state, "red"))


def _headline(found: Description) -> Text:
    reason = f" ({printable(found.reason)})" if found.reason else ""
    title = Text(f"Slurm job {printable(found.job_id)}: ", "bold")
    return Text.assemble(title, _state(found.state), reason)


def _print_role(console: Console, role: Role) -> None:
    console.print(Text.assemble((printable(role.name), "bold"), f" ({printable(role.job_id)})"))
    for label, value in (("entrypoint", role.entrypoint), ("image", role.image)):
        console.print(Text(f"  {label:10}  {printable(value or '-')}"), soft_wrap=True)
    if not role.replicas:
        console.print(Text.assemble("  ", _state(role.state), ", with no hosts allocated"))
        return
    table = Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    for heading in ("replica", "host", "state", "CPUs", "memory MiB", "GPUs"):
        justify = "left" if heading in ("host", "state") else "right"
        table.add_column(heading, justify=justify, overflow="fold")  # type: ignore[arg-type]
    for replica in role.replicas:
        amounts = (replica.cpus, replica.memory_mb, replica.gpus)
        table.add_row(
            str(replica.id),
            Text(printable(replica.hostname)),
            _state(replica.state),
            *("-" if amount is None else f"{amount:,}" for amount in amounts),
        )
    console.print(table)
