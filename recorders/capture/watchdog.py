"""Notices a stall while it happens."""

from __future__ import annotations

import logging

from recorders.analysis import stalls
from recorders.analysis.state import Suspect
from recorders.analysis.timeline import Timeline
from recorders.capture.intake import Intake
from recorders.capture.stacks import all_stacks
from recorders.config import Config
from recorders.events import Event
from recorders.text import duration, printable

_log = logging.getLogger("recorders")
#: The status of a process that the watchdog ends, as of one that `timeout` ends.
ABORT_STATUS = 124


def gil_patience(config: Config) -> float:
    """How long Python may stand still before faulthandler dumps the stacks, or ends the process."""
    limits = config.limits
    if config.abort_after_seconds is None:
        return max(limits.stall_after_seconds, 2 * config.drain_seconds)
    # Nothing can then tell what the process is in the middle of, so allow the longest limit.
    longest = stalls.limit(limits, "", [], first_step=False) / 1e9
    return max(
        config.abort_after_seconds, longest, *limits.stall_limits.values(), 2 * config.drain_seconds
    )


class Watchdog:
    """Runs on the pump, just after a drain."""

    def __init__(self, config: Config, timeline: Timeline, intake: Intake) -> None:
        self._config, self._timeline, self._intake = config, timeline, intake
        self._stall: Suspect | None = None
        #: Set once the process should be ended.
        self.abort = False

    def check(self, now: int) -> bool:
        """Says whether a stall began or ended."""
        clockwork, before = self._timeline.meter.clockwork, self._stall
        stalled = [
            span
            for span in clockwork.open_spans(now)
            if span.own
            > stalls.limit(self._config.limits, span.label, span.earlier, span.first_step)
        ]
        if before and not any(span.start == before.start for span in stalled):
            self._stall = None
            attempt = clockwork.attempt
            if attempt and not attempt.verdict:
                seconds = (
                    max(
                        (s.own for s in attempt.suspects if s.start == before.start),
                        default=before.own,
                    )
                    / 1e9
                )
                _log.warning(
                    "Rank %d recovered after %s.", self._timeline.job.rank, duration(seconds)
                )
                self._intake.note(Event.RECOVERY, {"seconds": seconds})
        if stalled:
            if not self._stall:
                self._stall = stalled[-1]
                self._report(self._stall, now)
            limit = self._config.abort_after_seconds
            if limit is not None and stalled[-1].own > limit * 1e9 and not self.abort:
                self.abort = True
                reason = f"aborted after a stall of {duration(stalled[-1].own / 1e9)}"
                _log.error("Ending the process (abort_after_seconds): %s.", reason)
                self._intake.note(Event.EXIT, {"code": ABORT_STATUS, "reason": reason})
        return self._stall is not before

    def _report(self, stall: Suspect, now: int) -> None:
        job, position = self._timeline.job, self._timeline.meter.clockwork.position(now)
        details = {"phase": position.phase, "step": position.step, "seconds": stall.own / 1e9}
        self._intake.note(Event.STALL, {**details, "stacks": all_stacks()})
        _log.warning(
            "Rank %d on %s has stalled: %s in %s%s. The stacks of all threads are in the journal.",
            job.rank,
            printable(job.host),
            duration(stall.own / 1e9),
            printable(position.phase),
            "" if position.step is None else f" at step {position.step}",
        )
