"""Simulated synchronous jobs, in which every rank has the same step time."""

import numpy as np
import pytest

from recorders.analysis.diagnosis.stragglers.heatmap import heat_map
from tests.support import rank_histories
from tests.support.rank_simulation import job, random_job, ranks_of, timelines, verdict

PARTS = ("data_loading", "forward", "step")


@pytest.mark.slow
def test_a_rank_10_percent_slow_is_found_and_healthy_jobs_are_left_alone(request):
    jobs = 1000 if request.config.getoption("--long") else 100
    found = false = 0
    for seed in range(2 * jobs):
        parts, roles, culprit, unlucky = random_job(seed, slow=seed % 2 == 0)
        findings, _ = verdict(*parts, roles=roles, marks=("data_loading", "sync"))
        # The rank that is often late may be named as such, and no other.
        findings = [
            f for f in findings if not (f.details.get("intermittent") and f.rank == unlucky)
        ]
        found += [finding.rank for finding in findings] == [culprit]
        false += culprit is None and bool(findings)
    print(f"found {found} of {jobs}; {false} of {jobs} healthy jobs had a finding")
    assert found >= 0.95 * jobs and false <= 0.01 * jobs


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_few_ranks_and_a_short_run_are_enough(ranks):
    for seed in range(25):
        parts = job(seed, ranks, 100)
        assert verdict(*parts) == ([], [])
        for part in parts:
            part[seed % ranks] *= 1.1
        assert [finding.rank for finding in verdict(*parts)[0]] == [seed % ranks]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize(
    ("phase", "marks"),
    [
        *((phase, ("data_loading", "forward", "sync")) for phase in PARTS),
        ("data_loading", ("data_loading",)),
        ("forward", ("data_loading", "forward")),
        ("step", ("sync",)),
    ],
)
def test_the_phase_and_the_cost_are_given(ranks, phase, marks):
    parts = job(1, ranks, 200)
    parts[PARTS.index(phase)][1] += 0.1
    (finding,), _ = verdict(*parts, marks=marks)
    assert (finding.rank, finding.phase, finding.host) == (1, phase, "n0")
    assert (finding.details["first_step"], finding.details["last_step"]) == (1, 199)
    assert finding.seconds == pytest.approx(20, rel=0.15)
    assert finding.details["whole_host"] is False


def test_a_loader_that_is_a_small_part_of_a_noisy_step_is_compared_on_its_own():
    parts = job(2, 16, 200, sigma=0.15)
    parts[0][5] += 0.035
    (finding,), _ = verdict(*parts)
    assert (finding.rank, finding.phase) == (5, "data_loading")


@pytest.mark.slow
@pytest.mark.parametrize(("start", "end"), [(0, 150), (400, 500), (900, 1000), (100, 800)])
@pytest.mark.parametrize("ranks", [2, 8])
def test_a_slow_stretch_is_found_with_its_steps(ranks, start, end):
    parts = job(3, ranks, 1000)
    parts[1][1, start:end] += 0.15
    (finding,), _ = verdict(*parts)
    assert (finding.rank, finding.phase) == (1, "forward")
    assert finding.details["first_step"] == pytest.approx(start, abs=8)
    assert finding.details["last_step"] == pytest.approx(end, abs=8)
    assert finding.seconds == pytest.approx(0.15 * (end - start), rel=0.2)


@pytest.mark.parametrize("ranks", [16, 64])
def test_a_slow_host_is_one_finding_even_as_half_of_the_job(ranks):
    parts = job(4, ranks, 150)
    parts[1][8:16] += 0.12
    (finding,), _ = verdict(*parts)
    assert (finding.host, finding.details["whole_host"]) == ("n1", True)
    assert finding.details["ranks"] == list(range(8, 16))


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_leader_that_logs_and_saves_is_no_straggler(ranks):
    parts = job(5, ranks, 300)
    parts[2][0] += 0.035
    parts[2][0, ::10] += 0.3
    parts[2][0, ::100] += 8
    assert verdict(*parts) == ([], [])


