"""The identity of one process of a job."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_ROLE = "trainer"


@dataclass(frozen=True)
class Job:
    """One process's place in a job. `(role, rank)` names it across restarts.

    Every field is stored in the journal's header, so all are JSON values and none is a secret.
    """

    #: The same on all ranks and attempts.
    run: str
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    role: str = DEFAULT_ROLE
    #: The index of this process's node or pod within its role.
    replica: int = 0
    #: True for rank 0 of the first role, which owns the run's goodput.
    leader: bool = True
    host: str = ""
    pid: int = 0
    #: The launchers that were recognised, outermost first, such as `("slurm", "torchrun")`.
    launchers: tuple[str, ...] = ()
    #: The outermost launcher's address for the job, such as `slurm://1234_1`, or "".
    job_id: str = ""
    #: The launcher's variables, from a fixed list of harmless ones.
    variables: Mapping[str, str] = field(default_factory=dict)
    #: Free-form facts about the job: training stack, team, model.
    metadata: Mapping[str, Any] = field(default_factory=dict)
    #: The accelerators that the launcher gave this host, over the ranks on it. None if it does not
    #: say. The config key of the same name wins over it.
    accelerators_per_rank: float | None = None
