"""Records the time that `torch.compile` takes, without importing PyTorch."""

from __future__ import annotations

import sys

from recorders import Event, measurement
from trainer_hooks._common.session import guarded


@guarded
def watch_torch_compile() -> None:
    """Does nothing until the compiler is loaded, as any optimizer loads it. May be repeated."""
    handler = getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)
    if handler is not None and _started not in handler.start_callbacks:
        handler.register_start_callback(_started)
        handler.register_end_callback(_ended)


def _started(*_: object) -> None:
    measurement.record(Event.START_COMPILATION)


def _ended(*_: object) -> None:
    measurement.record(Event.END_COMPILATION)
