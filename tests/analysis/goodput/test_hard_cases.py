"""Lost events, rival processes, and histories longer than a training process keeps."""

import sys

import pytest

from recorders import Event, _encoding
from recorders.analysis.timeline import timeline as timeline_module
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.timeline import Liveness, Timeline
from recorders.journal.writer import journal_bytes
from tests.support.timelines import Process, running, spent, summarize, timeline


def losing(process, since, until):
    """Its timeline without the records strictly between those seconds."""
    found, start = Timeline(process.header), process.header.start_ns
    for entry, batch in zip(process.entries, _encoding.encode(process.entries, 1), strict=True):
        if not since < (entry.time_ns - start) / 1e9 < until:
            found.feed(batch)
    found.observe(Liveness())
    return found


@pytest.mark.parametrize("end_step", [True, False])
def test_a_gap_is_neither_a_stall_nor_productive(end_step):
    summary = summarize(losing(Process(end_step=end_step).steps(1, 5000).end(), 100, 4000))
    assert spent(summary) == {"productive": 1100, "other": 3900}
    assert (summary.incidents, summary.findings, summary.last_step) == ((), (), 5000)
    assert any("were lost" in warning and "1 h 05 min" in warning for warning in summary.warnings)


def test_a_phase_whose_end_was_lost_ends_at_the_gap():
    process = Process().steps(1, 10).record(Event.START_EVALUATION).wait(5).beat().wait(1)
    process.record(Event.END_EVALUATION).steps(11, 3000).end()
    assert spent(summarize(losing(process, 15, 2016))) == {
        "productive": 1000,
        "evaluation": 5,
        "other": 2001,
    }


def test_a_stall_whose_end_was_lost_is_over():
    process = Process().steps(1, 10).record(Event.START_EVALUATION).wait(2000).beat()
    process.record(Event.GAP, details={"events": 9}).steps(20, 29)
    summary = summarize(running(process))
    assert (summary.stalled, summary.seconds["stall"]) == (False, 200)


def test_steps_on_both_sides_of_a_gap_are_wasted():
    first = losing(Process().steps(1, 100), 40, 60)
    summary = summarize(first, Process(100).steps(31, 35).end())
    assert spent(summary) == {"productive": 35, "wasted_progress": 50, "other": 20}


def rivals(*processes):
    summary = summarize(*processes)
    assert any("Two processes claimed rank 0" in warning for warning in summary.warnings)
    return summary


def test_two_processes_that_train_side_by_side_count_once():
    one, other = (Process(at, clock="boot").steps(1, 100).end() for at in (0, 0.2))
    summary = rivals(one, other)
    assert (spent(summary), summary.disruptions) == ({"productive": 100}, 0)


def test_a_short_lived_rival_takes_nothing_from_a_long_run():
    long = Process(clock="boot").steps(1, 1000).end()
    assert spent(rivals(long, Process(300, clock="boot").steps(1, 20))) == {"productive": 1000}


def test_a_process_that_trains_on_beside_its_successor_counts_until_that_began():
    old = Process(clock="boot").steps(1, 1000).step(1001, 500)
    summary = rivals(old, Process(950.5, clock="boot").steps(901, 2000).end())
    assert spent(summary) == {"productive": 2000, "wasted_progress": 50.5}
    assert [attempt.last_step for attempt in summary.attempts] == [951, 2000]


def test_a_hung_process_that_outlives_the_restart_counts_until_then():
    old = Process(clock="boot").steps(1, 100).record(Event.START_STEP, 101).wait(9000).beat()
    summary = rivals(old, Process(701, clock="boot").steps(101, 200).end())
    assert spent(summary) == {"productive": 200, "stall": 600, "wasted_progress": 1}


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1, 8])
def test_a_rollback_beyond_what_a_training_process_keeps_is_nearly_exact(monkeypatch, stride):
    monkeypatch.setattr(timeline_module, "_KEPT_ROWS", 500)
    monkeypatch.setattr(timeline_module, "_KEPT_RECORDS", 1000)
    process = Process(window_seconds=(5000,))
    for row in range(6000):
        # Steps that get slower, and a long stall, would both spoil an average over the attempt.
        process.step(row * stride, 3000 if row == 300 else 1 + row / 3000)
    process.phase("checkpoint_restore", 5).step(2000 * stride).end()
    live, exact = timeline(process, bounded=True, size=64), summarize(process)
    found = summarize(live)
    assert live.first_row > 3000
    assert found.redone_steps == exact.redone_steps == 4000
    assert found.seconds == pytest.approx(exact.seconds, abs=3)
    assert found.windows[0].seconds == pytest.approx(exact.windows[0].seconds, abs=3)


def many(kind, count):
    """That many of one kind of incident, with eight steps between one and the next."""
    # With a limit of their own, stalls at a steady period are not taken for recurring work.
    limits = StallLimits(stall_limits={"step": 60})
    processes = [Process(window_seconds=(600, 10**7), limits=limits)]
    for first in range(0, 6 * count, 6):
        process = processes[-1].steps(first, first + 7)
        if kind == "attempts":
            processes.append(Process(2 * first + 12, window_seconds=(600, 10**7)))
        elif kind == "attempts in a process":
            process.fail().end().wait(1).record(Event.START_JOB)
        elif kind == "stalls":
            process.step(first + 7, 100)
        else:
            process.step(first + 8, 100).phase("checkpoint_restore", 1)
    processes[-1].steps(0, 1).end()
    return processes


def lines_run(action):
    """Unlike a time, this does not depend on how busy the machine is."""
    count, tracer = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(tracer)
    return count


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attempts", "attempts in a process", "stalls", "rollbacks"])
def test_the_work_of_a_summary_grows_in_step_with_the_number_of_incidents(kind):
    work = []
    for count in (50, 400):
        timelines = [timeline(process, size=10**6) for process in many(kind, count)]
        for found in timelines:
            found.roll_up()
        assert len(summarize(*timelines).incidents) >= count
        work.append(lines_run(lambda: summarize(*timelines, since=1)))  # noqa: B023
    assert work[1] < 10 * work[0]


@pytest.mark.slow
def test_the_journal_grows_in_step_with_the_rollbacks():
    sizes = [sum(map(len, journal_bytes(*many("rollbacks", n)[0]))) for n in (1000, 4000)]
    assert sizes[1] < 5 * sizes[0]
