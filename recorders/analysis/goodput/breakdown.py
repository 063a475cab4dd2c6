"""From one rank's judged attempts to a summary."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from recorders._encoding import bits_float
from recorders.analysis.goodput import throughput
from recorders.analysis.goodput.attempts import AttemptLedger, RankLedger
from recorders.analysis.goodput.incidents import incidents
from recorders.analysis.goodput.throughput import Share
from recorders.analysis.timeline import histogram
from recorders.analysis.timeline.settings import Rates
from recorders.analysis.timeline.stall_rule import phase_name
from recorders.analysis.timeline.state import BETWEEN, OTHER, RECENT, STEP
from recorders.analysis.timeline.timeline import Timeline
from recorders.job.model import Job
from recorders.summary import CATEGORIES, Attempt, StepTimes, Summary, Window


def summarize(
    job: Job,
    books: RankLedger,
    *,
    since: int | None = None,
    until: int | None = None,
    rates: Mapping[str, float] | None = None,
) -> Summary:
    """Everything but findings, advice, counters and the warnings that need other ranks.

    `since` and `until` are epoch nanoseconds. `rates` replace the recorded ones.
    """
    accounts = books.accounts
    if not accounts:
        zeros = dict.fromkeys(CATEGORIES, 0)
        return Summary(job.run, job.metadata, seconds=_seconds(zeros), nanoseconds=zeros)
    period = _Period(accounts, [_rates(account, rates or {}) for account in accounts])
    low = 0 if since is None else period.offset_of(since)
    high = period.length if until is None else max(low, period.offset_of(until))
    shares = period.shares(low, high)
    totals = _totals(share.nanoseconds for share in shares)

    inside = [share.account for share in shares] or accounts[-1:]
    latest, first = inside[-1], accounts.index(inside[0])
    timelines = list(dict.fromkeys(account.timeline for account in inside))
    start, end = period.epoch_of(low), period.epoch_of(high)
    bills = [
        replace(bill, attempt=bill.attempt - first)
        for time, bill in incidents(accounts, period.rates)
        if period.holds(bill.attempt, time, low, high)
    ]
    running = latest.outcome == "running"
    stepped = [account.state.last_step for account in inside if account.state.stretches]
    kept_steps = sum(share.kept_steps for share in shares)
    return Summary(
        run=job.run,
        metadata=job.metadata,
        outcome=latest.outcome,
        start=start,
        end=end,
        elapsed_seconds=(high - low) / 1e9,
        goodput=_goodput(totals),
        seconds=_seconds(totals),
        nanoseconds=totals,
        windows=tuple(
            period.window(seconds, low, high) for seconds in latest.timeline.header.window_seconds
        ),
        last_step=stepped[-1] if stepped else None,
        last_productive_step=books.last_kept,
        kept_steps=kept_steps,
        redone_steps=sum(bill.redone_steps for bill in bills),
        checkpoints=sum(share.saves for share in shares),
        step_time=_step_times(shares),
        process_step_time=latest.timeline.step_times(),
        values={
            name: bits_float(bits)
            for timeline in timelines
            for name, (_, bits) in sorted(timeline.state.values.items())
        },
        section_seconds=_seconds(
            _sum(
                {name: s.total + sum(s.owns) for name, s in timeline.state.sections.items()}
                for timeline in timelines
            )
        ),
        background_seconds=_seconds(_sum(timeline.state.background for timeline in timelines)),
        phase_counts=_sum(map(_phase_counts, timelines)),
        phase=latest.position.phase if running else None,
        stalled=running and any(not stall.recovered for stall in latest.stalls),
        seconds_since_step=(latest.end.time - latest.progress) / 1e9 if running else None,
        disruptions=sum(bill.kind in ("restart", "rollback") for bill in bills),
        attempts=tuple(_attempt(share) for share in shares),
        incidents=tuple(bills),
        accelerator_hours=throughput.accelerator_hours(shares),
        productive_accelerator_hours=throughput.accelerator_hours(shares, "productive"),
        throughput=throughput.throughput(shares),
        cost=throughput.cost(shares, list(totals)),
        warnings=tuple(books.warnings),
    )


class _Period:
    """The attempts and their downtime laid end to end. An offset counts from the run's start."""

    def __init__(self, accounts: Sequence[AttemptLedger], rates: Sequence[Rates]) -> None:
        self._accounts, self.rates = accounts, rates
        self._offsets: list[int] = []
        self.length = 0
        for account in accounts:
            self._offsets.append(self.length + account.gap)
            self.length = self._offsets[-1] + account.until - account.start.time

    def offset_of(self, epoch_ns: int) -> int:
        """Each attempt's own wall clock places the times within it and the downtime after it."""
        limit = self.length
        for account, offset in zip(self._accounts[::-1], self._offsets[::-1], strict=True):
            into = epoch_ns - account.start.time - account.timeline.header.offset_ns
            if into >= 0:
                return min(offset + into, limit)
            limit = offset
        return 0

    def epoch_of(self, offset: int) -> float:
        index = max(0, bisect_right(self._offsets, offset) - 1)
        account = self._accounts[index]
        return account.timeline.epoch(account.start.time + offset - self._offsets[index])

    def holds(self, index: int, time: int, low: int, high: int) -> bool:
        """Whether an instant of an attempt is inside. A border belongs to the earlier side."""
        offset = self._offsets[index] + time - self._accounts[index].start.time
        return (
            self._overlaps(index, low, high)
            and self._after(index, offset, low)
            and (high == self.length or not self._after(index, offset, high))
        )

    def _after(self, index: int, offset: int, border: int) -> bool:
        begins = self._offsets[index] - self._accounts[index].gap
        return offset > border or begins >= border

    def _overlaps(self, index: int, low: int, high: int) -> bool:
        """Whether the attempt, or the downtime before it, is at least partly inside."""
        account, offset = self._accounts[index], self._offsets[index]
        first, last = offset - account.gap, offset + account.until - account.start.time
        return (last > low or first >= low) and (first < high or high == self.length)

    def shares(self, low: int, high: int) -> list[Share]:
        shares = []
        for index, account in enumerate(self._accounts):
            if not self._overlaps(index, low, high):
                continue
            offset, length = self._offsets[index], account.until - account.start.time
            first = offset - account.gap
            since = account.start.time + max(0, low - offset)
            until = account.start.time + max(0, min(length, high - offset))
            start = account.at(since)
            end = account.end if high >= offset + length else account.at(until)
            nanoseconds = account.breakdown(start, end)
            # Nothing is known yet of the time since a running process was last seen.
            nanoseconds[OTHER] += until - since - (end.time - start.time)
            nanoseconds["restart"] += max(0, min(high, offset) - max(low, first))
            counts = (
                range(start.rows, end.rows),
                account.kept_rows(start, end),
                end.saves - start.saves,
            )
            shares.append(Share(account, self.rates[index], nanoseconds, *counts))
        return shares

    def window(self, seconds: int, low: int, high: int) -> Window:
        low = max(low, high - seconds * 10**9)
        totals = _totals(share.nanoseconds for share in self.shares(low, high))
        return Window(seconds, (high - low) / 1e9, _goodput(totals), _seconds(totals))


