"""Runs the real ml-goodput-measurement on a log in memory.

Only its recorder and calculator are used. Its monitor would contact the cloud's metadata host.
"""

import tempfile
from datetime import datetime, timezone

from ml_goodput_measurement.src.goodput import GoodputCalculator, GoodputRecorder

_METHODS = {
    "JOB": "job",
    "ACCELERATOR_INIT": "tpu_init",
    "TRAINING_PREPARATION": "training_preparation",
    "DATA_LOADING": "data_loading",
}


class MemoryLog:
    """Takes the place of its Cloud Logging client, for one reading."""

    def __init__(self):
        self.entries = []
        self.write_cloud_logging_entry = self.entries.append

    def read_cloud_logging_entries(self, *arguments, **options):
        return self.entries, (datetime.now(timezone.utc), "last")

    def read_new_entries(self, *arguments, **options):
        return *self.read_cloud_logging_entries(), []


def log_of(processes):
    """What its recorder logs for the events of these processes' training threads."""
    log = MemoryLog()
    recorder = GoodputRecorder("job", "goodput", True, cloud_logger=log)
    for header, entries in processes:
        began, step, failed = {}, 0, False
        for entry in entries:
            seconds = (entry.time_ns + header.offset_ns) / 1e9
            when = datetime.fromtimestamp(seconds, timezone.utc)
            edge, _, kind = entry.event.name.partition("_")
            failed = failed or edge == "FAILURE"
            if entry.thread or failed:
                continue
            if kind in _METHODS:
                getattr(recorder, f"record_{_METHODS[kind]}_{edge.lower()}_time")(when)
            elif kind in ("EVALUATION", "CUSTOM_BADPUT_EVENT"):
                method = getattr(recorder, f"record_custom_badput_event_{edge.lower()}_time")
                method(when, entry.name or "evaluation")
            elif (edge, kind) == ("START", "STEP"):
                recorder.record_step_start_time(step := entry.step, when)
            elif edge == "START":
                began[kind] = seconds
            elif kind == "CHECKPOINT_SAVE":
                recorder.record_checkpoint_save_stats(
                    step=step,
                    directory="checkpoints",
                    checkpoint_manager_blocking_start_time=began[kind],
                    checkpoint_manager_blocking_duration_secs=seconds - began[kind],
                )
            elif kind == "CHECKPOINT_RESTORE":
                recorder.record_checkpoint_restore_stats(
                    step=step,
                    directory="checkpoints",
                    checkpoint_manager_start_time=began[kind],
                    checkpoint_manager_duration_secs=seconds - began[kind],
                )
    return log


def percentages(log):
    """Its goodput, and its badput by the name of the type."""
    with tempfile.TemporaryDirectory() as cache:
        calculator = GoodputCalculator("job", "goodput", cloud_logger=log, cache_dir=cache)
        goodput, badput, _ = calculator.get_job_goodput(include_badput_breakdown=True)
    return goodput, {kind.name: share for kind, share in badput.items()}
