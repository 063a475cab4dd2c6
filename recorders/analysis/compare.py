"""Explains why one run, attempt or window is slower than another."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from recorders.analysis.metadata import flatten
from recorders.analysis.step_profile import StepProfile
from recorders.analysis.timeline.dropped import ESTIMATED_WARNING
from recorders.summary import Summary, strict_json

#: The name of a whole step, where its sections cannot be compared.
WHOLE_STEP = "step"
#: A difference in pace is real if it passes both this share and this many standard errors.
_LEAST_SHARE = 0.01
_LEAST_STANDARD_ERRORS = 3
#: With fewer steps on either side, noise cannot be told from a change.
LEAST_STEPS = 5

Verdict = Literal["slower", "faster", "same", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Side:
    """One of the two things that are compared."""

    #: Such as `llama-7b, attempt 2`.
    label: str
    summary: Summary
    profile: StepProfile | None


@dataclass(frozen=True, kw_only=True)
class Change:
    """One figure on both sides."""

    name: str
    a: float
    b: float

    @property
    def difference(self) -> float:
        """B less A."""
        return self.b - self.a

    @property
    def relative(self) -> float | None:
        """The difference as a share of A, or None if A is zero."""
        return self.difference / self.a if self.a else None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """B against A. What needs steps is None or empty unless both sides have some."""

    a: Side
    b: Side
    #: B's pace against A's, judged by `total_seconds`.
    verdict: Verdict
    #: Seconds a step in each section and phase, the largest change first.
    changes: tuple[Change, ...]
    #: The mean self time of a step, and the mean time from one step to the next.
    step_seconds: Change | None
    total_seconds: Change | None
    goodput: Change
    #: These measure each side against its own healthy pace, and not against the other side.
    effective_goodput: Change
    slow_step_seconds: Change
    #: The keys of `Summary.throughput` that both sides have.
    throughput: tuple[Change, ...]
    #: Each badput category's share of the elapsed time, the largest change first.
    categories: tuple[Change, ...]
    #: A's and B's value for each key in which they differ. None stands for "not set".
    metadata: Mapping[str, tuple[Any, Any]]
    #: What limits the comparison, in sentences.
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return strict JSON values, as `recorders compare --json` prints them."""

        def pair(change: Change | None) -> dict[str, float] | None:
            return None if change is None else {"a": change.a, "b": change.b}

        data = {
            "a": _side_dict(self.a),
            "b": _side_dict(self.b),
            "verdict": self.verdict,
            "changes": [asdict(change) for change in self.changes],
            "step_seconds": pair(self.step_seconds),
            "total_seconds": pair(self.total_seconds),
            "goodput": pair(self.goodput),
            "effective_goodput": pair(self.effective_goodput),
            "slow_step_seconds": pair(self.slow_step_seconds),
            "throughput": {change.name: pair(change) for change in self.throughput},
            "categories": [asdict(change) for change in self.categories],
            "metadata": [{"name": key, "a": a, "b": b} for key, (a, b) in self.metadata.items()],
            "notes": self.notes,
        }
        return {key: strict_json(value) for key, value in data.items()}


def compare(a: Side, b: Side) -> Comparison:
    """Compare two sides.

    Args:
        a: The baseline.
        b: What is measured against it.
    """
    changes: tuple[Change, ...] = ()
    step_seconds = None
    total_seconds = None
    verdict: Verdict = "unknown"
    if a.profile and b.profile:
        by_section = bool(a.profile.sections and b.profile.sections)
        changes = _changes(_parts(a.profile, by_section), _parts(b.profile, by_section))
        step_seconds = Change(
            name="step_seconds", a=a.profile.step_seconds, b=b.profile.step_seconds
        )
        total_seconds = Change(
            name="total_seconds", a=a.profile.total_seconds, b=b.profile.total_seconds
        )
        verdict = _verdict(a.profile, b.profile)
    return Comparison(
        a=a,
        b=b,
        verdict=verdict,
        changes=changes,
        step_seconds=step_seconds,
        total_seconds=total_seconds,
        goodput=Change(name="goodput", a=a.summary.goodput, b=b.summary.goodput),
        effective_goodput=Change(
            name="effective_goodput", a=a.summary.effective_goodput, b=b.summary.effective_goodput
        ),
        slow_step_seconds=Change(
            name="slow_step_seconds", a=a.summary.slow_step_seconds, b=b.summary.slow_step_seconds
        ),
        throughput=tuple(
            Change(name=name, a=rate, b=b.summary.throughput[name])
            for name, rate in a.summary.throughput.items()
            if name in b.summary.throughput
        ),
        categories=_changes(_badput_shares(a.summary), _badput_shares(b.summary)),
        metadata=_differences(_settings(a.summary), _settings(b.summary)),
        notes=(*_notes("A", a, b), *_notes("B", b, a)),
    )


