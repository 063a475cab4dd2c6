"""Adds to a run what only the supervisor saw: how its command ended, and what it last printed."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from recorders import _encoding
from recorders._encoding import FILLER, RECORD, Batch
from recorders.analysis.timeline.header import Header
from recorders.capture.supervisor_link import Registration
from recorders.config.load import load_config
from recorders.config.masking import known_secrets
from recorders.events import Entry, Event
from recorders.job.identity import identify
from recorders.job.run_name import check_run_name
from recorders.journal import file_names, host
from recorders.journal.processes import Process, Processes
from recorders.journal.stores import open_store
from recorders.journal.stores.base import Store
from recorders.journal.stores.locations import run_location
from recorders.journal.writer import write_journal, write_tail
from recorders.runs.stderr_text import saved_text
from recorders.runs.supervisor import ChildResult

#: A device works ahead of its host, so a few steps may still begin after an error was printed.
_STEPS_AHEAD_NS = 5 * 10**9
#: With no step to go by, output counts as the failure's if it is no older than this. NCCL may
#: warn of a broken link, and then wait ten minutes before it gives up.
_RECENT_NS = 15 * 60 * 10**9
_LOCAL_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


@dataclass(frozen=True, kw_only=True)
class CommandEnd:
    """Where a command's end was recorded."""

    run_dir: str
    #: The processes of that run which the command started here.
    headers: Sequence[Header]
    #: The command recorded nothing itself, so the whole attempt was written for it.
    is_whole_attempt: bool = False


def record_end(child: ChildResult, environ: Mapping[str, str]) -> CommandEnd | None:
    """Recover the rings of the command's processes, and add how each ended.

    Returns:
        None if the command's processes left no journal.

    Raises:
        OSError, RecordersError: The run's directory or the configuration cannot be used.
    """
    if not child.registered:
        return _record_attempt(child, environ)
    # A process may measure several times over. Only the last time was cut short by its end.
    last = {(found.pid, found.process_start_id): found for found in child.registered}
    read: dict[Registration, Process] = {}
    for found in child.registered:
        store = open_store(found.run_dir)
        reader = Processes(store, prefix=f"{found.stem}.", ring_dirs=[found.ring_dir], bounded=True)
        for process in reader.refresh():
            if last[found.pid, found.process_start_id] is found:
                read[found] = process
    if not read:
        return None
    ended = {found: p for found, p in read.items() if p.timeline.liveness.now_ns is None}
    holder = _holder(child, ended) if child.status else None
    for found, process in ended.items():
        entries = _ending(child, found, process, only=len(last) == 1)
        if found is holder:
            is_local = found.pid == child.pid or _stays_on_this_host(child, environ)
            mono_ns = entries[-1].time_ns if entries else process.timeline.last_seen_ns
            details = _evidence(child, environ, _recent_ns(child, process), is_local=is_local)
            entries.append(Entry(Event.EXIT, mono_ns, details=details))
        _append(open_store(found.run_dir), process, entries)
    run_dir = (holder or next(reversed(read))).run_dir
    headers = [p.timeline.header for found, p in read.items() if found.run_dir == run_dir]
    return CommandEnd(run_dir=run_dir, headers=headers)


def _holder(child: ChildResult, ended: Mapping[Registration, Process]) -> Registration | None:
    """Return the process that keeps the command's evidence: itself, or its latest that failed."""

    def suitability(found: Registration) -> tuple[bool, bool, int]:
        timeline = ended[found].timeline
        attempts = timeline.state.attempts
        has_failed = bool(attempts) and bool(attempts[-1].verdict or not attempts[-1].end)
        return found.pid == child.pid, has_failed, timeline.header.start_ns

    return max(ended, key=suitability, default=None)


def _stays_on_this_host(child: ChildResult, environ: Mapping[str, str]) -> bool:
    """Return whether the output is surely this host's, as that of `srun` or a script is not."""
    is_one_task = "SLURM_STEP_ID" in environ or "LOCAL_RANK" in environ
    return is_one_task or any(os.path.basename(w) in _LOCAL_LAUNCHERS for w in child.command[:3])


def _recent_ns(child: ChildResult, process: Process) -> int:
    """Return the moment before which the job has shown that it got over what it printed."""
    state = process.timeline.state
    first_step = state.attempts[-1].first_step_end if state.attempts else None
    if first_step is None:
        return child.end_mono_ns - _RECENT_NS
    ended = state.attempts[-1].end
    # The job's end closes an open step, and that is no progress.
    position = state.attempts[-1].position
    is_cut_short = ended and position and state.progress == ended.time
    progress_ns = position.since if position and is_cut_short else state.progress
    return max(min(first_step.time, progress_ns), progress_ns - _STEPS_AHEAD_NS)


