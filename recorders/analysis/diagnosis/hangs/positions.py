"""Where one rank was while some ranks stalled."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from recorders._encoding import NO_STEP
from recorders.analysis.diagnosis.exit_cause import GAVE_UP, frozen_stacks, notes_of, text_in
from recorders.analysis.diagnosis.hangs.windows import StallWindow
from recorders.analysis.diagnosis.phrases import RESUMED, SYNC
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.goodput.attempts import AttemptLedger, Stall
from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.dispatch import Note
from recorders.analysis.timeline.state import OTHER, STEP
from recorders.analysis.timeline.timeline import Timeline

#: A watchdog that can run reports a stall within this many flushes of its limit.
WATCHDOG_FLUSHES = 3
#: A rank that finished more steps than this in a window took no part in the stall.
_STEPS_AT_THE_EDGES = 2

# The answer needs a replay of records, and never changes. `watch` asks again at every refresh.
_main_labels: WeakKeyDictionary[Timeline, dict[tuple[int, int], str | None]] = WeakKeyDictionary()


@dataclass(eq=False, kw_only=True)
class RankPosition:
    """One rank during a stall."""

    attempt: RankAttempt
    step: int | None
    #: The innermost section or phase, and the step or phase that it counts for.
    phase: str
    label: str
    #: When that began, on the process's clock, and its self time so far.
    start_mono_ns: int
    self_ns: int
    stall: Stall | None = None
    stacks: str = ""
    #: Not even its background thread ran.
    is_frozen: bool = False
    #: It reached the others only after they had given up.
    is_late: bool = False

    @property
    def may_wait(self) -> bool:
        """Whether it may be waiting for other ranks. With no `sync`, a wait is a long step."""
        return self.phase in (SYNC, STEP)

    @property
    def is_still_waiting(self) -> bool:
        """Whether it never got out of what may be a wait for other ranks."""
        return self.may_wait and self.stall is not None and not self.stall.recovered

    @property
    def gave_up(self) -> bool:
        """Whether it ended with an error that says that it was waiting for another rank."""
        return not (self.stall and self.stall.recovered) and self.attempt.ended_by(*GAVE_UP)

    @property
    def is_in_long_phase(self) -> bool:
        """Whether it is in a phase that may take this long, such as a checkpoint."""
        if self.stall or self.is_frozen or self.label in (STEP, OTHER):
            return False
        limits = self.attempt.ledger.timeline.header.limits
        return self.label != "data_loading" or self.label in limits.stall_limits


def position_in_stall(attempt: RankAttempt, stall: Stall) -> RankPosition:
    """Return where a rank was during a stall of its own."""
    ledger = attempt.ledger
    span = stall.suspect
    notes = notes_of(ledger)
    note = _stall_note(notes, span.start, span.end)
    step = None if span.step == NO_STEP else span.step
    phase = stall_rule.phase_name(span.label)
    stacks = text_in(note.details, "stacks") if note else None
    if span.open:
        phase = attempt.phase
        stacks = stacks or frozen_stacks(ledger)
    elif note:
        phase = text_in(note.details, "phase") or phase
    elif span.label == STEP and step is not None:
        phase = _long_section(ledger, step, span.start, stall.excess // 2) or phase
    delay_ns = WATCHDOG_FLUSHES * attempt.flush_ns
    due_ns = span.end - span.own + stall.limit + delay_ns
    report = note or _stall_note(notes, span.end, span.end + delay_ns)
    was_reported_late = report is not None and min(report.time, span.end) > due_ns
    is_frozen = bool(attempt.flush_ns) and stall.recovered and was_reported_late
    dumps = ledger.timeline.liveness.stacks
    if is_frozen and not stacks and dumps.count(RESUMED) == 1:
        # A dump has no time in it, so it can be placed only while it is the only one.
        stacks = dumps.partition(RESUMED)[0]
    return RankPosition(
        attempt=attempt,
        step=step,
        phase=phase,
        label=span.label,
        start_mono_ns=span.start,
        self_ns=span.own,
        stall=stall,
        stacks=stacks or "",
        is_frozen=is_frozen,
    )


def last_position(attempt: RankAttempt) -> RankPosition:
    """Return where a rank that has not stalled is now, or was when it ended."""
    ledger = attempt.ledger
    spans = [span for span in ledger.suspects if span.open]
    since_ns = ledger.progress
    if attempt.phase == ledger.position.phase:
        since_ns = max(ledger.position.since, ledger.progress)
    return RankPosition(
        attempt=attempt,
        step=attempt.step,
        phase=attempt.phase,
        label=spans[-1].label if spans else OTHER,
        start_mono_ns=spans[-1].start if spans else ledger.position.since,
        self_ns=ledger.end.time - since_ns,
        stacks=frozen_stacks(ledger),
    )


def position_during(
    attempt: RankAttempt, window: StallWindow, step: int | None
) -> RankPosition | None:
    """Return the phase or unlabelled time that took most of a window, unless steps did."""
    label = _main_label(attempt, window)
    if label is None or label == STEP:
        return None
    return RankPosition(
        attempt=attempt,
        step=step,
        phase=stall_rule.phase_name(label),
        label=label,
        start_mono_ns=window.start_ns - attempt.shift_ns,
        self_ns=window.end_ns - window.start_ns,
    )


def late_position(attempt: RankAttempt, window: StallWindow) -> RankPosition | None:
    """Return where a rank that came too late was during a window, unless it was taking steps."""
    label = OTHER if attempt.start_ns > window.middle_ns else _main_label(attempt, window)
    if label is None:
        return None
    start_ns = window.start_ns - attempt.shift_ns
    end_ns = window.end_ns - attempt.shift_ns
    note = _stall_note(notes_of(attempt.ledger), start_ns, end_ns)
    details = note.details if note else {}
    stall = window.stalled.get(attempt)
    return RankPosition(
        attempt=attempt,
        step=_step_at(attempt.ledger, (start_ns + end_ns) // 2, is_in_step=label == STEP),
        phase=text_in(details, "phase") or stall_rule.phase_name(label),
        label=label,
        start_mono_ns=stall.suspect.start if stall else start_ns,
        self_ns=end_ns - start_ns,
        stacks=text_in(details, "stacks") or "",
        is_late=True,
    )


def _main_label(attempt: RankAttempt, window: StallWindow) -> str | None:
    """Return the label that took most of a window, or None if the rank went on taking steps."""
    ledger = attempt.ledger
    start_ns = window.start_ns - attempt.shift_ns
    end_ns = window.end_ns - attempt.shift_ns
    known = _main_labels.setdefault(ledger.timeline, {})
    if (start_ns, end_ns) in known:
        return known[start_ns, end_ns]
    before = ledger.at(start_ns)
    after = ledger.at(end_ns)
    spent = {name: total - before.totals.get(name, 0) for name, total in after.totals.items()}
    label = max(spent, key=lambda name: spent[name], default=None)
    took_steps = after.rows - before.rows > _STEPS_AT_THE_EDGES
    if took_steps or 2 * spent.get(label or "", 0) < end_ns - start_ns:
        label = None
    if end_ns < ledger.end.time:
        known[start_ns, end_ns] = label
    return label


def _step_at(ledger: AttemptLedger, mono_ns: int, *, is_in_step: bool) -> int | None:
    """Return the last step that an attempt had started by that time."""
    if ledger.progress <= mono_ns:
        return ledger.position.step
    begun = [steps for steps in ledger.state.stretches if steps.time <= mono_ns]
    if not begun:
        return None
    finished = ledger.at(mono_ns).rows
    if is_in_step and finished >= ledger.end.rows:
        return ledger.position.step
    index = finished if is_in_step else finished - 1
    return ledger.timeline.numbering(begun[-1])(max(begun[-1].row, index))


def _stall_note(notes: Sequence[Note], start_ns: int, end_ns: int) -> Note | None:
    stalls = (note for note in notes if note.event == "STALL")
    return next((note for note in stalls if start_ns <= note.time <= end_ns), None)


def _long_section(ledger: AttemptLedger, step: int, mono_ns: int, least_ns: int) -> str | None:
    """Return the section that took at least that long in a finished step."""
    ranges = ledger.state.stretches
    index = bisect_right(ranges, mono_ns, key=lambda steps: steps.time) - 1
    if index < 0:
        return None
    steps = ranges[index]
    end = ranges[index + 1].row if index + 1 < len(ranges) else ledger.end.rows
    numbering = ledger.timeline.numbering(steps)
    row = steps.row + bisect_left(range(steps.row, end), step, key=numbering)
    return ledger.timeline.long_section(row, least_ns)
