"""Tables of ranks by steps, of the time that each rank did not spend waiting for the others."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recorders.analysis.diagnosis.phrases import SYNC
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.timeline.block_sums import LOADING
from recorders.analysis.timeline.rollup import SECTION
from recorders.analysis.timeline.state import STEP

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

#: A longer run is sampled, so that a table stays within these.
_CELLS = 8_000_000
_COLUMNS = 32_768
_KEPT_CELLS = 4_000_000
#: A rank's steps before the first that is compared are passed over if there are this many.
_LEAST_SKIPPED_STEPS = 1024
#: Multiples of the golden ratio, less their whole part, are spread evenly and never repeat.
_GOLDEN_FRACTION = 0.6180339887
_SERIES = 4
#: Sections with such names may hold a wait, though they are not called `sync`.
_WAITS = re.compile(r"reduce|gather|scatter|broadcast|barrier|wait|comm|sync", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Table:
    """One attempt of one role. Times are seconds, and NaN where they are not known."""

    attempts: list[RankAttempt]
    #: How many ranks ran together, in all and on each host.
    rank_count: int
    host_sizes: Counter[str]
    #: For each column: its place in the attempt, its step, and about when it began (epoch seconds).
    places: Integers
    steps: Integers
    #: The same as `steps`, unless a column is the mean of a block of steps.
    last_steps: Integers
    times: Floats
    #: For each column, how many steps came before it; and last, how many there are.
    counts: Integers
    #: The typical time from one step to the next.
    period: float
    #: Whether waiting is marked, and whether places are step numbers rather than rows.
    synced: bool
    numbered: bool
    #: Ranks by columns, with the parts that each adds up. With `sync`, the last is all busy time.
    #: Without it, each is the time from the step's start to the end of one more part: a rank that
    #: waits in a part comes out of it no later than the rank that it waited for.
    series: list[tuple[tuple[str, ...], Floats]]
    #: By row: results of `parts`, which may otherwise have to read a journal again.
    known_parts: dict[int, dict[str, Floats]] = field(default_factory=dict)

    @cached_property
    def rows_by_host(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, attempt in enumerate(self.attempts):
            rows.setdefault(attempt.job.host, []).append(row)
        return rows

    def parts(self, row: int) -> dict[str, Floats]:
        """Return one rank's time by part, in this table's columns, which must be single steps."""
        if row not in self.known_parts:
            own = _Steps(self.attempts[row])
            self.known_parts[row] = own.parts(own.find(self.places, self.numbered))
        return self.known_parts[row]


class _Steps:
    """The finished steps of one attempt of one rank, less the first, which compiles."""

    def __init__(self, attempt: RankAttempt) -> None:
        ledger = attempt.ledger
        self._timeline = ledger.timeline
        self._base = ledger.start.rows
        self._first = max(self._base + 1, self._timeline.first_row)
        self.rows = np.arange(self._first, max(self._first, ledger.end.rows))
        rows, steps = (np.frombuffer(a, np.int64) for a in self._timeline.jumps())
        self.steps: Integers = self.rows
        if len(rows):
            jump = np.maximum(np.searchsorted(rows, self.rows, "right") - 1, 0)
            self.steps = steps[jump] + self.rows - rows[jump]
        self.rising = len(ledger.state.stretches) == 1 and bool((np.diff(self.steps) > 0).all())

    def places(self, numbered: bool) -> Integers:
        return self.steps if numbered else self.rows - self._base

    def find(self, places: Integers, numbered: bool) -> Integers:
        """The index of each place among this rank's steps, or -1."""
        own = self.places(numbered)
        index = np.minimum(np.searchsorted(own, places), len(own) - 1)
        return np.where(own[index] == places, index, -1)

    def parts(self, index: Integers) -> dict[str, Floats]:
        """Data loading, each section, and under `STEP` the rest of the step."""
        # `watch` compares only the latest steps, so the leader's earlier ones need not be fetched.
        skipped = int(index[index >= 0].min(initial=len(self.rows)))
        if _LEAST_SKIPPED_STEPS <= skipped < len(self.rows):
            index = np.where(index < 0, index, index - skipped)
        else:
            skipped = 0
        first = self._first + skipped
        count = len(self.rows) - skipped
        self_ns, recorded = self._timeline.columns(first)
        owns = np.frombuffer(self_ns, np.int64)[:count]
        found: dict[str, Floats] = {LOADING: np.zeros(count)}
        timed = np.zeros(count, bool)
        for name, pieces in recorded.items():
            if name != LOADING and not name.startswith(SECTION):
                continue
            rows = np.concatenate([np.frombuffer(p.rows, np.intc) + np.int64(b) for b, p in pieces])
            lengths = np.concatenate([np.frombuffer(p.nanoseconds, np.float32) for _, p in pieces])
            inside = (rows >= first) & (rows < first + count)
            rows = rows[inside] - first
            found[name] = np.bincount(rows, lengths[inside], count) / 1e9
            timed[rows] |= name == SECTION + SYNC if SECTION + SYNC in recorded else name != LOADING
        sections = [name for name in found if name != LOADING]
        found[STEP] = owns / 1e9 - sum(found[name] for name in sections)
        if SECTION + SYNC in found and count and np.median(found[STEP]) < -1e-4:
            # The wait lies between the steps, so it was never part of them.
            found[STEP] = found[STEP] + found[SECTION + SYNC]
        # A device may time only some steps. The others are unknown, rather than free of waiting.
        for name in (*sections, STEP) if sections else ():
            found[name] = np.where(timed, found[name], np.nan)
        return {name: np.append(values, np.nan)[index] for name, values in found.items()}


