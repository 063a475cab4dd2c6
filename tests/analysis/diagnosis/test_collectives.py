"""What the ranks' collectives say about who is at fault, on scripted dumps and histories."""

from dataclasses import asdict

import pytest

from recorders import Event
from recorders.analysis.diagnosis.hangs import snapshots
from recorders.analysis.diagnosis.hangs.collectives import find_fault
from recorders.capture.flight_recorder import make_snapshot
from tests.support.flight_dumps import entry
from tests.support.rank_histories import LOST, TIMED_OUT, but, job, only, summary

ABORTED_IN_A_COLLECTIVE = """Fatal Python error: Aborted

Thread 0x00007f01 (most recent call first):
  File "/site-packages/torch/distributed/distributed_c10d.py", line 3000 in all_reduce
  File "train.py", line 9 in <module>
"""


def snapshot(*entries, size=4, since=0.0, groups=None, **options):
    """A rank that completed five `all_reduce`s in the default group before these entries."""
    backend = options.pop("backend", "gloo")
    earlier = [entry(number, backend=backend, retired=True) for number in range(1, 6)]
    members = {"0": range(size), **(groups or {})}
    return make_snapshot(round(since * 1e9), members, [*earlier, *entries], **options)


def fault_of(*ranks):
    fault = find_fault(dict(enumerate(ranks)))
    return fault and (fault.kind, list(fault.culprits))


def save(rank, *entries, key=snapshots.SNAPSHOT, **options):
    stored = asdict(snapshot(*entries, size=rank.header.job.world_size, since=rank.now, **options))
    return rank.add(Event.HEARTBEAT, **{key: stored})


def keep_running(ranks, seconds):
    for rank in ranks:
        rank.wait(seconds).running = True
    return ranks


def abort(rank, stacks=ABORTED_IN_A_COLLECTIVE):
    return rank.add(Event.EXIT, signal="SIGABRT", stacks=stacks)


def lose_peer(rank, elements):
    failed = entry(6, sizes=[elements], retired=True)
    save(rank.wait(0.01), failed, key=snapshots.FAILURE_SNAPSHOT, has_failed=True)
    return rank.raises(LOST, "sync")


# Comparing snapshots.


def test_a_rank_with_nothing_pending_is_missing():
    waits = snapshot(entry(6))
    assert fault_of(waits, waits, snapshot(), waits) == ("missing", [2])


def test_ranks_that_are_all_in_one_collective_show_no_fault():
    assert fault_of(*[snapshot(entry(6))] * 4) is None


def test_a_rank_outside_the_group_is_not_missing_from_its_collective():
    pair = {"7": [0, 1]}
    waits = snapshot(entry(1, group="7"), groups=pair)
    assert fault_of(waits, snapshot(groups=pair), snapshot(), snapshot()) == ("missing", [1])


def test_a_rank_that_waits_for_the_missing_one_in_another_group_is_not_blamed():
    pair = {"7": [2, 3]}
    waits = snapshot(entry(6))
    in_pair = snapshot(entry(1, group="7"), groups=pair)
    assert fault_of(waits, waits, in_pair, snapshot(groups=pair)) == ("missing", [3])


def test_groups_that_share_a_name_are_kept_apart():
    low = snapshot(entry(1, group="7"), groups={"7": [0, 1]})
    high = snapshot(entry(1, "broadcast", group="7"), groups={"7": [2, 3]})
    assert fault_of(low, low, high, high) is None


@pytest.mark.parametrize(
    "odd", [entry(6, "broadcast"), entry(6, sizes=[64]), entry(6, dtype="Int")]
)
def test_the_minority_call_is_the_wrong_one(odd):
    usual = snapshot(entry(6))
    assert fault_of(usual, snapshot(odd), usual, usual) == ("mismatch", [1])


@pytest.mark.parametrize("odd", [entry(6, "barrier"), entry(6, sizes=[64])])
def test_an_even_split_names_nobody(odd):
    assert fault_of(snapshot(entry(6), size=2), snapshot(odd, size=2)) == ("mismatch", [])


def test_a_majority_of_the_few_ranks_in_view_names_nobody():
    seen = snapshot(entry(6), size=8)
    assert fault_of(seen, seen, snapshot(entry(6, "barrier"), size=8)) == ("mismatch", [])


@pytest.mark.parametrize(("name", "sizes"), [("all_to_all", [64]), ("all_reduce", [4, 4])])
def test_sizes_that_may_differ_are_no_mismatch(name, sizes):
    usual = snapshot(entry(6, name))
    assert fault_of(usual, usual, usual, snapshot(entry(6, name, sizes=sizes))) is None


