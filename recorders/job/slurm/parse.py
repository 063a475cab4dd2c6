"""Reads the JSON of `squeue` and `sacct`. Pure; layouts are told apart by shape, not by version."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from recorders._text import printable
from recorders.errors import RecordersError
from recorders.job.slurm.hostlist import expand_hosts

#: How Slurm says that it has no such job, which is an answer and no failure.
UNKNOWN_JOB = r"(?i)invalid job id|nothing found"
#: States in which the job has not ended, so that its end time is only a forecast.
_ACTIVE_STATES = (
    *("CONFIGURING", "PENDING", "POWER_UP_NODE", "REQUEUE_FED", "REQUEUE_HOLD", "RESIZING"),
    *("RESV_DEL_HOLD", "RUNNING", "SIGNALING", "STOPPED", "SUSPENDED"),
)
_STATES = (
    *_ACTIVE_STATES,
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REQUEUED", "REVOKED", "SPECIAL_EXIT", "STAGE_OUT", "TIMEOUT"),
)
_BARE_FLAGS = ("REQUEUED", "RESIZING", "REVOKED")
_NO_VALUE = 0xFFFFFFFE  # Slurm's own mark for "unset", which some versions let through.
_MEBIBYTES = {"K": 1 / 1024, "M": 1, "": 1, "G": 1024, "T": 1024**2, "P": 1024**3}
_SCRIPT = re.compile(r"[^-=][^=]*\.(sh|bash|sbatch|slurm|py)")


class SlurmError(RecordersError):
    """Slurm is missing, does not answer, or does not know the job."""


@dataclass(frozen=True)
class Node:
    """What one host gave to a job. None: Slurm does not say."""

    hostname: str
    cpus: int | None
    memory_mb: int | None
    gpus: int | None


@dataclass(frozen=True)
class Record:
    """One plain job, array task or heterogeneous component; `sacct` has one for each requeue."""

    job_id: int
    name: str
    state: str
    reason: str
    cluster: str
    #: The script, without its arguments, which may hold secrets.
    entrypoint: str | None
    image: str | None
    array_job_id: int | None
    array_task_id: int | None
    #: The tasks that still share this record because they have not started, such as `1-3%1`.
    array_tasks: str
    het_job_id: int | None
    het_offset: int | None
    #: Epoch seconds; None until it has happened.
    start: int | None
    end: int | None
    #: When it became eligible to start, in epoch seconds. None if that or `start` is not known.
    eligible: int | None
    #: Only `squeue` says.
    restarts: int | None
    #: When each step that ran out of memory ended. Only `sacct` says.
    out_of_memory: tuple[int, ...]
    host_list: str
    allocation: tuple[Node, ...]
    #: The job's totals, and those of its first host, where there is no `allocation`.
    totals: Node
    first_host: Node | None

    def nodes(self) -> tuple[Node, ...]:
        """The job's hosts. Expanded on demand: a short list can stand for very many."""
        if self.allocation or self.state == "PENDING":
            return self.allocation
        hosts = expand_hosts(self.host_list)
        shares = [
            _shares(getattr(self.totals, key), getattr(self.first_host, key, None), len(hosts))
            for key in ("cpus", "memory_mb", "gpus")
        ]
        return tuple(Node(*values) for values in zip(hosts, *shares, strict=True))


def parse_jobs(data: bytes) -> list[Record]:
    """Every job in the output of `squeue --json` or `sacct --json`, 22.05 and later.

    Raises:
        SlurmError: It is not such output, or has only an error. The message quotes no job.
    """
    try:
        # Plugins may print notices first, and job names may be in any encoding.
        text = data.decode(errors="replace")
        answer = json.JSONDecoder(strict=False).raw_decode(text, max(text.find("{"), 0))[0]
    except (RecursionError, ValueError):
        answer = None
    jobs = answer.get("jobs") if isinstance(answer, dict) else None
    for error in [] if jobs else _list(answer, "errors"):
        cause = _text(error, "error", "description")
        if cause and not re.search(UNKNOWN_JOB, f"{cause} {_text(error, 'description')}"):
            raise SlurmError(printable(cause[:200]))
    if not isinstance(jobs, list):
        raise SlurmError("its output is not Slurm's JSON. Slurm 22.05 or later is needed")
    return [_record(job, job_id) for job in jobs if (job_id := _number(job, "job_id"))]


def _record(job: Any, job_id: int) -> Record:
    state = _state(job, "job_state", "state.current", "state")
    reason = _text(job, "state_reason", "state.reason")
    folder = _text(job, "current_working_directory", "working_directory")
    steps = _list(job, "steps")
    batch = next((step for step in steps if _text(step, "step.name") == "batch"), None)
    totals = _totals(job)
    start = _number(job, "start_time", "time.start")
    end = _number(job, "end_time", "time.end")
    eligible = _number(job, "eligible_time", "time.eligible") if start else None
    if not start and _text(job, "nodes") not in ("", "None assigned"):
        # Accounting can miss the start of an allocation that is requeued at once.
        start = _number(job, "time.eligible") or _number(job, "time.submission")
    return Record(
        job_id=job_id,
        name=_text(job, "name"),
        state=state,
        reason="" if reason == "None" else reason,
        cluster=_text(job, "cluster"),
        entrypoint=_entrypoint(job, folder),
        image=_text(job, "container") or folder or None,
        array_job_id=_number(job, "array_job_id", "array.job_id") or None,
        array_task_id=_number(job, "array_task_id", "array.task_id"),
        array_tasks=_text(job, "array_task_string", "array.task"),
        het_job_id=_number(job, "het_job_id", "het.job_id") or None,
        het_offset=_number(job, "het_job_offset", "het.job_offset"),
        start=None if state == "PENDING" else start or None,
        end=None if state in _ACTIVE_STATES else end or None,
        eligible=eligible or None,
        restarts=_number(job, "restart_cnt") if "job_state" in job else None,
        out_of_memory=tuple(
            _number(step, "time.end") or 0
            for step in steps
            if _state(step, "state") == "OUT_OF_MEMORY"
        ),
        host_list=_text(job, "nodes", "job_resources.nodes", "job_resources.nodes.list"),
        allocation=_allocation(job, totals),
        totals=totals,
        first_host=None if batch is None else _totals(batch),
    )


