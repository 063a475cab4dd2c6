"""What a result depends on besides the run's files: rings, live processes and the scheduler."""

from __future__ import annotations

import functools
import os
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from recorders.config.schema import Config
from recorders.journal import host, ring_recovery
from recorders.journal.processes import Process
from recorders.journal.stores.base import Store
from recorders.runs.checksums import checksum
from recorders.runs.run import Run
from recorders.runs.scheduler_facts import SchedulerReply

#: A time this far outside a run is outside it however it is rounded.
_MARGIN_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """The circumstances in which a finished run's result is true. Times are epoch seconds."""

    #: A time before the run, and one after it.
    start: float
    end: float
    #: The host that read it and those that ran it, each as `_host_id` names it.
    reading_host: str
    running_hosts: tuple[str, ...]
    #: From this time on, a host that cannot see its processes takes them all for dead.
    silent_from: float
    #: Where its processes on the reading host kept their rings.
    ring_dirs: tuple[str, ...]
    replies: tuple[SchedulerReply, ...]

    def hold_for(self, store: Store) -> bool:
        """Return whether the run's files would give this result here and now."""
        here = _this_host()
        # A process's own host may see that it lives, however long it has been silent.
        is_foreign = here != self.reading_host
        if is_foreign and (here in self.running_hosts or time.time() < self.silent_from):
            return False
        if has_rings(store, self.ring_dirs):
            return False
        return all(reply.is_unchanged() for reply in self.replies)

    def without_final_replies(self) -> Conditions:
        """Return the conditions that are worth checking again on a host like this one."""
        replies = (reply for reply in self.replies if has_slurm() and not reply.is_final)
        return replace(self, replies=tuple(replies))


def conditions_of(run: Run, replies: Iterable[SchedulerReply]) -> Conditions | None:
    """Return what the results of a run that has been read depend on, or None if it is not over."""
    timelines = [process.timeline for process in run.processes]
    headers = [timeline.header for timeline in timelines]
    clock = host.clock()
    ring_dirs = tuple(sorted({header.ring_dir for header in headers if header.clock == clock}))
    if any(timeline.now is not None for timeline in timelines) or has_rings(run.store, ring_dirs):
        return None
    heard = [
        (_last_heard(process), process.timeline.header.silence_seconds) for process in run.processes
    ]
    # A process whose clock is far ahead counts as dead until the reader's clock comes near.
    if any(silence and moment > time.time() + silence / 2 for moment, silence in heard):
        return None
    edges = [
        attempt.timeline.epoch(mono_ns)
        for attempt in run.leader_ledger.attempts
        for mono_ns in (attempt.start.time - attempt.gap, attempt.until)
    ]
    # A result may cover the earlier runs under the same name too.
    edges += [own.epoch(attempt.start.time) for own in timelines for attempt in own.state.attempts]
    return Conditions(
        start=min(edges, default=0.0) - _MARGIN_SECONDS,
        end=max(edges, default=0.0) + _MARGIN_SECONDS,
        reading_host=_this_host(),
        running_hosts=tuple(sorted(map(_host_id, {header.clock for header in headers} - {""}))),
        silent_from=max((moment + silence for moment, silence in heard if silence), default=0.0),
        ring_dirs=ring_dirs,
        replies=tuple(replies),
    )


def has_rings(store: Store, more_dirs: Iterable[str] = ()) -> bool:
    """Return whether this host has a ring of the run, after recovering those that it can."""
    directories = {Config.ring_dir, os.environ.get("RECORDERS_RING_DIR", ""), *more_dirs}
    return bool(ring_recovery.rings_of(store, directories))


def has_slurm() -> bool:
    """Return whether this host has a command with which to ask Slurm."""
    return _has_slurm_on(os.environ.get("PATH"))


@functools.cache
def _has_slurm_on(search_path: str | None) -> bool:
    return any(shutil.which(command, path=search_path) for command in ("sacct", "squeue"))


def _last_heard(process: Process) -> float:
    """Return the epoch seconds from which readers on other hosts count the process's silence."""
    timeline = process.timeline
    shift_ns = timeline.state.status.get("clock_shift_ns")
    mono_ns = max(timeline.last_seen_ns, process.reader.promised[1], timeline.header.start_ns)
    return timeline.epoch(mono_ns + (shift_ns if isinstance(shift_ns, int) else 0))


@functools.cache
def _this_host() -> str:
    return _host_id(host.clock())


def _host_id(clock: str) -> str:
    return checksum(clock)[:12]
