"""Picks the snapshots of collectives that bear on a failure, and words what they show."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from recorders.analysis.diagnosis.evidence import Clue, RunView, Strength
from recorders.analysis.diagnosis.exit_cause import GAVE_UP, notes_of
from recorders.analysis.diagnosis.hangs import snapshots
from recorders.analysis.diagnosis.hangs.collectives import CollectiveFault, find_fault
from recorders.analysis.diagnosis.hangs.positions import RankPosition
from recorders.analysis.diagnosis.hangs.snapshots import Operation, Snapshot, snapshot_in
from recorders.analysis.diagnosis.hangs.windows import StallWindow
from recorders.analysis.diagnosis.phrases import name_ranks
from recorders.analysis.diagnosis.ranks import TOLERANCE, RankAttempt, listing

_LISTED_COLLECTIVES = 32
_SENTENCES = 3
_HELD_UP = {
    "behind": "never finished {}, which another member of the group completed",
    "missing": "never entered {}, and had no collective pending",
    "deadlock": "never entered {}, and waited in another group instead",
}
_MISTAKES = {
    "mismatch": "The members of a group made different calls for one collective.",
    "deadlock": "Ranks waited for each other in the collectives of different groups.",
}

Calls = Sequence[tuple[Operation | None, Sequence[RankAttempt]]]


@dataclass(frozen=True, kw_only=True)
class CollectiveEvidence:
    """The ranks' snapshots of one instant, and the fault that they show."""

    snapshots: Mapping[RankAttempt, Snapshot]
    fault: CollectiveFault[RankAttempt] | None

    def details(self) -> dict[str, Any]:
        """Return `collectives` for a finding's details, or nothing if no rank was in one."""
        calls = self._calls()
        if not any(operation for operation, _ in calls):
            return {}
        return {"collectives": [self._row(*call) for call in calls[:_LISTED_COLLECTIVES]]}

    def clues(self, run: RunView) -> list[Clue]:
        """Return what was wrong, and what the ranks waited in."""
        fault = self.fault
        clues = list(self._fault_clues(fault, run)) if fault else []
        waits = [(operation, ranks) for operation, ranks in self._calls() if operation]
        for operation, ranks in waits[:_SENTENCES]:
            where = self._place(operation)
            clues.append(Clue(f"{_names(ranks, run, starts=True)} waited in {where}."))
        return clues

    def _fault_clues(self, fault: CollectiveFault[RankAttempt], run: RunView) -> Iterator[Clue]:
        for operation, ranks in fault.held_up[:_SENTENCES]:
            words = _HELD_UP[fault.kind].format(self._place(operation))
            if operation.is_p2p:
                words = f"had nothing pending, while others waited in {self._place(operation)}"
            yield Clue(f"{_names(ranks, run, starts=True)} {words}.")
        if fault.kind in _MISTAKES:
            yield Clue(_MISTAKES[fault.kind], "user_code", Strength.LIKELY)

    def describe_mismatch(self, run: RunView) -> str:
        """Return a sentence that says which ranks made which call."""
        assert self.fault
        (usual, ranks), *others = self.fault.calls
        odd = ", ".join(
            f"{_names(who, run)} called {describe_call(call)}" for call, who in others[:_SENTENCES]
        )
        return (
            f"In collective {usual.number} of {self._title(usual)}, {odd}, "
            f"while {_names(ranks, run)} called {describe_call(usual)}."
        )

    def _calls(self) -> Calls:
        """Return the ranks by the oldest operation that they wait in, the culprits' first."""
        found: dict[Hashable, tuple[Operation | None, list[RankAttempt]]] = {}
        for attempt, snapshot in self.snapshots.items():
            operation = snapshot.waits_in
            if operation or not snapshot.is_waiting:
                key = replace(operation, is_repeated=False) if operation else None
                found.setdefault(key, (operation, []))[1].append(attempt)
        culprits = set(self.fault.culprits if self.fault else ())
        return sorted(
            found.values(), key=lambda call: (culprits.isdisjoint(call[1]), -len(call[1]))
        )

    def _row(self, operation: Operation | None, ranks: Sequence[RankAttempt]) -> dict[str, Any]:
        if operation is None:
            return {"ranks": listing(ranks), "operation": None, "text": "no collective"}
        return {
            "ranks": listing(ranks),
            "operation": operation.name,
            "group": self._title(operation),
            "backend": operation.backend,
            "number": operation.number,
            "sizes": [list(shape) for shape in operation.sizes],
            "dtype": operation.dtype,
            "text": self._place(operation),
        }

    def _place(self, operation: Operation) -> str:
        kind = "transfer" if operation.is_p2p else "collective"
        return f"{describe_call(operation)} ({kind} {operation.number} of {self._title(operation)})"

    def _title(self, operation: Operation) -> str:
        groups = (group for snapshot in self.snapshots.values() for group in snapshot.groups)
        return next((group.title for group in groups if group.key == operation.group), "a group")


