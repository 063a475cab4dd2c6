"""Works out what the mean step of one rank is made of: its sections, and the phases around it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recorders.analysis.goodput.attempts import AttemptLedger, RankLedger
from recorders.analysis.timeline.rollup import SECTION
from recorders.analysis.timeline.state import STEP, Totals
from recorders.analysis.timeline.timeline import Timeline
from recorders.summary.categories import category

_Column = NDArray[np.float64]

#: The part of a step that is in no section.
REST_OF_STEP = "rest of step"
#: Hooks time these sections on only some steps. Any other is recorded whenever it runs.
_SAMPLED_SECTIONS = ("forward", "backward", "sync", "optimizer")
#: Categories that are the steps themselves.
_STEP_CATEGORIES = ("productive", "wasted_progress")
#: An edge in epoch seconds is only good to a microsecond.
_EDGE_NS = 1000
#: Sections may exceed the step by this share, as rounding, before they count as overlapping it.
_OVERLAP_TOLERANCE = 0.02


@dataclass(frozen=True, kw_only=True)
class StepProfile:
    """The mean step of a period. Each attempt's first step, and stalled steps, are left out."""

    steps: int
    #: How many of them had `forward`, `backward` and the like timed. All, if none had.
    timed_steps: int
    #: The mean self time of a step, and the standard error of that mean.
    step_seconds: float
    standard_error_seconds: float
    #: Seconds a step in each section, the largest first, and last `REST_OF_STEP`. Empty if no
    #: section was recorded. They add up to `step_seconds` unless `sections_overlap`.
    sections: Mapping[str, float]
    #: True if the sections exceed the step, since some ran outside it or on other threads.
    sections_overlap: bool
    #: Seconds a step in each phase of the training loop, the largest first. They come on top.
    phases: Mapping[str, float]

    @property
    def total_seconds(self) -> float:
        """The mean time from one step to the next."""
        return self.step_seconds + sum(self.phases.values())


def step_profile(
    ledger: RankLedger, since_epoch_s: float | None = None, until_epoch_s: float | None = None
) -> StepProfile | None:
    """Return the mean step of a rank, or None if the period has no step to measure.

    Args:
        ledger: The rank's attempts, usually the leader's.
        since_epoch_s: Where the period begins. By default, with the run.
        until_epoch_s: Where it ends. By default, with the run.
    """
    self_times: list[_Column] = []
    section_ns: Counter[str] = Counter()
    phase_ns: Counter[str] = Counter()
    sections_by_timeline: dict[Timeline, dict[str, _Column]] = {}
    timed_steps = 0
    finished_steps = 0
    for attempt in ledger.attempts:
        edges = _loop_edges(attempt, since_epoch_s, until_epoch_s)
        if edges is None:
            continue
        start, end = edges
        timeline = attempt.timeline
        indexes = np.arange(max(start.rows, timeline.first_row), end.rows)
        self_ns = np.array(timeline.owns(start.rows, end.rows), np.float64)
        stalled = [stall.suspect.own for stall in attempt.stalls if stall.suspect.label == STEP]
        usable = ~np.isin(self_ns, stalled)
        if timeline not in sections_by_timeline:
            sections_by_timeline[timeline] = _section_columns(timeline)
        columns = {
            name: column[indexes[usable]] for name, column in sections_by_timeline[timeline].items()
        }
        totals_ns, timed = _section_totals(columns, self_ns[usable])
        self_times.append(self_ns[usable])
        section_ns.update(totals_ns)
        phase_ns.update(attempt.breakdown(start, end))
        timed_steps += timed
        finished_steps += end.rows - start.rows

    steps = sum(map(len, self_times))
    if not steps:
        return None
    seconds = np.concatenate(self_times) / 1e9
    step_seconds = float(seconds.mean())
    sections = {name: total / steps / 1e9 for name, total in section_ns.most_common() if total}
    rest_seconds = step_seconds - sum(sections.values())
    if sections:
        sections[REST_OF_STEP] = sections.pop(REST_OF_STEP, 0.0) + max(0.0, rest_seconds)
    return StepProfile(
        steps=steps,
        timed_steps=timed_steps or steps,
        step_seconds=step_seconds,
        standard_error_seconds=float(seconds.std()) / math.sqrt(steps),
        sections=sections,
        sections_overlap=rest_seconds < -_OVERLAP_TOLERANCE * step_seconds,
        phases={
            name: total / finished_steps / 1e9
            for name, total in phase_ns.most_common()
            if total > 0 and name not in _STEP_CATEGORIES and category(name).is_in_training_loop
        },
    )


def _loop_edges(
    attempt: AttemptLedger, since_epoch_s: float | None, until_epoch_s: float | None
) -> tuple[Totals, Totals] | None:
    """Return the totals after the attempt's first step and at its last, cut to the period."""
    start = attempt.state.first_step_end
    if start is None:
        return None
    offset_ns = attempt.epoch_ns(0)
    until_mono_ns = attempt.progress
    if until_epoch_s is not None:
        until_mono_ns = min(until_mono_ns, round(until_epoch_s * 1e9) - offset_ns + _EDGE_NS)
    if since_epoch_s is not None:
        since_mono_ns = round(since_epoch_s * 1e9) - offset_ns + _EDGE_NS
        if since_mono_ns >= until_mono_ns:
            return None
        if since_mono_ns > start.time:
            start = attempt.at(since_mono_ns)
    if until_mono_ns <= start.time:
        return None
    end = attempt.at(until_mono_ns)
    return (start, end) if end.rows > start.rows else None


def _section_columns(timeline: Timeline) -> dict[str, _Column]:
    """Return, for each section, its nanoseconds in each step of the process, by step index."""
    length = timeline.step_count
    columns = {}
    for name, pieces in timeline.parts().items():
        if not name.startswith(SECTION):
            continue
        indexes = np.concatenate([np.array(part.rows, np.int64) + base for base, part in pieces])
        lengths_ns = np.concatenate([np.array(part.nanoseconds) for _, part in pieces])
        known = indexes >= 0
        column = np.bincount(indexes[known], lengths_ns[known], length)
        columns[name.removeprefix(SECTION)] = column.astype(np.float64)
    return columns


def _section_totals(columns: Mapping[str, _Column], self_ns: _Column) -> tuple[dict[str, int], int]:
    """Return each section's nanoseconds over all the steps, and how many steps were timed."""
    totals_ns = {name: round(column.sum()) for name, column in columns.items()}
    sampled = [name for name in _SAMPLED_SECTIONS if totals_ns.get(name)]
    if not sampled:
        return totals_ns, 0
    # Every step has a forward and a backward pass, but with gradient accumulation not every one
    # has a `sync`. So those two tell best which steps were timed.
    markers = [name for name in sampled if name in ("forward", "backward")] or sampled
    timed = np.flatnonzero(np.any([columns[name] > 0 for name in markers], axis=0))
    # A timed step stands for the steps nearest to it. Hooks time all of the first steps and few
    # of the later ones, so a plain mean would describe the warm-up.
    borders = np.concatenate([[0], (timed[:-1] + timed[1:] + 1) / 2, [len(self_ns)]])
    weights = np.diff(borders)
    # Timing makes a short step longer. If the other steps are the longer ones, it is not known
    # where they spent the time, so it is left to the rest of the step.
    scale = min(1.0, self_ns.sum() / (weights @ self_ns[timed] or 1))
    for name in sampled:
        totals_ns[name] = round(float(scale * (weights @ columns[name][timed])))
    return totals_ns, len(timed)
