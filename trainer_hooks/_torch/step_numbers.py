"""Numbers steps from an optimizer's own count, so that a resumed job goes on where it was."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from time import monotonic

import torch

from recorders import measurement

#: In the run's directory: how many dummy updates the optimizer's count includes. A checkpoint
#: cannot tell, and must not be changed.
_OFFSET_FILE = ".optimizer-offset"
_FILE_TIMEOUT_SECONDS = 1.0
#: Modules that step an optimizer only to create its state.
_DUMMY_CALLERS = ("torch.distributed.checkpoint.", "torch.distributed.fsdp.")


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


def store_offset(dummy_updates: int) -> None:
    """Notes for later attempts that the count includes dummy updates. It does not wait."""
    path = _offset_path()
    if path is None:
        return

    def write() -> None:
        temporary = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_text(str(dummy_updates))
        temporary.replace(path)

    _in_background(write)


def stored_offset() -> int:
    """Returns what an earlier attempt noted, or 0 if that cannot be read at once."""
    path = _offset_path()
    found: list[int] = []
    if path is not None:
        thread = _in_background(lambda: found.append(int(path.read_text())))
        if thread is not None:
            thread.join_until(monotonic() + _FILE_TIMEOUT_SECONDS)
    return found[0] if found else 0


def _offset_path() -> Path | None:
    running = measurement.current()
    if running is None or "://" in str(running.run_dir):
        return None
    return Path(running.run_dir, _OFFSET_FILE)


def _in_background(work: Callable[[], None]) -> measurement.BackgroundThread | None:
    """Runs file I/O off the training thread, since the run's directory may hang."""

    def run() -> None:
        with contextlib.suppress(OSError, ValueError):
            work()

    thread = measurement.BackgroundThread("offset", run)
    return thread if thread.try_start() else None
