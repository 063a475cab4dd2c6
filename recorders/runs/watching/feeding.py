"""Feeds recorders with many runs. Each kind of recorder has one thread for all of them."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from recorders._text import printable
from recorders._threads import BackgroundThread
from recorders._threads.throttled_log import ThrottledLog
from recorders.backends.many_runs import ManyRunsRecorder
from recorders.base import Recorder, Update
from recorders.config.recorder_names import recorder_name
from recorders.config.schema import Config
from recorders.errors import ConfigError
from recorders.events import Entry
from recorders.job.model import Job
from recorders.registry import RECORDERS
from recorders.runs.forward import state_of, with_counts
from recorders.runs.watching.status import RunStatus
from recorders.summary import Summary

_log = logging.getLogger("recorders")
#: These write into the one run that is open in their tool, where many runs would be mixed up.
_ONE_RUN_ONLY = ("mlflow", "wandb")
#: Recorders get a run until it has been over for this long, which the shipped alerts look back.
_FED_AFTER_END_SECONDS = 3600.0
#: A summary that still holds is exported again this often, so that no alert takes it for stale.
_REPEAT_SECONDS = 30.0
#: The entries that wait for one recorder, from one run.
_MAX_ENTRIES = 16_384
#: The last export of a run that is dropped may keep the other runs waiting for this long.
_LAST_EXPORT_SECONDS = 2.0
_FLUSH_SECONDS = 10.0
#: Runs that fail together are sent together.
_NEWS_FLUSH_SECONDS = 1.0


@dataclass(eq=False, kw_only=True)
class _Feed:
    """One run's way to one recorder."""

    status: RunStatus
    counts: Counter[str]
    entries: deque[Entry] = field(default_factory=partial(deque, maxlen=_MAX_ENTRIES))
    recorder: Recorder | None = None
    is_final: bool = False
    #: The summary that was last queued, and the `time.monotonic()` of that.
    queued_summary: Summary | None = None
    queued_time: float = -math.inf


class _RecorderThread(BackgroundThread):
    """Calls the recorders of one kind. A run that waits gets only its newest summary."""

    def __init__(
        self, name: str, first: Recorder, config: Config, directory: str, *, once: bool
    ) -> None:
        super().__init__(name)
        self.recorder_name = name
        self._first = first
        self._config = config
        self._directory = directory
        self._once = once
        self._export_failures = ThrottledLog(f"The recorder {name}")
        self._flush_failures = ThrottledLog(f"The recorder {name}")
        self._changed = threading.Condition()
        self._feeds: dict[str, _Feed] = {}
        #: Ordered sets: the feeds whose state has changed, and those with newer numbers.
        self._news: dict[_Feed, None] = {}
        self._regular: dict[_Feed, None] = {}
        self._deadline: float | None = None
        self._flush_due = 0.0

    def offer(self, status: RunStatus, entries: Sequence[Entry], counts: Counter[str]) -> None:
        """Queues an export of the run, if one is due."""
        with self._changed:
            feed = self._feeds.get(status.location)
            if feed is None:
                feed = self._feeds[status.location] = _Feed(status=status, counts=counts)
            feed.status = status
            if entries and self._first.reads_entries:
                if (dropped := len(feed.entries) + len(entries) - _MAX_ENTRIES) > 0:
                    self._count(counts, "dropped_entries", dropped)
                feed.entries.extend(entries)
            last = feed.queued_summary
            is_same = last is status.summary
            if last is None or (not is_same and state_of(last) != state_of(status.summary)):
                self._news[feed] = None
            elif self._is_due(feed, is_same=is_same):
                self._regular[feed] = None
            else:
                return
            feed.queued_summary = status.summary
            feed.queued_time = time.monotonic()
            self._changed.notify()

    def remove(self, location: str) -> None:
        """Queues the run's last export."""
        with self._changed:
            if feed := self._feeds.pop(location, None):
                feed.is_final = True
                self._news[feed] = None
                self._changed.notify()

    def finish(self, deadline: float) -> None:
        """Has the thread make every run's last export, and end."""
        with self._changed:
            self._deadline = deadline
            self._changed.notify()

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._news or self._regular or self._deadline is not None,
                    self._flush_due - time.monotonic(),
                )
                if self._deadline is not None:
                    break
                is_news = bool(self._news)
                feed = next(iter(self._news or self._regular), None)
                if feed:
                    self._news.pop(feed, None)
                    self._regular.pop(feed, None)
                is_final = feed is not None and feed.is_final
            if feed:
                self._export(feed, time.monotonic() + _LAST_EXPORT_SECONDS if is_final else None)
                if is_final:
                    self._close(feed.recorder)
            if is_news:
                self._flush_due = min(self._flush_due, time.monotonic() + _NEWS_FLUSH_SECONDS)
            if time.monotonic() >= self._flush_due:
                self._flush(None)
        feeds = list(dict.fromkeys([*self._news, *self._feeds.values()]))
        for feed in feeds:
            self._export(feed, self._deadline)
        self._flush(self._deadline)
        for feed in feeds:
            self._close(feed.recorder)
        if isinstance(self._first, ManyRunsRecorder):
            self._close(self._first)

    def _is_due(self, feed: _Feed, *, is_same: bool) -> bool:
        if len(feed.entries) > _MAX_ENTRIES // 4:
            return True
        interval_seconds = self._config.interval_seconds
        if interval_seconds is None:
            interval_seconds = self._first.default_interval_seconds(feed.status.leader)
        if is_same:
            interval_seconds = max(interval_seconds, _REPEAT_SECONDS)
        return time.monotonic() - feed.queued_time >= interval_seconds

    def _count(self, counts: Counter[str], name: str, amount: int = 1) -> None:
        counts[f"{self.recorder_name}.{name}"] += int(amount)

    def _new_recorder(self) -> Recorder:
        if isinstance(self._first, ManyRunsRecorder):
            return self._first.for_run()
        # All are made, since an option without a recorder's name may be another one's.
        config = self._config
        return RECORDERS.create(config.recorder_type, config.recorder_spec)[self.recorder_name]

    def _export(self, feed: _Feed, deadline: float | None) -> None:
        with self._changed:
            status = feed.status
            entries = list(feed.entries)
            feed.entries.clear()
        update = Update(
            entries=entries,
            summary=with_counts(status.summary, feed.counts),
            job=status.leader,
            final=deadline is not None,
            deadline=deadline,
            count=partial(self._count, feed.counts),
            run_dir=status.location,
        )

        def export() -> None:
            feed.recorder = feed.recorder or self._new_recorder()
            feed.recorder.export(update)

        if not _call(export, self._export_failures):
            self._count(feed.counts, "export_errors")

    def _flush(self, deadline: float | None) -> None:
        is_wanted = deadline is not None or not self._once
        if is_wanted and isinstance(self._first, ManyRunsRecorder):
            update = Update(
                entries=(),
                summary=Summary(""),
                job=Job(""),
                final=deadline is not None,
                deadline=deadline,
                run_dir=self._directory,
            )
            _call(partial(self._first.flush, update), self._flush_failures)
        self._flush_due = time.monotonic() + (self._config.interval_seconds or _FLUSH_SECONDS)

    def _close(self, recorder: Recorder | None) -> None:
        if recorder:
            _call(recorder.close, self._export_failures)


