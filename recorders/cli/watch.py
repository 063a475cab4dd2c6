"""`recorders watch`: follows a run, or a directory of runs, from outside the job."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Protocol

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from recorders._text import printable
from recorders._threads.deadline import start_with_deadline
from recorders.cli._options import age_seconds, recorder_spec_option
from recorders.cli._watch_directory import watch_directory
from recorders.cli._watch_outputs import Outputs, open_outputs
from recorders.config.load import load_config
from recorders.config.schema import Config
from recorders.errors import JournalError
from recorders.report import formatting, watch_view
from recorders.report.watch_view import RankState
from recorders.runs.forward import Forwarder, forget_old_steps
from recorders.runs.run import Run
from recorders.runs.search import holds_runs
from recorders.runs.watching.status import RunStatus
from recorders.summary import Summary

#: The steps of all other ranks together that are kept for comparing them.
_KEPT_ROWS = 4_000_000
#: How long the search for runs below a directory without a journal may take.
_SEARCH_SECONDS = 10.0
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


class _HoldsRuns(Exception):
    """The directory that was taken for a run's has turned out to hold runs."""


def _parse_keep(context: click.Context, option: click.Parameter, text: str) -> float:
    seconds = age_seconds(text)
    if seconds is None:
        raise click.BadParameter(f"{text!r} is not a length of time, such as 90m, 24h or 7d.")
    return seconds


def _refuse_nan(context: click.Context, option: click.Parameter, seconds: float) -> float:
    if math.isnan(seconds):
        raise click.BadParameter("give a number of seconds.")
    return seconds


@click.command("watch")
@click.argument("run_dir")
@click.option("--once", is_flag=True, help="Look once, and exit with 1 if a job hangs now.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each look.")
@click.option("--follow", is_flag=True, help="Go on after the run has completed.")
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 86400),
    default=2.0,
    show_default=True,
    callback=_refuse_nan,
    metavar="SECONDS",
    help="The time between two looks.",
)
@click.option("--recorder-type", "--recorder_type", help="Recorders to feed, such as webhook.")
@recorder_spec_option
@click.option("--html", metavar="DIR", help="Keep an index and a page for each run fresh in DIR.")
@click.option(
    "--on-finding",
    metavar="COMMAND",
    help="Run this for each new finding, which it gets as JSON on stdin. No shell is used.",
)
@click.option(
    "--on-finding-timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=60.0,
    show_default=True,
    callback=_refuse_nan,
    metavar="SECONDS",
    help="Kill that command after this long.",
)
@click.option(
    "--all", "all_runs", is_flag=True, help="Take RUN_DIR as a directory of runs, even if empty."
)
@click.option(
    "--keep",
    default="24h",
    show_default=True,
    callback=_parse_keep,
    metavar="AGE",
    help="In a directory of runs, show each for this long after its end.",
)
def command(
    run_dir: str,
    once: bool,
    as_json: bool,
    follow: bool,
    interval: float,
    recorder_type: str | None,
    recorder_spec: tuple[str, ...],
    html: str | None,
    on_finding: str | None,
    on_finding_timeout: float,
    all_runs: bool,
    keep: float,
) -> None:
    """Show every rank of a run as it goes, and name the one that the others wait for.

    It waits for a run that has not begun, stays through crashes and restarts, and ends when the
    run completes. With --once, a job that is dead or has not begun exits with 0: it does not hang.

    Given a directory or bucket of runs, it follows all of them, and new ones, until it is stopped.
    """
    if recorder_spec and not recorder_type:
        raise click.UsageError("--recorder-spec needs --recorder-type.")
    # A probe shares the job's environment, and must not become a second writer because of that.
    keys = {"recorder_type": recorder_type, "recorder_spec": recorder_spec}
    config = load_config(None, keys, os.environ) if recorder_type else Config()
    run = Run(run_dir)
    if os.path.isfile(run_dir):
        raise JournalError(f"{printable(run_dir)} is a file. Give the run's directory, DIR/RUN.")
    console = Console(highlight=False)
    # A character that the terminal lacks must not end the watching.
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    hangs = False
    with contextlib.ExitStack() as stack:
        if not once:
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.enter_context(contextlib.suppress(KeyboardInterrupt, BrokenPipeError))
        outputs = stack.enter_context(
            open_outputs(
                config,
                html_dir=html,
                on_finding=on_finding,
                command_timeout_seconds=on_finding_timeout,
                interval_seconds=interval,
            )
        )
        if not all_runs:
            try:
                hangs = _watch_run(
                    run, outputs, console, interval, once=once, as_json=as_json, follow=follow
                )
            except _HoldsRuns:
                all_runs = True
        if all_runs:
            hangs = watch_directory(
                run.store,
                outputs,
                console,
                once=once,
                as_json=as_json,
                interval_seconds=interval,
                keep_seconds=keep,
            )
    if hangs:
        sys.exit(1)