@pytest.mark.slow
def test_noise_that_drifts_is_no_straggler():
    for seed in range(10):
        rng, parts = np.random.default_rng(seed), job(seed, 16, 500)
        drift = np.zeros(16)
        for step in range(500):
            drift = 0.9 * drift + rng.normal(0, 0.015, 16)
            parts[2][:, step] += drift
        assert verdict(*parts) == ([], [])


def test_with_only_step_times_it_says_what_to_add():
    parts = job(6, 8, 100)
    parts[1][3] *= 2
    findings, (note,) = verdict(*parts, marks=())
    assert not findings and "cannot be told" in note and 'section("sync")' in note
    assert heat_map(ranks_of(timelines(*parts, marks=()))) is None


def test_steps_whose_sections_were_not_timed_are_unknown():
    ranks = [rank_histories.Rank(number, 4, imported=True) for number in range(4)]
    for step in range(600):
        for number, rank in enumerate(ranks):
            rank.marks = step % 17 == 0
            rank.step(step, forward=0.5 + 0.2 * (number == 3), sync=0.4 - 0.2 * (number == 3))
    finding = rank_histories.only([rank.end() for rank in ranks])
    assert (finding.rank, finding.phase) == (3, "forward")
    assert finding.seconds == pytest.approx(120, rel=0.05)


def test_a_rank_that_is_slow_in_two_attempts_has_one_finding():
    ranks = []
    for attempt in range(2):
        for number in range(4):
            rank = rank_histories.Rank(number, 4, start=100 * attempt, skew=500 * (number // 2))
            for step in range(50 * attempt, 50 * attempt + 50):
                rank.step(step, forward=0.5 + 0.2 * (number == 3), sync=0.4 - 0.2 * (number == 3))
            ranks.append(rank.end())
    finding = rank_histories.only(ranks)
    assert (finding.rank, finding.details["last_step"]) == (3, 99)
    assert finding.seconds == pytest.approx(0.2 * 98, rel=0.01)


@pytest.mark.slow
def test_the_heat_map_shows_the_slow_rank_and_stretch_within_its_size():
    parts = job(7, 40, 600, tail=0)
    parts[1][21, 300:] += 0.3
    for part in parts:
        part[:8] *= 1.5
    roles = ["first"] * 8 + ["second"] * 32
    heat = heat_map(ranks_of(timelines(*parts, roles=roles)), max_rows=12, max_columns=20)
    values = np.array(heat.values)
    assert values.shape == (len(heat.labels), len(heat.times)) == (10, 20)
    assert heat.times == sorted(heat.times) and (heat.steps[0][0], heat.steps[-1][1]) == (1, 599)
    row = heat.labels.index("second 20-23 (n2)")
    assert values[row, 11:] == pytest.approx(1.3, abs=0.05)
    values[row, 9:] = 1
    assert values == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize(("steps", "start", "end"), [(200, 100, 120), (15, 1, 15)])
def test_a_rank_twice_as_slow_is_found_in_few_steps(ranks, steps, start, end):
    parts = job(6, ranks, steps)
    assert verdict(*parts) == ([], [])
    parts[1][1, start:end] += 1
    (finding,), _ = verdict(*parts)
    assert (finding.rank, finding.phase) == (1, "forward")
    assert (finding.details["first_step"], finding.details["last_step"]) == (start, end - 1)
    assert finding.seconds == pytest.approx(end - start, rel=0.1)


@pytest.mark.slow
def test_a_noisy_rank_that_is_often_late_is_not_called_slow_throughout():
    false = named = 0
    for seed in range(20):
        parts = job(seed, 4, 400, sigma=0.17, tail=0.05)
        parts[2][1] += np.random.default_rng(seed + 100).random(400) < 0.28
        findings, _ = verdict(*parts)
        false += any(f.rank != 1 or not f.details["intermittent"] for f in findings)
        named += [finding.rank for finding in findings] == [1]
    assert false <= 1 and named >= 19
