"""The summary, into the Weights & Biases run that the user has open."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
import threading
import time
from typing import Any

from recorders import metrics
from recorders._text import printable
from recorders._threads.private_random import isolate_sdk_random
from recorders._threads.recorder_log import recorder_log
from recorders.backends.labels import LabelNamer, label_value
from recorders.base import DoctorCheck, Recorder, Update
from recorders.errors import RecordersError
from recorders.job.model import Job
from recorders.registry import register_recorder

__all__ = ["WandbRecorder"]


# A finished run takes no more data, and the user may finish it at any moment. So the leader is
# handed summaries often and keeps the newest for that moment, but writes them less often.
_EXPORT_SECONDS = 1.0
_WRITE_SECONDS = 10.0
_WAIT_SECONDS = 2.0
_MAX_METADATA = 100


@register_recorder("wandb")
class WandbRecorder(Recorder):
    """Keeps the leader's metrics in the summary of the open W&B run.

    It never starts or finishes a run, and logs no history, so W&B's step is left alone.
    """

    reads_entries = False

    def __init__(self) -> None:
        self._keys = LabelNamer("wandb", str, max_bytes=200)
        self._metadata_keys = LabelNamer("wandb", str, max_bytes=200)
        self._pid = os.getpid()
        self._run: Any = None
        self._open = False
        self._newest: dict[str, float | str] = {}
        self._written: dict[str, float | str] = {}
        self._written_at = -math.inf
        self._running = True
        self._exported = threading.Event()

    def default_interval_seconds(self, job: Job) -> float:
        return _EXPORT_SECONDS if job.leader else super().default_interval_seconds(job)

    def export(self, update: Update) -> None:
        if not update.job.leader:
            return
        self._newest = self._readings(update)
        self._running = update.summary.outcome == "running"
        self._exported.set()
        # If the user has not imported it, no run is open, and the import is spared.
        run = getattr(sys.modules.get("wandb"), "run", None)
        if run is not None and run is not self._run:
            self._adopt(run)
        due = time.monotonic() - self._written_at >= _WRITE_SECONDS
        if due or update.final or not self._running:
            self._write()
        if update.final and self._run is None:
            raise RecordersError(
                "No W&B run was open, so nothing was logged. "
                "Call wandb.init(), and finish that run after measurement.shutdown()."
            )

    def close(self) -> None:
        self._open = False
        atexit.unregister(self._before_finish)

    def doctor_check(self) -> DoctorCheck:
        return DoctorCheck(import_only="wandb")

    def _readings(self, update: Update) -> dict[str, float | str]:
        readings: dict[str, float | str] = {
            "recorders/run": label_value(update.job.run),
            "recorders/outcome": update.summary.outcome,
        }
        for key, text in self._metadata_keys.metadata(update, limit=_MAX_METADATA).items():
            readings[f"recorders/metadata/{key}"] = text
        # W&B keeps a key that is no longer written, and later evidence can change a cause.
        readings |= {key: 0.0 for key in self._written if "/findings_by_cause/" in key}
        for sample in metrics.samples(update.summary, update.job):
            readings[f"recorders/{self._keys.get(sample.path, update)}"] = sample.value
        return readings

    def _adopt(self, run: Any) -> None:
        isolate_sdk_random()
        self._run = run
        self._open = True
        self._written = {}
        self._written_at = -math.inf
        # Exit hooks run last first, so this one comes before W&B's, which ends the run.
        atexit.unregister(self._before_finish)
        atexit.register(self._before_finish)
        # W&B has no public hook for the end of a run. Without this one, the last write stands.
        with contextlib.suppress(ImportError, AttributeError):
            from wandb.sdk.wandb_run import TeardownHook, TeardownStage

            run._teardown_hooks.append(TeardownHook(self._before_finish, TeardownStage.EARLY))

    def _write(self) -> None:
        newest = self._newest
        changed = {key: value for key, value in newest.items() if self._written.get(key) != value}
        if self._open and changed:
            self._run.summary.update(changed)
            self._written = newest
            self._written_at = time.monotonic()

    def _before_finish(self) -> None:
        """Runs on the user's thread, as the run is about to end. It never raises."""
        if not self._open or os.getpid() != self._pid:
            return
        try:
            if self._running:
                self._exported.clear()
                self._exported.wait(_WAIT_SECONDS)
            self._write()
        except Exception as error:
            recorder_log.warning("wandb: the last summary was not written: %s", printable(error))
        self._open = False
