"""Windows, percentiles, throughput and money."""

import math
import random

import pytest
from pytest import approx

from recorders.analysis.timeline.settings import Rates
from tests.support.timelines import Process, running, spent, summarize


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
