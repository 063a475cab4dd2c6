"""Timelines with known answers, for each accounting rule."""

from dataclasses import replace

import pytest

from recorders import Event
from recorders.analysis.goodput import breakdown
from recorders.analysis.goodput.build import build_rank_ledger
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.timeline import Liveness
from tests.support.timelines import Process, parts_of, running, spent, summarize, timeline

both_ways = pytest.mark.parametrize("end_step", [True, False], ids=["END_STEP", "no END_STEP"])


def warned(summary, words):
    return any(words in warning for warning in summary.warnings)


# 1. Goodput is the leader's.


def test_ranks_are_never_added_up():
    leader = Process(job={"world_size": 2}).steps(1, 10).phase("evaluation", 10).end()
    peer = Process(job={"rank": 1, "world_size": 2, "leader": False}).steps(1, 10, 3).end()
    summary = summarize(peer, leader)
    assert (spent(summary), summary.goodput) == ({"productive": 10, "evaluation": 10}, 0.5)


# 2. Where a step ends.


def test_time_after_end_step_is_other_and_without_it_is_the_steps():
    for end_step, expected in [(True, {"productive": 6, "other": 3}), (False, {"productive": 9})]:
        process = Process(end_step=end_step)
        for step in range(3):
            process.step(step, 2).wait(1)
        assert spent(summarize(process.end())) == expected


def test_the_innermost_phase_wins():
    process = Process(end_step=False).steps(1, 3)
    with process.inside("evaluation"):
        process.wait(2).phase("data_loading", 4)
        with process.inside("sdc_check"):
            process.phase("evaluation", 8).wait(16)
    expected = {"productive": 3, "evaluation": 10, "data_loading": 4, "custom:sdc_check": 16}
    assert spent(summarize(process.end())) == expected


def test_phases_that_cross_or_never_end_count_once():
    process = Process().steps(1, 2).record(Event.START_EVALUATION).wait(1)
    process.record(Event.START_CHECKPOINT_SAVE).wait(2).record(Event.END_EVALUATION).wait(4)
    summary = summarize(process.steps(3, 4).record(Event.END_DATA_LOADING).end())
    assert spent(summary) == {"productive": 4, "evaluation": 1, "checkpoint_save": 6}
    assert summary.counters == {"unclosed_phases": 1, "unpaired_events": 1}


def test_a_section_is_still_productive():
    process = Process(end_step=False).steps(1, 2).record(Event.START_STEP, 3)
    process.record(Event.START_SECTION, name="sync").wait(1).record(Event.END_SECTION, name="sync")
    summary = summarize(process.end())
    assert (spent(summary), summary.section_seconds) == ({"productive": 3}, {"sync": 1})


@both_ways
def test_start_up_is_compilation_and_the_first_steps_excess(end_step):
    process = Process(end_step=end_step).phase("compilation", 40).step(1, 101).steps(2, 9).end()
    assert spent(summarize(process)) == {"productive": 9, "program_startup": 140}


def test_a_first_step_that_is_still_going_is_starting_up():
    summary = summarize(running(Process().record(Event.START_STEP, 1).wait(900)))
    assert (spent(summary), summary.stalled) == ({"program_startup": 900}, False)


def test_a_missing_start_job_is_supplied():
    assert spent(summarize(Process(start=False).steps(1, 5).end())) == {"productive": 5}


# 3. Waste.


@both_ways
def test_steps_done_again_after_an_older_checkpoint_are_lost_once(end_step):
    first = Process(end_step=end_step).steps(1, 100).beat()
    summary = summarize(first, Process(130, end_step=end_step).steps(81, 120).end())
    assert spent(summary) == {"productive": 120, "wasted_progress": 20, "restart": 30}
    assert summary.goodput == 120 / 170
    assert (summary.kept_steps, summary.redone_steps, summary.disruptions) == (120, 20, 1)
    assert [(a.first_step, a.last_step) for a in summary.attempts] == [(1, 100), (81, 120)]
    assert parts_of(summary.incidents[0]) == (0, 30, 0, 0, 20)


def test_an_attempt_wastes_the_work_of_all_before_it():
    summary = summarize(
        Process().steps(1, 50),
        Process(50).steps(41, 70),
        Process(80).phase("accelerator_init", 5),
        Process(85).steps(21, 30).end(),
    )
    assert spent(summary) == {"productive": 30, "wasted_progress": 60, "accelerator_init": 5}
    assert [parts_of(i) for i in summary.incidents] == [
        (0, 0, 0, 0, 10),
        (0, 0, 5, 0, 50),
        (0,) * 5,
    ]
    assert (summary.last_step, summary.last_productive_step) == (30, 30)


