"""Identity from launchers' variables, as the launchers set them."""

import json
import os
import re
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recorders.config.load import load_config
from recorders.config.schema import Config
from recorders.job.identity import detect_role, identify
from recorders.job.run_name import check_run_name
from recorders.job.slurm.hostlist import expand_hosts
from tests.support import ROOT, python


def who(environ, **keys):
    return identify(Config(**keys), {name: str(value) for name, value in environ.items()})


def batch(job=9, **more):
    own = {"JOB_ID": job, "CLUSTER_NAME": "hpc", "PROCID": 0, "NTASKS": 8, "LOCALID": 0, **more}
    return {"SLURMD_NODENAME": "n1", **{f"SLURM_{name}": value for name, value in own.items()}}


def srun(task, tasks=8, **more):
    return batch(**{"STEP_ID": 0, "PROCID": task, "STEP_NUM_TASKS": tasks, **more})


def torchrun(rank, size=4, per_node=2, run_id="none", **more):
    return {
        "RANK": rank,
        "WORLD_SIZE": size,
        "ROLE_RANK": rank,
        "ROLE_NAME": "default",
        "LOCAL_RANK": rank % per_node,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_RANK": rank // per_node,
        "GROUP_WORLD_SIZE": size // per_node,
        "MASTER_ADDR": "a",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": run_id,
        **more,
    }


def het(host, task, names=("learner", "actor"), hosts=("n[1-2]", "n3"), **more):
    environ = srun(task, HET_SIZE=len(names), JOB_NAME=names[-1], **more)
    for group, name in enumerate(names):
        environ[f"SLURM_JOB_NAME_HET_GROUP_{group}"] = name
        environ[f"SLURM_JOB_NODELIST_HET_GROUP_{group}"] = hosts[group]
    return {**environ, "SLURMD_NODENAME": host}


def vertex(pool, index):
    cluster = {"workerpool0": ["a"], "workerpool1": ["b", "c"], "workerpool3": ["e"]}
    spec = {"cluster": cluster, "task": {"type": pool, "index": index}, "job": "--token=hunter2"}
    return {"CLOUD_ML_JOB_ID": 77, "CLUSTER_SPEC": json.dumps(spec)}


POD = {"KUBERNETES_SERVICE_HOST": "10.0.0.1"}
JOBSET = {
    **POD,
    "RECORDERS_JOB_NAME": "llama",
    "RECORDERS_JOB_UID": "0a1b2c3d-4e",
    "RECORDERS_HOST": "g7",
    "RECORDERS_JOB_INDEX": 1,
    "RECORDERS_JOB_COUNT": 2,
    "RECORDERS_REPLICAS": 4,
    "JOB_COMPLETION_INDEX": 2,
}
KUBEFLOW = {**POD, "PET_MASTER_ADDR": "llama-node-0-0.llama", "PET_NODE_RANK": 1, "PET_NNODES": 2}
SAGEMAKER = {"TRAINING_JOB_NAME": "llama", "SM_HOSTS": '["a-1","a-2"]', "SM_CURRENT_HOST": "a-2"}
MPI = {
    "OMPI_COMM_WORLD_RANK": 3,
    "OMPI_COMM_WORLD_SIZE": 4,
    "OMPI_COMM_WORLD_LOCAL_RANK": 1,
    "OMPI_COMM_WORLD_NODE_RANK": 1,
    "PMIX_NAMESPACE": "prterun-a-41@1",
}
HYDRA = {"PMI_RANK": 3, "PMI_SIZE": 4, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}
SKYPILOT = {
    "SKYPILOT_TASK_ID": "sky-2026-12-01_llama_1",
    "SKYPILOT_NODE_RANK": 1,
    "SKYPILOT_NUM_NODES": 2,
    "RAY_JOB_ID": "02000000",
}
TPU = {
    "TPU_WORKER_ID": 1,
    "TPU_WORKER_HOSTNAMES": "llama-job-1-0.llama,llama-job-1-1.llama",
    "MEGASCALE_SLICE_ID": 1,
    "MEGASCALE_NUM_SLICES": 3,
    "MEGASCALE_COORDINATOR_ADDRESS": "llama-job-0-0.llama",
}

