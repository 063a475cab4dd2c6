"""Reads one run of many, and summarises it only when that is due."""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Callable
from dataclasses import replace

from recorders.analysis.timeline.timeline import Timeline
from recorders.events import Entry
from recorders.journal.stores.base import Store
from recorders.runs.forward import LeaderEntries, forget_old_steps, state_of
from recorders.runs.run import Run
from recorders.runs.watching.budget import Budget
from recorders.runs.watching.status import RunStatus
from recorders.summary import Summary

#: The steps of a run's other ranks together that are kept for comparing them.
_KEPT_ROWS = 16_000
#: Even news waits for this many times what the last summary cost.
_REST_AFTER_SUMMARY = 5
#: While no rank takes a step, a summary is due each time that has lasted this much longer.
_STANDSTILL_GROWTH = 1.25
#: While a run has no straggler and no news, one summary in this many looks for stragglers.
_SUMMARIES_PER_COMPARISON = 4


class FollowedRun:
    """A run whose journals are held in memory.

    Reading what is new is cheap, and a summary is not. So each look compares a few signs of life
    with those of the last summary. If they are the same, the next summary waits for its budget.

    Args:
        store: The run's directory.
        name: The name to give it.
        summaries: The budget of all runs' summaries.
        entries_since_epoch_ns: If set, the leader's entries are followed, as in `LeaderEntries`.
    """

    def __init__(
        self, store: Store, name: str, summaries: Budget, entries_since_epoch_ns: int | None
    ) -> None:
        self._run = Run(store, reopens=True)
        self._name = name
        self._location = store.location
        self._summaries = summaries
        self._entries = None
        if entries_since_epoch_ns is not None:
            self._entries = LeaderEntries(self._run, entries_since_epoch_ns)
        self._status: RunStatus | None = None
        self._signs: object = None
        self._records = 0
        #: Runs that were found together take turns at the search for stragglers.
        self._summary_count = zlib.crc32(ascii(name).encode())
        #: All of these are on `time.monotonic()`.
        self._summary_due = 0.0
        self._news_due = 0.0
        self._last_step_time = 0.0
        self._steps = -1
        #: When its last process was last seen, in epoch seconds, or None while any runs.
        self.ended_epoch_s: float | None = None

    def read(self, progress: Callable[[int, int], object]) -> list[Entry]:
        """Reads what is new, and returns the leader's new entries if those are followed."""
        run = self._run.refresh(progress)
        timelines = self._timelines()
        self.ended_epoch_s = None
        if timelines and not any(map(_is_running, timelines)):
            self.ended_epoch_s = max(item.epoch(item.last_seen_ns) for item in timelines)
        return self._entries.take() if self._entries and run.processes else []

    @property
    def has_journals(self) -> bool:
        return bool(self._run.processes)

    @property
    def has_live_process(self) -> bool:
        """Whether any of its processes may still write, even if its job has ended."""
        return any(timeline.now is not None for timeline in self._timelines())

    def status(self, *, force: bool = False) -> RunStatus | None:
        """Returns the status, with a new summary if one is due, or None before the first event."""
        timelines = self._timelines()
        if not any(timeline.state.attempts for timeline in timelines):
            return None
        now = time.monotonic()
        signs = (list(map(_signs_of_life, timelines)), self._standstill_level(timelines, now))
        records = sum(timeline.state.next for timeline in timelines)
        has_news = signs != self._signs and now >= self._news_due
        has_changed = records != self._records or self.ended_epoch_s is None
        if force or self._status is None or has_news or (has_changed and now >= self._summary_due):
            self._status = self._summarize(is_routine=not force and signs == self._signs)
            self._signs = signs
            self._records = records
        return self._status

    def _timelines(self) -> list[Timeline]:
        return [process.timeline for process in self._run.processes]

    def _summarize(self, *, is_routine: bool) -> RunStatus:
        began_cpu = time.thread_time()
        if self._status:
            # A journal that was opened again would have all its steps fetched.
            forget_old_steps(self._run, _KEPT_ROWS)
        self._summary_count += 1
        summary = None
        if is_routine and self._status and self._summary_count % _SUMMARIES_PER_COMPARISON:
            summary = self._updated(self._status.summary)
        status = RunStatus(
            name=self._name,
            location=self._location,
            summary=replace(summary or self._run.summary(), run=self._name),
            leader=replace(self._run.leader, run=self._name),
        )
        forget_old_steps(self._run, _KEPT_ROWS)
        cpu_seconds = time.thread_time() - began_cpu
        now = time.monotonic()
        self._summary_due = now + self._summaries.charge(self, cpu_seconds)
        self._news_due = now + _REST_AFTER_SUMMARY * cpu_seconds
        if self.ended_epoch_s is not None:
            self._summaries.forget(self)
        return status

    def _updated(self, last: Summary) -> Summary | None:
        """Returns a summary without a search for stragglers, or None if it may need one."""
        if self.ended_epoch_s is not None or any(f.kind == "straggler" for f in last.findings):
            return None
        self._run.finds_stragglers = False
        try:
            summary = self._run.summary()
        finally:
            self._run.finds_stragglers = True
        # A new straggler would pass for a slowdown of the whole job.
        if state_of(summary) != state_of(last) or not {*summary.warnings} <= {*last.warnings}:
            return None
        return replace(summary, warnings=last.warnings)

    def _standstill_level(self, timelines: list[Timeline], now: float) -> int:
        """Returns a number that rises while no rank steps, since some hangs leave no record."""
        steps = sum(timeline.step_count for timeline in timelines)
        if steps != self._steps or self.ended_epoch_s is not None:
            self._steps = steps
            self._last_step_time = now
        limit_seconds = min(timeline.header.limits.stall_after_seconds for timeline in timelines)
        if not 0 < limit_seconds < now - self._last_step_time:
            return 0
        return 1 + int(math.log((now - self._last_step_time) / limit_seconds, _STANDSTILL_GROWTH))


def _is_running(timeline: Timeline) -> bool:
    # A notebook's process lives on after its job, and a new one has not begun its job yet.
    has_work = timeline.open_attempt is not None or not timeline.state.attempts
    return timeline.now is not None and has_work


def _signs_of_life(timeline: Timeline) -> object:
    """Returns a value that changes when a process starts, stalls, recovers, fails or ends."""
    last_note_ns = [note[0] for note in timeline.notes[-1:]]
    attempts = len(timeline.state.attempts)
    return _is_running(timeline), timeline.liveness.is_suspended, attempts, last_note_ns
