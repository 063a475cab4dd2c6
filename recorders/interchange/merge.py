"""Decides which journals an import writes, so that no event is in the run twice. Does no I/O."""

from __future__ import annotations

import hashlib
import heapq
import itertools
import json
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.timeline import Timeline
from recorders.config.schema import Config
from recorders.errors import JournalError
from recorders.events import Entry, Event
from recorders.interchange import event_order
from recorders.interchange.event_table import Exported, Facts, Remains, Rows, RunEvents, Table
from recorders.interchange.timestamps import LIMIT_NS
from recorders.job.model import DEFAULT_ROLE, Job
from recorders.journal import file_names, format
from recorders.journal.dropped import is_dropped

#: Only journals whose `origin` is one of these three are ever replaced. The first comes from an
#: export. The others are made of loose lines, with a world size that they gave or that was counted.
_IMPORTED = format.IMPORTED
_SIZED = f"{_IMPORTED}: sized"
_COUNTED = f"{_IMPORTED}: counted"
_MARGIN_NS = 1000
_Rank = tuple[str, int]


class Known(Protocol):
    """A process that the run already has."""

    @property
    def timeline(self) -> Timeline: ...

    def entries(self) -> Iterator[Entry]: ...


class Draft(NamedTuple):
    """A journal that is to be written."""

    header: Header
    rows: Rows
    remains: Remains = Remains()


@dataclass
class Plan:
    """What an import changes in a run."""

    write: list[Draft] = field(default_factory=list)
    #: Journals of earlier imports whose events are now in others.
    remove: list[Header] = field(default_factory=list)
    new_events: int = 0


def plan(events: RunEvents, known: Sequence[Known], run: str) -> Plan:
    """Returns what to write and remove. `run` names the run where the lines do not."""
    planner = _Planner(events.table, known, run)
    for (role, rank, process), exported in sorted(events.exported.items()):
        planner.add_exported((role or DEFAULT_ROLE, rank), process, exported)
    if events.loose:
        planner.add_loose(_with_roles(events, known))
    return planner.plan


def _rank(header: Header) -> _Rank:
    return header.job.role, header.job.rank


def _is_loose(header: Header) -> bool:
    return header.origin in (_SIZED, _COUNTED)


def _period(timeline: Timeline) -> tuple[int, int]:
    """Returns the first and last epoch times of a process."""
    state = timeline.state
    header = timeline.header
    start = state.attempts[0].start.time if state.attempts else header.start_ns
    # Its first heartbeat comes before its first attempt.
    start = min(start, header.start_ns or start)
    return start + header.offset_ns, max(start, timeline.last_seen_ns) + header.offset_ns


def _with_roles(events: RunEvents, known: Sequence[Known]) -> dict[_Rank, Rows]:
    """Gives each line with no role that of its rank's other lines, unless it is another process."""
    table = events.table
    if not known and not any(role for role, _ in events.loose):
        return {(DEFAULT_ROLE, number): rows for (_, number), rows in events.loose.items()}

    def first_start(rows: Rows) -> int:
        starts = (table.times[r] for r in rows if table.shape(r).event is Event.START_JOB)
        return min(starts, default=LIMIT_NS)

    named = {rank: rows for rank, rows in events.loose.items() if rank[0]}
    roles = defaultdict(set)
    earlier = defaultdict(set)
    for role, number in named:
        roles[number].add(role)
    for process in known:
        earlier[process.timeline.job.rank].add(process.timeline.job.role)
    everywhere = {role for role, _ in named}
    result: dict[_Rank, Rows] = dict(named)
    for (role, number), rows in events.loose.items():
        if role:
            continue
        start = first_start(rows)
        continues = start > min(map(table.times.__getitem__, rows))
        choices = roles[number] or (earlier[number] if continues else set()) or everywhere
        role = min(choices) if len(choices) == 1 else DEFAULT_ROLE
        others = named.get((role, number), ())
        if first_start(others) < LIMIT_NS and start <= max(map(table.times.__getitem__, others)):
            role = DEFAULT_ROLE
        if len(roles[number]) > 1 and DEFAULT_ROLE not in roles[number] and start == LIMIT_NS:
            listed = " and ".join(map(repr, sorted(roles[number])))
            raise ValueError(f'rank {number} has the roles {listed}, so each line needs its "role"')
        result[role, number] = array("I", [*named.get((role, number), ()), *rows])
    return result


