"""Records the steps of a regular loop, in which a fetch starts each and an update ends it.

A real step leaves the processor's caches cold, so that each Python function that runs after it
costs microseconds. The two functions here therefore do in place what `StepRules` would do for such
a step and, on the CPU, what `StepTracker` would. Anything else goes to the observer, which calls
`leave`. The tests hold the two ways to the same records.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from sys import modules
from threading import get_ident
from time import monotonic_ns
from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from recorders import Event
from recorders.measurement import record
from trainer_hooks._common.measured_loop import MeasuredIterator
from trainer_hooks._torch.optimizers import has_zero_rate
from trainer_hooks._torch.step_rules import StepRules

# Looking a member up on an enum costs more than recording it.
_START_STEP = Event.START_STEP
_END_STEP = Event.END_STEP
_START_DATA = Event.START_DATA_LOADING
_END_DATA = Event.END_DATA_LOADING


class FastPath:
    """What must stay as it is for the fast path to apply, from `enter` until `leave`."""

    __slots__ = (
        *("epoch", "steps", "thread", "is_on_host", "hooks", "module_count", "plan_at"),
        "_rules",
    )

    def __init__(self, rules: StepRules) -> None:
        self._rules = rules
        #: The epoch of the iterator whose fetches start steps. None while the path is not in use.
        self.epoch: int | None = None
        self.steps = rules.steps
        self.thread = 0
        #: True if there is no device to wait for, so that each event is written at once.
        self.is_on_host = False
        self.hooks = rules.hooks
        #: An import may bring a checkpoint library, whose functions the observer must wrap.
        self.module_count = 0
        #: The next step before which the model's hooks must be planned.
        self.plan_at = 0.0

    def enter(self) -> None:
        """Starts using the fast path if it applies. Call it after a step, outside any phase."""
        rules = self._rules
        if rules.is_regular:
            events = rules.steps.events
            self.steps = rules.steps
            self.thread = events.thread
            self.is_on_host = events.clock is None and events.is_direct
            self.hooks = rules.hooks
            self.module_count = len(modules)
            self.plan_at = rules.hooks.next_planned_step()
            self.epoch = rules.epoch

    def leave(self) -> None:
        """Sends every fetch and update to the observer again."""
        self.epoch = None

    def update_hook(self, stepped: Callable[[torch.optim.Optimizer], None]) -> Callable[..., None]:
        """Returns the hook after an optimizer's step, which calls `stepped` off the fast path."""
        disable: Callable[..., Callable[..., None]] = torch.compiler.disable
        uncompiled = disable(stepped)

        def hook(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
            if is_dynamo_compiling():
                return uncompiled(optimizer)
            steps = self.steps
            rate = optimizer.param_groups[0].get("lr")
            if (
                self.epoch is None
                or not (steps.open and steps.is_observer)
                or len(modules) != self.module_count
                or ((type(rate) is not float or not rate) and has_zero_rate(optimizer))
            ):
                return stepped(optimizer)
            if self.is_on_host and steps.current_section is None:
                steps.open = False
                record(_END_STEP, steps.number)
                steps.number += 1
                steps.ended_ns = monotonic_ns()
                steps.last_length_ns = steps.ended_ns - steps.began_ns
            else:
                steps.finish()
            if (spare := self.hooks.spare_hook) is not None:
                spare.hooks[spare.key] = spare.hook
            if steps.number >= self.plan_at:
                self._rules.plan_hooks()
                self.plan_at = self._rules.hooks.next_planned_step()
            return None

        return hook


class FastIterator(MeasuredIterator):
    """The iterator of a loader whose listener has a `fast_path`."""

    __slots__ = ("_parts",)
    _parts: tuple[FastPath, int, Iterator[Any]]

    def __init__(self, iterator: Iterator[Any], listener: Any) -> None:
        super().__init__(iterator, listener)
        # One attribute, because Python is slow to read those of a class that has `__getattr__`.
        object.__setattr__(self, "_parts", (listener.fast_path, self._epoch, iterator))

    def __next__(self) -> Any:
        path, epoch, iterator = self._parts
        if path.epoch is not epoch or get_ident() != path.thread:
            return MeasuredIterator.__next__(self)
        steps = path.steps
        if path.is_on_host:
            steps.is_fetching = True
            record(_START_DATA)
        else:
            steps.fetching()
        try:
            item = next(iterator)
        except BaseException as error:
            self._fetch_failed(error)
            raise
        hooks = path.hooks
        model = hooks.model
        if not (path.epoch is epoch and is_grad_enabled() and (model is None or model.training)):
            self._listener.fetched(epoch, item)
            return item
        if (spare := hooks.spare_hook) is not None:
            spare.hooks.pop(spare.key, None)
        if path.is_on_host and not steps.open:
            steps.is_fetching = False
            record(_END_DATA)
            steps.open = True
            steps.paused = False
            record(_START_STEP, steps.number)
            steps.began_ns = monotonic_ns()
        else:
            steps.fetched(begin=True)
        return item
