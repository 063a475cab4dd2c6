"""Reads a run from its directory, from outside the job."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from datetime import datetime
from typing import TypeVar

from recorders.analysis.diagnosis.ranks import RankKey
from recorders.analysis.goodput.attempts import RankLedger
from recorders.analysis.summarize import build_rank_ledgers, build_summary, leader_of
from recorders.analysis.timeline.settings import Rates
from recorders.config.convert import convert
from recorders.config.ranges import Range
from recorders.errors import ConfigError, JournalError
from recorders.events import Entry
from recorders.interchange.timestamps import parse_time
from recorders.job.model import Job
from recorders.journal.history import UnusableDigestError
from recorders.journal.processes import Process, Processes, ReadElsewhere
from recorders.journal.stores import open_store
from recorders.journal.stores.base import Store
from recorders.journal.stores.locations import last_part
from recorders.runs.scheduler_facts import ask_scheduler
from recorders.summary import Summary

Location = str | os.PathLike[str]
Moment = float | datetime | str | None
Interval = tuple[Moment, Moment]
_MAX_DAMAGE_WARNINGS = 20
#: After this many journals have proved damaged behind their digests, all are read whole.
_MAX_UNUSABLE_DIGESTS = 8
_Answer = TypeVar("_Answer")


class Run:
    """A run's directory. Each `refresh` reads only what is new."""

    def __init__(
        self,
        location: Location | Store,
        *,
        earlier_runs: int = 0,
        read_all: bool = False,
        reopens: bool = False,
        read_elsewhere: ReadElsewhere | None = None,
    ) -> None:
        """Read nothing yet.

        Args:
            location: The run's directory.
            earlier_runs: How far to go back among the runs that used this name.
            read_all: Read every byte. Otherwise a large run is read from its journals' ends, and
                the rest on demand, so what looks into a timeline should go through `answer`.
            reopens: Begin again at a journal's end as it grows, to follow a run for days.
            read_elsewhere: Has other processes share the reading of the journals.
        """
        self.store = open_store(location) if isinstance(location, str | os.PathLike) else location
        self.earlier_runs = earlier_runs
        self.read_all = read_all
        #: As for `build_summary`.
        self.finds_stragglers = True
        self._reader = Processes(
            self.store, use_digests=not read_all, reopens=reopens, read_elsewhere=read_elsewhere
        )
        #: Every process that has a journal here, those of earlier runs too.
        self.processes: list[Process] = []
        self._ranks: dict[RankKey, RankLedger] | None = None

    def refresh(self, progress: Callable[[int, int], object] | None = None) -> Run:
        """Read what is new, calling `progress` with the bytes read and to read.

        Raises:
            JournalError: The directory cannot be read.
        """
        try:
            self.processes = self._reader.refresh(progress)
            self._ranks = None
        except OSError as error:
            raise JournalError(f"Cannot read {self.store.location}: {error}") from error
        return self

    def earlier(self) -> Run:
        """Return the run that had this name before, from the same reading. It may be empty."""
        run = copy.copy(self)
        run.earlier_runs += 1
        run._ranks = None
        return run

    def answer(self, question: Callable[[Run], _Answer]) -> _Answer:
        """Return `question(self)`. If it meets damage behind a digest, read that and ask again."""
        for _ in range(_MAX_UNUSABLE_DIGESTS):
            try:
                return question(self)
            except UnusableDigestError:
                self.refresh()
        self._reader = Processes(self.store)
        return question(self.refresh())

    @property
    def name(self) -> str:
        """The name of its directory. A copied or imported run may have recorded another."""
        return last_part(self.store.location)

    @property
    def leader(self) -> Job:
        """The latest process of the rank that owns goodput. Raises JournalError if none."""
        if not self.processes:
            raise no_journal_error(self.store)
        return leader_of([process.timeline for process in self.processes])

    @property
    def ranks(self) -> dict[RankKey, RankLedger]:
        """Every rank's attempts, by role and rank."""
        if self._ranks is None:
            timelines = [process.timeline for process in self.processes]
            self._ranks = build_rank_ledgers(timelines, self.leader, self.earlier_runs)
        return self._ranks

    @property
    def leader_key(self) -> RankKey:
        """The leader's role and rank, which is its key in `ranks`."""
        leader = self.leader
        return leader.role, leader.rank

    @property
    def leader_ledger(self) -> RankLedger:
        """The leader's attempts."""
        return self.ranks[self.leader_key]

    def summary(
        self,
        since: Moment = None,
        until: Moment = None,
        *,
        exclude: Iterable[Interval] = (),
        **rates: float | None,
    ) -> Summary:
        """Return the summary of what has been read. The arguments are those of `summarize`."""
        if unknown := rates.keys() - {item.name for item in fields(Rates)}:
            known = ", ".join(item.name for item in fields(Rates))
            raise ConfigError(f"Unknown rate {min(unknown)!r}. The rates are {known}.")
        intervals = list(exclude)
        return self.answer(lambda run: run._summary(since, until, intervals, rates))

    def _summary(
        self, since: Moment, until: Moment, exclude: list[Interval], rates: dict[str, float | None]
    ) -> Summary:
        leader = self.leader
        if self.earlier_runs and self.leader_ledger.attempts:
            leader = self.leader_ledger.attempts[-1].timeline.job
        warnings = [warning for process in self.processes for warning in process.warnings()]
        if len(warnings) > _MAX_DAMAGE_WARNINGS:
            warnings[_MAX_DAMAGE_WARNINGS:] = ["More journals are damaged."]
        if not leader.leader:
            warnings.append(
                f"The leader left no journal, so the time is that of rank {leader.rank}."
            )
        return build_summary(
            [process.timeline for process in self.processes],
            leader,
            ranks=self.ranks,
            since=_nanoseconds("since", since),
            until=_nanoseconds("until", until),
            rates={name: _rate(name, value) for name, value in rates.items() if value is not None},
            exclude=[_interval_ns(interval) for interval in exclude],
            facts=ask_scheduler(self.leader_ledger),
            warnings=warnings,
            finds_stragglers=self.finds_stragglers,
        )

    def entries(self) -> Iterator[tuple[Job, Entry]]:
        """See `read_entries`."""

        def order(process: Process) -> tuple[object, ...]:
            header = process.timeline.header
            return header.job.role, header.job.rank, header.start_ns + header.offset_ns, header.id

        _ = self.leader
        for process in sorted(self.processes, key=order):
            job = process.timeline.job
            for entry in process.entries():
                yield job, entry


