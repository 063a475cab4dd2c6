"""Chooses which of a run's old events can be dropped without changing its summary."""

from __future__ import annotations

import errno
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from recorders.analysis.summarize import build_rank_ledgers, build_summary, leader_of
from recorders.analysis.timeline.timeline import Timeline
from recorders.errors import JournalError
from recorders.journal import file_names
from recorders.journal.compacted.container import Read
from recorders.journal.compacted.drop import DropPlan, plan_drop
from recorders.journal.compacted.rewrite import StoredJournal
from recorders.journal.processes import Process, Processes
from recorders.journal.stores.base import Store
from recorders.journal.stores.locations import last_part

#: Each round keeps the events that the last one showed a need for.
_MAX_ROUNDS = 8
_DAY_NS = 86400 * 10**9
_WEEK_NS = 7 * _DAY_NS
#: The epoch was a Thursday.
_FIRST_MONDAY_NS = 4 * _DAY_NS
#: An edge that was rounded to a microsecond may lie this far from its event.
_ROUNDING_NS = 10**4


class Drop(NamedTuple):
    """The events that will go from one run."""

    #: By journal, for those that lose any.
    plans: dict[str, DropPlan]
    events: int
    #: The time of the latest, in epoch nanoseconds.
    until_ns: int


class _Preview:
    """A run's finished processes as they would read, in a store that cannot be written."""

    def __init__(self, store: Store, sizes: Mapping[str, int], reads: Mapping[str, Read]) -> None:
        self._store = store
        self._sizes = sizes
        self._reads = reads
        # No ring is labelled with this location, so running processes stay out.
        self.location = f"{store.location}/preview/{last_part(store.location)}"

    def files(self, prefix: str = "") -> dict[str, int]:
        return {name: size for name, size in self._sizes.items() if name.startswith(prefix)}

    def read(self, name: str, offset: int, size: int) -> bytes:
        return self._reads.get(name, partial(self._store.read, name))(offset, size)

    def versions(self) -> dict[str, str]:
        return {}

    def modified_times(self) -> dict[str, float]:
        return {}

    def children(self) -> list[Store]:
        return []

    def create(self, name: str, data: bytes) -> None:
        raise OSError(errno.EROFS, "a preview cannot be written")

    def delete(self, name: str) -> None:
        raise OSError(errno.EROFS, "a preview cannot be written")


def plan_drops(
    store: Store,
    journals: Mapping[str, StoredJournal],
    before_ns: int,
    progress: Callable[[int, int], object],
) -> Drop:
    """Return what can be dropped. The events that the summary looks into are kept.

    Args:
        store: The run's directory.
        journals: Those of the finished processes, by name.
        before_ns: Only events before this time may go. It is in epoch nanoseconds.
        progress: Takes the journals done and the journals to do.

    Raises:
        JournalError: The summary would change.
        OSError: The run cannot be read.
    """
    sizes = {
        name: size
        for name, size in store.files().items()
        if (parts := file_names.parse_name(name)) and parts.stem + file_names.JOURNAL in journals
    }
    sizes |= {name: journal.size for name, journal in journals.items()}

    def read_with(plans: Mapping[str, DropPlan]) -> dict[str, Process]:
        reads: dict[str, Read] = {name: journal.read for name, journal in journals.items()}
        reads |= {name: plan.edit(reads[name]) for name, plan in plans.items()}
        processes = Processes(_Preview(store, sizes, reads)).refresh()
        return {next(iter(process.reader.files)): process for process in processes}

    original = read_with({})
    offsets_ns = {name: process.timeline.header.offset_ns for name, process in original.items()}
    plans = {}
    for done, (name, journal) in enumerate(journals.items(), 1):
        timeline = original[name].timeline
        plans[name] = plan_drop(journal.read, journal.size, timeline, before_ns - offsets_ns[name])
        for mono_ns in _usual_edges(timeline):
            plans[name].keep_between(mono_ns - _ROUNDING_NS, mono_ns + _ROUNDING_NS)
        progress(done, len(journals))
    if not any(plan.drops for plan in plans.values()):
        return Drop(plans={}, events=0, until_ns=0)
    expected = _results(original)
    del original
    for _ in range(_MAX_ROUNDS):
        processes = read_with(plans)
        if _results(processes) == expected:
            plans = {name: plan for name, plan in plans.items() if plan.drops}
            drops = [(name, item) for name, plan in plans.items() for item in plan.drops]
            return Drop(
                plans=plans,
                events=sum(item.events for _, item in drops),
                until_ns=max((item.until_ns + offsets_ns[name] for name, item in drops), default=0),
            )
        for name, process in processes.items():
            for mono_ns in process.timeline.estimated_times:
                plans[name].keep_between(mono_ns, mono_ns)
    raise JournalError(
        f"No event of {store.location} was dropped, because its summary would have changed."
    )


def _usual_edges(timeline: Timeline) -> Iterator[int]:
    """Yield the times at which a fleet report, a comparison or a later attempt cuts a run."""
    if not timeline.job.leader:
        return
    for attempt in timeline.state.attempts:
        end_ns = attempt.end.time if attempt.end else timeline.last_seen_ns
        yield attempt.start.time
        yield attempt.progress if attempt.end else timeline.state.progress
        yield end_ns
        to_monday_ns = _FIRST_MONDAY_NS - attempt.start.time - timeline.header.offset_ns
        yield from range(attempt.start.time + to_monday_ns % _WEEK_NS, end_ns, _WEEK_NS)


def _results(processes: Mapping[str, Process]) -> object:
    """Return what must stay the same: each run that used this name, and what was estimated."""
    timelines: list[Timeline] = [process.timeline for process in processes.values()]
    leader = leader_of(timelines)
    warnings = [warning for process in processes.values() for warning in process.warnings()]
    summaries: list[str] = []
    while True:
        ranks = build_rank_ledgers(timelines, leader, len(summaries))
        if summaries and not ranks[leader.role, leader.rank].attempts:
            return summaries, warnings, [timeline.estimated_times for timeline in timelines]
        summary = build_summary(timelines, leader, ranks=ranks)
        summaries.append(json.dumps(summary.to_dict(), sort_keys=True))
