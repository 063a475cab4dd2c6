"""Explains a rank that gloo aborted because the members of a collective passed different sizes.

gloo aborts the rank that is sent more than it expects, which is often not the rank at fault.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from recorders.analysis.diagnosis.crashes.failure_groups import Failure
from recorders.analysis.diagnosis.evidence import Clue, Detection, RunView
from recorders.analysis.diagnosis.exit_cause import text_in
from recorders.analysis.diagnosis.hangs.collective_evidence import (
    CollectiveEvidence,
    failure_snapshot,
)
from recorders.analysis.diagnosis.hangs.collectives import find_mismatch
from recorders.analysis.diagnosis.hangs.snapshots import USES_NCCL
from recorders.analysis.diagnosis.phrases import common, place, subject
from recorders.analysis.diagnosis.ranks import RankAttempt, listing
from recorders.summary import Finding

#: The innermost frame of a thread that is in one of these is in a collective.
_COLLECTIVE_FILES = ("/torch/distributed/distributed_c10d.py", "/torch/nn/parallel/distributed.py")
#: With these, DistributedDataParallel may be waiting for its gradients.
_BACKWARD_FILES = ("/torch/autograd/graph.py", "/torch/autograd/__init__.py")


def explain_abort(
    group: Sequence[Failure], first: Sequence[Failure], run: RunView
) -> Detection | None:
    """Return the crash of a group whose first failure was an abort in a collective, if it was one.

    Args:
        group: The ranks that went down together.
        first: Those of them that failed first.
        run: The run.
    """
    aborted = first[0]
    if aborted.cause.signal != "SIGABRT" or aborted.attempt.job.world_size < 2:
        return None
    found = {
        failure.attempt: snapshot
        for failure in group
        if (snapshot := failure_snapshot(failure.attempt))
    }
    evidence = CollectiveEvidence(snapshots=found, fault=find_mismatch(found))
    if not evidence.fault and (not _may_be_victim(aborted, bool(found)) or _others_agree(evidence)):
        return None
    culprits = list(evidence.fault.culprits) if evidence.fault else []
    details: dict[str, Any] = evidence.details()
    if culprits:
        details["brought_down"] = listing(f.attempt for f in group if f.attempt not in culprits)
        clues = evidence.clues(run)
    else:
        details = {**aborted.cause.details, **details}
        clues = [Clue("gloo aborts a rank that is sent more data than it expects.")]
        clues += evidence.clues(run)
    if len(culprits) != 1:
        details["suspects"] = listing(culprits)
    finding = Finding(
        kind="crash",
        id=f"crash/{aborted.attempt.id}",
        message="",
        rank=common(attempt.job.rank for attempt in culprits),
        role=common(failure.attempt.job.role for failure in group),
        host=common(attempt.job.host for attempt in culprits) or None,
        step=(culprits or [aborted.attempt])[0].step,
        phase=(culprits or [aborted.attempt])[0].phase,
        time=aborted.aligned_ns / 1e9,
        details=details,
    )
    return Detection(
        finding=finding,
        describe=partial(_describe, aborted, culprits, evidence, run),
        culprits=culprits or [aborted.attempt],
        ended={failure.attempt: failure.attempt not in culprits for failure in group},
        clues=clues,
    )


def _may_be_victim(aborted: Failure, peers_use_gloo: bool) -> bool:
    """Return whether a native thread aborted it while its own code was in a gloo collective."""
    stacks = text_in(aborted.cause.details, "stacks") or ""
    # NCCL's watchdog aborts in the same way for a fault of the rank's own GPU.
    if "Current thread" in stacks or aborted.attempt.ledger.timeline.state.status.get(USES_NCCL):
        return False
    files = _COLLECTIVE_FILES + _BACKWARD_FILES if peers_use_gloo else _COLLECTIVE_FILES
    innermost = [thread.partition("\n")[0] for thread in stacks.split("call first):\n")[1:]]
    return any(file in frame for frame in innermost for file in files)


def _others_agree(evidence: CollectiveEvidence) -> bool:
    """Return whether all other members, two at least, were in one call with the same sizes."""
    calls = [snapshot.waits_in for snapshot in evidence.snapshots.values()]
    shared = common((call.group, call.number) if call else None for call in calls)
    if len(calls) < 2 or shared is None:
        return False
    groups = next(iter(evidence.snapshots.values())).groups
    return any(group.key == shared[0] and group.size == len(calls) + 1 for group in groups)


def _describe(
    aborted: Failure,
    culprits: Sequence[RankAttempt],
    evidence: CollectiveEvidence,
    run: RunView,
    detection: Detection,
) -> str:
    where = place(detection.finding.step, detection.finding.phase or "", None, None)
    victim = subject([aborted.attempt.job], roles=run.has_roles)
    if not culprits:
        return (
            f"{victim} died of SIGABRT in a collective, {where}. Ranks that pass tensors of "
            "different sizes cause that, so the fault may be another rank's."
        )
    who = subject([attempt.job for attempt in culprits], roles=run.has_roles)
    return (
        f"{who} made a different collective call from the others {where}. "
        f"{evidence.describe_mismatch(run)} {victim} then died of SIGABRT."
    )
