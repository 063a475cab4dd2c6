"""Gives each set of optimizers one `LoopObserver`, however often it is measured."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from trainer_hooks._common.session import guarded
from trainer_hooks._torch.loop_observer import LoopObserver, active_observer

_observers: weakref.WeakKeyDictionary[Any, LoopObserver] = weakref.WeakKeyDictionary()


@guarded
def observe(
    optimizers: Sequence[torch.optim.Optimizer],
    model: torch.nn.Module | None,
    first_step: int | None,
    has_loader: bool,
) -> LoopObserver | None:
    """Returns the observer of those optimizers, joined to the running measurement.

    With no optimizers, as for a loader that was unpickled, it is the one that is active.
    """
    if not optimizers:
        observer = active_observer()
    else:
        observer = _observers.get(optimizers[0])
        if observer is None or not observer.follows(optimizers):
            for earlier in {_observers[each] for each in optimizers if each in _observers}:
                earlier.close()
            observer = LoopObserver(optimizers)
            _observers.update(dict.fromkeys(optimizers, observer))
    if observer is not None:
        observer.join(model, first_step, has_loader)
    return observer
