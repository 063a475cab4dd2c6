"""`recorders stacks`: shows where each rank's threads stood when it stalled or failed."""

from __future__ import annotations

from dataclasses import asdict

import click

from recorders._text import printable
from recorders.analysis.diagnosis.phrases import name_ranks
from recorders.analysis.diagnosis.ranks import RankAttempt, align_attempts
from recorders.analysis.diagnosis.saved_stacks import StackGroup, stack_groups, stderr_groups
from recorders.cli._options import print_json
from recorders.runs.run import Run

_LISTED_HOSTS = 4
_NO_STACKS = "No stacks were saved. A rank saves them at a stall, an exception or a fault."
_NO_STDERR = "No stderr was saved. `recorders run` saves it when its command fails."


@click.command("stacks")
@click.argument("run_dir")
@click.option(
    "--attempt",
    "number",
    type=click.IntRange(min=1),
    metavar="N",
    help="The attempt, as the report numbers it. By default, the latest that saved any.",
)
@click.option("--rank", type=click.IntRange(min=0), metavar="N", help="Show only this rank.")
@click.option("--stderr", is_flag=True, help="Show the stderr that `recorders run` saved instead.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    run_dir: str, number: int | None, rank: int | None, stderr: bool, as_json: bool
) -> None:
    """Show the stacks that were saved at a stall or a crash.

    Ranks that stood at the same lines are shown together, and the smallest group comes first.
    """
    run = Run(run_dir).refresh()
    by_number = _by_attempt(run)
    if number is not None and number not in by_number:
        raise click.UsageError(f"There is no attempt {number}. The run has {len(by_number)}.")
    collect = stderr_groups if stderr else stack_groups
    groups: list[StackGroup] = []
    for candidate in [number] if number else sorted(by_number, reverse=True):
        attempts = [found for found in by_number[candidate] if rank in (None, found.job.rank)]
        groups = collect(attempts)
        if groups:
            number = candidate
            break
    if as_json:
        print_json({"attempt": number, "groups": [asdict(group) for group in groups]})
        return
    if not groups:
        click.echo(_NO_STDERR if stderr else _NO_STACKS)
        return
    has_roles = len({role for role, _ in run.ranks}) > 1
    click.echo(f"Attempt {number} of {len(by_number)}")
    for group in groups:
        click.echo()
        click.secho(_heading(group, has_roles), bold=True)
        if group.user_line:
            click.echo(f"Your code: {printable(group.user_line)}")
        click.echo(printable(group.stacks, multiline=True))
    shown = {key for group in groups for key in group.ranks}
    rest = {attempt.key for attempt in attempts} - shown
    if rest and not stderr:
        click.echo(f"\nNo stacks were saved by {name_ranks(rest, roles=has_roles)}.")


def _by_attempt(run: Run) -> dict[int, list[RankAttempt]]:
    """Return every rank's attempts by the number of the leader's that began nearest to each."""
    leader = run.leader_key
    attempts = align_attempts(run.ranks, leader)
    own = [attempt for attempt in attempts if attempt.key == leader]
    found = {number: [attempt] for number, attempt in enumerate(own, 1)}
    for attempt in attempts:
        if attempt.key != leader and found:
            nearest = min(found, key=lambda n: abs(own[n - 1].start_ns - attempt.start_ns))
            found[nearest].append(attempt)
    return found


def _heading(group: StackGroup, has_roles: bool) -> str:
    names = name_ranks(group.ranks, roles=has_roles)
    hosts = ", ".join(group.hosts[:_LISTED_HOSTS])
    if len(group.hosts) > _LISTED_HOSTS:
        hosts += f" and {len(group.hosts) - _LISTED_HOSTS} more"
    where = f" on {hosts}" if hosts else ""
    return printable(f"{names if has_roles else names.capitalize()}{where} {group.occasion}")
