"""Has workers read the journals of one run, and send back readers that have reached their ends.

What is unpickled here comes from the workers alone, and never from a run's directory.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import socket
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from recorders.errors import RecordersError
from recorders.journal.processes import Unread
from recorders.journal.reader import ProcessReader
from recorders.journal.stores import open_store
from recorders.journal.stores.base import Store
from recorders.journal.stores.locations import is_url
from recorders.runs.workers.base import Workers, unseen_directory_error, work_clock

#: Fewer journals are left to the caller, which shows progress within each.
_LEAST_JOURNALS = 8
#: A task has as many journals as it can while there are still this many tasks, up to a limit.
_TASKS = 32
_MAX_JOURNALS_IN_TASK = 64


class _Task(NamedTuple):
    location: str
    #: The same in all tasks of one reading, so that a worker lists the directory only once.
    reading_id: bytes
    pickled_work: bytes


def read_on_workers(
    workers: Workers, store: Store, work: Sequence[Unread]
) -> Iterator[tuple[int, ProcessReader]]:
    """Yield indexes into `work` with their readers. The caller reads those that are left out."""
    location = store.location
    # A bucket is mostly waited for, which the caller's threads do better than a few processes.
    if not workers.is_remote and (len(work) < _LEAST_JOURNALS or is_url(location)):
        return
    # What a journal costs depends on its digest and on the file system, so the first are timed.
    started = work_clock()
    for done, item in enumerate(work):
        if workers.is_worthwhile(work_clock() - started, done, len(work) - done):
            for index, reader in _hand_over(workers, store, work[done:]):
                yield done + index, reader
            return
        item.read(location, lambda _: None)
        yield done, item.reader
        # The first is usually the leader's, which costs more than the rest.
        if not done:
            started = work_clock()


def _hand_over(
    workers: Workers, store: Store, work: Sequence[Unread]
) -> Iterator[tuple[int, ProcessReader]]:
    location = store.location
    size = min(_MAX_JOURNALS_IN_TASK, len(work) // _TASKS + 1)
    reading_id = os.urandom(8)
    tasks = [
        _Task(location, reading_id, _dumps(work[start : start + size], store))
        for start in range(0, len(work), size)
    ]
    do_task = functools.partial(_do_task, is_remote=workers.is_remote)
    for task_index, data in workers.map(do_task, tasks):
        for index, reader in _Unpickler(data, store).load():
            yield task_index * size + index, reader


def _do_task(task: _Task, *, is_remote: bool) -> bytes:
    store, sizes = _listed(task.location, task.reading_id)
    if is_remote and not sizes:
        raise unseen_directory_error(task.location, socket.gethostname())
    readers = []
    item: Unread
    for index, item in enumerate(_Unpickler(task.pickled_work, store).load()):
        # On another host, a shared file system may be behind.
        if all(sizes.get(name, 0) >= size for name, size in item.files.items()):
            # The caller tries too, and reports the error if it meets it again.
            with contextlib.suppress(OSError, RecordersError):
                item.read(task.location, lambda _: None)
                readers.append((index, item.reader))
    return _dumps(readers, store)


@functools.lru_cache(maxsize=1)
def _listed(location: str, reading_id: bytes) -> tuple[Store, dict[str, int]]:
    """Return a store and its files. It knows segments and compacted journals once it has listed."""
    store = open_store(location)
    try:
        return store, store.files()
    except OSError:
        return store, {}


def _own_store() -> Store:
    """Stand for the store in a pickle. `_Unpickler` puts the receiver's own in its place."""
    raise NotImplementedError


def _dumps(value: object, store: Store) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {type(store): lambda _: (_own_store, ())}
    pickler.dump(value)
    return buffer.getvalue()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, store: Store) -> None:
        super().__init__(io.BytesIO(data))
        self._store = store

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _own_store.__name__):
            # Not a method of this object, which would then be in a cycle with all that it loaded.
            store = self._store
            return lambda: store
        return super().find_class(module, name)
