"""Which failure came first, in scripted histories."""

import pytest

from recorders import Event
from recorders.job.slurm import lookup
from tests.support.rank_histories import LOST, Rank, but, job, live, only, summary


def pinned(finding):
    return finding.kind, finding.rank, finding.host, finding.phase, finding.step


def test_a_clean_run_has_no_finding():
    found = summary([rank.end() for rank in job(steps=50)])
    assert (found.findings, found.warnings) == ((), ())


@pytest.mark.parametrize("skew", [0, -3600, -20, -0.7, 0.7, 20, 3600])
def test_an_exception_comes_before_the_lost_connections_whatever_the_clocks_say(skew):
    ranks = job(skews={1: skew})
    ranks[3].into(10, "forward").raises("the loss is NaN", "forward", "ValueError")
    for rank in but(ranks, 3):
        rank.into(10, "sync").raises(LOST, "sync")
    finding = only(ranks)
    assert pinned(finding) == ("crash", 3, "n1", "forward", 10)
    assert finding.details["brought_down"] == {"trainer": [0, 1, 2]}
    assert finding.id == live(ranks[3])[0].id
    assert "probably one of those" in live(ranks[0])[0].message


def test_the_incident_names_the_rank_that_failed_first_and_not_the_leaders_error():
    ranks = job()
    ranks[3].into(10, "forward").raises("the loss is NaN", "forward", "ValueError")
    for rank in but(ranks, 3):
        rank.into(10, "sync").wait(1).raises(LOST, "sync")
    assert [incident.cause for incident in summary(ranks).incidents] == ["crash of rank 3"]


@pytest.mark.parametrize("skew", [0, -60, 60])
@pytest.mark.parametrize("imported", [False, True])
def test_a_rank_that_fell_silent_long_before_the_rest_is_the_first(skew, imported):
    ranks = job(skews={1: skew}, imported=imported)
    ranks[2].into(10, "sync")
    for rank in but(ranks, 2):
        rank.into(10, "sync").wait(20).add(Event.HEARTBEAT)
    assert pinned(only(ranks)) == ("crash", 2, "n1", "sync", 10)


@pytest.mark.parametrize("errors", [(), (0,), (0, 1, 3)])
def test_a_killed_rank_is_told_from_those_that_the_launcher_then_ended(errors):
    ranks = job(host="n0")
    ranks[2].into(10, "data_loading")
    for rank in but(ranks, 2):
        rank.into(10, "sync")
    for number in errors:
        ranks[number].raises(LOST, "sync")
    assert pinned(only(ranks)) == ("crash", 2, "n0", "data_loading", 9)


def test_under_torchrun_the_rank_that_did_not_move_on_is_probably_the_first():
    ranks = job(host="n0", launchers=("torchrun",))
    ranks[2].into(10, "data_loading")
    for rank in but(ranks, 2):
        rank.into(10, "forward")
    assert pinned(only(ranks)) == ("crash", 2, "n0", "data_loading", 9)
    assert "probably" in only(ranks).message


def test_silent_ranks_at_one_place_are_not_told_apart_by_chance():
    ranks = [rank.wait(0.001 * number) for number, rank in enumerate(job(host="n0"))]
    for rank in ranks[:3]:
        rank.into(10, "forward")
    ranks[3].into(10, "sync").raises(LOST, "sync")
    assert (only(ranks).rank, only(ranks).details["suspects"]) == (None, {"trainer": [0, 1, 2]})


def test_a_journal_that_is_a_drain_behind_does_not_make_its_rank_the_first():
    ranks = job(steps=9)
    ranks[0].is_recovered = ranks[1].is_recovered = False
    ranks[1].step(9)
    ranks[2].step(9).into(10, "sync").raises(LOST, "sync")
    ranks[3].step(9).into(10, "forward").raises("out of memory", "forward")
    assert only(ranks).rank == 3


def test_ranks_whose_last_events_are_unknown_are_only_suspects():
    ranks = job(steps=9)
    ranks[0].step(9).into(10, "sync").raises(LOST, "sync")
    ranks[1].step(9).into(10, "sync").raises(LOST, "sync")
    ranks[2].is_recovered = ranks[3].is_recovered = False
    ranks[3].step(9)
    finding = only(ranks)
    assert (finding.rank, finding.host) == (None, "n1")
    assert finding.details["suspects"] == {"trainer": [2, 3]}
    assert "look at that host" in finding.message


@pytest.mark.parametrize("is_recovered", [True, False])
def test_a_job_killed_at_once_has_no_culprit(is_recovered):
    ranks = job(host="n0")
    ranks[0].into(10, "forward")
    for rank in ranks[1:]:
        rank.into(10, "sync", forward=0.49)
    for rank in ranks:
        rank.is_recovered = is_recovered
    finding = only(ranks)
    assert (finding.rank, finding.step) == (None, 10)
    assert "No single rank" in finding.message


def test_sigterm_is_not_called_a_preemption():
    finding = only([rank.add(Event.EXIT, signal="SIGTERM").end() for rank in job()])
    assert finding.rank is None
    assert "were ended by SIGTERM" in finding.message and "preempt" not in finding.message


def test_each_attempt_has_its_own_finding_though_the_restart_is_quick():
    ranks = []
    for attempt, culprit in enumerate([1, 2, 1]):
        group = job(start=attempt * 13, first=attempt * 10, skews={1: -100})
        group[culprit].into(attempt * 10 + 10, "forward").raises("boom", "forward")
        for rank in but(group, culprit):
            rank.into(attempt * 10 + 10, "sync").raises(LOST, "sync")
        ranks += group
    findings = summary(ranks).findings
    assert [(f.rank, f.step) for f in findings] == [(1, 10), (2, 20), (1, 30)]
    assert len({f.id for f in findings}) == 3


