"""Plain PyTorch jobs for test_pytorch.py. The first argument names one."""

import multiprocessing
import os
import sys
import time

import torch
from torch.utils.data import DataLoader

from recorders import measurement
from tests.trainer_hooks import harness
from tests.trainer_hooks.jobs import tiny_torch
from trainer_hooks.pytorch import measure


def delays():
    """Twelve steps of two batches in three epochs, with a checkpoint after each epoch."""
    model = tiny_torch.Net(lambda: harness.delay("step", 0.05))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = measure(DataLoader(tiny_torch.Data(8, "data_loading", 0.15)), optimizer, model)
    step = 0
    if os.path.exists("checkpoint.pt"):
        with measurement.phase("checkpoint_restore"), harness.timed("checkpoint_restore"):
            time.sleep(0.5)
            saved = torch.load("checkpoint.pt")
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            step = saved["step"]
    while step < 12:
        for index, batch in enumerate(loader):
            model(**batch)["loss"].backward()
            harness.die_at(step + 1)
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
                step += 1
        with measurement.phase("evaluation"):
            harness.delay("evaluation", 0.4)
        with measurement.phase("checkpoint_save"), harness.timed("checkpoint_save"):
            time.sleep(0.4)
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(saved, "checkpoint.pt")


def workers():
    model = tiny_torch.Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for method in ("fork", "spawn"):
        loader = DataLoader(tiny_torch.Data(4), num_workers=1, multiprocessing_context=method)
        for batch in measure(loader, optimizer, model):
            model(**batch)["loss"].backward()
            optimizer.step()


def ranks():
    """Rank 1 is slow in its forward pass. Then, as another run, rank 0 is slow in its loader."""
    torch.distributed.init_process_group("gloo")
    slow_loader = ("data_loading", 0.2 * (torch.distributed.get_rank() == 0))

    def train(run, data, before_forward=None, compiled=False):
        model = torch.nn.parallel.DistributedDataParallel(tiny_torch.Net(before_forward))
        model = torch.compile(model, backend="eager") if compiled else model
        optimizer = torch.optim.Adam(model.parameters())
        loader = DataLoader(data)
        if run:
            loader = measure(loader, optimizer, model, run=run)
        for batch in loader:
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        measurement.shutdown()
        return model

    hooked = train("forward", tiny_torch.Data(40), tiny_torch.straggle)
    assert tiny_torch.same_weights(hooked, train(None, tiny_torch.Data(40)))
    train("loader", tiny_torch.Data(40, *slow_loader))
    train("compiled", tiny_torch.Data(4), compiled=True)
    torch.distributed.destroy_process_group()


def sharded():
    """Rank 1 is 150 ms slow in its forward pass: under FSDP2, then as another run under FSDP1."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))

    def fsdp2(model):
        for module in (model.layers[0], model.layers[3], model):
            fully_shard(module, mesh=mesh)
        return model

    def fsdp1(model):
        cpu = torch.device("cpu")
        model.layers[3] = FullyShardedDataParallel(model.layers[3], device_id=cpu)
        return FullyShardedDataParallel(model, device_id=cpu)

    def train(shard, run, delay=0.0):
        slow_seconds = delay * (torch.distributed.get_rank() == 1)
        model = shard(tiny_torch.Net(lambda: time.sleep(slow_seconds)))
        optimizer = torch.optim.Adam(model.parameters())
        loader = DataLoader(tiny_torch.Data(30))
        for batch in measure(loader, optimizer, model, run=run) if run else loader:
            loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        measurement.shutdown()
        return loss.item()

    for shard in (fsdp2, fsdp1):
        assert train(shard, shard.__name__, delay=0.15) == train(shard, None)
    torch.distributed.destroy_process_group()


def killed_worker():
    """The loader's worker is killed, as by the kernel when memory runs out."""
    model = tiny_torch.Net()
    optimizer = torch.optim.Adam(model.parameters())
    loader = measure(DataLoader(tiny_torch.Data(5000), num_workers=1), optimizer, model)
    for batch in loader:
        model(**batch)["loss"].backward()
        optimizer.step()
        if loader.step == 5:
            (worker,) = multiprocessing.active_children()
            worker.kill()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
