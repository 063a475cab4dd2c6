"""The words that findings and the watchdog's log lines share."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from recorders._text import printable
from recorders.analysis.timeline import stall_rule
from recorders.analysis.timeline.settings import StallLimits
from recorders.analysis.timeline.state import OTHER, STEP
from recorders.job.model import Job

#: The section that means waiting for other ranks.
SYNC = "sync"
#: The reason that the watchdog gives when it ends a process begins with this.
ABORTED = "aborted after a stall"
#: What is written after faulthandler's timer has dumped the stacks, once Python runs again.
RESUMED = "Python ran again.\n"
_LISTED_RANGES = 8


def may_wait_for_leader(job: Job, limits: StallLimits, phase: str, own: int) -> bool:
    """Return whether a rank that sees no other may only be waiting for the leader's checkpoint."""
    longest = stall_rule.limit(limits, "checkpoint_save", [], first_step=False)
    return not job.leader and job.world_size > 1 and phase in (SYNC, STEP) and own <= longest


def place(step: int | None, phase: str, actor: str | None, endpoint: str | None) -> str:
    """Return where a rank was, such as `in data_loading at step 7`."""
    if step is None:
        where = "before its first step"
        where = where if phase in (STEP, OTHER) else f"in {printable(phase)} {where}"
    elif phase in (STEP, OTHER):
        where = f"{'in' if phase == STEP else 'after'} step {step}"
    else:
        where = f"in {printable(phase)} at step {step}"
    if actor is None and endpoint is None:
        return where
    return f"{where} (actor {printable(actor)}, endpoint {printable(endpoint)})"


def ranges(numbers: Iterable[int]) -> str:
    """Return numbers as ranges, such as `0, 2-5`, cut short if there are many."""
    ordered = sorted(set(numbers))
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(ordered), lambda item: item[1] - item[0])
    ]
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    rest = sum(map(len, runs[_LISTED_RANGES:]))
    return ", ".join(shown[:_LISTED_RANGES]) + (f" and {rest} more" if rest else "")


def name_ranks(keys: Iterable[tuple[str, int]], *, roles: bool) -> str:
    """Return `ranks 0, 2-3`, or with `roles`, `trainer ranks 0-1 and evaluator rank 0`."""
    by_prefix: defaultdict[str, set[int]] = defaultdict(set)
    for role, rank in keys:
        by_prefix[f"{printable(role)} " if roles else ""].add(rank)
    return " and ".join(
        f"{prefix}{plural('rank', len(numbers))} {ranges(numbers)}"
        for prefix, numbers in by_prefix.items()
    )


def subject(jobs: Sequence[Job], *, roles: bool) -> str:
    """Return the beginning of a sentence about these processes, such as `Rank 2 on n1`."""
    names = name_ranks(((job.role, job.rank) for job in jobs), roles=roles)
    words = f"The {names}" if roles else names.capitalize()
    host = common(job.host for job in jobs)
    return f"{words} on {printable(host)}" if host else words


def plural(noun: str, count: int) -> str:
    """Return the noun in the form that goes with the count."""
    return noun if count == 1 else f"{noun}s"


def common(values: Iterable[Any]) -> Any:
    """Return the value that all share, or None."""
    found = set(values)
    return found.pop() if len(found) == 1 else None