def _parts(profile: StepProfile, by_section: bool) -> dict[str, float]:
    """Return the seconds a step of each section and phase."""
    sections = profile.sections if by_section else {WHOLE_STEP: profile.step_seconds}
    parts = dict(profile.phases)
    for name, seconds in sections.items():
        # A user's section may have the name of a phase.
        parts[f"{name} (section)" if name in profile.phases else name] = seconds
    return parts


def _changes(a: Mapping[str, float], b: Mapping[str, float]) -> tuple[Change, ...]:
    changes = [Change(name=name, a=a.get(name, 0.0), b=b.get(name, 0.0)) for name in {*a, *b}]
    changes = [change for change in changes if change.a or change.b]
    return tuple(sorted(changes, key=lambda change: (-abs(change.difference), change.name)))


def _verdict(a: StepProfile, b: StepProfile) -> Verdict:
    if min(a.steps, b.steps) < LEAST_STEPS:
        return "unknown"
    difference = b.total_seconds - a.total_seconds
    noise = _LEAST_STANDARD_ERRORS * math.hypot(a.standard_error_seconds, b.standard_error_seconds)
    if abs(difference) <= max(noise, _LEAST_SHARE * a.total_seconds):
        return "same"
    return "slower" if difference > 0 else "faster"


def _badput_shares(summary: Summary) -> dict[str, float]:
    return {
        name: seconds / summary.elapsed_seconds
        for name, seconds in summary.seconds.items()
        if seconds and name != "productive"
    }


def _settings(summary: Summary) -> dict[str, Any]:
    """Return the flat metadata, with the number of ranks, which explains a change as often."""
    settings = dict(flatten(summary.metadata))
    if summary.attempts:
        settings.setdefault("world_size", summary.attempts[-1].world_size)
    return settings


def _differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {key: (a.get(key), b.get(key)) for key in sorted({*a, *b}) if a.get(key) != b.get(key)}


def _notes(letter: str, side: Side, other: Side) -> list[str]:
    profile = side.profile
    if profile is None:
        return [f"{letter} has no step to measure. An attempt's first step is left out."]
    notes = []
    if ESTIMATED_WARNING in side.summary.warnings:
        notes.append(
            f"{letter} is cut where its events were dropped, so its figures are estimates."
        )
    if profile.steps < LEAST_STEPS:
        notes.append(f"{letter} has fewer than {LEAST_STEPS} steps, too few to judge its pace.")
    if other.profile and other.profile.sections and not profile.sections:
        notes.append(f"{letter} recorded no sections, so steps are compared whole.")
    if profile.sections_overlap:
        notes.append(
            f"The sections of {letter} add up to more than its step, because some ran outside "
            "the step or on other threads."
        )
    return notes


def _side_dict(side: Side) -> dict[str, Any]:
    summary = side.summary
    return {
        "label": side.label,
        "run": summary.run,
        "start": summary.start,
        "end": summary.end,
        "elapsed_seconds": summary.elapsed_seconds,
        "steps": side.profile.steps if side.profile else 0,
        "timed_steps": side.profile.timed_steps if side.profile else 0,
        "findings": [finding.message for finding in summary.findings],
    }
