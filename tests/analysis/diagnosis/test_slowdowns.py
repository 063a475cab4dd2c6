"""Slowdowns of the whole job, and the time that slow steps cost."""

import random
import subprocess
import sys

import numpy as np
import pytest

from recorders._encoding import encode
from recorders.analysis.summarize import build_summary
from recorders.analysis.timeline.timeline import Liveness, Timeline
from recorders.analysis.top_loss import top_loss
from recorders.events import Event
from tests.support import ROOT, rank_simulation
from tests.support.paced_jobs import SHAPES, paced_job
from tests.support.timelines import Process, running, summarize, timeline


def slowed(factor=1.5):
    return Process().steps(1, 300).steps(301, 600, factor)


def test_a_sudden_slowdown_has_its_step_its_size_and_its_cost():
    summary = summarize(slowed().end())
    (found,) = summary.findings
    assert (found.kind, found.step, found.action, found.rank) == ("slowdown", 301, "none", None)
    assert found.message == (
        "The job was 50% slower from step 301 to step 600: a step went from 1 s to 1.5 s. "
        "That cost 2 min 30 s."
    )
    assert found.time == summary.start + 300
    assert found.seconds == summary.slow_step_seconds == pytest.approx(150)
    assert summary.goodput == 1 and summary.effective_goodput == pytest.approx(0.8)
    assert summary.to_dict()["effective_goodput"] == summary.effective_goodput
    assert top_loss(summary).findings == (found,)


def test_a_creeping_slowdown_costs_all_that_the_steps_grew():
    process = Process().steps(1, 400)
    for step in range(401, 1001):
        process.step(step, 1 + (step - 400) / 2000)
    (found,) = summarize(process.end()).findings
    assert found.details["gradual"] and abs(found.step - 401) <= 16
    assert "gradually became 30% slower" in found.message
    assert found.seconds == pytest.approx(90, rel=0.02)


def test_a_slowdown_is_ongoing_only_until_the_pace_returns():
    process = slowed()
    (during,) = summarize(running(process)).findings
    (after,) = summarize(running(process.steps(601, 900))).findings
    assert during.ongoing and "has been 50% slower since step 301" in during.message
    assert not after.ongoing and after.id == during.id
    assert after.seconds == pytest.approx(150, rel=0.03)


@pytest.mark.parametrize("every", [1, 20])
def test_the_section_that_grew_is_named_even_if_few_steps_are_timed(every):
    process = Process()
    for step in range(1, 601):
        process.record(Event.START_STEP, step)
        for name, seconds in (("forward", 0.3 if step <= 300 else 0.9), ("backward", 0.7)):
            if step % every:
                process.wait(seconds)
            else:
                process.record(Event.START_SECTION, name=name).wait(seconds)
                process.record(Event.END_SECTION, name=name)
        process.record(Event.END_STEP, step)
    (found,) = summarize(process.end()).findings
    assert found.phase == "forward"
    assert found.evidence[0] == "Time in forward went from 300 ms to 900 ms a step."


@pytest.mark.parametrize("every", [1, 8])
def test_a_slower_loader_leads_the_report_but_was_never_productive_time(every):
    process = Process()
    for step in range(1, 801):
        is_late = step > 400 and step % every == 0
        process.phase("data_loading", 0.1 + is_late * 0.5 * every).step(step)
    summary = summarize(process.end())
    (found,) = summary.findings
    assert (found.phase, found.root_cause) == ("data_loading", "data")
    assert found.seconds == pytest.approx(200, rel=0.03) and summary.slow_step_seconds == 0
    assert top_loss(summary).findings == (found,)


@pytest.mark.parametrize("logged_every", [1, 50])
def test_a_growing_batch_is_no_slowdown(logged_every):
    process = Process()
    for step in range(1, 2001):
        size = 1 + step // 510
        process.step(step, size, **({} if step % logged_every else {"tokens": 1000 * size}))
    assert summarize(process.end()).findings == ()


def test_fewer_tokens_in_the_same_time_are_a_slowdown():
    process = Process().steps(1, 400, tokens=1000).steps(401, 800, tokens=800)
    (found,) = summarize(process.end()).findings
    assert "throughput fell from 1,000 to 800 tokens/s" in found.message
    assert "A step went from 1,000 to 800 tokens." in found.evidence
    assert found.seconds == pytest.approx(80, rel=0.03)


def planned(seconds, **values):
    """Each argument is a function of the step."""
    rng = random.Random(0)
    process = Process()
    for step in range(1, 2001):
        logged = {name: value(step) for name, value in values.items()}
        process.step(step, seconds(step) * rng.gauss(1, 0.02), **logged)
    return process.end()


def length(step):
    return min(4096, 256 + 4 * step)


def stage(step):
    return 1 + step // 700


