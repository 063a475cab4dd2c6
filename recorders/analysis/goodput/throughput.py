"""Turns time into accelerator-hours, money and throughput."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from recorders.analysis.goodput.period import Share
from recorders.analysis.timeline.dispatch import AMOUNTS
from recorders.analysis.timeline.settings import Rates

_SECONDS_PER_HOUR = 3600
#: The prefixes of the figures over productive time and over elapsed time.
_PRODUCTIVE = ""
_EFFECTIVE = "effective_"
#: Each kind of slice efficiency, with the detail of `Event.CAPACITY` that it averages.
_SLICE_COUNTS = {"stepping": "slices", "available": "available_slices"}


def price_per_second(rates: Rates, accelerators: float) -> float | None:
    """Return what a second of the whole job costs, if a price is known."""
    if rates.price_per_accelerator_hour is not None:
        return rates.price_per_accelerator_hour * accelerators / _SECONDS_PER_HOUR
    return None if rates.price_per_hour is None else rates.price_per_hour / _SECONDS_PER_HOUR


def _zeros() -> dict[str, float]:
    return {_PRODUCTIVE: 0.0, _EFFECTIVE: 0.0}


@dataclass(kw_only=True)
class Usage:
    """What attempts used and produced, added up. A part never passes for the whole.

    So a figure is left out unless every attempt gives it.
    """

    #: By prefix: accelerator-hours; the FLOPs that attempts with a known peak could have done; and
    #: the accelerator-hours of the others, which are given the latest peak.
    hours: dict[str, float] = field(default_factory=_zeros)
    possible_flops: dict[str, float] = field(default_factory=_zeros)
    hours_without_peak: dict[str, float] = field(default_factory=_zeros)
    latest_peak_flops: float = 0.0
    #: By category. None once an attempt has had no price.
    money: dict[str, float] | None = field(default_factory=dict)
    #: The work of kept steps, for the amounts that every attempt has given so far.
    work: dict[str, float] = field(default_factory=lambda: dict.fromkeys(AMOUNTS, 0.0))
    has_work: bool = False
    #: By the keys of `_SLICE_COUNTS`: nanoseconds times the share of the slices asked for.
    weighted_slice_ns: dict[str, float] = field(default_factory=dict)
    #: The time for which the slices asked for are known.
    slice_ns: int = 0

    @property
    def accelerator_hours(self) -> float:
        return self.hours[_EFFECTIVE]

    @property
    def productive_accelerator_hours(self) -> float:
        return self.hours[_PRODUCTIVE]

    def add(self, share: Share) -> None:
        """Add the next attempt."""
        self.latest_peak_flops = share.rates.peak_flops or self.latest_peak_flops
        for capacity, nanoseconds in share.segments:
            self._add_hours(share.rates, capacity.accelerators, nanoseconds)
            self._add_money(price_per_second(share.rates, capacity.accelerators), nanoseconds)
            self._add_slices(capacity.stated, sum(nanoseconds.values()))
        if share.kept_steps:
            self.has_work = True
            self.work = {
                name: total + amount * share.kept_steps
                for name, total in self.work.items()
                if (amount := _per_step(share, name)) is not None
            }

    def _add_hours(self, rates: Rates, accelerators: float, nanoseconds: Mapping[str, int]) -> None:
        for prefix, spent_ns in _by_prefix(nanoseconds).items():
            hours = accelerators * spent_ns / (_SECONDS_PER_HOUR * 1e9)
            self.hours[prefix] += hours
            if rates.peak_flops:
                self.possible_flops[prefix] += rates.peak_flops * hours * _SECONDS_PER_HOUR
            else:
                self.hours_without_peak[prefix] += hours

    def _add_slices(self, stated: Mapping[str, float], spent_ns: int) -> None:
        if not stated.get("total_slices"):
            return
        self.slice_ns += spent_ns
        self.weighted_slice_ns = {
            name: self.weighted_slice_ns.get(name, 0.0)
            + spent_ns * stated[key] / stated["total_slices"]
            for name, key in _SLICE_COUNTS.items()
            if key in stated
        }

    def _add_money(self, price: float | None, nanoseconds: Mapping[str, int]) -> None:
        if price is None or self.money is None:
            self.money = None
            return
        for name, spent_ns in nanoseconds.items():
            self.money[name] = self.money.get(name, 0.0) + price * spent_ns / 1e9

    def cost(self, categories: Mapping[str, int]) -> dict[str, float]:
        """Return the money for each of those categories, or nothing if a price is missing."""
        if not self.money:
            return {}
        return {name: self.money.get(name, 0.0) for name in categories}

    def slice_efficiency(self) -> dict[str, float]:
        """Return the shares of the slices asked for that were stepping and available."""
        if not self.slice_ns:
            return {}
        return {name: weighted / self.slice_ns for name, weighted in self.weighted_slice_ns.items()}

    def throughput(self, nanoseconds: Counter[str]) -> dict[str, float]:
        """Return the rates of kept work, given the time by category."""
        result = {}
        for name, work in self.work.items() if self.has_work else ():
            for prefix, spent_ns in _by_prefix(nanoseconds).items():
                possible_flops = self.possible_flops[prefix] + (
                    self.latest_peak_flops * self.hours_without_peak[prefix] * _SECONDS_PER_HOUR
                )
                if name != "flops" and spent_ns:
                    result[f"{prefix}{name}_per_second"] = work / (spent_ns / 1e9)
                elif name == "flops" and possible_flops:
                    result[f"{prefix}mfu"] = work / possible_flops
        return result


def _by_prefix(nanoseconds: Mapping[str, int]) -> dict[str, int]:
    return {_PRODUCTIVE: nanoseconds.get("productive", 0), _EFFECTIVE: sum(nanoseconds.values())}


def _per_step(share: Share, name: str) -> float | None:
    """Return the work of one step: what the attempt's steps carried, else the configured amount."""
    total, count = share.attempt.state.amounts.get(name, (0, 0))
    if count:
        return total / count * _values_per_step(share, name, count)
    configured: float | None = getattr(share.rates, f"{name}_per_step")
    if configured is None and name == "flops" and share.rates.flops_per_token is not None:
        tokens = _per_step(share, "tokens")
        return None if tokens is None else tokens * share.rates.flops_per_token
    return configured


def _values_per_step(share: Share, name: str, count: float) -> float:
    """Return how many values make up a step's amount, as when each micro-batch logs its own."""
    attempt = share.attempt
    _, repeats = attempt.state.amount_repeats.get(name, (0, 0))
    finished = attempt.end.rows - attempt.start.rows
    if attempt.end is not attempt.state.end and attempt.timeline.open_attempt is not attempt.state:
        # It was cut where another process took over, but its values were not.
        return count / max(1, count - repeats)
    steps = max(1, min(count - repeats, finished))
    nearest = max(1, round(count / steps))
    # A step that is unfinished has logged only some of its values.
    if attempt.unfinished is not None and 0 <= count - nearest * steps <= nearest:
        return nearest
    return count / steps
