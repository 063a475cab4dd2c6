"""Reads what the PyTorch hook needs to know from an optimizer, without changing it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

import torch

#: Modules that step an optimizer only to create its state.
_DUMMY_CALLERS = ("torch.distributed.checkpoint.", "torch.distributed.fsdp.")


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Returns the parameters of all its groups, in order."""
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def update_count(optimizers: Iterable[torch.optim.Optimizer]) -> int | None:
    """Returns the most updates that any of them has counted, or None if none keeps a count."""
    holders = [held for each in optimizers for held in (*each.state.values(), *each.param_groups)]
    counts = [held["step"] for held in holders if isinstance(held, dict) and "step" in held]
    return max(map(int, counts)) if counts else None


def has_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """Returns whether a backward pass has reached any of its parameters."""
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])


def has_zero_rate(optimizer: torch.optim.Optimizer) -> bool:
    """Returns whether its first learning rate is the number 0. A tensor is not read."""
    rate = optimizer.param_groups[0].get("lr")
    return type(rate) in (float, int) and rate == 0


def is_called_to_create_state() -> bool:
    """Returns whether the update in progress was made by PyTorch's checkpointing code."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_DUMMY_CALLERS):
            return True
        frame = frame.f_back
    return False
