"""Stops everything behind a measurement, in order, within one deadline."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from recorders.capture import torchrun_error_file
from recorders.capture.parts import Parts
from recorders.events import Event

if TYPE_CHECKING:
    from recorders.summary import Summary

#: The shares of the remaining time that may go on each wait.
_TENSORS_SHARE = 0.2
_SAMPLERS_SHARE = 0.1
_HISTORY_SHARE = 0.3
_JOURNAL_SHARE = 0.9
#: The recorders must be done this long before the deadline, or a tenth of the time if that is
#: less, so that the journal can still get their last failures.
_RECORDER_MARGIN_SECONDS = 0.3
_JOURNAL_MARGIN_SECONDS = 0.25
_SAMPLERS_WAIT_SECONDS = 0.5
_LOG_WAIT_SECONDS = 1.0
_IDLE_THREAD_WAIT_SECONDS = 0.1


def finish(
    parts: Parts,
    stopped_mono_ns: int,
    deadline: float,
    guarded: Callable[[Callable[[], object]], object],
    log_counters: Callable[[], object],
) -> None:
    """Ends the job, makes the final export, closes the journal and gives back the ring.

    Args:
        parts: What to stop.
        stopped_mono_ns: When a job that is still open ends.
        deadline: The `time.monotonic()` by which to be done.
        guarded: Runs a function under the drain's lock, and contains its errors.
        log_counters: Logs the counters that have not been logged yet.
    """
    drain = parts.drain
    failed: list[Summary] = []

    def seconds_left(share: float = 1.0) -> float:
        return max(0.0, deadline - time.monotonic()) * share

    def end_job() -> None:
        drain.catch_up(deadline)
        if drain.timeline.open_attempt:
            drain.reader.write_own(Event.END_JOB, stopped_mono_ns)
            drain.catch_up(deadline)

    def summarize_failure() -> None:
        attempts = drain.timeline.state.attempts
        if attempts and attempts[-1].verdict == "failed":
            failed.append(parts.summary.for_export())

    def export_finally() -> None:
        drain.catch_up(deadline)
        margin = min(_RECORDER_MARGIN_SECONDS, parts.config.shutdown_seconds / 10)
        parts.recorders.publish_all(parts.summary.for_export, drain.timeline.job, deadline - margin)
        log_counters()

    def close_drain() -> None:
        drain.catch_up(deadline)
        drain.close()

    parts.stacks.stop()
    parts.clock.stop()
    parts.journal.is_ending = True
    drain.reader.is_hurried = True
    # First, so that the job has ended even if the process is killed during the waits below.
    guarded(end_job)
    samplers_seconds = min(_SAMPLERS_WAIT_SECONDS, seconds_left(_SAMPLERS_SHARE))
    parts.samplers.stop(samplers_seconds, has_failed=parts.has_failed)
    if os.environ.get(torchrun_error_file.ERROR_FILE_VARIABLE):
        guarded(summarize_failure)
        for summary in failed:
            torchrun_error_file.report_failure(summary)
    parts.writer.tensors.stop(seconds_left(_TENSORS_SHARE))
    parts.history.wait_for_first_try(seconds_left(_HISTORY_SHARE))
    parts.history.stop()
    guarded(export_finally)
    parts.recorders.join_until(deadline - min(_JOURNAL_MARGIN_SECONDS, seconds_left(0.1)))
    guarded(close_drain)
    parts.journal.finish(deadline)
    parts.journal.join(seconds_left(_JOURNAL_SHARE))
    parts.files.release_ring(is_saved=parts.journal.is_complete)
    parts.log.stop()
    parts.log.join(min(_LOG_WAIT_SECONDS, seconds_left(0.5)))
    for thread in (parts.stacks.timer, parts.clock, parts.history):
        if thread:
            thread.join(min(_IDLE_THREAD_WAIT_SECONDS, seconds_left(0.5)))
