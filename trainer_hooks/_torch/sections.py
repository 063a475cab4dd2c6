"""Times the sections of a step through hooks on its model: `forward`, `backward` and `sync`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from time import monotonic_ns
from typing import Any

import torch
from torch.compiler import is_compiling

from trainer_hooks._common.patches import Patches
from trainer_hooks._common.session import guarded
from trainer_hooks._common.steps import StepTracker
from trainer_hooks._torch.module_hook import ModuleHook, Uncompiled
from trainer_hooks._torch.rank_waits import ddp_of, waiting_calls

#: Backward starts at whichever output the loss came from. Models put that among the first.
_MAX_OUTPUTS = 8
#: After this many steps, short ones are sampled.
_ALWAYS_TIMED_STEPS = 100
#: A step is short below this length, plus the allowance for each wait that is timed in it.
_SHORT_STEP_NS = 50_000_000
_ALLOWANCE_PER_WAIT_NS = 5_000_000
#: One short step in this many is timed. A prime does not coincide with logging every n steps.
_SAMPLE_INTERVAL = 17
#: After this many such samples, a model with no ranks to compare has one step timed in a round.
_SAMPLES_BEFORE_ROUNDS = 60
_ROUND_STEPS = 7 * _SAMPLE_INTERVAL
#: A round that takes this many times the mean may be part of a slowdown, whose section must be
#: named. So the next is sampled in full.
_SLOW_ROUND = 1.1

_after_backward: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)


class _Schedule:
    """Chooses the steps whose sections are timed. All ranks choose the same sample.

    Args:
        wait_count: How many calls that wait for other ranks are timed in a step.
    """

    def __init__(self, wait_count: int) -> None:
        self._has_ranks = wait_count > 0
        self._short_step_ns = _SHORT_STEP_NS + _ALLOWANCE_PER_WAIT_NS * max(wait_count - 1, 0)
        self._steps_are_short = False
        self._asked_count = 0
        self._sample_count = 0
        self._sampled_ns = 0
        self._round_count = 0
        self._first_round_ns = 0
        self._round_ns = 0
        self._is_pace_usual = False

    def is_timed(self, step: int) -> bool:
        """Returns whether to time the next step. Ask after each timed step and before a sample."""
        self._asked_count += 1
        if step % _SAMPLE_INTERVAL:
            return not self._steps_are_short
        now_ns = monotonic_ns()
        self._steps_are_short = (
            now_ns - self._sampled_ns < _SAMPLE_INTERVAL * self._short_step_ns
            and self._asked_count > _ALWAYS_TIMED_STEPS
        )
        self._sampled_ns = now_ns
        self._sample_count += 1
        if step % _ROUND_STEPS == 0:
            self._start_round(now_ns)
            return True
        is_early = self._sample_count <= _SAMPLES_BEFORE_ROUNDS
        return self._has_ranks or is_early or not (self._steps_are_short and self._is_pace_usual)

    def _start_round(self, now_ns: int) -> None:
        if self._round_count:
            mean_ns = (now_ns - self._first_round_ns) / self._round_count
            self._is_pace_usual = now_ns - self._round_ns < _SLOW_ROUND * mean_ns
        else:
            self._first_round_ns = now_ns
        self._round_ns = now_ns
        self._round_count += 1


class Sections:
    """Times `forward`, `backward` and the waits for other ranks, between `attach` and `detach`.

    Hooks on a model cost up to 0.4 ms a step, so they come off for most steps if those are short.

    Args:
        model: The outermost model, as the loop calls it.
        steps: The tracker of its steps.
        hears_forward: False if the caller has its own hook, and calls `forward_started` from it.
    """

    def __init__(
        self, model: torch.nn.Module, steps: StepTracker, *, hears_forward: bool = True
    ) -> None:
        self.model = model
        self.attached = False
        self._steps = steps
        self._in_backward = False
        self._saw_forward = False
        self._patches = Patches()
        self._ddp = ddp_of(model)
        self._waits = list(waiting_calls(model))
        self._schedule = _Schedule(len(self._waits))
        self._backward_hook = Uncompiled(self._backward_started)
        self._hooks = [ModuleHook(model, self._forward_ended, before=False)]
        if hears_forward:
            self._hooks.append(ModuleHook(model, self.forward_started, before=True))
        self.attach()

    def attach(self) -> None:
        """Puts the hooks on the model."""
        if not self.attached:
            self.attached = True
            for hook in self._hooks:
                hook.attach()
            for owner, name in self._waits:
                self._patches.add(owner, name, self._wait)

    def detach(self) -> None:
        """Leaves the model as it was."""
        self.attached = False
        self._patches.undo()
        for hook in self._hooks:
            hook.detach()

    def plan(self) -> None:
        """Decides, between two steps, whether to time the next."""
        # Hooks that never ran are inside a compiled graph, where they cost nothing.
        if self._schedule.is_timed(self._steps.number) or not self._saw_forward:
            self.attach()
        elif self.attached:
            self.attached = False
            if self._waits:
                self._patches.undo()
            for hook in self._hooks:
                hook.suspend()

    def next_planned_step(self) -> int:
        """Returns the next step before which `plan` has anything to do."""
        number = self._steps.number
        return number + (1 if self.attached else _SAMPLE_INTERVAL - number % _SAMPLE_INTERVAL)

    def forward_started(self, *_: object) -> None:
        """Starts `forward`, if the pass belongs to a step."""
        self._in_backward = False
        if not torch.is_grad_enabled():
            self._steps.settle()
        elif self._is_training():
            self._saw_forward = True
            self._steps.section("forward")

    def _is_training(self) -> bool:
        return self._steps.open and not self._steps.events.open_phases

    def _wait(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not self._is_training():
            return original(*args, **kwargs)
        interrupted = self._steps.current_section
        self._steps.section("sync")
        result = original(*args, **kwargs)  # After an exception, the rank has died in `sync`.
        self._steps.section(interrupted)
        return result

    @guarded
    def _forward_ended(self, model: object, inputs: object, output: object) -> None:
        if self._is_training() and torch.is_grad_enabled():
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
    """Yields the tensors in a model's output that need a gradient."""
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
