"""Keeps a directory of pages fresh, for `recorders watch --html`."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from recorders._threads import BackgroundThread
from recorders._threads.throttled_log import ThrottledLog
from recorders.analysis.step_profile import step_profile
from recorders.errors import JournalError
from recorders.events import Entry
from recorders.journal.stores.local import Directory, make_directories
from recorders.journal.stores.locations import absolute_path, is_url
from recorders.report import watch_runs_view
from recorders.report.html import run_page
from recorders.report.html.document import plotly_source, render_template
from recorders.runs.forward import state_of
from recorders.runs.run import Run
from recorders.runs.watching.status import RunStatus
from recorders.runs.watching.workers import Workers

INDEX = "index.html"
_PLOTLY = "plotly.min.js"
_MAX_NAME_CHARACTERS = 80
#: Drawing may take this part of a core, and save up this much for a burst of news.
_CPU_SHARE = 0.03
_BURST_SECONDS = 10.0
#: A huge run's page waits for its own cost. It takes only this much from the other runs.
_MAX_SHARED_COST_SECONDS = 1.0
#: With CPU time to spare, a page whose numbers have changed is this many intervals old at most.
_PAGE_INTERVALS = 15
_RETRY_SECONDS = 10.0
_TICK_SECONDS = 0.1


def page_name(run: str) -> str:
    """Return a file name that is safe in any URL, and that no other run shares."""
    words = re.sub(r"[^A-Za-z0-9_]+", "-", run).strip("-")[:_MAX_NAME_CHARACTERS]
    checksum = hashlib.sha256(run.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"run-{words}-{checksum}.html"


@dataclass(eq=False, kw_only=True)
class _Page:
    status: RunStatus
    #: The status at which it was last drawn, and whether that is going on now.
    drawn: RunStatus | None = None
    is_drawing: bool = False
    exists: bool = False
    is_deleted: bool = False
    #: On `time.monotonic()`: when it may be drawn again for news, and for newer numbers.
    news_due: float = 0.0
    regular_due: float = 0.0

    @property
    def is_stale(self) -> bool:
        return self.drawn is None or self.drawn.summary is not self.status.summary

    @property
    def has_news(self) -> bool:
        return self.drawn is None or state_of(self.drawn.summary) != state_of(self.status.summary)


class LivePages:
    """A listener that writes an index and a page for each run, on threads of its own.

    A page is drawn from its own reading of the run, so drawing never holds up the watching.

    Args:
        directory: Where the pages go.
        interval_seconds: The watcher's time between two looks.

    Raises:
        JournalError: The directory cannot be written.
    """

    def __init__(self, directory: str, interval_seconds: float) -> None:
        if is_url(directory) or not directory:
            raise JournalError("--html takes a directory on this host, for a web server to share.")
        self._directory = absolute_path(directory)
        self._interval_seconds = interval_seconds
        self._failures = ThrottledLog("Writing a page")
        self._workers = Workers("pages")
        self._pages: dict[str, _Page] = {}
        self._deleted: list[str] = []
        self._others: tuple[list[str], int] = ([], 0)
        self._is_index_stale = True
        self._index_due = 0.0
        self._credit_seconds = _BURST_SECONDS
        self._is_closing = threading.Event()
        self._write(_PLOTLY, plotly_source())
        self._thread = BackgroundThread("pages", self._run)
        self._thread.start()

    def update(self, status: RunStatus, entries: Sequence[Entry]) -> None:
        page = self._pages.get(status.location)
        if page is None:
            self._pages[status.location] = _Page(status=status)
        elif _version(page.status) != _version(status):
            page.status = status
        else:
            return
        self._is_index_stale = True

    def remove(self, location: str, *, is_deleted: bool) -> None:
        """Take a run off the index. Its page stays, for old links, unless the run was deleted."""
        page = self._pages.pop(location, None)
        if page and is_deleted:
            page.is_deleted = True
            self._deleted.append(page_name(page.status.name))
        self._is_index_stale = True

    def note_others(self, errors: Collection[str], old_runs: int) -> None:
        """Take what the index says of the runs that have no page."""
        others = (sorted(errors), old_runs)
        if others != self._others:
            self._others = others
            self._is_index_stale = True

    def close(self, deadline: float) -> None:
        """Bring the pages up to date until a `time.monotonic()` at most, and then the index."""
        self._is_closing.set()
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(_TICK_SECONDS)
        self._workers.cancel()
        if self._thread.is_alive():
            self._attempt(self._write_index)

    def _run(self) -> None:
        last_time = time.monotonic()
        while True:
            is_closing = self._is_closing.is_set()
            now = time.monotonic()
            earned_seconds = _CPU_SHARE * (now - last_time)
            self._credit_seconds = min(_BURST_SECONDS, self._credit_seconds + earned_seconds)
            last_time = now
            page = self._next_page(is_closing=is_closing) if self._workers.has_room else None
            if page:
                page.is_drawing = True
                self._workers.submit(partial(self._draw, page))
            self._workers.start_threads()
            is_done = is_closing and page is None and self._workers.is_idle
            if is_done and self._next_page(is_closing=True):
                continue
            if self._is_index_stale and (is_done or now >= self._index_due):
                self._refresh_index()
            if is_done:
                return
            time.sleep(_TICK_SECONDS / 5 if is_closing else _TICK_SECONDS)

    def _next_page(self, *, is_closing: bool) -> _Page | None:
        """Return the page to draw now. Those with news come first, and may use the reserve."""
        if self._credit_seconds <= 0 and not is_closing:
            return None
        now = time.monotonic()
        stale = [page for page in self._pages.copy().values() if page.is_stale]
        stale = [page for page in stale if not page.is_drawing]
        due = [page for page in stale if is_closing or (now >= page.news_due and page.has_news)]
        if not due and self._credit_seconds > _BURST_SECONDS / 2:
            due = [page for page in stale if now >= page.regular_due]
        return min(due, key=_drawing_order, default=None)

    def _draw(self, page: _Page) -> None:
        status = page.status
        began_cpu = time.thread_time()
        is_written = self._attempt(partial(self._write_page, status))
        cpu_seconds = time.thread_time() - began_cpu
        self._credit_seconds -= min(cpu_seconds, _MAX_SHARED_COST_SECONDS)
        now = time.monotonic()
        # The first page also pays for the imports.
        rest_seconds = cpu_seconds / _CPU_SHARE if page.exists else cpu_seconds
        page.regular_due = now + max(_PAGE_INTERVALS * self._interval_seconds, rest_seconds)
        page.news_due = now + (cpu_seconds if is_written else max(_RETRY_SECONDS, rest_seconds))
        if is_written or self._is_closing.is_set():
            page.drawn = status
        if is_written and not page.exists:
            page.exists = True
            self._is_index_stale = True
        if page.is_deleted:  # The run went while its page was being drawn.
            self._deleted.append(page_name(status.name))
            self._is_index_stale = True
        page.is_drawing = False

    def _write_page(self, status: RunStatus) -> None:
        def draw(run: Run) -> str:
            summary = replace(run.summary(), run=status.name)
            profile = step_profile(run.leader_ledger, None, None)
            return run_page.render(run, summary, profile=profile, plotly_url=_PLOTLY)

        text = Run(status.location).refresh().answer(draw)
        self._write(page_name(status.name), text)

    def _refresh_index(self) -> None:
        self._is_index_stale = False
        began_cpu = time.thread_time()
        pause_seconds = self._interval_seconds
        if not self._attempt(self._write_index):
            self._is_index_stale = True
            pause_seconds = _RETRY_SECONDS
        # The index may take a third of the budget.
        cpu_seconds = time.thread_time() - began_cpu
        self._credit_seconds -= cpu_seconds
        self._index_due = time.monotonic() + max(pause_seconds, 3 * cpu_seconds / _CPU_SHARE)

    def _write_index(self) -> None:
        pages = self._pages.copy()
        statuses = watch_runs_view.by_urgency(page.status for page in pages.values())
        errors, old_runs = self._others
        rows = [
            {
                "summary": replace(status.summary, run=status.name),
                "state": watch_runs_view.state(status),
                "finding": watch_runs_view.latest_finding(status),
                "page": page_name(status.name) if pages[status.location].exists else None,
            }
            for status in statuses
        ]
        tally = watch_runs_view.tally(statuses, old_runs)
        text = render_template("watch.html", now=time.time(), tally=tally, rows=rows, errors=errors)
        self._write(INDEX, text)
        linked = {page_name(page.status.name) for page in self._pages.copy().values()}
        while self._deleted:
            name = self._deleted.pop()
            if name not in linked:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(self._directory, name))

    def _attempt(self, write: Callable[[], None]) -> bool:
        try:
            write()
        except Exception as error:
            self._failures.failed(error)
            return False
        return True

    def _write(self, name: str, text: str) -> None:
        """Replace a file in one step, unless it holds that text already."""
        data = text.encode(errors="backslashreplace")
        store = Directory(self._directory)
        with contextlib.suppress(OSError):
            if store.read(name, 0, len(data) + 1) == data:
                return
        try:
            make_directories(self._directory)
            store.create(name, data)
        except OSError as error:
            raise JournalError(
                f"Cannot write {name} in {self._directory}: {error.strerror or error}. "
                "Give --html a writable directory."
            ) from error


def _version(status: RunStatus) -> object:
    """Return a value that changes whenever the run's page would."""
    causes = [finding.root_cause for finding in status.summary.findings]
    return status.summary.end, state_of(status.summary), causes


def _drawing_order(page: _Page) -> tuple[bool, float]:
    """Put runs in trouble first, and then the pages that have waited longest."""
    is_well = watch_runs_view.state(page.status) in ("running", "completed")
    return is_well, page.regular_due
