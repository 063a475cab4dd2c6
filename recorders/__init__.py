"""Where a training job's time went and what broke, on any cloud or none."""

import importlib
from typing import TYPE_CHECKING, Any

from recorders.analysis.summary import Summary
from recorders.base import Recorder, Update
from recorders.errors import ConfigError, JournalError, RecordersError
from recorders.events import Entry, Event
from recorders.job.model import Job

if TYPE_CHECKING:
    from recorders import measurement
    from recorders.job.slurm import describe
    from recorders.registry import register_recorder
    from recorders.runs import read_entries, summarize

__all__ = [
    "ConfigError",
    "Entry",
    "Event",
    "Job",
    "JournalError",
    "Recorder",
    "RecordersError",
    "Summary",
    "Update",
    "describe",
    "measurement",
    "read_entries",
    "register_recorder",
    "summarize",
]

# A trainer, a plugin and a notebook each need a different part, so each is imported when used.
_HOMES = {
    "describe": "recorders.job.slurm",
    "read_entries": "recorders.runs",
    "register_recorder": "recorders.registry",
    "summarize": "recorders.runs",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "measurement":
            return importlib.import_module("recorders.measurement")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)
