"""Where the count of accelerators comes from, and how it changes in elastic training."""

import pytest
from pytest import approx

from recorders import Event
from recorders.analysis.timeline.settings import Rates
from tests.support.timelines import Process, summarize


def stating(process, **capacity):
    return process.record(Event.CAPACITY, details=capacity)


@pytest.mark.parametrize(
    ("configured", "stated", "launcher", "count"),
    [
        (None, {}, None, 2),
        (None, {}, 8, 16),
        (None, {"accelerators_per_rank": 4}, 8, 8),
        (None, {"accelerators": 6}, 8, 6),
        (None, {"workers": 3}, 8, 24),
        (5, {"accelerators": 6}, 8, 10),
    ],
)
def test_the_setting_comes_first_then_the_framework_then_the_launcher(
    configured, stated, launcher, count
):
    job = {"world_size": 2, "accelerators_per_rank": launcher}
    process = Process(job=job, rates=Rates(accelerators_per_rank=configured))
    summary = summarize(stating(process.phase("accelerator_init", 5), **stated).steps(1, 5).end())
    assert summary.accelerator_hours * 3600 == approx(10 * count)
    assert summary.attempts[0].accelerators == summary.capacity["accelerators"] == count


def elastic():
    """Ten seconds on four slices of eight, 20 s of waiting on two, and 30 s on three."""
    process = Process(rates=Rates(price_per_accelerator_hour=3600))
    stating(process, accelerators=32, slices=4, total_slices=4).steps(1, 10)
    stating(process, slices=2).phase("elastic_wait", 20)
    return stating(process, slices=3).steps(11, 40).end()


def test_hours_and_money_follow_the_capacity_within_an_attempt():
    summary = summarize(elastic())
    assert summary.accelerator_hours * 3600 == approx(320 + 320 + 720)
    assert summary.productive_accelerator_hours * 3600 == approx(320 + 720)
    assert summary.cost["custom:elastic_wait"] == approx(320)
    assert summary.slice_efficiency == approx({"stepping": 170 / 240})
    assert summary.capacity == {"accelerators": 24, "slices": 3, "total_slices": 4}
    assert summary.attempts[0].accelerators == approx(1360 / 60)


def test_a_window_has_the_capacity_of_the_time_that_it_covers():
    summary = summarize(elastic(), since=5, until=15)
    assert summary.accelerator_hours * 3600 == approx(160 + 80)
    assert summary.capacity["slices"] == 2