# name: variables, then run, rank, world size, local rank and replica
PLACES = {
    "batch script": (batch(), "slurm-hpc-9", 0, 1, 0, 0),
    "salloc shell": (srun(0, STEP_ID=4294967290), "slurm-hpc-9", 0, 1, 0, 0),
    "srun": (srun(5, LOCALID=1, NODEID=2), "slurm-hpc-9", 5, 8, 1, 2),
    "srun torchrun": ({**srun(0, 2), **torchrun(3, run_id="x")}, "slurm-hpc-9", 3, 4, 1, 1),
    "srun, local rank copied": ({**srun(5, LOCALID=1), "LOCAL_RANK": 1}, "slurm-hpc-9", 5, 8, 1, 0),
    "srun lightning": (
        {**srun(1, 2, NODEID=1), "LOCAL_RANK": 3, "WORLD_SIZE": 8},
        *("slurm-hpc-9", 7, 8, 3, 1),
    ),
    "array task": (batch(12, ARRAY_JOB_ID=9, ARRAY_TASK_ID=0), "slurm-hpc-9_0", 0, 1, 0, 0),
    "mpirun in slurm": ({**srun(0, 1), **MPI}, "slurm-hpc-9", 3, 4, 1, 0),
    "mpirun": (MPI, "mpi-a-41-1", 3, 4, 1, 0),
    "torchrun": (torchrun(2, run_id="abc"), "torchrun-abc", 2, 4, 0, 1),
    "torchx": (
        {"TORCHX_JOB_ID": "local_cwd://torchx/app-x1", **torchrun(1, run_id="y", ROLE_NAME="")},
        *("torchx-app-x1", 1, 4, 1, 0),
    ),
    "indexed job": (
        {**POD, "JOB_COMPLETION_INDEX": 3, "HOSTNAME": "my-job-3"},
        *("k8s-my-job", 3, 4, 0, 3),
    ),
    "jobset": (JOBSET, "k8s-llama-0a1b2c3d", 6, 8, 0, 6),
    "kubeflow torch": ({**KUBEFLOW, **torchrun(3)}, "k8s-llama-node", 3, 4, 1, 1),
    "kubeflow jax": (
        {**POD, "JAX_COORDINATOR_ADDRESS": "llama-node-0-0.llama:1"}
        | {"JAX_PROCESS_ID": 2, "JAX_NUM_PROCESSES": 4},
        *("k8s-llama-node", 2, 4, 0, 0),
    ),
    "tpu on gke": ({**POD, **TPU, "JOB_COMPLETION_INDEX": 1}, "k8s-llama-job", 3, 6, 0, 3),
    "ray": (
        {"RAY_JOB_ID": "02", "RAY_CLUSTER_NAME": "c", "RANK": 5, "WORLD_SIZE": 8}
        | {"LOCAL_RANK": 1, "NODE_RANK": 2},
        *("ray-c-02", 5, 8, 1, 2),
    ),
    "sagemaker": (SAGEMAKER, "sagemaker-llama", 1, 2, 0, 1),
    "sagemaker torchrun": ({**SAGEMAKER, **torchrun(3)}, "sagemaker-llama", 3, 4, 1, 1),
    "vertex": (vertex("workerpool1", 1), "vertex-77", 2, 3, 0, 2),
    "vertex trial": ({"CLOUD_ML_JOB_ID": 77, "CLOUD_ML_TRIAL_ID": 4}, "vertex-77-4", 0, 1, 0, 0),
    "mpich in pbs": ({"PBS_JOBID": "7[2].head", **HYDRA}, "pbs-7_2.head", 3, 4, 1, 0),
    "mpich in lsf": ({"LSB_JOBID": 7, "LSB_JOBINDEX": 0, **HYDRA}, "lsf-7", 3, 4, 1, 0),
    "lsf array": ({"LSB_JOBID": 7, "LSB_JOBINDEX": 2}, "lsf-7_2", 0, 1, 0, 0),
    "mpich in slurm": ({**srun(1, 2), **HYDRA}, "slurm-hpc-9", 3, 4, 1, 0),
    "srun with pmi2": (srun(5, LOCALID=1) | {"PMI_RANK": 5}, "slurm-hpc-9", 5, 8, 1, 0),
    "skypilot": (SKYPILOT, "sky-2026-12-01_llama_1", 1, 2, 0, 1),
    "monarch": ({"HYPERACTOR_EXECUTION_ID": "e1"}, "monarch-e1", 0, 1, 0, 0),
}


