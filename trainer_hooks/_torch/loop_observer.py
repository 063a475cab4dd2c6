"""Decides what the steps of a hand-written PyTorch loop are.

Only an update by the optimizer ends a step and counts it. Everything else is evidence of where the
step began: a training forward pass, gradients, or a fetch. A fetch alone starts a step only in a
loop whose last step came from the same iterator. Otherwise it is a hint, and the step is started
back at the hint when better evidence comes. A step that gets no update is paused, not counted.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from threading import get_ident
from time import monotonic_ns
from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling

from recorders import Event, measurement
from trainer_hooks._common.session import guarded
from trainer_hooks._common.steps import StepTracker, report_doubt
from trainer_hooks._torch import doubts
from trainer_hooks._torch.accelerate_loaders import follow_accelerate, stop_following_accelerate
from trainer_hooks._torch.checkpoints import CheckpointTimer
from trainer_hooks._torch.devices import clock_for
from trainer_hooks._torch.model_hooks import ModelHooks
from trainer_hooks._torch.optimizers import (
    has_gradients,
    has_zero_rate,
    is_called_to_create_state,
    parameters_of,
)
from trainer_hooks._torch.step_numbers import StepNumbers

#: The epoch of batches whose loading the user marks as `data_loading`.
_MARKED_EPOCH = -1
#: Stands for whichever epoch comes next.
_NEXT_EPOCH = -2
#: After this many steps in a row with no sign of their start, the report says so.
_MAX_BLIND_STEPS = 4
#: After this many steps with a measured loader that nobody reads, the report says so.
_MAX_STEPS_WITHOUT_LOADER = 10
#: After this many updates in a row inside a phase, the report says so.
_MAX_UPDATES_IN_PHASE = 100
#: A job that ends after this many batches in its only step has an optimizer that is not seen.
_MAX_FETCHES_WITHOUT_UPDATE = 8
#: A shorter save is a loop asking whether one is due.
_SHORTEST_SAVE_NS = 200_000


class LoopObserver:
    """Follows the optimizers of one loop for as long as they live, through all their loaders."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        # The optimizers' hooks keep this alive, so it must not keep them alive.
        self._optimizers = [weakref.ref(optimizer) for optimizer in optimizers]
        self._handles: list[Any] = []
        self._measurement: object = None
        self._model: torch.nn.Module | None = None
        self._has_loader = False
        self._is_active = False
        self._has_clock = False
        self._is_detached_for_save = False
        self.steps = StepTracker(held=True)
        self.numbers = StepNumbers(self._optimizers)
        self._hooks = ModelHooks(None, self.steps, self._forward_started)
        self._checkpoints = CheckpointTimer(self.steps, self.numbers.checkpoint_loaded)
        self._reported: set[str] = set()
        self._finished_steps = 0
        self._failed_in_step: int | None = None
        self._is_in_own_restore = False
        #: When the latest save began.
        self._save_began_ns = 0

        # Evidence of where the next step begins.
        #: The epoch of the latest fetch, and the one whose fetches may start a step.
        self._epoch = 0
        self._trusted_epoch: int | None = None
        #: When a batch arrived that no step has used yet, and whether its iterator is gone since.
        self._hint_ns: int | None = None
        self._hint_is_weak = False
        #: The end of the latest step, phase or epoch.
        self._boundary_ns = 0
        self._last_step_ns: int | None = None
        self._saw_forward = False
        self._trains_in_eval_mode = False
        #: The latest two steps in which the model ran in evaluation mode.
        self._evaluated_steps: deque[int] = deque(maxlen=2)
        #: With several optimizers: those that have updated in this step, and when the last did.
        self._updated: set[int] = set()
        self._updated_ns = 0

        # Counts that lead to a warning.
        self._fetch_count = 0
        self._blind_steps = 0
        self._updates_in_phase = 0

        for optimizer in optimizers:
            self._listen(optimizer)

    @property
    def has_trained(self) -> bool:
        return self._finished_steps > 0

    @property
    def latest_step(self) -> int | None:
        """The number of the latest step to have started or got its batch, or None before any."""
        steps = self.steps
        if steps.open or steps.paused or self._hint_ns is not None:
            return steps.number
        return steps.number - 1 if self._finished_steps or self._epoch else None

    def follows(self, optimizers: Sequence[torch.optim.Optimizer]) -> bool:
        """Returns whether all of those are among its own."""
        return {id(each) for each in optimizers} <= {id(each) for each in self._live_optimizers()}

    # Starting and stopping.

    def join(self, model: torch.nn.Module | None, first_step: int | None, has_loader: bool) -> None:
        """Records into the running measurement from now on. It is repeated for each epoch."""
        running = measurement.current()
        if running is not None and running is not self._measurement:
            self._deactivate()
            self._measurement = running
            self._model = None
            self._hooks = ModelHooks(None, self.steps, self._forward_started)
            self.steps = StepTracker(number=self.steps.number)
            self.steps.listener = weakref.ref(self)
            self._checkpoints = CheckpointTimer(self.steps, self.numbers.checkpoint_loaded)
            self.numbers.follow(self.steps, running)
            self._has_clock = False
            self._hint_ns = None
            self._trusted_epoch = None
            self._boundary_ns = monotonic_ns()
            self._updated.clear()
            self._reported.clear()
        self._activate()
        if model is not None and model is not self._model:
            self._set_model(model)
        self._has_loader = self._has_loader or has_loader
        self.numbers.joined(first_step)
        if not has_loader:
            self.attach()

    def attach(self) -> None:
        """Puts the hooks on the model, for an epoch or for steps that no fetch announces."""
        self._hooks.attach()

    def close(self) -> None:
        """Stops following the optimizers, because another observer takes them over."""
        self._deactivate()
        self._measurement = None
        for handle in self._handles:
            handle.remove()

    def _activate(self) -> None:
        """Makes this the one loop whose steps are recorded."""
        global _active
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

    def _deactivate(self) -> None:
        if self._is_active and self._measurement is measurement.current():
            self._pause()
        self._is_active = False
        self._hooks.detach()

    def _set_model(self, model: torch.nn.Module | None) -> None:
        self._hooks.detach()
        self._model = model
        self._hooks = ModelHooks(model, self.steps, self._forward_started)

    def _listen(self, optimizer: torch.optim.Optimizer) -> None:
        disable: Callable[..., Callable[..., None]] = torch.compiler.disable
        uncompiled = disable(self._optimizer_stepped)

        def stepped(optimizer: torch.optim.Optimizer, *_: object) -> None:
            (uncompiled if is_compiling() else self._optimizer_stepped)(optimizer)

        self._handles += [
            optimizer.register_step_post_hook(stepped),
            optimizer.register_load_state_dict_pre_hook(self._loading),
            optimizer.register_load_state_dict_post_hook(self._loaded),
            optimizer.register_state_dict_pre_hook(self._saving),
        ]

    def _live_optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for ref in self._optimizers if (optimizer := ref()) is not None]

    # What the loader's iterators report.

    def fetching(self) -> None:
        steps = self.steps
        if get_ident() != steps.events.thread:  # A thread that prefetches is not waited for.
            measurement.record(Event.START_DATA_LOADING)
        elif not steps.events.open_phases:
            if self._hint_ns is not None or self._updated or not self._is_active:
                self._before_waiting()
            if self._is_active:
                steps.fetching()

    def fetched(self, epoch: int, item: object) -> None:
        self.fetched_nothing()
        steps = self.steps
        if get_ident() != steps.events.thread:
            self._epoch = epoch
        elif self._is_active and not steps.events.open_phases:
            self._batch_arrived(epoch)

    def fetched_nothing(self) -> None:
        if get_ident() != self.steps.events.thread:
            measurement.record(Event.END_DATA_LOADING)
        elif self.steps.is_fetching:
            self.steps.fetched(begin=False)

    def exhausted(self, epoch: int) -> None:
        if epoch == self._epoch and self._is_training_thread():
            if epoch == self._trusted_epoch and not self._saw_forward:
                # With no hook on the model, an update that is skipped leaves no other evidence.
                self._trusted_epoch = _NEXT_EPOCH
            self._pause()
            self._hooks.detach()

    def abandoned(self, epoch: int) -> None:
        if epoch == self._epoch and self._is_training_thread():
            if epoch == self._trusted_epoch:
                self._pause()
                self._hooks.detach()
            else:  # It was a peek, or the loop makes an iterator for each batch.
                self._hint_is_weak = True

    def _is_training_thread(self) -> bool:
        return (
            self._is_active
            and self._measurement is measurement.current()
            and get_ident() == self.steps.events.thread
        )

    @guarded
    def _before_waiting(self) -> None:
        """Settles what the time since the last batch was, before a wait is recorded after it."""
        if not self._is_active and self._measurement is measurement.current():
            self._activate()
            self.attach()
        if self._updated:
            self._finish(self._updated_ns)
        elif self._hint_ns is not None and not (self._saw_forward or self.steps.open):
            # With no hook on the model, only gradients tell a micro-batch from a skipped one.
            optimizers = self._live_optimizers()
            if self._is_training_mode() and any(map(has_gradients, optimizers)):
                self._begin(self._hint_ns)

    def _batch_arrived(self, epoch: int) -> None:
        self._epoch = epoch
        self._fetch_count += 1
        if self.steps.open:
            return
        if self._trusted_epoch in (epoch, _NEXT_EPOCH) and self._is_training_mode():
            self._trusted_epoch = epoch
            self._blind_steps = 0
            self._hint_ns = None
            self.steps.begin()
        else:
            self.numbers.look_up()  # With no model, the next sign of the step is its update.
            self._hint_ns = monotonic_ns()
            self._hint_is_weak = False

    # What the measurement reports.

    def phase_starting(self, name: str) -> None:
        if self.steps.events.open_phases or not self._is_active:
            return
        if name == "data_loading":
            self._before_waiting()
        elif name == "compilation":
            if self._hint_ns is not None and self._is_training_mode():
                self._begin(self._hint_ns)
        elif self._updated:
            self._finish(self._updated_ns)
        if name == "checkpoint_save":
            self._save_began_ns = monotonic_ns()
            self._is_detached_for_save = self._hooks.attached
            self._hooks.detach()  # A model that is saved whole must load without this library.

    def phase_ended(self, name: str | None) -> None:
        if name == "checkpoint_restore":
            self.numbers.checkpoint_loaded()
        elif name == "checkpoint_save" and monotonic_ns() - self._save_began_ns > _SHORTEST_SAVE_NS:
            self._saving(None)
        if self._is_active and not self.steps.events.open_phases:
            self._boundary_ns = monotonic_ns()
            if self._is_detached_for_save:
                self._is_detached_for_save = False
                self.attach()
            if name == "data_loading":
                self._batch_arrived(_MARKED_EPOCH)

    def attempt_ending(self, failed: bool) -> None:
        if not self._is_active:
            return
        self.numbers.attempt_ending(failed)
        if failed:
            # It may yet finish its step and save, as after SIGTERM.
            self._failed_in_step = self.steps.number
            if self._hint_ns is not None and not self._hint_is_weak and self._finished_steps:
                self._begin(self._hint_ns)
            return
        if self._failed_in_step != self.steps.number:  # Otherwise the attempt died in this step.
            is_unseen = self._fetch_count > _MAX_FETCHES_WITHOUT_UPDATE and not self._finished_steps
            if is_unseen and (self.steps.open or self.steps.paused):
                self._report(doubts.NO_UPDATE)
            self._pause(at_ns=self.steps.began_ns)  # No update will come, so it was no step.
        self._is_active = False
        self._hooks.detach()
        self._checkpoints.remove()
        stop_following_accelerate()

    # What the model reports.

    def _forward_started(self, model: torch.nn.Module, inputs: object) -> None:
        steps = self.steps
        if steps.events.open_phases or not self._is_active:
            return
        if not is_grad_enabled():
            if steps.open and not model.training and not self._trains_in_eval_mode:
                self._evaluation_started()
        elif not steps.open and (model.training or self._trains_in_eval_mode):
            self._saw_forward = True
            self._begin(None if self._hint_is_weak else self._hint_ns)
        sections = self._hooks.sections
        if sections is not None and sections.attached:
            sections.forward_started()

    def _evaluation_started(self) -> None:
        """Keeps an unmarked evaluation out of the step, unless the step before had one too."""
        number = self.steps.number
        if number - 1 not in self._evaluated_steps:
            self._pause()
        if number not in self._evaluated_steps:
            self._evaluated_steps.append(number)

    # What the optimizers report.

    def _optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        steps = self.steps
        is_regular = (
            steps.open
            and self._is_active
            and not steps.events.open_phases
            and not has_zero_rate(optimizer)
        )
        if self._measurement is not measurement.current():
            self._deactivate()
        elif is_regular or self._start_for_update(optimizer):
            if len(self._optimizers) == 1:
                self._finish()
            else:
                self._one_of_several_stepped(optimizer)

    def _one_of_several_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        """Ends the step when all have updated. If some sit it out, the next evidence ends it."""
        if id(optimizer) in self._updated:
            self._finish(self._updated_ns)
            self._begin(self._updated_ns)
        self._updated.add(id(optimizer))
        self._updated_ns = monotonic_ns()
        if len(self._updated) == len(self._optimizers):
            self._finish()

    @guarded
    def _start_for_update(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns whether the update ends a step, and starts that step if nothing else has."""
        steps = self.steps
        if not (steps.open or has_gradients(optimizer)):
            return False
        if self._is_dummy(optimizer):
            self.numbers.dummy_updated()
            return False
        if not self._is_active:
            other = active_observer()
            if other is not None and other is not self and other._is_active and other.has_trained:
                self._report(doubts.SEVERAL_LOOPS)
                return False
            self._activate()
        if steps.open:
            return True
        if any(is_block for _, is_block in steps.events.open_phases):
            # The user has said that this time is something else, but the optimizer counts it.
            steps.number += optimizer is self._optimizers[0]()
            self._updates_in_phase += 1
            if self._updates_in_phase == _MAX_UPDATES_IN_PHASE:
                self._report(doubts.UPDATES_IN_PHASE)
            return False
        self._trains_in_eval_mode = self._model is not None and not self._model.training
        self._begin(self._likely_start_ns(), is_blind=self._hint_ns is None)
        return True

    def _is_dummy(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns whether the update was made only to create the optimizer's state."""
        if is_called_to_create_state():
            return True
        # A warm-up may start from a rate of 0 as well, but then a batch or a forward pass is seen.
        is_unannounced = not (self.steps.open or self.steps.paused) and self._hint_ns is None
        is_first = not self._finished_steps and self._has_loader and not self._epoch
        return is_unannounced and is_first and has_zero_rate(optimizer)

    def _likely_start_ns(self) -> int:
        """Returns when a step began that only its update has shown."""
        if self._hint_ns is not None and not self._hint_is_weak:
            return self._hint_ns
        earliest_ns = self._boundary_ns if self._hint_ns is None else self._hint_ns
        is_same_loop = self._trusted_epoch in (self._epoch, _NEXT_EPOCH)
        if self._last_step_ns is None or self._blind_steps or not is_same_loop:
            return earliest_ns
        # The loop has changed its habit, perhaps after idling, so assume the usual length.
        return max(earliest_ns, monotonic_ns() - self._last_step_ns)

    @guarded
    def _loading(self, *_: object) -> None:
        if self._is_training_thread():
            self._pause()
        phases = self.steps.events.open_phases
        self._is_in_own_restore = all(name != "checkpoint_restore" for name, _ in phases)
        if self._is_in_own_restore:
            measurement.record(Event.START_CHECKPOINT_RESTORE)

    @guarded
    def _loaded(self, *_: object) -> None:
        if self._is_in_own_restore:
            measurement.record(Event.END_CHECKPOINT_RESTORE)
        if self._measurement is measurement.current():
            self._trusted_epoch = None
            self.numbers.optimizer_restored()

    def _saving(self, optimizer: torch.optim.Optimizer | None) -> None:
        if self._is_training_thread():
            self.numbers.saving(optimizer, self.steps.number - (not self._updated))

    # Steps.

    def _is_training_mode(self) -> bool:
        model = self._model
        return is_grad_enabled() and (model is None or model.training or self._trains_in_eval_mode)

    @guarded
    def _begin(self, at_ns: int | None, *, is_blind: bool = False) -> None:
        """Starts a step on evidence other than a trusted fetch."""
        if not self._has_clock:
            # Only now is the model sure to be on its device.
            self._has_clock = True
            tensors = [t for each in self._live_optimizers() for t in parameters_of(each)]
            tensors += self._model.parameters() if self._model is not None else ()
            self.steps.set_clock(clock_for(tensor.device for tensor in tensors))
        self.numbers.step_beginning(at_ns)
        if self._hint_ns is not None:
            self._trusted_epoch = self._epoch
        self._hint_ns = None
        self._updates_in_phase = 0
        self._blind_steps = self._blind_steps + 1 if is_blind else 0
        # One such step is the last of an epoch that a prefetcher has read ahead of.
        if self._blind_steps > 1 or (is_blind and not self._fetch_count):
            self.attach()
        if self._blind_steps == _MAX_BLIND_STEPS:
            self._report(doubts.NO_START)
        self.steps.begin(at_ns)

    def _finish(self, at_ns: int | None = None) -> None:
        steps = self.steps
        now_ns = monotonic_ns()
        self._last_step_ns = now_ns - steps.began_ns
        self._boundary_ns = now_ns
        self._updated.clear()
        steps.finish(at_ns=at_ns)
        self._finished_steps += 1
        if self._finished_steps == 1:
            self.numbers.first_step_finished()
        if self._hooks.attached and self._hooks.sections is not None:
            self._hooks.sections.plan()
        self._checkpoints.install()
        is_unread = self._has_loader and not self._epoch
        if is_unread and self._finished_steps == _MAX_STEPS_WITHOUT_LOADER:
            self._report(doubts.LOADER_NOT_READ)

    def _pause(self, at_ns: int | None = None) -> None:
        if self._updated:
            self._finish(self._updated_ns)
        self.steps.pause(at_ns)
        self._hint_ns = None
        self._boundary_ns = monotonic_ns()

    def _report(self, doubt: str) -> None:
        if doubt not in self._reported:
            self._reported.add(doubt)
            report_doubt(doubt)


_active: weakref.ref[LoopObserver] | None = None


def active_observer() -> LoopObserver | None:
    """Returns the observer that was activated last."""
    return _active() if _active else None
