"""Whom the others waited for, in scripted histories. The stall limit is 60 s."""

import dataclasses
import json
import random

import pytest

from recorders import Event
from recorders.analysis.diagnosis.stragglers.heatmap import heat_map
from tests.support.rank_histories import LOST, TIMED_OUT, Rank, but, job, live, only, summary
from tests.support.rank_simulation import ranks_of


def pinned(finding):
    return finding.kind, finding.rank, finding.phase, finding.ongoing


def running(ranks):
    for rank in ranks:
        rank.running = True
    return ranks


def stack(function, ident=1):
    return f'Thread {ident:#018x} (most recent call first):\n  File "a.py", line 1 in {function}\n'


def stuck_loader(seconds, **options):
    ranks = job(**options)
    ranks[1].into(10, "data_loading").wait(seconds + 0.6).add(Event.HEARTBEAT)
    for rank in but(ranks, 1):
        rank.into(10, "sync").wait(seconds).add(Event.HEARTBEAT)
    return ranks


@pytest.mark.slow
@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("skew", [0, -500, 500])
def test_a_stuck_loader_keeps_its_finding_from_the_stall_to_the_recovery(marks, imported, skew):
    ranks = running(stuck_loader(100, marks=marks, imported=imported, skews={1: skew}))
    during = only(ranks)
    assert pinned(during) == ("hang", 1, "data_loading", True)
    assert during.details["waiting"] == {"trainer": [0, 2, 3]}
    assert during.seconds == pytest.approx(100, abs=1)
    assert during.id == live(ranks[1])[0].id

    ranks[1].leave("data_loading").add(Event.START_STEP, 10).spend("forward", 0.5).enter("sync")
    for rank in ranks:
        rank.wait(ranks[1].now - rank.now).leave("sync").add(Event.END_STEP, 10).steps(11, 15)
    after = only(ranks)
    assert (pinned(after), after.id) == (("hang", 1, "data_loading", False), during.id)


@pytest.mark.parametrize("seconds", [10, 600])
def test_the_ranks_that_timed_out_are_not_blamed(seconds):
    ranks = stuck_loader(seconds)
    for rank in but(ranks, 1):
        rank.raises(TIMED_OUT, "sync")
    assert pinned(only(ranks)) == ("hang", 1, "data_loading", False)


def test_a_hang_that_ends_in_kills_and_aborts_is_one_finding():
    ranks = stuck_loader(600)
    ranks[0].add(Event.EXIT, signal="SIGABRT")
    assert pinned(only(ranks)) == ("hang", 1, "data_loading", False)


@pytest.mark.parametrize("where", ["forward", "sync"])
def test_a_rank_with_no_heartbeats_is_the_cause_even_in_sync(where):
    ranks = job(launchers=("torchrun",))
    ranks[3].into(10, where)
    for rank in running(but(ranks, 3)):
        rank.into(10, "sync").wait(100)
    assert pinned(only(ranks)) == ("hang", 3, where, True)
    for rank in but(ranks, 3):
        rank.raises(TIMED_OUT, "sync")
    assert pinned(only(ranks)) == ("hang", 3, where, False)


def test_a_rank_whose_upload_is_late_is_not_taken_for_the_one_behind():
    ranks = running(stuck_loader(70))
    ranks[3] = running([Rank(3, 4).steps(7)])[0]
    for rank in ranks:
        rank.header = dataclasses.replace(rank.header, silence_seconds=152)
    assert not summary(ranks).findings
    ranks[3].steps(7, 10).into(10, "sync").wait(50)
    assert only(ranks).rank == 1


def test_a_suspended_rank_is_called_that():
    ranks = running([rank.into(10, "sync") for rank in job()])
    ranks[2].stopped, ranks[2].now = True, ranks[2].now + 100
    for rank in but(ranks, 2):
        rank.wait(100)
    assert "Rank 2 on n1 is suspended in sync at step 10" in only(ranks).message


def test_waiting_for_a_dead_rank_is_a_hang_only_while_it_lasts():
    ranks = job()
    ranks[3].into(10, "forward").raises("boom", "forward")
    for rank in running(but(ranks, 3)):
        rank.into(10, "sync").wait(100)
    assert sorted(map(pinned, summary(ranks).findings)) == [
        ("crash", 3, "forward", False),
        ("hang", 3, "forward", True),
    ]
    for rank in but(ranks, 3):
        rank.raises(TIMED_OUT, "sync")
    assert pinned(only(ranks)) == ("crash", 3, "forward", False)


