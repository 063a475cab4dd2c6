"""A small data-parallel job that breaks on request. The report names the rank that did it.

    torchrun --standalone --nproc-per-node 4 examples/torchrun_faults.py --fault stuck-loader
    recorders report runs/stuck-loader

Sleeps stand in for the loader and the accelerator, so four ranks run on any machine.
"""

import argparse
import ctypes
import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from recorders import Event, measurement

FAULTS = ["none", "sigkill", "segfault", "exception", "stuck-loader", "sigstop", "slow"]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--fault", choices=FAULTS, default="none")
parser.add_argument("--fault-rank", type=int, default=2)
parser.add_argument("--fault-step", type=int, default=20)
parser.add_argument("--steps", type=int, default=80)
parser.add_argument("--stall-after", type=float, default=3, help="seconds; the default is 60")
parser.add_argument("--give-up-after", type=float, default=15, help="the collective's timeout")
args = parser.parse_args()

dist.init_process_group("gloo")
group = dist.new_group(timeout=timedelta(seconds=args.give_up_after))
fault = args.fault if dist.get_rank() == args.fault_rank else "none"
torch.manual_seed(0)
model = torch.nn.Linear(16, 1, bias=False)
torch.manual_seed(dist.get_rank())


def load(step):
    time.sleep(3600 if (fault, step) == ("stuck-loader", args.fault_step) else 0.005)
    return torch.randn(32, 16)


def forward(batch, step):
    time.sleep(0.06 if fault == "slow" else 0.05)
    if step == args.fault_step:
        if fault == "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "sigstop":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fault == "segfault":
            ctypes.string_at(0)
        elif fault == "exception":
            raise FloatingPointError("the loss is NaN")
    return model(batch).square().mean()


with measurement.initialize(run=args.fault, stall_after_seconds=args.stall_after):
    for step in range(args.steps):
        with measurement.phase("data_loading"):
            batch = load(step)
        measurement.record(Event.START_STEP, step)
        with measurement.section("forward"):
            loss = forward(batch, step)
        with measurement.section("backward"):
            (gradient,) = torch.autograd.grad(loss, model.weight)
        with measurement.section("sync"):
            dist.all_reduce(gradient, group=group)
        model.weight.data -= 0.01 * gradient
        measurement.record(Event.END_STEP, step, loss=loss.item())
dist.destroy_process_group()
