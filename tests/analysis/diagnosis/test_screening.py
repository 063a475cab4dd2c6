"""In a large job, sums over blocks of steps decide which ranks are compared step by step."""

import math
from collections import Counter

import numpy as np
import pytest

from recorders.analysis.diagnosis.detectors import diagnose
from recorders.analysis.diagnosis.stragglers import screening
from recorders.analysis.diagnosis.stragglers.heatmap import heat_map
from tests.support.rank_simulation import add_pauses, elapsed, job, ranks_of, timelines, verdict

MARKS = ("data_loading", "sync")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _every_job_is_large(monkeypatch):
    monkeypatch.setattr(screening, "LARGE_STEPS", 0)


@pytest.mark.parametrize("ranks", [2, 96])
def test_healthy_ranks_draw_no_finding(ranks):
    assert verdict(*job(1, ranks, 600), marks=MARKS) == ([], [])


@pytest.mark.parametrize("ranks", [2, 96])
@pytest.mark.parametrize(("start", "end", "excess"), [(1, 600, 0.1), (300, 400, 0.15)])
def test_a_slow_rank_is_found_with_its_steps(ranks, start, end, excess):
    parts = job(2, ranks, 600, tail=0.005)
    parts[1][1, start:end] += excess
    (finding,), _ = verdict(*parts, marks=MARKS)
    assert finding.rank == 1
    assert finding.details["first_step"] == pytest.approx(start, abs=8)
    assert finding.seconds == pytest.approx(excess * (end - start), rel=0.2)


def test_a_late_rank_costs_only_what_the_unread_ranks_would_not_have_cost():
    parts = job(3, 200, 500)
    before = elapsed(parts)
    parts[2][77] += 2 * (np.random.default_rng(3).random(500) < 0.1)
    (finding,), _ = verdict(*parts, marks=MARKS)
    assert (finding.rank, finding.details["intermittent"]) == (77, True)
    assert finding.seconds == pytest.approx(elapsed(parts) - before, rel=0.2)


def test_a_slow_host_is_one_finding():
    parts = job(4, 96, 300)
    parts[1][8:16] += 0.12
    (finding,), _ = verdict(*parts, marks=MARKS)
    assert (finding.details["whole_host"], finding.details["ranks"]) == (True, list(range(8, 16)))


def test_slow_ranks_beyond_the_limit_are_counted_in_a_warning(monkeypatch):
    monkeypatch.setattr(screening, "MAX_SUSPECTS", 8)
    parts = job(5, 64, 200, tail=0)
    parts[1][8:24] += 0.2
    (finding,), (warning,) = verdict(*parts, marks=MARKS)
    assert finding.details["whole_host"] and "Another 8 rank(s)" in warning


def test_the_heat_map_shows_the_slow_stretch_from_blocks():
    parts = job(6, 16, 640, tail=0)
    parts[1][5, 320:] += 0.3
    heat = heat_map(ranks_of(timelines(*parts)), max_columns=20)
    values = np.array(heat.values)
    assert (heat.steps[0][0], heat.steps[-1][1]) == (1, 639)
    assert values[5, 10:] == pytest.approx(1.3, abs=0.05)
    values[5, 10:] = 1
    assert values == pytest.approx(1, abs=0.05)


def faulty_job(seed):
    """Return the parts of a noisy job with a fault that is not far above the thresholds."""
    rng = np.random.default_rng(seed)
    ranks = int(rng.integers(64, 129))
    steps = int(2 ** rng.uniform(8.5, 11.5))
    parts = job(seed, ranks, steps, sigma=rng.uniform(0.02, 0.08), tail=rng.uniform(0, 0.02))
    rank = int(rng.integers(ranks))
    if seed % 3 == 0:
        parts[1][rank] += rng.uniform(0.06, 0.12)
    elif seed % 3 == 1:
        rank, _ = add_pauses(seed, parts, rng.uniform(0.03, 0.08))
    else:
        start = int(rng.integers(steps - 100))
        parts[1][rank, start : start + int(rng.integers(35, 100))] += rng.uniform(0.12, 0.4)
    return parts, rank


def test_screening_keeps_the_stragglers_that_comparing_every_rank_finds(monkeypatch, request):
    counts = Counter()
    for seed in range(90 if request.config.getoption("--long") else 3):
        parts, rank = faulty_job(seed)
        ranks = ranks_of(timelines(*parts, marks=MARKS))
        named = []
        for large_steps in (math.inf, 0):
            monkeypatch.setattr(screening, "LARGE_STEPS", large_steps)
            findings = diagnose(ranks, min(ranks)).findings
            named.append({finding.rank for finding in findings if finding.kind == "straggler"})
        counts["found"] += rank in named[0]
        counts["lost"] += rank in named[0] - named[1]
        counts["gained"] += rank in named[1] - named[0]
        counts["wrong"] += len(named[1] - {rank})
    print(dict(counts))
    assert counts["found"] >= 2 and not counts["wrong"]
    assert counts["lost"] <= 0.03 * counts["found"]
