"""The bill for each interruption."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from recorders.analysis.accounts import Account
from recorders.analysis.output import price_per_second
from recorders.analysis.rules import Rates
from recorders.analysis.stalls import phase_name
from recorders.analysis.state import OTHER
from recorders.analysis.summary import Incident
from recorders.records import NO_STEP


def incidents(accounts: Sequence[Account], rates: Sequence[Rates]) -> list[Incident]:
    """In order of time. `rates` has one item for each account."""
    found = []
    for index, account in enumerate(accounts):
        price = price_per_second(account, rates[index])
        following = accounts[index + 1] if index + 1 < len(accounts) else None
        within = sorted(_within(index, account), key=lambda incident: incident.time)
        ending = [_ending(index, account, following)] if following or account.ended_badly else []
        for bill in within + ending:
            seconds = (
                bill.notice_seconds
                + bill.downtime_seconds
                + bill.startup_seconds
                + bill.restore_seconds
                + bill.redone_seconds
            )
            cost = None if price is None else price * seconds
            found.append(replace(bill, seconds=seconds, cost=cost))
    return found


def _within(index: int, account: Account) -> Iterator[Incident]:
    epoch = account.timeline.epoch
    for suspect, excess, _, recovered in account.stalls:
        if suspect.label != OTHER and (recovered or not account.ended_badly):
            step = None if suspect.step == NO_STEP else suspect.step
            time, cause = epoch(suspect.end - excess), phase_name(suspect.label)
            yield Incident("stall", time, index, step, cause, notice_seconds=excess / 1e9)
    for stretch, loss in account.rollbacks:
        yield Incident(
            "rollback",
            epoch(stretch.time - stretch.restore),
            index,
            stretch.previous,
            "checkpoint_restore",
            restore_seconds=stretch.restore / 1e9,
            redone_seconds=loss.nanoseconds / 1e9,
            redone_steps=loss.steps,
        )


def _ending(index: int, account: Account, following: Account | None) -> Incident:
    fatal = [s for s in account.stalls if not s.recovered and s.suspect.label != OTHER]
    notice = sum(stall.excess for stall in fatal) if account.ended_badly else 0
    startup = restore = 0
    if following:
        state = following.state
        ready = state.first_step_start or following.end
        before = following.breakdown(following.start, ready)
        first = following.breakdown(ready, state.first_step_end or following.end)
        restore = before["checkpoint_restore"]
        # A restore after the first step began may belong to a rollback, which has its own bill.
        if not following.rollbacks or following.rollbacks[0][0].row > ready.rows + 1:
            restore += first["checkpoint_restore"]
        startup = before.total() - before["checkpoint_restore"] - before["stall"]
        startup += first["program_startup"]
    return Incident(
        "restart" if account.ended_badly else "pause",
        account.timeline.epoch(account.end.time - notice),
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
