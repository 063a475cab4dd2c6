"""Sends goodput, heartbeats and the loop's values to Google Cloud Monitoring.

    RECORDERS_RECORDER_TYPE=gcp:gcp python train.py

On Google Cloud that is all. Elsewhere, add `RECORDERS_RECORDER_SPEC=project=ID,zone=ZONE`.
"""

from __future__ import annotations

import copy
import math
import os
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from recorders.backends.cloud_monitoring.limits import LOCATION, REQUESTS_PER_SECOND
from recorders.backends.cloud_monitoring.overlay import check_overlay
from recorders.backends.cloud_monitoring.series import Place
from recorders.backends.many_runs import ManyRunsRecorder
from recorders.base import DoctorCheck, Recorder, Update
from recorders.errors import ConfigError
from recorders.job.model import Job
from recorders.registry import importing_sdk, register_recorder

if TYPE_CHECKING:
    from recorders.backends.cloud_monitoring.discovery import Discovery
    from recorders.backends.cloud_monitoring.writer import Writer

__all__ = ["CloudMonitoringRecorder"]


@register_recorder("gcp")
class CloudMonitoringRecorder(ManyRunsRecorder):
    """Google Cloud Monitoring: Google's workload metrics, and the rest as custom metrics.

    Args:
        project: The project's ID or number. Found if not given, as are the next three.
        zone: The zone that the series are filed under, such as `us-central1-a`.
        accelerator_type: A label of workload metrics, such as `NVIDIA-H100`.
        cluster_name: A label of workload metrics.
        replica_id: Tells apart independent copies of a run that share its name.
        workload: Write Google's workload metrics and the heartbeat.
        custom: Write the catalogue's metrics under `custom.googleapis.com/recorders/`.
        all_ranks: Write custom metrics from every process, not only the leader.
        overlay: Extra labels or another resource for custom series, shaped like a `TimeSeries`.
        emulator: The HOST:PORT of an emulator, reached without TLS, credentials or discovery.
    """

    reads_entries = False

    def __init__(
        self,
        *,
        project: str | None = None,
        zone: str | None = None,
        accelerator_type: str | None = None,
        cluster_name: str | None = None,
        replica_id: str = "0",
        workload: bool = True,
        custom: bool = True,
        all_ranks: bool = False,
        overlay: Mapping[str, Any] | None = None,
        emulator: str | None = None,
    ) -> None:
        if project and not re.fullmatch(r"[a-z0-9][a-z0-9.:-]*", project):
            raise ConfigError(f"project={project!r} is not a project's ID, such as my-project-123.")
        if zone and not LOCATION.fullmatch(zone):
            raise ConfigError(f"zone={zone!r} is not a Google Cloud zone, such as us-central1-a.")
        if emulator is not None and not _is_address(emulator):
            raise ConfigError("emulator must be HOST:PORT, such as 127.0.0.1:8085.")
        if not (workload or custom):
            raise ConfigError("workload and custom are both false. Turn one on, or deselect gcp.")
        self._given = Place(
            project=project or "",
            zone=zone or "",
            accelerator_type=accelerator_type or "",
            cluster_name=cluster_name or "",
            replica_id=replica_id or "0",
        )
        self._workload = workload
        self._custom = custom
        self._all_ranks = all_ranks
        self._overlay = check_overlay(overlay)
        self._emulator = emulator
        self._started_ns = time.time_ns()
        self._discovery: Discovery | None = None
        self._writer: Writer | None = None

    def export(self, update: Update) -> None:
        if not (groups := self._groups(update.job.leader)):
            return
        if self._writer is None:
            with importing_sdk("gcp"):
                from recorders.backends.cloud_monitoring.writer import Writer

            if not (found := self._shared_discovery().find(final=update.final)):
                return
            self._writer = Writer(*found, self._overlay, update.job, groups, self._started_ns)
        self._writer.write(update)

    def for_run(self) -> Recorder:
        # The discovery holds the client. After one run has closed that, the next write reopens it.
        self._shared_discovery()
        recorder = copy.copy(self)
        recorder._started_ns = time.time_ns()
        return recorder

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def default_interval_seconds(self, job: Job) -> float:
        """Returns 10 s, or as long as keeps the job within half of a project's default quota."""
        requests = len(self._groups(True)) + len(self._groups(False)) * (job.world_size - 1)
        return max(10.0, math.ceil(requests / (REQUESTS_PER_SECOND / 2)))

    def doctor_check(self) -> DoctorCheck:
        return DoctorCheck(failure_counters=("refused_points", "unsent_points"))

    def _shared_discovery(self) -> Discovery:
        if self._discovery is None:
            with importing_sdk("gcp"):
                from recorders.backends.cloud_monitoring.discovery import Discovery

            self._discovery = Discovery(self._given, self._emulator, os.environ)
        return self._discovery

    def _groups(self, leader: bool) -> list[str]:
        """Returns the groups of series that a process writes, each a request, in that order."""
        wanted = {
            "workload": self._workload and leader,
            "heartbeat": self._workload,
            "custom": self._custom and (leader or self._all_ranks),
        }
        return [group for group in wanted if wanted[group]]


def _is_address(text: str) -> bool:
    found = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", text)
    return found is not None and 0 < int(found[2]) < 65536
