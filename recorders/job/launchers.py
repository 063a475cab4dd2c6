"""Reads each launcher's variables. Nothing here imports a framework or raises on a bad value."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from typing import Any

from recorders.job.launcher_env import Environ, LauncherInfo, env_int, env_json, env_str
from recorders.job.mpi import has_ranks_without_environment, is_hydra, may_span_hosts, read_mpi
from recorders.job.slurm.env import slurm

#: Ours, for a manifest or a hook to fill in where the launcher sets no variable. Not config keys.
PLACEMENT_VARIABLES = (
    "RECORDERS_HOST",
    "RECORDERS_JOB_COUNT",
    "RECORDERS_JOB_INDEX",
    "RECORDERS_JOB_NAME",
    "RECORDERS_JOB_UID",
    "RECORDERS_REPLICA",
    "RECORDERS_REPLICAS",
)

#: The only variables copied to the journal. CLUSTER_SPEC is not one: it holds the job's arguments.
STORED_VARIABLES = (
    *("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"),
    *("SLURM_RESTART_COUNT", "SLURM_STEP_ID", "SLURM_HET_SIZE", "SLURM_JOB_PARTITION"),
    *("SLURM_STEP_NODELIST", "SLURMD_NODENAME"),
    *("SLURM_JOB_USER", "SLURM_JOB_ACCOUNT", "SLURM_JOB_NAME"),
    *("PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX", "SKYPILOT_TASK_ID"),
    *("TRAINING_JOB_NAME", "CLOUD_ML_JOB_ID", "CLOUD_ML_TRIAL_ID"),
    *("JOB_COMPLETION_INDEX", "RECORDERS_JOB_NAME", "RECORDERS_JOB_UID", "RECORDERS_JOB_INDEX"),
    *("TORCHX_JOB_ID", "TPU_WORKER_ID", "MEGASCALE_SLICE_ID", "RAY_JOB_ID"),
    *("HYPERACTOR_EXECUTION_ID", "PMIX_NAMESPACE"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "GROUP_WORLD_SIZE"),
)

# Vertex AI's pools, by their two sets of names. The first two hold the trainers.
_VERTEX_TRAINERS = ("workerpool0", "chief", "master", "workerpool1", "worker")


def read_launchers(environ: Environ) -> list[LauncherInfo]:
    """Returns every launcher that is recognised, outermost first."""
    launches = [launch for read in _READERS if (launch := read(environ))]
    launches += filter(None, (_torch(environ, launches), _jax(environ)))
    return launches


def _pbs(environ: Environ) -> LauncherInfo | None:
    job = env_str(environ, "PBS_JOBID")
    # Slurm's plugin for former PBS users sets this variable too.
    if not job or env_str(environ, "SLURM_JOB_ID"):
        return None
    name = re.sub(r"\[([0-9]+)\]", r"_\1", job)  # An array task is 1234[5].server.
    return LauncherInfo("pbs", run=f"pbs-{name}", job_id=f"pbs://{job}")


def _lsf(environ: Environ) -> LauncherInfo | None:
    job = env_str(environ, "LSB_JOBID")
    if not job:
        return None
    if array_index := env_int(environ, "LSB_JOBINDEX"):  # It is 0 outside an array.
        job = f"{job}_{array_index}"
    return LauncherInfo("lsf", run=f"lsf-{job}", job_id=f"lsf://{job}")


def _skypilot(environ: Environ) -> LauncherInfo | None:
    task = env_str(environ, "SKYPILOT_TASK_ID")
    if not task:
        return None
    if has_ranks_without_environment(environ):
        task = ""
    node = env_int(environ, "SKYPILOT_NODE_RANK")
    nodes = env_int(environ, "SKYPILOT_NUM_NODES")
    return LauncherInfo(
        "skypilot",
        run=task,
        job_id=task and f"skypilot://{task}",
        rank=node,
        world_size=nodes,
        replica=None if may_span_hosts(environ) else node,
        host_count=nodes,
        host_accelerators=env_int(environ, "SKYPILOT_NUM_GPUS_PER_NODE"),
    )


def _sagemaker(environ: Environ) -> LauncherInfo | None:
    name = env_str(environ, "TRAINING_JOB_NAME") or _sagemaker_job_name(environ)
    host = env_str(environ, "SM_CURRENT_HOST")
    if not name and not host:
        return None
    hosts = env_json(environ, "SM_HOSTS")
    if not isinstance(hosts, list):
        hosts = []
    if may_span_hosts(environ) and len(hosts) > 1:
        host = ""  # SageMaker's mpirun gives every rank the first host's SM_* variables.
    rank = hosts.index(host) if host in hosts else None
    return LauncherInfo(
        "sagemaker",
        run=name and f"sagemaker-{name}",
        job_id=name and f"sagemaker://{name}",
        rank=rank,
        world_size=None if rank is None else len(hosts),
        replica=rank,
        host=host,
        host_count=len(hosts),
        host_accelerators=env_int(environ, "SM_NUM_GPUS"),
    )


def _sagemaker_job_name(environ: Environ) -> str:
    """Returns the name from `SM_TRAINING_ENV`, which reaches MPI ranks on every host."""
    settings = env_json(environ, "SM_TRAINING_ENV")
    name = settings.get("job_name") if isinstance(settings, dict) else None
    return name if isinstance(name, str) else ""


def _vertex(environ: Environ) -> LauncherInfo | None:
    job = env_str(environ, "CLOUD_ML_JOB_ID")
    pool, index, sizes = _vertex_task(env_json(environ, "CLUSTER_SPEC"))
    if not job and not pool:
        return None
    trains = not pool or pool in _VERTEX_TRAINERS
    pools = _VERTEX_TRAINERS if trains else (pool,)
    rank = sum(sizes.get(name, 0) for name in pools[: pools.index(pool)]) + index if pool else None
    return LauncherInfo(
        "vertex",
        # The trials of a tuning job are separate trainings.
        run=job and "-".join(filter(None, ("vertex", job, env_str(environ, "CLOUD_ML_TRIAL_ID")))),
        job_id=job and f"vertex://{job}",
        rank=rank,
        world_size=sum(sizes.get(name, 0) for name in pools),
        replica=rank,
        role="" if trains else pool,
        first_role=trains,
    )


def _vertex_task(spec: Any) -> tuple[str, int, dict[str, int]]:
    """Returns this task's pool and index, and the size of each pool."""
    try:
        sizes = {name: len(hosts) for name, hosts in spec["cluster"].items()}
        pool = spec["task"]["type"]
        index = int(spec["task"]["index"])
        if 0 <= index < sizes[pool]:
            return pool, index, sizes
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        pass
    return "", 0, {}


