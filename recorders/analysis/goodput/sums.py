"""Adds up the attempts of a window, one after the other."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from recorders._encoding import bits_float
from recorders.analysis.goodput.attempts import AttemptLedger
from recorders.analysis.goodput.period import LAUNCH_CATEGORY, Share
from recorders.analysis.goodput.throughput import Usage
from recorders.analysis.timeline import histogram
from recorders.analysis.timeline.stall_rule import phase_name
from recorders.analysis.timeline.state import BETWEEN, OTHER, RECENT, STEP
from recorders.analysis.timeline.timeline import Timeline
from recorders.summary import CATEGORIES, Attempt, Incident


def by_category(nanoseconds: Mapping[str, int]) -> dict[str, int]:
    """Return the fixed categories in their order, then the custom ones that took any time."""
    present = {name: amount for name, amount in sorted(nanoseconds.items()) if amount}
    return dict.fromkeys(CATEGORIES, 0) | present


def in_seconds(nanoseconds: Mapping[str, int]) -> dict[str, float]:
    """Return the same amounts in seconds."""
    return {name: amount / 1e9 for name, amount in nanoseconds.items()}


@dataclass(kw_only=True)
class ProcessSums:
    """The figures that are kept for each process, and not for each attempt."""

    values: dict[str, float] = field(default_factory=dict)
    section_ns: Counter[str] = field(default_factory=Counter)
    background_ns: Counter[str] = field(default_factory=Counter)
    phase_counts: Counter[str] = field(default_factory=Counter)
    steps: histogram.Histogram = field(default_factory=dict)
    recent_step_ns: list[int] = field(default_factory=list)

    def add(self, timeline: Timeline, rows: Sequence[range]) -> None:
        """Add the next process, with the indexes of its steps that are in the window."""
        state = timeline.state
        self.values |= {name: bits_float(bits) for name, (_, bits) in sorted(state.values.items())}
        self.section_ns.update({name: s.finished_ns() for name, s in state.sections.items()})
        self.background_ns.update(state.background)
        for name, label in state.labels.items():
            if name not in (STEP, OTHER, BETWEEN) and label.finished_count:
                self.phase_counts[phase_name(name)] += label.finished_count
        for steps in rows:
            if len(steps) == timeline.step_count:
                histogram.merge_into(self.steps, timeline.step_histogram())
            else:
                histogram.add(self.steps, timeline.owns(steps.start, steps.stop))
            latest = timeline.owns(max(steps.start, steps.stop - RECENT), steps.stop)
            self.recent_step_ns = [*self.recent_step_ns, *latest][-RECENT:]


@dataclass(kw_only=True)
class Sums:
    """The figures of the attempts so far."""

    nanoseconds: Counter[str] = field(default_factory=Counter)
    kept_steps: int = 0
    redone_steps: int = 0
    checkpoints: int = 0
    disruptions: int = 0
    unlisted_stalls: int = 0
    last_step: int | None = None
    attempts: list[Attempt] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    #: Without the latest process, which may have more attempts to come.
    processes: ProcessSums = field(default_factory=ProcessSums)
    latest_process: Timeline | None = None
    latest_rows: list[range] = field(default_factory=list)

    def add(self, share: Share, incidents: Sequence[Incident]) -> None:
        """Add the next attempt's share of the window, and its incidents in the window."""
        timeline = share.attempt.timeline
        if timeline is not self.latest_process:
            self.finish_process()
            self.latest_process = timeline
        for rows in share.rows:
            if self.latest_rows and self.latest_rows[-1].stop == rows.start:
                rows = range(self.latest_rows.pop().start, rows.stop)
            self.latest_rows.append(rows)
        self.nanoseconds.update(share.nanoseconds)
        self.kept_steps += share.kept_steps
        self.checkpoints += share.saves
        self.unlisted_stalls += timeline.stall_archive.unlisted(share.attempt.index)
        self.usage.add(share)
        self.attempts.append(_describe(share))
        if self.attempts[-1].last_step is not None:
            self.last_step = self.attempts[-1].last_step
        self.incidents += incidents
        self.redone_steps += sum(incident.redone_steps for incident in incidents)
        self.disruptions += sum(incident.kind in ("restart", "rollback") for incident in incidents)

    def finish_process(self) -> None:
        """Add the latest process to `processes`, once it has no more attempts to come."""
        if self.latest_process:
            self.processes.add(self.latest_process, self.latest_rows)
        self.latest_process = None
        self.latest_rows = []

    def copy(self) -> Sums:
        """Return sums that can be added to without changing these."""
        return replace(
            self,
            nanoseconds=self.nanoseconds.copy(),
            attempts=list(self.attempts),
            incidents=list(self.incidents),
            usage=copy.deepcopy(self.usage),
            processes=ProcessSums(
                values=dict(self.processes.values),
                section_ns=self.processes.section_ns.copy(),
                background_ns=self.processes.background_ns.copy(),
                phase_counts=self.processes.phase_counts.copy(),
                steps=histogram.merged([self.processes.steps]),
                recent_step_ns=self.processes.recent_step_ns,
            ),
            latest_rows=list(self.latest_rows),
        )


