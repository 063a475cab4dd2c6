"""The ledger against histories whose breakdown is known by construction."""

from dataclasses import replace
from operator import attrgetter

import pytest

import recorders
from tests.support.simulator import Scenario, simulate
from tests.support.timelines import parts_of, summarize

CRASHING = Scenario(steps=1500, between_failures=700)
EVERYTHING = replace(
    CRASHING,
    between_failures=1500,
    noise=0.1,
    hangs=0.3,
    early_deaths=0.25,
    stalls=0.002,
    rollbacks=0.003,
    clock_jumps=0.3,
    skew=1.0,
    compilation=10,
    evaluate_every=70,
    unclosed=0.1,
    prefetch_thread=True,
    async_saves=True,
    world_sizes=(8, 6, 16),
)
SCENARIOS = {
    "clean": Scenario(steps=500),
    "crashes": CRASHING,
    "hangs": replace(CRASHING, hangs=0.7),
    "stalls": Scenario(steps=1000, stalls=0.005, save_every=20),
    "rollbacks": replace(CRASHING, rollbacks=0.005),
    "early deaths": replace(CRASHING, early_deaths=0.6),
    "clock jumps": replace(CRASHING, clock_jumps=0.6),
    "noise": replace(CRASHING, noise=0.2),
    "recurring work": replace(CRASHING, rollouts_every=25, between_failures=2500, rollbacks=0.002),
    "recurring work and stalls": replace(
        CRASHING, rollouts_every=25, between_failures=2500, stalls=0.002, hangs=0.5
    ),
    "everything": EVERYTHING,
}


def assert_true(summary, history, scenario):
    truth = history.nanoseconds
    for name in {*summary.nanoseconds, *truth}:
        found = summary.seconds.get(name, 0) / summary.elapsed_seconds
        assert found == pytest.approx(truth[name] / truth.total(), abs=0.001), name
    assert [attempt.outcome for attempt in summary.attempts] == history.outcomes
    assert summary.checkpoints == history.checkpoints
    assert summary.last_productive_step == scenario.steps - 1
    assert summary.accelerator_hours == pytest.approx(history.accelerator_hours, rel=0.002)

    # The ledger estimates typical times from samples, and cannot know a host's skew.
    slack = 1e-6 + 2 * scenario.skew + 25 * scenario.noise
    # A rollback begins before a stall in its restore, and the simulator notes it after.
    incidents = sorted(summary.incidents, key=attrgetter("kind"))
    true_incidents = sorted(history.incidents, key=attrgetter("kind"))
    facts = attrgetter("kind", "attempt", "redone_steps")
    assert list(map(facts, incidents)) == list(map(facts, true_incidents))
    for incident, true in zip(incidents, true_incidents, strict=True):
        parts = (true.notice, true.downtime, true.startup, true.restore, true.redone)
        assert parts_of(incident) == pytest.approx([part / 1e9 for part in parts], abs=slack)


@pytest.mark.slow
@pytest.mark.parametrize("end_step", [True, False], ids=["END_STEP", "no END_STEP"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_every_category_and_incident_is_the_true_one(name, end_step):
    scenario = replace(SCENARIOS[name], end_step=end_step)
    for seed in range(10 if name == "everything" else 3):
        history = simulate(scenario, seed)
        assert_true(summarize(*history.processes), history, scenario)


@pytest.mark.slow
@pytest.mark.parametrize("rollouts_every", [0, 25])
def test_without_noise_or_skew_the_ledger_is_right_to_the_nanosecond(rollouts_every):
    exact = replace(EVERYTHING, noise=0, skew=0, rollouts_every=rollouts_every)
    for seed in range(4):
        history = simulate(replace(exact, end_step=bool(seed % 2)), seed)
        found = summarize(*history.processes).nanoseconds
        assert {name: amount for name, amount in found.items() if amount} == +history.nanoseconds


@pytest.mark.slow
def test_the_scenarios_hold_what_they_are_meant_to():
    histories = [simulate(EVERYTHING, seed) for seed in range(10)]
    true_incidents = [true for history in histories for true in history.incidents]
    attempts = [a for history in histories for a in summarize(*history.processes).attempts]
    assert {true.kind for true in true_incidents} == {"restart", "rollback", "stall"}
    assert any(true.kind == "restart" and true.notice for true in true_incidents)
    assert {a.outcome for a in attempts} == {"completed", "failed", "terminated", "killed"}
    assert any(a.first_step is None for a in attempts)
    assert any(a.first_step is not None and a.first_step == a.last_step for a in attempts)


def test_a_history_read_from_its_directory_is_as_true(tmp_path):
    history = simulate(EVERYTHING, seed=11)
    assert_true(recorders.summarize(history.write(tmp_path / "run")), history, EVERYTHING)
