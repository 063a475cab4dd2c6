"""The `host` sampler, on this machine and on trees of files laid out as other kernels do."""

import os
import threading
from pathlib import Path

import pytest

from recorders import Job
from recorders.samplers.host import HostSampler
from tests.support import python

GIB = 2**30
MEMINFO = {"proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {60 * 2**20} kB\n"}
UNIFIED = "30 1 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"


def write(files):
    for name, text in files.items():
        Path("host", name).parent.mkdir(parents=True, exist_ok=True)
        Path("host", name).write_text(str(text))


def read(sampler):
    return {
        (reading.name, reading.device) if reading.device else reading.name: reading.value
        for reading in sampler.sample()
    }


@pytest.fixture
def make():
    samplers = []

    def make(local_rank=0, **options):
        samplers.append(HostSampler(**{"root": "host", "disks": (), **options}))
        samplers[-1].job = Job("run", local_rank=local_rank)
        return samplers[-1]

    yield make
    for sampler in samplers:
        sampler.close()


def test_this_machine_gives_its_memory_and_disks(make):
    sampler = make(root="", disks=(".", "missing"))
    before = read(sampler)
    held = b"x" * 50_000_000
    after = read(sampler)
    assert after["process_memory_bytes"] - before["process_memory_bytes"] > 0.8 * len(held)
    assert 0 < after["memory_used_bytes"] <= after["memory_limit_bytes"]
    assert after["disk_size_bytes", "."] == os.statvfs(".").f_blocks * os.statvfs(".").f_frsize
    assert ("disk_size_bytes", "missing") not in after
    assert 0 <= after["gc_ratio"] <= 1


def test_a_limit_on_a_group_above_counts_and_the_page_cache_does_not(make):
    write(
        {
            **MEMINFO,
            "proc/self/cgroup": "0::/job_7/task_0\n",
            "proc/self/mountinfo": UNIFIED,
            "sys/fs/cgroup/job_7/task_0/memory.max": "max\n",
            "sys/fs/cgroup/job_7/memory.max": 8 * GIB,
            "sys/fs/cgroup/job_7/memory.current": 8 * GIB,
            "sys/fs/cgroup/job_7/memory.stat": f"active_file {2 * GIB}\ninactive_file {3 * GIB}\n",
        }
    )
    found = read(make())
    assert (found["memory_used_bytes"], found["memory_limit_bytes"]) == (3 * GIB, 8 * GIB)


def test_a_container_on_a_hybrid_host_reads_its_version_1_group(make):
    write(
        {
            **MEMINFO,
            "proc/self/cgroup": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/\n",
            "proc/self/mountinfo": UNIFIED
            + "31 1 0:27 /docker/a /memory rw master:1 - cgroup cgroup rw,memory\n"
            + "32 1 0:28 /docker/a /cpu rw - cgroup cgroup rw,cpu,cpuacct\n",
            "memory/memory.limit_in_bytes": 4 * GIB,
            "memory/memory.usage_in_bytes": 3 * GIB,
            "memory/memory.oom_control": "under_oom 0\noom_kill 5\n",
            "cpu/cpu.stat": "nr_periods 100\nnr_throttled 90\n",
        }
    )
    sampler = make()
    first = read(sampler)
    assert (first["memory_used_bytes"], first["memory_limit_bytes"]) == (3 * GIB, 4 * GIB)
    assert first["oom_kills"] == 0 and "cpu_throttled_ratio" not in first
    write(
        {
            "memory/memory.oom_control": "oom_kill 6\n",
            "cpu/cpu.stat": "nr_periods 200\nnr_throttled 115\n",
        }
    )
    second = read(sampler)
    assert (second["oom_kills"], second["cpu_throttled_ratio"]) == (1, 0.25)


def test_without_a_limit_memory_is_that_of_the_host(make):
    write(MEMINFO)
    found = read(make())
    assert (found["memory_used_bytes"], found["memory_limit_bytes"]) == (4 * GIB, 64 * GIB)


def test_waiting_and_pressure_are_shares_of_the_time_between_samples(make, monkeypatch):
    sampler = make()
    for second, waited in ((0, 5), (10, 9)):
        monkeypatch.setattr("time.monotonic_ns", lambda second=second: second * 10**9)
        write(
            {
                f"proc/self/task/{threading.get_native_id()}/schedstat": f"1 {waited * 10**9} 3",
                "proc/pressure/io": f"some avg10=0.00 total={waited * 500_000}\nfull total=0\n",
            }
        )
        found = read(sampler)
    assert (found["cpu_wait_ratio"], found["io_pressure_ratio"]) == (0.4, 0.2)


def test_infiniband_counts_start_at_zero_and_survive_a_reset(make):
    sampler = make()
    downs = []
    for count in (7, 9, 0, 1):
        write({"sys/class/infiniband/mlx5_0/ports/1/counters/link_downed": count})
        downs.append(read(sampler)["infiniband_link_downs", "mlx5_0/1"])
    assert downs == [0, 2, 2, 3]


def test_only_the_first_rank_of_a_host_reads_what_the_host_shares(make):
    write({**MEMINFO, "proc/self/statm": "9 2 1"})
    assert set(read(make(local_rank=1, disks=(".",)))) == {"process_memory_bytes"}


def test_a_stalled_mount_does_not_end_the_other_readings(make, monkeypatch):
    write(MEMINFO)
    release = threading.Event()
    calls = []

    def stalled(directory):
        calls.append(directory)
        release.wait()
        raise OSError

    monkeypatch.setattr(os, "statvfs", stalled)
    monkeypatch.setattr("recorders.samplers.disks._TIMEOUT_SECONDS", 0.01)
    sampler = make(disks=(".",))
    try:
        assert all("memory_used_bytes" in read(sampler) for _ in range(3))
        assert len(calls) <= 1
    finally:
        release.set()


@pytest.mark.slow
def test_sampling_neither_imports_nor_initialises_a_framework():
    result = python("""
        import sys
        from recorders.samplers.host import HostSampler
        list(HostSampler().sample())
        assert "torch" not in sys.modules and "jax" not in sys.modules
        import jax, torch
        list(HostSampler().sample())
        assert not jax._src.xla_bridge.backends_are_initialized()
        assert not torch.cuda.is_initialized()
        jax.devices()
        assert not [r for r in HostSampler().sample() if r.name.startswith("device_")]
    """)
    assert result.returncode == 0, result.stderr