def test_the_step_an_attempt_died_in_is_wasted_even_if_the_next_starts_after_it():
    first = Process().steps(1, 9).record(Event.START_STEP, 10).wait(0.5).beat()
    summary = summarize(first, Process(9.5).steps(11, 20).end())
    assert spent(summary) == {"productive": 19, "wasted_progress": 0.5}


def test_dying_in_the_first_step_wastes_a_typical_step_and_the_rest_is_start_up():
    first = Process().record(Event.START_STEP, 1).wait(50).beat()
    summary = summarize(first, Process(50).step(1, 61).steps(2, 10).end())
    assert spent(summary) == {"productive": 10, "wasted_progress": 1, "program_startup": 109}


@both_ways
def test_going_back_after_a_restore_is_a_rollback(end_step):
    process = Process(end_step=end_step).steps(1, 30).phase("checkpoint_restore", 7).steps(21, 40)
    summary = summarize(process.end())
    assert spent(summary) == {"productive": 40, "wasted_progress": 10, "checkpoint_restore": 7}
    assert [(i.kind, i.step, parts_of(i)) for i in summary.incidents] == [
        ("rollback", 30, (0, 0, 0, 7, 10))
    ]
    assert (summary.disruptions, len(summary.attempts)) == (1, 1)


def test_a_restore_that_stalls_counts_in_one_incident():
    process = Process(limits=StallLimits(stall_limits={"checkpoint_restore": 100})).steps(1, 30)
    summary = summarize(process.phase("checkpoint_restore", 500).steps(21, 40).end())
    assert {i.kind: i.seconds for i in summary.incidents} == {"stall": 400, "rollback": 110}


def test_going_back_with_no_restore_is_a_counter_starting_over():
    process = Process().phase("checkpoint_restore", 2)
    for _ in range(3):
        process.steps(0, 9)
    summary = summarize(process.end())
    assert spent(summary) == {"productive": 30, "checkpoint_restore": 2}
    assert summary.disruptions == 0
    assert warned(summary, "counter starting over")


def test_steps_need_not_be_numbered_one_by_one():
    first, second = Process(), Process(10)
    for step in range(0, 100, 10):
        first.step(step)
        second.step(step + 70)
    assert spent(summarize(first, second.end())) == {"productive": 17, "wasted_progress": 3}


def test_steps_without_numbers_are_never_wasted_and_the_report_says_so():
    first, second = Process(), Process(5).steps(0, 4).end()
    for _ in range(5):
        first.step(None)
    summary = summarize(first, second)
    assert spent(summary) == {"productive": 10}
    assert warned(summary, "no step numbers")


# 4. Stalls.


@both_ways
@pytest.mark.parametrize(
    ("typical", "slow", "stall"),
    [(1, 60, 0), (1, 61, 60), (10, 100, 0), (10, 101, 91), (400, 3000, 0), (400, 4001, 3601)],
)
def test_a_stall_passes_both_a_minute_and_ten_times_the_typical(typical, slow, stall, end_step):
    process = Process(end_step=end_step).steps(1, 9, typical).step(10, slow).steps(11, 12, typical)
    summary = summarize(process.end())
    assert summary.seconds["stall"] == stall
    assert [(i.kind, i.step, i.seconds) for i in summary.incidents] == [("stall", 10, stall)][
        :stall
    ]
    assert summary.disruptions == 0


@pytest.mark.parametrize(("earlier", "slow", "stall"), [(4, 1800, 0), (4, 1801, 1800), (5, 61, 60)])
def test_under_five_samples_get_thirty_times_as_long(earlier, slow, stall):
    steps = Process().steps(1, earlier).step(earlier + 1, slow).steps(earlier + 2, 20).end()
    saves = Process()
    for seconds in [1] * earlier + [slow]:
        saves.phase("checkpoint_save", seconds)
    assert summarize(steps).seconds["stall"] == summarize(saves.end()).seconds["stall"] == stall


def test_a_first_step_gets_thirty_times_as_long_in_every_attempt():
    for slow, category in [(1800, "program_startup"), (1801, "stall")]:
        second = Process(20).step(21, slow).steps(22, 30).end()
        expected = {"productive": 30, category: slow - 1}
        assert spent(summarize(Process().steps(1, 20), second)) == expected