def test_a_rank_in_another_groups_collective_is_named():
    other = {"7": range(4)}
    usual = snapshot(entry(6), groups=other)
    stray = snapshot(entry(1, group="7"), groups=other)
    assert fault_of(usual, stray, usual, usual) == ("deadlock", [1])
    assert fault_of(usual, stray, stray, usual) == ("deadlock", [])


def test_a_device_that_never_finished_what_the_others_did_is_named_though_it_enqueued_more():
    later = entry(7, backend="nccl")
    healthy = snapshot(entry(6, backend="nccl", retired=True), later, backend="nccl")
    faulty = snapshot(entry(6, backend="nccl"), later, backend="nccl")
    assert fault_of(healthy, healthy, faulty, healthy) == ("behind", [2])


def test_a_gloo_collective_that_timed_out_on_one_rank_blames_no_other():
    waits = snapshot(entry(6))
    assert fault_of(snapshot(entry(6, retired=True)), waits, waits, waits) is None


# Hangs.


def test_a_missing_rank_is_named_in_a_loop_with_no_sections():
    ranks = job(marks=False)
    for rank in ranks:
        save(rank.into(10, "sync"), *[entry(6)] * (rank is not ranks[2]))
    finding = only(keep_running(ranks, 100))
    assert finding.rank == 2
    assert finding.evidence[0] == (
        "Rank 2 never entered all_reduce of Float [16] (collective 6 of the default group), "
        "and had no collective pending."
    )
    assert [(row["ranks"], row["operation"]) for row in finding.details["collectives"]] == [
        ({"trainer": [2]}, None),
        ({"trainer": [0, 1, 3]}, "all_reduce"),
    ]


def test_a_snapshot_of_an_earlier_wait_blames_nobody():
    ranks = job(marks=False)
    for rank in ranks:
        save(rank, *[entry(6)] * (rank is not ranks[2])).steps(10, 12)
        rank.add(Event.HEARTBEAT, **{snapshots.UNTIL_NS: round(rank.now * 1e9)}).into(12, "sync")
    finding = only(keep_running(ranks, 100))
    assert finding.rank is None
    assert "collectives" not in finding.details


def test_a_stall_that_recovered_keeps_its_collectives():
    ranks = job(marks=False)
    for rank in ranks:
        stored = asdict(snapshot(*[entry(6)] * (rank is not ranks[2])))
        rank.into(10, "sync").wait(60).add(Event.STALL, collectives=stored).wait(40)
        rank.add(Event.END_STEP, 10).steps(11, 15).end()
    assert (only(ranks).rank, only(ranks).details["recovered"]) == (2, True)


def test_of_two_ranks_in_different_collectives_the_one_at_the_earlier_step_is_not_blamed():
    first, second = ranks = job(size=2)
    save(first.into(10, "sync"), entry(6))
    save(second.step(10, sync=0).into(11, "sync"), entry(6, "barrier"))
    finding = only(keep_running(ranks, 100))
    assert (finding.rank, finding.root_cause) == (None, "user_code")


@pytest.mark.parametrize("stored", [7, {"since_ns": "x"}, {"since_ns": 1, "groups": [3]}])
def test_a_malformed_snapshot_is_ignored(stored):
    ranks = job(marks=False)
    for rank in ranks:
        rank.into(10, "sync").add(Event.HEARTBEAT, collectives=stored, collectives_until_ns="x")
    assert only(keep_running(ranks, 100)).rank is None


def test_a_timeout_too_short_for_a_snapshot_is_explained_by_those_taken_at_the_error():
    ranks = job(marks=False)
    for rank in ranks:
        failed = entry(6, "broadcast" if rank is ranks[3] else "all_reduce", retired=True)
        rank.into(10, "sync").wait(0.5)
        save(rank, failed, key=snapshots.FAILURE_SNAPSHOT, has_failed=True).raises(
            TIMED_OUT, "step"
        )
    assert (only(ranks).kind, only(ranks).rank) == ("hang", 3)


def test_nccls_abort_at_a_timeout_below_the_stall_limit_is_the_missing_ranks_hang():
    ranks = job(marks=False)
    for rank in but(ranks, 2):
        save(rank.into(10, "sync"), entry(6, backend="nccl", timeout=20), backend="nccl")
        abort(rank.wait(21))
    save(ranks[2].into(10, "sync"), backend="nccl").wait(22)
    assert (only(ranks).kind, only(ranks).rank) == ("hang", 2)


# Between steps.


def barrier_without(absent, *, is_idle=False, **options):
    ranks = job(marks=False, **options)
    for number, rank in enumerate(ranks):
        save(rank, *[entry(6, "barrier")] * (number != absent))
        if is_idle:
            rank.add(Event.HEARTBEAT, **{snapshots.IDLE_SINCE_NS: round(rank.now * 1e9)})
    return ranks


