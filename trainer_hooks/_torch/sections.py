"""What the hooks for PyTorch and its trainers share: the device's clock and a model's sections."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from time import monotonic_ns
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from trainer_hooks._common.patches import Patches
from trainer_hooks._common.session import guarded
from trainer_hooks._common.steps import DeferredSteps, DeviceSteps, Steps

#: Backward starts at whichever output the loss came from. Models put that among the first.
_MAX_OUTPUTS = 8
#: After the first steps, short ones are sampled. A prime does not beat with logging every n steps.
_ALWAYS_TIMED_STEPS, _SHORT_STEP_NS, _SAMPLE = 100, 50_000_000, 17
_after_backward: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)


class _CudaQueue:
    def __init__(self, device: torch.device) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index

    def usable(self) -> bool:
        # Touching an event would spoil a CUDA graph that is being captured.
        return not torch.cuda.is_current_stream_capturing()

    def mark(self, spare: Any | None) -> Any:
        event = spare or torch.Event("cuda", enable_timing=True)
        event.record(torch.accelerator.current_stream(self._index))
        return event


def steps_on(devices: Iterable[torch.device], number: int = 1) -> Steps:
    """Steps timed as the first accelerator among the devices needs, or else as the CPU does."""
    device = next((device for device in devices if device.type not in ("cpu", "meta")), None)
    if device is None:
        return Steps(number)
    if device.type == "cuda" and hasattr(torch, "accelerator"):
        return DeviceSteps(_CudaQueue(device), number)
    return DeferredSteps(number)


def known_rank() -> dict[str, int]:
    """The keys `rank` and `world_size`, if a process group of several ranks exists."""
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        size = distributed.get_world_size()
        if size > 1:
            return {"rank": distributed.get_rank(), "world_size": size}
    return {}


def ddp_of(model: object) -> DistributedDataParallel | None:
    """The model as DDP, also under `torch.compile`."""
    inner = getattr(model, "_orig_mod", model)
    return inner if isinstance(inner, DistributedDataParallel) else None


def _ignore(*_: object) -> None:
    """What a hook becomes in a copy of its model. Pickles refer to this name."""


def _inert() -> Callable[..., None]:
    return _ignore


class _ModelHook:
    """Stays out of compiled graphs, and out of copies of the model such as a moving average."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not is_compiling():
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inert, ()


class Sections:
    """Times `forward`, `backward` and, for DDP, `sync`, between `attach` and `detach`.

    Hooks on a model cost about 0.1 ms a step, so they come off for most steps if those are short.
    """

    def __init__(self, model: torch.nn.Module, steps: Steps) -> None:
        self.model = model
        self.attached = False
        #: The latest step in which a forward pass was seen.
        self.last_step: int | None = None
        self._steps = steps
        self._in_backward = self._needed = self._short = False
        self._sampled_ns = 0
        self._finished = 0
        self._patches = Patches()
        self._ddp = ddp_of(model)
        self._backward_hook = _ModelHook(self._backward_started)
        before, after = _ModelHook(self._forward_started), _ModelHook(self._forward_ended)
        # They come back under the same keys, or `torch.compile` would compile the model anew.
        self._hooks: list[tuple[dict[int, Any], int, _ModelHook]] = [
            (model._forward_pre_hooks, model.register_forward_pre_hook(before).id, before),
            (model._forward_hooks, model.register_forward_hook(after).id, after),
        ]
        self.attach()

    def attach(self) -> None:
        if not self.attached:
            self.attached = True
            for hooks, key, hook in self._hooks:
                hooks[key] = hook
            if self._ddp is not None:
                self._patches.add(self._ddp, "_sync_buffers", self._broadcast)

    def detach(self) -> None:
        self.attached = False
        self._patches.undo()
        for hooks, key, _ in self._hooks:
            hooks.pop(key, None)

    def plan(self) -> None:
        """Decides, between two steps, whether to time the next. All ranks time the same sample."""
        self._finished += 1
        if self._steps.number % _SAMPLE == 0:
            before, self._sampled_ns = self._sampled_ns, monotonic_ns()
            # Hooks that never ran are inside a compiled graph, where they cost nothing.
            self._short = (
                self._sampled_ns - before < _SAMPLE * _SHORT_STEP_NS
                and self._finished > _ALWAYS_TIMED_STEPS
                and self.last_step is not None
                and not self._needed
            )
            self.attach()
        elif self._short and self.attached:
            self.detach()

    def _forward_started(self, model: torch.nn.Module, inputs: object) -> None:
        steps = self._steps
        self._in_backward = False
        if not torch.is_grad_enabled():
            steps.settle()
        elif steps.open or model.training:
            if not steps.open:
                # Several steps share a batch, and only this hook sees them start.
                self._needed = True
                steps.begin()
            self.last_step = steps.number
            steps.section("forward")

    def _broadcast(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # DDP sends rank 0's buffers round before each forward pass, so the ranks meet here too.
        if is_compiling() or not (self._steps.open and torch.is_grad_enabled()):
            return original(*args, **kwargs)
        self._steps.section("sync")
        result = original(*args, **kwargs)
        self._steps.section("forward")
        return result

    @guarded
    def _forward_ended(self, model: object, inputs: object, output: object) -> None:
        if self._steps.open and torch.is_grad_enabled():
            self._steps.section(None)
            if isinstance(output, torch.Tensor):
                tensors: Iterable[torch.Tensor] = (output,)
            else:
                tensors = itertools.islice(_tensors(output), _MAX_OUTPUTS)
            for tensor in tensors:
                if (node := tensor.grad_fn) is not None:
                    node.register_prehook(self._backward_hook)

    @guarded
    def _backward_started(self, gradients: object) -> None:
        if self._steps.open and not self._in_backward:
            _after_backward(self._gradients_computed)
            self._in_backward = True
            self._steps.section("backward")

    @guarded
    def _gradients_computed(self) -> None:
        # The engine runs its callbacks in order. DDP queued its wait for the all-reduce after this
        # one, and one that is queued now runs after that wait.
        if self._ddp is not None and self._ddp.require_forward_param_sync:
            self._steps.section("sync")
            _after_backward(self._backward_ended)
        else:
            self._backward_ended()

    def _backward_ended(self) -> None:
        self._in_backward = False
        self._steps.section(None)


def _tensors(output: object, depth: int = 3) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        if output.requires_grad:
            yield output
        return
    parts: Iterable[object] = ()
    if isinstance(output, Mapping):
        parts = output.values()
    elif isinstance(output, list | tuple):
        parts = output
    elif dataclasses.is_dataclass(output):
        parts = (getattr(output, field.name, None) for field in dataclasses.fields(output))
    for part in parts if depth else ():
        yield from _tensors(part, depth - 1)