@dataclass(kw_only=True)
class SumsCache:
    """The sums of a training process's earlier attempts, which its next summary starts from."""

    #: The attempts of the last summary, and the sums of the first few of them.
    attempts: Sequence[AttemptLedger] = ()
    sums: Sums = field(default_factory=Sums)
    #: For each attempt in `sums`: the time by category from the run's start to the attempt's end.
    running_totals: list[Counter[str]] = field(default_factory=list)

    def update(self, attempts: Sequence[AttemptLedger]) -> int:
        """Take the attempts of a new summary, and return how many can be in `sums`."""
        known = len(self.running_totals)
        # An attempt's incident includes the start-up of the next, so that must be unchanged too.
        if known and attempts[: known + 1] != self.attempts[: known + 1]:
            self.sums = Sums()
            self.running_totals = []
            known = 0
        limit = min(len(attempts), len(self.attempts)) - 1
        while known + 1 < limit and attempts[known : known + 2] == self.attempts[known : known + 2]:
            known += 1
        self.attempts = attempts
        return known


def _describe(share: Share) -> Attempt:
    attempt = share.attempt
    job = attempt.timeline.job
    first_step, last_step = _steps_in(share)
    nanoseconds = by_category(share.nanoseconds)
    nanoseconds[LAUNCH_CATEGORY] -= share.launch_ns
    del nanoseconds["restart"]
    return Attempt(
        start=attempt.timeline.epoch(attempt.start.time),
        end=attempt.timeline.epoch(attempt.until),
        first_step=first_step,
        last_step=last_step,
        outcome="running" if share.is_end_cut else attempt.outcome,
        reason=None if share.is_end_cut else attempt.state.reason,
        host=job.host,
        world_size=job.world_size,
        job_id=job.job_id,
        seconds=in_seconds(nanoseconds),
        number=share.index + 1,
        launch_seconds=share.launch_ns / 1e9,
        accelerators=_mean_accelerators(share),
    )


def _mean_accelerators(share: Share) -> float:
    spent_ns: Counter[float] = Counter()
    for capacity, nanoseconds in share.segments:
        spent_ns[capacity.accelerators] += sum(nanoseconds.values())
    if len(spent_ns) == 1 or not spent_ns.total():
        return max(spent_ns, default=0.0)
    return sum(count * ns for count, ns in spent_ns.items()) / spent_ns.total()


def _steps_in(share: Share) -> tuple[int | None, int | None]:
    """Return the attempt's first and last step. At a window's edge, those that finished in it."""
    attempt = share.attempt
    first_step = attempt.state.first_step
    last_step = attempt.state.last_step
    finished = [rows for rows in share.rows if rows]
    if not attempt.state.stretches or not (share.is_start_cut or share.is_end_cut):
        return first_step, last_step
    if not finished:
        is_in_last_step = not share.is_end_cut and attempt.unfinished is not None
        return (last_step, last_step) if is_in_last_step else (None, None)
    if share.is_start_cut:
        first_step = attempt.step_at(finished[0].start)
    if share.is_end_cut:
        last_step = attempt.step_at(finished[-1].stop - 1)
    return first_step, last_step
