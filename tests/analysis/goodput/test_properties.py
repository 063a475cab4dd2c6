"""What must hold for any events at all, however senseless."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from recorders import _encoding
from recorders._encoding import RECORD, Batch
from recorders.analysis.timeline import timeline as timeline_module
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.state import snapshot
from recorders.analysis.timeline.timeline import Liveness, Timeline
from recorders.events import Event
from recorders.journal import format
from tests.support.scripted import EPOCH_NS, SECOND
from tests.support.timelines import Process, summarize, timeline

quick = settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

_COMMON = [Event.START_STEP] * 14 + [Event.END_STEP] * 6 + [Event.HEARTBEAT] * 2
_COMMON += [Event.START_JOB, Event.END_JOB, Event.START_CHECKPOINT_RESTORE]
_DETAILS = {
    Event.FAILURE: [{"type": "Error"}, {"fatal": False}, {}],
    Event.EXIT: [{"signal": "SIGTERM"}, {"code": 1}, {"code": 0}],
    Event.HEARTBEAT: [{}, {}, {"clock_shift_ns": -50 * SECOND}, {"follows": None}],
    Event.WARNING: [{"message": "I cannot tell."}, {}],
    Event.CAPACITY: [{"accelerators": 8}, {"accelerators": 0}, {"slices": 2, "total_slices": 4}],
    Event.SECTION_TIME: [{"seconds": 0.25}],
}


def garbage():
    return st.builds(mess, st.integers(0), st.lists(st.integers(0, 60), min_size=1, max_size=3))


def mess(seed, lengths):
    """One to three processes of a rank. Times and steps go both ways, and processes overlap."""
    dice, processes, at = random.Random(seed), [], 0
    for length in lengths:
        process = Process(
            at,
            start=dice.random() < 0.7,
            wall_error=dice.choice([0, 0, 0, -40, 40]),
            clock=dice.choice(["", "boot"]),
            limits=StallLimits(dice.choice([0.1, 2, 60]), dice.choice([{}, {"step": 2, "a": 1}])),
            window_seconds=(7, 100),
        )
        step = dice.randrange(10)
        for _ in range(length):
            process.wait(dice.choice([0, 0, 1e-9, 0.3, 1, 1, 1, 1, 1, 5, 70, 2000, -1, -8]))
            event = dice.choice(_COMMON + list(Event))
            if event is Event.START_STEP:
                step += dice.choice([1] * 12 + [0, 7, -1, -5])
            process.record(
                event,
                dice.choice([step] * 20 + [None, -3, 2**61]),
                name=dice.choice([None, "a", "step"]),
                values=dice.choice([{}] * 5 + [{"tokens": 8.0}, {"flops": -1.0, "loss": 2.5}]),
                details=dice.choice(_DETAILS.get(event, [{}])),
                thread=dice.choice([0] * 8 + [1]),
            )
        processes.append(process)
        at = process.now / SECOND - 1000 + dice.choice([30, 30, 0, -5, -500])
    return processes


def chopped(process, dice):
    """Its records in batches of random sizes, some of which overlap."""
    for whole in _encoding.encode(process.entries, size=10**6):
        first = 0
        while first < len(whole):
            end = min(len(whole), first + dice.choice([1, 1, 2, 5, 20]))
            first = max(0, first - dice.choice([0, 0, 0, 3]))
            data = whole.records[first * RECORD.size : end * RECORD.size]
            yield Batch(first, data, whole.names, whole.notes)
            first = end


def rolled_up_at_random(process, dice, bounded=False):
    """Also returns each rollup, as a reader would get it, with the means to replay it."""
    result, rollups, batches = Timeline(process.header, bounded=bounded), [], []
    before = snapshot(result.state)
    for batch in [*chopped(process, dice), None]:
        if batch:
            result.feed(batch)
            batches.append(batch)
        if not batch or dice.random() < 0.4:
            frame = format.frame_at(format.encode_rollup(result.roll_up(), 0), 0)
            rollup = format.decode_rollup(frame.payload)[0]
            rollups.append((rollup, lambda found=(before, batches): found))
            before, batches = rollup.state, []
    result.observe(Liveness())
    return result, rollups


def borders(processes, dice, count):
    """Instants in seconds since `EPOCH_NS`: those of events, and others."""
    times = [
        (e.time_ns + p.header.offset_ns - EPOCH_NS) / SECOND for p in processes for e in p.entries
    ]
    return sorted(
        dice.choice(times or [0]) + dice.choice([0, 0, 0.1, -3, 40]) for _ in range(count)
    )


def assert_windows_add_up(timelines, cuts):
    whole = summarize(*timelines)
    # With skewed clocks, a later time of day can be an earlier part of the run.
    cuts.sort(key=lambda cut: summarize(*timelines, until=cut).elapsed_seconds)
    edges = itertools.pairwise([None, *cuts, None])
    parts = [summarize(*timelines, since=since, until=until) for since, until in edges]
    total = sum((Counter(part.nanoseconds) for part in parts), Counter())
    assert total == +Counter(whole.nanoseconds)
    assert all(part.kept_steps >= 0 and part.checkpoints >= 0 for part in parts)
    if all(part.elapsed_seconds for part in parts):
        for name in ("kept_steps", "redone_steps", "checkpoints", "disruptions"):
            assert sum(getattr(part, name) for part in parts) == getattr(whole, name), name
        assert sum(len(part.incidents) for part in parts) == len(whole.incidents)


@pytest.mark.slow
@quick
@given(garbage(), st.randoms(use_true_random=True))
def test_categories_are_never_negative_and_add_up_in_any_window(processes, dice):
    assert_windows_add_up([timeline(p) for p in processes], borders(processes, dice, 3))


@pytest.mark.slow
@quick
@given(garbage(), st.randoms(use_true_random=True), st.booleans())
def test_windows_add_up_while_the_job_runs(processes, dice, direct):
    timelines = [timeline(process) for process in processes]
    for found, process in list(zip(timelines, processes, strict=True))[-dice.choice([1, 2]) :]:
        now_ns = process.now + dice.choice([0, 3, 5000]) * SECOND
        found.observe(Liveness(now_ns=now_ns, is_current=direct))
    assert_windows_add_up(timelines, borders(processes, dice, 2))


@pytest.mark.slow
@quick
@given(garbage(), st.randoms(use_true_random=True))
def test_windows_add_up_where_a_training_process_has_forgotten_the_detail(
    monkeypatch, processes, dice
):
    monkeypatch.setattr(timeline_module, "_KEPT_RECORDS", 5)
    monkeypatch.setattr(timeline_module, "_KEPT_ROWS", 2)
    timelines = [rolled_up_at_random(process, dice, bounded=True)[0] for process in processes]
    assert_windows_add_up(timelines, borders(processes, dice, 4))


@pytest.mark.slow
@quick
@given(garbage())
def test_incidents_never_overlap_and_hold_no_productive_time(processes):
    summary = summarize(*processes)
    for incident in summary.incidents:
        assert min(v for k, v in vars(incident).items() if k.endswith("seconds")) >= 0
    in_incidents = sum(incident.seconds for incident in summary.incidents)
    assert in_incidents <= summary.elapsed_seconds - summary.seconds["productive"] + 1e-6
    for part, category in (("redone", "wasted_progress"), ("downtime", "restart")):
        paid = sum(getattr(incident, f"{part}_seconds") for incident in summary.incidents)
        assert abs(paid - summary.seconds[category]) < 1e-6


@pytest.mark.slow
@quick
@given(garbage(), st.randoms(use_true_random=True))
@example(mess(5_124_654_614_244_139_630_329_856, [42]), random.Random(0))  # A gap in a first step.
def test_chunks_rollups_and_order_of_reading_change_nothing(processes, dice):
    plain = [timeline(process) for process in processes]
    rolled_up, rollups = zip(*(rolled_up_at_random(p, dice) for p in processes), strict=True)
    live = [rolled_up_at_random(process, dice, bounded=True)[0] for process in processes]
    adopted = [Timeline(process.header) for process in processes]
    for found, taken, process in zip(adopted, rollups, processes, strict=True):
        # A reader takes the rollups that there are, and the records after them.
        found.adopt(taken[: dice.randint(0, len(taken))])
        for batch in chopped(process, dice):
            found.feed(batch)
        found.observe(Liveness())
    for since, until in [(None, None), borders(processes, dice, 2)]:
        expected = summarize(*plain, since=since, until=until)
        for timelines in (rolled_up, adopted, plain[::-1]):
            assert summarize(*timelines, since=since, until=until) == expected
        # A training process keeps no columns of sections, so it may place a hang less exactly.
        found = summarize(*live, since=since, until=until)
        assert replace(found, findings=()) == replace(expected, findings=())


@pytest.mark.slow
@quick
@given(garbage(), st.randoms(use_true_random=True))
def test_losing_any_records_still_leaves_windows_that_add_up(processes, dice):
    timelines = [Timeline(process.header) for process in processes]
    for found, process in zip(timelines, processes, strict=True):
        for batch in chopped(process, dice):
            if dice.random() < 0.8:
                found.feed(batch)
            if dice.random() < 0.2:
                found.roll_up()
        found.observe(Liveness())
    assert_windows_add_up(timelines, borders(processes, dice, 3))


@pytest.mark.slow
@quick
@given(st.lists(st.tuples(*[st.integers(-(2**61), 2**61)] * 2, st.integers(0, 2**30)), max_size=40))
def test_any_numbers_in_a_record_are_survived(numbers):
    found = Timeline(Process(start=False).header)
    for index, (time, argument, tag) in enumerate(numbers):
        # Most codes are unused, so fold them onto those that mean something.
        found.feed(Batch(index, RECORD.pack(time, argument, tag & ~0x7F | tag % 67)))
    found.roll_up()
    found.observe(Liveness())
    summarize(found).to_dict()
