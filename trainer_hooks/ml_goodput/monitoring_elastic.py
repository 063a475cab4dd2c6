"""The monitor of a job whose number of slices changes."""

from __future__ import annotations

from datetime import timedelta

from trainer_hooks.ml_goodput.monitoring import GCPOptions, GoodputMonitor

__all__ = ["ElasticGoodputMonitor", "GCPOptions"]


class ElasticGoodputMonitor(GoodputMonitor):
    """A `GoodputMonitor`. Slice efficiency is published whenever slice counts are recorded."""

    def __init__(
        self,
        job_name: str,
        logger_name: str,
        tensorboard_dir: str,
        upload_interval: int,
        monitoring_enabled: bool = False,
        include_badput_breakdown: bool = False,
        include_step_deviation: bool = False,
        include_slice_efficiency: bool = False,
        configured_ideal_step_time: float | None = None,
        step_deviation_interval_seconds: int = 10,
        gcp_options: GCPOptions | None = None,
        skip_final_flush: bool = False,
        final_flush_timeout_seconds: float | None = 10,
        gcs_sync_interval_seconds: int = 3600,
        cache_dir: str = "/tmp",
        max_logs_retention_period: timedelta | None = None,
        read_overlap_seconds: float = 300.0,
        read_lag_seconds: float = 0.0,
    ) -> None:
        super().__init__(
            job_name,
            logger_name,
            tensorboard_dir,
            upload_interval,
            monitoring_enabled,
            gcp_options=gcp_options,
        )
