"""Against a real three-node Slurm with accounting, started by tools/local-slurm.sh."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import recorders
from recorders import Event
from tests.support import ROOT, eventually

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "tools/local-slurm.sh"
PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "sbatch", "munged", "mariadbd", "ip")

TRAIN = """
import os, pathlib, time
from recorders import Event, measurement

if os.uname().nodename == os.environ.get("STUCK_HOST"):
    time.sleep(600)
with measurement.initialize(stall_after_seconds=600) as current:
    job = current.job
    for step in range(int(os.environ.get("STEPS", 10**5))):
        measurement.record(Event.START_STEP, step)
        time.sleep(0.05)
        if step == 2:
            pathlib.Path(f"up-{job.role}-{job.rank}").touch()
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *command, check=True):
        result = subprocess.run(
            ["bash", SCRIPT, "exec", self.folder, *map(str, command)],
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip() if check else result

    def submit(self, *arguments):
        return self("sbatch", "--parsable", *arguments)

    def states(self, job):
        return set(self("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").split())

    def wait(self, job, state):
        eventually(lambda: self.states(job) == {state}, 240)

    def describe(self, job):
        return json.loads(self("recorders", "describe", f"slurm://{job}", "--json"))

    def report(self, job):
        return json.loads(self("recorders", "report", f"runs/slurm-local-{job}", "--json"))

    def restart_now(self, job, *settings):
        self.wait(job, "PENDING")
        self("scontrol", "update", f"JobId={job}", *settings, "StartTime=now")


@pytest.fixture(scope="module")
def cluster():
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=path)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("a local Slurm needs root and namespaces")
    started = subprocess.run(
        ["bash", SCRIPT, "start"],
        env={**os.environ, "LOCAL_SLURM_ACCOUNTING": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    yield Cluster(started.stdout.strip())
    subprocess.run(["bash", SCRIPT, "stop", started.stdout.strip()], check=True)


@pytest.fixture
def slurm(cluster):
    Path("train.py").write_text(TRAIN)
    Path("my job.sh").write_text("#!/bin/sh\nsleep 600\n")
    yield cluster
    cluster("scancel", "--user=root")
    eventually(lambda: not cluster("squeue", "-h"))


def hosts(role):
    return [(r["hostname"], r["cpus"], r["memory_mb"], r["gpus"]) for r in role["replicas"]]


def processes(job):
    """Each process that recorded a step."""
    entries = recorders.read_entries(f"runs/slurm-local-{job}")
    return list({j.pid: j for j, entry in entries if entry.event is Event.START_STEP}.values())


def running(count):
    eventually(lambda: len(list(Path().glob("up-*"))) == count, 120)
    for path in Path().glob("up-*"):
        path.unlink()


def test_a_plain_job_is_described_beside_others_and_after_slurmctld_forgets_it(slurm):
    other = slurm.submit("-w", "n3", "-J", "other", "my job.sh")
    size = ("-w", "n[1-2]", "-n3", "-c2", "--mem=300", "--gres=gpu:1")
    job = slurm.submit(*size, "my job.sh", "--token=hunter2")
    held = slurm.submit("--hold", "my job.sh")
    slurm.wait(f"{job},{other}", "RUNNING")

    found = slurm.describe(job)
    [role] = found["roles"]
    assert (found["job_id"], found["state"], role["name"]) == (job, "RUNNING", "my job.sh")
    assert (role["entrypoint"], role["image"]) == (os.path.abspath("my job.sh"), os.getcwd())
    assert hosts(role) == [("n1", 4, 300, 1), ("n2", 2, 300, 1)]
    assert "hunter2" not in json.dumps(found) + slurm("recorders", "describe", job)

    pending = slurm.describe(held)
    assert (pending["state"], pending["reason"][:7]) == ("PENDING", "JobHeld")
    assert hosts(pending["roles"][0]) == []
    unknown = slurm("recorders", "describe", "slurm://99999", check=False)
    assert unknown.returncode == 2
    assert "squeue does not know it; sacct does not know it" in unknown.stderr

    slurm("scancel", job)
    configuration = Path(slurm.folder, "slurm.conf")
    original = configuration.read_text()
    eventually(lambda: "CANCELLED" in slurm("sacct", "-Xn", "-j", job))
    try:
        configuration.write_text(original + "MinJobAge=2\n")
        slurm("scontrol", "reconfigure")
        eventually(lambda: job not in slurm("squeue", "-h", "-t", "all", "-o", "%i").split(), 120)
    finally:
        configuration.write_text(original)
        slurm("scontrol", "reconfigure")
    ended = slurm.describe(job)
    assert (ended["state"], hosts(ended["roles"][0])) == ("CANCELLED", hosts(role))


def test_array_tasks_are_separate_jobs_and_runs(slurm):
    slurm.submit("my job.sh")
    array = slurm.submit("--array=0-2", "--hold", "-J", "sweep", "--wrap", "python train.py")
    assert slurm.describe(array)["state"] == slurm.describe(f"{array}_1")["state"] == "PENDING"
    slurm("scontrol", "release", array)
    eventually(lambda: len(list(Path().glob("runs/*/*"))) >= 3 and len(os.listdir("runs")) == 3)

    placed = slurm("squeue", "-h", "-j", array, "-o", "%i %A %N").splitlines()
    assert len(placed) == 3
    for task, own_id, host in map(str.split, placed):
        for name in (task, own_id):
            found = slurm.describe(name)
            assert (found["job_id"], found["state"]) == (task, "RUNNING")
            assert [hosts(role) for role in found["roles"]] == [[(host, 1, 100, 0)]]
        [process] = eventually(lambda task=task: processes(task))
        assert (process.host, process.leader, process.world_size) == (host, True, 1)
    assert len(slurm.describe(f"{array}_*")["roles"]) == 3


@pytest.mark.parametrize(
    ("launch", "actor_ranks"),
    [
        ("srun python train.py : python train.py", (2, 3)),
        ("srun --het-group=1 python train.py & srun --het-group=0 python train.py; wait", (0, 1)),
    ],
)
def test_a_heterogeneous_job_has_a_role_for_each_component(slurm, launch, actor_ranks):
    slurm.submit("my job.sh")
    Path("het.sh").write_text(
        "#!/bin/bash\n#SBATCH -J learner -w n[1-2] -n2 --mem=300\n#SBATCH hetjob\n"
        f"#SBATCH -J actor -w n3 -n2 --mem=200 --gres=gpu:2\n{launch}\n"
    )
    job = slurm.submit("het.sh")
    running(4)
    assert [(role["name"], hosts(role)) for role in slurm.describe(job)["roles"]] == [
        ("learner", [("n1", 1, 300, 0), ("n2", 1, 300, 0)]),
        ("actor", [("n3", 2, 200, 2)]),
    ]
    assert [role["name"] for role in slurm.describe(f"{job}+1")["roles"]] == ["actor"]
    eventually(lambda: len(processes(job)) == 4)
    assert {(p.role, p.rank, p.host, p.leader) for p in processes(job)} == {
        *(("learner", 0, "n1", True), ("learner", 1, "n2", False)),
        *(("actor", rank, "n3", False) for rank in actor_ranks),
    }
    assert slurm.report(job)["findings"] == []


def test_a_requeued_srun_torchrun_is_one_run_with_two_attempts(slurm, monkeypatch):
    pytest.importorskip("torch")
    shutil.copytree(ROOT / "examples/slurm", ".", dirs_exist_ok=True)
    monkeypatch.setenv("WORKERS_PER_NODE", "1")
    job = slurm.submit("-w", "n[1-2]", "train.sbatch", "--steps=100000000")
    checkpoint = Path(f"slurm-local-{job}.pt")
    eventually(checkpoint.exists, 240)
    slurm("scontrol", "requeue", job)
    slurm.wait(job, "PENDING")
    saved = checkpoint.stat().st_mtime_ns
    slurm.restart_now(job, "ReqNodeList=n[2-3]")
    eventually(lambda: checkpoint.stat().st_mtime_ns > saved, 240)
    slurm("scancel", job)
    slurm.wait(job, "CANCELLED")

    assert os.listdir("runs") == [f"slurm-local-{job}"]
    first, second = slurm.report(job)["attempts"]
    assert first["first_step"] == 0
    assert 100 <= second["first_step"] <= first["last_step"] + 1
    assert {
        (p.variables.get("SLURM_RESTART_COUNT"), p.rank, p.world_size, p.host, p.launchers)
        for p in processes(job)
    } == {
        (restart, rank, 2, host, ("slurm", "torchrun"))
        for restart, rank, host in [
            (None, 0, "n1"),
            (None, 1, "n2"),
            ("1", 0, "n2"),
            ("1", 1, "n3"),
        ]
    }


def test_the_report_says_what_ended_each_attempt(slurm):
    job = slurm.submit("-w", "n1", "--requeue", "--wrap", "srun python train.py")
    running(1)
    slurm.submit("-p", "urgent", "-w", "n1", "--exclusive", "--wrap", "true")
    slurm.restart_now(job, "ReqNodeList=n2")
    running(1)
    slurm("scontrol", "update", "NodeName=n2", "State=down", "Reason=test")
    eventually(lambda: "NODE_FAIL" in slurm("sacct", "-DXn", "-j", job))
    slurm("scontrol", "update", "NodeName=n2", "State=resume", check=False)  # It may be back.
    slurm.restart_now(job, "ReqNodeList=n3")
    running(1)
    slurm("scancel", job)
    slurm.wait(job, "CANCELLED")

    attempts = slurm.report(job)["attempts"]
    assert [attempt["reason"] for attempt in attempts] == ["preempted", "node failure", None]
    script = f"""
from recorders import Job
from recorders.job.slurm.lookup import queue_period
job = Job("r", host="n3", job_id="slurm://{job}", variables={{"SLURM_RESTART_COUNT": "2"}})
print(*queue_period(job, {attempts[2]["start"]}, {attempts[2]["end"]}))
"""
    eligible, started = map(float, slurm(sys.executable, "-c", script).split())
    assert attempts[1]["start"] - 1 <= eligible <= started <= attempts[2]["start"]


def test_the_report_names_a_host_that_never_reported(slurm, monkeypatch):
    monkeypatch.setenv("STUCK_HOST", "n2")
    job = slurm.submit("-N3", "--wrap", "srun python train.py")
    running(2)
    slurm("scancel", job)
    slurm.wait(job, "CANCELLED")
    assert "Never reported: rank 1 and host n2." in slurm.report(job)["warnings"]


def test_torchx_carries_metadata_and_overlays_through_slurm(slurm, monkeypatch):
    pytest.importorskip("torchx")
    monkeypatch.setenv("STEPS", "3")
    metadata = {"stack": "a,b 'c' \"d\" $$HOME $(id) 100%", "team": ["x", "y"]}
    submit = f"""
from torchx.runner import get_runner
from torchx.specs import AppDef, Resource, Role
from trainer_hooks.torchx import instrument

roles = [
    Role(name, ".", entrypoint="python", args=["train.py"], num_replicas=replicas,
         resource=Resource(cpu=4, gpu=0, memMB=100),
         metadata={{"recorders": {{"metadata": {{"part": name, "job": "${{app_id}}"}}}}}})
    for name, replicas in [("learner", 1), ("actor", 2)]
]
print(get_runner().run(instrument(AppDef("ppo", roles, metadata={metadata!r})), "slurm"))
"""
    handle = slurm(sys.executable, "-c", submit)
    job = handle.rpartition("/")[2]
    slurm.wait(job, "COMPLETED")
    found = json.loads(slurm("recorders", "describe", handle, "--json"))
    placed = {(r["name"], x["id"], x["hostname"]) for r in found["roles"] for x in r["replicas"]}
    assert {(p.role, p.rank, p.host) for p in processes(job)} == placed
    assert len(placed) == 3
    for process in processes(job):
        expected = {**metadata, "part": process.role, "job": job}
        assert {key: process.metadata[key] for key in expected} == expected
        assert process.leader == (process.role == "learner")


ECC_ON_N2 = """
import os, runpy, torch

step = torch.optim.SGD.step

def faulty(self):
    self.steps = getattr(self, "steps", 0) + 1
    if os.uname().nodename == "n2" and self.steps == 150:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    step(self)

torch.optim.SGD.step = faulty
runpy.run_path("train.py")
"""
BUG = """
import os, pathlib, time
from recorders import Event, measurement

with measurement.initialize() as current:
    for step in range(5):
        measurement.record(Event.START_STEP, step)
    up = pathlib.Path("up-" + os.environ["SLURM_JOB_ID"])
    if current.job.rank == 0:
        up.touch()
        time.sleep(600)
    while not up.exists():
        time.sleep(0.05)
    {}["label"]
"""


def run_recipe(slurm, *command):
    """Returns each job's nodes and state, the run's directory and the logs, once all have ended."""
    shutil.copytree(ROOT / "examples/slurm", ".", dirs_exist_ok=True)
    first = slurm.submit("-w", "n[1-2]", "restart.sbatch", *command)
    eventually(lambda: not slurm("squeue", "-h"), 600)
    rows = slurm("squeue", "-h", "-t", "all", "-S", "i", "-o", "%A %N %T").splitlines()
    jobs = [tuple(row.split()[1:]) for row in rows if int(row.split()[0]) >= int(first)]
    logs = "".join(path.read_text() for path in Path().glob("slurm-*.out"))
    return jobs, f"runs/train-{first}", logs


def test_the_recipe_excludes_a_node_with_ecc_errors_and_the_job_finishes_elsewhere(slurm):
    pytest.importorskip("torch")
    Path("faulty.py").write_text(ECC_ON_N2)
    jobs, run_dir, logs = run_recipe(slurm, "torchrun", "faulty.py", "--steps=200")
    assert jobs == [("n[1-2]", "FAILED"), ("n[1,3]", "COMPLETED")], logs
    assert "Exclude: n2" in logs
    summary = json.loads(slurm("recorders", "report", run_dir, "--json"))
    steps = [(attempt["first_step"], attempt["outcome"]) for attempt in summary["attempts"]]
    assert steps == [(0, "failed"), (100, "completed")]
    assert [(i["host"], i["root_cause"]) for i in summary["incidents"]] == [("n2", "gpu_hardware")]


def test_the_recipe_stops_a_job_with_a_bug_and_excludes_no_node(slurm):
    Path("bug.py").write_text(BUG)
    jobs, run_dir, logs = run_recipe(slurm, "python", "bug.py")
    assert [state for _, state in jobs] == ["FAILED"] * 3, logs
    assert "a restart will not help" in logs and "Exclude:" not in logs
    result = slurm("recorders", "verdict", run_dir, "--json", check=False)
    assert (result.returncode, json.loads(result.stdout)["root_cause"]) == (3, "user_code")
