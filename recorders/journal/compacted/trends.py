"""Thins the leader's step times and values to what its charts need once the events are gone."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import itemgetter

from recorders._encoding import Batch, Decoder
from recorders.analysis.timeline.dropped import Sample, TrendPoint
from recorders.analysis.timeline.timeline import Timeline
from recorders.events import Event

#: A time on the monotonic clock, a value and its step.
TimedSample = tuple[int, float, int | None]


class SampleReader:
    """Takes a process's batches in order, and gives their step times and values."""

    def __init__(self, timeline: Timeline) -> None:
        """`timeline` has read the whole process."""
        self._timeline = timeline
        self._decoder = Decoder(0, {})
        #: The next attempt to begin is the last.
        self._to_come = timeline.state.attempts[::-1]
        #: The index of the next step to start, and the first that is not of the present attempt.
        self.next_step_index = 0
        self._end_index = 0

    def read(
        self, batches: Iterable[Batch]
    ) -> tuple[list[TimedSample], dict[str, list[TimedSample]]]:
        """Return the self times in seconds of the steps that start there, and the values."""
        starts = []
        values = defaultdict(list)
        for batch in batches:
            for entry in self._decoder.entries(batch):
                if entry.event is Event.START_STEP:
                    self.move_to(entry.time_ns)
                    # Only an attempt's last step can be unfinished.
                    if self.next_step_index < self._end_index:
                        starts.append((entry.time_ns, self.next_step_index, entry.step))
                        self.next_step_index += 1
                for name, value in entry.values.items():
                    values[name].append((entry.time_ns, value, entry.step))
        if not starts:
            return [], values
        first = starts[0][1]
        self_ns = self._timeline.owns(first, starts[-1][1] + 1)
        return [(ns, self_ns[index - first] / 1e9, step) for ns, index, step in starts], values

    def move_to(self, mono_ns: int, next_step_index: int = 0) -> None:
        """Go on to the attempt of that time, and at least to that step."""
        while self._to_come and self._to_come[-1].start.time <= mono_ns:
            attempt = self._to_come.pop()
            self.next_step_index = attempt.start.rows
            self._end_index = attempt.end.rows if attempt.end else self._timeline.step_count
        self.next_step_index = max(self.next_step_index, next_step_index)


def thin(samples: Sequence[TimedSample], spacing_ns: int) -> list[TrendPoint]:
    """Return a point for each interval, and one for its first value that is not finite."""
    groups = defaultdict(list)
    for sample in samples:
        groups[(sample[0] - samples[0][0]) // spacing_ns, math.isfinite(sample[1])].append(sample)
    points = []
    for (_, is_finite), group in groups.items():
        ranked = sorted(group, key=itemgetter(1)) if is_finite else group[:1]
        mono_ns = group[len(ranked) // 2][0]
        low, median, high = map(_as_charted, (ranked[0], ranked[len(ranked) // 2], ranked[-1]))
        points.append((mono_ns, len(ranked), low, median, high))
    return points


def _as_charted(sample: TimedSample) -> Sample:
    """Return a sample with no more digits than a chart has."""
    _, value, step = sample
    return float(f"{value:.6g}"), step