def _evidence(
    child: ChildResult, environ: Mapping[str, str], recent_mono_ns: int, *, is_local: bool
) -> dict[str, Any]:
    """Return the details of an `EXIT` that decides no outcome, and only holds evidence."""
    details: dict[str, Any] = {"command_status": child.status, "is_local": is_local}
    if child.stderr:
        secrets = known_secrets(child.command, environ)
        details["stderr"], details["stderr_old_lines"] = saved_text(
            child.stderr, secrets, recent_mono_ns
        )
    if child.oom_kills is not None:
        details["oom_kills"] = child.oom_kills
    return details


def _exit(status: int) -> dict[str, Any]:
    if status >= 0:
        return {"code": status}
    try:
        return {"signal": signal.Signals(-status).name}
    except ValueError:
        return {"signal": f"signal {-status}"}


def _ending(
    child: ChildResult, found: Registration, process: Process, *, only: bool
) -> list[Entry]:
    state = process.timeline.state
    attempt = state.attempts[-1] if state.attempts else None
    last_seen_ns = process.timeline.last_seen_ns
    if found.pid == child.pid:
        entries = [Entry(Event.EXIT, child.end_mono_ns, details=_exit(child.status))]
        # After `os._exit(0)`, only the status says that all went well.
        if not child.status and attempt and not attempt.end:
            entries.append(Entry(Event.END_JOB, child.end_mono_ns))
        return entries
    # A launcher or a shell stands in between, and its status need not be this process's.
    if not attempt or attempt.end or attempt.verdict:
        return []
    if found.stem in child.signalled:
        number, when = child.signalled[found.stem]
        details = _exit(-number) if only else {**_exit(-number), "sent_to": "launcher"}
        return [Entry(Event.EXIT, max(when, last_seen_ns), details=details)]
    if only and child.status > 128 and child.status - 128 in signal.valid_signals():
        return [Entry(Event.EXIT, last_seen_ns, details=_exit(128 - child.status))]
    return []


def _append(store: Store, process: Process, entries: list[Entry]) -> None:
    if not entries:
        return
    header = process.timeline.header
    first = process.timeline.state.next
    batch = next(_encoding.encode(entries))
    data = batch.records
    # An empty ring's tail has this very name, and a reader may be holding it. A record whose
    # number has been seen is skipped, so begin one earlier.
    if first and file_names.tail_name(header, first) in process.reader.files:
        first -= 1
        data = RECORD.pack(0, 0, FILLER) + data
    write_tail(store, header, Batch(first, data, notes=batch.notes))


def _record_attempt(child: ChildResult, environ: Mapping[str, str]) -> CommandEnd | None:
    config = load_config(None, {}, environ)
    job = replace(identify(config, environ), pid=child.pid)
    check_run_name(job.run)
    run_dir = run_location(config.dir, job.run)
    store = open_store(run_dir)
    offset = host.offset_ns()
    # A command such as `srun` starts its workers on hosts from which they cannot register.
    prefix = file_names.prefix_of(job)
    rings = [config.ring_dir]
    for process in Processes(store, prefix=prefix, ring_dirs=rings, bounded=True).refresh():
        timeline = process.timeline
        if timeline.state.alive + timeline.header.offset_ns >= child.start_mono_ns + offset:
            return CommandEnd(run_dir=run_dir, headers=[timeline.header])
    header = Header(
        id=file_names.new_id(offset),
        job=job,
        start_ns=child.start_mono_ns,
        offset_ns=offset,
        clock=host.clock(),
        limits=config.limits,
        rates=config.rates,
        window_seconds=config.window_seconds,
        root_cause_rules=config.root_cause_rules,
    )
    ending = _exit(child.status)
    if child.status:
        is_local = _stays_on_this_host(child, environ)
        ending |= _evidence(child, environ, child.end_mono_ns - _RECENT_NS, is_local=is_local)
        ending["recorded_nothing"] = True
    entries = [
        Entry(Event.LAUNCH, child.start_mono_ns),
        Entry(Event.START_JOB, child.start_mono_ns),
        Entry(Event.EXIT, child.end_mono_ns, details=ending),
        Entry(Event.END_JOB, child.end_mono_ns),
    ]
    write_journal(store, header, entries)
    return CommandEnd(run_dir=run_dir, headers=[header], is_whole_attempt=True)
