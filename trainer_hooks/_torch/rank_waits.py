"""Finds the calls in which a distributed model waits for the other ranks."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch
from torch.nn.parallel import DistributedDataParallel

#: On gloo these block the host in a collective. On CUDA they make the compute stream wait for one.
_FSDP2_GROUP_METHODS = ("unshard", "wait_for_unshard", "post_backward", "finalize_backward")
_FSDP1_FUNCTIONS = (
    "_pre_forward_unshard",
    "_pre_backward_hook",
    "_reduce_grad",
    "_reduce_grad_no_shard",
    "_post_backward_final_callback",
    "_unshard",
)
_FSDP1_MODULE = "torch.distributed.fsdp._runtime_utils"


def known_rank() -> dict[str, int]:
    """Returns the keys `rank` and `world_size`, if a process group of several ranks exists."""
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        size = distributed.get_world_size()
        if size > 1:
            return {"rank": distributed.get_rank(), "world_size": size}
    return {}


def ddp_of(model: object) -> DistributedDataParallel | None:
    """Returns the model as DDP, also under `torch.compile`."""
    inner = getattr(model, "_orig_mod", model)
    return inner if isinstance(inner, DistributedDataParallel) else None


def marks_waits(model: object) -> bool:
    """Returns whether this model's waits for other ranks can be told from its own work."""
    return isinstance(model, torch.nn.Module) and next(waiting_calls(model), None) is not None


def waiting_calls(model: torch.nn.Module) -> Iterator[tuple[object, str]]:
    """Yields the owner and the name of each function in which the model waits for other ranks.

    DDP's wait for its gradients is no Python call, so `Sections` finds that one itself.
    """
    if (ddp := ddp_of(model)) is not None:
        # DDP sends rank 0's buffers round before each forward pass.
        yield ddp, "_sync_buffers"
    for group in _fsdp2_groups(model):
        for name in _FSDP2_GROUP_METHODS:
            yield group, name
    fsdp1 = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    if fsdp1 is not None and any(isinstance(module, fsdp1) for module in model.modules()):
        for name in _FSDP1_FUNCTIONS:
            yield sys.modules[_FSDP1_MODULE], name


def _fsdp2_groups(model: torch.nn.Module) -> list[object]:
    """Returns the groups of parameters that `fully_shard` gathers and reduces together."""
    groups: dict[int, object] = {}
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            # Older versions have one group for each module.
            found = getattr(state, "_fsdp_param_groups", None)
            for group in [state._fsdp_param_group] if found is None else found:
                if group is not None:
                    groups[id(group)] = group
    return list(groups.values())
