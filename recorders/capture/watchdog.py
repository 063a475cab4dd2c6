"""Notices a stall while it happens, and decides when `abort_after_seconds` has passed."""

from __future__ import annotations

import sys
import threading
from functools import partial

from recorders._encoding import NO_STEP
from recorders._threads import BackgroundThread
from recorders.analysis.diagnosis.phrases import may_wait_for_leader
from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.state import AttemptState, StallCandidate
from recorders.analysis.timeline.timeline import Timeline
from recorders.capture import exceptions, process_info
from recorders.capture.clock_thread import ClockThread
from recorders.capture.collectives_thread import current_snapshot
from recorders.capture.exception_details import origin
from recorders.capture.exit_hooks import EARLIER_MARK
from recorders.capture.ring_writer import RingWriter
from recorders.capture.stack_dumps import code_position
from recorders.capture.stall_log import StallLog
from recorders.config.schema import Config

_RECENT_CANDIDATES = 4
#: On a busy machine a thread may wait a good part of a second to run, with the GIL free.
_SHORTEST_GIL_SECONDS = 1.0
#: A resumed loader may skip its batches within one call, in either of these phases.
_RESUMING_PHASES = ("data_loading", "checkpoint_restore")
#: It then counts as working while it uses this share of a core, and more than a clock tick or two.
_BUSY_CPU_SHARE = 0.005
_BUSY_CPU_SECONDS = 0.02


def _first_time_limit_ns(config: Config) -> int:
    """Returns the limit of a phase whose typical time is not known."""
    return stall_rule.limit(config.limits, "", [], first_step=False)


def shortest_limit_seconds(config: Config) -> float:
    """Returns the time within which nothing counts as stalled."""
    return min([config.limits.stall_after_seconds, *config.limits.stall_limits.values()])


def gil_limits(config: Config) -> tuple[float, float | None]:
    """Returns how long the GIL may be held before the stacks are saved, and before an abort."""
    limits = config.limits
    dump_seconds = max(limits.stall_after_seconds, _SHORTEST_GIL_SECONDS)
    if config.abort_after_seconds is None:
        return dump_seconds, None
    # Nothing can then tell what the process is in the middle of, so allow the longest limit.
    longest = _first_time_limit_ns(config) / 1e9
    abort_seconds = max(config.abort_after_seconds, longest, *limits.stall_limits.values())
    return dump_seconds, max(abort_seconds, dump_seconds)