def _call(method: Callable[[], object], failures: ThrottledLog) -> bool:
    try:
        method()
    except BaseException as error:  # Even `SystemExit` must not end the thread.
        failures.failed(error)
        return False
    failures.succeeded()
    return True


def check_serves_many_runs(config: Config) -> None:
    """Raises `ConfigError` if the config selects a recorder that can take only one run."""
    for name in map(recorder_name, config.recorder_type):
        if name in _ONE_RUN_ONLY:
            raise ConfigError(
                f"The recorder {name!r} writes into one {name} run, so it cannot take a directory "
                "of runs. Give `watch` one run's directory, or select the recorder in the job."
            )


class ManyRunsForwarder:
    """A listener that gives each run a recorder of each kind, and starts a thread for each kind.

    Args:
        recorders: One of each kind by name, as the config made them.
        config: Selects the recorders, and sets their intervals.
        directory: The location of the watched directory.
        once: Send what runs share only at the end, so that no file or gateway has just some runs.
    """

    def __init__(
        self, recorders: Mapping[str, Recorder], config: Config, directory: str, *, once: bool
    ) -> None:
        self._shutdown_seconds = config.shutdown_seconds
        self._counts: dict[str, Counter[str]] = {}
        self._threads = [
            _RecorderThread(name, recorder, config, directory, once=once)
            for name, recorder in recorders.items()
        ]
        for thread in self._threads:
            thread.start()

    def update(self, status: RunStatus, entries: Sequence[Entry]) -> None:
        if (status.ended_seconds_ago or 0) > _FED_AFTER_END_SECONDS:
            self.remove(status.location, is_deleted=False)
            return
        counts = self._counts.setdefault(status.location, Counter())
        for thread in self._threads:
            thread.offer(status, entries, counts)

    def remove(self, location: str, *, is_deleted: bool) -> None:
        if self._counts.pop(location, None) is not None:
            for thread in self._threads:
                thread.remove(location)

    def close(self) -> None:
        """Sends every run's final update, and waits `shutdown_seconds` at most."""
        deadline = time.monotonic() + self._shutdown_seconds
        for thread in self._threads:
            thread.finish(deadline)
        for thread in self._threads:
            if not thread.join_until(deadline):
                name = printable(thread.recorder_name)
                _log.warning("The recorder %s did not finish within shutdown_seconds.", name)
