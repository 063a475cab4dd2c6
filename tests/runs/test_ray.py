"""`--ray`, on a real cluster of two nodes inside a network namespace that has only loopback."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from recorders.runs.workers import ray as ray_workers
from recorders.runs.workers.base import ClusterError
from tests.support.jsonl_runs import imported, invoke, pretraining, restarted

#: The head must come from `ray.init`. One from `ray start` or `cluster_utils` reports to Ray's
#: makers that usage statistics are off.
CLUSTER = """
import pathlib, subprocess, sys, time
import ray, ray.cluster_utils

address = ray.init(
    address="local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20,
    _node_ip_address="127.0.0.1",
).address_info["gcs_address"]
cluster = ray.cluster_utils.Cluster()
cluster.head_node = ray._private.worker.global_worker.node
cluster.add_node(
    wait=False, num_cpus=1, object_store_memory=80 << 20, node_ip_address="127.0.0.1",
)
while len(ray.nodes()) < 2:
    time.sleep(0.1)
with open("output", "w") as output, open("errors", "w") as errors:
    subprocess.run([*sys.argv[1:], address], stdout=output, stderr=errors)
counters = pathlib.Path("/proc/net/snmp").read_text().splitlines()
names, values = map(str.split, counters[:2])
assert dict(zip(names, values))["OutNoRoutes"] == "0", "Ray tried to leave this machine."
"""
#: Runs commands in a process that can read no journal itself. They share one connection, since
#: Ray starts new workers for each.
DRIVER = """
import functools, json, sys
import ray
from recorders.cli import main
from recorders.journal.reader import ProcessReader

ProcessReader._scan = None
ray.init = functools.partial(ray.init, ignore_reinit_error=True)
ray.shutdown = lambda: None
# This is how Ray tells of a worker that has died.
ray.wait = lambda refs, wait=ray.wait: print("(raylet) A notice.") or wait(refs)
for words in json.loads(sys.argv[1]):
    try:
        main([*words, "--ray", sys.argv[2]])
    except SystemExit as end:
        print("status", end.code)
"""
#: Notes the node of each Ray worker that opens a journal, and holds it until both nodes have one.
SITE = """
import os, sys, time

def note_node(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".journal"):
        node = sys.modules["ray"].get_runtime_context().get_node_id()
        nodes = os.path.join(os.environ["HOME"], "nodes")
        os.makedirs(os.path.join(nodes, node), exist_ok=True)
        while len(os.listdir(nodes)) < 2:
            time.sleep(0.05)

if any(word.endswith("default_worker.py") for word in sys.orig_argv[:3]):
    sys.addaudithook(note_node)
"""
#: When the first process of these namespaces ends, the kernel ends all the others.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def run_on_cluster(command):
    """Return the output and errors of a command, whose last argument is the cluster's address."""
    # Without this file Ray asks the clouds' metadata addresses, even with usage statistics off.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(SITE)
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as sockets:
        environ = {
            **os.environ,
            "HOME": os.getcwd(),
            "PYTHONPATH": os.path.abspath("site"),
            "RAY_AUTH_MODE": "token",
            "RAY_TMPDIR": sockets,
            "RAY_USAGE_STATS_ENABLED": "0",
            # A busy machine is no reason to give up on a process.
            "RAY_agent_register_timeout_ms": "300000",
            "RAY_health_check_failure_threshold": "100",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_register_timeout_seconds": "300",
            # Use loopback, and look for no other address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with_loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        cluster = [sys.executable, "-c", CLUSTER, *command]
        subprocess.run([*ISOLATED, *with_loopback, *cluster], env=environ, check=True, timeout=580)
    return Path("output").read_text(), Path("errors").read_text()


@pytest.mark.slow
def test_two_ray_nodes_give_the_local_result_and_refuse_a_directory_that_they_cannot_see():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    if not shutil.which("ip") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs namespaces")
    imported(pretraining(ranks=8, total=120), "runs/wide")
    for number in range(5):
        imported(restarted(host=f"n{number}"), f"runs/{number}")
    Path("private").mkdir()
    mount = 'mount -t tmpfs none private && cp -r runs/0 private && exec "$@"'
    with_own_mount = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    commands = [
        ["fleet", "runs", "--json", "--no-cache"],
        ["report", "runs/wide", "--json", "--no-cache"],
    ]
    unseen = [["fleet", "private"], ["report", "private/0"]]
    driver = [sys.executable, "-c", DRIVER, json.dumps([*commands, *unseen])]
    output, errors = run_on_cluster([*with_own_mount, *driver])

    local = [invoke(*words).stdout for words in commands]
    assert json.loads(local[0])["runs"] == 6 and json.loads(local[1])["findings"]
    assert output == f"{local[0]}status 0\n{local[1]}status 0\nstatus 2\nstatus 2\n", errors
    assert errors.count(f"cannot see {os.getcwd()}/private/0.") == 2
    assert len(os.listdir("nodes")) == 2


def test_a_node_with_other_code_refuses_the_work():
    with pytest.raises(ClusterError, match="another version of recorders"):
        ray_workers._call_with_same_code("0" * 16, b"")


@pytest.mark.parametrize("address", ["local", "", "head", "head:port", "http://127.0.0.1:1"])
def test_an_address_that_names_no_running_cluster_is_refused(address):
    output = invoke("fleet", "runs", "--ray", address, status=2).output
    assert "address of a running cluster" in output


def test_a_dead_address_is_refused_without_rays_retries():
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{dead.getsockname()[1]}"
        output = invoke("report", "runs/job", "--ray", address, status=2).output
    assert f"Cannot reach a Ray cluster at {address}" in output


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert '".[ray]"' in invoke("fleet", "runs", "--ray", "auto", status=2).output
