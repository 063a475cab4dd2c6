"""A small data-parallel job that resumes from its checkpoint. It is told no rank and no run."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

from recorders import Event, measurement

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=2000)
steps = parser.parse_args().steps

with measurement.initialize(metadata={"stack": "pytorch-ddp"}) as current:
    with measurement.phase("accelerator_init"):
        dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    checkpoint, first = Path(f"{current.job.run}.pt"), 0
    if checkpoint.exists():
        with measurement.phase("checkpoint_restore"):
            weights, first = torch.load(checkpoint)
            model.load_state_dict(weights)

    for step in range(first, steps):
        measurement.record(Event.START_STEP, step)
        inputs = torch.randn(256, 64)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        measurement.record(Event.END_STEP, step, loss=loss.detach())
        if step % 100 == 99 and current.job.leader:
            with measurement.phase("checkpoint_save"):
                torch.save((model.state_dict(), step + 1), checkpoint.with_suffix(".tmp"))
                checkpoint.with_suffix(".tmp").replace(checkpoint)
    dist.destroy_process_group()
