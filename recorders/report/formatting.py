"""The words and number formats that the terminal and the HTML report share. All plain text."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import datetime, timezone

from recorders._text import duration
from recorders.summary import Attempt, Finding, Incident, Summary

#: The parts of an incident's bill, by their headings.
BILL = {
    "notice": "notice_seconds",
    "down": "downtime_seconds",
    "start-up": "startup_seconds",
    "restore": "restore_seconds",
    "redone": "redone_seconds",
}


def percent(share: float) -> str:
    """Never rounds a share to nothing or to all."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def amount(number: float) -> str:
    """Three significant digits: `0.25`, `512`, `1.25M`."""
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def money(number: float) -> str:
    """With no sign: the price can be in any currency."""
    return f"{number:,.0f}" if number >= 1000 else f"{number:.2f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def moment(epoch_seconds: float) -> str:
    """In UTC, so that a report reads the same on every machine."""
    return datetime.fromtimestamp(epoch_seconds, timezone.utc).strftime("%Y-%m-%d %H:%M:%S")


def value_text(value: object) -> str:
    """A metadata value."""
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def state(summary: Summary) -> str:
    """Such as `completed at step 900` or `stalled in data_loading at step 12`."""
    words: str = "stalled" if summary.stalled else summary.outcome
    if summary.phase not in (None, "step", "other"):
        words += f" in {summary.phase}"
    return words if summary.last_step is None else f"{words} at step {summary.last_step}"


def ending(attempt: Attempt) -> str:
    return f"{attempt.outcome} ({attempt.reason})" if attempt.reason else attempt.outcome


def steps(attempt: Attempt) -> str:
    return "none" if attempt.first_step is None else f"{attempt.first_step}-{attempt.last_step}"


def happening(incident: Incident) -> str:
    """What an incident was, without its step."""
    if incident.kind == "restart":
        return incident.cause
    return f"stall in {incident.cause}" if incident.kind == "stall" else incident.kind


def place(finding: Finding) -> dict[str, str]:
    """Where a finding is pinned, as far as is known."""
    names = ("role", "rank", "host", "step", "phase", "actor", "endpoint")
    return {name: str(v) for name in names if (v := getattr(finding, name)) not in (None, "")}


def ranked(summary: Summary) -> list[tuple[str, float]]:
    """`productive`, then each category that took any time, the largest first."""
    lost = [item for item in summary.seconds.items() if item[1] and item[0] != "productive"]
    productive = ("productive", summary.seconds.get("productive", 0.0))
    return [productive, *sorted(lost, key=lambda item: -item[1])]


def figures(summary: Summary) -> list[str]:
    """The run's secondary numbers, each a few words."""
    times, rates = summary.step_time, summary.throughput
    found = [count(summary.disruptions, "disruption")]
    if times.p50 is not None and times.p99 is not None:
        found.append(f"step {step_time(times.p50)} (p99 {step_time(times.p99)})")
    for unit in ("tokens", "samples"):
        if rate := rates.get(f"{unit}_per_second"):
            found.append(f"{amount(rate)} {unit}/s")
    if "mfu" in rates:
        found.append(f"MFU {percent(rates['mfu'])}")
    if summary.accelerator_hours * 3600 > summary.elapsed_seconds * 1.001:
        found.append(f"{amount(summary.accelerator_hours)} accelerator-hours")
    if summary.cost:
        total = sum(summary.cost.values())
        found.append(f"cost {money(total)} ({money(total - summary.cost['productive'])} lost)")
    return found


def step_time(seconds: float) -> str:
    """Finer than `duration`: a tenth of a second is much of a step."""
    return f"{seconds:.2f} s" if 0.9995 <= seconds < 59.95 else duration(seconds)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def most_urgent(findings: Sequence[Finding]) -> list[Finding]:
    """What is going on now, then the latest first."""
    return sorted(findings, key=lambda found: (not found.ongoing, -(found.time or 0)))


def costliest(incidents: Sequence[Incident], limit: int) -> list[Incident]:
    """In order of time."""
    return sorted(sorted(incidents, key=lambda bill: -bill.seconds)[:limit], key=lambda b: b.time)
