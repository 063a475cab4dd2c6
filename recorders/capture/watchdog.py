"""Notices a stall while it happens."""

from __future__ import annotations

import logging

from recorders._encoding import NO_STEP
from recorders._text import duration, printable
from recorders.analysis.diagnosis.phrases import ABORTED, may_wait_for_leader, place
from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.state import StallCandidate
from recorders.analysis.timeline.timeline import Timeline
from recorders.capture.ring_writer import RingWriter
from recorders.capture.stack_dumps import all_stacks
from recorders.config.schema import Config
from recorders.events import Event

_log = logging.getLogger("recorders")
#: The status of a process that the watchdog ends, as of one that `timeout` ends.
ABORT_STATUS = 124
_RECENT_SUSPECTS = 4


def gil_patience(config: Config) -> float:
    """How long Python may stand still before faulthandler dumps the stacks, or ends the process."""
    limits = config.limits
    if config.abort_after_seconds is None:
        return max(limits.stall_after_seconds, 2 * config.drain_seconds)
    # Nothing can then tell what the process is in the middle of, so allow the longest limit.
    longest = stall_rule.limit(limits, "", [], first_step=False) / 1e9
    return max(
        config.abort_after_seconds, longest, *limits.stall_limits.values(), 2 * config.drain_seconds
    )


class Watchdog:
    """Runs on the pump, just after a drain."""

    def __init__(self, config: Config, timeline: Timeline, intake: RingWriter) -> None:
        self._config, self._timeline, self._intake = config, timeline, intake
        self._stall: StallCandidate | None = None
        #: Whether the log has had a warning of it.
        self._warned = False
        self._checked = 0
        #: Set once the process should be ended.
        self.abort = False

    def check(self, now: int) -> bool:
        """Says whether a stall began or ended."""
        clockwork, before = self._timeline.meter.clockwork, self._stall
        attempt, since, self._checked = clockwork.attempt, self._checked, now
        stalled = [span for span in clockwork.open_spans(now) if self._is_stall(span)]
        ended: list[StallCandidate] = []
        if attempt and not attempt.verdict:
            recent = attempt.suspects[-_RECENT_SUSPECTS:]
            ended = [span for span in recent if span.end > since and self._is_stall(span)]
        if before and not any(span.start == before.start for span in stalled):
            self._stall = None
            if attempt and not attempt.verdict:
                self._recover(next((s for s in ended if s.start == before.start), before))
        elif ended and not before:
            # It began and ended with no check in between, as when native code held the GIL.
            step = None if ended[-1].step == NO_STEP else ended[-1].step
            self._note(ended[-1], stall_rule.phase_name(ended[-1].label), step, {})
            self._warn(ended[-1], stall_rule.phase_name(ended[-1].label), step, "")
            self._recover(ended[-1])
        if stalled:
            self._attend(stalled[-1], now)
        return self._stall is not before or bool(ended)

    def _is_stall(self, span: StallCandidate) -> bool:
        limit = stall_rule.limit(self._config.limits, span.label, span.earlier, span.first_step)
        return span.own > limit

    def _attend(self, stall: StallCandidate, now: int) -> None:
        step, phase, _ = self._timeline.meter.clockwork.position(now)
        if not self._stall:
            self._stall = stall
            self._note(stall, phase, step, {"stacks": all_stacks()})
        if not self._warned:
            self._warn(stall, phase, step, " The stacks of all threads are in the journal.")
        limit = self._config.abort_after_seconds
        if self._warned and limit is not None and stall.own > limit * 1e9 and not self.abort:
            self.abort = True
            reason = f"{ABORTED} of {duration(stall.own / 1e9)}"
            _log.error("Ending the process (abort_after_seconds): %s.", reason)
            self._intake.note(Event.EXIT, {"code": ABORT_STATUS, "reason": reason})

    def _note(
        self, stall: StallCandidate, phase: str, step: int | None, more: dict[str, str]
    ) -> None:
        self._warned = False
        details = {"phase": phase, "step": step, "seconds": stall.own / 1e9}
        self._intake.note(Event.STALL, {**details, **more})

    def _warn(self, stall: StallCandidate, phase: str, step: int | None, more: str) -> None:
        job = self._timeline.job
        if may_wait_for_leader(job, self._config.limits, phase, stall.own):
            return
        self._warned = True
        _log.warning(
            "Rank %d on %s has stalled: %s %s.%s",
            job.rank,
            printable(job.host),
            duration(stall.own / 1e9),
            place(step, phase, None, None),
            more,
        )

    def _recover(self, stall: StallCandidate) -> None:
        seconds = stall.own / 1e9
        if self._warned:
            _log.warning("Rank %d recovered after %s.", self._timeline.job.rank, duration(seconds))
        self._intake.note(Event.RECOVERY, {"seconds": seconds})
