"""What to change, from a summary."""

from __future__ import annotations

from recorders.analysis.summary import Advice, Summary
from recorders.text import duration


def advise(summary: Summary) -> list[Advice]:
    lost = sorted(((s, n) for n, s in summary.seconds.items() if n != "productive"), reverse=True)
    return [Advice("lost_time", f"{name} took {duration(s)}.") for s, name in lost[:3] if s]
