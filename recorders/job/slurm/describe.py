"""Describes a Slurm job: its state, and each role's hosts and resources."""

from __future__ import annotations

import contextlib
from dataclasses import asdict, dataclass
from typing import Any

from recorders.job.slurm.commands import Address, SlurmTimeoutError, ask
from recorders.job.slurm.env import component_roles
from recorders.job.slurm.parse import Record, SlurmError

__all__ = ["Description", "Replica", "Role", "describe"]


@dataclass(frozen=True)
class Replica:
    """One host of a role. A resource is None where Slurm does not say."""

    id: int
    hostname: str
    state: str
    cpus: int | None
    #: In MiB, as Slurm counts it.
    memory_mb: int | None
    gpus: int | None


@dataclass(frozen=True)
class Role:
    """A plain job, an array task, or the components of a heterogeneous job that share a role."""

    name: str
    #: Slurm's name for it, such as `1234_5` or `1234+1`.
    job_id: str
    state: str
    #: The batch script, never with its arguments.
    entrypoint: str | None
    #: The container, or else the working directory.
    image: str | None
    #: Empty until hosts are allocated.
    replicas: tuple[Replica, ...]


@dataclass(frozen=True)
class Description:
    """What Slurm says about a job now."""

    job_id: str
    #: Slurm's word, such as `PENDING`, `RUNNING` or `TIMEOUT`; `UNKNOWN` for one that is new to us.
    state: str
    #: Why it is in that state, such as `Resources`, or "".
    reason: str
    roles: tuple[Role, ...]

    def to_dict(self) -> dict[str, Any]:
        """The object that `recorders describe --json` prints."""
        roles = [{**asdict(r), "replicas": list(map(asdict, r.replicas))} for r in self.roles]
        return {"job_id": self.job_id, "state": self.state, "reason": self.reason, "roles": roles}


def describe(job: str, *, timeout_seconds: float = 15.0) -> Description:
    """Describes `slurm://1234`, `slurm://1234_5`, `slurm://1234_*` or `slurm://1234+1`.

    Asks `squeue`, then `sacct`, each for at most `timeout_seconds`. It loads the controller, so do
    not call it from every rank.

    Raises:
        RecordersError: The id is malformed or unknown, or Slurm is missing or does not answer.
    """
    address = Address.parse(job)
    return description(address, _find(address, timeout_seconds))


def description(address: Address, records: list[Record]) -> Description:
    """Arranges a job's records, of which there is at least one. Pure."""
    # A requeued job, or an id used again, has several: the last one holds.
    latest = {_name(record): record for record in records}
    parts = sorted(latest.values(), key=_order)
    names: list[tuple[str, int | None]] = [(part.name, None) for part in parts]
    heterogeneous = parts[0].het_job_id is not None and len(parts) > 1
    if heterogeneous:
        names = component_roles([part.name for part in parts])
    groups: dict[str, list[tuple[str, int | None, Record]]] = {}
    for (name, replica), part in zip(names, parts, strict=True):
        groups.setdefault(name if heterogeneous else _name(part), []).append((name, replica, part))
    telling = _most_telling(parts)
    if address.task is not None or heterogeneous:
        job_id = str(address)
    else:
        job_id = _name(parts[0]) if len(parts) == 1 else f"{address.job_id}_*"
    return Description(job_id, telling.state, telling.reason, tuple(map(_role, groups.values())))


def _find(address: Address, timeout_seconds: float) -> list[Record]:
    records: list[Record] = []
    problems = []
    for command in ("squeue", "sacct"):
        try:
            records = ask(command, address, timeout_seconds)
        except SlurmTimeoutError as error:
            raise SlurmError(
                f"Cannot describe Slurm job {address}: {error}. "
                "Check the cluster with `scontrol ping`, or allow more time."
            ) from None
        except SlurmError as error:
            problems.append(str(error))
            continue
        if records:
            break
        problems.append(f"{command} does not know it")
    if not records:
        fix = (
            "Run this where Slurm's commands are installed, such as on a login node."
            if all(problem.endswith("on PATH") for problem in problems)
            else "Check the id and the cluster. Only sacct remembers a job that ended a while ago."
        )
        raise SlurmError(f"Cannot describe Slurm job {address}: {'; '.join(problems)}. {fix}")
    if address.whole_array and command == "squeue":
        # The controller forgets a task minutes after it ends.
        with contextlib.suppress(SlurmError):
            ended = ask("sacct", address, timeout_seconds)
            return [record for record in ended if record.array_task_id is not None] + records
    return records


def _name(record: Record) -> str:
    if record.het_job_id:
        return f"{record.het_job_id}+{record.het_offset or 0}"
    if record.array_job_id and record.array_task_id is None:
        return f"{record.array_job_id}_[{record.array_tasks}]"
    if record.array_job_id:
        return f"{record.array_job_id}_{record.array_task_id}"
    return str(record.job_id)


def _order(record: Record) -> tuple[int, bool, int]:
    return record.het_offset or 0, record.array_task_id is None, record.array_task_id or 0


def _most_telling(parts: list[Record]) -> Record:
    """The part whose state stands for all: one that runs, waits or went wrong, in that order."""
    order = {"RUNNING": 0, "PENDING": 1, "CANCELLED": 3, "COMPLETED": 4}
    return min(parts, key=lambda part: order.get(part.state, 2))


def _role(group: list[tuple[str, int | None, Record]]) -> Role:
    name, _, first = group[0]
    hosts = [
        (index, part.state, node)
        for _, replica, part in group
        for index, node in enumerate(part.nodes(), replica or 0)
    ]
    # The numbers in components' names run into each other if one of them has several hosts.
    named = len({index for index, _, _ in hosts}) == len(hosts)
    replicas = tuple(
        Replica(index if named else place, n.hostname, state, n.cpus, n.memory_mb, n.gpus)
        for place, (index, state, n) in enumerate(hosts)
    )
    state = _most_telling([part for _, _, part in group]).state
    return Role(name, _name(first), state, first.entrypoint, first.image, replicas)
