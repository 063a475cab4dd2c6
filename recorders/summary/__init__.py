"""The result types: what is known about a run, for recorders and reports to format."""

import importlib
from typing import TYPE_CHECKING, Any

from recorders.summary.categories import CATEGORIES, CATEGORY_TABLE, CUSTOM, Category, category

if TYPE_CHECKING:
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

if not TYPE_CHECKING:
    # Making these classes takes a tenth of start-up, and a job with only a journal needs none.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module("recorders.summary.run"), name)
        return value
