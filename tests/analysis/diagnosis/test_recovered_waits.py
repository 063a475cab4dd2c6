"""A wait between steps that the job comes out of is a stall, unless some rank was working."""

import pytest

from recorders import Event
from recorders.analysis.diagnosis.hangs import snapshots
from tests.support.rank_histories import but, job, summary
from tests.support.scripted import EPOCH_SECONDS


def in_collective(rank, seconds, *, is_waiting=True, is_idle=False):
    """Records what the thread that watches PyTorch's collectives does while they stand still."""
    since_ns = round(rank.now * 1e9)
    snapshot = {"since_ns": since_ns, "is_waiting": is_waiting}
    snapshot.update(groups=[], counts=[], operations=[])
    details = {snapshots.UNTIL_NS: None, snapshots.IDLE_SINCE_NS: None}
    rank.wait(1).add(Event.HEARTBEAT, **{snapshots.SNAPSHOT: snapshot}, **details).wait(15)
    if is_idle:
        rank.add(Event.HEARTBEAT, **{snapshots.IDLE_SINCE_NS: since_ns + 10**9})
    rank.wait(seconds - 16).add(Event.HEARTBEAT, **{snapshots.UNTIL_NS: round(rank.now * 1e9)})


def in_sync(rank, seconds):
    rank.spend("sync", seconds)


def finished(ranks, **window):
    return summary([rank.steps(10, 20).end() for rank in ranks], **window)


@pytest.mark.slow
@pytest.mark.parametrize("wait", [in_sync, in_collective])
@pytest.mark.parametrize("seconds", [600, 3600])
def test_a_wait_of_all_ranks_is_one_hang_and_costs_its_whole_length(wait, seconds):
    ranks = job()
    for rank in ranks:
        wait(rank, seconds)

    result = finished(ranks)
    (finding,) = result.findings
    (incident,) = result.incidents
    assert result.seconds["stall"] == pytest.approx(seconds)
    assert result.seconds["other"] == pytest.approx(0)
    assert (finding.kind, finding.rank, finding.action) == ("hang", None, "none")
    assert (incident.kind, incident.step, incident.finding_id) == ("stall", 9, finding.id)
    assert incident.seconds == pytest.approx(seconds)


def test_the_rank_that_did_nothing_while_the_others_waited_is_blamed():
    ranks = job()
    in_collective(ranks[2], 600, is_waiting=False, is_idle=True)
    for rank in but(ranks, 2):
        in_collective(rank, 600)

    result = finished(ranks)
    assert [(finding.rank, finding.step) for finding in result.findings] == [(2, 9)]
    assert result.seconds["stall"] == pytest.approx(600)


def test_a_wait_for_a_rank_that_stalled_in_a_phase_belongs_to_that_hang():
    ranks = job()
    ranks[2].spend("data_loading", 600)
    for rank in but(ranks, 2):
        in_collective(rank, 600)

    result = finished(ranks)
    assert [(finding.rank, finding.phase) for finding in result.findings] == [(2, "data_loading")]
    assert result.seconds["stall"] == pytest.approx(600)


@pytest.mark.parametrize("worker", [0, 2])
@pytest.mark.parametrize("work", ["unmarked", "checkpoint_save"])
def test_a_wait_for_a_rank_that_works_is_no_stall(worker, work):
    ranks = job()
    if work == "unmarked":
        in_collective(ranks[worker], 600, is_waiting=False)
    else:
        ranks[worker].enter(work)
        in_collective(ranks[worker], 600, is_waiting=False, is_idle=True)
        ranks[worker].leave(work)
    for rank in but(ranks, worker):
        in_collective(rank, 600)

    result = finished(ranks)
    assert (result.seconds["stall"], result.findings) == (0, ())


def test_a_wait_that_is_shorter_than_a_step_may_be_is_no_stall():
    ranks = job()
    for rank in ranks:
        in_sync(rank, 50)

    assert finished(ranks).seconds["stall"] == 0


def test_a_wait_that_is_known_from_its_section_and_its_collective_counts_once():
    ranks = job()
    for rank in ranks:
        in_collective(rank.enter("sync"), 600)
        rank.leave("sync")

    assert [round(incident.seconds) for incident in finished(ranks).incidents] == [600]


def test_a_wait_that_comes_every_ten_steps_is_no_series_of_stalls():
    ranks = job()
    for rank in ranks:
        for first in range(10, 70, 10):
            rank.spend("sync", 100).steps(first, first + 10)

    result = summary([rank.end() for rank in ranks])
    assert (result.seconds["stall"], result.findings) == (0, ())


def test_a_window_has_its_own_part_of_the_wait():
    ranks = job()
    for rank in ranks:
        in_sync(rank, 600)

    assert finished(ranks, until=(EPOCH_SECONDS + 110) * 10**9).seconds["stall"] == pytest.approx(
        100
    )
