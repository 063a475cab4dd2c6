"""Compares the ranks' snapshots of their collectives, and finds the ranks at fault."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from recorders.analysis.diagnosis.hangs.snapshots import GLOO, Operation, Snapshot

_Rank = TypeVar("_Rank", bound=Hashable)
#: A group's key, a backend and a number: one collective, whichever rank calls it.
_CollectiveId = tuple[str, str, int]
#: Every member must pass these as many elements. An `all_to_all` or a `scatter` need not.
_EQUAL_SIZES = re.compile(r"_?(all_?reduce|all_?gather|reduce_scatter|broadcast|reduce)(_base)?")


@dataclass(frozen=True, kw_only=True)
class CollectiveFault(Generic[_Rank]):
    """What is wrong with a job's collectives."""

    #: `mismatch`: members made different calls. `behind`: a rank has not finished what others have.
    #: `missing`: a rank never made the call. `deadlock`: it is in another collective instead.
    kind: Literal["mismatch", "behind", "missing", "deadlock"]
    #: Empty if the evidence does not tell which of the suspects is wrong.
    culprits: Sequence[_Rank]
    suspects: Sequence[_Rank] = ()
    #: For a mismatch, the ranks that made each of the calls.
    calls: Sequence[tuple[Operation, Sequence[_Rank]]] = ()
    #: For the other kinds, the collective that each culprit holds up.
    held_up: Sequence[tuple[Operation, Sequence[_Rank]]] = ()


def find_fault(snapshots: Mapping[_Rank, Snapshot]) -> CollectiveFault[_Rank] | None:
    """Return the fault that snapshots of one instant show, if they show one."""
    if mismatch := find_mismatch(snapshots):
        return mismatch
    waits = _Waits(snapshots)
    return waits.find_behind() or waits.find_missing() or waits.find_deadlock()


def find_mismatch(snapshots: Mapping[_Rank, Snapshot]) -> CollectiveFault[_Rank] | None:
    """Return the first unfinished collective for which the members made different calls."""
    calls: defaultdict[_CollectiveId, dict[_Rank, Operation]] = defaultdict(dict)
    uneven = set()
    for rank, snapshot in snapshots.items():
        for operation in snapshot.operations:
            if operation.is_p2p:
                # Some versions of PyTorch count a batch of sends among the group's collectives.
                uneven.add(operation.group)
            elif "coalesced" not in operation.name:
                calls[_id(operation)][rank] = operation
    for (group, _, _), by_rank in sorted(calls.items(), key=lambda item: item[0]):
        if group in uneven or not any(call.is_pending for call in by_rank.values()):
            continue
        sides: dict[Hashable, tuple[Operation, list[_Rank]]] = {}
        for rank, call in by_rank.items():
            sides.setdefault(signature(call), (call, []))[1].append(rank)
        if len(sides) > 1:
            ordered = sorted(
                sides.values(), key=lambda side: (-len(side[1]), not side[0].is_repeated)
            )
            unseen = _size(group, snapshots.values()) - len(by_rank)
            odd = [rank for _, ranks in ordered[1:] for rank in ranks]
            return CollectiveFault(
                kind="mismatch",
                culprits=odd if _is_first_side_right(ordered, unseen) else [],
                suspects=list(by_rank),
                calls=ordered,
            )
    return None


def signature(operation: Operation) -> Hashable:
    """Return what must be the same in every member's call of one collective."""
    if _EQUAL_SIZES.fullmatch(operation.name):
        return operation.name, operation.elements, operation.dtype
    return operation.name


def _is_first_side_right(sides: Sequence[tuple[Operation, Sequence[_Rank]]], unseen: int) -> bool:
    """Return whether it is a sure majority, or else the only side to pass the usual sizes."""
    (usual, ranks), *others = sides
    if len(ranks) > len(others[0][1]) + unseen:
        return True
    # With every member in view and no majority, nothing says that the usual call was due.
    is_cut_short = unseen > 0
    has_new_sizes = all(call.name == usual.name and not call.is_repeated for call, _ in others)
    return is_cut_short and usual.is_repeated and has_new_sizes


def _id(operation: Operation) -> _CollectiveId:
    return operation.group, operation.backend, operation.number


def _size(key: str, snapshots: Iterable[Snapshot]) -> int:
    groups = (group for snapshot in snapshots for group in snapshot.groups)
    return next((group.size for group in groups if group.key == key), 0)


