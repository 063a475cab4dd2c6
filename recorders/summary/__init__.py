"""The result types: what is known about a run, for recorders and reports to format."""

from recorders.summary.findings import Finding
from recorders.summary.run import (
    CATEGORIES,
    CUSTOM,
    Advice,
    Attempt,
    Incident,
    Outcome,
    StepTimes,
    Summary,
    Window,
    strict_json,
)

__all__ = [
    "CATEGORIES",
    "CUSTOM",
    "Advice",
    "Attempt",
    "Finding",
    "Incident",
    "Outcome",
    "StepTimes",
    "Summary",
    "Window",
    "strict_json",
]
