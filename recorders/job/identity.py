"""Combines the configuration and what nested launchers say into one process's identity."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from recorders.job.accelerators import accelerators_per_rank
from recorders.job.launcher_env import Environ, LauncherInfo, env_str
from recorders.job.launchers import PLACEMENT_VARIABLES, STORED_VARIABLES, read_launchers
from recorders.job.model import DEFAULT_ROLE, Job
from recorders.job.run_name import name_from_command, safe_name

if TYPE_CHECKING:
    from recorders.config.schema import Config

__all__ = ["PLACEMENT_VARIABLES", "detect_role", "identify"]

_MAX_VARIABLE_LENGTH = 4096


def detect_role(environ: Environ) -> str | None:
    """Returns the role that the innermost launcher gives this process, if any does."""
    return _role(read_launchers(environ)) or None


def identify(config: Config, environ: Environ) -> Job:
    """Works out who this process is. Never raises, starts a process or uses the network.

    The rank comes from the innermost launcher and the job from the outermost. What the
    configuration states wins over both.
    """
    launches = read_launchers(environ)
    inward = launches[::-1]
    placed = next((launch for launch in inward if launch.rank is not None), LauncherInfo(""))
    rank, world_size = _rank_and_size(config, placed)
    role = config.role or _role(launches) or DEFAULT_ROLE
    host = env_str(environ, "RECORDERS_HOST") or _first(launch.host for launch in launches)
    host = host or os.uname().nodename
    name = _first(launch.run for launch in launches)
    return Job(
        run=config.run
        or (safe_name(name) if name else name_from_command(environ, world_size, host)),
        rank=rank,
        world_size=world_size,
        local_rank=_local_rank(inward, placed, rank),
        role=role,
        replica=next((launch.replica for launch in inward if launch.replica is not None), 0),
        leader=_leads(config, launches, placed, role, rank),
        host=host,
        pid=os.getpid(),
        launchers=tuple(launch.launcher for launch in launches),
        job_id=_first(launch.job_id for launch in launches),
        variables={
            name: environ[name]
            for name in STORED_VARIABLES
            if 0 < len(environ.get(name, "")) <= _MAX_VARIABLE_LENGTH
        },
        metadata={
            **{key: value for launch in launches for key, value in launch.metadata.items()},
            **config.metadata,
        },
        accelerators_per_rank=accelerators_per_rank(environ, launches, placed, world_size),
    )


def _first(values: Iterable[str]) -> str:
    return next(filter(None, values), "")


def _role(launches: list[LauncherInfo]) -> str:
    return _first(launch.role for launch in reversed(launches))


def _rank_and_size(config: Config, placed: LauncherInfo) -> tuple[int, int]:
    rank = config.rank
    if rank is None:
        rank = 0 if config.world_size == 1 else placed.rank or 0
    # A rank that overrules the launcher's is not counted in the launcher's world either.
    size = placed.world_size if rank == placed.rank else None
    return rank, config.world_size or max(size or 1, rank + 1)


def _local_rank(inward: list[LauncherInfo], placed: LauncherInfo, rank: int) -> int:
    # An outer launcher's local rank is ours only if it counts the same processes.
    known = [launch.local_rank for launch in inward if launch is placed or launch.rank == rank]
    return next((local_rank for local_rank in known if local_rank is not None), 0)


def _leads(
    config: Config, launches: list[LauncherInfo], placed: LauncherInfo, role: str, rank: int
) -> bool:
    order = config.role_order
    if role not in order:
        return rank == 0 and all(launch.first_role for launch in launches)
    if (placed.role, placed.rank) == (role, rank) and placed.role_rank is not None:
        rank = placed.role_rank
    return rank == 0 and role == order[0]