def test_a_long_compile_is_not_taken_for_the_typical_step():
    process = Process().step(1, 600).step(2, 2001).steps(3, 10).end()
    assert spent(summarize(process)) == {"productive": 10, "program_startup": 599, "stall": 2000}


def test_what_always_takes_an_hour_is_no_stall():
    process = Process()
    for step in range(8):
        process.step(step, 3600).phase("evaluation", 3600)
    summary = summarize(process.end())
    assert (summary.seconds["stall"], summary.incidents) == (0, ())


def test_a_first_save_that_stalls_is_judged_by_the_later_ones():
    process = Process()
    for seconds in (3000, 10, 10, 10):
        process.phase("checkpoint_save", seconds)
    assert spent(summarize(process.end())) == {"checkpoint_save": 40, "stall": 2990}


def test_attempts_that_hang_while_starting_are_judged_by_the_one_that_does_not():
    hung = [Process(at).phase("accelerator_init", 2020).fail().end() for at in (0, 2020)]
    summary = summarize(*hung, Process(4040).phase("accelerator_init", 20).steps(1, 9).end())
    assert spent(summary) == {"productive": 9, "accelerator_init": 60, "stall": 4000}
    assert [parts_of(incident) for incident in summary.incidents] == [(2000, 0, 20, 0, 0)] * 2


def test_samples_span_attempts():
    second = Process(20).steps(21, 22).step(23, 101).end()
    assert summarize(Process().steps(1, 20), second).seconds["stall"] == 100


def test_a_long_phase_does_not_stall_the_step_around_it():
    process = Process(end_step=False).steps(1, 9).phase("evaluation", 1000).steps(10, 12).end()
    assert spent(summarize(process)) == {"productive": 12, "evaluation": 1000}


def test_a_hang_until_death_is_the_time_to_notice():
    first = Process().steps(1, 20).record(Event.START_STEP, 21).wait(601).beat()
    second = Process(721).phase("accelerator_init", 20).phase("checkpoint_restore", 5)
    summary = summarize(first, second.step(11, 31).steps(12, 30).end())
    (incident,) = summary.incidents
    assert (parts_of(incident), incident.seconds) == ((600, 100, 50, 5, 11), 766)
    assert (incident.time - summary.start, incident.step, incident.cause) == (21, 21, "killed")
    assert incident.seconds == summary.elapsed_seconds - summary.seconds["productive"]


def test_a_phase_that_hangs_and_then_raises_is_the_time_to_notice():
    process = Process()
    for step in range(9):
        process.phase("data_loading", 1).step(step)
    (incident,) = summarize(process.phase("data_loading", 601).fail().end()).incidents
    assert (incident.kind, incident.cause, incident.seconds) == ("restart", "RuntimeError", 600)


def test_a_hang_in_unlabelled_time_stays_other_and_counts_in_the_incident():
    summary = summarize(Process().steps(1, 10).wait(4000).beat())
    assert spent(summary) == {"productive": 10, "other": 4000}
    assert parts_of(summary.incidents[0]) == (4000, 0, 0, 0, 0)


def test_a_stuck_job_is_one_stall_each_time_and_a_long_checkpoint_has_its_own_limit():
    process = Process(limits=StallLimits(stall_limits={"checkpoint_save": 3000}))
    for step in range(1, 11):
        process.step(step).phase("checkpoint_save", 1)
    process.record(Event.START_STEP, 11)
    for waited in (100, 200):
        summary = summarize(running(process.wait(100).beat()))
        assert (summary.stalled, summary.seconds_since_step) == (True, waited)
        assert [(i.kind, i.seconds) for i in summary.incidents] == [("stall", waited - 1)]
    process.record(Event.START_STEP, 12).wait(1).record(Event.START_CHECKPOINT_SAVE).wait(2900)
    summary = summarize(running(process))
    assert (summary.stalled, summary.phase, len(summary.incidents)) == (False, "checkpoint_save", 1)
    process.record(Event.END_CHECKPOINT_SAVE).record(Event.START_STEP, 13).wait(90)
    summary = summarize(running(process))
    assert (summary.stalled, [i.step for i in summary.incidents]) == (True, [11, 13])


# 5. Other threads.


def test_phases_on_other_threads_are_shown_and_not_charged():
    process = Process().steps(1, 2)
    with process.inside("checkpoint_save", thread=1):
        process.steps(3, 200)
    process.record(Event.START_DATA_LOADING, thread=2).steps(201, 205)
    summary = summarize(process.end())
    assert spent(summary) == {"productive": 205}
    assert summary.background_seconds == {"checkpoint_save": 198, "data_loading": 5}