def describe_call(operation: Operation) -> str:
    """Return a call with its sizes, such as `all_reduce of Float [16, 4]`."""
    if not operation.sizes or "barrier" in operation.name:
        return operation.name
    shapes = ", ".join(str(list(shape)) for shape in operation.sizes)
    return f"{operation.name} of {operation.dtype} {shapes}"


def _names(attempts: Iterable[RankAttempt], run: RunView, *, starts: bool = False) -> str:
    names = name_ranks((attempt.key for attempt in attempts), roles=run.has_roles)
    if not starts:
        return names
    return f"The {names}" if run.has_roles else names.capitalize()


def evidence_during(window: StallWindow, positions: Sequence[RankPosition]) -> CollectiveEvidence:
    """Return what the ranks' collectives were doing during a stall."""
    # What follows the first timeout says nothing about its cause.
    gave_up = (rank.attempt.last_seen_ns for rank in positions if rank.gave_up)
    instant_ns = min((window.end_ns, *gave_up))
    found = {}
    for rank in positions:
        if window.is_recovered:
            snapshot = _snapshot_of_stall(rank)
        else:
            snapshot = _snapshot_at(rank.attempt, instant_ns) or failure_snapshot(rank.attempt)
        if snapshot:
            found[rank.attempt] = snapshot
    return CollectiveEvidence(snapshots=found, fault=find_fault(found))


def failure_snapshot(attempt: RankAttempt) -> Snapshot | None:
    """Return the snapshot that a rank took as it lost a peer or gave up waiting."""
    ledger = attempt.ledger
    snapshot = snapshot_in(ledger.timeline.state.status, snapshots.FAILURE_SNAPSHOT)
    if not snapshot or not attempt.ended_by(*GAVE_UP):
        return None
    is_its_own = abs(snapshot.since_ns + attempt.shift_ns - attempt.last_seen_ns) <= TOLERANCE
    return snapshot if is_its_own else None


def _snapshot_at(attempt: RankAttempt, aligned_ns: int) -> Snapshot | None:
    status = attempt.ledger.timeline.state.status
    snapshot = snapshot_in(status, snapshots.SNAPSHOT)
    mono_ns = aligned_ns - attempt.shift_ns
    until_ns = status.get(snapshots.UNTIL_NS)
    if not snapshot or snapshot.since_ns > mono_ns:
        return None
    return None if isinstance(until_ns, int) and until_ns < mono_ns - TOLERANCE else snapshot


def _snapshot_of_stall(rank: RankPosition) -> Snapshot | None:
    if not rank.stall:
        return None
    span = rank.stall.suspect
    for note in notes_of(rank.attempt.ledger):
        if note.event == "STALL" and span.start <= note.time <= span.end:
            return snapshot_in(note.details, snapshots.SNAPSHOT)
    return None
