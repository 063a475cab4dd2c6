"""`GoodputMonitor`: turns on the recorders that publish what Google's monitor publishes."""

from __future__ import annotations

import logging
from datetime import timedelta
from typing import Any

from recorders import ConfigError, measurement
from trainer_hooks.ml_goodput._running import cancel, when_running
from trainer_hooks.ml_goodput.goodput_utils import BadputType, GCPOptions

__all__ = ["BadputType", "GCPOptions", "GoodputMonitor"]

_log = logging.getLogger("recorders")


class GoodputMonitor:
    """Publishes the job's goodput to TensorBoard and Cloud Monitoring while it runs.

    If the config sets `recorder_type`, those recorders publish instead. Any `start_` method starts
    all publishing. It lasts until the process ends, so that a crash is published too.
    It needs a `GoodputRecorder` in the same process, and waits for that to start the job.

    Args:
        job_name: The run's name.
        logger_name: Not used, like the arguments that are not listed here.
        tensorboard_dir: Event files go to `goodput` in this directory.
        upload_interval: The seconds between exports.
        monitoring_enabled: Whether this process publishes. Set it on the lead host.
        gcp_options: Whether to write to Cloud Monitoring, and where.
    """

    def __init__(
        self,
        job_name: str,
        logger_name: str,
        tensorboard_dir: str,
        upload_interval: int,
        monitoring_enabled: bool = False,
        pathway_enabled: bool = False,
        include_badput_breakdown: bool = False,
        include_step_deviation: bool = False,
        configured_ideal_step_time: float | None = None,
        step_deviation_interval_seconds: int = 10,
        gcp_options: GCPOptions | None = None,
        skip_final_flush: bool = False,
        final_flush_timeout_seconds: float | None = 10,
        gcs_sync_interval_seconds: int = 3600,
        cache_dir: str = "/tmp",
        max_logs_retention_period: timedelta | None = None,
        *,
        wait_for_job_end_seconds: float = 0.0,
        min_step_time: float = 1.0,
        read_overlap_seconds: float = 300.0,
        read_lag_seconds: float = 0.0,
    ) -> None:
        self._job_name = job_name
        self._is_enabled = monitoring_enabled
        self._interval_seconds = upload_interval
        self._purpose = f"monitor {id(self)}"
        self._options_by_recorder: dict[str, dict[str, Any]] = {}
        if tensorboard_dir:
            logdir = f"{str(tensorboard_dir).rstrip('/')}/goodput"
            self._options_by_recorder["tensorboard"] = {"logdir": logdir}
        gcp = gcp_options or GCPOptions()
        if gcp.enable_gcp_goodput_metrics:
            self._options_by_recorder["gcp"] = _gcp_spec(gcp)

    def start_goodput_uploader(self) -> None:
        """Starts publishing. A destination that cannot be used is logged and left out."""
        if self._is_enabled:
            when_running(self._job_name, self._purpose, lambda job: self._publish())

    def _publish(self) -> None:
        running = measurement.current()
        if running is None or running.config.recorder_type:
            return
        for name, options in self._options_by_recorder.items():
            try:
                running.add_recorders(name, options, interval_seconds=self._interval_seconds)
            except ConfigError as error:
                _log.warning("GoodputMonitor does not publish to %s. %s", name, error)
        self._options_by_recorder = {}

    def start_step_deviation_uploader(self) -> None:
        """Starts publishing, which includes the deviation of step time."""
        self.start_goodput_uploader()

    def start_rolling_window_goodput_uploader(self, rolling_windows_seconds: list[int]) -> None:
        """Starts publishing, which includes the windows of the config's `window_seconds`."""
        self.start_goodput_uploader()
        if self._is_enabled:
            when_running(
                self._job_name, "windows", lambda job: self._check_windows(rolling_windows_seconds)
            )

    def _check_windows(self, rolling_windows_seconds: list[int]) -> None:
        running = measurement.current()
        if running and not set(rolling_windows_seconds) <= set(running.config.window_seconds):
            _log.warning(
                "GoodputMonitor publishes the windows %s. For others, set "
                "RECORDERS_WINDOW_SECONDS=%s.",
                list(running.config.window_seconds),
                ",".join(map(str, rolling_windows_seconds)),
            )

    def stop_goodput_uploader(self, skip_final_flush: bool | None = None) -> None:
        """Returns at once. The last export is made when the process ends, with its outcome."""
        if cancel(self._job_name, self._purpose):
            _log.warning(
                "GoodputMonitor published nothing, because this process did not record %r. To "
                "publish a job from outside it, use `recorders watch`.",
                self._job_name,
            )

    def stop_step_deviation_uploader(self, skip_final_flush: bool | None = None) -> None:
        """Returns at once, like `stop_goodput_uploader`."""
        self.stop_goodput_uploader()

    def stop_rolling_window_goodput_uploader(self, skip_final_flush: bool | None = None) -> None:
        """Returns at once, like `stop_goodput_uploader`."""
        self.stop_goodput_uploader()


def _gcp_spec(options: GCPOptions) -> dict[str, Any]:
    spec = {
        "project": options.project_id,
        "zone": options.location,
        "accelerator_type": options.acc_type,
        "cluster_name": options.cluster_name,
        "replica_id": options.replica_id,
        # Custom metrics are billed, and Google's monitor writes none.
        "custom": False,
    }
    return {key: value for key, value in spec.items() if value is not None}
