"""Identity in real processes: no launcher, torchrun, MPICH, Ray and jax.distributed."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

WHO = """
import dataclasses, json, os, pathlib
from recorders.config.schema import Config
from recorders.job.identity import identify

job = identify(Config(), os.environ)
pathlib.Path(f"{os.getpid()}.tmp").write_text(json.dumps(dataclasses.asdict(job)))
os.rename(f"{os.getpid()}.tmp", f"{os.getpid()}.job")
"""


def jobs():
    return [json.loads(path.read_text()) for path in Path().glob("*.job")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_a_plain_script_is_named_after_itself_and_its_command():
    Path("pretrain.py").write_text(WHO)
    for rate in ("1", "1", "2"):
        subprocess.run([sys.executable, "pretrain.py", "--lr", rate], check=True)
    runs = [job["run"] for job in jobs()]
    assert (len(runs), len(set(runs))) == (3, 2)
    assert all(run.startswith("pretrain-") for run in runs)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_torchrun_without_a_run_id_keeps_one_run_through_a_restart(backend):
    pytest.importorskip("torch")
    Path("train.py").write_text(f"""{WHO}
import time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    while len(list(pathlib.Path().glob("*.job"))) < 2:
        time.sleep(0.05)
    raise SystemExit(1)
""")
    options = [f"--rdzv-backend={backend}", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    options += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    subprocess.run(["torchrun", *options, "train.py"], check=True, capture_output=True, timeout=300)
    found = jobs()
    assert (
        sorted((job["rank"], job["leader"]) for job in found) == [(0, True)] * 2 + [(1, False)] * 2
    )
    assert {job["variables"]["TORCHELASTIC_RUN_ID"] for job in found} == {"none"}
    assert len({job["run"] for job in found}) == 1


@pytest.mark.slow
def test_jax_gives_the_rank_once_it_is_distributed_and_is_never_started():
    pytest.importorskip("jax")
    Path("train.py").write_text(f"""
import os, sys, jax
from recorders.config.schema import Config
from recorders.job.identity import identify

assert identify(Config(), os.environ).world_size == 1
address = "127.0.0.1:{free_port()}"
jax.distributed.initialize(
    address, 2, int(sys.argv[1]), cluster_detection_method="deactivate",
    coordinator_bind_address=address,
)
{WHO}
""")
    processes = [subprocess.Popen([sys.executable, "train.py", rank]) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert sorted((job["rank"], job["world_size"]) for job in jobs()) == [(0, 2), (1, 2)]
    assert len({job["run"] for job in jobs()}) == 1


@pytest.mark.slow
def test_mpich_ranks_share_a_run_and_another_command_does_not():
    mpiexec = shutil.which("mpiexec.mpich") or pytest.skip("MPICH is not installed")
    Path("train.py").write_text(WHO)
    # Two addresses of this machine stand for two hosts.
    hosts = ["-launcher", "fork", "-hosts", "127.0.0.1:2,127.0.0.2:1", "-localhost", "127.0.0.1"]
    for rate in ("1", "2"):
        command = [mpiexec, *hosts, "-n", "3", sys.executable, "train.py", "--lr", rate]
        subprocess.run(command, check=True, timeout=300)
    places = {}
    for job in jobs():
        assert (job["launchers"], job["world_size"]) == (["mpich"], 3)
        places.setdefault(job["run"], set()).add((job["rank"], job["local_rank"]))
    assert list(places.values()) == [{(0, 0), (1, 1), (2, 0)}] * 2


RAY_JOB = f"""
import pathlib, ray

ray.init(
    address="local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20,
    _node_ip_address="127.0.0.1",
)

@ray.remote
def train():
    exec({WHO!r}, {{}})

ray.get(train.remote())
exec({WHO!r}, {{}})
ray.shutdown()
counters = pathlib.Path("/proc/net/snmp").read_text().splitlines()
names, values = map(str.split, counters[:2])
assert dict(zip(names, values))["OutNoRoutes"] == "0", "Ray tried to leave this machine."
"""


@pytest.mark.slow
def test_a_ray_job_is_one_run_and_the_same_job_id_on_another_cluster_is_another():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs a network namespace")
    # Without this file Ray asks the clouds' metadata addresses, even with usage statistics off.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    Path("train.py").write_text(RAY_JOB)
    environ = {
        **os.environ,
        "HOME": os.getcwd(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Use loopback, and look for no other address.
    }
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    for _ in range(2):
        subprocess.run(
            [*isolated, sys.executable, "train.py"], env=environ, check=True, timeout=600
        )
    found = jobs()
    assert {job["job_id"] for job in found} == {"ray://01000000"}
    runs = [job["run"] for job in found]
    assert sorted(map(runs.count, set(runs))) == [2, 2]
