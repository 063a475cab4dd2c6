"""Reads every run in a directory, so that one bad run hides none of the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from recorders.errors import JournalError, RecordersError
from recorders.journal.stores import open_store
from recorders.runs.run import Location, Run

_Result = TypeVar("_Result")


def read_each_run(
    directory: Location,
    reduce: Callable[[Run], _Result],
    progress: Callable[[int, int], object],
    *,
    earlier_runs: int = 0,
) -> tuple[dict[str, _Result], dict[str, str]]:
    """Return what `reduce` makes of each run by its name, and the errors by location.

    Args:
        directory: The directory that holds the runs.
        reduce: Takes a run that has been read.
        progress: Takes the number of runs done and of all runs.
        earlier_runs: As for `Run`.

    Raises:
        JournalError: The directory cannot be listed.
    """
    parent = open_store(directory)
    try:
        stores = parent.children()
    except OSError as error:
        raise JournalError(f"Cannot list {parent.location}: {error}") from error
    results = {}
    errors = {}
    for done, store in enumerate(stores):
        try:
            run = Run(store, earlier_runs=earlier_runs)
            if run.refresh(lambda *_, done=done: progress(done, len(stores))).processes:
                results[run.name] = reduce(run)
        except RecordersError as error:
            errors[store.location] = str(error)
        except Exception as error:
            # Even a fault of ours on one run must not hide the others.
            errors[store.location] = f"Cannot summarize {store.location}: {error!r}"
    return results, errors