def test_a_thread_that_records_before_start_job_is_not_taken_for_the_trainer():
    process = (
        Process(start=False).record(Event.START_DATA_LOADING, thread=1).record(Event.START_JOB)
    )
    summary = summarize(process.phase("accelerator_init", 9).steps(1, 2).end())
    assert spent(summary) == {"productive": 2, "accelerator_init": 9}


# 6. An old name.


def test_starting_over_after_a_completed_attempt_is_a_new_run():
    summary = summarize(
        Process().steps(1, 50).end(),
        Process(9000).phase("accelerator_init", 4),
        Process(9010).steps(1, 20).end(),
    )
    assert spent(summary) == {"productive": 20, "accelerator_init": 4, "restart": 6}
    assert warned(summary, "new run under an old name")


def test_training_after_a_process_that_completed_without_a_step_is_a_new_run():
    summary = summarize(Process().wait(5).end(), Process(9000).steps(1, 20).end())
    assert spent(summary) == {"productive": 20}


def test_carrying_on_after_a_completed_attempt_is_a_pause():
    summary = summarize(Process().steps(1, 50).end(), Process(80).steps(51, 70).end())
    assert (spent(summary), summary.warnings) == ({"productive": 70, "restart": 30}, ())
    assert ([i.kind for i in summary.incidents], summary.disruptions) == (["pause"], 0)


def test_starting_over_after_a_crash_is_the_same_run():
    summary = summarize(Process().steps(1, 50), Process(80).steps(1, 20).end())
    assert spent(summary) == {"productive": 20, "wasted_progress": 50, "restart": 30}


def test_totals_are_not_the_runs_until_a_step_tells_whether_it_is_new():
    before = [Process().steps(1, 50).end(), Process(9000).wait(3).beat()]
    latest = Process(9010).wait(5)
    assert not summarize(*before, running(latest)).whole_run
    assert summarize(*before, running(latest.step(1))).whole_run


# 7. Clocks.


def test_a_clock_that_jumps_back_and_a_host_that_is_behind_make_nothing_negative():
    first = Process().steps(1, 49).record(Event.START_STEP, 50)
    first.beat(clock_shift_ns=-3600 * 10**9).wait(1).steps(51, 100)
    second = Process(130, wall_error=-60).beat(follows=first.header.id).steps(81, 120).end()
    summary = summarize(first, second)
    assert (summary.seconds["productive"], summary.seconds["wasted_progress"]) == (120, 20)
    assert summary.seconds["restart"] == 0
    assert warned(summary, "Clock skew")


def test_attempts_keep_their_order_when_a_host_is_a_day_behind():
    first = Process().steps(1, 100)
    second = Process(130, wall_error=-86400).beat(follows=first.header.id).steps(81, 120).end()
    summary = summarize(second, first)
    assert (spent(summary), summary.last_step) == ({"productive": 120, "wasted_progress": 20}, 120)


def test_on_one_host_the_downtime_comes_from_the_monotonic_clock():
    second = Process(130, wall_error=3600, clock="boot").steps(101, 120).end()
    assert summarize(Process(clock="boot").steps(1, 100), second).seconds["restart"] == 30


def test_a_host_whose_clock_is_put_right_after_it_starts_gives_the_true_downtime():
    second = Process(130, wall_error=3600).beat(clock_shift_ns=-3600 * 10**9).steps(101, 120)
    assert summarize(Process().steps(1, 100), second.end()).seconds["restart"] == 30


def test_a_finished_job_reads_the_same_an_hour_later():
    process = Process(window_seconds=(60,)).steps(1, 100).end()
    before = summarize(running(process))
    assert summarize(running(process.wait(3600).beat())) == before


# 8. Outcomes.


