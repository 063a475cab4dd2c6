"""Finds the ranks whose busy time is longer than that of the others in their role."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from recorders._text import duration, printable
from recorders.analysis.diagnosis import phrases
from recorders.analysis.diagnosis.evidence import Clue, Detection, RunView
from recorders.analysis.diagnosis.ranks import RankAttempt
from recorders.analysis.diagnosis.root_causes.explain import explain
from recorders.analysis.diagnosis.stragglers.intermittent import Late, late_rows
from recorders.analysis.diagnosis.stragglers.outliers import (
    COST_SECONDS,
    COST_SHARE,
    Slow,
    glaring_rows,
    slow_rows,
)
from recorders.analysis.diagnosis.stragglers.screening import block_table, is_large, ranks_to_read
from recorders.analysis.diagnosis.stragglers.step_table import (
    Floats,
    Integers,
    Table,
    groups,
    medians,
    step_table,
)
from recorders.analysis.timeline.block_sums import LOADING
from recorders.analysis.timeline.rollup import SECTION
from recorders.analysis.timeline.state import STEP
from recorders.summary import Finding

#: Fewer steps than the first say nothing about a job; fewer than the second, only what is glaring.
LEAST_STEPS = 10
_LEAST_COMPARED = 20
#: An excess matters from this share of what is compared, and from this many seconds.
_SHARE = 0.05
_SECONDS = 0.001
#: It must also be this share of the whole step: for all busy time, and for a part of it.
_BUSY_OF_STEP = 0.005
_PART_OF_STEP = 0.02
#: The leader is allowed more, for it logs.
_LEADER = 1.3
#: A stretch is sustained if it lasts this long or is this share of the attempt. It must also cost
#: `COST_SECONDS` or `COST_SHARE`.
_STRETCH_SECONDS = 10.0
_STRETCH_SHARE = 0.15
#: What a glaring excess must cost, where the steps are too few for anything subtler.
_GLARING_SECONDS = 2.0
_PEERS = 16
_MOST_FINDINGS = 32
_ADD = 'Put the wait for other ranks in `measurement.section("sync")`'


@dataclass(frozen=True, kw_only=True)
class _Case:
    """One rank, or one host's ranks, in one attempt."""

    attempt: RankAttempt
    ranks: list[int]
    whole_host: bool | None
    phase: str
    steps: tuple[int, int]
    #: When the first of them began and the last ended, in epoch seconds.
    time: float
    end_time: float
    excess: float
    #: The excess as a share of its peers' busy time, where that is known.
    share: float | None
    seconds: float
    #: Set if it was late in only some of those steps.
    late: Late | None = None


def find_stragglers(run: RunView) -> list[Detection]:
    """Return the slow ranks and hosts, and warn of what could not be compared."""
    cases: defaultdict[tuple[object, ...], list[_Case]] = defaultdict(list)
    notes: dict[str, str] = {}
    unread_count = 0
    for group in groups(run.attempts, LEAST_STEPS):
        chosen = group
        if is_large(group):
            blocks = block_table(group)
            notes[group[0].job.role] = _blind_spot(blocks)
            chosen, more = ranks_to_read(blocks)
            unread_count += more
        if len(chosen) < 2:
            continue
        table = step_table(chosen, group)
        notes[group[0].job.role] = _blind_spot(table)
        for case in _cases(table) if len(table.steps) >= LEAST_STEPS else ():
            job = case.attempt.job
            if case.late and case.late.is_scheduled and not _is_garbage_collection(case, run):
                continue
            cases[job.role, job.host, None if case.whole_host else job.rank].append(case)
    found = [_detection(own, roles=run.has_roles) for own in cases.values()]
    found.sort(key=lambda detection: -detection.finding.seconds)
    run.warnings.extend(dict.fromkeys(filter(None, notes.values())))
    if len(found) > _MOST_FINDINGS:
        run.warnings.append(
            f"Only the worst {_MOST_FINDINGS} of {len(found)} stragglers are listed."
        )
    if unread_count and found:
        run.warnings.append(
            f"Another {unread_count} rank(s) may be slow too. Only the worst were compared."
        )
    return found[:_MOST_FINDINGS]


def _is_garbage_collection(case: _Case, run: RunView) -> bool:
    """Return whether samples show that what looks like the leader's own work is the collector's."""
    return explain(_detection([case], roles=run.has_roles), run).root_cause == "garbage_collection"


