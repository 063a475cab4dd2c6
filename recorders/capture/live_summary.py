"""Summarizes a running process, for its recorders and for `Measurement.summary`."""

from __future__ import annotations

import importlib
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from recorders import summary as summary_types
from recorders._threads.background import signals_blocked
from recorders.analysis.timeline.timeline import Liveness
from recorders.capture.drain import Drain
from recorders.capture.history_thread import HistoryThread
from recorders.capture.read_ahead import ReadAhead
from recorders.job.model import Job

if TYPE_CHECKING:
    from recorders.summary import Summary

#: They are read now and run when first needed, since by then the process may open no more files.
_SUMMARY_MODULES = ReadAhead("recorders.summary.findings", "recorders.summary.run")


def blank_summary(job: Job) -> Summary:
    """Returns the summary of a process that has measured nothing."""
    _SUMMARY_MODULES.ensure_imported()
    return summary_types.Summary(job.run, job.metadata, whole_run=False)


def import_analysis() -> None:
    """Imports what `build` needs. A fork during an import on our thread would leave it locked."""
    importlib.import_module("recorders.analysis.summarize")


class LiveSummary:
    """Joins the process's own timeline to the earlier attempts, where it has read those."""

    def __init__(self, drain: Drain, history: HistoryThread) -> None:
        self._drain = drain
        self._history = history
        self._latest: Summary | None = None
        self._is_refreshing = False

    def refresh(self) -> Summary:
        """Drains the ring, and returns the summary so far, or the last one if that fails."""
        with self._drain.lock:
            if self._latest is None:
                # A signal handler that asked for a summary now would find its modules half loaded.
                with signals_blocked():
                    self._latest = blank_summary(self._drain.timeline.job)
            if self._is_refreshing:
                # A signal handler has interrupted this very method.
                return self._latest
            try:
                self._is_refreshing = True
                self._drain.record_status()
                self._drain.drain()
                self._latest = self._build()
            except Exception as error:
                # At a limit on open files, for one, the analysis cannot be imported.
                self._drain.count_error(error)
            finally:
                self._is_refreshing = False
            return self._latest

    def for_routine_export(self) -> Summary:
        """Is like `for_export`, but a small slowdown may show up to a minute later."""
        return self.for_export(is_routine=True)

    def for_export(self, *, is_routine: bool = False) -> Summary:
        """Returns the summary of what has been drained. The caller holds the drain's lock."""
        try:
            return self._build(is_routine=is_routine)
        except Exception as error:
            self._drain.count_error(error)
            return blank_summary(self._drain.timeline.job)

    def _build(self, *, is_routine: bool = False) -> Summary:
        # A process with only a journal may never need it, and starts sooner without.
        from recorders.analysis.summarize import build_summary

        timeline = self._drain.timeline
        earlier = self._history.timelines
        # Records that are still to be fed may say that what looks open has long ended.
        timeline.observe(Liveness(now_ns=time.monotonic_ns(), is_current=self._drain.is_current))
        if earlier is None or not timeline.state.attempts:
            summary = build_summary([timeline], timeline.job, is_routine=is_routine)
            return replace(summary, whole_run=False)
        return build_summary([*earlier, timeline], timeline.job, is_routine=is_routine)
