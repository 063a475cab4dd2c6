"""Compacts the journals of a run's finished processes, and drops old events if asked."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from recorders.errors import JournalError
from recorders.journal import file_names, format
from recorders.journal.compacted.drop import DropPlan
from recorders.journal.compacted.local_files import Changed, remove_drafts
from recorders.journal.compacted.rewrite import StoredJournal, files_by_journal
from recorders.journal.markers import marked_busy
from recorders.journal.processes import Processes
from recorders.journal.stores import open_store
from recorders.journal.stores.base import Store
from recorders.journal.stores.compacted import CompactedStore
from recorders.journal.stores.locations import is_url, last_part
from recorders.runs.drop_events import Drop, plan_drops
from recorders.runs.search import runs_below

#: Deflate, syncing and uploading all let other threads run.
_JOURNALS_AT_ONCE = 4
_TRIES = 4
_PROGRESS_SECONDS = 0.2


@dataclass(kw_only=True)
class Compaction:
    """What compacting a run did, or in a dry run would do."""

    location: str
    #: What all its journals take.
    bytes_before: int = 0
    bytes_after: int = 0
    #: Counts of journals: those rewritten, and those whose processes still run.
    rewritten: int = 0
    running: int = 0
    dropped_events: int = 0
    #: What could not be done, in sentences. Nothing is lost by it.
    errors: list[str] = field(default_factory=list)


def find_runs(location: str) -> list[tuple[str, CompactedStore]]:
    """Return the run that is there, or else the runs below it, each with its name.

    Raises:
        JournalError: There is no run, or the directory cannot be listed.
    """
    store = open_store(location)

    def is_run(candidate: Store) -> bool:
        # The files are taken as they are stored, since a damaged run cannot be listed otherwise.
        return bool(files_by_journal(candidate.files()))

    def may_be_run(candidate: Store) -> bool:
        try:
            return is_run(candidate)
        except OSError:
            return True

    try:
        if is_run(store.stored):
            return [(last_part(store.location), store)]
    except OSError as error:
        raise JournalError(f"Cannot list {store.location}: {error}") from error
    errors: dict[str, str] = {}
    found = runs_below(store.stored, lambda stores: map(may_be_run, stores), errors)
    runs = [(name, CompactedStore(run)) for name, run in found]
    if errors:
        raise JournalError(next(iter(errors.values())))
    if not runs:
        raise JournalError(
            f"There is no journal in {store.location}. Give a run's directory, DIR/RUN, or the "
            "directory that holds the runs."
        )
    return runs


def compact_run(
    store: CompactedStore,
    *,
    drop_before_ns: int | None = None,
    dry_run: bool = False,
    announce: Callable[[Drop], object] = lambda drop: None,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Compaction:
    """Compact a run. A journal that cannot be compacted is left as it is, and reported.

    Args:
        store: The run's directory.
        drop_before_ns: Drop the events before this time, in epoch nanoseconds.
        dry_run: Work out the result, and rewrite nothing.
        announce: Is told which events will go, before any does.
        progress: Takes the bytes done and the bytes to do.
    """
    result = Compaction(location=store.location)
    try:
        with contextlib.ExitStack() as markers:
            _compact(store, result, drop_before_ns, dry_run, announce, progress, markers)
    except JournalError as error:
        result.errors.append(str(error))
    except OSError as error:
        result.errors.append(f"Cannot read {store.location}: {error}")
    if not dry_run and not is_url(store.location):
        remove_drafts(store.location)
    return result


def _compact(
    store: CompactedStore,
    result: Compaction,
    drop_before_ns: int | None,
    dry_run: bool,
    announce: Callable[[Drop], object],
    progress: Callable[[int, int], object],
    markers: contextlib.ExitStack,
) -> None:
    # Listed before their processes are looked at, so that any later write shows as a change.
    listed = files_by_journal(store.stored.files())
    journals = {name: StoredJournal(store.stored, name, files) for name, files in listed.items()}
    result.bytes_before = sum(journal.stored_bytes for journal in journals.values())
    result.bytes_after = result.bytes_before
    if drop_before_ns is None and all(journal.is_compact for journal in journals.values()):
        return
    finished = _finished_stems(store)
    result.running = sum(_stem(name) not in finished for name in journals)
    journals = {name: journal for name, journal in journals.items() if _stem(name) in finished}
    if any(finished.values()) and not dry_run:
        try:
            markers.enter_context(marked_busy(store, "compact"))
        except OSError as error:
            raise JournalError(
                f"Cannot compact {store.location}: {error.strerror or error}."
            ) from error
        # An import may have come and gone since the first listing.
        listed = files_by_journal(store.stored.files())
        journals = {
            name: StoredJournal(store.stored, name, listed[name])
            if finished[_stem(name)]
            else journal
            for name, journal in journals.items()
            if name in listed
        }
    plans: Mapping[str, DropPlan] = {}
    if drop_before_ns is not None:
        try:
            drop = plan_drops(store, journals, drop_before_ns, progress)
        except JournalError as error:
            result.errors.append(str(error))
        else:
            announce(drop)
            plans = drop.plans

    def compact(journal: StoredJournal) -> int | OSError:
        try:
            return _compact_journal(store, journal, plans.get(journal.name), dry_run=dry_run)
        except OSError as error:
            return error

    total = sum(journal.size for journal in journals.values())
    done = 0
    pool = ThreadPoolExecutor(_JOURNALS_AT_ONCE)
    try:
        futures = [pool.submit(compact, journal) for journal in journals.values()]
        for journal, future in zip(journals.values(), futures, strict=True):
            while not wait([future], _PROGRESS_SECONDS).done:
                progress(done + journal.position, total)
            outcome = future.result()
            done += journal.size
            progress(done, total)
            if isinstance(outcome, OSError):
                reason = outcome.strerror or outcome
                result.errors.append(f"Cannot compact {store.location}/{journal.name}: {reason}.")
                continue
            plan = plans.get(journal.name)
            result.bytes_after += outcome - journal.stored_bytes
            result.rewritten += plan is not None or outcome != journal.stored_bytes
            result.dropped_events += sum(item.events for item in plan.drops) if plan else 0
    finally:
        pool.shutdown(cancel_futures=True)


def _stem(journal_name: str) -> str:
    return journal_name.removesuffix(file_names.JOURNAL)


def _finished_stems(store: CompactedStore) -> dict[str, bool]:
    """Return the stems of the processes that are over, and whether each was imported."""
    processes = Processes(store, bounded=True).refresh()
    return {
        _stem(name): process.timeline.header.origin.startswith(format.IMPORTED)
        for process in processes
        if process.timeline.liveness.now_ns is None
        for name in process.reader.files
        if name.endswith(file_names.JOURNAL)
    }


def _compact_journal(
    store: CompactedStore, journal: StoredJournal, plan: DropPlan | None, *, dry_run: bool
) -> int:
    """Return how many bytes the journal takes afterwards. Raises OSError."""
    for _ in range(_TRIES - 1):
        try:
            return journal.compact(plan.edit if plan else None, dry_run=dry_run)
        except (Changed, FileNotFoundError):
            # Another compaction got in between, or the process has come back.
            files = files_by_journal(store.stored.files(journal.name)).get(journal.name, {})
            size = journal.size
            journal = StoredJournal(store.stored, journal.name, files)
            if journal.size != size:
                return journal.stored_bytes
    return journal.compact(plan.edit if plan else None, dry_run=dry_run)
