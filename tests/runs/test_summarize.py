"""The arguments that people give to `summarize` and `report`."""

import math
from datetime import date

import pytest

from recorders import ConfigError, Event, measurement, summarize
from tests.support.jsonl_runs import T0, imported, invoke, restarted


@pytest.fixture(autouse=True)
def run():
    imported(restarted())


def test_times_and_rates_may_be_text_as_on_the_command_line():
    found = summarize("runs/job", "2026-01-01T01:00:10+01:00", str(T0 + 20), price_per_hour="3600")
    assert (found.elapsed_seconds, found.cost["productive"]) == (10, 10)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("since", "yesterday"),
        ("since", date(2026, 1, 1)),
        ("until", math.nan),
        ("price_per_hour", -3),
        ("peak_flops", math.inf),
        ("tokens_per_step", "4M"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ConfigError, match=f"^{name}"):
        summarize("runs/job", **{name: value})


def test_the_report_says_what_mfu_still_needs():
    assert "No MFU" in invoke("report", "runs/job", "--peak-flops", 10).stderr
    assert not invoke("report", "runs/job", "--peak-flops", 10, "--flops-per-step", 5).stderr
    assert not invoke("report", "runs/job").stderr


def test_flops_per_token_takes_the_place_of_the_jobs_own_flops_per_step():
    with measurement.initialize(run="live", tokens_per_step=10, flops_per_step=100, peak_flops=1e9):
        measurement.record(Event.START_STEP, 1)
    recorded = summarize("runs/live").throughput["mfu"]
    given = summarize("runs/live", flops_per_token=30).throughput["mfu"]
    assert given == pytest.approx(3 * recorded)
