"""Root causes and evidence from the samplers' readings, on scripted histories."""

import pytest

from recorders import Event
from tests.support.rank_histories import LOST, TIMED_OUT, Rank, but, job, only

MB = 10**6
UUID = "GPU-1234"


def read(rank, device="", seconds=0, **values):
    return rank.add(Event.HEARTBEAT, readings={device: values}, seconds=seconds)


def killed_with(megabytes, idle_steps=0):
    """One rank whose memory is read after each step, until it vanishes."""
    rank = Rank(0, 1)
    for step, used in enumerate(megabytes):
        read(rank.step(step), memory_used_bytes=used * MB, memory_limit_bytes=1000 * MB)
    return rank.steps(len(megabytes), len(megabytes) + idle_steps)


def lose(ranks, message=LOST):
    for rank in ranks:
        rank.into(10, "sync").wait(0.5).raises(message, "sync")


def test_a_leak_explains_a_kill():
    finding = only([killed_with(range(570, 971, 20))])
    assert (finding.root_cause, finding.action) == ("host_out_of_memory", "restart")
    assert "On n0, memory grew 20 MB a step to 97% of the limit of 1 GB." in finding.evidence


@pytest.mark.parametrize(
    ("megabytes", "idle_steps"),
    [([960], 5), ([900, 930, 960], 100), (range(100, 500, 20), 0), ([800, 801, 802], 0)],
)
def test_memory_that_settled_or_has_room_does_not_explain_a_kill(megabytes, idle_steps):
    assert only([killed_with(megabytes, idle_steps)]).root_cause == "unknown"


def test_high_memory_does_not_excuse_a_bug():
    rank = read(killed_with(range(570, 991, 20)), oom_kills=1).raises("'x'", "other", "KeyError")
    assert only([rank]).root_cause == "user_code"


def test_a_survivors_count_of_oom_kills_explains_its_neighbours_death():
    ranks = job(2)
    read(ranks[0], oom_kills=0)
    ranks[0].into(10, "sync").wait(0.5).raises(LOST, "sync")
    read(ranks[0], oom_kills=1)
    finding = only([ranks[0], with_local_rank(ranks[1], 1)])
    assert (finding.rank, finding.root_cause) == (1, "host_out_of_memory")
    assert "The kernel killed 1 process on n0 for lack of memory." in finding.evidence


def with_local_rank(rank, local_rank):
    object.__setattr__(rank.header.job, "local_rank", local_rank)
    return rank


def test_an_old_oom_kill_explains_nothing():
    rank = read(Rank(0, 1).steps(3), oom_kills=1).steps(3, 200)
    assert only([rank]).root_cause == "unknown"


def test_a_full_shared_memory_explains_a_bus_error():
    rank = read(Rank(0, 1).steps(3), "/dev/shm", disk_free_bytes=0, disk_size_bytes=64 * MB)
    finding = only([rank.add(Event.EXIT, signal="SIGBUS")])
    assert finding.root_cause == "host_out_of_memory"
    assert "On n0, /dev/shm was full, with 0 B of 64 MB free." in finding.evidence


@pytest.mark.parametrize("name", ["gpu_xid_79", "gpu_uncorrected_ecc_errors", "gpu_lost"])
def test_a_gpus_fault_excludes_its_host(name):
    ranks = job()
    ranks[3].into(10, "forward").raises("CUDA error: unspecified launch failure", "forward")
    read(ranks[3], UUID, gpu_index=3, **{name: 1})
    lose(but(ranks, 3))
    finding = only(ranks)
    assert (finding.root_cause, finding.action) == ("gpu_hardware", "exclude_host")
    assert (finding.rank, finding.host, finding.details["gpu"]) == (3, "n1", UUID)
    assert any(sentence.startswith("GPU 3 on n1 ") for sentence in finding.evidence)


def test_a_gpus_fault_is_found_on_a_rank_that_did_not_fail_first():
    ranks = job()
    ranks[0].into(10, "forward").raises("CUDA error: unspecified launch failure", "forward")
    read(ranks[2], UUID, gpu_xid_74=1)
    lose(but(ranks, 0))
    finding = only(ranks)
    assert (finding.rank, finding.host, finding.action) == (2, "n1", "exclude_host")
    assert "Xid 74" in finding.message


@pytest.mark.parametrize("name", ["gpu_xid_13", "gpu_xid_31", "gpu_xid_43", "gpu_remap_failed"])
def test_what_a_program_causes_or_finds_there_does_not_blame_the_host(name):
    rank = read(Rank(0, 1).steps(3), UUID, **{name: 1}).raises("'x'", "other", "KeyError")
    finding = only([rank])
    assert (finding.root_cause, finding.action) == ("user_code", "restart")
    assert "gpu" not in finding.details
    assert any(UUID in sentence for sentence in finding.evidence)


