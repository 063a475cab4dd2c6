"""Tries a sampler outside a job, for `recorders doctor` and the conformance suite."""

from __future__ import annotations

import time
from collections.abc import Callable

from recorders._threads.deadline import start_with_deadline
from recorders.samplers.base import Reading, Sampler, checked

#: A ratio needs some time between two samples.
_PAUSE_SECONDS = 0.02


def start_sampler_trial(
    sampler: Sampler, samples: int, seconds: float
) -> Callable[[], list[list[Reading]]]:
    """Takes that many samples and closes the sampler, on a thread of its own.

    Returns a function that waits `seconds` at most for the samples, and raises what the sampler
    raised, or `RecordersError` for a reading that cannot be stored.
    """

    def run() -> list[list[Reading]]:
        taken = []
        try:
            for _ in range(samples):
                taken.append([checked(reading) for reading in sampler.sample()])
                time.sleep(_PAUSE_SECONDS)
        finally:
            sampler.close()
        return taken

    return start_with_deadline(run, seconds)
