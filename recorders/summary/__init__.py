"""The result types: what is known about a run, for recorders and reports to format."""

from recorders.summary.categories import CATEGORIES, CATEGORY_TABLE, CUSTOM, Category, category
from recorders.summary.findings import Finding
from recorders.summary.run import (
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
    "CATEGORY_TABLE",
    "CUSTOM",
    "Advice",
    "Attempt",
    "Category",
    "Finding",
    "Incident",
    "Outcome",
    "StepTimes",
    "Summary",
    "Window",
    "category",
    "strict_json",
]
