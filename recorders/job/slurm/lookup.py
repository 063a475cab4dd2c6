"""What the scheduler knows about a recorded job, for `report` and `watch`. Never for ranks.

Nothing here raises, and a Slurm that hangs is waited for once, not once for each job.
"""

from __future__ import annotations

import math
import time
from collections import Counter

from recorders.job.launcher_env import env_int
from recorders.job.model import Job
from recorders.job.slurm.commands import Address, SlurmTimeoutError, ask
from recorders.job.slurm.hostlist import expand_hosts
from recorders.job.slurm.parse import Record, SlurmError

__all__ = ["end_reason", "expected_hosts", "has_ended", "queue_period"]

_TIMEOUT_SECONDS = 5.0
_CACHE_SECONDS = 30.0
_REST_AFTER_HANG_SECONDS = 300.0
#: Slurm counts whole seconds, on another host's clock.
_SKEW_SECONDS = 3.0
#: How far an attempt's last sign of life may be from the end that Slurm recorded: it has KillWait
#: to exit, and its last upload may be lost.
_NEAR_SECONDS = 120.0
#: A dead node is given up only after SlurmdTimeout, 300 s by default and often more.
_NODE_FAIL_SECONDS = 900.0
_REASONS = {
    "PREEMPTED": "preempted",
    "TIMEOUT": "timed out",
    "DEADLINE": "timed out",
    "NODE_FAIL": "node failure",
    "OUT_OF_MEMORY": "out of memory",
}

#: By command and job: until when the answer holds, and the answer.
_answers: dict[tuple[str, str], tuple[float, list[Record]]] = {}
_resting_until: dict[str, float] = {}


def expected_hosts(job: Job) -> tuple[str, ...]:
    """Returns the hosts that Slurm gave to this process's attempt. Empty if unknown.

    Also empty if the attempt has fewer ranks than hosts, since some were then never to report.
    """
    if not job.job_id.startswith("slurm://"):
        return ()
    # The step's own list is exact for this attempt, and outlives Slurm's memory.
    hosts = expand_hosts(job.variables.get("SLURM_STEP_NODELIST", ""))
    if len(hosts) < (env_int(job.variables, "GROUP_WORLD_SIZE") or 1):
        hosts = _allocated_hosts(job)
    enough_ranks = job.world_size >= len(hosts) or "SLURM_HET_SIZE" in job.variables
    return hosts if job.host in hosts and enough_ranks else ()


def end_reason(job: Job, start: float, end: float, next_start: float = math.inf) -> str | None:
    """Returns `preempted`, `timed out`, `node failure` or `out of memory`, if Slurm says so.

    `start` and `end` are the attempt's first and last sign of life, in epoch seconds, and `job` is
    one of its processes. Give `next_start` if another attempt followed: one allocation can hold
    several attempts, and its end is the end of only the last.
    """
    for command in ("sacct", "squeue"):
        for record in _allocation_at(_records(command, job), job, start, end):
            ends = [("OUT_OF_MEMORY", moment) for moment in record.out_of_memory]
            for state, moment in [(record.state, record.end or 0), *ends]:
                late = _NODE_FAIL_SECONDS if state == "NODE_FAIL" else _NEAR_SECONDS
                near = max(start - _SKEW_SECONDS, end - _NEAR_SECONDS) <= moment <= end + late
                if state in _REASONS and near and moment <= next_start:
                    return _REASONS[state]
    return None


def queue_period(job: Job, start: float, end: float) -> tuple[float, float] | None:
    """Returns when the attempt's allocation became eligible and when it started, if Slurm says.

    All times are epoch seconds, and the arguments are those of `end_reason`. Attempts that share
    an allocation share its period.
    """
    for command in ("sacct", "squeue"):
        for record in _allocation_at(_records(command, job), job, start, end):
            if record.eligible and record.start and record.eligible <= record.start:
                return float(record.eligible), float(record.start)
    return None


