"""Simulated synchronous jobs in which one rank is late in a minority of steps."""

import numpy as np
import pytest

from tests.support.rank_simulation import add_pauses, busy_job, elapsed, job, verdict

MARKS = ("data_loading", "sync")
FIRST_SEED = 70_000


@pytest.mark.slow
def test_a_rank_that_costs_5_percent_is_found_and_healthy_jobs_are_left_alone(request):
    jobs = 300 if request.config.getoption("--long") else 40
    found = priced = false = 0
    for seed in range(FIRST_SEED, FIRST_SEED + jobs):
        parts = busy_job(seed)
        false += bool(verdict(*parts, marks=MARKS)[0])
        rank, seconds = add_pauses(seed, parts, 0.05)
        named = [f for f in verdict(*parts, marks=MARKS)[0] if f.kind == "straggler"]
        if [finding.rank for finding in named] == [rank]:
            found += 1
            priced += abs(named[0].seconds / seconds - 1) <= 0.2
    print(f"of {jobs}: {found} found, {priced} with the right cost, {false} healthy with a finding")
    assert found >= 0.95 * jobs and priced >= 0.95 * found and false <= 0.01 * jobs


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize(
    ("part", "phase", "marks"),
    [
        (0, "data_loading", ("data_loading",)),
        (0, "data_loading", MARKS),
        (1, "forward", (*MARKS, "forward")),
        (2, "step", MARKS),
    ],
)
def test_the_late_steps_their_phase_and_their_cost_are_given(ranks, part, phase, marks):
    parts = job(1, ranks, 400, tail=0)
    before = elapsed(parts)
    parts[part][1, 100:300:10] += 2
    (finding,), _ = verdict(*parts, marks=marks)
    details = finding.details
    assert (finding.kind, finding.rank, finding.phase) == ("straggler", 1, phase)
    assert (details["intermittent"], details["late_steps"]) == (True, 20)
    assert (details["first_step"], details["last_step"]) == (100, 290)
    assert finding.seconds == pytest.approx(elapsed(parts) - before, rel=0.05)
    assert "late now and then" in finding.message


@pytest.mark.slow
def test_a_host_whose_ranks_pause_together_is_one_finding():
    parts = job(2, 32, 400, tail=0)
    parts[2][8:16, 5::20] += 2
    (finding,), _ = verdict(*parts)
    assert (finding.host, finding.details["whole_host"]) == ("n1", True)
    assert finding.seconds == pytest.approx(40, rel=0.1)


def test_two_ranks_that_pause_at_different_steps_are_both_named():
    parts = job(3, 4, 400, tail=0)
    parts[2][1, 5::20] += 2
    parts[2][3, 11::25] += 2
    assert sorted(finding.rank for finding in verdict(*parts)[0]) == [1, 3]


def test_ranks_that_all_pause_as_often_blame_nobody():
    parts = job(4, 8, 600)
    parts[2] += 2 * (np.random.default_rng(4).random((8, 600)) < 0.05)
    assert verdict(*parts) == ([], [])


def test_work_that_the_first_rank_of_every_host_does_blames_nobody():
    parts = job(5, 32, 400)
    parts[2][::8, ::10] += 1
    assert verdict(*parts) == ([], [])


def test_a_leader_that_logs_is_named_for_its_irregular_pauses_alone():
    parts = job(6, 4, 600, tail=0)
    parts[2][0, ::10] += 1
    assert verdict(*parts) == ([], [])
    before = elapsed(parts)
    parts[2][0] += 2 * (np.random.default_rng(6).random(600) < 0.05)
    (finding,), _ = verdict(*parts)
    assert finding.rank == 0
    assert finding.seconds == pytest.approx(elapsed(parts) - before, rel=0.2)


def test_pauses_that_are_hangs_are_not_counted_again():
    parts = job(7, 4, 600, tail=0)
    parts[2][2, [40, 95, 230, 260, 410, 433, 570]] += [100, 300, 150, 700, 90, 1500, 200]
    assert {finding.kind for finding in verdict(*parts)[0]} == {"hang"}
