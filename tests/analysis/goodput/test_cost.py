"""A training process's summary costs the same however long its history, and is still right."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings

import recorders
from recorders import _encoding
from recorders.analysis.goodput import breakdown
from recorders.analysis.goodput.build import build_rank_ledger
from recorders.analysis.timeline import stall_candidates
from recorders.analysis.timeline.timeline import Liveness, Timeline
from recorders.journal.writer import journal_bytes
from tests.analysis.goodput.test_hard_cases import lines_run, many
from tests.analysis.goodput.test_properties import garbage, quick
from tests.analysis.goodput.test_simulated import EVERYTHING
from tests.support.simulator import History, simulate
from tests.support.timelines import running, summarize, timeline


def export(timelines):
    return breakdown.summarize(timelines[-1].job, build_rank_ledger(timelines))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stalls", "attempts", "attempts in a process"])
def test_the_work_of_an_export_does_not_grow_with_the_history(kind):
    work = []
    for count in (128, 128 * 5):
        *earlier, last = many(kind, count)
        last.entries.pop()
        timelines = [*(timeline(process, bounded=True) for process in earlier), running(last)]
        timelines[-1].roll_up()
        export(timelines)
        export(timelines)
        work.append(lines_run(lambda: export(timelines)))  # noqa: B023
    assert work[1] < 1.3 * work[0]


@pytest.mark.slow
def test_each_stall_is_stored_once_and_a_reader_lists_them_all(tmp_path):
    (process,) = many("stalls", 600)
    live = timeline(process, bounded=True)
    assert len(live.roll_up().state) < 25_000
    inside = summarize(live)
    outside = recorders.summarize(History([process]).write(tmp_path / "run"))
    assert len(outside.incidents) == len(inside.incidents) + inside.unlisted_stalls == 600
    assert len(inside.incidents) <= 2 * stall_candidates.KEPT_CANDIDATES
    assert inside.nanoseconds == outside.nanoseconds


@pytest.mark.slow
def test_the_journal_grows_in_step_with_the_stalls():
    sizes = [sum(map(len, journal_bytes(*many("stalls", n)[0]))) for n in (500, 2000)]
    assert sizes[1] < 4.2 * sizes[0]


def test_archiving_stalls_changes_no_figure_of_a_reader(monkeypatch):
    scenario = replace(EVERYTHING, steps=600, stalls=0.03, rollbacks=0.01, between_failures=20000)
    processes = simulate(scenario, seed=1).processes
    expected = summarize(*processes)
    monkeypatch.setattr(stall_candidates, "KEPT_CANDIDATES", 3)
    assert summarize(*processes) == expected
    live = summarize(*(timeline(process, bounded=True) for process in processes))
    assert live.unlisted_stalls > 10 and live.nanoseconds == expected.nanoseconds


def assert_exports_equal_fresh_summaries(processes, size):
    """Returns how many exports started from the sums of earlier attempts."""
    *earlier, (header, entries) = processes
    live = Timeline(header, bounded=True)
    timelines = [*(timeline(process, bounded=True) for process in earlier), live]
    reused = 0
    for batch in _encoding.encode(entries, size):
        live.feed(batch)
        live.observe(Liveness(now_ns=live.last_seen_ns + 10**9, is_current=True))
        found = export(timelines)
        cache = live.ledger_cache
        reused += bool(cache and cache.ledger.cache.running_totals)
        live.ledger_cache = None
        assert found == export(timelines)
        live.ledger_cache = cache
    return reused


@pytest.mark.slow
def test_an_export_that_reuses_earlier_attempts_equals_a_fresh_summary():
    scenario = replace(EVERYTHING, steps=400, between_failures=400, rollbacks=0.01, save_every=40)
    reused = 0
    for seed in range(3):
        processes = [
            (replace(header, window_seconds=(100, 1500)), entries)
            for header, entries in simulate(scenario, seed).processes
        ]
        reused += assert_exports_equal_fresh_summaries(
            processes, random.Random(seed).randint(20, 40)
        )
    assert reused > 10


@pytest.mark.slow
@settings(quick, max_examples=40)
@given(garbage())
def test_reusing_earlier_attempts_changes_nothing_for_senseless_events(processes):
    assert_exports_equal_fresh_summaries(processes, 2)