def _kubernetes(environ: Environ) -> LauncherInfo | None:
    index = env_int(environ, "JOB_COMPLETION_INDEX")
    name = env_str(environ, "RECORDERS_JOB_NAME")
    if index is None and not name and not env_str(environ, "KUBERNETES_SERVICE_HOST"):
        return None
    if not name and not has_ranks_without_environment(environ):
        name = _unmapped_job_name(environ, index)
    uid = env_str(environ, "RECORDERS_JOB_UID")[:8]
    # A JobSet's role is several Jobs, and each numbers its pods from 0.
    job_index = env_int(environ, "RECORDERS_JOB_INDEX")
    pods = env_int(environ, "RECORDERS_REPLICAS")
    jobs = env_int(environ, "RECORDERS_JOB_COUNT")
    if job_index is not None:
        index = job_index * (pods or 1) + (index or 0)
    size = (pods or 1) * jobs if jobs else pods
    if (node := env_int(environ, "PET_NODE_RANK")) is not None:
        index = node
        size = env_int(environ, "PET_NNODES")
    host = env_str(environ, "NODE_NAME", "K8S_NODE_NAME")
    if is_hydra(environ) and may_span_hosts(environ):
        host = ""  # It is the node of the pod that ran mpiexec.
    return LauncherInfo(
        "kubernetes",
        run=name and "-".join(filter(None, ("k8s", name, uid))),
        job_id=name and f"kubernetes://{name}",
        rank=index,
        world_size=size,
        replica=index,
        host=host,
        host_count=size,
        # NVIDIA's device plugin lists the pod's GPUs by UUID. An image's default is "all".
        host_accelerators=env_str(environ, "NVIDIA_VISIBLE_DEVICES").count("GPU-") or None,
    )


def _unmapped_job_name(environ: Environ, index: int | None) -> str:
    """Guesses the job's name from its first pod's, or else from this pod's."""
    first_pod = env_str(
        environ, "PET_MASTER_ADDR", "JAX_COORDINATOR_ADDRESS", "TPU_WORKER_HOSTNAMES"
    )
    if env_str(environ, "MEGASCALE_COORDINATOR_ADDRESS"):
        first_pod = env_str(environ, "MEGASCALE_COORDINATOR_ADDRESS")
    if found := re.match(r"([a-z][a-z0-9-]*?)(-0)+([.:,]|$)", first_pod):
        return found[1]
    pod = env_str(environ, "HOSTNAME")
    return pod.removesuffix(f"-{index}") if pod.endswith(f"-{index}") else ""


def _torchx(environ: Environ) -> LauncherInfo | None:
    handle = env_str(environ, "TORCHX_JOB_ID")
    replica = env_int(environ, "RECORDERS_REPLICA")
    if not handle and replica is None:
        return None
    app = re.sub(r"^[^/]*://[^/]*/", "", handle)
    experiment = env_str(environ, "TORCHX_TRACKING_EXPERIMENT_NAME")
    return LauncherInfo(
        "torchx",
        run=app and f"torchx-{app}",
        job_id=handle,
        rank=replica,
        world_size=env_int(environ, "RECORDERS_REPLICAS"),
        replica=replica,
        metadata={} if experiment in ("", "default-experiment") else {"experiment": experiment},
    )