def test_ranks_that_give_up_quietly_on_a_dead_one_add_no_finding():
    ranks = job(imported=True)
    ranks[1].into(10, "data_loading")
    for rank in but(ranks, 1):
        rank.into(10, "sync").wait(600).end()
    assert pinned(only(ranks)) == ("crash", 1, "data_loading", False)


def test_a_compile_that_holds_the_gil_raises_no_alarm():
    leader, *others = ranks = running(job())
    leader.enter("compilation").now += 100
    for rank in others:
        rank.into(10, "sync").wait(100)
    assert not summary(ranks).findings


def test_a_rank_that_is_steps_behind_is_the_cause_with_no_sections():
    ranks = running(job(marks=False))
    ranks[2].into(10, "forward").wait(101)
    for rank in but(ranks, 2):
        rank.step(10).into(11, "forward").wait(100)
    assert (only(ranks).rank, only(ranks).step) == (2, 10)


def test_a_rank_that_ran_out_of_data_and_finished_is_the_cause():
    ranks = job()
    ranks[1].end()
    for rank in running(but(ranks, 1)):
        rank.into(10, "sync").wait(100)
    assert "Rank 1 on n0 finished at step 9" in only(ranks).message


@pytest.mark.parametrize(("odd", "rank"), [("all_reduce", None), ("decode", 2)])
def test_a_stall_that_all_share_is_one_finding_unless_one_stack_differs(odd, rank):
    ranks = running(job(marks=False))
    for number, one in enumerate(ranks):
        stacks = stack(odd if number == 2 else "all_reduce", ident=number)
        one.into(10, "forward").wait(61).add(Event.STALL, phase="step", stacks=stacks).wait(30)
    finding = only(ranks)
    groups = [group["ranks"]["trainer"] for group in finding.details["stack_groups"]]
    assert (finding.rank, groups) == (rank, [[2], [0, 1, 3]] if rank else [[0, 1, 2, 3]])


def test_a_stall_inside_a_section_is_found_without_notes():
    ranks = job(imported=True)
    ranks[2].step(10, forward=100.5)
    for rank in but(ranks, 2):
        rank.step(10, sync=100.4)
    assert pinned(only([rank.end() for rank in ranks])) == ("hang", 2, "forward", False)


def test_two_stalls_are_two_findings():
    ranks = job()
    for step, culprit in ((10, 1), (11, 3)):
        ranks[culprit].step(step, loading=100.1)
        for rank in but(ranks, culprit):
            rank.step(step, sync=100.4)
    assert [f.rank for f in summary([rank.end() for rank in ranks]).findings] == [1, 3]


def test_a_rank_that_lingers_in_unmarked_code_is_named():
    ranks = job()
    ranks[1].wait(100).step(10)
    for rank in but(ranks, 1):
        rank.step(10, sync=100.4)
    assert pinned(only([rank.end() for rank in ranks])) == ("hang", 1, "other", False)


def test_a_long_first_compile_and_a_long_checkpoint_raise_no_alarm():
    ranks = [Rank(number, 4).step(0, forward=900).steps(1, 10) for number in range(4)]
    assert not summary([rank.spend("checkpoint_save", 900).end() for rank in ranks]).findings


@pytest.mark.slow
@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize("phase", ["checkpoint_save", "evaluation", "compilation"])
def test_the_leaders_long_phase_raises_no_alarm_in_the_ranks_that_wait(marks, phase):
    leader, *others = ranks = running(job(marks=marks))
    for step in range(10, 80, 10):
        leader.enter(phase).wait(200)
        for rank in others:
            rank.into(step, "sync").wait(199.4)
        assert not summary(ranks).findings
        assert not any(map(live, ranks))
        leader.leave(phase).into(step, "forward")
        assert not summary(ranks).findings
        leader.wait(0.5).leave("forward").spend("sync", 0.4).add(Event.END_STEP, step)
        for rank in others:
            rank.wait(1).leave("sync").add(Event.END_STEP, step)
        for rank in ranks:
            rank.steps(step + 1, step + 10)
    assert not summary([rank.end() for rank in ranks]).findings
    assert not any(map(live, ranks))


