"""Reads the variables of MPI launchers: Open MPI, Hydra (MPICH, Intel MPI), PALS and jsrun."""

from __future__ import annotations

from recorders.job.launcher_env import Environ, LauncherInfo, env_int, env_str

#: For each launcher, its variables for the rank, world size, local rank and local world size.
_VARIABLES = {
    "openmpi": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "jsrun": (
        "JSM_NAMESPACE_RANK",
        "JSM_NAMESPACE_SIZE",
        "JSM_NAMESPACE_LOCAL_RANK",
        "JSM_NAMESPACE_LOCAL_SIZE",
    ),
    "pals": ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}


def read_mpi(environ: Environ) -> LauncherInfo | None:
    """Returns what the MPI launcher says, if one started this process."""
    for launcher, names in _VARIABLES.items():
        rank, world_size, local_rank, local_world_size = (env_int(environ, name) for name in names)
        if rank is None:
            continue
        if launcher == "mpich" and "SLURM_STEP_ID" in environ and not is_hydra(environ):
            return None  # `srun --mpi=pmi2` sets PMI_RANK itself, and Slurm's variables say more.
        job = ""
        if launcher == "openmpi":
            job = env_str(environ, "PMIX_NAMESPACE").removeprefix("prterun-").replace("@", "-")
        return LauncherInfo(
            launcher,
            run=job and f"mpi-{job}",
            job_id=job and f"openmpi://{job}",
            rank=rank,
            world_size=world_size,
            local_rank=local_rank,
            local_world_size=local_world_size,
        )
    return None


def is_hydra(environ: Environ) -> bool:
    """Says whether Hydra started this process. It copies mpiexec's environment to every host."""
    return "MPI_LOCALRANKID" in environ


def may_span_hosts(environ: Environ) -> bool:
    """Says whether this is a rank of an MPI job that is not known to fit on one host."""
    mpi = read_mpi(environ)
    return mpi is not None and mpi.world_size != (mpi.local_world_size or 1)


def has_ranks_without_environment(environ: Environ) -> bool:
    """Says whether some ranks may lack the variables of the host that ran mpirun.

    Open MPI starts ranks on other hosts through ssh, with its own variables only. A run name taken
    from any other variable would then split the job in two.
    """
    return "OMPI_COMM_WORLD_RANK" in environ and may_span_hosts(environ)