def _tpu(environ: Environ) -> LauncherInfo | None:
    worker = env_int(environ, "TPU_WORKER_ID")
    hosts = env_str(environ, "TPU_WORKER_HOSTNAMES").count(",") + 1
    slices = env_int(environ, "MEGASCALE_NUM_SLICES") or 1
    if worker is None:
        return None
    rank = (env_int(environ, "MEGASCALE_SLICE_ID") or 0) * hosts + worker
    bounds = env_str(environ, "TPU_CHIPS_PER_HOST_BOUNDS")
    chips = None
    if re.fullmatch(r"[0-9]{1,2},[0-9]{1,2},[0-9]{1,2}", bounds):
        chips = math.prod(map(int, bounds.split(",")))
    return LauncherInfo(
        "tpu",
        rank=rank,
        world_size=hosts * slices,
        replica=rank,
        host_count=hosts * slices,
        host_accelerators=chips,
    )


def _ray(environ: Environ) -> LauncherInfo | None:
    # SkyPilot exports the job id of a Ray cluster that it runs for its own use.
    job = "" if "SKYPILOT_TASK_ID" in environ else env_str(environ, "RAY_JOB_ID")
    cluster = env_str(environ, "RAY_CLUSTER_NAME")
    try:
        ray = sys.modules["ray"]
        if ray.is_initialized():
            job = ray.get_runtime_context().get_job_id()
            # Every cluster numbers its jobs from 1, so only its session tells them apart.
            cluster = ray._private.worker.global_worker.node.session_name.removeprefix("session_")
    except Exception:  # Not imported, or another version's internals.
        pass
    if not job:
        return None
    return LauncherInfo("ray", run=cluster and f"ray-{cluster}-{job}", job_id=f"ray://{job}")


def _monarch(environ: Environ) -> LauncherInfo | None:
    job = env_str(environ, "HYPERACTOR_EXECUTION_ID")
    return LauncherInfo("monarch", run=f"monarch-{job}", job_id=f"monarch://{job}") if job else None


def _torch(environ: Environ, outer: list[LauncherInfo]) -> LauncherInfo | None:
    """Reads torchrun's variables, which Ray Train, Lightning and DeepSpeed also set."""
    rank = env_int(environ, "RANK")
    size = env_int(environ, "WORLD_SIZE")
    local_rank = env_int(environ, "LOCAL_RANK")
    node = env_int(environ, "GROUP_RANK", "NODE_RANK")
    if rank is None:
        rank, size = _torch_group() or (_rank_from_local(environ, outer), size)
    job = env_str(environ, "TORCHELASTIC_RUN_ID")
    if rank is None and not job:
        return None
    launcher = "torchrun" if job else "torch"
    job = "" if job.lower() == "none" else job
    role = env_str(environ, "ROLE_NAME")
    return LauncherInfo(
        launcher,
        run=job and f"torchrun-{job}",
        job_id=job and f"torchrun://{job}",
        rank=rank,
        world_size=size,
        local_rank=local_rank,
        local_world_size=env_int(environ, "LOCAL_WORLD_SIZE"),
        replica=node,
        role="" if role == "default" else role,
        role_rank=env_int(environ, "ROLE_RANK"),
    )


def _torch_group() -> tuple[int, int] | None:
    try:
        distributed = sys.modules["torch.distributed"]
        if distributed.is_initialized():
            return int(distributed.get_rank()), int(distributed.get_world_size())
    except Exception:  # Not imported, or built without it.
        pass
    return None


def _rank_from_local(environ: Environ, outer: list[LauncherInfo]) -> int | None:
    """Computes the rank of a process that was told only its local rank, as by Lightning."""
    local_rank = env_int(environ, "LOCAL_RANK")
    size = env_int(environ, "WORLD_SIZE")
    parent = next(
        (launch for launch in reversed(outer) if launch.rank is not None), LauncherInfo("")
    )
    if local_rank is None or (
        parent.local_rank == local_rank and size in (None, parent.world_size)
    ):
        return None  # At most a copy of the outer launcher's local rank.
    node = env_int(environ, "GROUP_RANK", "NODE_RANK")
    nodes = env_int(environ, "GROUP_WORLD_SIZE") or parent.world_size
    per_node = env_int(environ, "LOCAL_WORLD_SIZE") or (size and nodes and size // nodes)
    # With the size of a node unknown, ranks that skip numbers are better than ranks that collide.
    return ((parent.rank or 0) if node is None else node) * (per_node or size or 1024) + local_rank


def _jax(environ: Environ) -> LauncherInfo | None:
    # Asking jax itself would start its backend, after which it cannot be made distributed.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    rank = getattr(state, "process_id", None)
    size = getattr(state, "num_processes", None)
    if getattr(state, "client", None) is None or not isinstance(rank, int):
        rank = env_int(environ, "JAX_PROCESS_ID")
        size = env_int(environ, "JAX_NUM_PROCESSES")
    return None if rank is None else LauncherInfo("jax", rank=rank, world_size=size)


_READERS: tuple[Callable[[Environ], LauncherInfo | None], ...] = (
    slurm,
    _pbs,
    _lsf,
    _skypilot,
    _sagemaker,
    _vertex,
    _kubernetes,
    _torchx,
    _tpu,
    _ray,
    _monarch,
    read_mpi,
)
