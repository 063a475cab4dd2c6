"""Windows, percentiles, throughput and money."""

import math
import random

import pytest
from pytest import approx

from recorders import Event
from recorders.analysis.goodput import breakdown
from recorders.analysis.goodput.build import build_rank_ledger
from recorders.analysis.timeline.settings import Rates
from tests.support.scripted import EPOCH_NS, SECOND
from tests.support.timelines import Process, check, running, spent, summarize, timeline


def crashed(first=None, second=None, **header):
    """Steps 1-100 from 0 s; killed; 30 s down; a restore until 140 s; steps 81-120 until 180 s."""
    return (
        Process(**(first or {}), **header).steps(1, 100),
        Process(130, **(second or {}), **header)
        .phase("checkpoint_restore", 10)
        .steps(81, 120)
        .end(),
    )


@pytest.mark.parametrize(
    ("since", "until", "expected", "kept", "disruptions"),
    [
        (None, 50.5, {"productive": 50.5}, 50, 0),
        (70, 90, {"productive": 10, "wasted_progress": 10}, 10, 0),
        (95, 135, {"wasted_progress": 5, "restart": 30, "checkpoint_restore": 5}, 0, 1),
        (110, 120, {"restart": 10}, 0, 0),
        (170, 999, {"productive": 10}, 10, 0),
        (-99, -5, {}, 0, 0),
        (500, None, {}, 0, 0),
        (60, 40, {}, 0, 0),
    ],
)
def test_since_and_until_cut_the_run_exactly(since, until, expected, kept, disruptions):
    summary = summarize(*crashed(), since=since, until=until)
    assert (spent(summary), summary.kept_steps) == (expected, kept)
    assert summary.disruptions == disruptions


def test_a_window_that_cuts_a_stall_has_the_typical_part_first():
    process = Process().steps(1, 10).step(11, 601).steps(12, 20).end()
    assert spent(summarize(process, since=10, until=111)) == {"productive": 1, "stall": 100}


def test_an_incident_in_a_window_points_at_its_attempt():
    last = Process(200).steps(121, 130).step(131, 101).end()
    summary = summarize(*crashed(), last, since=205)
    (incident,) = summary.incidents
    attempt = summary.attempts[incident.attempt]
    assert (incident.kind, attempt.number, attempt.first_step) == ("stall", 3, 126)


def test_rolling_windows_end_now_and_are_no_longer_than_the_run():
    short, long = summarize(*crashed(window_seconds=(60, 3600))).windows
    assert (short.elapsed_seconds, short.goodput, short.seconds["restart"]) == (60, 40 / 60, 10)
    assert (long.window_seconds, long.elapsed_seconds, long.goodput) == (3600, 180, 120 / 180)

    process = Process(window_seconds=(200,), end_step=False).steps(1, 500).wait(150)
    (window,) = summarize(running(process)).windows
    assert (window.goodput, window.seconds["stall"]) == (0.25, 150)


def test_percentiles_are_within_one_percent_of_the_true_ones():
    dice, process = random.Random(1), Process()
    times = [round(dice.lognormvariate(-2, 1), 6) for _ in range(5000)]
    for step, seconds in enumerate(times):
        process.step(step, seconds)
    found, ordered = summarize(process.end()).step_time, sorted(times)
    for percent in (50, 90, 99):
        true = ordered[math.ceil(50 * percent) - 1]
        assert getattr(found, f"p{percent}") == approx(true, rel=0.008)
    assert (found.count, found.total, found.max) == (5000, approx(sum(times)), approx(ordered[-1]))


def test_percentiles_follow_the_window():
    process = Process().steps(1, 100).steps(101, 150, 2).end()
    assert summarize(process, since=100).step_time.p50 == 2
    assert summarize(process, until=100).step_time.max == 1


def test_throughput_and_mfu_count_kept_steps_only():
    rates = Rates(tokens_per_step=1000, flops_per_token=6e9, peak_flops=1e13, samples_per_step=4)
    summary = summarize(*crashed(rates=rates, job={"world_size": 2}))
    assert summary.throughput == approx(
        {
            "tokens_per_second": 1000,
            "effective_tokens_per_second": 120_000 / 180,
            "samples_per_second": 4,
            "effective_samples_per_second": 480 / 180,
            "mfu": 0.3,
            "effective_mfu": 0.2,
        }
    )


