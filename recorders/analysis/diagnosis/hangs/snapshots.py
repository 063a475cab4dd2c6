"""What a process saved from PyTorch's flight recorder, and how it is stored in the journal.

The keys below are details of heartbeats, so a process's status holds the latest of each. The field
names of the classes are stored too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recorders._dataclasses import light_dataclass
from recorders._text import printable

#: The latest snapshot. A `STALL` has the one that held at its time, under the same key.
SNAPSHOT = "collectives"
#: When that snapshot was first seen not to hold any more, or None while it holds.
UNTIL_NS = "collectives_until_ns"
#: Since when the process has used next to no CPU during that snapshot, or None.
IDLE_SINCE_NS = "collectives_idle_since_ns"
#: The snapshot that was taken when an error of gloo's ended the attempt.
FAILURE_SNAPSHOT = "collectives_at_failure"
#: True once a process group may run on NCCL.
USES_NCCL = "uses_nccl"
GLOO = "gloo"


@light_dataclass(frozen=True, kw_only=True)
class Group:
    """A process group that the rank belongs to."""

    #: PyTorch's name and the lowest rank, since the parts of a split group may share a name.
    key: str
    #: What to call it in a sentence.
    title: str
    size: int


@light_dataclass(frozen=True, kw_only=True)
class Counts:
    """The numbers of the last collectives that a rank entered and completed in one group."""

    group: str
    backend: str
    entered: int
    completed: int


@light_dataclass(frozen=True, kw_only=True)
class Operation:
    """One call of a collective, or one send or receive, by one rank."""

    group: str
    backend: str
    #: Every member of a group counts its collectives alike. Sends and receives are counted apart.
    number: int
    name: str
    #: The shapes of the first few input tensors, and the type and total size of all.
    sizes: tuple[tuple[int, ...], ...]
    dtype: str
    elements: int
    is_pending: bool
    is_p2p: bool
    #: The rank had made the same call with the same sizes before.
    is_repeated: bool
    timeout_seconds: float


@light_dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A rank's collectives at a time when none of them was getting anywhere."""

    #: Since when they had stood still, on the process's clock.
    since_ns: int
    is_waiting: bool
    groups: tuple[Group, ...]
    #: These two are empty if only the status could be read. The oldest operation is first.
    counts: tuple[Counts, ...] = ()
    operations: tuple[Operation, ...] = ()

    @property
    def waits_in(self) -> Operation | None:
        """The oldest operation that is pending."""
        return next((operation for operation in self.operations if operation.is_pending), None)


def snapshot_in(details: Mapping[str, Any], key: str) -> Snapshot | None:
    """Return the snapshot under a key, or None. Imported details may hold anything."""
    stored = details.get(key)
    if not isinstance(stored, Mapping):
        return None
    try:
        return Snapshot(
            since_ns=int(stored["since_ns"]),
            is_waiting=bool(stored["is_waiting"]),
            groups=tuple(map(_group, stored["groups"])),
            counts=tuple(map(_counts, stored["counts"])),
            operations=tuple(map(_operation, stored["operations"])),
        )
    except (TypeError, ValueError, LookupError, OverflowError):
        return None


def _group(stored: Mapping[str, Any]) -> Group:
    return Group(key=str(stored["key"]), title=printable(stored["title"]), size=int(stored["size"]))


def _counts(stored: Mapping[str, Any]) -> Counts:
    return Counts(
        group=str(stored["group"]),
        backend=str(stored["backend"]),
        entered=int(stored["entered"]),
        completed=int(stored["completed"]),
    )


def _operation(stored: Mapping[str, Any]) -> Operation:
    return Operation(
        group=str(stored["group"]),
        backend=str(stored["backend"]),
        number=int(stored["number"]),
        name=printable(stored["name"]),
        sizes=tuple(tuple(map(int, shape)) for shape in stored["sizes"]),
        dtype=printable(stored["dtype"]),
        elements=int(stored["elements"]),
        is_pending=bool(stored["is_pending"]),
        is_p2p=bool(stored["is_p2p"]),
        is_repeated=bool(stored["is_repeated"]),
        timeout_seconds=float(stored["timeout_seconds"]),
    )