def _merged(facts: Sequence[Facts]) -> Facts:
    """Returns the first host, size and run that are given, and all of the metadata."""
    metadata: dict[str, Any] = {}
    for text in dict.fromkeys(item.metadata for item in facts):
        metadata.update(json.loads(text or "{}"))
    return Facts(
        host=next((item.host for item in facts if item.host), ""),
        world_size=next((item.world_size for item in facts if item.world_size), 0),
        run=next((item.run for item in facts if item.run), ""),
        metadata=json.dumps(metadata),
    )


def _refuse_dropped(entry: Entry) -> Entry:
    """Returns the entry, unless writing its journal again would lose the totals of dropped ones."""
    if is_dropped(entry):
        raise JournalError(
            "`recorders compact` has dropped events of a process that these lines belong to, so "
            "they cannot be merged. Nothing was imported. Import them into a new run."
        )
    return entry


class _Planner:
    def __init__(self, table: Table, known: Sequence[Known], run: str) -> None:
        self._table = table
        self._run = run
        self._known = {file_names.stem_of(p.timeline.header): p for p in known}
        self._drafts: dict[str, Draft] = {}
        self._removed: list[Header] = []
        self._new = 0

    @property
    def plan(self) -> Plan:
        gone = [
            header for header in self._removed if file_names.stem_of(header) not in self._drafts
        ]
        return Plan(list(self._drafts.values()), gone, self._new)

    def _facts(self, rows: Rows) -> Facts:
        return _merged([shape.facts for shape in self._table.shapes(rows)])

    def _load(self, process: Known) -> Rows:
        header = process.timeline.header
        job = header.job
        size = 0 if header.origin == _COUNTED else header.job.world_size
        facts = Facts(
            host=job.host, world_size=size, run=job.run, metadata=json.dumps(job.metadata)
        )
        return self._table.extend(map(_refuse_dropped, process.entries()), facts)

    def _header(self, rank: _Rank, process: str, rows: Rows, facts: Facts) -> Header:
        job = Job(
            run=facts.run or self._run,
            rank=rank[1],
            world_size=max(facts.world_size, rank[1] + 1),
            role=rank[0],
            leader=rank[1] == 0,
            host=facts.host,
            metadata=json.loads(facts.metadata),
        )
        start = self._table.times[rows[0]]
        return Header(
            id=process,
            job=job,
            start_ns=start,
            window_seconds=Config.window_seconds,
            origin=_IMPORTED,
        )

    def add_exported(self, rank: _Rank, process: str, exported: Exported) -> None:
        """Plans the journal of an exported process, unless the run has all of it already."""
        table = self._table
        rows = exported.in_order()
        header = self._header(rank, process, rows, self._facts(rows))
        stem = file_names.stem_of(header)
        fixed = exported.header
        fresh = rows
        remains = exported.remains
        if before := self._known.get(stem):
            if not before.timeline.header.origin.startswith(_IMPORTED):
                return
            old = self._load(before)
            if not (fresh := table.without(rows, old)):
                return
            if len(rows) - len(fresh) < len(old):
                parts = sorted((old, fresh), key=lambda part: table.times[part[0]])
                rows = array("I", heapq.merge(*parts, key=table.times.__getitem__))
            fixed = fixed or before.timeline.header
            remains = remains if any(remains) else Remains.of(before.timeline)
        if remains.derived and len(rows) > 1 and table.shape(rows[-1]).event is Event.EXIT:
            rows = rows[:-1]
        if fixed:
            # The lines' own fields hold, so that an export can be edited.
            lines = header.job
            job = replace(fixed.job, role=lines.role, rank=lines.rank, host=lines.host)
            job = replace(job, run=lines.run, metadata=lines.metadata)
            origin = fixed.origin if _is_loose(fixed) else _IMPORTED
            header = replace(fixed, job=job, birth="", origin=origin, ring_dir="")
        first = min(map(table.times.__getitem__, rows))
        last = max(map(table.times.__getitem__, rows))
        if not last - LIMIT_NS < header.offset_ns <= first:
            header = replace(header, start_ns=first, offset_ns=0, clock="")
        self._new += len(fresh)
        self._drafts[stem] = Draft(header, rows, remains)

    def _processes(self) -> Iterator[tuple[Header, tuple[int, int]]]:
        """Yields all processes that the run will have, with their first and last times."""
        for stem, process in self._known.items():
            if stem not in self._drafts:
                yield process.timeline.header, _period(process.timeline)
        times = self._table.times
        for header, rows, _ in self._drafts.values():
            yield header, (times[rows[0]], max(times[row] for row in rows[-100:]))

    def _rows_of(self, header: Header) -> Rows:
        stem = file_names.stem_of(header)
        return self._drafts[stem].rows if stem in self._drafts else self._load(self._known[stem])

    def add_loose(self, ranks: dict[_Rank, Rows]) -> None:
        """Plans a journal for each attempt among lines that are not from an export."""
        ordered = self._with_earlier_imports(ranks)
        if ordered:
            self._draft_attempts(ordered)
            self._place()

    def _with_earlier_imports(self, ranks: dict[_Rank, Rows]) -> dict[_Rank, Rows]:
        """Returns all rows, in order, of each rank with new ones, and drops its old journals."""
        table = self._table
        present = defaultdict(list)
        for header, period in self._processes():
            present[_rank(header)].append((header, period))
        ordered = {}
        for rank, rows in sorted(ranks.items()):
            for header, (low, high) in present[rank]:
                if not _is_loose(header):
                    # That process's own journal is the better record of its time.
                    span = range(low - _MARGIN_NS, high + _MARGIN_NS)
                    rows = array("I", (row for row in rows if table.times[row] not in span))
            earlier = [header for header, _ in present[rank] if _is_loose(header)]
            old = array("I", itertools.chain.from_iterable(map(self._rows_of, earlier)))
            rows = event_order.in_order(table, rows)
            if not (fresh := table.without(rows, old) if old else rows):
                continue
            self._new += len(fresh)
            ordered[rank] = event_order.in_order(table, [*old, *fresh]) if old else rows
            for header in earlier:
                self._drafts.pop(file_names.stem_of(header), None)
                if self._known.pop(file_names.stem_of(header), None):
                    self._removed.append(header)
        return ordered

    def _draft_attempts(self, ordered: dict[_Rank, Rows]) -> None:
        table = self._table
        # What some lines say of the job holds for the rest.
        given = {rank: [s.facts for s in table.shapes(rows)] for rank, rows in ordered.items()}
        everyone = _merged(list(itertools.chain.from_iterable(given.values())))
        for rank, rows in ordered.items():
            hosts = {facts.host for facts in given[rank]} - {""}
            usual = everyone._replace(host=min(hosts) if len(hosts) == 1 else "", world_size=0)
            for attempt in event_order.attempts(table, rows):
                own = self._facts(attempt)
                facts = _merged([own, usual])._replace(metadata=_merged([usual, own]).metadata)
                seed = repr((rank, table.times[attempt[0]], facts.host)).encode()
                process = file_names.new_id(0, hashlib.sha256(seed).hexdigest()[:12])
                header = self._header(rank, process, attempt, facts)
                header = replace(header, origin=_SIZED if own.world_size else _COUNTED)
                self._drafts[file_names.stem_of(header)] = Draft(header, attempt)

    def _place(self) -> None:
        """Settles the leader and the world sizes, which depend on all ranks."""
        processes = list(self._processes())
        ranks = {_rank(header) for header, _ in processes}
        first_role = min(
            (_is_loose(h) or not h.job.leader, h.job.role != DEFAULT_ROLE, period[0], h.job.role)
            for h, period in processes
        )[-1]
        # Ranks count across roles unless two roles have the same one.
        across = len({number for _, number in ranks}) == len(ranks)
        largest = sorted(processes, key=lambda item: -_least_world_size(item[0]))
        for header, (low, high) in processes:
            if not _is_loose(header):
                continue
            job = header.job
            beside = (
                _least_world_size(other)
                for other, (start, end) in largest
                if (across or other.job.role == job.role)
                and (other is header or (start < high and low < end) or start == low)
            )
            size = next(beside) if header.origin == _COUNTED else job.world_size
            placed = replace(job, world_size=size, leader=_rank(header) == (first_role, 0))
            if placed != job:
                draft = Draft(replace(header, job=placed), self._rows_of(header))
                self._drafts[file_names.stem_of(header)] = draft


def _least_world_size(header: Header) -> int:
    """Returns the least world size that this process shows."""
    return header.job.rank + 1 if header.origin == _COUNTED else header.job.world_size
