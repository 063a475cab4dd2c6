"""Tells a checkpoint from the other things that `torch.save` and `torch.load` carry."""

from __future__ import annotations

import itertools

import torch

from trainer_hooks._common.session import guarded

#: How far into a saved object to look for a state dictionary.
_MAX_DEPTH = 3
_MAX_ITEMS = 32


@guarded
def is_checkpoint(value: object, depth: int = _MAX_DEPTH) -> bool:
    """Returns whether the object holds a model, or the state of a model or an optimizer."""
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        return True
    if isinstance(value, dict):
        # A subclass may create or load whatever it is asked for, so none of its methods is called.
        if "_metadata" in getattr(value, "__dict__", ()) or dict.__contains__(
            value, "param_groups"
        ):
            return True
        items = list(itertools.islice(dict.items(value), _MAX_ITEMS))
        if any(_is_parameter(key, item) for key, item in items):
            return True
        parts = [item for _, item in items]
    elif isinstance(value, list | tuple):
        parts = list(value[:_MAX_ITEMS])
    else:
        return False
    return depth > 1 and any(is_checkpoint(part, depth - 1) for part in parts)


def _is_parameter(key: object, value: object) -> bool:
    is_named_like_one = isinstance(key, str) and key.endswith((".weight", ".bias"))
    return is_named_like_one and isinstance(value, torch.Tensor)
