"""Answers questions about runs with the help of the cache and of workers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeVar

from recorders.journal.stores import open_store
from recorders.journal.stores.base import Store
from recorders.runs.cache.conditions import Conditions, conditions_of
from recorders.runs.cache.files import Cache, CacheFile
from recorders.runs.checksums import checksum
from recorders.runs.period import Period
from recorders.runs.run import Location, Run
from recorders.runs.scheduler_facts import collect_replies
from recorders.runs.workers.base import Workers
from recorders.runs.workers.ranks import read_on_workers

Result = TypeVar("Result")
#: Takes how much is done, and how much there is.
Progress = Callable[[int, int], object]


@dataclass(frozen=True, kw_only=True)
class Question(Generic[Result]):
    """What to work out from a run. A worker can be sent it, and the cache is keyed by it."""

    #: A function at the top of its module, whose result depends only on its arguments.
    reduce: Callable[[Run, Period], Result]
    period: Period


class Answer(NamedTuple):
    """What a question about a run came to."""

    result: Any
    #: When it stays true. None if it came from the cache, or holds only for this moment.
    conditions: Conditions | None = None


@dataclass(frozen=True, kw_only=True)
class Reader:
    """How runs are read. Neither the workers nor the cache changes a result."""

    #: As for `Run`.
    earlier_runs: int = 0
    read_all: bool = False
    workers: Workers | None = None
    cache: Cache | None = None

    def open(self, location: Location | Store, progress: Progress) -> LazyRun:
        """Return a run that has not been read yet. `progress` will get the bytes of its reading."""
        store = open_store(location) if isinstance(location, str | os.PathLike) else location
        return LazyRun(self, store, progress)

    def close(self) -> None:
        """End the workers, and keep the cache within its size."""
        if self.workers:
            self.workers.close()
        if self.cache:
            self.cache.trim()


class LazyRun:
    """A run that is read, once, only if the cache cannot answer for it."""

    def __init__(self, reader: Reader, store: Store, progress: Progress) -> None:
        self.store = store
        #: How many processes have been read. It is zero while the cache has answered.
        self.processes_read = 0
        self._reader = reader
        self._progress = progress
        self._file: CacheFile | None = None
        # Whoever has every byte read is looking for damage that a listing does not show.
        if reader.cache and not reader.read_all:
            # If the run cannot be listed, reading it will say so.
            with contextlib.suppress(OSError):
                self._file = reader.cache.file_for(store)

    @cached_property
    def run(self) -> Run:
        """The run, which is read at the first use of this."""
        workers = self._reader.workers
        run = Run(
            self.store,
            earlier_runs=self._reader.earlier_runs,
            read_all=self._reader.read_all,
            read_elsewhere=partial(read_on_workers, workers) if workers else None,
        ).refresh(self._progress)
        self.processes_read = len(run.processes)
        return run

    def answer(self, question: Question[Result]) -> Result | None:
        """Return the answer, or None if the directory holds no journal."""
        answer = self.look_up(question)
        if answer is None:
            answer = self.work_out(question)
            self.keep(question, answer)
        result: Result | None = answer.result if answer else None
        return result

    def look_up(self, question: Question[Any]) -> Answer | None:
        """Return the answer from the cache, if it has one that is still true."""
        cached = self._file.load(partial(self._key, question)) if self._file else None
        return Answer(cached.result) if cached else None

    def work_out(self, question: Question[Any]) -> Answer | None:
        """Return the answer from the journals, or None if there are none."""
        if not self.run.processes:
            return None
        with collect_replies() as replies:
            result = self.run.answer(lambda run: question.reduce(run, question.period))
        return Answer(result, conditions_of(self.run, replies))

    def keep(self, question: Question[Any], answer: Answer | None) -> None:
        """Put an answer in the cache, if the run is over."""
        if self._file and answer and answer.conditions:
            self._file.save(partial(self._key, question), answer.conditions, answer.result)

    def forget_journals(self) -> None:
        """Free the memory that the run took when it was read."""
        vars(self).pop("run", None)

    def _key(self, question: Question[Any], start: float, end: float) -> str:
        """Return the same text for all questions that mean the same to a run between two times."""
        name = f"{question.reduce.__module__}.{question.reduce.__qualname__}"
        period = asdict(question.period.clamped(start, end))
        return checksum(name, period, self._reader.earlier_runs)