def _watch_run(
    run: Run,
    outputs: Outputs,
    console: Console,
    interval: float,
    *,
    once: bool,
    as_json: bool,
    follow: bool,
) -> bool:
    """Follow one run to its end. With `once`, look once and say whether it hangs."""
    _check_holds_no_runs(run.refresh())
    forwarder = Forwarder(run, outputs.recorders, outputs.config)
    with contextlib.ExitStack() as stack:
        stack.callback(forwarder.close)
        view: _View = _Json() if as_json else _Lines(console)
        if console.is_terminal and not console.is_dumb_terminal and not (as_json or once):
            view = _Screen(stack.enter_context(Live(console=console, auto_refresh=False)))
        look = partial(_look, run, view, forwarder, outputs)
        if not once:
            _repeat(look, run, view, interval, follow=follow)
            return False
        summary = look()
        if summary is None:
            view.say(f"There is no journal in {run.store.location} yet.")
            if as_json:
                view.show(Summary(os.path.basename(run.store.location)), [])
            return False
        return any(finding.kind == "hang" and finding.ongoing for finding in summary.findings)


def _check_holds_no_runs(run: Run) -> None:
    """Raise `_HoldsRuns` if the directory has no journal, and there are runs below it."""
    if run.processes:
        return
    try:
        if not start_with_deadline(partial(holds_runs, run.store), _SEARCH_SECONDS)():
            return
    except TimeoutError:
        # Only a directory's watcher gets past a folder that is huge or does not answer. It also
        # follows a run in the directory itself.
        pass
    raise _HoldsRuns


def _look(run: Run, view: _View, forwarder: Forwarder, outputs: Outputs) -> Summary | None:
    if not any(process.timeline.state.attempts for process in run.processes):
        return None
    summary = run.summary()
    forwarder.feed(summary)
    if outputs.pages:
        status = RunStatus(
            name=summary.run, location=run.store.location, summary=summary, leader=run.leader
        )
        outputs.pages.update(status, ())
    view.show(summary, watch_view.rank_states(run.ranks))
    return summary


def _repeat(
    look: Callable[[], Summary | None], run: Run, view: _View, interval: float, *, follow: bool
) -> None:
    said = ""
    has_begun = False
    while True:
        began = time.monotonic()
        words = ""
        try:
            run.refresh()
            has_begun = has_begun or bool(run.processes)
            if not has_begun:
                _check_holds_no_runs(run)
            summary = look()
        except BrokenPipeError:
            raise
        except (JournalError, OSError) as error:
            words = f"{error} Trying again."
        else:
            if summary is None:
                words = f"Waiting for a job to record in {run.store.location}."
            elif summary.outcome == "completed" and not follow and _all_over(run):
                return
            else:
                forget_old_steps(run, _KEPT_ROWS)
        if words and words != said:
            view.say(words)
        said = words
        spent = time.monotonic() - began
        time.sleep(max(interval - spent, min((_REST - 1) * spent, 10 * interval)))


def _all_over(run: Run) -> bool:
    return not any(a.outcome == "running" for ledger in run.ranks.values() for a in ledger.attempts)
