"""Times the checkpoints that are loaded before `measure` is called, as most scripts do to resume.

Only private functions are wrapped, so the functions that users call stay the same objects.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import Any

from trainer_hooks._common.patches import Patches

#: By module: the function that reads, and whether its result tells a checkpoint from data.
_READERS = {
    "torch.serialization": ("_load", True),
    "torch.distributed.checkpoint.state_dict_loader": ("_load_state_dict", False),
    "accelerate.accelerator": ("load_accelerator_state", False),
}
_MAX_LOADS = 64
#: A load that ended longer ago, as in a notebook, was no part of starting this job.
_MAX_AGE_NS = 30 * 60 * 10**9


class EarlyLoads:
    """Keeps the times of the main thread's loads, from `watch` until `take`."""

    def __init__(self) -> None:
        self._patches = Patches()
        self._times_ns: deque[tuple[int, int]] = deque(maxlen=_MAX_LOADS)
        self._is_loading = False

    def watch(self) -> None:
        """Wraps the readers of the modules that have been imported. It imports none of them."""
        for module_name, (name, checks_result) in _READERS.items():
            if (module := sys.modules.get(module_name)) is not None:
                self._patches.add(module, name, partial(self._timed, checks_result))

    def take(self) -> list[tuple[int, int]]:
        """Stops watching, and returns the monotonic start and end of each recent load."""
        self._patches.undo()
        oldest_ns = monotonic_ns() - _MAX_AGE_NS
        times_ns = [(start, end) for start, end in self._times_ns if end >= oldest_ns]
        self._times_ns.clear()
        return times_ns

    def _timed(
        self, checks_result: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_loading or threading.current_thread() is not threading.main_thread():
            return original(*args, **kwargs)
        from trainer_hooks._torch.checkpoint_contents import is_checkpoint

        start_ns = monotonic_ns()
        self._is_loading = True
        try:
            loaded = original(*args, **kwargs)
        finally:
            self._is_loading = False
        if not checks_result or is_checkpoint(loaded):
            self._times_ns.append((start_ns, monotonic_ns()))
        return loaded