def test_a_collective_that_all_ranks_wait_in_between_steps_is_a_hang_at_a_steps_limit():
    assert not summary(keep_running(barrier_without(None), 55)).findings
    finding = only(keep_running(barrier_without(None), 65))
    assert (finding.kind, finding.ongoing, finding.rank) == ("hang", True, None)


def test_a_rank_that_does_nothing_between_steps_while_the_others_wait_is_a_hang():
    assert only(keep_running(barrier_without(2, is_idle=True), 65)).rank == 2


@pytest.mark.parametrize(("absent", "is_idle"), [(0, False), (0, True), (2, False)])
def test_a_rank_that_evaluates_or_saves_while_the_others_wait_is_no_hang(absent, is_idle):
    assert not summary(keep_running(barrier_without(absent, is_idle=is_idle), 1000)).findings


def test_a_rank_that_idles_in_a_marked_save_is_no_hang():
    ranks = barrier_without(2, is_idle=True)
    ranks[2].enter("checkpoint_save")
    assert not summary(keep_running(ranks, 1000)).findings


def test_the_idle_time_of_a_marked_save_does_not_count_after_it():
    ranks = barrier_without(2, is_idle=True)
    ranks[2].spend("checkpoint_save", 500)
    keep_running(but(ranks, 2), 500)
    assert not summary(keep_running(ranks, 1)).findings


def test_the_users_limit_for_unlabelled_time_holds_for_a_pending_collective_too():
    ranks = barrier_without(None, stall_limits={"other": 500})
    assert not summary(keep_running(ranks, 400)).findings


def test_a_hang_between_steps_is_still_listed_after_a_restart():
    ranks = [rank.wait(300) for rank in barrier_without(2, is_idle=True)]
    restarted = [rank.end() for rank in job(start=400, first=10)]
    assert (only(ranks + restarted).kind, only(ranks + restarted).rank) == ("hang", 2)


# Aborts.


def in_sync(size):
    return [rank.into(10, "sync") for rank in job(size=size, host="n0")]


def test_the_rank_with_a_larger_tensor_is_blamed_for_anothers_abort():
    ranks = in_sync(3)
    abort(ranks[0])
    lose_peer(ranks[1], 64)
    lose_peer(ranks[2], 16)
    finding = only(ranks)
    assert (finding.kind, finding.rank, finding.root_cause) == ("crash", 1, "user_code")
    assert finding.details["brought_down"] == {"trainer": [0, 2]}
    assert "rank 1 called all_reduce of Float [64]" in finding.message
    assert not any("no rank recorded a cause" in sentence for sentence in finding.evidence)


def test_an_abort_in_a_collective_names_nobody_if_the_others_left_no_snapshot():
    ranks = in_sync(3)
    abort(ranks[0])
    for rank in ranks[1:]:
        rank.wait(0.05)
    finding = only(ranks)
    assert (finding.rank, finding.host, finding.details["suspects"]) == (None, None, {})


def test_a_rank_that_aborts_while_all_others_agree_is_the_culprit():
    ranks = in_sync(3)
    abort(ranks[0])
    for rank in ranks[1:]:
        lose_peer(rank, 16)
    assert only(ranks).rank == 0


@pytest.mark.parametrize("why", ["nccl", "own_thread", "own_code"])
def test_an_abort_that_is_not_gloos_stays_the_ranks_own(why):
    ranks = in_sync(3)
    stacks = {
        "nccl": ABORTED_IN_A_COLLECTIVE,
        "own_thread": ABORTED_IN_A_COLLECTIVE.replace("Thread", "Current thread"),
        "own_code": ABORTED_IN_A_COLLECTIVE.replace("distributed_c10d", "other"),
    }
    abort(ranks[1].add(Event.HEARTBEAT, uses_nccl=why == "nccl"), stacks[why])
    assert only(ranks).rank == 1


# A signal to the launcher.


@pytest.mark.parametrize("raised", [(), (1, 2, 3), (0, 1, 3)])
def test_a_signal_to_the_launcher_blames_no_rank_in_whatever_order_they_end(raised):
    ranks = job(host="n0", launchers=("torchrun",))
    for number, rank in enumerate(ranks):
        if number in raised:
            rank.into(10, "sync").wait(0.3).raises(LOST, "sync")
            continue
        rank.into(10, "sync" if number else "forward").wait(3 * bool(number) * (not raised))
        rank.add(Event.EXIT, signal="SIGTERM", sent_to="launcher")
    found = summary(ranks)
    (finding,) = found.findings
    assert finding.rank is None
    assert finding.message.startswith("All 4 ranks were ended by SIGTERM together")
    assert (found.outcome, found.attempts[0].reason) == ("terminated", "SIGTERM")
