"""`GoodputRecorder`: each method records one event."""

from __future__ import annotations

from datetime import datetime

from recorders.measurement import locate_run
from trainer_hooks.ml_goodput._job import Moment, RecordedJob
from trainer_hooks.ml_goodput._running import begin_job, job_for_event, running_job


class GoodputRecorder:
    """Records a job's events. Each `start_time` and `end_time` is the present unless given.

    Args:
        job_name: The run's name.
        logger_name: Not used, like the other arguments that concern Cloud Logging.
        logging_enabled: Whether this process records. Set it on the lead host.

    Raises:
        ConfigError: The run's name or a `RECORDERS_` variable is not valid.
    """

    def __init__(
        self,
        job_name: str,
        logger_name: str,
        logging_enabled: bool = False,
        cloud_logger: object = None,
        *,
        background_grace_period_s: float = 5.0,
        background_batch_size: int = 100,
        background_max_latency_s: float = 2.0,
    ) -> None:
        self.job_name = job_name
        self._is_enabled = logging_enabled
        if logging_enabled:
            locate_run(run=job_name)

    def flush(self, timeout_s: float | None = None) -> bool:
        """Returns True. An event outlives the process as soon as it has been recorded."""
        return True

    def record_job_start_time(self, start_time: datetime | None = None) -> None:
        """Starts the job. Call it again in each process that continues the run.

        Raises:
            ConfigError: A configured recorder or sampler is not valid. No other method raises.
        """
        if self._is_enabled:
            begin_job(self.job_name, start_time).start(start_time)

    def record_job_end_time(self, end_time: datetime | None = None) -> None:
        """Ends the job as completed."""
        if job := self._running_job():
            job.end(end_time)

    def record_step_start_time(self, step: int, start_time: datetime | None = None) -> None:
        """Starts a step, which lasts until the next step or the job's end."""
        if job := self._job(start_time):
            job.start_step(step, start_time)

    def record_step_end_time(self, step: int, end_time: datetime | None = None) -> None:
        """Records nothing. MaxText calls it as soon as a step is dispatched, before it has run."""

    def record_tpu_init_start_time(self, start_time: datetime | None = None) -> None:
        """Starts `accelerator_init`."""
        self._start_phase("accelerator_init", start_time)

    def record_tpu_init_end_time(self, end_time: datetime | None = None) -> None:
        """Ends `accelerator_init`."""
        self._end_phase("accelerator_init", end_time)

    def record_training_preparation_start_time(self, start_time: datetime | None = None) -> None:
        """Starts `training_preparation`."""
        self._start_phase("training_preparation", start_time)

    def record_training_preparation_end_time(self, end_time: datetime | None = None) -> None:
        """Ends `training_preparation`."""
        self._end_phase("training_preparation", end_time)

    def record_data_loading_start_time(self, start_time: datetime | None = None) -> None:
        """Starts `data_loading`."""
        self._start_phase("data_loading", start_time)

    def record_data_loading_end_time(self, end_time: datetime | None = None) -> None:
        """Ends `data_loading`."""
        self._end_phase("data_loading", end_time)

    def record_custom_badput_event_start_time(
        self, start_time: datetime | None = None, custom_badput_event_type: str = "unknown"
    ) -> None:
        """Starts the phase that `custom_badput_event_type` names."""
        self._start_phase(custom_badput_event_type, start_time)

    def record_custom_badput_event_end_time(
        self, end_time: datetime | None = None, custom_badput_event_type: str = "unknown"
    ) -> None:
        """Ends the phase that `custom_badput_event_type` names."""
        self._end_phase(custom_badput_event_type, end_time)

    def record_checkpoint_save_stats(
        self,
        *,
        step: int,
        directory: str,
        checkpoint_manager_blocking_start_time: float,
        checkpoint_manager_blocking_duration_secs: float,
        synchronous: bool = False,
        wait_for_prev_start_time: float | None = None,
        wait_for_prev_duration_secs: float = 0.0,
        get_old_steps_start_time: float | None = None,
        get_old_steps_duration_secs: float = 0.0,
        checkpointer_blocking_start_time: float | None = None,
        checkpointer_blocking_duration_secs: float = 0.0,
    ) -> None:
        """Records a save that has just blocked training. Only the manager's times are used."""
        start = checkpoint_manager_blocking_start_time
        if job := self._job(start):
            job.add_phase("checkpoint_save", start, checkpoint_manager_blocking_duration_secs)

    def record_checkpoint_restore_stats(
        self,
        *,
        step: int,
        directory: str,
        checkpoint_manager_start_time: float,
        checkpoint_manager_duration_secs: float,
        checkpointer_duration_secs: float | None = None,
        broadcast_duration_secs: float | None = None,
    ) -> None:
        """Records a restore that has just ended. Only the manager's times are used."""
        start = checkpoint_manager_start_time
        if job := self._job(start):
            job.add_phase("checkpoint_restore", start, checkpoint_manager_duration_secs)

    def _job(self, moment: Moment) -> RecordedJob | None:
        return job_for_event(self.job_name, moment) if self._is_enabled else None

    def _running_job(self) -> RecordedJob | None:
        """Returns the job for an end, which must not begin an attempt."""
        return running_job(self.job_name) if self._is_enabled else None

    def _start_phase(self, name: str, moment: Moment) -> None:
        if job := self._job(moment):
            job.start_phase(name, moment)

    def _end_phase(self, name: str, moment: Moment) -> None:
        if job := self._running_job():
            job.end_phase(name, moment)
