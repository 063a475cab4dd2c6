"""Reads PyTorch's flight recorder, which lists a process's latest collectives.

PyTorch is used only if the program has imported it. Its functions here are private, so any of them
may be missing or raise. None is asked for stacks: that imports hundreds of modules.
"""

from __future__ import annotations

import io
import json
import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from recorders._encoding import clip
from recorders.analysis.diagnosis.hangs.snapshots import GLOO, Counts, Group, Operation, Snapshot

NCCL = "nccl"
#: Each backend has a buffer of its own. With `_json` added, the function gives JSON.
_DUMP_FUNCTIONS = {GLOO: "_dump_fr_trace", NCCL: "_dump_nccl_trace"}
#: These keep a snapshot to a few kilobytes.
_MAX_GROUPS = 32
_MAX_PENDING = 16
_PENDING_PER_GROUP = 2
_FINISHED = 4
_MAX_SHAPES = 3
_NAME_BYTES = 64

#: By backend and the process's own id of a group: the last numbers enqueued and completed.
Status = dict[tuple[str, str], tuple[int, int]]
RawEntry = Mapping[str, Any]


def load_dump(data: bytes) -> dict[str, Any]:
    """Returns the content of a pickled dump, and refuses one that names any class."""
    import pickle  # PyTorch has imported it by now, and other jobs start sooner without.

    class PlainUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> NoReturn:
            raise pickle.UnpicklingError(f"a dump holds only plain values, not {module}.{name}")

    return dict(PlainUnpickler(io.BytesIO(data)).load())


def _bindings() -> Any:
    return sys.modules.get("torch._C._distributed_c10d")


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def has_process_group() -> bool:
    """Says whether the program has made a process group. It runs no native code."""
    return bool(getattr(_world(), "pg_map", None))


def may_use_nccl() -> bool:
    """Says whether any process group has a backend besides gloo."""
    backends = {str(backend) for backend, *_ in list(_world().pg_map.values())}
    has_nccl = hasattr(_bindings(), _DUMP_FUNCTIONS[NCCL])
    return has_nccl and not backends <= {GLOO, f"cpu:{GLOO}"}


def read_status() -> Status:
    """Returns how far each group has come. It takes microseconds, and never touches a device."""
    status = {}
    for backend, function in _DUMP_FUNCTIONS.items():
        if dump := getattr(_bindings(), f"{function}_json", None):
            for group, counts in (json.loads(dump(False, False)).get("pg_status") or {}).items():
                enqueued = int(counts["last_enqueued_collective"])
                status[backend, group] = (enqueued, int(counts["last_completed_collective"]))
    return status


def read_entries(backends: Iterable[str]) -> list[RawEntry]:
    """Returns the entries of those backends, oldest first.

    A full buffer holds the GIL for about 30 ms. For NCCL it asks CUDA about the pending entries,
    which may block on a faulty GPU.
    """
    entries: list[RawEntry] = []
    for backend in backends:
        dump = getattr(_bindings(), _DUMP_FUNCTIONS[backend])
        # With collectives, without stacks, and not only the active ones.
        entries += load_dump(dump(True, False, False)).get("entries", [])
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


def read_members() -> dict[str, list[int]]:
    """Returns the ranks of the process's groups by name. On gloo, a dump has them wrong."""
    world = _world()
    ranks = world.pg_group_ranks.copy()
    names = world.pg_names.copy()
    return {str(names[group]): list(ranks[group]) for group in names if ranks.get(group)}