class _Waits(Generic[_Rank]):
    """Which ranks wait in which collectives, and which members have not entered them."""

    def __init__(self, snapshots: Mapping[_Rank, Snapshot]) -> None:
        self._snapshots = snapshots
        self._members: defaultdict[str, list[_Rank]] = defaultdict(list)
        self._entered: dict[tuple[_Rank, str, str], int] = {}
        #: By group and backend: the highest number that any member has completed.
        self._completed: defaultdict[tuple[str, str], int] = defaultdict(int)
        self._pending: dict[_CollectiveId, Operation] = {}
        #: By group: a send or receive that is pending.
        self._transfers: dict[str, Operation] = {}
        for rank, snapshot in snapshots.items():
            self._add(rank, snapshot)
        self._absent = {key: self._find_absent(key) for key in sorted(self._pending)}

    def _add(self, rank: _Rank, snapshot: Snapshot) -> None:
        for group in snapshot.groups:
            self._members[group.key].append(rank)
        for counts in snapshot.counts:
            stream = (counts.group, counts.backend)
            self._entered[rank, counts.group, counts.backend] = counts.entered
            self._completed[stream] = max(self._completed[stream], counts.completed)
        for operation in snapshot.operations:
            if operation.is_pending and operation.is_p2p:
                self._transfers.setdefault(operation.group, operation)
            elif operation.is_pending:
                self._pending.setdefault(_id(operation), operation)

    def _find_absent(self, collective: _CollectiveId) -> list[_Rank]:
        group, backend, number = collective
        return [
            rank
            for rank in self._members[group]
            if self._entered.get((rank, group, backend), 0) < number
            # Of a rank that waits and saved only its status, it is not known where.
            and (self._snapshots[rank].operations or not self._snapshots[rank].is_waiting)
        ]

    def find_behind(self) -> CollectiveFault[_Rank] | None:
        """Find the ranks whose devices never finished a collective that another member has."""
        held_up: dict[_CollectiveId, tuple[Operation, list[_Rank]]] = {}
        for rank, snapshot in self._snapshots.items():
            oldest = snapshot.waits_in
            # gloo counts a collective that has timed out as completed.
            if not oldest or oldest.is_p2p or oldest.backend == GLOO or self._absent[_id(oldest)]:
                continue
            if self._completed[oldest.group, oldest.backend] >= oldest.number:
                held_up.setdefault(_id(oldest), (oldest, []))[1].append(rank)
        return self._fault("behind", held_up.values())

    def find_missing(self) -> CollectiveFault[_Rank] | None:
        """Find the ranks that others wait for, and that wait for nothing themselves."""
        waited_for = [(self._pending[key], ranks) for key, ranks in self._absent.items()]
        missing = self._fault("missing", self._not_waiting(waited_for))
        # A transfer's peer is not recorded by rank, so any member of its group may be the one.
        transfers = [(call, self._members[group]) for group, call in self._transfers.items()]
        return missing or self._fault("missing", self._not_waiting(transfers))

    def _not_waiting(
        self, waited_for: Iterable[tuple[Operation, list[_Rank]]]
    ) -> list[tuple[Operation, list[_Rank]]]:
        return [
            (operation, [rank for rank in ranks if not self._snapshots[rank].is_waiting])
            for operation, ranks in waited_for
        ]

    def find_deadlock(self) -> CollectiveFault[_Rank] | None:
        """Find the few ranks that are absent from one collective since they are in another."""
        waiting: defaultdict[_CollectiveId, list[_Rank]] = defaultdict(list)
        for rank, snapshot in self._snapshots.items():
            if (oldest := snapshot.waits_in) and not oldest.is_p2p:
                waiting[_id(oldest)].append(rank)
        absent = {key: set(self._absent[key]) for key in waiting}
        held_up = []
        suspects: dict[_Rank, None] = {}
        for key, ranks in waiting.items():
            for other, other_ranks in waiting.items():
                strays = [rank for rank in other_ranks if rank in absent[key]]
                if not strays or absent[other].isdisjoint(ranks):
                    continue
                suspects.update(dict.fromkeys(strays))
                is_majority = 2 * len(ranks) > _size(key[0], self._snapshots.values())
                if is_majority and len(other_ranks) <= len(absent[other]):
                    held_up.append((self._pending[key], strays))
        if suspects and not held_up:
            return CollectiveFault(kind="deadlock", culprits=[], suspects=list(suspects))
        return self._fault("deadlock", held_up)

    def _fault(
        self,
        kind: Literal["behind", "missing", "deadlock"],
        held_up: Iterable[tuple[Operation, list[_Rank]]],
    ) -> CollectiveFault[_Rank] | None:
        """Return a fault that lists each rank once, with the first operation that it holds up."""
        culprits: dict[_Rank, None] = {}
        listed = []
        for operation, ranks in held_up:
            if fresh := [rank for rank in ranks if rank not in culprits]:
                culprits.update(dict.fromkeys(fresh))
                listed.append((operation, fresh))
        if not listed:
            return None
        return CollectiveFault(kind=kind, culprits=list(culprits), held_up=listed)
