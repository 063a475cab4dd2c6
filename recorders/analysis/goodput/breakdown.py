"""Turns the ledger of one rank into a summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from recorders.analysis.goodput.attempts import RankLedger
from recorders.analysis.goodput.badput import unsaved_ns
from recorders.analysis.goodput.capacity import capacity_at
from recorders.analysis.goodput.incidents import incidents_of
from recorders.analysis.goodput.period import Period
from recorders.analysis.goodput.sums import Sums, SumsCache, by_category, in_seconds
from recorders.analysis.goodput.throughput import Usage
from recorders.analysis.timeline import histogram
from recorders.job.model import Job
from recorders.summary import Summary, Window


def summarize(
    job: Job,
    ledger: RankLedger,
    *,
    since: int | None = None,
    until: int | None = None,
    rates: Mapping[str, float] | None = None,
    exclude: Iterable[tuple[int, int]] = (),
) -> Summary:
    """Return everything but findings, advice, counters and the warnings that need other ranks.

    Args:
        job: The rank's latest process.
        ledger: The rank's attempts.
        since: The start of the window, in epoch nanoseconds.
        until: Its end.
        rates: Fields of `Rates` that replace the recorded ones.
        exclude: Intervals of epoch nanoseconds that count as no time at all.
    """
    attempts = ledger.attempts
    if not attempts:
        zeros = by_category({})
        return Summary(job.run, job.metadata, seconds=in_seconds(zeros), nanoseconds=zeros)
    exclude = list(exclude)
    period = Period(attempts, rates or {}, exclude)
    low = 0 if since is None else period.offset_of(since)
    high = period.length if until is None else max(low, period.offset_of(until))
    is_plain = since is None and until is None and not rates and not exclude
    cache = ledger.cache if is_plain and ledger.cache else SumsCache()
    indexes = period.indexes(low, high)
    sums = _add_up(period, indexes, low, high, cache)
    totals = by_category(sums.nanoseconds)
    processes = sums.processes

    latest_index = indexes[-1] if indexes else len(attempts) - 1
    latest = attempts[latest_index]
    is_to_the_end = high == period.length
    is_running = latest.outcome == "running" and is_to_the_end
    is_stalled = bool(latest.stalled_wait_ns) or any(not s.recovered for s in latest.stalls)
    end_ns = latest.start.time + max(0, high - period.start_offset(latest_index))
    capacity = capacity_at(latest, period.rates(latest_index), end_ns)
    unsaved = min(unsaved_ns(attempts), totals["productive"]) if is_to_the_end else 0
    step_time = histogram.step_times(processes.steps, processes.recent_step_ns)
    has_only_latest_steps = len(attempts) == 1 and step_time.count == latest.timeline.step_count
    return Summary(
        run=job.run,
        metadata=job.metadata,
        outcome=sums.attempts[-1].outcome if sums.attempts else latest.outcome,
        start=period.epoch_of(low),
        end=period.epoch_of(high),
        elapsed_seconds=period.included_ns(low, high) / 1e9,
        excluded_seconds=(high - low - period.included_ns(low, high)) / 1e9,
        goodput=_goodput(totals),
        seconds=in_seconds(totals),
        nanoseconds=totals,
        windows=tuple(_windows(period, latest.timeline.header.window_seconds, low, high, cache)),
        last_step=sums.last_step,
        last_productive_step=ledger.last_kept,
        kept_steps=sums.kept_steps,
        redone_steps=sums.redone_steps,
        checkpoints=sums.checkpoints,
        unsaved_seconds=unsaved / 1e9,
        step_time=step_time,
        process_step_time=step_time if has_only_latest_steps else latest.timeline.step_times(),
        values=processes.values,
        readings=latest.timeline.readings.latest(),
        section_seconds=in_seconds(dict(sorted(processes.section_ns.items()))),
        background_seconds=in_seconds(dict(sorted(processes.background_ns.items()))),
        phase_counts=dict(sorted(processes.phase_counts.items())),
        phase=latest.position.phase if is_running else None,
        stalled=is_running and is_stalled,
        seconds_since_step=(latest.end.time - latest.progress) / 1e9 if is_running else None,
        disruptions=sums.disruptions,
        attempts=tuple(sums.attempts),
        incidents=tuple(sums.incidents),
        unlisted_stalls=sums.unlisted_stalls,
        capacity={**capacity.stated, "accelerators": capacity.accelerators},
        slice_efficiency=sums.usage.slice_efficiency(),
        accelerator_hours=sums.usage.accelerator_hours,
        productive_accelerator_hours=sums.usage.productive_accelerator_hours,
        throughput=sums.usage.throughput(sums.nanoseconds),
        cost=sums.usage.cost(totals),
        warnings=tuple(ledger.warnings),
    )


def _add_up(period: Period, indexes: range, low: int, high: int, cache: SumsCache) -> Sums:
    def add(sums: Sums, index: int) -> None:
        incidents = [
            incident
            for mono_ns, incident in incidents_of(period, index, index - indexes.start)
            if period.holds(index, mono_ns, low, high)
        ]
        sums.add(period.share(index, low, high), incidents)

    cached = cache.update(period.attempts)
    for index in range(len(cache.running_totals), cached):
        add(cache.sums, index)
        cache.running_totals.append(cache.sums.nanoseconds.copy())
    sums = cache.sums.copy()
    for index in indexes[cached:]:
        add(sums, index)
    sums.finish_process()
    return sums


def _windows(
    period: Period, lengths_seconds: Iterable[int], low: int, high: int, cache: SumsCache
) -> Iterator[Window]:
    """Yield the rolling windows. Those that are longer than the run have the same figures."""
    by_start: dict[int, Window] = {}
    for seconds in lengths_seconds:
        start = max(low, high - seconds * 10**9)
        if same := by_start.get(start):
            yield replace(
                same,
                window_seconds=seconds,
                seconds=dict(same.seconds),
                slice_efficiency=dict(same.slice_efficiency),
            )
        else:
            yield by_start.setdefault(start, _window(period, seconds, start, high, cache))


def _window(period: Period, seconds: int, low: int, high: int, cache: SumsCache) -> Window:
    indexes = period.indexes(low, high)
    nanoseconds: Counter[str] = Counter()
    cached = len(cache.running_totals)
    if indexes.start < cached:
        # The first attempt may be partly outside. The others in the cache are wholly inside.
        nanoseconds.update(cache.running_totals[-1])
        nanoseconds.subtract(cache.running_totals[indexes.start])
        uncached = [indexes.start, *range(cached, indexes.stop)]
    else:
        uncached = list(indexes)
    for index in uncached:
        nanoseconds.update(period.share(index, low, high).nanoseconds)
    totals = by_category(nanoseconds)
    return Window(
        window_seconds=seconds,
        elapsed_seconds=sum(totals.values()) / 1e9,
        goodput=_goodput(totals),
        seconds=in_seconds(totals),
        slice_efficiency=_slice_efficiency(period, low, high),
    )


def _slice_efficiency(period: Period, low: int, high: int) -> dict[str, float]:
    usage = Usage()
    # Only an elastic job pays for going through the window's attempts.
    if "total_slices" in period.attempts[-1].timeline.state.capacity:
        for index in period.indexes(low, high):
            usage.add(period.share(index, low, high))
    return usage.slice_efficiency()


def _goodput(totals: Mapping[str, int]) -> float:
    return totals["productive"] / (sum(totals.values()) or 1)