def _get(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(value: Any, *paths: str) -> str:
    found = (_get(value, path) for path in paths)
    return next((text for text in found if isinstance(text, str) and text), "")


def _list(value: Any, path: str) -> list[Any]:
    found = _get(value, path)
    return found if isinstance(found, list) else []


def _number(value: Any, *paths: str) -> int | None:
    for path in paths:
        found = _get(value, path)
        if isinstance(found, dict) and found.get("set", True) and not found.get("infinite"):
            found = found.get("number")
        if type(found) is int and 0 <= found < _NO_VALUE:
            return found
    return None


def _state(value: Any, *paths: str) -> str:
    words = _text(value, *paths).split() or [word for path in paths for word in _list(value, path)]
    known = [word for word in words if word in _STATES]
    # Accounting stores these as a bare flag. From 23.11 on, the unset base state prints as PENDING.
    if known[:1] == ["PENDING"] and _get(value, "job_state") is None:
        known = [word for word in known if word in _BARE_FLAGS] or known
    return known[0] if known else "UNKNOWN"


def _entrypoint(job: Any, folder: str) -> str | None:
    if command := _text(job, "command"):
        name = _text(job, "name")
        # Arguments follow unquoted. A space is known to be the path's only in these beginnings.
        known = next(filter(command.startswith, (f"{folder}/{name}", folder, "")))
        return known + re.split(r"\s", command[len(known) :], maxsplit=1)[0] or None
    # In a submit line a script cannot be told from an option's value, except by its suffix.
    line = _text(job, "submit_line")
    words = [] if "--wrap" in line else line.split()[1:]
    return next(filter(_SCRIPT.fullmatch, words), None)


def _totals(job: Any) -> Node:
    counts = {
        _text(item, "name") or _text(item, "type"): _number(item, "count")
        for item in _list(job, "tres.allocated")
    }
    for item in _text(job, "tres_alloc_str").split(","):
        if found := re.fullmatch(r"(cpu|mem|gres/gpu)=([0-9]{1,12}(?:\.[0-9]+)?)([KMGTP]?)", item):
            counts[found[1].removeprefix("gres/")] = int(float(found[2]) * _MEBIBYTES[found[3]])
    return Node("", counts.get("cpu") or _number(job, "cpus"), counts.get("mem"), counts.get("gpu"))


def _shares(total: int | None, first: int | None, hosts: int) -> Sequence[int | None]:
    """Each host's part of a total: even unless the first host's shows otherwise."""
    if total is None or hosts <= 1:
        return [total] * hosts
    if first is not None and first <= total and first * hosts != total:
        return [first, total - first] if hosts == 2 else [first] + [None] * (hosts - 1)
    return [None if total % hosts else total // hosts] * hosts


def _allocation(job: Any, totals: Node) -> tuple[Node, ...]:
    nodes = _list(job, "job_resources.nodes.allocation") or _list(
        job, "job_resources.allocated_nodes"
    )
    nodes = [node for node in nodes if _text(node, "name", "nodename")]
    details = _get(job, "gres_detail")
    gpus = _shares(0 if details == [] and not totals.gpus else totals.gpus, None, len(nodes))
    if isinstance(details, list) and len(details) == len(nodes):
        gpus = [_gpus(detail) for detail in details]
    return tuple(
        Node(
            _text(node, "name", "nodename"),
            cpus,
            # Zero means that the cluster does not hand out memory.
            _number(node, "memory.allocated", "memory_allocated") or None,
            node_gpus,
        )
        for node, cpus, node_gpus in zip(nodes, _cpus(nodes, totals.cpus), gpus, strict=True)
    )


def _cpus(nodes: list[Any], total: int | None) -> Sequence[int | None]:
    stated = [_number(node, "cpus.count", "cpus") for node in nodes]
    if all(stated):
        return stated
    # "Used" counts only running steps, so it is 0 between them. The cores are always listed.
    cores = [_allocated_cores(node) for node in nodes]
    if total and all(cores) and total % sum(cores) == 0:
        threads = total // sum(cores)
        return [count * threads for count in cores]
    used = [_number(node, "cpus.used", "cpus_used") or 0 for node in nodes]
    if all(used) and total in (None, sum(used)):
        return used
    return _shares(total, None, len(nodes))


def _allocated_cores(node: Any) -> int:
    def values(mapping: Any) -> list[Any]:
        return list(mapping.values()) if isinstance(mapping, dict) else []

    return sum(
        core in ("allocated", "allocated_and_in_use")
        for socket in values(_get(node, "sockets"))
        for core in values(_get(socket, "cores"))
    )


def _gpus(detail: Any) -> int | None:
    """Reads `gpu:2(IDX:0-1)`, `gpu:a100:1(IDX:0),gpu:v100:1(IDX:1)` or `gpu(CNT:2)`."""
    if not isinstance(detail, str):
        return None
    pattern = r"(?:^|,)gpu(?::[^:,(]+)??(?::|\(CNT:)([0-9]{1,6})(?=[(),]|$)"
    return sum(map(int, re.findall(pattern, detail)))
