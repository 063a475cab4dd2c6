"""Where a training job's time went and what broke, on any cloud or none."""

from recorders.analysis.summary import Summary
from recorders.base import Recorder, Update
from recorders.errors import ConfigError, JournalError, RecordersError
from recorders.events import Entry, Event
from recorders.job.model import Job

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
]
