"""What a comparison says, in plain text that the terminal and the page both lay out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from recorders._text import duration
from recorders.analysis.compare import Change, Comparison, Side
from recorders.analysis.metadata import value_text
from recorders.report import content
from recorders.report.formatting import amount, count, percent, signed, step_time

#: A change in goodput below this is not worth a sentence.
_LEAST_GOODPUT_CHANGE = 0.01
#: A part that changed by less than this share of a step is not marked better or worse.
_LEAST_MARKED_SHARE = 0.01
#: Steps of the same length are worth a sentence if their work differs by this share.
_LEAST_WORK_CHANGE = 0.05
_THROUGHPUT_LABELS = {
    "tokens_per_second": "tokens a second",
    "samples_per_second": "samples a second",
    "mfu": "MFU",
}

Tone = Literal["better", "worse", "same"]


@dataclass(frozen=True, kw_only=True)
class Row:
    """One figure on both sides, formatted."""

    name: str
    a: str
    b: str
    difference: str
    relative: str
    tone: Tone
    #: The size of the change beside the largest of its table, from 0 to 1.
    size: float = 0.0


def headline(comparison: Comparison) -> str:
    """Say whether B is slower than A."""
    total = comparison.total_seconds
    if total is None or comparison.verdict == "unknown":
        return "There are too few steps to tell which is slower."
    paces = f"{step_time(total.b)} against {step_time(total.a)}"
    if comparison.verdict == "same":
        return f"B's steps take about as long as A's: {paces}."
    size = "" if total.relative is None else f"{abs(total.relative):.1%} "
    direction = "more" if comparison.verdict == "slower" else "less"
    return f"B's steps are {comparison.verdict}: they take {size}{direction} time, {paces}."


def reasons(comparison: Comparison) -> list[str]:
    """Say which part of a step and which category explain the difference."""
    sentences = []
    total = comparison.total_seconds
    if total is not None and comparison.verdict in ("slower", "faster"):
        part = _main_change(comparison.changes, total.difference)
        sentences.append(
            f"The largest part of that is {part.name}, which went from {step_time(part.a)} to "
            f"{step_time(part.b)} a step."
        )
        if part.name == "sync":
            sentences.append("That is time spent waiting for other ranks or for the network.")
    if total is not None and comparison.verdict != "unknown":
        sentences += _work_per_step(comparison, total)
    goodput = comparison.goodput
    if abs(goodput.difference) >= _LEAST_GOODPUT_CHANGE and comparison.categories:
        part = _main_change(comparison.categories, -goodput.difference)
        sentences.append(
            f"Goodput went from {percent(goodput.a)} to {percent(goodput.b)}, as {part.name} "
            f"went from {percent(part.a)} to {percent(part.b)} of the time."
        )
        if comparison.verdict == "slower" and goodput.difference > 0:
            sentences.append("Goodput can rise as steps slow down, since it counts them in full.")
    return sentences


def _work_per_step(comparison: Comparison, total: Change) -> list[str]:
    """Point out when the length of the steps misleads, as it does with another batch size."""
    for rate in comparison.throughput:
        unit = rate.name.removesuffix("_per_second")
        is_marked = abs(rate.difference) > _LEAST_MARKED_SHARE * rate.a
        if comparison.verdict == "same":
            # More than the noise in the length of the steps explains.
            misleads = abs(rate.relative or 0) > abs(total.relative or 0) + _LEAST_WORK_CHANGE
        else:
            misleads = is_marked and rate.difference * total.difference > 0
        if unit in ("tokens", "samples") and misleads:
            direction = "more" if rate.difference > 0 else "fewer"
            return [
                f"Yet B does {direction} {unit} a second while training, {amount(rate.b)} against "
                f"{amount(rate.a)}."
            ]
    return []


def _main_change(changes: tuple[Change, ...], direction: float) -> Change:
    """Return the part that moved most in the direction of the whole."""
    return max(changes, key=lambda change: change.difference * direction)


def describe_side(side: Side) -> str:
    """Say what one side covers."""
    words = [side.label, duration(side.summary.elapsed_seconds)]
    if side.profile:
        words.append(f"{count(side.profile.steps, 'step')} measured")
    return ", ".join(words)


def overall_rows(comparison: Comparison) -> list[Row]:
    """Return the pace, the throughput and the goodput."""
    rows = []
    paces = {"time a step": comparison.total_seconds, "without phases": comparison.step_seconds}
    for name, pace in paces.items():
        if pace:
            least = _LEAST_MARKED_SHARE * pace.a
            rows.append(_row(name, pace, step_time, _tone(pace.difference, least)))
    for rate in comparison.throughput:
        if rate.name in _THROUGHPUT_LABELS:
            tone = _tone(-rate.difference, _LEAST_MARKED_SHARE * rate.a)
            show = percent if rate.name == "mfu" else amount
            rows.append(_row(_THROUGHPUT_LABELS[rate.name], rate, show, tone))
    goodput = comparison.goodput
    rows.append(_row("goodput", goodput, percent, _tone(-goodput.difference, _LEAST_MARKED_SHARE)))
    slow = comparison.slow_step_seconds
    if slow.a or slow.b:
        effective = comparison.effective_goodput
        tone = _tone(-effective.difference, _LEAST_MARKED_SHARE)
        rows.append(_row("effective goodput", effective, percent, tone))
        rows.append(_row("cost of slow steps", slow, duration, tone))
    return rows


def step_rows(comparison: Comparison) -> list[Row]:
    """Return the seconds a step of each section and phase."""
    total = comparison.total_seconds
    return _part_rows(comparison.changes, step_time, total.a if total else 0.0)


def category_rows(comparison: Comparison) -> list[Row]:
    """Return each badput category's share of the elapsed time."""
    return _part_rows(comparison.categories, percent, 1.0)


