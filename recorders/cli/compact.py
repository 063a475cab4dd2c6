"""`recorders compact`."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict

import click

from recorders._text import duration, printable, size
from recorders.cli._io import progress
from recorders.cli._options import print_json, time_option
from recorders.journal.stores.compacted import CompactedStore
from recorders.report.formatting import count, moment
from recorders.runs.compact import Compaction, compact_run, find_runs
from recorders.runs.drop_events import Drop

_MAX_ERRORS = 5


@click.command("compact")
@click.argument("location", metavar="RUN_DIR")
@time_option(
    "--drop-before",
    "Also delete the raw events before this time, for good: RFC 3339, epoch seconds, or an age "
    "such as 90d. Summaries, findings and trends stay.",
)
@click.option("--dry-run", is_flag=True, help="Say what would happen, and rewrite nothing.")
@click.option("--yes", "-y", is_flag=True, help="On a terminal, do not ask before dropping events.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    location: str, drop_before: float | None, dry_run: bool, yes: bool, as_json: bool
) -> None:
    """Make the journals of finished attempts smaller, and lose nothing.

    RUN_DIR is a run, or a directory of runs, as a path or a gs:// or s3:// URL. Jobs and readers
    may go on using it meanwhile. The status is 1 if some journal could not be compacted.
    """
    runs = find_runs(location)
    if drop_before is not None and not (dry_run or yes) and sys.stdin.isatty():
        _confirm(drop_before, len(runs))
    results = []
    for number, (name, store) in enumerate(runs, 1):
        result = _compact_with_progress(
            store,
            name,
            f"Compacting run {number} of {len(runs)}",
            drop_before_ns=None if drop_before is None else round(drop_before * 1e9),
            dry_run=dry_run,
            as_json=as_json,
        )
        results.append(result)
        if not as_json:
            click.echo(f"{printable(name)}: {_describe(result, dry_run=dry_run)}")
        for error in result.errors[:_MAX_ERRORS]:
            click.echo(printable(error), err=True)
        if len(result.errors) > _MAX_ERRORS:
            click.echo(f"And {len(result.errors) - _MAX_ERRORS} more like these.", err=True)
    if as_json:
        print_json({"dry_run": dry_run, "runs": [asdict(result) for result in results]})
    else:
        click.echo(_total(results, dry_run=dry_run))
    if any(result.errors for result in results):
        sys.exit(1)


def _compact_with_progress(
    store: CompactedStore,
    name: str,
    title: str,
    *,
    drop_before_ns: int | None,
    dry_run: bool,
    as_json: bool,
) -> Compaction:
    with contextlib.ExitStack() as bar:
        advance = bar.enter_context(progress(title))

        def announce(drop: Drop) -> None:
            nonlocal advance
            # A line that is printed while the bar shows would be joined to it.
            bar.close()
            click.echo(f"{printable(name)}: {_describe_drop(drop, dry_run=dry_run)}", err=as_json)
            advance = bar.enter_context(progress(title))

        return compact_run(
            store,
            drop_before_ns=drop_before_ns,
            dry_run=dry_run,
            announce=announce,
            progress=lambda done, total: advance(done, total),
        )


def _confirm(before_epoch_s: float, run_count: int) -> None:
    age_s = time.time() - before_epoch_s
    which = f"older than {duration(age_s)}" if age_s >= 1 else "of all finished attempts"
    click.confirm(
        f"The raw events {which} will be deleted from {count(run_count, 'run')}, for good. Go on?",
        abort=True,
        err=True,
    )


def _describe_drop(drop: Drop, *, dry_run: bool) -> str:
    text = "no event can be dropped."
    if drop.events:
        text = (
            f"{'would drop' if dry_run else 'dropping'} {count(drop.events, 'event')} from "
            f"{count(len(drop.plans), 'journal')}, up to {moment(drop.until_ns / 1e9)}. The "
            "summary, findings and trends stay. Exports and traces lose those events, and the "
            "edge of a window among them is estimated."
        )
    return text


def _describe(result: Compaction, *, dry_run: bool) -> str:
    text = "nothing was compacted" if result.errors else "nothing to compact"
    if result.rewritten:
        text = (
            f"{'would compact' if dry_run else 'compacted'} {count(result.rewritten, 'journal')}, "
            f"and the run {'would go' if dry_run else 'went'} from {size(result.bytes_before)} to "
            f"{size(result.bytes_after)}"
        )
    if result.dropped_events and result.bytes_after > result.bytes_before:
        text += ", since the trends and totals take more room than the events did"
    if result.running:
        text += f"; {count(result.running, 'journal')} still in use"
    return f"{text}."


def _total(results: Sequence[Compaction], *, dry_run: bool) -> str:
    before = sum(result.bytes_before for result in results)
    after = sum(result.bytes_after for result in results)
    if not 0 < after < before:
        return f"Nothing {'would be' if dry_run else 'was'} saved. The journals take {size(after)}."
    return (
        f"{'Would save' if dry_run else 'Saved'} {size(before - after)} of {size(before)}, which "
        f"makes the journals {before / after:.1f} times smaller."
    )