def no_journal_error(store: Store) -> JournalError:
    """Return the error for a directory that is not a run's."""
    return JournalError(
        f"There is no journal in {store.location}. Give the run's directory, DIR/RUN, "
        "which is runs/<run name> unless the job set `dir`."
    )


def _nanoseconds(name: str, moment: Moment) -> int | None:
    if moment is None:
        return None
    try:
        if isinstance(moment, str):
            return parse_time(moment)
        # Through microseconds, which is all that a float of epoch seconds holds.
        return round((moment.timestamp() if isinstance(moment, datetime) else moment) * 1e6) * 1000
    except (OverflowError, TypeError, ValueError):
        raise ConfigError(
            f"{name}={moment!r} is not a time. Give a datetime, epoch seconds, or RFC 3339 such "
            "as '2026-01-01T09:30:00Z'."
        ) from None


def _interval_ns(interval: Interval) -> tuple[int, int]:
    if isinstance(interval, tuple | list) and len(interval) == 2:
        start_ns = _nanoseconds("exclude", interval[0])
        end_ns = _nanoseconds("exclude", interval[1])
        if start_ns is not None and end_ns is not None and start_ns <= end_ns:
            return start_ns, end_ns
    raise ConfigError(f"exclude holds {interval!r}. Give a list of (start, end) pairs of times.")


def _rate(name: str, value: object) -> float:
    amount: float = convert(value, float, name, show=True)
    Range(allows_zero=True, most=math.inf).check(name, amount)
    return amount


def summarize(
    run_dir: Location,
    since: Moment = None,
    until: Moment = None,
    *,
    exclude: Iterable[Interval] = (),
    read_all: bool = False,
    **rates: float | None,
) -> Summary:
    """Return the summary that `recorders report` shows, for a finished or a running job.

    Args:
        run_dir: The run's directory, DIR/RUN, as a path or a URL.
        since: The start of a window: epoch seconds, a datetime or RFC 3339 text.
        until: The end of the window, in the same forms.
        exclude: Pairs of a start and an end, such as a planned outage, that count as no time.
        read_all: Read every byte of a large run too, which finds damage wherever it is.
        **rates: Values such as `price_per_hour` or `tokens_per_step`, which replace those in the
            job's config.

    Raises:
        JournalError: The directory holds no journal, or cannot be read.
        ConfigError: An argument cannot be used.
    """
    return Run(run_dir, read_all=read_all).refresh().summary(since, until, exclude=exclude, **rates)


def read_entries(run_dir: Location) -> Iterator[tuple[Job, Entry]]:
    """Return every event with the process that recorded it: process by process, each in order.

    Args:
        run_dir: The run's directory, DIR/RUN, as a path or a URL.
    """
    return Run(run_dir).refresh().entries()