def metadata_rows(comparison: Comparison) -> list[tuple[str, str, str]]:
    """Return each key that differs, with A's and B's value."""

    def show(value: object) -> str:
        return "(not set)" if value is None else value_text(value)

    return [(key, show(a), show(b)) for key, (a, b) in comparison.metadata.items()]


def notes(comparison: Comparison) -> list[str]:
    """Say what limits the comparison."""
    sentences = list(comparison.notes)
    for letter, side in (("A", comparison.a), ("B", comparison.b)):
        profile = side.profile
        if profile and profile.timed_steps < profile.steps:
            sentences.append(f"{letter}: {content.step_notes(profile)[0]}")
    return sentences


def _part_rows(
    changes: tuple[Change, ...], show: Callable[[float], str], whole: float
) -> list[Row]:
    largest = max((abs(change.difference) for change in changes), default=0.0)
    least = _LEAST_MARKED_SHARE * whole
    return [
        _row(
            change.name,
            change,
            show,
            _tone(change.difference, least),
            abs(change.difference) / (max(largest, least) or 1),
        )
        for change in changes
    ]


def _tone(worsening: float, least: float) -> Tone:
    if abs(worsening) <= least:
        return "same"
    return "worse" if worsening > 0 else "better"


def _row(
    name: str, change: Change, show: Callable[[float], str], tone: Tone, size: float = 0.0
) -> Row:
    difference = show(abs(change.difference))
    relative = ""
    if show is percent:
        difference = percent(abs(change.difference)).replace("%", " points")
    elif change.relative is None:
        relative = "new"
    elif abs(change.relative) >= 0.005:
        relative = f"{change.relative:+,.0%}"
    is_nothing = show(change.a) == show(change.b)
    return Row(
        name=name,
        a=show(change.a),
        b=show(change.b),
        difference="none" if is_nothing else signed(difference, change.difference),
        relative="" if is_nothing else relative,
        tone=tone,
        size=size,
    )