def _blind_spot(table: Table) -> str:
    if not table.series:
        return (
            f"Stragglers cannot be told from step times alone, which ranks share. {_ADD}, and the "
            'loader in `measurement.phase("data_loading")`.'
        )
    if table.series[-1][0] == (LOADING,):
        return f"Stragglers can be told only in data loading. {_ADD} to compare the steps too."
    return ""


def _cases(table: Table) -> list[_Case]:
    steady = list(_steady_cases(table))
    slow = {rank for case in steady for rank in case.ranks}
    rows = {row for row, attempt in enumerate(table.attempts) if attempt.job.rank in slow}
    return [*steady, *_intermittent_cases(table, rows)]


def _intermittent_cases(table: Table, skip: set[int]) -> Iterator[_Case]:
    found: dict[int, Late] = {}
    for names, values in table.series:
        # Of two ranks, the one that waits in a section would look like the late one.
        if not table.synced and table.rank_count == 2 and names != (LOADING,):
            continue
        # The last series holds the most, so it tells best what the lateness cost.
        for late in late_rows(table, values, skip):
            if late.is_scheduled and late.rows[0] in found:
                continue
            found = {row: other for row, other in found.items() if row not in late.rows}
            if not any(late.rows[0] in other.rows for other in found.values()):
                found[late.rows[0]] = late
    if not found:
        return
    unusual = skip.union(*(late.rows for late in found.values()))
    usual = [row for row in range(len(table.attempts)) if row not in unusual]
    peers = [table.parts(row) for row in usual[:: max(1, len(usual) // _PEERS)]]
    for row, late in found.items():
        attempt = table.attempts[row]
        has_neighbours = attempt.job.host and table.host_sizes[attempt.job.host] > 1
        yield _Case(
            attempt=attempt,
            ranks=sorted(table.attempts[row].job.rank for row in late.rows),
            whole_host=len(late.rows) > 1 if has_neighbours else None,
            phase=_phase(table, row, late.columns, peers),
            steps=(int(table.steps[late.columns[0]]), int(table.steps[late.columns[-1]])),
            time=float(table.times[late.columns[0]]),
            end_time=float(table.times[late.columns[-1]]) + table.period + late.excess,
            excess=late.excess,
            share=None,
            seconds=late.seconds,
            late=late,
        )


def _steady_cases(table: Table) -> Iterator[_Case]:
    found: dict[int, tuple[Slow, Floats]] = {}
    leads = np.array([attempt.job.leader for attempt in table.attempts])
    for names, values in table.series:
        whole = STEP in names
        least = (_BUSY_OF_STEP if whole else _PART_OF_STEP) * table.period
        bar = max(_SECONDS, least, _SHARE * _typical(values))
        for slow in _slow(table, values, np.where(leads & whole, _LEADER * bar, bar)):
            before = found.get(slow.row)
            # A part is measured more exactly than the sum, so the sum must add something.
            if _sustained(table, slow) and (
                not before or _cost(table, slow) > 1.25 * _cost(table, before[0])
            ):
                found[slow.row] = slow, values
    if not found:
        return
    usual = [row for row in range(len(table.attempts)) if row not in found]
    usual = usual[:: max(1, len(usual) // _PEERS)] or list(found)
    peers = [table.parts(row) for row in usual]
    own = _typical(table.series[-1][1][usual]) if table.synced else 0
    told: set[int] = set()
    for slow, values in sorted(found.values(), key=lambda item: -_cost(table, item[0])):
        if slow.row in told:
            continue
        attempt = table.attempts[slow.row]
        rows = table.rows_by_host[attempt.job.host]
        whole_host = None
        if attempt.job.host and table.host_sizes[attempt.job.host] > 1:
            window = values[:, slow.start : slow.end]
            beside = medians(window[rows] - medians(window[usual], 0), 1)
            is_all_read = len(rows) == table.host_sizes[attempt.job.host]
            are_all_slow = all(
                b > slow.excess / 2 or row in found for row, b in zip(rows, beside, strict=True)
            )
            whole_host = len(table.host_sizes) > 1 and is_all_read and are_all_slow
        rows = rows if whole_host else [slow.row]
        told.update(rows)
        yield _Case(
            attempt=attempt,
            ranks=[table.attempts[row].job.rank for row in rows],
            whole_host=whole_host,
            phase=_phase(table, slow.row, np.arange(slow.start, slow.end), peers),
            steps=(int(table.steps[slow.start]), int(table.steps[slow.end - 1])),
            time=float(table.times[slow.start]),
            end_time=float(table.times[slow.end - 1]) + table.period,
            excess=slow.excess,
            share=slow.excess / own if own else None,
            seconds=_cost(table, slow),
        )


def _slow(table: Table, values: Floats, bars: Floats) -> list[Slow]:
    found = slow_rows(values, bars, table.rank_count) if len(table.steps) >= _LEAST_COMPARED else []
    rows = {slow.row for slow in found}
    return found + [
        slow
        for slow in glaring_rows(values, bars)
        if slow.row not in rows and _cost(table, slow) >= _GLARING_SECONDS
    ]


def _typical(values: Floats) -> float:
    return float(np.nan_to_num(medians(medians(values[:: max(1, len(values) // _PEERS)], 1), 0)))


def _length(table: Table, slow: Slow) -> int:
    return int(table.counts[slow.end] - table.counts[slow.start])


def _cost(table: Table, slow: Slow) -> float:
    return slow.excess * _length(table, slow)


def _sustained(table: Table, slow: Slow) -> bool:
    steps = _length(table, slow)
    every = int(table.counts[-1])
    lasted = steps * table.period >= _STRETCH_SECONDS or steps >= _STRETCH_SHARE * every
    enough = min(COST_SECONDS, COST_SHARE * every * table.period)
    return lasted and _cost(table, slow) >= enough


def _phase(table: Table, row: int, columns: Integers, peers: Sequence[dict[str, Floats]]) -> str:
    """Return the part that has most of a row's excess in those columns."""
    own = table.parts(row)
    none = np.zeros(len(table.steps))

    def excess(name: str) -> float:
        theirs = medians(np.array([peer.get(name, none)[columns] for peer in peers]), 0)
        return float(np.nan_to_num(medians(own[name][columns] - theirs, 0)))

    return max((n for n in table.series[-1][0] if n in own), key=excess).removeprefix(SECTION)


def _detection(cases: Sequence[_Case], *, roles: bool) -> Detection:
    """Return one finding for a rank that is slow on the same host in one attempt or several."""
    first = cases[0]
    worst = max(cases, key=lambda case: case.seconds)
    job = worst.attempt.job
    seconds = sum(case.seconds for case in cases)
    steps = first.steps[0], cases[-1].steps[1]
    where = "its steps" if worst.phase == STEP else printable(worst.phase)
    by = f"{duration(worst.excess)} a step"
    by += "" if worst.share is None else f" ({worst.share:.0%} of its busy time)"
    when = f"steps {steps[0]}-{steps[1]}" + (f" of {len(cases)} attempts" if cases[1:] else "")
    subject = phrases.subject([job], roles=roles)
    if worst.whole_host:
        names = phrases.name_ranks(((job.role, rank) for rank in worst.ranks), roles=roles)
        subject = f"The whole host {printable(job.host)} ({names})"
    if worst.late:
        late_steps = sum(case.late.steps for case in cases if case.late)
        message = f"{subject} is late now and then in {where}: by about {duration(worst.excess)} "
        message += f"in {late_steps} of {when}, which cost {duration(seconds)}."
        fact = f"It was that late in {worst.late.steps} steps, and its peers in "
        fact += f"{worst.late.peer_steps:.1f} on average."
    else:
        late_steps = None
        message = f"{subject} is slow in {where} by {by} over {when}, which cost up to "
        message += f"{duration(seconds)}."
        fact = f"Its median step took {duration(worst.excess)} longer than its peers' in {where}."
    if worst.whole_host is False:
        message += " The host as a whole is not slow."
    # Which of a host's ranks is the slowest changes from one reading to the next.
    name = f"{job.role}/{job.host}" if worst.whole_host else first.attempt.id
    finding = Finding(
        kind="straggler",
        id=f"straggler/{name}",
        message="",
        rank=job.rank,
        role=job.role,
        host=job.host or None,
        step=steps[0],
        phase=worst.phase,
        seconds=seconds,
        time=first.time,
        details={
            "first_step": steps[0],
            "last_step": steps[1],
            "excess_seconds": worst.excess,
            "whole_host": worst.whole_host,
            "ranks": worst.ranks,
            "intermittent": worst.late is not None,
            "late_steps": late_steps,
            "stretches": [
                {
                    "time": case.time,
                    "end_time": case.end_time,
                    "first_step": case.steps[0],
                    "last_step": case.steps[1],
                    "seconds": case.seconds,
                }
                for case in cases
            ],
        },
    )
    return Detection(
        finding=finding,
        describe=lambda _: message,
        culprits=[worst.attempt],
        end_aligned_ns=round(worst.end_time * 1e9),
        clues=[Clue(fact)],
    )