def make_snapshot(
    since_ns: int,
    members: Mapping[str, Sequence[int]],
    entries: Sequence[RawEntry],
    *,
    has_failed: bool = False,
) -> Snapshot:
    """Reduces a dump to what a diagnosis needs.

    Args:
        since_ns: Since when nothing has changed, on the monotonic clock.
        members: The ranks of each group that the process is in, by name.
        entries: The dump's entries, oldest first.
        has_failed: The latest entry ended with an error, which the dump does not tell.
    """
    keys = {name: f"{clip(name, _NAME_BYTES)}@{min(ranks)}" for name, ranks in members.items()}
    entries = [entry for entry in entries if entry["process_group"][0] in keys]
    pending = [entry for entry in entries if _is_pending(entry)]
    if has_failed and not pending:
        pending = entries[-1:]
    pending_ids = set(map(id, pending))
    finished = [entry for entry in entries if id(entry) not in pending_ids]
    kept = {id(entry) for entry in (*_oldest_of_each_group(pending), *finished[-_FINISHED:])}
    operations = [
        _operation(entry, keys[entry["process_group"][0]], id(entry) in pending_ids, finished)
        for entry in entries
        if id(entry) in kept
    ]
    descriptions = dict(entry["process_group"] for entry in entries)
    # The groups in use go first, in case there are too many to keep.
    recent = (entry["process_group"][0] for entry in (*pending, *reversed(entries)))
    names = list(dict.fromkeys((*recent, *members)))[:_MAX_GROUPS]
    groups = tuple(
        Group(key=keys[name], title=_title(name, descriptions.get(name)), size=len(members[name]))
        for name in names
    )
    return Snapshot(
        since_ns=since_ns,
        is_waiting=bool(pending),
        groups=groups,
        counts=_count(entries, pending_ids, {name: keys[name] for name in names}),
        operations=tuple(operations),
    )


def status_snapshot(since_ns: int, status: Status) -> Snapshot:
    """Returns a snapshot that says only whether anything is pending, and in which groups it is."""
    is_waiting = any(enqueued > max(completed, 0) for enqueued, completed in status.values())
    return replace(make_snapshot(since_ns, read_members(), []), is_waiting=is_waiting)


def _is_pending(entry: RawEntry) -> bool:
    return not entry["retired"] and entry.get("state") != "completed"


def _oldest_of_each_group(pending: Sequence[RawEntry]) -> list[RawEntry]:
    seen: Counter[tuple[str, bool]] = Counter()
    kept = []
    for entry in pending:
        key = (entry["process_group"][0], bool(entry.get("is_p2p")))
        seen[key] += 1
        if seen[key] <= _PENDING_PER_GROUP:
            kept.append(entry)
    return kept[:_MAX_PENDING]


def _operation(
    entry: RawEntry, group: str, is_pending: bool, finished: Sequence[RawEntry]
) -> Operation:
    backend, _, name = entry["profiling_name"].partition(":")
    is_p2p = bool(entry.get("is_p2p"))
    shapes = entry["input_sizes"]
    is_repeated = any(
        earlier is not entry
        and earlier["input_sizes"] == shapes
        and earlier["profiling_name"] == entry["profiling_name"]
        and earlier["process_group"] == entry["process_group"]
        for earlier in finished
    )
    return Operation(
        group=group,
        backend=backend,
        number=entry["p2p_seq_id" if is_p2p else "collective_seq_id"],
        name=clip(name or backend, _NAME_BYTES),
        sizes=tuple(map(tuple, shapes[:_MAX_SHAPES])),
        dtype=next(iter(entry.get("input_dtypes", ())), ""),
        elements=sum(map(math.prod, shapes)),
        is_pending=is_pending,
        is_p2p=is_p2p,
        is_repeated=is_repeated,
        timeout_seconds=entry.get("timeout_ms", 0) / 1000,
    )


def _count(
    entries: Sequence[RawEntry], pending_ids: set[int], keys: Mapping[str, str]
) -> tuple[Counts, ...]:
    entered: dict[tuple[str, str], int] = {}
    first_pending: dict[tuple[str, str], int] = {}
    for entry in entries:
        key = keys.get(entry["process_group"][0])
        if key is None:
            continue
        stream = (key, entry["profiling_name"].partition(":")[0])
        # A send or a receive carries the number of the collective before it.
        entered[stream] = entry["collective_seq_id"]
        if id(entry) in pending_ids and not entry.get("is_p2p"):
            first_pending.setdefault(stream, entry["collective_seq_id"])
    return tuple(
        Counts(
            group=group,
            backend=backend,
            entered=number,
            completed=first_pending.get((group, backend), number + 1) - 1,
        )
        for (group, backend), number in entered.items()
    )


def _title(name: str, description: str | None) -> str:
    if description == "default_pg":
        return "the default group"
    title = f"group {clip(name, _NAME_BYTES)}"
    if description in (None, "", "undefined"):
        return title
    return f"{title}, {clip(str(description), _NAME_BYTES)}"
