"""Answers a question about every run in a directory, so that one bad run hides no other."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from recorders.errors import RecordersError
from recorders.journal.stores import open_store
from recorders.journal.stores.base import Store
from recorders.journal.stores.locations import is_url, last_part
from recorders.runs.checksums import checksum
from recorders.runs.reader import Answer, LazyRun, Progress, Question, Reader, Result
from recorders.runs.run import Location
from recorders.runs.search import is_run, runs_below
from recorders.runs.workers.base import ClusterError, Workers, unseen_directory_error, work_clock

#: A run with this many files is not left to one worker, since several could use up the memory.
_LARGE_RUN_FILES = 4096
_LISTINGS_AT_ONCE = 16

#: An answer, the message of an error, or None for a directory that holds no journal.
_Outcome = Answer | str | None


class _Task(NamedTuple):
    location: str
    #: For a worker on another host, the checksum of the names and sizes that it should find.
    listing: str | None


def answer_for_each_run(
    reader: Reader,
    directory: Location,
    question: Question[Result],
    progress: Progress,
    *,
    hidden_runs: bool = False,
) -> tuple[dict[str, Result], dict[str, str]]:
    """Return the answer for each run by its path in the directory, and the errors by location.

    Args:
        reader: How to read them.
        directory: The directory that holds the runs, or one run.
        question: What to work out.
        progress: Takes the number of runs done and of all runs.
        hidden_runs: Whether a run that lies in the directory itself counts even if it is hidden.

    Raises:
        JournalError: The directory cannot be listed.
        ClusterError: The Ray cluster cannot do the work.
    """
    outcomes: dict[Store, _Outcome] = {}

    def are_runs(stores: Sequence[Store]) -> list[bool]:
        outcomes.update(_outcomes(reader, stores, question, progress))
        return [outcomes[store] is not None for store in stores]

    results = {}
    errors: dict[str, str] = {}
    root = open_store(directory)
    runs: Iterable[tuple[str, Store]] = [(last_part(root.location), root)]
    if not (is_run(root) and any(are_runs([root]))):
        runs = runs_below(root, are_runs, errors, hidden_runs=hidden_runs)
    for name, store in runs:
        outcome = outcomes[store]
        if isinstance(outcome, Answer):
            # Links that lead out of the directory may end in the same name.
            results[store.location if name in results else name] = outcome.result
        elif outcome:
            errors[store.location] = outcome
    return results, errors


def _outcomes(
    reader: Reader, stores: Sequence[Store], question: Question[Any], progress: Progress
) -> dict[Store, _Outcome]:
    """Return what each directory came to, from the cache where it can answer."""
    outcomes: dict[Store, _Outcome] = {}

    def show_progress(*_: int) -> None:
        progress(len(outcomes), len(stores))

    def look_up(store: Store) -> tuple[LazyRun, Answer | None]:
        run = reader.open(store, show_progress)
        return run, run.look_up(question)

    unread = []
    with contextlib.closing(_map_stores(look_up, stores)) as found:
        for run, answer in found:
            if answer:
                outcomes[run.store] = answer
            else:
                unread.append(run)
            show_progress()
    for run, outcome in _read_each(reader, unread, question):
        outcomes[run.store] = outcome
        if isinstance(outcome, Answer):
            run.keep(question, outcome)
        show_progress()
    return outcomes


def _map_stores(
    function: Callable[[Store], Result], stores: Sequence[Store]
) -> Generator[Result, None, None]:
    """Yield the results in order. For a bucket, several requests are under way at once."""
    if not stores or not is_url(stores[0].location):
        yield from map(function, stores)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as pool:
        yield from pool.map(function, stores)


def _read_each(
    reader: Reader, runs: Sequence[LazyRun], question: Question[Any]
) -> Iterator[tuple[LazyRun, _Outcome]]:
    """Yield each run once, with what it came to. Workers join in when that proves to be slow."""
    unread = dict.fromkeys(runs)
    workers = reader.workers
    started = work_clock()
    for done, run in enumerate(runs):
        if workers and workers.is_worthwhile(work_clock() - started, done, len(unread)):
            for finished, outcome in _read_on(workers, reader, list(unread), question):
                del unread[finished]
                yield finished, outcome
            break
        del unread[run]
        yield run, _try_work_out(run, question)
    for run in unread:
        yield run, _try_work_out(run, question)


def _try_work_out(run: LazyRun, question: Question[Any]) -> _Outcome:
    try:
        return run.work_out(question)
    except ClusterError:
        raise
    except RecordersError as error:
        return str(error)
    except Exception as error:
        # Even a fault of ours on one run must not hide the others.
        return f"Cannot summarize {run.store.location}: {error!r}"
    finally:
        run.forget_journals()


def _read_on(
    workers: Workers, reader: Reader, runs: Sequence[LazyRun], question: Question[Any]
) -> Iterator[tuple[LazyRun, _Outcome]]:
    """Yield the runs for which the workers found what this process would have."""
    sent = []
    tasks = []
    for run, sizes in zip(runs, _map_stores(_sizes, [run.store for run in runs]), strict=True):
        if 0 < len(sizes) < _LARGE_RUN_FILES:
            sent.append(run)
            tasks.append(_Task(run.store.location, checksum(sizes) if workers.is_remote else None))
    function = partial(_do_task, replace(reader, workers=None, cache=None), question)
    for index, outcome in workers.map(function, tasks):
        # Another host cannot see this one's rings and processes, and may have another scheduler.
        conditions = outcome.conditions if isinstance(outcome, Answer) else None
        if not workers.is_remote or (conditions and conditions.hold_for(sent[index].store)):
            yield sent[index], outcome


def _do_task(reader: Reader, question: Question[Any], task: _Task) -> _Outcome:
    """Read one run in a worker."""
    run = reader.open(task.location, lambda *_: None)
    outcome = _try_work_out(run, question)
    if task.listing is None:
        return outcome
    sizes = _sizes(run.store)
    if not sizes:
        raise unseen_directory_error(task.location, socket.gethostname())
    return outcome if checksum(sizes) == task.listing else None


def _sizes(store: Store) -> dict[str, int]:
    try:
        return store.files()
    except OSError:
        return {}