def _rates(account: AttemptLedger, given: Mapping[str, float]) -> Rates:
    recorded = account.timeline.header.rates
    if "price_per_hour" in given:
        recorded = replace(recorded, price_per_accelerator_hour=None)
    if "flops_per_token" in given:
        recorded = replace(recorded, flops_per_step=None)
    return replace(recorded, **given)


def _sum(mappings: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for mapping in mappings:
        total.update(mapping)
    return dict(sorted(total.items()))


def _totals(mappings: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return dict.fromkeys(CATEGORIES, 0) | _sum(mappings)


def _seconds(nanoseconds: Mapping[str, int]) -> dict[str, float]:
    return {name: amount / 1e9 for name, amount in nanoseconds.items()}


def _goodput(totals: Mapping[str, int]) -> float:
    return totals["productive"] / (sum(totals.values()) or 1)


def _phase_counts(timeline: Timeline) -> dict[str, int]:
    return {
        phase_name(name): count
        for name, label in timeline.state.labels.items()
        if name not in (STEP, OTHER, BETWEEN) and (count := label.count + len(label.owns))
    }


def _step_times(shares: Sequence[Share]) -> StepTimes:
    histograms = []
    recent: list[int] = []
    for timeline, group in itertools.groupby(shares, lambda share: share.account.timeline):
        ranges = [share.rows for share in group]
        rows = range(ranges[0].start, ranges[-1].stop)
        if len(rows) == timeline.meter.clockwork.rows():
            histograms.append(timeline.step_histogram())
        else:
            histograms.append(histogram.add({}, timeline.owns(rows.start, rows.stop)))
        recent += timeline.owns(max(rows.start, rows.stop - RECENT), rows.stop)
    return histogram.step_times(histogram.merged(histograms), recent[-RECENT:])


def _attempt(share: Share) -> Attempt:
    account = share.account
    state, job, epoch = account.state, account.timeline.job, account.timeline.epoch
    return Attempt(
        start=epoch(account.start.time),
        end=epoch(account.until),
        first_step=state.first_step,
        last_step=state.last_step,
        outcome=account.outcome,
        reason=state.reason,
        host=job.host,
        world_size=job.world_size,
        job_id=job.job_id,
        seconds=_seconds({n: x for n, x in _totals([share.nanoseconds]).items() if n != "restart"}),
    )