def medians(values: Floats, axis: int) -> Floats:
    """Like `nanmedian`, which is many times slower and warns where nothing is known."""
    ordered = np.sort(values, axis)
    known = np.expand_dims(np.count_nonzero(~np.isnan(values), axis), axis)
    low = np.take_along_axis(ordered, np.maximum(known - 1, 0) // 2, axis)
    high = np.take_along_axis(ordered, known // 2, axis)
    result: Floats = np.squeeze(low + high, axis) / 2
    return result


def groups(attempts: Sequence[RankAttempt], least_steps: int) -> Iterator[list[RankAttempt]]:
    """Yield the ranks of each attempt of each role in which several took that many steps."""
    by_role: defaultdict[str, list[RankAttempt]] = defaultdict(list)
    for attempt in attempts:
        ledger = attempt.ledger
        if ledger.end.rows - max(ledger.start.rows, ledger.timeline.first_row) > least_steps:
            by_role[attempt.job.role].append(attempt)
    for role in by_role.values():
        for group in _together(role):
            if len(group) > 1:
                yield group


def _together(role: list[RankAttempt]) -> list[list[RankAttempt]]:
    """Groups the attempts that ran at the same time."""
    found: list[dict[int, RankAttempt]] = []
    end = 0
    for attempt in sorted(role, key=lambda attempt: attempt.start_ns):
        middle = (attempt.start_ns + attempt.progress_ns) // 2
        if not found or attempt.job.rank in found[-1] or middle > end:
            found.append({})
        found[-1][attempt.job.rank] = attempt
        end = max(end, attempt.progress_ns) if len(found[-1]) > 1 else attempt.progress_ns
    return [[group[rank] for rank in sorted(group)] for group in found]


def series_names(attempts: Sequence[RankAttempt]) -> tuple[list[tuple[str, ...]], bool]:
    """Return what to add up for each series, and whether waiting is marked."""
    states = [attempt.ledger.timeline.state for attempt in attempts]
    used = Counter(
        name for state in states for name, s in state.sections.items() if s.count or s.owns
    )
    shared = [name for name, count in used.items() if 2 * count > len(attempts)]
    loads = sum(LOADING in state.labels for state in states) * 2 > len(attempts)
    sums: list[tuple[str, ...]] = [(LOADING,)] if loads else []
    if SYNC in shared:
        return [*sums, (LOADING, *(SECTION + name for name in used if name != SYNC), STEP)], True
    names: tuple[str, ...] = (LOADING,)
    for name in shared:
        # Of two ranks, the one that waits in DDP's backward pass would look like the slow one.
        if _WAITS.search(name) or (len(attempts) == 2 and "backward" in name.lower()):
            break
        names += (SECTION + name,)
        sums.append(names)
    return sums[: _SERIES - 1] + sums[_SERIES - 1 :][-1:], False


def model_of(attempts: list[RankAttempt]) -> RankAttempt:
    """Return a rank that got as far as most, and that `watch` has trimmed no further than most."""
    spans = sorted(attempts, key=lambda m: m.ledger.end.rows - m.ledger.timeline.first_row)
    return spans[(len(spans) - 1) // 2]


def step_table(attempts: list[RankAttempt], everyone: list[RankAttempt]) -> Table:
    """Return a table of the steps of some of the ranks that ran together."""
    sums, synced = series_names(everyone)
    numbered = all(_Steps(attempt).rising for attempt in attempts)
    model = model_of(attempts)
    own = _Steps(model)
    parts = own.parts(np.arange(len(own.rows)))
    lengths = sum(parts.values(), np.zeros(len(own.rows)))
    chosen = np.flatnonzero(~np.isnan(lengths))
    chosen = chosen if len(chosen) > 1 else np.arange(len(own.rows))
    period = float(np.nan_to_num(medians(lengths[chosen], 0)))
    room = max(64, min(_COLUMNS, _CELLS // (len(attempts) * max(1, len(sums)))))
    if len(chosen) > room:
        # Unevenly spaced, so that the sample does not beat with what a loop does every n steps.
        jitter = np.arange(room) * _GOLDEN_FRACTION % 1
        picks = ((np.arange(room) + jitter) * len(chosen) / room).astype(int)
        chosen = np.unique(chosen[[*picks, -1]])
    places = own.places(numbered)[chosen]

    series = [(names, np.empty((len(attempts), len(places)), np.float32)) for names in sums]
    known_parts = {}
    for row, attempt in enumerate(attempts if series else ()):
        steps = _Steps(attempt)
        found = steps.parts(steps.find(places, numbered))
        if len(attempts) * len(places) * len(found) <= _KEPT_CELLS:
            known_parts[row] = found
        for names, values in series:
            values[row] = sum(found[name] for name in names if name in found)
            if synced and STEP in names and SECTION + SYNC not in found:
                values[row] = np.nan
    times = step_times(model, len(own.rows), np.nan_to_num(lengths, nan=period))[chosen]
    counts = np.append(0, np.append(chosen[1:], len(own.rows)))
    return Table(
        attempts=attempts,
        rank_count=len(everyone),
        host_sizes=Counter(attempt.job.host for attempt in everyone),
        places=places,
        steps=own.steps[chosen],
        last_steps=own.steps[chosen],
        times=times,
        counts=counts,
        period=period,
        synced=synced,
        numbered=numbered,
        series=series,
        known_parts=known_parts,
    )


def step_times(attempt: RankAttempt, steps: int, lengths: Floats) -> Floats:
    """Return about when each length began, where together they are an attempt's last steps.

    They are spread evenly over the time between them, which no column keeps.
    """
    ledger = attempt.ledger
    first = ledger.state.first_step_end or ledger.start
    whole = (ledger.progress - first.time) / 1e9
    kept = whole * steps / max(1, ledger.end.rows - first.rows)
    done = np.cumsum(lengths) - lengths
    result: Floats = attempt.progress_ns / 1e9 - kept * (1 - done / (lengths.sum() or 1))
    return result
