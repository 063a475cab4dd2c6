"""A process's place in a Slurm job, from its variables alone."""

from __future__ import annotations

import re

from recorders.job.launcher_env import Environ, LauncherInfo, env_int, env_str
from recorders.job.slurm.hostlist import expand_hosts

_MAX_GROUPS = 128  # Slurm's own limit on the components of a job.


def slurm(environ: Environ) -> LauncherInfo | None:
    """Reads a batch script's or a task's variables."""
    job = _job(environ)
    # A batch script is told PROCID=0 of NTASKS although it is alone, and so is the shell of
    # salloc, whose step id is too large for `env_int`.
    in_step = env_int(environ, "SLURM_STEP_ID", "SLURM_STEPID") is not None
    if not job and not in_step:
        return None
    account = env_str(environ, "SLURM_JOB_ACCOUNT")
    launch = LauncherInfo(
        "slurm",
        run=job and "-".join(filter(None, ("slurm", env_str(environ, "SLURM_CLUSTER_NAME"), job))),
        job_id=job and f"slurm://{job}",
        host=env_str(environ, "SLURMD_NODENAME"),
        host_accelerators=env_int(environ, "SLURM_GPUS_ON_NODE"),
        metadata={"slurm_account": account} if account else {},
    )
    if in_step:
        launch = launch._replace(
            rank=env_int(environ, "SLURM_PROCID"),
            world_size=env_int(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
            local_rank=env_int(environ, "SLURM_LOCALID"),
            replica=env_int(environ, "SLURM_NODEID"),
            host_count=env_int(environ, "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES"),
        )
    return _in_group(launch, environ)


def component_roles(names: list[str]) -> list[tuple[str, int | None]]:
    """Returns the role of each component of a heterogeneous job, and any replica number."""
    parts = [re.fullmatch(r"(.+)-([0-9]{1,9})", name) for name in names]
    if len(set(names)) < len(names) or not all(names):
        return [(f"group{group}", None) for group in range(len(names))]
    # TorchX makes a component of each replica, named ROLE-REPLICA and counted from 0.
    if all(part and f"{part[1]}-0" in names for part in parts):
        return [(part[1], int(part[2])) for part in parts if part]
    return [(name, None) for name in names]


def _job(environ: Environ) -> str:
    array = env_int(environ, "SLURM_ARRAY_JOB_ID")
    task = env_int(environ, "SLURM_ARRAY_TASK_ID")
    if array is not None and task is not None:
        return f"{array}_{task}"
    for name in ("SLURM_JOB_ID_HET_GROUP_0", "SLURM_JOB_ID", "SLURM_JOBID"):
        # Federations use all 32 bits of an id.
        if re.fullmatch(r"[0-9]{1,10}", job := env_str(environ, name)):
            return job
    return ""


def _in_group(launch: LauncherInfo, environ: Environ) -> LauncherInfo:
    """Adds the role that a heterogeneous job gives. `SLURM_JOB_NAME` is wrong in its steps."""
    groups = range(min(env_int(environ, "SLURM_HET_SIZE") or 0, _MAX_GROUPS))
    hosts = [expand_hosts(env_str(environ, f"SLURM_JOB_NODELIST_HET_GROUP_{n}")) for n in groups]
    here = [group for group in groups if launch.host in hosts[group]]
    if len(groups) < 2 or not here:
        return launch
    group = max(here, key=lambda group: _matching_variables(environ, group))
    roles = component_roles([env_str(environ, f"SLURM_JOB_NAME_HET_GROUP_{n}") for n in groups])
    role, replica = roles[group]
    # One torchrun world may span the groups, with its rank 0 in any of them.
    role_nodes = sum(len(hosts[n]) for n in groups if roles[n][0] == role)
    spans = (env_int(environ, "GROUP_WORLD_SIZE") or 0) > role_nodes
    return launch._replace(
        role=role,
        replica=hosts[group].index(launch.host) if replica is None else replica,
        first_role=spans or role == roles[0][0],
    )


def _matching_variables(environ: Environ, group: int) -> int:
    """Counts the step's variables that equal the group's, to tell apart groups on one host."""
    names = ("SLURM_JOB_NODELIST", "SLURM_NTASKS", "SLURM_JOB_CPUS_PER_NODE")
    return sum(
        env_str(environ, name) == env_str(environ, f"{name}_HET_GROUP_{group}") for name in names
    )
