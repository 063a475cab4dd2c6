"""Reads each launcher's variables. Nothing here imports a framework or raises on a bad value."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

from recorders.job.launcher_env import Environ, LauncherInfo, decoded, number, text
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
    *("SLURM_STEP_NODELIST", "TRAINING_JOB_NAME", "CLOUD_ML_JOB_ID", "CLOUD_ML_TRIAL_ID"),
    *("JOB_COMPLETION_INDEX", "RECORDERS_JOB_NAME", "RECORDERS_JOB_UID", "RECORDERS_JOB_INDEX"),
    *("TORCHX_JOB_ID", "TPU_WORKER_ID", "MEGASCALE_SLICE_ID", "RAY_JOB_ID"),
    *("HYPERACTOR_EXECUTION_ID", "PMIX_NAMESPACE"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "GROUP_WORLD_SIZE"),
)

# Vertex AI's pools, by their two sets of names. The first two hold the trainers.
_VERTEX_TRAINERS = ("workerpool0", "chief", "master", "workerpool1", "worker")


def read_launchers(environ: Environ) -> list[LauncherInfo]:
    """Every launcher that is recognised, outermost first."""
    launches = [launch for read in _READERS if (launch := read(environ))]
    launches += filter(None, (_torch(environ, launches), _jax(environ)))
    return launches


def _sagemaker(environ: Environ) -> LauncherInfo | None:
    name, host = text(environ, "TRAINING_JOB_NAME"), text(environ, "SM_CURRENT_HOST")
    if not name and not host:
        return None
    hosts = decoded(environ, "SM_HOSTS")
    rank = hosts.index(host) if isinstance(hosts, list) and host in hosts else None
    return LauncherInfo(
        "sagemaker",
        run=name and f"sagemaker-{name}",
        job_id=name and f"sagemaker://{name}",
        rank=rank,
        world_size=None if rank is None else len(hosts),
        replica=rank,
        host=host,
    )


def _vertex(environ: Environ) -> LauncherInfo | None:
    job = text(environ, "CLOUD_ML_JOB_ID")
    pool, index, sizes = _vertex_task(decoded(environ, "CLUSTER_SPEC"))
    if not job and not pool:
        return None
    trains = not pool or pool in _VERTEX_TRAINERS
    pools = _VERTEX_TRAINERS if trains else (pool,)
    rank = sum(sizes.get(name, 0) for name in pools[: pools.index(pool)]) + index if pool else None
    return LauncherInfo(
        "vertex",
        # The trials of a tuning job are separate trainings.
        run=job and "-".join(filter(None, ("vertex", job, text(environ, "CLOUD_ML_TRIAL_ID")))),
        job_id=job and f"vertex://{job}",
        rank=rank,
        world_size=sum(sizes.get(name, 0) for name in pools),
        replica=rank,
        role="" if trains else pool,
        first_role=trains,
    )


def _vertex_task(spec: Any) -> tuple[str, int, dict[str, int]]:
    """This task's pool and index, and the size of each pool."""
    try:
        sizes = {name: len(hosts) for name, hosts in spec["cluster"].items()}
        pool, index = spec["task"]["type"], int(spec["task"]["index"])
        if 0 <= index < sizes[pool]:
            return pool, index, sizes
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        pass
    return "", 0, {}


def _kubernetes(environ: Environ) -> LauncherInfo | None:
    index = number(environ, "JOB_COMPLETION_INDEX")
    name = text(environ, "RECORDERS_JOB_NAME")
    if index is None and not name and not text(environ, "KUBERNETES_SERVICE_HOST"):
        return None
    name = name or _unmapped_job_name(environ, index)
    uid = text(environ, "RECORDERS_JOB_UID")[:8]
    # A JobSet's role is several Jobs, and each numbers its pods from 0.
    job_index = number(environ, "RECORDERS_JOB_INDEX")
    pods, jobs = number(environ, "RECORDERS_REPLICAS"), number(environ, "RECORDERS_JOB_COUNT")
    if job_index is not None:
        index = job_index * (pods or 1) + (index or 0)
    size = (pods or 1) * jobs if jobs else pods
    if (node := number(environ, "PET_NODE_RANK")) is not None:
        index, size = node, number(environ, "PET_NNODES")
    return LauncherInfo(
        "kubernetes",
        run=name and "-".join(filter(None, ("k8s", name, uid))),
        job_id=name and f"kubernetes://{name}",
        rank=index,
        world_size=size,
        replica=index,
        host=text(environ, "NODE_NAME", "K8S_NODE_NAME"),
    )


def _unmapped_job_name(environ: Environ, index: int | None) -> str:
    """The best name without the manifest's help: the first pod's, else the Indexed Job's."""
    first_pod = text(environ, "PET_MASTER_ADDR", "JAX_COORDINATOR_ADDRESS", "TPU_WORKER_HOSTNAMES")
    if text(environ, "MEGASCALE_COORDINATOR_ADDRESS"):
        first_pod = text(environ, "MEGASCALE_COORDINATOR_ADDRESS")
    if found := re.match(r"([a-z][a-z0-9-]*?)(-0)+([.:,]|$)", first_pod):
        return found[1]
    pod = text(environ, "HOSTNAME")
    return pod.removesuffix(f"-{index}") if pod.endswith(f"-{index}") else ""


