"""Times the saves and loads of PyTorch and Accelerate that the user has not marked."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic_ns
from typing import Any, ClassVar

import torch
from torch.compiler import is_compiling

from recorders import Event, measurement
from trainer_hooks._common.patches import Patches
from trainer_hooks._common.session import guarded
from trainer_hooks._common.steps import StepTracker
from trainer_hooks._torch.checkpoint_contents import is_checkpoint

_SAVE = "checkpoint_save"
_RESTORE = "checkpoint_restore"
_DCP = "torch.distributed.checkpoint"

#: By module: the class if there is one, the function and its phase. DCP's private functions are
#: also reached by code that imported the public ones before they were replaced.
_TIMED_CALLS: Mapping[str, tuple[tuple[str | None, str, str], ...]] = {
    _DCP: ((None, "save", _SAVE), (None, "async_save", _SAVE), (None, "load", _RESTORE)),
    f"{_DCP}.state_dict_saver": ((None, "_save_state_dict", _SAVE),),
    f"{_DCP}.state_dict_loader": ((None, "_load_state_dict", _RESTORE),),
    "accelerate.accelerator": (
        ("Accelerator", "save_state", _SAVE),
        ("Accelerator", "load_state", _RESTORE),
    ),
}


class CheckpointTimer:
    """Records checkpoint calls as phases between `install` and `remove`.

    A call inside a phase or a wait for data is left to that. A save on another thread, such as
    the writing half of `async_save`, is shown as background work.

    Args:
        steps: The tracker of the training thread.
        loaded: Called after a `torch.load` of a checkpoint, of which the tracker does not hear.
    """

    _installed: ClassVar[CheckpointTimer | None] = None

    def __init__(self, steps: StepTracker, loaded: Callable[[], None] = lambda: None) -> None:
        self._steps = steps
        self._loaded = loaded
        self._measurement: object = None
        self._patches = Patches()
        self._patched_modules: set[str] = set()
        self._module_count = 0
        self._threads_in_a_call: set[int] = set()

    def install(self) -> None:
        """Replaces the functions of the modules imported so far. It is cheap to repeat."""
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            self._patch_new_modules()

    def remove(self) -> None:
        """Puts the functions back."""
        self._patches.undo()
        self._patched_modules.clear()
        self._module_count = 0
        if CheckpointTimer._installed is self:
            CheckpointTimer._installed = None

    @guarded
    def _patch_new_modules(self) -> None:
        if "torch" not in self._patched_modules:
            # An earlier timer may have lost its owner, and two would time each call twice.
            if CheckpointTimer._installed is not None:
                CheckpointTimer._installed.remove()
            CheckpointTimer._installed = self
            self._measurement = measurement.current()
            self._patched_modules.add("torch")
            self._patches.add(torch, "save", self._torch_save)
            self._patches.add(torch, "load", self._torch_load)
            # Code that imported those two by name reaches only the functions that they call.
            self._patches.add(torch.serialization, "_save", self._torch_save)
            self._patches.add(torch.serialization, "_load", self._torch_load)
        for module_name, calls in _TIMED_CALLS.items():
            module = sys.modules.get(module_name)
            if module is not None and module_name not in self._patched_modules:
                self._patched_modules.add(module_name)
                for class_name, name, phase in calls:
                    owner = module if class_name is None else getattr(module, class_name, None)
                    self._patches.add(owner, name, partial(self._timed, phase))

    def _is_unmarked(self, phase: str) -> bool:
        if is_compiling():
            return False
        running = measurement.current()
        if running is None or running is not self._measurement:
            self.remove()
            return False
        thread = threading.get_ident()
        if thread in self._threads_in_a_call:
            return False
        if thread != self._steps.events.thread:
            return phase == _SAVE
        if self._steps.is_fetching:
            return False
        # Preparation is the one phase that usually has a restore inside it.
        return all(name == "training_preparation" for name, _ in self._steps.events.open_phases)

    def _timed(self, phase: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_unmarked(phase):
            return original(*args, **kwargs)
        thread = threading.get_ident()
        self._threads_in_a_call.add(thread)
        try:
            with measurement.phase(phase):
                return original(*args, **kwargs)
        finally:
            self._threads_in_a_call.discard(thread)

    def _torch_save(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_unmarked(_SAVE) and is_checkpoint(args[0] if args else kwargs.get("obj")):
            return self._timed(_SAVE, original, *args, **kwargs)
        return original(*args, **kwargs)

    def _torch_load(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_unmarked(_RESTORE):
            return original(*args, **kwargs)
        began_ns = monotonic_ns()
        thread = threading.get_ident()
        self._threads_in_a_call.add(thread)
        try:
            loaded = original(*args, **kwargs)
        finally:
            self._threads_in_a_call.discard(thread)
        # Only the result tells a checkpoint from a shard of data.
        if is_checkpoint(loaded):
            self._steps.events.add(Event.START_CHECKPOINT_RESTORE, at_ns=began_ns)
            self._steps.events.add(Event.END_CHECKPOINT_RESTORE)
            self._loaded()
        return loaded
