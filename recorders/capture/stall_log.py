"""What the watchdog writes to the log and to the journal. Both stay small with many stalls."""

from __future__ import annotations

import time

from recorders._text import duration, printable
from recorders.analysis.diagnosis.hangs.snapshots import SNAPSHOT
from recorders.analysis.diagnosis.phrases import ABORTED, place
from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.state import LearnedWork
from recorders.capture.log_thread import LogThread
from recorders.capture.ring_writer import RingWriter
from recorders.capture.stack_dumps import MAX_STACKS_BYTES, all_stacks
from recorders.events import Event
from recorders.job.model import Job

#: The status of a process that the watchdog ends, as of one that `timeout` ends.
ABORT_STATUS = 124
#: This many stalls are logged, and saved with every stack. After them one is at this interval.
_UNTHROTTLED_STALLS = 20
_THROTTLED_INTERVAL_SECONDS = 600.0
#: The others keep the top of the training thread's stack.
_SHORT_STACKS_BYTES = 1000


class _Throttle:
    """Lets the first few through, and then one in a while."""

    def __init__(self) -> None:
        self._count = 0
        self._passed_at = 0.0

    def passes(self) -> bool:
        now = time.monotonic()
        self._count += 1
        is_throttled = self._count > _UNTHROTTLED_STALLS
        if is_throttled and now - self._passed_at < _THROTTLED_INTERVAL_SECONDS:
            return False
        self._passed_at = now
        return True


class StallLog:
    """Words the watchdog's events."""

    def __init__(self, job: Job, writer: RingWriter, log: LogThread) -> None:
        self._job = job
        self._writer = writer
        self._log = log
        self._stacks_throttle = _Throttle()
        self._log_throttle = _Throttle()
        self._has_stacks = False
        self._is_logged = False
        self._has_ever_logged = False

    def record_stall(
        self,
        phase: str,
        step: int | None,
        stall_ns: int,
        thread: int | None,
        collectives: object = None,
    ) -> None:
        """Writes a `STALL`, with the stacks if `thread`, the training thread, is still in it.

        `collectives` is the stored snapshot of them. It is kept whenever all stacks are.
        """
        details: dict[str, object] = {"phase": phase, "step": step, "seconds": stall_ns / 1e9}
        self._has_stacks = thread is not None
        self._is_logged = False
        if self._has_stacks:
            is_whole = self._stacks_throttle.passes()
            max_bytes = MAX_STACKS_BYTES if is_whole else _SHORT_STACKS_BYTES
            details["stacks"] = all_stacks(thread, max_bytes)
            if is_whole and collectives:
                details[SNAPSHOT] = collectives
        self._writer.note(Event.STALL, details)

    def warn(self, phase: str, step: int | None, stall_ns: int) -> None:
        """Logs the stall that was last recorded."""
        if not self._log_throttle.passes():
            return
        self._is_logged = True
        self._has_ever_logged = True
        self._log.warning(
            "Rank %d on %s has stalled: %s %s.%s",
            self._job.rank,
            printable(self._job.host),
            duration(stall_ns / 1e9),
            place(step, phase, None, None),
            " The stacks of all threads are in the journal." if self._has_stacks else "",
        )

    def record_recovery(self, stall_ns: int) -> None:
        seconds = stall_ns / 1e9
        if self._is_logged:
            self._log.warning("Rank %d recovered after %s.", self._job.rank, duration(seconds))
        self._writer.note(Event.RECOVERY, {"seconds": seconds})

    def record_abort(self, stall_ns: int) -> None:
        reason = f"{ABORTED} of {duration(stall_ns / 1e9)}"
        self._writer.note(Event.EXIT, {"code": ABORT_STATUS, "kind": "abort", "reason": reason})
        self._log.error(
            "Ending the process (abort_after_seconds): %s. If this was work, put it in a "
            "measurement.phase() or call measurement.record_progress() during it.",
            reason,
        )

    def retract(self, work: LearnedWork) -> None:
        """Says that what was logged as stalls has proved to be work."""
        if not self._has_ever_logged:
            return
        if work.kind == "recurring":
            message = "Rank %d: the long waits in %s (about %s each) recur at a steady period."
        else:
            message = "Rank %d: %s now takes about %s every time, which is its new pace."
        self._log.warning(
            message + " They were not stalls, and now count as work.",
            self._job.rank,
            printable(stall_rule.phase_name(work.label)),
            duration(work.typical_ns / 1e9),
        )
