"""The bill for each interruption."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter

from recorders._encoding import NO_STEP
from recorders.analysis.goodput.attempts import AttemptLedger
from recorders.analysis.goodput.throughput import price_per_second
from recorders.analysis.timeline.settings import Rates
from recorders.analysis.timeline.span_tracker import RESTORE
from recorders.analysis.timeline.stall_rule import phase_name
from recorders.analysis.timeline.state import OTHER
from recorders.summary import Incident

#: When progress stopped, on the attempt's own clock, and the bill.
Dated = tuple[int, Incident]


def incidents(accounts: Sequence[AttemptLedger], rates: Sequence[Rates]) -> list[Dated]:
    """In order of time. `rates` has one item for each account."""
    found = []
    prices = list(map(price_per_second, accounts, rates))
    for index, account in enumerate(accounts):
        following = accounts[index + 1] if index + 1 < len(accounts) else None
        bills = sorted(_within(index, account), key=itemgetter(0))
        found += [(time, _priced(bill, prices[index], prices[index])) for time, bill in bills]
        if following or account.ended_badly:
            time, bill = _ending(index, account, following)
            found.append((time, _priced(bill, prices[index], prices[index + bool(following)])))
    return found


def _priced(bill: Incident, price: float | None, next_price: float | None) -> Incident:
    """Getting going again is at the next attempt's price, as it is in the run's cost."""
    lost = bill.notice_seconds + bill.redone_seconds
    again = bill.downtime_seconds + bill.startup_seconds + bill.restore_seconds
    cost = None if price is None or next_price is None else price * lost + next_price * again
    return replace(bill, seconds=lost + again, cost=cost)


def _within(index: int, account: AttemptLedger) -> Iterator[Dated]:
    epoch = account.timeline.epoch
    # By rollback: what its restore stalled for, which is on the stall's own bill.
    stalled: Counter[int] = Counter()
    for suspect, excess, _, recovered in account.stalls:
        if suspect.label != OTHER and (recovered or not account.ended_badly):
            step = None if suspect.step == NO_STEP else suspect.step
            time, cause = suspect.end - excess, phase_name(suspect.label)
            yield time, Incident("stall", epoch(time), index, step, cause, excess / 1e9)
        if suspect.label == RESTORE:
            place = bisect_left(account.rollbacks, suspect.end, key=lambda item: item[0].time)
            if any(s.previous == suspect.step for s, _ in account.rollbacks[place : place + 1]):
                stalled[place] += excess
    for place, (stretch, loss) in enumerate(account.rollbacks):
        time = stretch.time - stretch.restore
        bill = Incident(
            "rollback",
            epoch(time),
            index,
            stretch.previous,
            RESTORE,
            restore_seconds=max(0, stretch.restore - stalled[place]) / 1e9,
            redone_seconds=loss.nanoseconds / 1e9,
            redone_steps=loss.steps,
        )
        yield time, bill


def _notice(account: AttemptLedger) -> int:
    """How long it had been stuck when it ended badly. In unlabelled time, that is all of it."""
    if not account.ended_badly:
        return 0
    return sum(
        stall.suspect.own if stall.suspect.label == OTHER else stall.excess
        for stall in account.stalls
        if not stall.recovered
    )


def _getting_going(account: AttemptLedger) -> tuple[int, int]:
    """Its start-up and its restore. Stalls have bills of their own."""
    state = account.state
    ready = state.first_step_start or account.end
    before = account.breakdown(account.start, ready)
    first = account.breakdown(ready, state.first_step_end or account.end)
    restore = before[RESTORE]
    # A restore after the first step began may belong to a rollback, which has its own bill.
    if not account.rollbacks or account.rollbacks[0][0].row > ready.rows + 1:
        restore += first[RESTORE]
    stalled = before["stall"]
    if not state.first_step_start and account.ended_badly:
        stalled = sum(stall.excess for stall in account.stalls if stall.recovered)
        stalled += _notice(account)
    return max(0, before.total() - before[RESTORE] - stalled) + first["program_startup"], restore


def _ending(index: int, account: AttemptLedger, following: AttemptLedger | None) -> Dated:
    notice = _notice(account)
    startup, restore = _getting_going(following) if following else (0, 0)
    time = account.end.time - notice
    return time, Incident(
        "restart" if account.ended_badly else "pause",
        account.timeline.epoch(time),
        index,
        account.state.last_step,
        account.state.reason or account.outcome,
        notice_seconds=notice / 1e9,
        downtime_seconds=(following.gap if following else 0) / 1e9,
        startup_seconds=startup / 1e9,
        restore_seconds=restore / 1e9,
        redone_seconds=account.loss.nanoseconds / 1e9,
        redone_steps=account.loss.steps,
    )
