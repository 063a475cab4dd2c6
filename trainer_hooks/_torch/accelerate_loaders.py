"""Keeps a loader measured when Accelerate builds a new one from its dataset and its sampler."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from trainer_hooks._common.patches import Patches
from trainer_hooks._common.proxy import proxy_for, unwrap
from trainer_hooks._common.session import guarded

_patches = Patches()


@guarded
def follow_accelerate() -> None:
    """Wraps the calls that rebuild a loader, if Accelerate has been imported. May be repeated."""
    package = sys.modules.get("accelerate")
    if package is not None:
        _patches.undo()
        _patches.add(package, "skip_first_batches", _rebuilt)
        for name in ("prepare_data_loader", "skip_first_batches"):
            _patches.add(package.Accelerator, name, _rebuilt)


def stop_following_accelerate() -> None:
    """Puts Accelerate's functions back."""
    _patches.undo()


def _rebuilt(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    loader = original(*args, **kwargs)
    measured = [each for each in (*args, *kwargs.values()) if unwrap(each) is not each]
    if not measured or unwrap(loader) is not loader:
        return loader
    return proxy_for(unwrap(measured[0])._with_iterable(loader))
