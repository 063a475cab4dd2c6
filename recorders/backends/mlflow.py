"""The summary, into the MLflow run that the user has open."""

from __future__ import annotations

import os
import re
import sys
import time
from typing import Any

from recorders import metrics
from recorders.backends.labels import LabelNamer, label_value
from recorders.base import DoctorCheck, Recorder, Update
from recorders.errors import RecordersError
from recorders.job.model import Job
from recorders.registry import importing_sdk, register_recorder

__all__ = ["MlflowRecorder"]

# MLflow takes 100 tags and 1,000 entities in a request, and keys of 250 characters.
_MAX_TAGS = 90
_BATCH_METRICS = 900
_KEY_BYTES = 220
_TAG_BYTES = 5000


@register_recorder("mlflow")
class MlflowRecorder(Recorder):
    """Logs the leader's metrics to the open MLflow run. It never starts or ends a run.

    Args:
        run_id: The run to log to, if it was not opened with `mlflow.start_run()`.
        tracking_uri: Where that run is, if not at MLflow's present tracking URI.
    """

    reads_entries = False

    def __init__(self, *, run_id: str | None = None, tracking_uri: str | None = None) -> None:
        self._given_id = run_id
        self._tracking_uri = tracking_uri
        self._created_ms = int(time.time() * 1000)
        self._metric_keys = LabelNamer("mlflow", _metric_key, max_bytes=_KEY_BYTES)
        self._tag_keys = LabelNamer("mlflow", _key, max_bytes=_KEY_BYTES)
        self._run_id: str | None = None
        self._client: Any = None
        self._tags: dict[str, str] = {}
        self._stale_ids: set[str] = set()
        self._step = 0

    def default_interval_seconds(self, job: Job) -> float:
        # Each export adds some forty rows to the tracking server's database.
        return 30.0

    def export(self, update: Update) -> None:
        if not update.job.leader:
            return
        try:
            self._follow_run()
            if self._run_id:
                self._log(update)
        except Exception as error:
            # MLflow's errors quote the tracking URI, password and all.
            cause = re.sub(r"(?<=://)[^/@\s]+@", "", str(error))
            raise RecordersError(f"MLflow did not take the metrics: {cause}") from None
        if update.final and not self._run_id:
            raise RecordersError(
                "No MLflow run was open, so nothing was logged. "
                "Call mlflow.start_run(), or set the option `run_id`."
            )

    def doctor_check(self) -> DoctorCheck:
        return DoctorCheck(import_only="mlflow")

    def _follow_run(self) -> None:
        """Stays with a run while it is open, and after that until another one is."""
        runs = [run for stack in _on_all_threads("_active_run_stack") for run in list(stack)]
        runs.sort(key=lambda run: run.info.start_time)
        open_ids = [run.info.run_id for run in runs]
        if self._run_id and (self._run_id in open_ids or not open_ids):
            return
        run_id = self._given_id or (open_ids[-1] if open_ids else os.environ.get("MLFLOW_RUN_ID"))
        run_id = run_id or self._ended_unseen()
        if run_id and run_id != self._run_id:
            self._client = self._connect()
            self._run_id = run_id
            self._tags = {}

    def _ended_unseen(self) -> str | None:
        """A run that was opened and ended between two exports."""
        for run_id in _on_all_threads("_last_active_run_id"):
            if run_id and run_id not in self._stale_ids:
                ended_ms = self._connect().get_run(run_id).info.end_time
                if ended_ms is None or ended_ms > self._created_ms:
                    return str(run_id)
                self._stale_ids.add(run_id)
        return None

    def _connect(self) -> Any:
        with importing_sdk("mlflow"):
            from mlflow import MlflowClient

        return MlflowClient(self._tracking_uri)

    def _log(self, update: Update) -> None:
        from mlflow.entities import Metric, RunTag

        summary = update.summary
        now_ms = int(time.time() * 1000)
        # MLflow's "latest" is the highest step, so a rollback must not take the step back.
        step = max((attempt.last_step or 0 for attempt in summary.attempts), default=0)
        step = self._step = max(step, summary.last_step or 0, self._step)
        points = [
            Metric(f"recorders/{self._metric_keys.get(s.path, update)}", s.value, now_ms, step)  # type: ignore[no-untyped-call, unused-ignore]
            for s in metrics.samples(summary, update.job)
        ]
        metadata = self._tag_keys.metadata(update, limit=_MAX_TAGS, value_bytes=_TAG_BYTES)
        tags = {f"recorders.metadata.{key}": value for key, value in metadata.items()}
        tags |= {"recorders.run": label_value(update.job.run), "recorders.outcome": summary.outcome}
        changed = [RunTag(*tag) for tag in tags.items() if tag not in self._tags.items()]  # type: ignore[no-untyped-call, unused-ignore]
        for first in range(0, len(points), _BATCH_METRICS):
            # Not left to MLflow's background queue, whose threads are joined at exit.
            self._client.log_batch(
                self._run_id, points[first : first + _BATCH_METRICS], tags=changed, synchronous=True
            )
            changed = []
        self._tags = tags


def _on_all_threads(variable: str) -> list[Any]:
    """MLflow keeps its open runs for each thread, and has no public way to see another's."""
    # If the user has not imported it, no run is open, and the import is spared.
    local = getattr(sys.modules.get("mlflow.tracking.fluent"), variable, None)
    return list(local.get_all_thread_values().values()) if local is not None else []


def _key(name: str) -> str:
    """Within MLflow's alphabet, and one element of a path.

    Its file store makes directories of slashes, and so cannot hold both `eval` and `eval/loss`.
    """
    key = re.sub(r"[^\w. -]", "_", name.replace("/", "."))
    return key if key.strip(".") else "_"


def _metric_key(path: str) -> str:
    return "/".join(map(_key, path.split("/", 1)))
