"""The data and the model that the PyTorch, Hugging Face and Lightning jobs share."""

import time

import torch

from tests.trainer_hooks import harness


class Data(torch.utils.data.Dataset):
    def __init__(self, size, category=None, seconds=0.0):
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(size, 4, generator=generator)
        self.category, self.seconds = category, seconds

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.category:
            harness.delay(self.category, self.seconds)
        return {"x": self.x[index], "labels": self.x[index].sum()}


class Net(torch.nn.Module):
    """Has dropout, so that it draws random numbers, and a buffer, which DDP broadcasts."""

    def __init__(self, before_forward=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        )
        self.register_buffer("scale", torch.ones(1))
        self.before_forward = before_forward

    def forward(self, x, labels):
        if self.before_forward and self.training:
            self.before_forward()
        return {"loss": ((self.layers(x).squeeze(-1) * self.scale - labels) ** 2).mean()}


def straggle():
    """Rank 1 takes 0.2 s longer than the others."""
    time.sleep(0.2 * (torch.distributed.get_rank() == 1))


def same_weights(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


class HostReads(torch.overrides.TorchFunctionMode):
    """Counts this thread's calls that would wait for a device."""

    NAMES = frozenset(
        {"item", "tolist", "cpu", "numpy", "__float__", "__int__", "__bool__", "__index__"}
    )
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in self.NAMES
        return function(*args, **(kwargs or {}))
