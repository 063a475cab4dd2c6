"""A data-parallel job in which rank 2 holds many objects, and collects them now and then."""

import gc
import random
import time

import torch
import torch.distributed as dist

from recorders import Event, measurement

STEPS = 160

dist.init_process_group("gloo")
is_culprit = dist.get_rank() == 2
gc.disable()
heap = [[number] for number in range(3_000_000 if is_culprit else 0)]
collections = set(random.Random(0).sample(range(5, STEPS), 24))
gradient = torch.ones(16)
dist.barrier()

with measurement.initialize(run="collecting", sample_seconds=1):
    for step in range(STEPS):
        measurement.record(Event.START_STEP, step)
        with measurement.section("forward"):
            time.sleep(0.02)
            if is_culprit and step in collections:
                gc.collect()
        with measurement.section("sync"):
            dist.all_reduce(gradient)
        measurement.record(Event.END_STEP, step)
dist.destroy_process_group()