def has_ended(job: Job, start: float, end: float) -> bool:
    """Says whether accounting has the end of the attempt's allocation, so its answers are final.

    The arguments are those of `end_reason`.
    """
    records = _allocation_at(_records("sacct", job), job, start, end)
    return bool(records) and all(record.end for record in records)


def _allocation_at(records: list[Record], job: Job, start: float, end: float) -> list[Record]:
    """Returns the records of the allocation in which the attempt began: one for each component.

    The list is empty if Slurm has not recorded that allocation yet. A neighbouring one must not
    stand in for it, since its end may blame a host.
    """
    restarts = env_int(job.variables, "SLURM_RESTART_COUNT") or 0
    candidates = [
        record
        for record in _without_earlier_requeues(records, restarts, start)
        if record.start
        and record.start <= min(end, start + _SKEW_SECONDS)
        and start < (record.end or math.inf) + 1
    ]
    node = job.variables.get("SLURMD_NODENAME")
    # An old journal has only the host's name, which RECORDERS_HOST may have replaced.
    if node is None and any(_has_node(record, job.host) for record in records):
        node = job.host
    own = [record for record in candidates if node is None or _has_node(record, node)]
    if not own:
        return []
    # A requeue can follow within seconds, so skew is assumed only when nothing else fits.
    started = [record for record in own if (record.start or 0) <= start]
    if started:
        chosen = max(started, key=lambda record: record.start or 0)
    else:
        chosen = min(own, key=lambda record: record.start or 0)
    components = [r for r in candidates if r.start == chosen.start and r.job_id != chosen.job_id]
    return [chosen, *components]


def _without_earlier_requeues(records: list[Record], restarts: int, start: float) -> list[Record]:
    """Drops each component's first `restarts` records, which belong to earlier allocations.

    Accounting can lose a record, so one that clearly ended after the attempt began is kept.
    """
    seen: Counter[int] = Counter()
    kept = []
    for record in sorted(records, key=lambda record: record.end or math.inf):
        is_earlier = record.restarts is None and seen[record.job_id] < restarts
        seen[record.job_id] += 1
        if not is_earlier or start + _SKEW_SECONDS < (record.end or math.inf):
            kept.append(record)
    return kept


def _has_node(record: Record, name: str) -> bool:
    return any(node.hostname == name for node in record.nodes())


def _allocated_hosts(job: Job) -> tuple[str, ...]:
    records = _records("squeue", job)
    if not records:
        past = _records("sacct", job)
        starts = sorted({record.start for record in past if record.start})
        restarts = env_int(job.variables, "SLURM_RESTART_COUNT") or 0
        records = [record for record in past if record.start in starts[restarts : restarts + 1]]
    return tuple(dict.fromkeys(node.hostname for record in records for node in record.nodes()))


def _records(command: str, job: Job) -> list[Record]:
    """Returns the job's records, less those of another cluster's job or of another requeue."""
    cluster = job.variables.get("SLURM_CLUSTER_NAME", "").lower()
    restarts = env_int(job.variables, "SLURM_RESTART_COUNT") or 0
    return [
        record
        for record in (_cached(command, job.job_id) if job.job_id.startswith("slurm://") else [])
        if (not cluster or record.cluster.lower() in ("", cluster))
        and record.restarts in (None, restarts)
    ]


def _cached(command: str, job_id: str) -> list[Record]:
    until, records = _answers.get((command, job_id), (-math.inf, []))
    if time.monotonic() < max(until, _resting_until.get(command, -math.inf)):
        return records
    try:
        # The controller forgets a job, but what it said about its end stays true.
        records = ask(command, Address.parse(job_id), _TIMEOUT_SECONDS) or records
    except SlurmTimeoutError:
        _resting_until[command] = time.monotonic() + _REST_AFTER_HANG_SECONDS
    except SlurmError:
        pass
    _answers[command, job_id] = time.monotonic() + _CACHE_SECONDS, records
    return records
