"""`recorders watch`: follows a run from outside the job."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import sys
import time
from dataclasses import asdict
from typing import Protocol

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from recorders._text import printable
from recorders.cli._options import recorder_spec_option
from recorders.config.load import load_config
from recorders.config.schema import Config
from recorders.errors import JournalError
from recorders.registry import create_recorders
from recorders.report import formatting, watch_view
from recorders.report.watch_view import RankState
from recorders.runs.forward import Forwarder
from recorders.runs.run import Run
from recorders.summary import Summary

#: The steps of all other ranks together that are kept for comparing them, and the least for one.
_KEPT_ROWS, _LEAST_ROWS = 4_000_000, 2000
#: In a pipe, the time between two lines when nothing but the step has changed.
_QUIET_SECONDS = 10.0
_PIPED_ROWS = 32
#: Reading a large run takes at most one part in this many of a core.
_REST = 3


class _View(Protocol):
    def show(self, summary: Summary, states: list[RankState]) -> None: ...
    def say(self, words: str) -> None: ...


class _Json:
    """One object a line."""

    def show(self, summary: Summary, states: list[RankState]) -> None:
        data = {**summary.to_dict(), "ranks": [asdict(state) for state in states]}
        click.echo(json.dumps(data, allow_nan=False))

    def say(self, words: str) -> None:
        click.echo(printable(words), err=True)


class _Lines(_Json):
    """For a log: the table once, then a line for each thing that changes."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._told: set[object] = set()
        self._state: object = None
        self._due = 0.0

    def show(self, summary: Summary, states: list[RankState]) -> None:
        first = self._state is None
        state = (summary.stalled, len(summary.attempts), [rank.state for rank in states])
        if state != self._state or (summary.outcome == "running" and time.monotonic() > self._due):
            self._state, self._due = state, time.monotonic() + _QUIET_SECONDS
            self._print(watch_view.headline(summary, states))
        news = {(f.id, f.ongoing): watch_view.finding_line(f) for f in summary.findings}
        for key, line in (
            *news.items(),
            *((w, watch_view.warning_line(w)) for w in summary.warnings),
        ):
            if key not in self._told:
                self._told.add(key)
                self._print(line)
        if first and states:
            self._console.print(watch_view.rank_table(states, summary.findings, _PIPED_ROWS))

    def _print(self, line: Text) -> None:
        self._console.print(Text(f"{formatting.moment(time.time())} ") + line, soft_wrap=True)


class _Screen:
    def __init__(self, display: Live) -> None:
        self._display = display

    def show(self, summary: Summary, states: list[RankState]) -> None:
        self._display.update(
            watch_view.screen(summary, states, *self._display.console.size), refresh=True
        )

    def say(self, words: str) -> None:
        self._display.update(Text(printable(words), "yellow"), refresh=True)


@click.command("watch")
@click.argument("run_dir")
@click.option("--once", is_flag=True, help="Look once, and exit with 1 if the job hangs now.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each look.")
@click.option("--follow", is_flag=True, help="Go on after the run has completed.")
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 86400),
    default=2.0,
    show_default=True,
    metavar="SECONDS",
    help="The time between two looks.",
)
@click.option("--recorder-type", "--recorder_type", help="Recorders to feed, such as webhook.")
@recorder_spec_option
def command(
    run_dir: str,
    once: bool,
    as_json: bool,
    follow: bool,
    interval: float,
    recorder_type: str | None,
    recorder_spec: tuple[str, ...],
) -> None:
    """Show every rank of a run as it goes, and name the one that the others wait for.

    It waits for a run that has not begun, stays through crashes and restarts, and ends when the
    run completes. With --once, a job that is dead or has not begun exits with 0: it does not hang.
    """
    if math.isnan(interval):
        raise click.BadParameter("give a number of seconds.", param_hint="--interval")
    if recorder_spec and not recorder_type:
        raise click.UsageError("--recorder-spec needs --recorder-type.")
    # A probe shares the job's environment, and must not become a second writer because of that.
    keys = {"recorder_type": recorder_type, "recorder_spec": recorder_spec}
    config = load_config(None, keys, os.environ) if recorder_type else Config()
    run = Run(run_dir)
    forwarder = Forwarder(run, create_recorders(config), config)
    _refuse_other_paths(run.refresh(), run_dir)
    console, summary = Console(highlight=False), None
    # A character that the terminal lacks must not end the watching.
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    with contextlib.ExitStack() as stack:
        stack.callback(forwarder.close)
        view: _View = _Json() if as_json else _Lines(console)
        if console.is_terminal and not console.is_dumb_terminal and not (as_json or once):
            view = _Screen(stack.enter_context(Live(console=console, auto_refresh=False)))
        if not once:
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
            return _watch(run, view, forwarder, interval, follow=follow)
        summary = _look(run, view, forwarder)
        if summary is None:
            view.say(f"There is no journal in {run.store.location} yet.")
            if as_json:
                view.show(Summary(os.path.basename(run.store.location)), [])
    if summary and any(finding.kind == "hang" and finding.ongoing for finding in summary.findings):
        sys.exit(1)
    return None


def _refuse_other_paths(run: Run, run_dir: str) -> None:
    if run.processes:
        return
    if os.path.isfile(run_dir):
        raise JournalError(f"{printable(run_dir)} is a file. Give the run's directory, DIR/RUN.")
    with contextlib.suppress(OSError):
        for child in run.store.children():
            if any(name.endswith(".journal") for name in child.files()):
                raise JournalError(
                    f"{printable(run_dir)} holds runs. Give one of them, such as "
                    f"{printable(child.location)}."
                )


def _look(run: Run, view: _View, forwarder: Forwarder) -> Summary | None:
    if not any(process.timeline.state.attempts for process in run.processes):
        return None
    summary = run.summary()
    forwarder.feed(summary)
    view.show(summary, watch_view.rank_states(run.ranks))
    return summary


def _watch(run: Run, view: _View, forwarder: Forwarder, interval: float, *, follow: bool) -> None:
    said = ""
    while True:
        began, words = time.monotonic(), ""
        try:
            summary = _look(run.refresh(), view, forwarder)
        except BrokenPipeError:
            return
        except (JournalError, OSError) as error:
            words = f"{error} Trying again."
        else:
            if summary is None:
                words = f"Waiting for a job to record in {run.store.location}."
            elif summary.outcome == "completed" and not follow and _all_over(run):
                return
            else:
                _forget_old_steps(run)
        if words and words != said:
            view.say(words)
        said = words
        spent = time.monotonic() - began
        time.sleep(max(interval - spent, min((_REST - 1) * spent, 10 * interval)))


def _all_over(run: Run) -> bool:
    return not any(a.outcome == "running" for ledger in run.ranks.values() for a in ledger.attempts)


def _forget_old_steps(run: Run) -> None:
    """The leader's steps are kept, for goodput depends on them."""
    leader, rows = run.leader, max(_LEAST_ROWS, _KEPT_ROWS // len(run.processes))
    for process in run.processes:
        if (process.timeline.job.role, process.timeline.job.rank) != (leader.role, leader.rank):
            process.timeline.keep_rows(rows)
