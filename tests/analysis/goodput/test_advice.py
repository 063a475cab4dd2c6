"""The checkpoint interval, and the causes of lost time."""

import json
import math
from dataclasses import replace

import pytest
from pytest import approx

from recorders import Event
from tests.support.simulator import Scenario, simulate
from tests.support.timelines import Process, summarize

#: Steps of a minute keep months of training quick to simulate.
JOB = Scenario(steps=6000, step=60, data_loading=3, checkpoint_save=90, between_failures=4 * 3600)


def interval(summary):
    (found,) = [advice for advice in summary.advice if advice.kind == "checkpoint_interval"]
    return found


def goodput(scenario, save_every, steps=30_000, seed=99):
    """By default over a hundred failures or more, none of which the advice has seen."""
    changed = replace(scenario, steps=steps, save_every=save_every)
    return simulate(changed, seed, events=False).goodput


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        replace(JOB, save_every=150),
        replace(JOB, save_every=3, end_step=False, hangs=0.3, downtime=1800),
        replace(JOB, save_every=40, between_failures=3600, checkpoint_save=10, async_saves=True),
    ],
    ids=["too rarely", "too often", "background saves"],
)
def test_following_the_advice_comes_within_a_point_of_the_best_interval(scenario):
    summary = summarize(*simulate(scenario, seed=1).processes)
    figures = interval(summary).figures
    searched = {every: goodput(scenario, every) for every in (2, 4, 6, 9, 14, 20, 28, 40, 60)}
    followed = goodput(scenario, figures["interval_steps"])
    assert followed > max(searched.values()) - 0.01

    gained = goodput(scenario, figures["interval_steps"], scenario.steps, seed=1) - summary.goodput
    assert figures["goodput_gain"] == approx(gained, rel=0.35)
    assert figures["current_interval_seconds"] == approx(scenario.save_every * 63, rel=0.2)
    assert summary.advice[0].kind == "checkpoint_interval"


@pytest.mark.slow
def test_the_range_holds_the_true_best_interval_and_narrows_with_more_failures():
    young = math.sqrt(2 * JOB.checkpoint_save * JOB.between_failures) - 60
    widths = []
    for steps in (1500, 12_000):
        history = simulate(replace(JOB, steps=steps), seed=2)
        figures = interval(summarize(*history.processes)).figures
        assert figures["low_seconds"] < young < figures["high_seconds"]
        assert figures["low_seconds"] < figures["interval_seconds"] < figures["high_seconds"]
        widths.append(figures["high_seconds"] / figures["low_seconds"])
    assert widths[1] < widths[0]


def test_an_interval_that_is_right_is_left_alone_and_comes_last():
    summary = summarize(*simulate(replace(JOB, save_every=25), seed=1).processes)
    assert "is about right" in summary.advice[-1].message


def attempts(failures, save=lambda process: process.phase("checkpoint_save", 5), ending=None):
    """Each saves after 50 steps and dies after 70, or as `ending` has it."""
    processes = []
    for index in range(failures + 1):
        process = Process(200 * index).steps(50 * index, 50 * index + 49)
        save(process)
        processes.append(
            ending(process) if ending else process.steps(50 * index + 50, 50 * index + 69)
        )
    processes[-1].end()
    return summarize(*processes)


@pytest.mark.parametrize("failures", [0, 1, 2])
def test_the_checkpoint_advice_declines_when_failures_are_too_few(failures):
    advice = interval(attempts(failures))
    assert "too few failures" in advice.message
    assert advice.figures == {"declined": True, "failures": failures, "checkpoints": failures + 1}
    assert not interval(attempts(3)).figures["declined"]


def test_a_job_that_saves_when_told_to_stop_has_no_failure_to_plan_for():
    summary = attempts(5, ending=lambda p: p.record(Event.EXIT, details={"signal": "SIGTERM"}))
    assert interval(summary).figures["failures"] == 0


def test_the_checkpoint_advice_declines_without_a_measured_save():
    def in_background(process):
        with process.inside("checkpoint_save", thread=1):
            process.wait(5)

    assert "no save was measured" in interval(attempts(4, lambda process: None)).message
    assert "as often as your storage allows" in interval(attempts(4, in_background)).message


def test_saves_with_no_step_between_them_are_one_and_only_blocking_counts():
    def save(process):
        process.phase("checkpoint_save", 1)
        with process.inside("checkpoint_save", thread=1):
            process.wait(20).phase("checkpoint_save", 2)

    figures = interval(attempts(4, save)).figures
    assert (figures["checkpoints"], figures["save_seconds"]) == (5, 3)


def test_asking_the_checkpointer_on_every_step_is_not_saving():
    process = Process()
    for step in range(1, 101):
        process.step(step).phase("checkpoint_save", 5 if step % 50 == 0 else 20e-6)
    assert summarize(process.end()).checkpoints == 2


def test_the_largest_causes_come_first_in_short_sentences():
    process = Process().phase("accelerator_init", 1).phase("compilation", 20)
    process.steps(1, 879).phase("evaluation", 40).phase("\x1b[2J" + "x" * 200, 60)
    causes = summarize(process.end(), price_per_hour=3600).advice[:-1]
    assert [advice.figures["cost"] for advice in causes] == approx([60, 40, 20])
    assert causes[1].message.startswith("Evaluation took 40.0 s, 4.0% of the time. ")
    assert all(len(advice.message) <= 150 and "\x1b" not in advice.message for advice in causes)


def test_a_trifle_is_not_worth_a_sentence():
    summary = summarize(Process().phase("accelerator_init", 1).steps(1, 999).end())
    assert [advice.kind for advice in summary.advice] == ["checkpoint_interval"]


@pytest.mark.slow
def test_all_advice_fits_a_screen_and_is_json():
    for seed, stalls in enumerate((0, 0.01, 0.1)):
        scenario = replace(JOB, steps=1000, stalls=stalls, hangs=0.5, save_every=5 + 60 * seed)
        for advice in summarize(*simulate(scenario, seed).processes).advice:
            assert len(advice.message) <= 150
            json.dumps(advice.figures, allow_nan=False)
