"""`recorders watch DIR`: follows every run under a directory."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Sequence
from typing import Any

import click
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from recorders._text import printable
from recorders.cli._io import progress
from recorders.cli._watch_outputs import Outputs
from recorders.errors import JournalError
from recorders.events import Entry
from recorders.journal.stores.base import Store
from recorders.report import formatting, watch_runs_view, watch_view
from recorders.runs.watching.feeding import ManyRunsForwarder, check_serves_many_runs
from recorders.runs.watching.status import Listener, RunStatus
from recorders.runs.watching.watcher import Watcher

_TICK_SECONDS = 0.2
#: A thread that reads many small files gives up the GIL at each one. With Python's usual 5 ms, it
#: would barely move while another thread summarises a huge run.
_SWITCH_SECONDS = 0.0005
#: Of a run's findings from before the watching began, a log shows this many.
_MAX_EARLIER_FINDINGS = 3


def _as_json(status: RunStatus) -> dict[str, Any]:
    return {**status.summary.to_dict(), "run_dir": status.location}


class _Changes:
    """A view that prints each change as it comes."""

    def __init__(self) -> None:
        self._statuses: dict[str, RunStatus] = {}
        self._errors: dict[str, str] = {}

    def update(self, status: RunStatus, entries: Sequence[Entry]) -> None:
        last = self._statuses.get(status.location)
        self._statuses[status.location] = status
        if last is None or last.summary is not status.summary:
            self._show_run(status, last)

    def remove(self, location: str, *, is_deleted: bool) -> None:
        if last := self._statuses.pop(location, None):
            self._show_removal(last, is_deleted=is_deleted)

    def refresh(self, watcher: Watcher) -> None:
        for location, error in watcher.errors.items():
            if self._errors.get(location) != error:
                self._show_error(location, error)
        self._errors = dict(watcher.errors)

    def _show_run(self, status: RunStatus, last: RunStatus | None) -> None:
        raise NotImplementedError

    def _show_removal(self, last: RunStatus, *, is_deleted: bool) -> None:
        raise NotImplementedError

    def _show_error(self, location: str, error: str) -> None:
        raise NotImplementedError


class _JsonLines(_Changes):
    def _show_run(self, status: RunStatus, last: RunStatus | None) -> None:
        click.echo(json.dumps(_as_json(status), allow_nan=False))

    def _show_removal(self, last: RunStatus, *, is_deleted: bool) -> None:
        reason = "deleted" if is_deleted else "old"
        click.echo(json.dumps({"run": last.name, "run_dir": last.location, "removed": reason}))

    def _show_error(self, location: str, error: str) -> None:
        click.echo(json.dumps({"run_dir": location, "error": error}))


class _Lines(_Changes):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def _show_run(self, status: RunStatus, last: RunStatus | None) -> None:
        summary = status.summary
        findings = summary.findings[-_MAX_EARLIER_FINDINGS:]
        if last:
            known = {(finding.id, finding.ongoing) for finding in last.summary.findings}
            findings = tuple(f for f in summary.findings if (f.id, f.ongoing) not in known)
        if last is None or _stage(last) != _stage(status):
            self._print(watch_runs_view.run_line(status))
        for finding in findings:
            self._print(Text(f"{printable(status.name)}: ") + watch_view.finding_line(finding))

    def _show_removal(self, last: RunStatus, *, is_deleted: bool) -> None:
        if is_deleted:
            self._print(Text(f"{printable(last.name)}: deleted"))

    def _show_error(self, location: str, error: str) -> None:
        self._print(watch_view.warning_line(f"{error} Trying again."))

    def _print(self, line: Text) -> None:
        self._console.print(Text(f"{formatting.moment(time.time())} ") + line, soft_wrap=True)


def _stage(status: RunStatus) -> object:
    return status.summary.outcome, status.summary.stalled, len(status.summary.attempts)


class _Screen:
    def __init__(self, display: Live, interval_seconds: float) -> None:
        self._display = display
        self._interval_seconds = interval_seconds
        self._due = 0.0

    def refresh(self, watcher: Watcher) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._interval_seconds
            console = self._display.console
            self._display.update(Group(*_table(watcher, console, console.height)), refresh=True)


def _table(watcher: Watcher, console: Console, height: int | None = None) -> list[Text]:
    statuses = watcher.runs.values()
    errors = watcher.errors.values()
    return watch_runs_view.screen(console, statuses, errors, len(watcher.old_runs), height=height)


def watch_directory(
    store: Store,
    outputs: Outputs,
    console: Console,
    *,
    once: bool,
    as_json: bool,
    interval_seconds: float,
    keep_seconds: float,
) -> bool:
    """Follow the runs until an interrupt. With `once`, look once and say whether any hangs.

    Raises:
        RecordersError: A recorder takes only one run, or with `once`, no run can be read.
    """
    check_serves_many_runs(outputs.config)
    with contextlib.ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        forwarder = ManyRunsForwarder(outputs.recorders, outputs.config, store.location, once=once)
        stack.callback(forwarder.close)
        listeners: list[Listener] = [forwarder]
        if outputs.pages:
            listeners.append(outputs.pages)
        view: _Changes | _Screen = _JsonLines() if as_json else _Lines(console)
        if console.is_terminal and not console.is_dumb_terminal and not (as_json or once):
            display = stack.enter_context(Live(console=console, auto_refresh=False))
            view = _Screen(display, interval_seconds)
        if isinstance(view, _Changes) and not once:
            listeners.append(view)
        watcher = Watcher(
            store,
            listeners,
            interval_seconds=interval_seconds,
            keep_seconds=keep_seconds,
            follows_entries=any(recorder.reads_entries for recorder in outputs.recorders.values()),
        )
        stack.callback(watcher.close)
        if once:
            _look_once(watcher, outputs)
            _print_once(watcher, console, as_json=as_json)
            return any(status.hangs for status in watcher.runs.values())
        while True:
            _advance(watcher, outputs, repeat=True)
            view.refresh(watcher)
            time.sleep(min(interval_seconds, _TICK_SECONDS))


def _advance(watcher: Watcher, outputs: Outputs, *, repeat: bool) -> None:
    watcher.advance(repeat=repeat)
    if outputs.pages:
        outputs.pages.note_others(watcher.errors.values(), len(watcher.old_runs))


def _look_once(watcher: Watcher, outputs: Outputs) -> None:
    with progress("Reading runs") as show_progress:
        while not watcher.has_seen_all:
            time.sleep(_TICK_SECONDS / 10)
            _advance(watcher, outputs, repeat=False)
            show_progress(*watcher.first_looks)


def _print_once(watcher: Watcher, console: Console, *, as_json: bool) -> None:
    if watcher.errors and not (watcher.runs or watcher.old_runs):
        raise JournalError(printable(f"No run could be read. {min(watcher.errors.values())}"))
    if not as_json:
        console.print(Text("\n").join(_table(watcher, console)), soft_wrap=True)
        return
    runs = [_as_json(status) for status in watch_runs_view.by_urgency(watcher.runs.values())]
    data = {"runs": runs, "unreadable": watcher.errors, "old_runs": len(watcher.old_runs)}
    click.echo(json.dumps(data, allow_nan=False))
