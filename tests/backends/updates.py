"""Updates built by hand, with known numbers."""

import time
from collections import Counter

from recorders import Entry, Event, Job, Summary, Update
from recorders.summary import StepTimes
from tests.support.scripted import EPOCH_NS

T0 = EPOCH_NS
JOB = Job(run="llama", host="node-1", pid=7, metadata={"team": "vision"})
AWKWARD = 'say "hi"\nthen \\ go'


def at(seconds):
    return T0 + round(seconds * 1e9)


def entry(seconds, event, step=None, **fields):
    return Entry(Event[event], at(seconds), step, **fields)


def steps(numbers, start=0.0, loss=1.0):
    """One second each: a quarter of data loading, then the step."""
    for index, step in enumerate(numbers):
        yield entry(start + index, "START_DATA_LOADING")
        yield entry(start + index + 0.25, "END_DATA_LOADING")
        yield entry(start + index + 0.25, "START_STEP", step)
        yield entry(start + index + 1, "END_STEP", step, values={"loss": loss})


def step_times(*buckets):
    count, total = sum(n for _, n in buckets), sum(seconds * n for seconds, n in buckets)
    return StepTimes(buckets, count, total, recent=0.75)


def summary(**fields):
    known = {
        "run": "llama",
        "elapsed_seconds": 100.0,
        "goodput": 0.75,
        "seconds": {"productive": 75.0, "data_loading": 25.0},
        "last_step": 100,
        "accelerator_hours": 0.5,
        "step_time": step_times((0.75, 100)),
        "process_step_time": step_times((0.75, 100)),
        "values": {"loss": 2.5},
    }
    return Summary(**{**known, **fields})


def make_update(summary, job, entries=(), *, counts=None, **fields):
    """Return an update. What a recorder counts with it is added to the `Counter` in `counts`."""
    counts = Counter() if counts is None else counts
    return Update(
        entries, summary, job, count=lambda name, amount: counts.update({name: amount}), **fields
    )


class Feeder:
    """Hands a recorder updates, and keeps what it counts."""

    def __init__(self, recorder, job=JOB):
        self.recorder, self.job, self.counts = recorder, job, Counter()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.recorder.close()

    def __call__(self, entries=(), final=False, within=30, **fields):
        deadline = time.monotonic() + within if final else None
        update = make_update(
            summary(**fields),
            self.job,
            list(entries),
            counts=self.counts,
            final=final,
            deadline=deadline,
        )
        self.recorder.export(update)