@pytest.mark.parametrize(
    ("ending", "outcome", "reason"),
    [
        ("end", "completed", None),
        ("fail end", "failed", "RuntimeError"),
        ("end fail", "failed", "RuntimeError"),
        ("signal", "terminated", "SIGTERM"),
        ("signal fail end", "terminated", "SIGTERM"),
        ("end signal", "completed", None),
        ("caught end", "completed", None),
        ("status", "failed", "exit code 3"),
        ("end status", "failed", "exit code 3"),
        ("end abort", "terminated", "SIGABRT"),
        ("end resume", "killed", None),
        ("end resume fail", "failed", "RuntimeError"),
        ("fail end resume", "failed", "RuntimeError"),
        ("", "killed", None),
    ],
)
def test_outcomes(ending, outcome, reason):
    process = Process().steps(1, 5)
    for action in ending.split():
        event, details = {
            "end": (Event.END_JOB, {}),
            "fail": (Event.FAILURE, {"type": "RuntimeError"}),
            "caught": (Event.FAILURE, {"type": "RuntimeError", "fatal": False}),
            "signal": (Event.EXIT, {"signal": "SIGTERM"}),
            "abort": (Event.EXIT, {"signal": "SIGABRT"}),
            "resume": (Event.RESUME_JOB, {}),
            "status": (Event.EXIT, {"code": 3}),
        }[action]
        process.record(event, details=details)
    summary = summarize(process)
    assert (summary.outcome, summary.attempts[0].reason) == (outcome, reason)
    assert summary.disruptions == (outcome != "completed")


def test_a_running_job_is_counted_to_now_and_a_reader_claims_nothing_for_unseen_time():
    process = Process().steps(1, 10).record(Event.START_STEP, 11).wait(0.5)
    assert spent(summarize(running(process))) == {"productive": 10.5}
    far_away = timeline(process)
    far_away.observe(Liveness(now_ns=process.now))
    summary = summarize(far_away)
    assert (summary.outcome, spent(summary)) == ("running", {"productive": 10, "other": 0.5})


@pytest.mark.parametrize("ending", ["end", "fail"])
def test_a_step_after_the_end_opens_another_attempt(ending):
    process = Process().steps(1, 10)
    summary = summarize(getattr(process, ending)().wait(5).steps(11, 15).end())
    assert (spent(summary), len(summary.attempts)) == ({"productive": 15, "restart": 5}, 2)


def test_a_step_recorded_late_does_not_outlive_the_failure():
    process = Process().steps(1, 10).wait(3).fail().wait(-3).steps(11, 12).wait(1).end()
    assert [attempt.outcome for attempt in summarize(process).attempts] == ["failed"]


@both_ways
def test_a_thousand_epochs_with_evaluation_count_nothing_twice(end_step):
    process = Process(end_step=end_step)
    for epoch in range(1000):
        process.steps(5 * epoch, 5 * epoch + 4)
        with process.inside("evaluation"):
            process.wait(2)
            if epoch % 10 == 0:
                process.phase("checkpoint_save", 3)
    summary = summarize(process.end())
    assert spent(summary) == {"productive": 5000, "evaluation": 2000, "checkpoint_save": 300}
    assert summary.step_time.p50 == summary.step_time.max == 1


# Starting again inside one process.


@pytest.mark.parametrize("phase", ["accelerator_init", "training_preparation", "elastic_reinit"])
def test_going_back_after_initialising_again_is_a_rollback(phase):
    process = Process().steps(1, 30).phase("elastic_wait", 40).phase(phase, 7).steps(21, 40)
    summary = summarize(process.end())
    (incident,) = summary.incidents
    assert (incident.kind, incident.cause) == ("rollback", "reinitialization")
    assert parts_of(incident) == (0, 0, 47, 0, 10)
    assert incident.seconds == summary.elapsed_seconds - summary.seconds["productive"]


def test_initialising_again_and_going_on_wastes_nothing():
    summary = summarize(Process().steps(1, 30).phase("accelerator_init", 7).steps(31, 40).end())
    assert (summary.redone_steps, summary.incidents) == (0, ())


@pytest.mark.parametrize("between", [[], [Event.END_JOB, Event.START_JOB]])
def test_a_count_that_is_reset_on_purpose_wastes_nothing(between):
    process = Process().steps(1, 30)
    for event in between:
        process.record(event)
    process.phase("training_preparation", 2).record(Event.RESET_STEPS).steps(1, 20).end()
    summary = summarize(process)
    assert spent(summary) == {"productive": 50, "training_preparation": 2}
    assert (summary.warnings, summary.disruptions) == ((), 0)


def test_a_paused_step_is_resumed_and_the_pause_is_unlabelled():
    process = Process().steps(1, 9).record(Event.START_STEP, 10).wait(0.5)
    summary = summarize(process.record(Event.PAUSE_STEP, 10).wait(20).step(10, 0.5).end())
    assert spent(summary) == {"productive": 10, "other": 20}
    assert (summary.kept_steps, summary.step_time.max, summary.counters) == (10, 1, {})