PLANNED = {
    "longer sequences cost more for each token": lambda: planned(
        lambda step: length(step) / 4096 * (1 + length(step) / 8192), tokens=length
    ),
    "a warm-up of the attention window": lambda: planned(
        lambda step: 1 + length(step) / 20000, window_size=length
    ),
    "the same tokens in fewer sequences": lambda: planned(
        stage, tokens=lambda step: 4096, samples=lambda step: 64 / stage(step)
    ),
    "larger images": lambda: planned(
        stage, samples=lambda step: 64, image_size=lambda step: 96 * stage(step)
    ),
    "unfreezing": lambda: planned(stage, tokens=lambda step: 64, flops=stage),
    "batches sorted by length": lambda: planned(
        lambda step: 1.3 - step / 2300, tokens=lambda step: 4600 - 2 * step
    ),
    "a second stage": lambda: (
        Process().steps(1, 500).record(Event.RESET_STEPS).steps(1, 500, 3).end()
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANNED)
def test_a_pace_that_changes_with_the_work_is_no_slowdown(name):
    summary = summarize(PLANNED[name]())
    assert summary.findings == () and summary.slow_step_seconds == 0


def test_a_slowdown_after_a_planned_change_costs_only_what_it_added():
    process = Process().steps(1, 603, seq_len=512).steps(604, 1200, 2, seq_len=1024)
    (found,) = summarize(process.steps(1201, 1600, 2.5, seq_len=1024).end()).findings
    assert (found.step, found.seconds) == (1201, pytest.approx(200, rel=0.02))


def test_a_slowdown_within_a_second_stage_is_measured_against_that_stage():
    process = Process().steps(1, 500).record(Event.RESET_STEPS).steps(1, 400, 3)
    (found,) = summarize(process.steps(401, 800, 4).end()).findings
    assert (found.step, found.seconds) == (401, pytest.approx(400, rel=0.02))


def restarted(*paces, tokens=100, **job):
    """A first attempt of 400 steps of 1 s and 100 tokens, and one more for each of the paces."""
    processes = [Process().steps(1, 400, tokens=100).end()]
    for index, seconds in enumerate(paces, 1):
        process = Process(2000 * index, job=job)
        processes.append(process.steps(400 * index + 1, 400 * index + 400, seconds, tokens=tokens))
        process.end()
    return summarize(*processes)


def test_each_restart_that_is_slower_at_the_same_work_is_a_slowdown():
    summary = restarted(1.5, 1.25, 1)
    assert [found.seconds for found in summary.findings] == pytest.approx([200, 100], rel=0.01)
    assert summary.slow_step_seconds == pytest.approx(300, rel=0.01)
    assert summary.findings[0].message.startswith(
        "The job was 50% slower after its restart, from step 402 on: "
        "throughput fell from 100 to 66.7 tokens/s."
    )


def test_a_slowdown_within_a_slower_restart_adds_to_it():
    again = Process(500).steps(401, 800, 1.5, tokens=9).steps(801, 1200, 2, tokens=9)
    summary = summarize(Process().steps(1, 400, tokens=9).end(), again.end())
    assert summary.slow_step_seconds == pytest.approx(400 * 0.5 + 400 * 1, rel=0.01)


@pytest.mark.parametrize(
    ("seconds", "change"), [(1.05, {}), (3, {"tokens": 200}), (2, {"world_size": 2})]
)
def test_a_restart_with_other_work_or_other_ranks_or_about_the_same_pace_is_none(seconds, change):
    assert restarted(seconds, **change).slow_step_seconds == 0


def bursts(length):
    process = Process()
    for step in range(1, 3001):
        process.step(step, 1.4 if step % 500 >= 500 - length else 1)
    return [process.end()]


HEALTHY = {
    "warm-up": lambda: [Process().steps(1, 60, 3).steps(61, 600).end()],
    "speed-up": lambda: [Process().steps(1, 300).steps(301, 600, 0.5).end()],
    "short speed-up": lambda: [Process().steps(1, 600).steps(601, 700, 0.7).steps(701, 999).end()],
    "full prefetch queue": lambda: [Process().steps(1, 25, 0.5).steps(26, 2000).end()],
    "short recurring work": lambda: bursts(30),
    "long recurring work": lambda: bursts(120),
    "restart": lambda: [Process().steps(1, 300), Process(400).steps(301, 600, 2).end()],
    "fewer accelerators": lambda: [
        Process()
        .record(Event.CAPACITY, details={"accelerators": 8})
        .steps(1, 300)
        .record(Event.CAPACITY, details={"accelerators": 4})
        .steps(301, 600, 2)
        .end()
    ],
    "a moment of load": lambda: [Process().steps(1, 300, 0.002).steps(301, 600, 0.004).end()],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_healthy_jobs_do_is_no_slowdown(name):
    summary = summarize(*HEALTHY[name]())
    assert [found for found in summary.findings if found.kind == "slowdown"] == []
    assert summary.slow_step_seconds == 0 and summary.effective_goodput == summary.goodput


def test_windows_share_out_the_slow_steps_and_show_only_their_own_slowdown():
    process = slowed().steps(601, 900).end()
    before, early, late, after = (
        summarize(process, since=since, until=until)
        for since, until in ((0, 290), (290, 450), (450, 800), (800, 1050))
    )
    assert before.slow_step_seconds == after.slow_step_seconds == 0
    assert before.findings == after.findings == ()
    assert early.findings == late.findings != ()
    assert early.slow_step_seconds == pytest.approx(50, abs=1)
    whole = summarize(process).slow_step_seconds
    assert early.slow_step_seconds + late.slow_step_seconds == pytest.approx(whole)


def test_slow_steps_that_were_done_again_count_only_as_wasted():
    summary = summarize(slowed(), Process(800).steps(501, 700).end())
    assert summary.seconds["wasted_progress"] == 150
    assert summary.slow_step_seconds == pytest.approx(100)


def of_ranks(slow_ranks, since_step, everyone_from=None):
    forward = np.full((8, 800), 0.5) * np.random.default_rng(0).lognormal(0, 0.002, (8, 800))
    forward[slow_ranks, since_step:] += 0.25
    if everyone_from:
        forward[:, everyone_from:] += 0.5
    found = rank_simulation.timelines(forward * 0, forward, forward * 0 + 0.5)
    return build_summary(found, found[0].job)


@pytest.mark.parametrize("slow_ranks", [[3], [3, 5]])
def test_what_stragglers_cost_is_counted_once(slow_ranks):
    summary = of_ranks(slow_ranks, since_step=400)
    assert {found.kind for found in summary.findings} == {"straggler"}
    assert summary.slow_step_seconds == pytest.approx(100, rel=0.03)


def test_a_slowdown_adds_to_a_straggler_that_was_slow_all_along():
    summary = of_ranks([3], since_step=0, everyone_from=600)
    assert [found.kind for found in summary.findings] == ["straggler", "slowdown"]
    assert summary.slow_step_seconds == pytest.approx(200 + 100, rel=0.03)


@pytest.mark.slow
def test_a_long_training_process_and_a_reader_find_the_same_in_a_bounded_sample():
    rng = random.Random(0)
    process = Process()
    for step in range(1, 30001):
        seconds = rng.gauss(1, 0.03) * (1.2 if step > 17000 else 1)
        process.phase("data_loading", 0.01).step(step, seconds, tokens=100)
    process.end()
    bounded = timeline(process, bounded=True, size=700)
    live = summarize(bounded)
    assert live.findings == summarize(process).findings
    assert abs(live.findings[0].step - 17001) <= 1
    assert live.slow_step_seconds == pytest.approx(2600, rel=0.03)
    assert len(bounded.pace(range(30000)).samples) <= 576


@pytest.mark.slow
def test_seeded_jobs_are_judged_rightly():
    for seed in range(6):
        assert summarize(paced_job(seed).process).findings == ()
        job = paced_job(seed, SHAPES[seed % 3], by=0.2)
        summary = summarize(job.process)
        assert summary.slow_step_seconds == pytest.approx(job.lost_seconds, rel=0.2)


@pytest.mark.slow
def test_finding_a_slowdown_does_not_import_numpy():
    program = (
        "import sys\n"
        "from tests.support.timelines import Process, running, summarize\n"
        "assert summarize(running(Process().steps(1, 300).steps(301, 600, 2))).findings\n"
        "assert 'numpy' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def routine_exports(process, every_seconds=10):
    """Yields the seconds since the start, the timeline and its summary, as a recorder gets them."""
    header, entries = process
    live = Timeline(header, bounded=True)
    due_ns = 0
    for batch in encode(entries, size=2):
        live.feed(batch)
        if live.last_seen_ns >= due_ns:
            due_ns = live.last_seen_ns + every_seconds * 10**9
            live.observe(Liveness(now_ns=live.last_seen_ns, is_current=True))
            seconds = (live.last_seen_ns - live.state.attempts[0].start.time) / 1e9
            yield seconds, live, build_summary([live], live.job, is_routine=True)


def test_routine_exports_of_a_steady_job_search_for_slowdowns_once_a_minute(monkeypatch):
    searches = []
    pace = Timeline.pace
    monkeypatch.setattr(Timeline, "pace", lambda *args: searches.append(1) or pace(*args))
    assert len(list(routine_exports(Process().steps(1, 600)))) >= 60
    assert 9 <= len(searches) <= 10


@pytest.mark.parametrize(("factor", "latest_seconds"), [(1.15, 61), (2.0, 0)])
def test_routine_exports_show_a_large_slowdown_at_once_and_a_small_one_within_a_minute(
    factor, latest_seconds
):
    process = Process().steps(1, 300).steps(301, 480, factor)
    in_routine = {seconds: summary.findings for seconds, _, summary in routine_exports(process)}
    in_full = {
        seconds: build_summary([live], live.job).findings
        for seconds, live, _ in routine_exports(process)
    }
    found_seconds = min(seconds for seconds in in_full if in_full[seconds])
    late = [seconds for seconds in in_full if in_routine[seconds] != in_full[seconds]]
    assert all(0 <= seconds - found_seconds < latest_seconds for seconds in late)
    assert in_routine[max(in_routine)][0].ongoing
