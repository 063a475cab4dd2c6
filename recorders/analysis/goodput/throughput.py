"""Turns time into accelerator-hours, money and throughput."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recorders.analysis.goodput.attempts import AttemptLedger
from recorders.analysis.timeline.settings import Rates


class Share(NamedTuple):
    """One attempt's part of a period, with the downtime before it."""

    account: AttemptLedger
    rates: Rates
    nanoseconds: Mapping[str, int]
    #: The finished rows that it covers, and how many of them were kept.
    rows: range
    kept_steps: int
    saves: int


def accelerators(account: AttemptLedger, rates: Rates) -> float:
    job = account.timeline.job
    known = (rates.accelerators_per_rank, job.accelerators_per_rank, 1.0)
    return job.world_size * next(count for count in known if count is not None)


def price_per_second(account: AttemptLedger, rates: Rates) -> float | None:
    if rates.price_per_accelerator_hour is not None:
        return rates.price_per_accelerator_hour * accelerators(account, rates) / 3600
    return None if rates.price_per_hour is None else rates.price_per_hour / 3600


def accelerator_hours(shares: Sequence[Share], category: str | None = None) -> float:
    hours = 0.0
    for share in shares:
        # Integers first: a sum of floats would depend on the order of the categories.
        spent = sum(x for name, x in share.nanoseconds.items() if category in (None, name))
        hours += accelerators(share.account, share.rates) * spent / 3600e9
    return hours


def _capacity(shares: Sequence[Share], category: str | None) -> float:
    """The FLOPs that the accelerators could have done. An attempt with no peak has the latest."""
    peak = next((s.rates.peak_flops for s in reversed(shares) if s.rates.peak_flops), 0.0)
    return sum(
        (s.rates.peak_flops or peak) * accelerator_hours([s], category) * 3600 for s in shares
    )


def cost(shares: Sequence[Share], categories: Sequence[str]) -> dict[str, float]:
    """Empty unless every attempt has a price: a part of the bill would pass for the whole."""
    money = dict.fromkeys(categories, 0.0)
    for share in shares:
        if (price := price_per_second(share.account, share.rates)) is None:
            return {}
        for name, amount in share.nanoseconds.items():
            money[name] += price * amount / 1e9
    return money if shares else {}


def _per_step(share: Share, name: str) -> float | None:
    """The mean of the values that the attempt's steps carried, else the configured amount."""
    total, count = share.account.state.amounts.get(name, (0, 0))
    found: float | None = total / count if count else getattr(share.rates, f"{name}_per_step")
    if found is None and name == "flops" and share.rates.flops_per_token is not None:
        tokens = _per_step(share, "tokens")
        return None if tokens is None else tokens * share.rates.flops_per_token
    return found


def throughput(shares: Sequence[Share]) -> dict[str, float]:
    """Only kept steps count. A figure is left out unless every attempt that kept one gives it."""
    working = [share for share in shares if share.kept_steps]
    if not working:
        return {}
    seconds: Counter[str] = Counter()
    for share in shares:
        seconds.update({"": share.nanoseconds.get("productive", 0)})
        seconds.update({"effective_": sum(share.nanoseconds.values())})
    result = {}
    for name in ("tokens", "samples", "flops"):
        amounts = [_per_step(share, name) for share in working]
        if None in amounts:
            continue
        work = sum((a or 0) * s.kept_steps for a, s in zip(amounts, working, strict=True))
        for prefix, category in (("", "productive"), ("effective_", None)):
            if name != "flops" and seconds[prefix]:
                result[f"{prefix}{name}_per_second"] = work / (seconds[prefix] / 1e9)
            elif name == "flops" and (capacity := _capacity(shares, category)):
                result[f"{prefix}mfu"] = work / capacity
    return result
