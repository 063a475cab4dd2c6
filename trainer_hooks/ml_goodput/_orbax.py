"""Takes checkpoint times from Orbax's step statistics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainer_hooks.ml_goodput._running import running_job

#: By Orbax's `event_type`: the phase, and what the keys of its start and length begin with.
_STATISTICS = {
    "save": ("checkpoint_save", "checkpoint_manager_blocking"),
    "restore": ("checkpoint_restore", "checkpoint_manager"),
    "emergency_restore": ("checkpoint_restore", "checkpoint_manager"),
}


class CheckpointLogger:
    """Takes the place of Orbax's `CloudLogger` as the `logger` of a `CheckpointManager`.

    It does nothing in a process whose `GoodputRecorder` does not record.

    Args:
        options: Not used. It lets this class be called as `CloudLogger` is.
    """

    def __init__(self, options: object = None) -> None:
        pass

    def log_entry(self, msg: Any, *args: Any, **kwargs: Any) -> None:
        """Records the save or restore that Orbax has just finished."""
        job = running_job()
        kind = str(msg.get("event_type")) if isinstance(msg, Mapping) else None
        if job is None or kind not in _STATISTICS:
            return
        phase, prefix = _STATISTICS[kind]
        start = msg.get(f"{prefix}_start_time")
        seconds = msg.get(f"{prefix}_duration_secs")
        if start is not None and seconds is not None:
            job.add_phase(phase, start, seconds)
