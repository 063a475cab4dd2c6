"""Listens to the loaders, the model, the optimizers and the phases of a hand-written PyTorch loop.

What comes from the training thread while the loop is measured goes on to `StepRules`, which decides
what the steps are. `FastPath` records the steps that need no decision.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from threading import get_ident
from time import monotonic_ns
from typing import Any

import torch

from recorders import Event, measurement
from trainer_hooks._common.session import guarded
from trainer_hooks._common.steps import StepTracker
from trainer_hooks._torch import doubts
from trainer_hooks._torch.accelerate_loaders import follow_accelerate, stop_following_accelerate
from trainer_hooks._torch.checkpoints import CheckpointTimer
from trainer_hooks._torch.eval_mode import stop_watching_eval_mode
from trainer_hooks._torch.fast_path import FastIterator, FastPath
from trainer_hooks._torch.model_hooks import ModelHooks
from trainer_hooks._torch.optimizers import has_zero_rate
from trainer_hooks._torch.step_rules import MARKED_EPOCH, StepRules

#: A shorter save is a loop asking whether one is due.
_SHORTEST_SAVE_NS = 200_000


class LoopObserver:
    """Follows the optimizers of one loop for as long as they live, through all their loaders."""

    iterator_type = FastIterator

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        # The optimizers' hooks keep this alive, so it must not keep them alive.
        self.rules = StepRules([weakref.ref(optimizer) for optimizer in optimizers])
        self.steps = self.rules.steps
        self.numbers = self.rules.numbers
        self.fast_path = FastPath(self.rules)
        self._checkpoints = CheckpointTimer(self.steps, self.numbers.checkpoint_loaded)
        self._measurement: object = None
        self._is_active = False
        self._is_detached_for_save = False
        self._failed_in_step: int | None = None
        self._is_in_own_restore = False
        #: When the latest save began.
        self._save_began_ns = 0
        self._handles: list[Any] = []
        for optimizer in optimizers:
            self._listen(optimizer)

    @property
    def has_trained(self) -> bool:
        return self.rules.finished_steps > 0

    def follows(self, optimizers: Sequence[torch.optim.Optimizer]) -> bool:
        """Returns whether all of those are among its own."""
        return set(map(id, optimizers)) <= set(map(id, self.rules.live_optimizers()))

    # Starting and stopping.

    def join(self, model: torch.nn.Module | None, first_step: int | None, has_loader: bool) -> None:
        """Records into the running measurement from now on. It is repeated for each epoch."""
        rules = self.rules
        running = measurement.current()
        if running is not None and running is not self._measurement:
            self._deactivate()
            self._measurement = running
            self.steps = StepTracker(number=self.steps.number)
            self.steps.listener = weakref.ref(self)
            self._checkpoints = CheckpointTimer(self.steps, self.numbers.checkpoint_loaded)
            self.numbers.follow(self.steps, running)
            rules.follow(self.steps)
        self._activate()
        if model is not None and model is not rules.hooks.model:
            rules.hooks.detach()
            rules.hooks = ModelHooks.on(model, self.steps, self._forward_started)
        rules.has_loader = rules.has_loader or has_loader
        self.numbers.joined(first_step)
        if not has_loader:
            self.attach()

    def attach(self) -> None:
        """Puts the hooks on the model, for an epoch or for steps that no fetch announces."""
        self.fast_path.leave()
        self.rules.hooks.attach()

    def close(self) -> None:
        """Stops following the optimizers, because another observer takes them over."""
        self._deactivate()
        self._measurement = None
        for handle in self._handles:
            handle.remove()

    def _activate(self) -> None:
        """Makes this the one loop whose steps are recorded."""
        global _active
        self.fast_path.leave()
        if self._failed_in_step is not None and not self._is_active:
            self._failed_in_step = None
            self.steps.open = False  # That step ended with its attempt.
        earlier = active_observer()
        if earlier is not None and earlier is not self:
            earlier._deactivate()
        _active = weakref.ref(self)
        self._is_active = True
        self.steps.observe()
        follow_accelerate()
        self._checkpoints.install()

    @guarded
    def _reactivate(self) -> None:
        """Takes up a loop that goes on after another loop, or after its attempt has ended."""
        if self._measurement is measurement.current():
            self._activate()
            self.attach()

    def _deactivate(self) -> None:
        self.fast_path.leave()
        if self._is_active and self._measurement is measurement.current():
            self.rules.pause()
        self._is_active = False
        self.rules.hooks.detach()

    def _listen(self, optimizer: torch.optim.Optimizer) -> None:
        self._handles += [
            optimizer.register_step_post_hook(self.fast_path.update_hook(self._optimizer_stepped)),
            optimizer.register_load_state_dict_pre_hook(self._loading),
            optimizer.register_load_state_dict_post_hook(self._loaded),
            optimizer.register_state_dict_pre_hook(self._saving),
        ]

    def _is_training_thread(self) -> bool:
        return (
            self._is_active
            and self._measurement is measurement.current()
            and get_ident() == self.steps.events.thread
        )

    # What the loader's iterators report.

    def fetching(self) -> None:
        self.fast_path.leave()
        steps = self.steps
        if get_ident() != steps.events.thread:  # A thread that prefetches is not waited for.
            measurement.record(Event.START_DATA_LOADING)
        elif not steps.events.open_phases:
            if not self._is_active:
                self._reactivate()
            self.rules.before_waiting()
            if self._is_active:
                steps.fetching()

    def fetched(self, epoch: int, item: object) -> None:
        self.fetched_nothing()
        events = self.steps.events
        if get_ident() != events.thread:
            self.rules.epoch = epoch
        elif self._is_active and not events.open_phases:
            self.rules.batch_arrived(epoch)

    def fetched_nothing(self) -> None:
        self.fast_path.leave()
        if get_ident() != self.steps.events.thread:
            measurement.record(Event.END_DATA_LOADING)
        elif self.steps.is_fetching:
            self.steps.fetched(begin=False)

    def exhausted(self, epoch: int) -> None:
        if epoch == self.rules.epoch and self._is_training_thread():
            self.rules.epoch_exhausted()

    def abandoned(self, epoch: int) -> None:
        self.fast_path.leave()
        if epoch == self.rules.epoch and self._is_training_thread():
            self.rules.epoch_abandoned()

    # What the measurement reports.

    def phase_starting(self, name: str) -> None:
        self.fast_path.leave()
        if self.steps.events.open_phases or not self._is_active:
            return
        self.rules.phase_starting(name)
        if name == "checkpoint_save":
            hooks = self.rules.hooks
            self._save_began_ns = monotonic_ns()
            self._is_detached_for_save = hooks.attached
            hooks.detach()  # A model that is saved whole must load without this library.

    def phase_ended(self, name: str | None) -> None:
        self.fast_path.leave()
        if name == "checkpoint_restore":
            self.numbers.checkpoint_loaded()
        elif name == "checkpoint_save" and monotonic_ns() - self._save_began_ns > _SHORTEST_SAVE_NS:
            self._saving(None)
        if self._is_active and not self.steps.events.open_phases:
            self.rules.boundary_ns = monotonic_ns()
            if self._is_detached_for_save:
                self._is_detached_for_save = False
                self.attach()
            if name == "data_loading":
                self.rules.batch_arrived(MARKED_EPOCH)

    def attempt_ending(self, failed: bool) -> None:
        self.fast_path.leave()
        if not self._is_active:
            return
        self.numbers.attempt_ending(failed)
        if failed:
            # It may yet finish its step and save, as after SIGTERM.
            self._failed_in_step = self.steps.number
            self.rules.attempt_failed()
            return
        if self._failed_in_step != self.steps.number:  # Otherwise the attempt died in this step.
            self.rules.attempt_ended()
        self._is_active = False
        self.rules.hooks.detach()
        self._checkpoints.remove()
        stop_following_accelerate()
        stop_watching_eval_mode()

    # What the model reports.

    def _forward_started(self, model: torch.nn.Module, inputs: object) -> None:
        if self._is_active and not self.steps.events.open_phases:
            if not self.steps.open:  # The step that this starts may be another thread's.
                self.fast_path.leave()
            self.rules.forward_started(model)
            sections = self.rules.hooks.sections
            if sections is not None and sections.attached:
                sections.forward_started()

    # What the optimizers report.

    def _optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self.fast_path.leave()
        if self._measurement is not measurement.current():
            self._deactivate()
            return
        steps = self.steps
        is_expected = (
            steps.open
            and self._is_active
            and not steps.events.open_phases
            and not has_zero_rate(optimizer)
        )
        if is_expected or self._accepts_update(optimizer):
            self.rules.updated(optimizer)
            self._checkpoints.install()
            if is_expected:
                self.fast_path.enter()

    @guarded
    def _accepts_update(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns whether the update ends a step, and starts that step if nothing else has."""
        if not self.rules.is_training_update(optimizer):
            return False
        if not self._is_active:
            other = active_observer()
            if other is not None and other is not self and other._is_active and other.has_trained:
                self.rules.report(doubts.SEVERAL_LOOPS)
                return False
            self._activate()
        return self.rules.begin_for_update(optimizer)

    @guarded
    def _loading(self, *_: object) -> None:
        self.fast_path.leave()
        if self._is_training_thread():
            self.rules.pause()
        phases = self.steps.events.open_phases
        self._is_in_own_restore = all(name != "checkpoint_restore" for name, _ in phases)
        if self._is_in_own_restore:
            measurement.record(Event.START_CHECKPOINT_RESTORE)

    @guarded
    def _loaded(self, *_: object) -> None:
        if self._is_in_own_restore:
            measurement.record(Event.END_CHECKPOINT_RESTORE)
        if self._measurement is measurement.current():
            self.rules.optimizer_restored()

    def _saving(self, optimizer: torch.optim.Optimizer | None) -> None:
        if self._is_training_thread():
            self.numbers.saving(optimizer, self.rules.updated_step)


_active: weakref.ref[LoopObserver] | None = None


def active_observer() -> LoopObserver | None:
    """Returns the observer that was activated last."""
    return _active() if _active else None
