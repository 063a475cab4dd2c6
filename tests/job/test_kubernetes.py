"""The example manifests, on a real API server and Job controller. No container runs."""

import contextlib
import json
import re
import secrets
import shutil
import socket
import subprocess

import pytest
import yaml

from recorders.config.load import load_config
from recorders.job.identity import identify
from tests.support import ROOT, eventually

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples/kubernetes"
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    store, peer, api = (f"127.0.0.1:{port}" for port in free_ports(3))
    subprocess.run(["openssl", "genrsa", "-out", "sa.key", "2048"], cwd=folder, check=True)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://{api}", "certificate-authority": "certs/apiserver.crt"}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    def run(*arguments, given=None, check=True):
        command = ["kubectl", "--kubeconfig=kubeconfig", "--cache-dir=cache", *arguments]
        result = subprocess.run(
            command, cwd=folder, input=given and json.dumps(given), capture_output=True, text=True
        )
        assert not (check and result.returncode), result.stderr
        return result

    with contextlib.ExitStack() as stack:

        def start(line):
            log = stack.enter_context(open(folder / f"{line.split()[0]}.log", "w"))
            process = subprocess.Popen(line.split(), cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)

        start(f"""etcd --data-dir=etcd --listen-peer-urls=http://{peer} --unsafe-no-fsync
            --listen-client-urls=http://{store} --advertise-client-urls=http://{store}""")
        start(f"""kube-apiserver --etcd-servers=http://{store} --secure-port={api.split(":")[1]}
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --cert-dir=certs --token-auth-file=tokens.csv --service-cluster-ip-range=10.0.0.0/24
            --service-account-key-file=sa.key --service-account-signing-key-file=sa.key
            --service-account-issuer=https://localhost
            --disable-admission-plugins=ServiceAccount""")
        eventually(lambda: run("get", "--raw=/readyz", check=False).returncode == 0, 180)
        start("""kube-controller-manager --kubeconfig=kubeconfig --controllers=job
            --leader-elect=false --secure-port=0""")
        yield run


def start_pods(kubectl, job):
    """Creates the Job, and returns the identity that each of its pods would find."""
    kubectl("create", "--validate=strict", "-f-", given=job)
    selector = f"--selector=batch.kubernetes.io/job-name={job['metadata']['name']}"

    def pods():
        found = json.loads(kubectl("get", "pods", selector, "-ojson").stdout)["items"]
        return len(found) == job["spec"]["parallelism"] and found

    return [identity(pod) for pod in eventually(pods, 120)]


def identity(pod):
    """Does the scheduler's and the kubelet's part: picks a node, and resolves each `fieldRef`."""
    environ = {"KUBERNETES_SERVICE_HOST": "10.0.0.1", "HOSTNAME": pod["spec"]["hostname"]}
    for variable in pod["spec"]["containers"][0]["env"]:
        path = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        if path is None:
            value = variable["value"]
        elif path == "spec.nodeName":
            value = f"node-of-{pod['spec']['hostname']}"
        else:
            kind, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path).groups()
            value = pod["metadata"][kind][key]
        environ[variable["name"]] = value
    return identify(load_config(None, {}, environ), environ)


def test_the_indexed_job_is_accepted_and_gives_each_pod_its_place(kubectl):
    pods = start_pods(kubectl, yaml.safe_load((EXAMPLES / "job.yaml").read_text()))
    uid = json.loads(kubectl("get", "job/llama", "-ojson").stdout)["metadata"]["uid"]
    assert {(pod.run, pod.rank, pod.world_size, pod.leader, pod.host) for pod in pods} == {
        (f"k8s-llama-{uid[:8]}", rank, 2, rank == 0, f"node-of-llama-{rank}") for rank in (0, 1)
    }
    assert pods[0].metadata == {"stack": "pytorch", "team": "pretraining"}


def test_an_indexed_job_that_maps_nothing_still_has_one_run_and_distinct_ranks(kubectl):
    job = yaml.safe_load((EXAMPLES / "job.yaml").read_text())
    job["metadata"]["name"] = "bare-7"
    del job["spec"]["template"]["spec"]["containers"][0]["env"]
    assert {(p.run, p.rank) for p in start_pods(kubectl, job)} == {
        ("k8s-bare-7", n) for n in (0, 1)
    }


def test_the_jobsets_jobs_are_accepted_and_number_their_pods_across_jobs(kubectl):
    # A stand-in for JobSet's controller, which makes one labelled Indexed Job of each replica.
    [role] = yaml.safe_load((EXAMPLES / "jobset.yaml").read_text())["spec"]["replicatedJobs"]
    pods = []
    for index in range(role["replicas"]):
        labels = {"jobset-name": "llama", "jobset-uid": "0a1b2c3d-4e", "job-index": index}
        labels |= {"replicatedjob-name": role["name"], "replicatedjob-replicas": role["replicas"]}
        spec = {**role["template"]["spec"], "completionMode": "Indexed"}
        spec["template"]["metadata"] = {
            "labels": {f"jobset.sigs.k8s.io/{key}": str(value) for key, value in labels.items()}
        }
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": f"set-{index}"}}
        pods += start_pods(kubectl, {**job, "spec": spec})
    assert {(pod.run, pod.rank, pod.world_size, pod.leader) for pod in pods} == {
        ("k8s-llama-0a1b2c3d", rank, 8, rank == 0) for rank in range(8)
    }