@pytest.mark.parametrize("case", PLACES)
def test_rank_is_the_innermost_launchers_and_the_run_the_outermosts(case):
    environ, *expected = PLACES[case]
    job = who(environ)
    assert [job.run, job.rank, job.world_size, job.local_rank, job.replica] == expected
    assert (job.role, job.leader) == ("trainer", job.rank == 0)


def gpus(count, nodes):
    return {"SLURM_GPUS_ON_NODE": count, "SLURM_STEP_NUM_NODES": nodes}


# name: variables, then accelerators for each rank
ACCELERATORS = {
    "one task holds a node": (srun(0, 1) | gpus(8, 1), 8),
    "a task for each gpu": (srun(0, 16) | gpus(8, 2), 1),
    "two tasks share a gpu": (srun(0, 4) | gpus(2, 1), 0.5),
    "srun torchrun": (srun(0, 2) | gpus(8, 2) | torchrun(0, 16, 8), 1),
    "srun torchrun on half the gpus": (srun(0, 2) | gpus(8, 2) | torchrun(0, 8, 4), 2),
    "a separate torchrun on each node": (srun(0, 4) | gpus(8, 4) | torchrun(0, 8, 8), 1),
    "tasks that copy their variables": (srun(0, 16) | gpus(8, 2) | torchrun(0, 16, 8), 1),
    "srun lightning": (srun(0, 2) | gpus(4, 2) | {"LOCAL_RANK": 1, "WORLD_SIZE": 8}, 1),
    "batch script": (batch(GPUS_ON_NODE=4), 4),
    "one training of a sweep": (batch(GPUS_ON_NODE=4) | {"CUDA_VISIBLE_DEVICES": 2}, 1),
    "batch script with mpiexec": (batch(GPUS_ON_NODE=4) | HYDRA, 2),
    "ranks on each host unknown": (batch(GPUS_ON_NODE=4) | MPI, None),
    "sagemaker mpi": (SAGEMAKER | {"SM_NUM_GPUS": 4} | MPI, 2),
    "skypilot": (SKYPILOT | {"SKYPILOT_NUM_GPUS_PER_NODE": 8}, 8),
    "pod": (JOBSET | {"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, 2),
    "pod that sees all": (JOBSET | {"NVIDIA_VISIBLE_DEVICES": "all"}, None),
    "tpu": (TPU | {"TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}, 4),
    "workstation": ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, None),
}


@pytest.mark.parametrize("case", ACCELERATORS)
def test_accelerators_are_the_hosts_over_its_ranks(case):
    environ, expected = ACCELERATORS[case]
    assert who(environ).accelerators_per_rank == expected


@pytest.mark.parametrize(("platform", "expected"), [("tpu", 4), ("cpu", None)])
def test_a_started_jax_backend_counts_the_accelerators(platform, expected, monkeypatch):
    backend = SimpleNamespace(platform=platform, local_device_count=lambda: 4)
    bridge = SimpleNamespace(_default_backend=backend)
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", bridge)
    assert who({}).accelerators_per_rank == expected


def test_a_ray_job_id_without_its_cluster_names_no_run():
    assert who({"RAY_JOB_ID": "02000000"}).run == who({}).run
    assert who(SKYPILOT).launchers == ("skypilot",)


@pytest.mark.parametrize(
    "first_host", [{**POD, "JOB_COMPLETION_INDEX": 0, "HOSTNAME": "t5-launcher-0-0"}, SKYPILOT]
)
def test_open_mpi_ranks_started_through_ssh_share_the_first_hosts_run(first_host):
    assert who(first_host | MPI).run == who(MPI).run
    one_host = MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": 4}
    assert who(first_host | one_host).run == who(first_host).run


def test_a_host_name_that_mpi_copied_to_other_hosts_is_not_used():
    forwarded = {**SAGEMAKER, "TRAINING_JOB_NAME": "", "SM_TRAINING_ENV": '{"job_name": "llama"}'}
    job = who(forwarded | MPI)
    assert (job.run, job.host) == ("sagemaker-llama", os.uname().nodename)
    assert who({**POD, "NODE_NAME": "g8", **HYDRA}).host == os.uname().nodename


def test_nested_launchers_are_listed_outermost_first():
    job = who({**srun(0), "TORCHX_JOB_ID": "slurm://torchx/9", **torchrun(0, run_id="9")})
    assert (job.launchers, job.job_id) == (("slurm", "torchx", "torchrun"), "slurm://9")


def test_the_host_is_the_machine_that_can_be_drained():
    assert [who(e).host for e in (srun(0), JOBSET, {**POD, "NODE_NAME": "g8"}, {})] == [
        *("n1", "g7", "g8", os.uname().nodename)
    ]


def test_a_lone_variable_is_enough_to_not_lead():
    assert who({"SLURM_PROCID": 0, "RANK": 3}).rank == 3
    assert who({"SLURM_PROCID": 5, "SLURM_STEP_ID": 0}).rank == 5
    assert not who({"SLURM_PROCID": 0, "LOCAL_RANK": 1}).leader
    assert not who({**srun(0, 1), "LOCAL_RANK": 1}).leader


def test_ranks_stay_unique_when_the_size_of_a_node_is_unknown():
    places = [{"NODE_RANK": n, "LOCAL_RANK": i, "WORLD_SIZE": 4} for n in (0, 1) for i in (0, 1)]
    assert len({who(environ).rank for environ in places}) == 4


def test_explicit_settings_win():
    job = who(srun(3), rank=0, run="mine", role="sweep")
    assert (job.run, job.role, job.rank, job.world_size, job.leader) == (
        "mine",
        "sweep",
        0,
        1,
        True,
    )
    assert who(srun(3), world_size=1).leader
    assert who(srun(3), rank=3).world_size == 8
    assert who(srun(3), world_size=6).world_size == 6


def test_a_requeue_keeps_the_run_and_other_jobs_do_not_share_it():
    assert who(srun(0)).run == who(srun(1, RESTART_COUNT=1, STEP_ID=4, JOB_NAME="x")).run
    parents_id = batch(1234, ARRAY_JOB_ID=1234, ARRAY_TASK_ID=1)
    assert who(parents_id).job_id == "slurm://1234_1"
    others = [batch(1235, ARRAY_JOB_ID=1234, ARRAY_TASK_ID=0), batch(1234), batch(CLUSTER_NAME="b")]
    assert len({who(environ).run for environ in [parents_id, batch(), *others]}) == 5


def test_heterogeneous_groups_are_roles_and_only_the_first_leads():
    # `srun --het-group=1` numbers its tasks from 0 again.
    jobs = [who(het(host, task)) for host, task in [("n1", 0), ("n2", 1), ("n3", 0)]]
    assert [(job.role, job.replica, job.leader) for job in jobs] == [
        *(("learner", 0, True), ("learner", 1, False), ("actor", 0, False))
    ]
    assert detect_role({k: str(v) for k, v in het("n3", 0).items()}) == "actor"
    assert who(het("n3", 0, names=("job.sh", "job.sh"))).role == "group1"


def test_torchx_components_on_slurm_are_replicas_of_roles():
    job = who(het("n2", 1, names=("a-b-0", "a-b-1", "c-0"), hosts=("n1", "n2", "n3")))
    assert (job.role, job.replica) == ("a-b", 1)


def test_groups_that_share_a_host_are_told_apart_by_their_step():
    assert who(het("n1", 0, hosts=("n[1-2]", "n1"), JOB_NODELIST="n1")).role == "actor"


def test_one_torchrun_world_over_several_groups_is_led_by_its_rank_0():
    assert who({**het("n3", 2), **torchrun(0, size=6)}).leader
    assert not who({**het("n3", 2), **torchrun(0, size=2)}).leader


def test_role_order_chooses_the_leader():
    order = ("learner", "actor")
    assert who({}, role="learner", role_order=order).leader
    assert not who({}, role="actor", role_order=order).leader
    assert who(torchrun(2, ROLE_NAME="learner", ROLE_RANK=0), role_order=order).leader
    assert not who(vertex("workerpool3", 0)).leader


def test_a_launchers_role_selects_its_overlay():
    environ = {k: str(v) for k, v in torchrun(0, ROLE_NAME="actor").items()}
    config = load_config(None, {"roles": {"actor": {"interval_seconds": 7}}}, environ)
    assert config.interval_seconds == 7


def test_config_metadata_lies_over_the_launchers():
    environ = {**batch(JOB_ACCOUNT="nlp"), "TORCHX_JOB_ID": "slurm://torchx/9"}
    job = who({**environ, "TORCHX_TRACKING_EXPERIMENT_NAME": "a"}, metadata={"experiment": "b"})
    assert job.metadata == {"slurm_account": "nlp", "experiment": "b"}


def test_without_a_job_id_the_same_command_is_the_same_run(monkeypatch):
    def run(environ, *arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        return who(environ).run

    assert run({}, "--lr=1") == run({}, "--lr=1") != run({}, "--lr=2")
    lightning = {"LOCAL_RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 4711}
    assert run(lightning, "--lr=1") == run({}, "--lr=1")

    one_node = [run(torchrun(rank, 2), f"--local-rank={rank}", "--lr=1") for rank in (0, 1)]
    assert one_node[0] == one_node[1] != run(torchrun(0, 2), "--lr=2")
    assert "none" not in one_node[0]

    two_nodes = {run(torchrun(rank), f"--node={rank // 2}") for rank in range(4)}
    assert len(two_nodes) == 1
    assert run(torchrun(0, MASTER_PORT=29501)) not in two_nodes


def test_names_that_clean_up_alike_stay_apart():
    runs = {who({"TORCHELASTIC_RUN_ID": x}).run for x in ("a/b", "a b", "a-b", "a" * 99, "a" * 98)}
    assert len(runs) == 5


def test_only_listed_variables_are_kept(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--token=hunter2"])
    secrets = {"HF_TOKEN": "hunter2", "SLURM_JWT": "hunter2", "SLURM_EXPORT_ENV": "A=hunter2"}
    for environ in ({}, srun(0), vertex("workerpool0", 0)):
        assert "hunter2" not in json.dumps(asdict(who({**environ, **secrets})))
    assert who(srun(0, RESTART_COUNT=2)).variables["SLURM_RESTART_COUNT"] == "2"


_SOURCE = "".join(path.read_text() for path in (ROOT / "recorders/job").rglob("*.py"))
_VARIABLES = sorted({*re.findall(r'"([A-Z][A-Z0-9_]{3,})"', _SOURCE), *het("n1", 0)})
_ODD = [
    "",
    " ",
    "-1",
    "0",
    "2",
    "1.5",
    "²",
    "9" * 5000,
    "../..",
    "[" * 5000,
    "n[1-",
    "\udcff",
    "[]",
]


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.sampled_from([case[0] for case in PLACES.values()] + [het("n1", 0), {}]),
    st.dictionaries(st.sampled_from(_VARIABLES), st.sampled_from(_ODD) | st.text(), max_size=30),
)
def test_malformed_variables_never_raise(sound, odd):
    job = who({**sound, **odd})
    check_run_name(job.run)
    assert re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", job.run)
    assert 0 <= job.rank < job.world_size
    json.dumps(asdict(job))


@pytest.mark.parametrize(
    "spec", ["3", '{"cluster": []}', '{"cluster": {"a": [1]}, "task": {"type": [], "index": 0}}']
)
def test_a_malformed_cluster_spec_is_ignored(spec):
    assert who({"CLOUD_ML_JOB_ID": 7, "CLUSTER_SPEC": spec}).leader


def test_a_process_group_gives_the_rank_when_no_variable_does(monkeypatch):
    group = SimpleNamespace(
        is_initialized=lambda: True, get_rank=lambda: 2, get_world_size=lambda: 3
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    assert (who({}).rank, who({}).world_size) == (2, 3)


def test_identity_imports_no_framework_and_nothing_that_runs_commands():
    result = python("""
        import os, sys
        from recorders.config.schema import Config
        from recorders.job.identity import identify
        before = set(sys.modules)
        identify(Config(), {**os.environ, "SLURM_JOB_ID": "1", "TPU_WORKER_ID": "0"})
        heavy = {"jax", "torch", "recorders.job.slurm.commands"}
        print(*set(sys.modules) - before, *heavy & before)
    """)
    assert (result.stdout.strip(), result.stderr) == ("", "")


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n[1-2],m", "n1 n2 m"),
        ("gpu-[08-10,12].a", "gpu-08.a gpu-09.a gpu-10.a gpu-12.a"),
        ("r[1-2]n[1,3]", "r1n1 r1n3 r2n1 r2n3"),
        *((bad, "") for bad in ("", "None assigned", "(null)", "n[2-1]", "n[1-", "n[1-999999999]")),
        ("n[1-999][1-999]", ""),
    ],
)
def test_host_lists(text, hosts):
    assert expand_hosts(text) == tuple(hosts.split())
