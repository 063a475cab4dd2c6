"""The worker of both roles. It configures nothing, and prints the config that it was given."""

import time

from recorders import Event, measurement

with measurement.initialize() as current:
    job, config = current.job, current.config
    print(
        f"{job.role} {job.rank} of {job.world_size}: recorder_type={list(config.recorder_type)}"
        f" interval_seconds={config.interval_seconds:g}"
        f" stall_after_seconds={config.limits.stall_after_seconds:g}"
    )
    for step in range(20):
        measurement.record(Event.START_STEP, step)
        time.sleep(0.01)
        measurement.record(Event.END_STEP, step)
