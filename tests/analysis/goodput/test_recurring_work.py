"""Long work that keeps coming is work. Irregular waits are stalls."""

import random

import pytest

from recorders import Event
from recorders.analysis.timeline.settings import StallLimits
from tests.support.timelines import Process, running, spent, summarize


def loop(long_steps, last=200, first=1, process=None):
    """Steps of 1 s, except those whose seconds are given."""
    process = process or Process()
    for step in range(first, last + 1):
        process.step(step, long_steps.get(step, 1))
    return process


def every(period, seconds=90, last=200):
    return dict.fromkeys(range(period, last + 1, period), seconds)


def stalled_steps(*processes):
    return [
        incident.step for incident in summarize(*processes).incidents if incident.kind == "stall"
    ]


@pytest.mark.parametrize(("last", "stalls"), [(49, 4), (50, 0), (200, 0)])
def test_long_steps_at_a_steady_period_are_work_once_there_are_five(last, stalls):
    summary = summarize(loop(every(10), last).end())
    assert (len(summary.incidents), summary.seconds["stall"]) == (stalls, 89 * stalls)


@pytest.mark.parametrize(
    "long_steps",
    [
        {step: 70 + step % 47 for step in range(10, 200, 10)},
        dict.fromkeys((20, 51, 80, 112, 141, 171, 199), 90),
        every(10) | dict.fromkeys(range(15, 200, 30), 400),
        dict.fromkeys((step for step in range(20, 200) if step % 20 < 3), 90),
        {step: seconds for step, seconds in every(10).items() if step not in (90, 100)},
    ],
    ids=["varying length", "varying period", "two kinds", "in bursts", "sometimes skipped"],
)
def test_recurring_work_need_not_be_perfectly_regular(long_steps):
    assert stalled_steps(loop(long_steps).end()) == []


def test_work_on_a_timer_recurs_however_many_steps_fit_between():
    process = Process()
    step = 0
    for count in (30, 60, 20, 50, 25, 40, 75):
        process.steps(step, step + count - 1, 60 / count).step(step + count, 90)
        step += count + 1
    assert stalled_steps(process.end()) == []


def test_a_slow_first_batch_of_every_epoch_is_data_loading():
    process = Process()
    for _ in range(6):
        for batch in range(12):
            process.phase("data_loading", 100 if batch == 0 else 0.5).step(batch)
    assert spent(summarize(process.end())) == {"productive": 72, "data_loading": 633}


def test_a_long_unmarked_evaluation_that_recurs_is_no_hang():
    process = Process()
    for first in range(0, 60, 10):
        process.steps(first, first + 9).wait(2400)
    summary = summarize(process.step(60).end())
    assert (summary.findings, summary.seconds["other"]) == ((), 14400)


def test_stalls_among_recurring_work_are_still_stalls():
    summary = summarize(loop(every(10) | {23: 90, 127: 90, 150: 2000}).end())
    assert [(i.step, i.seconds) for i in summary.incidents] == [(23, 89), (127, 89), (150, 1910)]


def test_steady_waits_of_very_different_lengths_are_stalls():
    long_steps = dict(zip(range(10, 70, 10), (70, 900, 200, 5000, 80, 2100), strict=True))
    assert stalled_steps(loop(long_steps).end()) == list(long_steps)


def test_equal_timeouts_at_random_steps_are_stalls():
    for seed in range(20):
        steps = sorted(random.Random(seed).sample(range(10, 400), 10))
        assert stalled_steps(loop(dict.fromkeys(steps, 600), 400).end()) == steps


def test_a_lasting_change_of_pace_is_the_new_typical_time():
    process = Process().steps(1, 100).steps(101, 110, 80).step(111, 1000).steps(112, 160, 80)
    assert [(i.step, i.seconds) for i in summarize(process.end()).incidents] == [(111, 920)]


def test_what_one_attempt_showed_to_recur_is_work_in_a_short_one_too():
    second = loop(every(10), 125, first=100, process=Process(2000))
    summary = summarize(loop(every(10), 99), second.end())
    assert (summary.seconds["stall"], summary.seconds["program_startup"]) == (0, 0)


def test_a_limit_set_by_the_user_is_never_overruled():
    process = Process(limits=StallLimits(stall_limits={"step": 60}))
    assert stalled_steps(loop(every(10), process=process).end()) == list(every(10))


@pytest.mark.parametrize(
    ("step", "seconds", "is_stall", "learned"),
    [(40, 89, True, 0), (60, 89, False, 1), (60, 901, True, 1), (61, 89, True, 1)],
)
def test_a_watchdog_suspects_only_the_first_few(step, seconds, is_stall, learned):
    process = loop(every(10), step - 1).record(Event.START_STEP, step).wait(seconds)
    live = running(process)
    assert live.is_stall(live.open_spans(process.now)[-1]) is is_stall
    assert [(work.kind, work.typical_ns) for work in live.learned_work()] == [
        ("recurring", 90 * 10**9)
    ] * learned


def test_a_watchdog_has_nothing_to_take_back_of_work_that_was_always_long():
    assert running(Process().steps(1, 20, 100)).learned_work() == []


def test_a_rollback_does_not_hide_the_period():
    process = loop(every(20), 62).phase("checkpoint_restore", 1)
    assert stalled_steps(loop(every(20) | {119: 90}, first=60, process=process).end()) == [119]


def test_a_much_longer_wait_near_work_of_a_varying_period_is_a_stall():
    long_steps = dict.fromkeys((20, 51, 80, 112, 141, 173), 90) | {169: 500}
    assert stalled_steps(loop(long_steps).end()) == [169]
