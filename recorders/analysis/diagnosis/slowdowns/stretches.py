"""Decides which parts of a series of paces were slow, and what the healthy pace was before them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from recorders.analysis.diagnosis.slowdowns import segments
from recorders.analysis.diagnosis.slowdowns.segments import Segment

#: Fewer samples than this show nothing.
FEWEST_SAMPLES = 6
#: Excesses are logarithms, so these are about shares. A segment beyond the first is slow, and slow
#: segments are a slowdown if they reach the second.
_SLOW = 0.015
_SLOWDOWN = 0.06
#: Beyond this, a slowdown needs fewer samples.
LARGE = math.log(1.5)
_SAMPLES = 8
_SAMPLES_IF_LARGE = 3
#: How many standard errors a slowdown must stand above the healthy pace.
_STANDARD_ERRORS = 5.5
#: A pace is the job's own once it has held for this share of the steps, or for this many. A
#: shorter fast start is a full prefetch queue or a cold device.
_HEALTHY_SHARE = 0.04
_HEALTHY_STEPS = 200
_HEALTHY_SAMPLES = 2
#: A slowdown must last this many times as long as the bursts that the job has anyway.
_BURSTS = 2.5
#: This many slow stretches are recurring work if their period and length vary no more than this.
_RECURRENCES = 3
_PERIOD_TOLERANCE = 0.2
_LENGTH_RATIO = 2.5


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """Samples in a row that were slower than the healthy pace."""

    samples: range
    #: The earlier samples that had the healthy pace, and the logarithm of that pace.
    healthy: range
    healthy_level: float
    #: For each of its samples, without noise: the logarithm of its pace over the healthy pace.
    excesses: Sequence[float]

    @property
    def peak(self) -> float:
        """The largest excess that held for a few samples, and for a tenth of them."""
        count = len(self.excesses)
        return sorted(self.excesses)[-min(count, max(_SAMPLES_IF_LARGE, count // 10))]

    @property
    def is_gradual(self) -> bool:
        """Whether it crept up, and did not come at once."""
        return self.excesses[len(self.excesses) // 8] < self.peak / 2


def find_stretches(levels: Sequence[float], edges: Sequence[int]) -> list[Stretch]:
    """Return the slowdowns in a series.

    Args:
        levels: The logarithm of each sample's pace.
        edges: The step index at which each sample begins, and that at which the last ends.
    """
    if len(levels) < FEWEST_SAMPLES:
        return []
    plain_noise = segments.noise_of(levels, max_lag=1)
    smooth = segments.without_bursts(levels, plain_noise)
    noise = max(plain_noise, segments.noise_of(smooth))
    smooth = segments.without_spikes(smooth, noise)
    lowest = itertools.accumulate(smooth, min)
    if all(level - low < _SLOWDOWN for level, low in zip(smooth, lowest, strict=True)):
        return []
    parts = segments.split(smooth, noise)
    fitted = (
        _as_ramp(stretch, smooth, edges, parts, noise) or _trimmed(stretch, smooth)
        for stretch in _slow_stretches(parts, edges, noise)
    )
    candidates = [stretch for stretch in fitted if stretch.peak >= _SLOWDOWN]
    clear = [s for s in _without_recurring(candidates, edges) if _stands_out(s, noise)]
    return [stretch for stretch in clear if _outlasts_bursts(stretch, clear, levels, edges)]


def steps_in(samples: range, edges: Sequence[int]) -> int:
    """Return how many steps a range of samples stands for."""
    return edges[samples.stop] - edges[samples.start]


def _slow_stretches(
    parts: Sequence[Segment], edges: Sequence[int], noise: float
) -> Iterator[Stretch]:
    """Yield each series of segments that are slower than the healthy pace of their time."""
    healthy = parts[0]
    # How many steps have had about the healthy pace, and how many in a row have been faster.
    held_steps = 0
    faster_steps = 0
    place = 0
    while place < len(parts):
        part = parts[place]
        steps = edges[part.end] - edges[part.start]
        limit = healthy.level + _SLOW
        slow = list(itertools.takewhile(limit.__lt__, (later.level for later in parts[place:])))
        if slow and part.start == healthy.end and not _is_surely_slower(part, healthy, noise):
            healthy = _joined(healthy, part)
            held_steps += steps
            place += 1
            continue
        if not slow:
            is_faster = part.level < healthy.level - _SLOW
            faster_steps = faster_steps + steps if is_faster else 0
            held_steps += 0 if is_faster else steps
            # A speed-up becomes the healthy pace once it has lasted. A warm-up soon gives way.
            if is_faster and 2 * faster_steps >= held_steps:
                healthy = part
                held_steps = faster_steps
                faster_steps = 0
            elif not is_faster and steps > edges[healthy.end] - edges[healthy.start]:
                healthy = part
            place += 1
            continue
        faster_steps = 0
        own = parts[place : place + len(slow)]
        stretch = Stretch(
            samples=range(part.start, own[-1].end),
            healthy=range(healthy.start, healthy.end),
            healthy_level=healthy.level,
            excesses=[s.level - healthy.level for s in own for _ in range(s.start, s.end)],
        )
        if _was_healthy_for_long(stretch, held_steps, edges):
            yield stretch
            place += len(slow)
        else:
            healthy = part
            held_steps = 0


def _is_surely_slower(part: Segment, healthy: Segment, noise: float) -> bool:
    """Return False if the healthy segment may only be a short run of luck."""
    if part.end - part.start < healthy.end - healthy.start:
        return True
    standard_error = noise * math.sqrt(
        1 / (part.end - part.start) + 1 / (healthy.end - healthy.start)
    )
    return part.level - healthy.level >= _STANDARD_ERRORS * standard_error


def _joined(first: Segment, second: Segment) -> Segment:
    total = sum(part.level * (part.end - part.start) for part in (first, second))
    return Segment(first.start, second.end, total / (second.end - first.start))


def _was_healthy_for_long(stretch: Stretch, held_steps: int, edges: Sequence[int]) -> bool:
    """Return whether the healthy pace lasted. The first half of a creep counts towards that."""
    half = stretch.peak / 2
    creeping = next(index for index, excess in enumerate(stretch.excesses) if excess >= half)
    start = stretch.samples.start
    steps = held_steps + steps_in(range(start, start + creeping), edges)
    every = edges[stretch.samples.stop] - edges[0]
    has_samples = len(stretch.healthy) + creeping >= _HEALTHY_SAMPLES
    return has_samples and steps >= min(_HEALTHY_STEPS, _HEALTHY_SHARE * every)


def _as_ramp(
    stretch: Stretch,
    smooth: Sequence[float],
    edges: Sequence[int],
    parts: Sequence[Segment],
    noise: float,
) -> Stretch | None:
    """Return the stretch as a straight rise, or None if that fits worse than its segments do.

    Segments take the start of a creep for the healthy pace, and so make it look smaller.
    """
    start = stretch.healthy.start
    end = stretch.samples.stop
    own = [part for part in parts if start <= part.start < end]
    if len(stretch.samples) < _SAMPLES or stretch.peak < _SLOWDOWN / 2:
        return None
    values = smooth[start:end]
    ramp = segments.fit_ramp(values, [(edges[i] + edges[i + 1]) / 2 for i in range(start, end)])
    if ramp is None:
        return None
    bend, fitted = ramp
    flat = [part.level for part in own for _ in range(part.start, part.end)]
    allowance = segments.PENALTY * noise * noise * (len(own) - 2)
    if math.dist(values, fitted) ** 2 > math.dist(values, flat) ** 2 + allowance:
        return None
    # The steady part may be a single sample, which is too little to compare sections with.
    healthy_end = start + max(bend + 1, (end - start) // 8)
    return replace(
        stretch,
        samples=range(start + bend + 1, end),
        healthy=range(start, healthy_end),
        healthy_level=fitted[0],
        excesses=[level - fitted[0] for level in fitted[bend + 1 :]],
    )


def _trimmed(stretch: Stretch, smooth: Sequence[float]) -> Stretch:
    """Return the stretch without the drift before a sudden rise, and after a sudden fall."""
    excesses = stretch.excesses
    least = min(_SLOWDOWN, stretch.peak / 2)
    slow = [index for index, excess in enumerate(excesses) if excess >= least]
    first = slow[0]
    end = slow[-1] + 1
    if first and excesses[first] - excesses[first - 1] < stretch.peak / 2:
        first = 0
    if end < len(excesses) and excesses[end - 1] - excesses[end] < stretch.peak / 2:
        end = len(excesses)
    samples = stretch.samples[first:end]
    before = [
        *(smooth[index] for index in stretch.healthy),
        *smooth[stretch.samples.start : samples.start],
    ]
    shift = fmean(before) - stretch.healthy_level
    return replace(
        stretch,
        samples=samples,
        healthy_level=stretch.healthy_level + shift,
        excesses=[max(0.0, excess - shift) for excess in excesses[first:end]],
    )


def _without_recurring(stretches: Sequence[Stretch], edges: Sequence[int]) -> Sequence[Stretch]:
    """Leave out slow stretches of similar length that come at a steady period."""
    if len(stretches) < _RECURRENCES:
        return stretches
    longest = _LENGTH_RATIO * median(steps_in(stretch.samples, edges) for stretch in stretches)
    short = [stretch for stretch in stretches if steps_in(stretch.samples, edges) <= longest]
    gaps = [
        edges[later.samples.start] - edges[earlier.samples.start]
        for earlier, later in itertools.pairwise(short)
    ]
    if len(short) < _RECURRENCES:
        return stretches
    # Noise can hide an occurrence, so a gap may be several periods.
    period = sorted(gaps)[len(gaps) // 4]
    steady = [gap for gap in gaps if abs(math.remainder(gap, period)) <= _PERIOD_TOLERANCE * period]
    if 4 * len(steady) <= 3 * len(gaps):
        return stretches
    return [stretch for stretch in stretches if steps_in(stretch.samples, edges) > longest]


def _stands_out(stretch: Stretch, noise: float) -> bool:
    """Return whether it is too long and too slow to be noise."""
    slow = [excess for excess in stretch.excesses if excess >= stretch.peak / 2]
    if len(slow) < (_SAMPLES_IF_LARGE if stretch.peak >= LARGE else _SAMPLES):
        return False
    before = len(stretch.healthy) + (len(stretch.excesses) - len(slow)) / 2
    standard_error = noise * math.sqrt(1 / len(slow) + 1 / before)
    return sum(slow) / len(slow) >= _STANDARD_ERRORS * standard_error


def _outlasts_bursts(
    stretch: Stretch, clear: Sequence[Stretch], levels: Sequence[float], edges: Sequence[int]
) -> bool:
    """Return whether it is much longer than the times that the job came near it by itself."""
    limit = stretch.healthy_level + stretch.peak / 2
    is_high = [level > limit for level in levels]
    for other in clear:
        is_high[other.samples.start : other.samples.stop] = [False] * len(other.samples)
    bursts = []
    start = 0
    for high, group in itertools.groupby(is_high):
        end = start + len(list(group))
        # The first is the warm-up.
        if high and start:
            bursts.append(steps_in(range(start, end), edges))
        start = end
    # One other burst may be an accident. Two are a habit.
    return len(bursts) < 2 or steps_in(stretch.samples, edges) >= _BURSTS * sorted(bursts)[-2]