def test_a_rank_that_trained_on_was_not_brought_down():
    ranks = job()
    ranks[1].into(10, "forward").raises("one", "forward")
    ranks[2].steps(10, 200).into(200, "forward")
    for rank in but(ranks, 1, 2):
        rank.steps(10, 300).end()
    findings = summary(ranks).findings
    assert [(f.rank, "brought_down" in f.details) for f in findings] == [(1, False), (2, False)]


def test_one_role_can_bring_down_another():
    trainers = job(2)
    evaluator = Rank(0, 1, role="evaluator", leader=False, host="e").wait(9).enter("evaluation")
    evaluator.raises("no such file", "evaluation", "OSError")
    finding = only([*(t.add(Event.EXIT, signal="SIGTERM") for t in trainers), evaluator])
    assert (finding.role, finding.rank) == ("evaluator", 0)
    assert finding.details["brought_down"] == {"trainer": [0, 1]}


def test_a_connection_reset_by_a_file_server_is_the_ranks_own_failure():
    ranks = job()
    ranks[1].into(10, "data_loading").raises("Connection reset by peer", "data_loading")
    for rank in but(ranks, 1):
        rank.into(10, "sync").raises(LOST, "sync")
    assert pinned(only(ranks)) == ("crash", 1, "n0", "data_loading", 9)


@pytest.mark.parametrize("junk", [None, 7, ["x"], {"a": 1}, "\x1b[2J\n[red]"])
@pytest.mark.parametrize("event", [Event.FAILURE, Event.EXIT, Event.STALL])
def test_any_json_in_a_note_gives_a_printable_finding(junk, event):
    keys = ["type", "message", "phase", "actor", "endpoint", "stacks", "signal", "code", "reason"]
    ranks = job(2, host="\x1b]0;x\x07")
    ranks[1].into(10, "forward").wait(70).add(event, **dict.fromkeys(keys, junk))
    ranks[0].into(10, "sync").wait(71)
    found = summary(ranks)
    assert found.findings and all(f.message.isprintable() for f in found.findings)
    assert found.to_dict()["findings"][0]["rank"] == 1


def test_a_rank_that_never_reported_is_named_when_the_others_lost_it():
    ranks = [Rank(number, 4).enter("accelerator_init") for number in (0, 1, 3)]
    found = summary([rank.wait(5).raises(LOST, "accelerator_init") for rank in ranks])
    (finding,) = found.findings
    assert (finding.rank, finding.details["never_reported"]) == (2, {"trainer": [2]})
    assert found.warnings == ("Never reported: rank 2.",)


def test_only_the_latest_attempt_counts_for_who_reported():
    later = but(job(start=100, first=10), 1, 2)
    assert "Never reported: ranks 1-2." in summary([*job(), *later]).warnings


@pytest.mark.parametrize("numbers", [(2, 3), (0, 1)])
def test_ranks_count_either_across_roles_or_within_each(numbers):
    size = 2 + numbers[0]
    ranks = [Rank(number, size).end() for number in (0, 1)]
    ranks += [Rank(number, size, role="actor", leader=False).end() for number in numbers]
    assert summary(ranks).warnings == ()


def test_slurms_word_reaches_the_attempt_the_incident_and_the_finding(monkeypatch):
    monkeypatch.setattr(lookup, "end_reason", lambda *_: "node failure")
    monkeypatch.setattr(lookup, "expected_hosts", lambda _: ("n0", "n1", "n2"))
    first, second = job(job_id="slurm://7"), job(start=100, first=10, job_id="slurm://7")
    found = summary([*first, *(rank.end() for rank in second)])
    assert [attempt.reason for attempt in found.attempts] == ["node failure", None]
    assert [incident.cause for incident in found.incidents] == ["node failure"]
    assert found.findings[0].message.endswith("Slurm says: node failure.")
    assert found.warnings == ("Never reported: host n2.",)


UNNAMED = [("ConnectionError", "gone"), ("EOFError", ""), ("BrokenBarrierError", "")]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(("kind", "message"), [*UNNAMED, ("TimeoutError", "timed out")])
@pytest.mark.parametrize("raises", [False, True])
def test_ranks_that_lose_a_peer_over_plain_sockets_are_not_blamed(size, kind, message, raises):
    ranks = job(size, marks=False)
    ranks[1].into(10, "forward")
    if raises:
        # Its sockets close as the exception unwinds, so its peers speak first.
        ranks[1].wait(0.2).raises("the loss is NaN", "step", "ValueError")
    for rank in but(ranks, 1):
        rank.into(10, "forward").wait(0.1).raises(message, "step", kind)
    assert pinned(only(ranks)) == ("crash", 1, "n0", "step", 10)


@pytest.mark.parametrize(("size", "failing"), [(2, 1), (4, 1), (4, 2), (4, 4)])
def test_a_broken_connection_in_few_ranks_or_in_all_is_their_own_failure(size, failing):
    ranks = job(size, marks=False, launchers=("torchrun",))
    for number, rank in enumerate(ranks):
        rank.into(10, "forward")
        if number < failing:
            rank.wait(0.1 + number / 100).raises("the reward server", "step", "ConnectionError")
    finding = only(ranks)
    assert (finding.rank, finding.details["type"]) == (0, "ConnectionError")


def test_a_broken_barrier_is_blamed_on_the_rank_that_never_came():
    ranks = but(job(steps=0), 2)
    for rank in ranks:
        rank.into(0, "sync").wait(5).raises("", "sync", "BrokenBarrierError")
    assert only(ranks).rank == 2
