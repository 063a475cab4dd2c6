"""Reading steps column by column gives exactly what reading one record at a time gives."""

import math
import random

import pytest

from recorders import Event, Job
from recorders._encoding import Batch, encode
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.span_tracker import SpanTracker
from recorders.analysis.timeline.timeline import Timeline
from recorders.events import Entry

SECOND = 10**9
LOADING = (Event.START_DATA_LOADING, Event.END_DATA_LOADING, None)
CUSTOM = (Event.START_CUSTOM_BADPUT_EVENT, Event.END_CUSTOM_BADPUT_EVENT, "logging")
SAVE = (Event.START_CHECKPOINT_SAVE, Event.END_CHECKPOINT_SAVE, None)
SYNC = (Event.START_SECTION, Event.END_SECTION, "sync")
FORWARD = (Event.START_SECTION, Event.END_SECTION, "forward")
NAMES = ("loss", "grad_norm", "lr", "tokens", "batch_size")
FULL_STEP = [
    (Event.START_STEP, None, ()),
    (Event.END_STEP, None, ("loss",)),
    (Event.START_DATA_LOADING, None, ()),
    (Event.END_DATA_LOADING, None, ()),
]


def some_names(rng):
    return tuple(rng.choices(NAMES, [8, 2, 2, 2, 1], k=rng.randrange(3)))


def some_spans(rng, depth=0):
    events = []
    for _ in range(rng.choice([0, 1, 1, 2]) if depth < 3 else 0):
        start, end, name = rng.choices([LOADING, CUSTOM, SYNC, FORWARD, SAVE], [8, 4, 4, 4, 1])[0]
        inside = some_spans(rng, depth + rng.choice([1, 3]))
        events += [(start, name, ()), *inside, (end, name, some_names(rng))]
    return events


def some_cycle(rng):
    """Returns the event, name and names of values of each record. A few cycles are faulty."""
    events = some_spans(rng)
    if rng.random() < 0.8:
        events += [(Event.END_STEP, None, some_names(rng)), *some_spans(rng)]
    for extra in (Event.HEARTBEAT, Event.VALUES, Event.END_STEP, Event.PAUSE_STEP):
        if rng.random() < (0.2 if extra in (Event.HEARTBEAT, Event.VALUES) else 0.04):
            events.insert(rng.randint(0, len(events)), (extra, None, some_names(rng)))
    if rng.random() < 0.1:
        rng.shuffle(events)
    if events and rng.random() < 0.05:
        events.pop(rng.randrange(len(events)))
    return [(Event.START_STEP, None, ()), *events]


def history(rng, cycles, mishaps):
    """Yields a job that repeats each cycle for a while. `mishaps` is the chance of each oddity."""
    now = SECOND
    step = 0
    level = 2.0
    yield Entry(Event.START_JOB, now)
    for cycle in cycles:
        gaps_ns = rng.choice([(0, 1), (1000, 10**6), (10**6, SECOND // 4)])
        for _ in range(rng.randrange(5, 120)):
            step += rng.choice([0, 2, -5]) if rng.random() < mishaps else 1
            for event, name, names in cycle:
                now += rng.randint(*gaps_ns)
                if rng.random() < mishaps:
                    now += rng.choice([-(10**6), 3 * SECOND, 6 * SECOND, 400 * SECOND])
                if rng.random() < 5 * mishaps:
                    level = rng.choice([2.0, 1.9, 9.0])
                values = {key: rng.gauss(level, 0.05) for key in names}
                if names and rng.random() < 3 * mishaps:
                    values[names[0]] = rng.choice([math.nan, math.inf, -1.0, 1e31])
                yield Entry(
                    event,
                    now,
                    step + (event is Event.VALUES and rng.random() < 5 * mishaps),
                    "another" if rng.random() < mishaps else name,
                    values,
                    thread=int(rng.random() < mishaps),
                )


def fed(batches, *, one_at_a_time):
    limits = StallLimits(stall_after_seconds=5, stall_limits={"logging": 4})
    timeline = Timeline(Header("0-1", Job("run", leader=True), limits=limits))
    for batch in batches:
        if not one_at_a_time:
            timeline.feed(batch)
            continue
        for index in range(len(batch)):
            record = batch.since(batch.first + index)[: len(batch.records) // len(batch)]
            timeline.feed(Batch(batch.first + index, record, {} if index else batch.names))
    return timeline


@pytest.fixture
def steady_counts(monkeypatch):
    counts = []
    add = SpanTracker.add_steady_steps

    def counting(self, self_ns, *rest):
        counts.append(len(self_ns))
        add(self, self_ns, *rest)

    monkeypatch.setattr(SpanTracker, "add_steady_steps", counting)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_columns_and_single_records_give_the_same_rollup_and_past(seed, steady_counts):
    rng = random.Random(seed)
    steps = 0
    for _ in range(10):
        cycles = [some_cycle(rng) for _ in range(5)]
        entries = list(history(rng, cycles, mishaps=rng.choice([0, 0.001, 0.004])))
        batches = list(encode(entries, size=rng.choice([300, 5000])))
        whole = fed(batches, one_at_a_time=False)
        single = fed(batches, one_at_a_time=True)
        steps += whole.step_count
        instant = rng.randint(SECOND, whole.state.last)
        assert whole.at(instant) == single.at(instant)
        count = rng.randint(1, whole.step_count or 1)
        assert whole.time_after(count) == single.time_after(count)
        assert whole.roll_up() == single.roll_up()
    assert sum(steady_counts) > steps / 5


def test_an_ordinary_loop_is_read_almost_wholly_by_columns(steady_counts):
    entries = history(random.Random(0), [FULL_STEP] * 30, mishaps=0)
    timeline = fed(encode(entries, size=16384), one_at_a_time=False)
    assert sum(steady_counts) > 0.95 * timeline.step_count