@pytest.mark.parametrize(("seconds", "timeout"), [(1900, False), (600, True)])
def test_a_checkpoint_is_a_hang_beyond_its_own_limit_or_the_others_limit(seconds, timeout):
    leader, *others = ranks = job()
    leader.enter("checkpoint_save").wait(seconds + 1)
    for rank in others:
        rank.into(10, "sync").wait(seconds)
        if timeout:
            rank.raises(TIMED_OUT, "sync")
    assert pinned(only(ranks)) == ("hang", 0, "checkpoint_save", False)


def test_a_kill_during_the_leaders_checkpoint_is_a_crash_and_no_hang():
    leader, *others = ranks = job()
    leader.enter("checkpoint_save").wait(200.6)
    for rank in others:
        rank.into(10, "sync").wait(200)
    assert (only(ranks).kind, only(ranks).rank) == ("crash", None)


def test_ranks_that_stall_at_start_up_are_waiting_for_the_one_that_never_came():
    ranks = [Rank(number, 4).enter("accelerator_init").wait(1900) for number in range(3)]
    finding = only(running(ranks))
    assert (finding.rank, finding.ongoing) == (3, True)
    assert finding.message.endswith("Not reported yet: rank 3.")


@pytest.mark.slow
def test_senseless_histories_give_sound_findings():
    names = ["data_loading", "checkpoint_save", "forward", "sync"]
    for seed in range(300):
        rng, ranks = random.Random(seed), []
        for _ in range(rng.randint(1, 7)):
            rank = Rank(
                rng.randrange(4),
                rng.choice([1, 4, 4]),
                start=rng.choice([0, 0, 50, 3000]),
                skew=rng.choice([0, 0, 70, -4000]),
                imported=rng.random() < 0.7,
                role=rng.choice(["trainer", "trainer", "actor"]),
                launchers=rng.choice([(), ("torchrun",)]),
            ).steps(rng.choice([0, 7, 30]))
            for _ in range(rng.randint(0, 8)):
                name, step = rng.choice(names), rng.randrange(40)
                method, *arguments = rng.choice(
                    [
                        *((rank.enter, name), (rank.leave, name), (rank.step, step), (rank.end,)),
                        (rank.wait, rng.choice([0.1, 70, 70, 200])),
                        (rank.add, rng.choice([Event.START_JOB, Event.STALL, Event.START_CALL])),
                        (rank.raises, rng.choice([TIMED_OUT, LOST, "boom"]), name),
                    ]
                )
                method(*arguments)
            rank.running, rank.stopped, rank.is_recovered = (rng.random() < 0.3 for _ in range(3))
            rank.stacks = rng.choice(["", "", "Timeout (0:01:15)!\n", "Timeout (nan:inf)"])
            ranks.append(rank)
        found = summary(ranks)
        assert len({f.id for f in found.findings}) == len(found.findings), seed
        assert all(f.seconds >= 0 and "step None" not in f.message for f in found.findings), seed
        assert not any(f.ongoing for f in found.findings) or any(r.running for r in ranks), seed
        json.dumps(found.to_dict(), allow_nan=False)
        heat_map(ranks_of([rank.timeline() for rank in ranks]))


@pytest.mark.parametrize("marks", [False, True])
def test_whatever_the_waiting_ranks_raise_in_the_end_is_no_crash(marks):
    ranks = job(marks=marks)
    ranks[2].into(10, "data_loading").wait(310)
    for rank in but(ranks, 2):
        rank.into(10, "sync").wait(300).raises("I give up", "sync" if marks else "step")
    finding = only(ranks)
    assert (finding.kind, finding.rank, finding.phase) == ("hang", 2, "data_loading")


def test_the_job_is_not_said_to_be_killed_when_only_the_stuck_rank_was():
    ranks = job()
    ranks[2].into(10, "data_loading").wait(310)
    for rank in but(ranks, 2):
        rank.into(10, "sync").wait(300).end()
    assert only(ranks).message.endswith("Then rank 2 was killed.")


@pytest.mark.parametrize("kind", ["TimeoutError", "BrokenBarrierError"])
@pytest.mark.parametrize(("lives", "expected"), [(0, "crash"), (30, "hang")])
def test_a_plain_timeout_before_the_stall_limit_blames_the_rank_waited_for(kind, lives, expected):
    ranks = job(marks=False)
    ranks[2].into(10, "data_loading").wait(lives)
    for rank in but(ranks, 2):
        rank.into(10, "sync").wait(20).raises("", "step", kind)
    finding = only(ranks)
    assert (finding.kind, finding.rank, finding.phase) == (expected, 2, "data_loading")