def test_values_on_steps_come_before_the_configured_amount():
    process = Process(rates=Rates(tokens_per_step=5)).steps(1, 10, tokens=100)
    summary = summarize(process.steps(11, 20, tokens=300).end())
    assert summary.throughput["tokens_per_second"] == 200


def test_each_attempts_mfu_is_of_its_own_hardware():
    first = Process(rates=Rates(flops_per_step=50, peak_flops=100)).steps(1, 10, 1)
    second = Process(10, rates=Rates(flops_per_step=50, peak_flops=200)).steps(11, 20, 0.5).end()
    assert summarize(first, second).throughput["mfu"] == approx(0.5)


def test_figures_that_cannot_be_known_are_left_out():
    summary = summarize(*crashed({"rates": Rates(tokens_per_step=9, price_per_hour=1)}))
    assert (summary.throughput, summary.cost, summary.incidents[0].cost) == ({}, {}, None)


def test_accelerator_hours_and_money_follow_the_world_size():
    rates = Rates(accelerators_per_rank=4, price_per_accelerator_hour=3.6)
    summary = summarize(
        *crashed({"job": {"world_size": 8}}, {"job": {"world_size": 2}}, rates=rates)
    )
    assert summary.accelerator_hours * 3600 == approx(32 * 100 + 8 * 80)
    assert summary.productive_accelerator_hours * 3600 == approx(32 * 80 + 8 * 40)
    assert summary.cost["wasted_progress"] == approx(0.032 * 20)
    assert summary.cost["restart"] == approx(0.008 * 30)
    assert summary.incidents[0].cost == approx(
        sum(summary.cost.values()) - summary.cost["productive"]
    )


def test_a_price_given_to_the_reader_replaces_the_recorded_one():
    summary = summarize(*crashed(rates=Rates(price_per_accelerator_hour=7)), price_per_hour=3600)
    assert summary.cost == approx(summary.seconds)


@pytest.mark.parametrize("logged_every", [1, 5])
@pytest.mark.parametrize("last_comes", ["in the step", "after the step"])
def test_amounts_of_micro_batches_are_summed_for_their_step(logged_every, last_comes):
    process = Process()
    for step in range(20):
        values = {"tokens": 100} if step % logged_every == 0 else {}
        process.record(Event.START_STEP, step)
        for _ in range(3):
            process.wait(0.25).record(Event.VALUES, values=values)
        last = values if last_comes == "in the step" else {}
        process.wait(0.25).record(Event.END_STEP, step, values=last)
        process.record(Event.VALUES, values={} if last else values)
    assert summarize(process.end()).throughput["tokens_per_second"] == approx(400)


def test_a_window_says_nothing_of_what_came_after_it():
    summary = summarize(*crashed(), since=10, until=50)
    (attempt,) = summary.attempts
    assert (summary.outcome, attempt.outcome, summary.phase) == ("running", "running", None)
    assert (attempt.first_step, attempt.last_step, summary.last_step) == (11, 50, 50)


def without(processes, *intervals):
    """The summary without those intervals of seconds."""
    ledger = build_rank_ledger([timeline(process) for process in processes])
    exclude = [(EPOCH_NS + since * SECOND, EPOCH_NS + until * SECOND) for since, until in intervals]
    summary = breakdown.summarize(processes[0].header.job, ledger, exclude=exclude)
    check(summary)
    return summary


def test_excluded_downtime_is_in_no_category_window_or_incident():
    summary = without(crashed(window_seconds=(100,)), (105, 120), (110, 125))
    assert (summary.seconds["restart"], summary.incidents[0].downtime_seconds) == (10, 10)
    assert (summary.elapsed_seconds, summary.excluded_seconds) == (160, 20)
    assert summary.accelerator_hours * 3600 == approx(160)
    assert summary.windows[0].elapsed_seconds == 80


def test_steps_and_incidents_in_an_excluded_interval_are_left_out():
    summary = without(crashed(), (10, 20), (90, 150), (500, 600), (40, 30))
    assert spent(summary) == {"productive": 100, "wasted_progress": 10}
    assert (summary.kept_steps, summary.step_time.count, summary.incidents) == (100, 110, ())
