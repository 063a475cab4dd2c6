"""The rank that came late or left early is the culprit, and the outcome is the whole job's."""

import pytest

from recorders import Event
from recorders.analysis.diagnosis.hangs.windows import LIVE_STALLS
from tests.support.rank_histories import LOST, TIMED_OUT, Rank, but, job, live, only, summary
from tests.support.scripted import EPOCH_SECONDS


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [6, 600])
@pytest.mark.parametrize("where", ["other", "data_loading", "forward", "checkpoint_save"])
@pytest.mark.parametrize("times_out_too", [False, True])
def test_a_rank_that_arrives_after_the_others_gave_up_is_the_culprit(seconds, where, times_out_too):
    ranks = job()
    late = ranks[1]
    delay = 1.5 * seconds
    if where == "forward":
        late.into(10, "sync", forward=delay)
    elif where == "other":
        late.wait(delay).into(10, "sync")
    else:
        late.spend(where, delay).into(10, "sync")
    if times_out_too:
        late.wait(seconds).raises(TIMED_OUT, "sync")
    else:
        late.raises(LOST, "sync")
    for rank in but(ranks, 1):
        rank.into(10, "sync").wait(seconds).raises(TIMED_OUT, "sync")
    finding = only(ranks)
    assert (finding.kind, finding.rank) == ("hang", 1)
    assert finding.details["waiting"] == {"trainer": [0, 2, 3]}


def test_a_rank_whose_process_starts_after_the_timeout_is_the_culprit():
    ranks = [Rank(number, 3, start=30 if number == 1 else 0) for number in range(3)]
    for rank in but(ranks, 1):
        rank.enter("accelerator_init").wait(20).raises(TIMED_OUT, "accelerator_init")
    ranks[1].enter("accelerator_init").raises(LOST, "accelerator_init")
    assert (only(ranks).rank, only(ranks).step) == (1, None)


@pytest.mark.parametrize("where", ["sync", "step", "other"])
def test_ranks_that_time_out_a_little_apart_are_not_called_late(where):
    ranks = job(marks=where == "sync")
    for number, rank in enumerate(ranks):
        if where != "other":
            rank.into(10, "sync")
        rank.wait(30 + 2 * number).raises(TIMED_OUT, where)
    assert only(ranks).rank is None


@pytest.mark.parametrize("short", [0, 2])
@pytest.mark.parametrize(("seconds", "error"), [(0.1, LOST), (8, TIMED_OUT), (600, TIMED_OUT)])
def test_the_rank_whose_shard_ran_out_is_blamed_and_the_job_has_failed(short, seconds, error):
    ranks = job()
    ranks[short].end()
    for rank in but(ranks, short):
        rank.into(10, "sync").wait(seconds).raises(error, "sync")
    finding = only(ranks)
    assert (finding.rank, finding.root_cause, finding.action) == (short, "data", "restart")
    assert summary(ranks).outcome == "failed"


def test_a_rank_that_left_the_loop_is_blamed_although_it_timed_out_first():
    ranks = job(marks=False)
    ranks[2].wait(100).raises(TIMED_OUT, "other")
    for rank in but(ranks, 2):
        rank.into(10, "sync").wait(100)
    assert only(ranks).rank == 2


@pytest.mark.parametrize("leader_end", ["killed", "terminated", "completed"])
def test_a_job_whose_other_rank_raised_has_failed_in_every_window(leader_end):
    ranks = job()
    ranks[2].raises("x", "other", "KeyError")
    for rank in but(ranks, 2):
        if leader_end == "terminated":
            rank.wait(0.1).add(Event.EXIT, signal="SIGTERM")
        if leader_end != "killed":
            rank.end()
    for window in ({}, {"since": (EPOCH_SECONDS + 5) * 10**9}):
        found = summary(ranks, **window)
        assert (found.outcome, found.attempts[0].reason) == ("failed", "KeyError")
        assert found.incidents[0].finding_id == found.findings[0].id


def test_a_peer_that_is_killed_after_the_leader_completed_does_not_fail_the_job():
    ranks = job()
    ranks[0].end()
    assert summary(ranks).outcome == "completed"


@pytest.mark.parametrize("end", ["timeout", "SIGABRT", "killed in sync"])
def test_a_fatal_wait_between_steps_costs_its_whole_length(end):
    ranks = job(2)
    for rank in ranks:
        if end == "timeout":
            rank.wait(600).raises(TIMED_OUT, "other")
        elif end == "SIGABRT":
            rank.wait(600).add(Event.EXIT, signal="SIGABRT")
        else:
            rank.enter("sync").wait(600)
    assert summary(ranks).incidents[0].notice_seconds == pytest.approx(600, abs=1)


@pytest.mark.parametrize("one_works", [False, True])
def test_a_wait_between_steps_is_a_hang_at_once_only_if_no_rank_works(one_works):
    ranks = job()
    for rank in but(ranks, 0) if one_works else ranks:
        rank.enter("sync")
    for rank in ranks:
        rank.wait(70).running = True
    assert [finding.ongoing for finding in summary(ranks).findings] == ([] if one_works else [True])


def test_an_exception_whose_clean_up_hangs_is_named_live_and_afterwards():
    ranks = job()
    ranks[1].into(10, "forward").wait(60)
    ranks[1].add(Event.FAILURE, type="ValueError", message="label 7", fatal=False, unwinding=True)
    ranks[1].wait(40)
    for rank in but(ranks, 1):
        rank.into(10, "sync").wait(100)
    for running, kind in ((True, "hang"), (False, "crash")):
        for rank in ranks:
            rank.running = running
        finding = only(ranks)
        assert (finding.kind, finding.rank, finding.root_cause) == (kind, 1, "user_code")
        assert "label 7" in finding.message
    assert summary(ranks).outcome == "failed"


def test_a_slow_handler_in_a_job_that_completes_is_no_failure():
    (rank,) = job(1)
    rank.wait(60).add(Event.FAILURE, type="ValueError", fatal=False, unwinding=True).wait(5).end()
    assert (summary([rank]).outcome, summary([rank]).findings) == ("completed", ())


def test_a_recovered_stall_is_tied_to_its_finding_and_needs_no_action():
    ranks = job()
    ranks[3].step(10, loading=100.1)
    for rank in but(ranks, 3):
        rank.step(10, sync=100.4)
    found = summary([rank.end() for rank in ranks])
    assert (found.incidents[0].finding_id, found.incidents[0].host) == (found.findings[0].id, "n1")
    assert found.findings[0].action == "none"


def test_a_training_process_describes_only_its_latest_stalls():
    rank = Rank(0, 1, imported=True, stall_limits={"step": 2})
    for step in range(2 * LIVE_STALLS):
        rank.step(step, forward=5)
    assert len(summary([rank.end()]).findings) == 2 * LIVE_STALLS - 1  # Less the first step.
    steps = [finding.step for finding in live(rank, bounded=True)]
    assert len(steps) <= LIVE_STALLS
    assert steps[-50:] == list(range(2 * LIVE_STALLS - 50, 2 * LIVE_STALLS))