@pytest.mark.parametrize("name", ["gpu_xid_94", "gpu_xid_144", "gpu_xid_149"])
def test_a_fault_that_a_healthy_gpu_can_report_excludes_no_host(name):
    rank = read(Rank(0, 1).steps(3), UUID, **{name: 1}).raises("CUDA error: unknown", "other")
    finding = only([rank])
    assert (finding.root_cause, finding.action) == ("gpu_hardware", "restart")


def test_a_fault_that_training_outlived_does_not_explain_a_later_bug():
    rank = read(Rank(0, 1).steps(3), UUID, gpu_xid_74=1).steps(3, 200)
    assert only([rank.raises("'x'", "other", "KeyError")]).root_cause == "user_code"


def test_a_link_that_went_down_explains_a_timeout():
    ranks = job()
    read(ranks[2], "mlx5_0/1", infiniband_link_downs=1)
    lose(ranks, TIMED_OUT)
    finding = only(ranks)
    assert (finding.root_cause, finding.action) == ("network", "restart")
    assert "The InfiniBand link mlx5_0/1 on n1 went down." in finding.evidence


def straggling(slow, others, device=""):
    """Rank 2 takes 0.3 s longer in steps of 1.3 s. Each rank has a single sample, at the end."""
    ranks = [Rank(number, 4) for number in range(4)]
    for number, rank in enumerate(ranks):
        values = slow if number == 2 else others
        if device:
            read(rank, f"{device}{number}", gpu_index=number + 1, **values)
        for step in range(40):
            rank.step(step, **({"forward": 0.8} if number == 2 else {"sync": 0.7}))
        if not device:
            read(rank, seconds=50, **values)
        rank.end()
    return only(ranks)


@pytest.mark.parametrize(
    ("slow", "others", "cause"),
    [
        ({"gc_ratio": 0.22}, {"gc_ratio": 0.01}, "garbage_collection"),
        ({"cpu_wait_ratio": 0.3}, {"cpu_wait_ratio": 0.05}, "cpu_contention"),
        ({"gc_ratio": 0.06}, {"gc_ratio": 0.01}, "unknown"),
        ({"cpu_wait_ratio": 0.5}, {"cpu_wait_ratio": 0.5}, "unknown"),
        ({"gc_ratio": 0.22}, {}, "unknown"),
    ],
)
def test_a_wait_explains_a_straggler_only_if_it_is_its_own_and_large_enough(slow, others, cause):
    finding = straggling(slow, others)
    assert (finding.rank, finding.root_cause) == (2, cause)


def test_a_throttled_gpu_explains_a_straggler():
    finding = straggling({"gpu_thermal_throttled": 1}, {"gpu_thermal_throttled": 0}, "GPU-")
    assert (finding.root_cause, finding.details["gpu"]) == ("gpu_hardware", "GPU-2")
    sentence = "GPU 3 on n1 was thermally throttled 100% of the time, against 0% for its peers."
    assert sentence in finding.evidence


def test_throttling_that_all_gpus_share_explains_no_straggler():
    throttled = {"gpu_thermal_throttled": 1}
    assert straggling(throttled, throttled, "GPU-").root_cause == "unknown"


def test_a_long_collection_explains_a_hang():
    rank = read(Rank(0, 1), gc_ratio=0.0).steps(20).step(20, forward=900)
    read(rank, seconds=905, gc_ratio=0.99).steps(21, 30).end()
    finding = only([rank])
    assert (finding.kind, finding.root_cause) == ("hang", "garbage_collection")


@pytest.mark.parametrize(("hot", "host"), [({3}, "n1"), ({0, 1, 2, 3}, None)])
def test_throttling_explains_a_slowdown_and_names_a_host_only_if_it_is_one(hot, host):
    ranks = [Rank(number, 4, marks=False) for number in range(4)]
    for number, rank in enumerate(ranks):
        read(rank, f"GPU-{number}", gpu_thermal_throttled=0).steps(400)
        read(rank, f"GPU-{number}", gpu_thermal_throttled=int(number in hot))
        for step in range(400, 800):
            rank.step(step, forward=1.0)
        rank.end()
    finding = only(ranks)
    assert (finding.kind, finding.root_cause) == ("slowdown", "gpu_hardware")
    assert finding.details.get("gpu") == (host and "GPU-3")
    assert host is None or finding.host == host