def test_a_paused_first_step_does_not_say_where_an_attempt_resumed():
    second = Process(50).record(Event.START_STEP, 1).record(Event.PAUSE_STEP, 1)
    summary = summarize(Process().steps(1, 50), second.steps(41, 60).end())
    assert (summary.redone_steps, summary.attempts[1].first_step) == (10, 41)


def test_a_resumed_job_counts_what_followed_its_end():
    process = Process().steps(1, 10).end().wait(2).record(Event.RESUME_JOB)
    summary = summarize(process.phase("checkpoint_save", 5).end())
    assert spent(summary) == {"productive": 10, "other": 2, "checkpoint_save": 5}
    assert [attempt.outcome for attempt in summary.attempts] == ["completed"]


# A new process's start-up.


@pytest.mark.parametrize(("age", "downtime"), [(0, 100), (40, 60), (102, 0), (5000, 100)])
def test_the_time_after_the_new_process_began_is_start_up(age, downtime):
    second = Process(110, process_age_seconds=age, job={"pid": 2}).steps(11, 20).end()
    summary = summarize(Process(process_age_seconds=30).steps(1, 10), second)
    startup = 100 - downtime
    assert summary.seconds["restart"] == downtime
    assert summary.seconds["training_preparation"] == summary.attempts[1].launch_seconds == startup
    assert parts_of(summary.incidents[0]) == (0, downtime, startup, 0, 0)


# A wait between steps.


@pytest.mark.parametrize(("waited", "claimed"), [(600, 600), (600, 9000), (4000, 4000)])
def test_a_diagnosed_wait_between_steps_is_a_stall_in_full(waited, claimed):
    process = Process()
    for step in range(10):
        process.wait(1).step(step)
    ledger = build_rank_ledger([timeline(process.wait(waited).fail().end())])
    attempt = replace(ledger.attempts[0], final_wait_ns=claimed * 10**9)
    summary = breakdown.summarize(process.header.job, replace(ledger, attempts=[attempt]))
    assert spent(summary) == {"productive": 10, "other": 10, "stall": waited}
    assert parts_of(summary.incidents[0]) == (waited, 0, 0, 0, 0)


# Unsaved work.


@both_ways
def test_unsaved_work_is_the_productive_time_since_the_last_save(end_step):
    process = Process(end_step=end_step).steps(1, 50).phase("checkpoint_save", 3).steps(51, 60)
    process.step(61, 201).phase("evaluation", 9).steps(62, 70).record(Event.START_STEP, 71)
    assert summarize(process.wait(0.5).fail()).unsaved_seconds == 20


def test_a_save_that_raised_holds_nothing():
    process = Process().steps(1, 50).phase("checkpoint_save", 3).steps(51, 70)
    process.phase("checkpoint_save", 3).record(Event.FAILURE, details={"phase": "checkpoint_save"})
    assert summarize(process).unsaved_seconds == 20


def test_a_background_save_holds_the_steps_before_it_began_once_it_ends():
    process = Process().steps(1, 50)
    with process.inside("checkpoint_save", thread=1):
        assert summarize(process.steps(51, 60)).unsaved_seconds == 60
    assert summarize(process.steps(61, 70)).unsaved_seconds == 20


def test_the_work_that_an_attempt_resumed_from_was_saved_even_if_unrecorded():
    attempts = [Process().steps(1, 50), Process(60).steps(41, 55), Process(90).wait(1).beat()]
    assert summarize(*attempts).unsaved_seconds == 15


# What hooks say.


def test_a_hooks_warning_is_shown_once():
    processes = [Process(at).steps(at, at + 4) for at in (0, 5)]
    for process in processes * 2:
        process.record(Event.WARNING, details={"message": "I cannot tell steps apart."})
    assert summarize(*processes).warnings == ("I cannot tell steps apart.",)


def test_a_collective_that_times_out_between_steps_is_a_stall_though_the_job_then_ends():
    message = "Watchdog caught collective operation timeout: ran for 600012 milliseconds"
    ranks = [Process(job={"rank": rank, "world_size": 2, "leader": not rank}) for rank in (0, 1)]
    for process in ranks:
        process.steps(1, 100, 2).wait(600)
        process.record(Event.FAILURE, details={"type": "DistBackendError", "message": message})
    summary = summarize(*(process.end() for process in ranks))
    assert spent(summary) == {"productive": 200, "stall": 600}
    assert parts_of(summary.incidents[0]) == (600, 0, 0, 0, 0)
