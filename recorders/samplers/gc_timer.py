"""Times Python's garbage collector without running Python code inside it."""

from __future__ import annotations

import contextlib
import gc
import time
from collections import deque
from functools import partial
from itertools import accumulate

_Sums = deque[tuple[int, int]]


class GcTimer:
    """Adds up the time that collections take, from its creation until `close`.

    The callback must not be a Python function. A signal that arrives during a long collection is
    handled at the next line of Python, which would be the callback's, and the collector discards
    what a callback raises. The job would then lose a Ctrl-C, or its SIGTERM handler's exception.

    So the callback is made of built-in functions alone. It does what this would:

        def callback(phase, info):  # phase is "start" or "stop"
            count[phase] += 1
            total[phase] += time.monotonic_ns()
    """

    def __init__(self) -> None:
        # Two starts are kept, because a collection may be under way when they are read.
        self._starts: _Sums = deque([(0, 0)], maxlen=2)
        self._stops: _Sums = deque([(0, 0)], maxlen=1)
        phases = type("Phases", (), {"start": _adder(self._starts), "stop": _adder(self._stops)})
        self._callback = partial(getattr, phases())
        gc.callbacks.append(self._callback)

    def total_ns(self) -> int | None:
        """Returns the time of all finished collections, or None if it cannot be told just now."""
        stops, stop_sum = self._stops[0]
        for starts, start_sum in (self._starts[0], self._starts[-1]):
            if starts == stops and start_sum <= stop_sum:
                return stop_sum - start_sum
        return None

    def close(self) -> None:
        """Stops timing."""
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)


def _adder(sums: _Sums) -> property:
    """Returns an attribute whose reading appends the count and the sum of the times so far."""
    running_sums = enumerate(accumulate(iter(time.monotonic_ns, None)), 1)
    return property(partial(next, map(sums.append, running_sums)))
