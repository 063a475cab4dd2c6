"""The classes of Google's ml-goodput-measurement, with history kept in a run's directory.

Only the import changes: `from trainer_hooks.ml_goodput import goodput, monitoring`.
"""

from trainer_hooks.ml_goodput import (
    goodput,
    goodput_elastic,
    goodput_utils,
    monitoring,
    monitoring_elastic,
)
from trainer_hooks.ml_goodput._orbax import CheckpointLogger

__all__ = [
    "CheckpointLogger",
    "goodput",
    "goodput_elastic",
    "goodput_utils",
    "monitoring",
    "monitoring_elastic",
]
