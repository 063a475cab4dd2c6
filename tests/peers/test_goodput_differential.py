"""The ledger beside the real ml-goodput-measurement, on the same events."""

from dataclasses import replace

import pytest
from pytest import approx

from tests.peers.goodput_log import log_of, percentages
from tests.support.simulator import Scenario, simulate
from tests.support.timelines import Process, summarize

#: What it can express: steps with no ends, and no waiting for data between them.
JOB = Scenario(steps=2000, end_step=False, data_loading=0, noise=0.05)


def both(*processes):
    summary = summarize(*processes)
    ours = {name: 100 * x / summary.elapsed_seconds for name, x in summary.seconds.items()}
    goodput, theirs = percentages(log_of(processes))
    return ours, {"goodput": goodput, **theirs}


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        JOB,
        replace(JOB, between_failures=1500),
        replace(JOB, between_failures=1500, early_deaths=0.3, step=5),
        replace(JOB, between_failures=1500, hangs=1),
        replace(JOB, rollbacks=0.002),
    ],
    ids=["clean", "crashes", "early deaths", "hangs", "rollbacks"],
)
def test_goodput_agrees_within_half_a_point(scenario):
    for seed in range(4):
        ours, theirs = both(*simulate(scenario, seed).processes)
        assert theirs["goodput"] == approx(ours["productive"], abs=0.5)


def test_each_kind_of_badput_that_means_the_same_agrees():
    def attempt(at, first, last, restore):
        process = Process(at, end_step=False).phase("accelerator_init", 40)
        with process.inside("training_preparation"):
            process.wait(30).phase("checkpoint_restore", restore)
        process.phase("data_loading", 25).step(first, 62).steps(first + 1, 399 + first, 2)
        process.phase("checkpoint_save", 35).step(400 + first, 2)
        return process.steps(401 + first, last, 2)

    second = attempt(1500, 400, 900, 20).phase("sdc_check", 50).steps(901, 999, 2).end()
    ours, theirs = both(attempt(0, 0, 500, 0).beat(), second)
    theirs["sdc_check"] = theirs["CUSTOM_BADPUT_EVENTS"]["SDC_CHECK"]
    for our_name, their_name in {
        "productive": "goodput",
        "accelerator_init": "TPU_INITIALIZATION",
        "training_preparation": "TRAINING_PREP",
        "program_startup": "PROGRAM_STARTUP",
        "data_loading": "DATA_LOADING_SYNC",
        "checkpoint_save": "UNPRODUCTIVE_CHECKPOINT_SAVE_TIME",
        "checkpoint_restore": "UNPRODUCTIVE_CHECKPOINT_RESTORE_TIME",
        "wasted_progress": "WASTED_PROGRESS_FROM_DISRUPTION",
        "restart": "INFRASTRUCTURE_RECOVERY_FROM_DISRUPTION",
        "custom:sdc_check": "sdc_check",
    }.items():
        assert ours[our_name] > 0.6
        assert theirs[their_name] == approx(ours[our_name], abs=0.5), our_name


# Each difference that docs/accounting.md lists, with its figures.


def loop(at=0):
    return Process(at, end_step=False)


def loading():
    process = loop()
    for step in range(100):
        process.phase("data_loading", 1).step(step)
    return [process.end()]


def nested():
    process = loop().steps(0, 10)
    with process.inside("evaluation"):
        process.wait(10).phase("sdc_check", 20)
    return [process.steps(11, 69).end()]


def in_tens():
    process = loop()
    for step in range(0, 1000, 10):
        process.step(step)
    return [process.end()]


@pytest.mark.parametrize(
    ("processes", "our_goodput", "their_goodput"),
    [
        ([loop().steps(1, 500).step(501, 601).steps(502, 900).end()], 60, 100),
        (loading(), 50, 99.5),
        ([loop().steps(1, 10).beat(), loop(20).steps(11, 40).end()], 78, 80),
        ([loop().step(1, 31).step(2, 21).steps(3, 50).end()], 70, 50),
        (nested(), 70, 69),
        ([loop().steps(1, 50).steps(1, 50).end()], 100, 50),
        (in_tens(), 100, 1),
        ([loop().steps(1, 20).end(), loop(80).steps(1, 20).end()], 100, 20),
    ],
    ids=["stall", "loading", "died in", "warm-up", "nested", "reset", "stride", "old name"],
)
def test_where_the_definitions_differ(processes, our_goodput, their_goodput):
    ours, theirs = both(*processes)
    assert (ours["productive"], theirs["goodput"]) == approx((our_goodput, their_goodput), abs=0.1)


def test_googles_library_counts_a_hang_as_recovery():
    ours, theirs = both(loop().steps(1, 99).step(100, 601).beat(), loop(800).steps(100, 299).end())
    assert (ours["stall"], ours["restart"]) == approx((60, 10))
    assert theirs["INFRASTRUCTURE_RECOVERY_FROM_DISRUPTION"] == approx(70.1)
