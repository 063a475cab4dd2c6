"""A hook on a PyTorch module that stays out of compiled graphs, copies, pickles and exports."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.compiler import is_compiling


class Uncompiled:
    """A hook that stays out of compiled graphs."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not is_compiling():
            self._function(*args)


class ModuleHook:
    """A hook before or after a model's forward pass, which starts detached.

    It comes back under the same key each time, or `torch.compile` would compile the model anew.
    """

    def __init__(
        self, model: torch.nn.Module, function: Callable[..., None], *, before: bool
    ) -> None:
        self.hook = Uncompiled(function)
        self._before = before
        #: The model's own dictionary. Between `attach` and `detach`, the fast path may change it.
        self.hooks: Any = model._forward_pre_hooks if before else model._forward_hooks
        register = model.register_forward_pre_hook if before else model.register_forward_hook
        self.key = register(self.hook).id
        self.detach()

    def attach(self) -> None:
        """Puts the hook on the model."""
        hooks = self.hooks
        if self.key not in hooks:
            if "values" not in hooks.__dict__:
                _hide_our_hooks(hooks)
            hooks[self.key] = self.hook
            if self._before and len(hooks) > 1:
                # It must come before FSDP's hook, which waits for the other ranks.
                hooks.move_to_end(self.key, last=False)

    def suspend(self) -> None:
        """Takes the hook off for a while, which is cheaper than `detach`."""
        self.hooks.pop(self.key, None)

    def detach(self) -> None:
        """Leaves the model as it was."""
        self.suspend()
        if len(_users_hooks(self.hooks)) == len(self.hooks):
            vars(self.hooks).pop("__reduce_ex__", None)
            vars(self.hooks).pop("values", None)


def _users_hooks(hooks: Mapping[int, Any]) -> OrderedDict[int, Any]:
    pairs = hooks.items()
    return OrderedDict((key, hook) for key, hook in pairs if not isinstance(hook, Uncompiled))


def _hide_our_hooks(hooks: OrderedDict[int, Any]) -> None:
    """Keeps our hooks out of copies and pickles of the model, and from TorchScript.

    A forward pass reads the dictionary's `items`, and TorchScript its `values`. The dictionary
    itself must stay, because the handles of the user's hooks refer to it.
    """
    vars(hooks).update(
        __reduce_ex__=lambda protocol: _users_hooks(hooks).__reduce_ex__(protocol),
        values=lambda: _users_hooks(hooks).values(),
    )
