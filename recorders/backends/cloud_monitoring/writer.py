"""Decides, for each update, which series are due, and gets them to the service."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from recorders._threads.recorder_log import recorder_log
from recorders.backends.cloud_monitoring.client import Client, WriteError, build_requests
from recorders.backends.cloud_monitoring.pacing import (
    MAX_LEAD_NS,
    SECOND,
    SPACING_NS,
    Pacer,
)
from recorders.backends.cloud_monitoring.series import (
    Batch,
    CustomMetrics,
    Overlay,
    Place,
    WorkloadMetrics,
    heartbeat_batch,
)
from recorders.backends.notes import delete_old_notes
from recorders.backends.retry import Message, Retrier
from recorders.base import Update
from recorders.errors import RecordersError
from recorders.job.model import Job
from recorders.metrics import Sample, samples

_TIMEOUT_SECONDS = 15.0
#: How far ahead a heartbeat is dated to tell of a stall or a recovery at once.
_NEWS_LEAD_NS = 30 * SECOND
_NOTE_LIFE_SECONDS = 86400

_Request = tuple[str, Any]


def _seconds_left(update: Update) -> float:
    return math.inf if update.deadline is None else update.deadline - time.monotonic()


class Writer:
    """Writes groups of series: `workload`, `custom` and `heartbeat`.

    Each has its own requests and its own times, so the refusal of one does not stop another.
    """

    def __init__(
        self,
        client: Client,
        place: Place,
        overlay: Overlay,
        job: Job,
        groups: Sequence[str],
        started_ns: int,
    ) -> None:
        self._client = client
        self._place = place
        writer = (client.emulator, place.project, place.replica_id, job.run, job.role, job.rank)
        self._pacers = {
            # A heartbeat's first point cannot be put off, any more than its last.
            group: Pacer(
                (*writer, group), started_ns, writes_ahead=2 if group == "heartbeat" else 1
            )
            for group in groups
        }
        self._workload = WorkloadMetrics()
        self._custom = CustomMetrics(overlay)
        self._alive: bool | None = None
        self._steps_written = 0
        self._retrier = Retrier()
        self._failures: dict[str, str] = {}
        delete_old_notes("gcp", _NOTE_LIFE_SECONDS)

    def write(self, update: Update) -> None:
        """Raises while any group's latest write stands failed.

        That includes updates that came too soon to write, which would else pass for a recovery.
        """
        messages = [
            Message(partial(self._client.write, request), _TIMEOUT_SECONDS, channel=group)
            for group, request in self._due(update)
        ]
        self._retrier.deliver(messages, update)
        for message in messages:
            self._failures.pop(message.channel, None)
        for message in messages:
            if isinstance(error := message.error, WriteError):
                update.count("refused_points" if error.refused else "unsent_points", error.points)
                self._failures.setdefault(message.channel, str(error))
                if message.channel == "custom" and error.has_too_many_labels:
                    self._leave_out_metadata(update)
        if self._failures:
            groups: dict[str, list[str]] = {}
            for group, text in self._failures.items():
                groups.setdefault(text, []).append(group)
            raise RecordersError(
                " ".join(f"{', '.join(names)} metrics: {text}" for text, names in groups.items())
            )

    def close(self) -> None:
        self._client.close()

    def _due(self, update: Update) -> Iterator[_Request]:
        readings = list(samples(update.summary, update.job))
        for group, pacer in self._pacers.items():
            batch, lead_ns = self._batch(group, update, readings)
            if not batch.series:
                continue
            if update.final:
                time_ns = self._claim_last(group, update)
            else:
                time_ns = pacer.claim(update, lead_ns=lead_ns)
            if time_ns is not None:
                self._remember(group, batch, update, readings)
                for request in build_requests(self._place.project, batch, time_ns, pacer.since_ns):
                    yield group, request

    def _batch(self, group: str, update: Update, readings: Sequence[Sample]) -> tuple[Batch, int]:
        """Returns the group's series, and how far ahead they may be dated in order to go now."""
        if group == "heartbeat":
            beats = any(sample.value for sample in readings if sample.metric.name == "heartbeat")
            alive = beats and not update.final
            batch = heartbeat_batch(update.job, self._place, alive=alive)
            return batch, 0 if alive is self._alive else _NEWS_LEAD_NS
        metrics = self._workload if group == "workload" else self._custom
        return metrics.batch(update, self._place, readings), 0

    def _remember(
        self, group: str, batch: Batch, update: Update, readings: Sequence[Sample]
    ) -> None:
        if group == "heartbeat":
            self._alive = bool(batch.series[0].value)
        elif group == "custom":
            if dropped := sum(not math.isfinite(sample.value) for sample in readings):
                update.count("nonfinite_values", dropped)
            # Seen from outside the job, the histogram starts again with each new process.
            steps = update.summary.process_step_time.count
            if steps < self._steps_written:
                self._pacers[group].restart_cumulative()
            self._steps_written = steps

    def _claim_last(self, group: str, update: Update) -> int | None:
        """Waits only after so many quick restarts that every time within reach is taken."""
        pacer = self._pacers[group]
        give_up = time.monotonic() + min(SPACING_NS / SECOND + 0.5, _seconds_left(update) - 1)
        while (time_ns := pacer.claim(update, lead_ns=MAX_LEAD_NS)) is None:
            if time.monotonic() >= give_up:
                self._failures[group] = (
                    "the job restarted faster than Cloud Monitoring takes points, one in 5 s, so "
                    "the final values were not sent. The journal has them."
                )
                break
            time.sleep(0.1)
        return time_ns

    def _leave_out_metadata(self, update: Update) -> None:
        """Earlier jobs may have used up a metric's label keys. Numbers matter more than labels."""
        if self._custom.with_metadata and update.job.metadata:
            self._custom.with_metadata = False
            recorder_log.warning(
                "gcp: Cloud Monitoring refused the labels, so custom metrics now go without the "
                "job's metadata. A metric takes 30 label keys over all jobs in a project: reuse "
                "the keys of earlier jobs, or delete the metric descriptors."
            )