class Watchdog:
    """Runs on the drain thread, just after a drain. Frozen time counts towards nothing here."""

    def __init__(
        self,
        config: Config,
        timeline: Timeline,
        writer: RingWriter,
        clock: ClockThread,
        log: StallLog,
    ) -> None:
        self._config = config
        self._shortest_limit_ns = int(shortest_limit_seconds(config) * 1e9)
        self._timeline = timeline
        self._writer = writer
        self._clock = clock
        self._log = log
        self._stall: StallCandidate | None = None
        #: False while the stall may only be a wait for the leader.
        self._is_confirmed = False
        self._checked_mono_ns = 0
        self._learned: set[tuple[str, str, int]] = set()
        #: When a resuming loader was last seen to work, and its CPU time by then.
        self._busy_mono_ns = 0
        self._busy_cpu_seconds = 0.0
        #: Where the training thread was at the last look, and when it was last seen to have moved.
        self._code_position: list[tuple[int, int]] = []
        self._moved_mono_ns = 0
        #: Set once the process should be ended.
        self.should_abort = False

    def check(self, now_ns: int) -> bool:
        """Looks at the timeline at a monotonic time, and says whether a stall began or ended."""
        if not self._clock.is_current(now_ns):
            return False
        before = self._stall
        attempt = self._timeline.open_attempt
        is_healthy = attempt is not None and not attempt.verdict
        open_spans = self._timeline.open_spans(now_ns) if self._may_be_stalled(now_ns) else []
        stalled = self._stalls_among(open_spans)
        ended = self._ended_stalls(attempt) if attempt and is_healthy else []
        self._checked_mono_ns = now_ns
        if before and not any(span.start == before.start for span in stalled):
            self._stall = None
            if is_healthy:
                whole = next((span for span in ended if span.start == before.start), before)
                self._log.record_recovery(whole.own)
        elif ended and not before:
            self._report_missed(ended[-1])
        if attempt and stalled:
            self._report_ongoing(stalled[-1], now_ns)
            if stalled[-1].start == open_spans[-1].start:
                self._consider_abort(attempt, stalled[-1], now_ns)
        if is_healthy:
            self._look_for_stuck_cleanup(now_ns)
        self._retract_learned_work()
        return self._stall is not before or bool(ended)

    # Stalls.

    def _may_be_stalled(self, now_ns: int) -> bool:
        """Says cheaply whether anything that is open can have passed any limit."""
        state = self._timeline.state
        spans = [state.fixed[0], *state.open_phases.get(state.thread, ())]
        return max(span.own for span in spans) + now_ns - state.last >= self._shortest_limit_ns

    def _stalls_among(self, spans: list[StallCandidate]) -> list[StallCandidate]:
        """Returns the stalls, each with only the time that counts."""
        counted = [self._counted(span) for span in spans if self._timeline.is_stall(span)]
        return [span for span in counted if self._timeline.is_stall(span)]

    def _counted(self, span: StallCandidate) -> StallCandidate:
        """Leaves out frozen time, and the time before the latest `record_progress`."""
        self_ns = span.own - self._clock.frozen_ns(span.start, span.end)
        since_progress_ns = self._running_ns(self._writer.progress_mono_ns, span.end)
        return span._replace(own=max(0, min(self_ns, since_progress_ns)))

    def _running_ns(self, start_ns: int, end_ns: int) -> int:
        return end_ns - start_ns - self._clock.frozen_ns(start_ns, end_ns)

    def _ended_stalls(self, attempt: AttemptState) -> list[StallCandidate]:
        recent = attempt.suspects[-_RECENT_CANDIDATES:]
        ended = [span for span in recent if span.end > self._checked_mono_ns]
        return self._stalls_among(ended) if ended else []

    def _report_missed(self, stall: StallCandidate) -> None:
        """Reports a stall that began and ended between two checks, as when the GIL was held."""
        step = None if stall.step == NO_STEP else stall.step
        phase = stall_rule.phase_name(stall.label)
        self._log.record_stall(phase, step, stall.own, None)
        if not self._may_wait_for_leader(phase, stall):
            self._log.warn(phase, step, stall.own)
        self._log.record_recovery(stall.own)

    def _report_ongoing(self, stall: StallCandidate, now_ns: int) -> None:
        position = self._timeline.position(now_ns)
        if not self._stall:
            self._stall = stall
            self._is_confirmed = False
            self._code_position = []
            thread = self._training_thread().ident
            collectives = current_snapshot(self._timeline)
            self._log.record_stall(position.phase, position.step, stall.own, thread, collectives)
        if not self._is_confirmed and not self._may_wait_for_leader(position.phase, stall):
            self._is_confirmed = True
            self._log.warn(position.phase, position.step, stall.own)

    def _may_wait_for_leader(self, phase: str, stall: StallCandidate) -> bool:
        return may_wait_for_leader(self._timeline.job, self._config.limits, phase, stall.own)

    def _retract_learned_work(self) -> None:
        for work in self._timeline.learned_work():
            key = (work.kind, work.label, work.since_ns)
            if key not in self._learned:
                self._learned.add(key)
                self._log.retract(work)

    # Aborts.

    def _idle_ns(self, now_ns: int) -> int:
        """Returns the time since the training thread last showed progress."""
        return self._running_ns(self._progress_mono_ns(now_ns), now_ns)

    def _progress_mono_ns(self, now_ns: int) -> int:
        entered_ns = self._timeline.position(now_ns).since
        return max(self._timeline.state.last, entered_ns, self._writer.progress_mono_ns)

    def _consider_abort(self, attempt: AttemptState, stall: StallCandidate, now_ns: int) -> None:
        limit_seconds = self._config.abort_after_seconds
        if limit_seconds is None or not self._is_confirmed or self.should_abort:
            return
        idle_ns = self._idle_ns(now_ns)
        if attempt.first_step_end is None and stall.label in _RESUMING_PHASES:
            idle_ns = min(idle_ns, self._loader_idle_ns(now_ns))
            limit_seconds = max(limit_seconds, self._config.limits.stall_after_seconds)
        # An unmarked evaluation or rollout looks like a stall until it has recurred. While it runs
        # Python code it gets as long as a phase does the first time, since so may an endless loop.
        has_own_limit = stall_rule.configured_limit(self._config.limits, stall.label) is not None
        if not has_own_limit and idle_ns <= _first_time_limit_ns(self._config):
            idle_ns = min(idle_ns, self._unmoved_ns(now_ns))
        if idle_ns > limit_seconds * 1e9:
            self.should_abort = True
            self._log.record_abort(stall.own)

    def _unmoved_ns(self, now_ns: int) -> int:
        """Returns the time since the training thread was last seen at a new place in its code."""
        position = code_position(self._training_thread())
        if self._code_position and position != self._code_position:
            self._moved_mono_ns = now_ns
        self._code_position = position
        return self._running_ns(self._moved_mono_ns, now_ns)

    def _loader_idle_ns(self, now_ns: int) -> int:
        """Returns the time since the training thread or its workers were last seen to compute."""
        cpu_seconds = process_info.cpu_seconds_with_children(self._training_thread().native_id or 0)
        idle_ns = self._running_ns(self._busy_mono_ns, now_ns)
        needed_seconds = max(_BUSY_CPU_SECONDS, _BUSY_CPU_SHARE * idle_ns / 1e9)
        is_first_look = self._busy_mono_ns < self._timeline.state.last
        # The total falls when a worker ends.
        if is_first_look or abs(cpu_seconds - self._busy_cpu_seconds) >= needed_seconds:
            self._busy_mono_ns = now_ns
            self._busy_cpu_seconds = cpu_seconds
            return 0
        return idle_ns

    # Exceptions.

    def _training_thread(self) -> threading.Thread:
        ident = self._writer.thread_ident(self._timeline.state.thread)
        threads = (thread for thread in threading.enumerate() if thread.ident == ident)
        return next(threads, threading.main_thread())

    def _look_for_stuck_cleanup(self, now_ns: int) -> None:
        """Records an exception that may never reach a hook, because its clean-up hangs."""
        exception = _handled_exception(self._training_thread())
        if not isinstance(exception, Exception) or exceptions.is_control_flow(exception):
            return
        known = origin(exception)
        if "recorded" in known or "unwinding" in known or EARLIER_MARK in vars(exception):
            return
        seen_mono_ns = known.setdefault("seen_mono_ns", now_ns)
        # Training that goes on inside an `except` block has got over the exception.
        if self._timeline.state.progress > seen_mono_ns:
            return
        stuck_ns = min(self._running_ns(seen_mono_ns, now_ns), self._idle_ns(now_ns))
        if stuck_ns > self._config.limits.stall_after_seconds * 1e9 / 2:
            known["unwinding"] = True
            # Formatting it may block.
            record = partial(exceptions.record_unwinding, self._writer, exception)
            if not BackgroundThread("exception", record).try_start():
                del known["unwinding"]


def _handled_exception(thread: threading.Thread) -> BaseException | None:
    """Returns the exception whose `except` or `finally` block the thread is in."""
    handled: object = sys._current_exceptions().get(thread.ident or 0)
    # Before Python 3.12 it is what `sys.exc_info` returns.
    if isinstance(handled, tuple):
        handled = handled[1]
    return handled if isinstance(handled, BaseException) else None
