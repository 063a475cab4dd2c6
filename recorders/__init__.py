"""Where a training job's time went and what broke, on any cloud or none."""

import importlib
from typing import TYPE_CHECKING, Any

from recorders import _moved, summary
from recorders.base import DoctorCheck, Recorder, Update
from recorders.errors import ConfigError, JournalError, RecordersError
from recorders.events import Entry, Event
from recorders.job.model import Job
from recorders.samplers.base import Reading, Sampler

if TYPE_CHECKING:
    from recorders import measurement
    from recorders.backends.retry import DeliveryError, Message, Retrier
    from recorders.job.slurm.describe import describe
    from recorders.registry import register_recorder
    from recorders.runs.run import read_entries, summarize
    from recorders.runs.verdict import Verdict, verdict
    from recorders.samplers.registry import register_sampler
    from recorders.summary import Advice, Attempt, Finding, Incident, StepTimes, Summary, Window

__all__ = [
    "Advice",
    "Attempt",
    "ConfigError",
    "DeliveryError",
    "DoctorCheck",
    "Entry",
    "Event",
    "Finding",
    "Incident",
    "Job",
    "JournalError",
    "Message",
    "Reading",
    "Recorder",
    "RecordersError",
    "Retrier",
    "Sampler",
    "StepTimes",
    "Summary",
    "Update",
    "Verdict",
    "Window",
    "describe",
    "measurement",
    "read_entries",
    "register_recorder",
    "register_sampler",
    "summarize",
    "verdict",
]

# A trainer, a plugin and a notebook each need a different part, so each is imported when used.
_HOMES = {
    "DeliveryError": "recorders.backends.retry",
    "Message": "recorders.backends.retry",
    "Retrier": "recorders.backends.retry",
    "Verdict": "recorders.runs.verdict",
    "describe": "recorders.job.slurm.describe",
    "read_entries": "recorders.runs.run",
    "register_recorder": "recorders.registry",
    "register_sampler": "recorders.samplers.registry",
    "summarize": "recorders.runs.run",
    "verdict": "recorders.runs.verdict",
}

_moved.install()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "measurement":
            return importlib.import_module("recorders.measurement")
        if name in __all__ and name in summary.__all__:
            return getattr(summary, name)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)
