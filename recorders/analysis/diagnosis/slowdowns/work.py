"""Tells a slowdown from a change in the work that a step does.

Time is not proportional to work. Attention makes long sequences cost more for each token, and fixed
costs do the same to small batches. So only steps that do the same work are compared.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median

from recorders.analysis.diagnosis.slowdowns import segments
from recorders.analysis.diagnosis.slowdowns.stretches import Stretch, find_stretches
from recorders.analysis.timeline.dispatch import AMOUNTS

#: Figures count as the same if their logarithms differ by less than this.
_SAME = 0.025
#: Steps do about the same work if the logarithms of their amounts round to one multiple of this.
_WORK_GROUP = 0.1
#: A slowdown is more than a change of work if this share of it shows within such groups.
_WITHIN_GROUPS_SHARE = 0.03
#: With fewer groups, a slowdown with a smaller excess may begin near a change of work by chance.
_MANY_GROUPS = 5
_CLEAR_EXCESS = 0.25
#: A sudden change of work is judged from this many samples on each side of it. The pace must
#: change for the second number of samples, and at once, which the third number shows.
_SIDE_SAMPLES = 5
_LASTING_SAMPLES = 12
_NEAREST_SAMPLES = 2
#: It begins a new pace if the pace moves by this much, and by this many times the noise.
_NEW_PACE = 0.06
_NEW_PACE_NOISES = 3


def best_measure(amounts: Mapping[str, Sequence[float]]) -> str | None:
    """Return the amount to judge by: the plainest, unless the FLOPs for one of it have changed."""
    plainest = next((name for name in AMOUNTS if name in amounts), None)
    if plainest is None or "flops" not in amounts:
        return plainest
    each = [flops / count for flops, count in zip(amounts["flops"], amounts[plainest], strict=True)]
    return plainest if _is_steady(each) else "flops"


def stretches_at_same_work(
    levels: Sequence[float],
    edges: Sequence[int],
    cycle_ns: Sequence[float],
    amounts: Sequence[Sequence[float]],
) -> Iterator[Stretch]:
    """Yield the slowdowns in a series that a change of work does not explain.

    Args:
        levels: The logarithm of each sample's pace.
        edges: The step index at which each sample begins, and that at which the last ends.
        cycle_ns: The time of a step in each sample.
        amounts: For each logged amount or setting, its value in each sample.
    """
    start = 0
    for border in (*_new_paces(levels, cycle_ns, amounts), len(levels)):
        for found in find_stretches(levels[start:border], edges[start : border + 1]):
            stretch = replace(
                found,
                samples=range(found.samples.start + start, found.samples.stop + start),
                healthy=range(found.healthy.start + start, found.healthy.stop + start),
            )
            if not _follows_work(stretch, levels, cycle_ns, amounts):
                yield stretch
        # The sample at the border may have steps of both kinds.
        start = border + 1


def _new_paces(
    levels: Sequence[float], cycle_ns: Sequence[float], amounts: Sequence[Sequence[float]]
) -> list[int]:
    """Return the samples at which the work went from one steady size to another, with the pace."""
    changes = {
        index
        for column in amounts
        for index in range(_SIDE_SAMPLES, len(column) - _SIDE_SAMPLES)
        if column[index] != column[index - 1]
        and not _is_steady([column[index - 1], column[index + 1]])
        and all(_is_steady(side) for side in _sides(column, index))
    }
    if not changes:
        return []
    least = max(_NEW_PACE, _NEW_PACE_NOISES * segments.noise_of(levels, max_lag=1))
    borders = []
    for index in sorted(changes):
        before, after = map(median, _sides(levels, index, _LASTING_SAMPLES))
        just_before, just_after = map(median, _sides(levels, index, _NEAREST_SAMPLES))
        is_at_once = abs(just_after - just_before - (after - before)) < abs(after - before) / 2
        # Steps that take as long as they did and get less done are a slowdown.
        has_other_length = not _is_steady([median(side) for side in _sides(cycle_ns, index)])
        if has_other_length and is_at_once and abs(after - before) >= least:
            borders.append(index)
    return borders


def _sides(
    column: Sequence[float], index: int, count: int = _SIDE_SAMPLES
) -> tuple[Sequence[float], Sequence[float]]:
    return column[max(0, index - count) : index], column[index + 1 : index + 1 + count]


def _is_steady(values: Sequence[float]) -> bool:
    return math.log(max(values) / min(values)) < _SAME


def _follows_work(
    stretch: Stretch,
    levels: Sequence[float],
    cycle_ns: Sequence[float],
    amounts: Sequence[Sequence[float]],
) -> bool:
    """Return whether the pace changed only as the work did, as in a warm-up of the length."""
    lengths_ns = [median(cycle_ns[i] for i in part) for part in (stretch.healthy, stretch.samples)]
    if not amounts or _is_steady(lengths_ns):
        return False
    excesses = dict.fromkeys(stretch.healthy, 0.0)
    excesses.update(zip(stretch.samples, stretch.excesses, strict=True))
    groups: dict[tuple[int, ...], list[int]] = {}
    for index in excesses:
        work = tuple(round(math.log(column[index]) / _WORK_GROUP) for column in amounts)
        groups.setdefault(work, []).append(index)
    if len(groups) < _MANY_GROUPS and stretch.peak < _CLEAR_EXCESS:
        return False

    def covariation(indexes: Sequence[int]) -> float:
        mean = fmean(excesses[index] for index in indexes)
        return sum((excesses[index] - mean) * levels[index] for index in indexes)

    within = sum(map(covariation, groups.values()))
    return within < _WITHIN_GROUPS_SHARE * covariation(list(excesses))
