"""The samplers' readings, as charts on the timeline and as a list of the rest."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from recorders._text import printable, size
from recorders.analysis.goodput.attempts import AttemptLedger
from recorders.analysis.timeline.readings import FAULT_PREFIXES, is_ratio
from recorders.report.html import charts
from recorders.report.html.series import Samples, Series
from recorders.runs.run import Run
from recorders.summary import Summary

_MAX_RANKS = 4
_MAX_CHARTS_A_RANK = 6
_MAX_ATTEMPTS = 100
_CHART_HEIGHT = 120
#: A quantity is drawn if its range is at least this share of its largest value. A ratio's must
#: reach the second number.
_DRAWN_CHANGE = 0.05
_DRAWN_RATIO = 0.03
#: After any fault, these come first. They are the ones that explain findings.
_FIRST_NAMES = (
    "memory_used_bytes",
    "device_memory_bytes",
    "gc_ratio",
    "cpu_wait_ratio",
    "gpu_temperature_celsius",
    "gpu_power_watts",
    "process_memory_bytes",
)

#: A name and a device.
_Key = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class RankReadings:
    """What the page shows of one rank's readings."""

    title: str
    #: A heading, a note and a chart for each quantity that changed.
    charts: list[tuple[str, str, charts.Chart]]
    #: The latest value of each other quantity.
    latest: dict[str, str]


def rank_readings(run: Run, summary: Summary) -> list[RankReadings]:
    """Return the readings of the ranks that findings name, and of the leader."""
    worst_first = sorted(summary.findings, key=lambda found: (not found.fatal, -found.seconds))
    named = [(finding.role, finding.rank) for finding in worst_first]
    ledgers = {key: ledger for key, ledger in run.ranks.items() if ledger.attempts}
    culprits = [key for key in dict.fromkeys(named) if key in ledgers and key != run.leader_key]
    has_roles = len({role for role, _ in ledgers}) > 1
    shown = []
    for key, ledger in ledgers.items():
        if key == run.leader_key or key in culprits[: _MAX_RANKS - 1]:
            job = ledger.attempts[-1].timeline.job
            role = f" of {job.role}" if has_roles else ""
            title = f"Rank {job.rank}{role}" + (f" on {job.host}" if job.host else "")
            shown.append(_rank_readings(title, ledger.attempts[-_MAX_ATTEMPTS:], summary))
    return [rank for rank in shown if rank.charts or rank.latest]


def _rank_readings(title: str, attempts: list[AttemptLedger], summary: Summary) -> RankReadings:
    series = _read(attempts, summary.start or 0.0, summary.end or 0.0)
    latest = {key: found.lines[-1][-1].median for key, found in series.items()}

    def label(key: _Key) -> str:
        name, device = key
        if ("gpu_index", device) in latest:
            device = f"GPU {latest['gpu_index', device]:.0f}"
        return printable(
            f"{name} ({'working directory' if device == '.' else device})" if device else name
        )

    def note(key: _Key) -> str:
        name, device = key
        limit_name = name.removesuffix("_bytes").removesuffix("_used") + "_limit_bytes"
        limit = latest.get((limit_name, device))
        unit = _unit(name)[0]
        sentences = [f"In {unit}."] if unit else []
        if limit:
            sentences.append(f"The limit is {size(limit)}.")
        return " ".join(sentences)

    changing = sorted((key for key in series if _has_changed(key[0], series[key])), key=_order)
    drawn = changing[:_MAX_CHARTS_A_RANK]
    return RankReadings(
        title=title,
        charts=[(label(key), note(key), _chart(key[0], series[key])) for key in drawn],
        latest={
            label(key): _text(key[0], latest[key])
            for key in sorted(series)
            if key not in drawn and key[0] != "gpu_index"
        },
    )


def _read(attempts: list[AttemptLedger], since: float, until: float) -> dict[_Key, Series]:
    """Return each quantity in a period of epoch seconds, with a line for each attempt."""
    samples: defaultdict[_Key, Samples] = defaultdict(Samples)
    for number, attempt in enumerate(attempts):
        timeline = attempt.timeline
        low_ns = max(attempt.start.time, round(since * 1e9) - timeline.header.offset_ns)
        high_ns = min(attempt.end.time, round(until * 1e9) - timeline.header.offset_ns)
        if low_ns > high_ns:
            continue
        is_last = attempt.index == len(timeline.state.attempts) - 1 and high_ns == attempt.end.time
        for key, series in timeline.readings.series.items():
            value = series.at(low_ns)
            corners = [] if value is None else [(low_ns, value)]
            # The last sample comes just after the attempt's end, and is drawn at that end.
            for point in series.points(None if is_last else high_ns):
                if point.mono_ns > low_ns:
                    mono_ns = min(point.mono_ns, high_ns)
                    if corners and _is_stepwise(key[0]):
                        corners.append((mono_ns, corners[-1][1]))
                    corners.append((mono_ns, point.value))
            for mono_ns, value in corners + [(high_ns, last) for _, last in corners[-1:]]:
                samples[key].add(
                    min(max(timeline.epoch(mono_ns), since), until), value, None, number
                )
    thinned = {key: found.thinned(since, until) for key, found in samples.items()}
    return {key: found for key, found in thinned.items() if found.lines}


def _unit(name: str) -> tuple[str, float]:
    """Return the unit that a quantity is drawn in, if not its own, and the factor to it."""
    if is_ratio(name):
        return "percent of the time", 100
    return ("GB", 1e-9) if name.endswith("_bytes") else ("", 1)


def _chart(name: str, series: Series) -> charts.Chart:
    factor = _unit(name)[1]
    lines = [
        [
            p._replace(median=p.median * factor, low=p.low * factor, high=p.high * factor)
            for p in line
        ]
        for line in series.lines
    ]
    return charts.line(series._replace(lines=lines)) | {"height": _CHART_HEIGHT}


def _is_stepwise(name: str) -> bool:
    return is_ratio(name) or name.startswith(FAULT_PREFIXES)


def _has_changed(name: str, series: Series) -> bool:
    low = min(point.low for line in series.lines for point in line)
    high = max(point.high for line in series.lines for point in line)
    if is_ratio(name):
        return high - low >= _DRAWN_RATIO
    return name != "gpu_index" and high - low > _DRAWN_CHANGE * max(abs(low), abs(high))


def _order(key: _Key) -> tuple[bool, int, _Key]:
    name = key[0]
    place = _FIRST_NAMES.index(name) if name in _FIRST_NAMES else len(_FIRST_NAMES)
    return not name.startswith(FAULT_PREFIXES), place, key


def _text(name: str, value: float) -> str:
    if is_ratio(name):
        return f"{value:.0%}"
    return size(value) if name.endswith("_bytes") else f"{value:.6g}"