def _torchx(environ: Environ) -> LauncherInfo | None:
    handle, replica = text(environ, "TORCHX_JOB_ID"), number(environ, "RECORDERS_REPLICA")
    if not handle and replica is None:
        return None
    app = re.sub(r"^[^/]*://[^/]*/", "", handle)
    experiment = text(environ, "TORCHX_TRACKING_EXPERIMENT_NAME")
    return LauncherInfo(
        "torchx",
        run=app and f"torchx-{app}",
        job_id=handle,
        rank=replica,
        world_size=number(environ, "RECORDERS_REPLICAS"),
        replica=replica,
        metadata={} if experiment in ("", "default-experiment") else {"experiment": experiment},
    )


def _tpu(environ: Environ) -> LauncherInfo | None:
    worker = number(environ, "TPU_WORKER_ID")
    hosts = text(environ, "TPU_WORKER_HOSTNAMES").count(",") + 1
    slices = number(environ, "MEGASCALE_NUM_SLICES") or 1
    if worker is None:
        return None
    rank = (number(environ, "MEGASCALE_SLICE_ID") or 0) * hosts + worker
    return LauncherInfo("tpu", rank=rank, world_size=hosts * slices, replica=rank)


def _ray(environ: Environ) -> LauncherInfo | None:
    job, cluster = text(environ, "RAY_JOB_ID"), text(environ, "RAY_CLUSTER_NAME")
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
    return LauncherInfo(
        "ray", run="-".join(filter(None, ("ray", cluster, job))), job_id=f"ray://{job}"
    )


def _monarch(environ: Environ) -> LauncherInfo | None:
    job = text(environ, "HYPERACTOR_EXECUTION_ID")
    return LauncherInfo("monarch", run=f"monarch-{job}", job_id=f"monarch://{job}") if job else None


def _mpi(environ: Environ) -> LauncherInfo | None:
    # OMPI_COMM_WORLD_NODE_RANK counts the processes of a node, so it gives no replica.
    if (rank := number(environ, "OMPI_COMM_WORLD_RANK")) is None:
        return None
    job = text(environ, "PMIX_NAMESPACE").removeprefix("prterun-").replace("@", "-")
    return LauncherInfo(
        "openmpi",
        run=job and f"mpi-{job}",
        job_id=job and f"openmpi://{job}",
        rank=rank,
        world_size=number(environ, "OMPI_COMM_WORLD_SIZE"),
        local_rank=number(environ, "OMPI_COMM_WORLD_LOCAL_RANK"),
    )


def _torch(environ: Environ, outer: list[LauncherInfo]) -> LauncherInfo | None:
    """torchrun, and all that imitates it: Ray Train, Lightning, DeepSpeed, a shell script."""
    rank, size = number(environ, "RANK"), number(environ, "WORLD_SIZE")
    local_rank, node = number(environ, "LOCAL_RANK"), number(environ, "GROUP_RANK", "NODE_RANK")
    if rank is None:
        rank, size = _torch_group() or (_rank_from_local(environ, outer), size)
    job = text(environ, "TORCHELASTIC_RUN_ID")
    if rank is None and not job:
        return None
    launcher = "torchrun" if job else "torch"
    job = "" if job.lower() == "none" else job
    role = text(environ, "ROLE_NAME")
    return LauncherInfo(
        launcher,
        run=job and f"torchrun-{job}",
        job_id=job and f"torchrun://{job}",
        rank=rank,
        world_size=size,
        local_rank=local_rank,
        replica=node,
        role="" if role == "default" else role,
        role_rank=number(environ, "ROLE_RANK"),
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
    """Lightning starts a node's processes itself, and tells them their local rank but no rank."""
    local_rank, size = number(environ, "LOCAL_RANK"), number(environ, "WORLD_SIZE")
    parent = next(
        (launch for launch in reversed(outer) if launch.rank is not None), LauncherInfo("")
    )
    if local_rank is None or (
        parent.local_rank == local_rank and size in (None, parent.world_size)
    ):
        return None  # At most a copy of the outer launcher's local rank.
    node = number(environ, "GROUP_RANK", "NODE_RANK")
    nodes = number(environ, "GROUP_WORLD_SIZE") or parent.world_size
    per_node = number(environ, "LOCAL_WORLD_SIZE") or (size and nodes and size // nodes)
    # With the size of a node unknown, ranks that skip numbers are better than ranks that collide.
    return ((parent.rank or 0) if node is None else node) * (per_node or size or 1024) + local_rank


def _jax(environ: Environ) -> LauncherInfo | None:
    # Asking jax itself would start its backend, after which it cannot be made distributed.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    rank, size = getattr(state, "process_id", None), getattr(state, "num_processes", None)
    if getattr(state, "client", None) is None or not isinstance(rank, int):
        rank, size = number(environ, "JAX_PROCESS_ID"), number(environ, "JAX_NUM_PROCESSES")
    return None if rank is None else LauncherInfo("jax", rank=rank, world_size=size)


_READERS: tuple[Callable[[Environ], LauncherInfo | None], ...] = (
    slurm,
    _sagemaker,
    _vertex,
    _kubernetes,
    _torchx,
    _tpu,
    _ray,
    _monarch,
    _mpi,
)
