"""Three gloo ranks in an unmarked loop, of which rank 1 gets a collective wrong at step 7."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from recorders import Event, measurement

STEPS = 10
FAULT_STEP = 7


def run(fault, group, other_group):
    is_faulty = dist.get_rank() == 1
    for step in range(STEPS):
        measurement.record(Event.START_STEP, step)
        wrong = fault if is_faulty and step == FAULT_STEP else None
        gradient = torch.ones(64 if wrong == "size" else 16)
        if wrong == "different":
            dist.broadcast(gradient, 0, group=group)
        elif wrong == "group":
            dist.all_reduce(gradient, group=other_group)
        elif wrong != "skip":
            dist.all_reduce(gradient, group=group)
        measurement.record(Event.END_STEP, step)
        if fault in ("idle", "saving") and step == FAULT_STEP:
            if dist.get_rank() == (1 if fault == "idle" else 0):
                time.sleep(3600)
            dist.barrier(group=group)
    dist.barrier(group=group)


if __name__ == "__main__":
    fault, timeout_seconds, stall_seconds = sys.argv[1:]
    if os.environ.get("SURVIVE_SIGTERM"):
        # As on other hosts, which no launcher ends before they notice the lost peer.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.init_process_group("gloo")
    groups = [dist.new_group(timeout=timedelta(seconds=float(timeout_seconds))) for _ in range(2)]
    with measurement.initialize(run=fault, stall_after_seconds=float(stall_seconds)):
        dist.barrier()
        run(fault, *groups)
