"""Decides what the steps of a hand-written PyTorch loop are.

Only an update by the optimizer ends a step and counts it. Everything else is evidence of where the
step began: a training forward pass, gradients, or a fetch. A fetch alone starts a step only in a
loop whose last step came from the same iterator. Otherwise it is a hint, and the step is started
back at the hint when better evidence comes. A step that gets no update is paused, not counted.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Sequence
from time import monotonic_ns

import torch
from torch import is_grad_enabled

from trainer_hooks._common.session import guarded
from trainer_hooks._common.steps import StepTracker, report_doubt
from trainer_hooks._torch import doubts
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
MARKED_EPOCH = -1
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
#: After this many steps in a row that each had a fetch, forward passes are no longer needed.
_STEPS_TO_RELY_ON_FETCHES = 100


class StepRules:
    """Turns the evidence from the training thread into the steps of a tracker.

    Args:
        optimizers: The loop's optimizers, which this must not keep alive.
    """

    def __init__(self, optimizers: Sequence[weakref.ref[torch.optim.Optimizer]]) -> None:
        self._optimizers = optimizers
        self.steps = StepTracker(held=True)
        self.numbers = StepNumbers(optimizers)
        self.hooks = ModelHooks()
        self.has_loader = False
        #: It leaves out those of the fast path, which never has the first.
        self.finished_steps = 0
        self._has_clock = False

        # Evidence of where the next step begins.
        #: The epoch of the latest fetch, and the one whose fetches may start a step.
        self.epoch = 0
        self._trusted_epoch: int | None = None
        #: When a batch arrived that no step has used yet, and whether its iterator is gone since.
        self._hint_ns: int | None = None
        self._hint_is_weak = False
        #: The end of the latest phase or epoch.
        self.boundary_ns = 0
        self._saw_forward = False
        self._trains_in_eval_mode = False
        #: Forward passes are needed up to this step.
        self._needs_forward_until = 0.0
        #: The latest two steps in which the model ran in evaluation mode.
        self._evaluated_steps: deque[int] = deque(maxlen=2)
        #: With several optimizers: those that have updated in this step, and when the last did.
        self._updated: set[int] = set()
        self._updated_ns = 0

        # What leads to a warning.
        self._fetch_count = 0
        self._blind_steps = 0
        self._updates_in_phase = 0
        self._reported: set[str] = set()

    @property
    def latest_step(self) -> int | None:
        """The number of the latest step to have started or got its batch, or None before any."""
        steps = self.steps
        if steps.open or steps.paused or self._hint_ns is not None:
            return steps.number
        return steps.number - 1 if self.finished_steps or self.epoch else None

    @property
    def updated_step(self) -> int:
        """The number of the latest step whose update the weights hold."""
        return self.steps.number - (not self._updated)

    @property
    def is_regular(self) -> bool:
        """True if the next fetch of `epoch` would start a step, and an update would end it."""
        return (
            self._trusted_epoch == self.epoch
            and self._hint_ns is None
            and not self._blind_steps
            and len(self._optimizers) == 1
        )

    def follow(self, steps: StepTracker) -> None:
        """Records into the tracker of a new measurement from now on."""
        self.steps = steps
        self.hooks = ModelHooks()
        self.boundary_ns = monotonic_ns()
        self._has_clock = False
        self._hint_ns = None
        self._trusted_epoch = None
        self._updated.clear()
        self._reported.clear()

    def live_optimizers(self) -> list[torch.optim.Optimizer]:
        """Returns those of the optimizers that still exist."""
        return [optimizer for ref in self._optimizers if (optimizer := ref()) is not None]

    def report(self, doubt: str) -> None:
        """Reports one of `doubts`, once in a measurement."""
        if doubt not in self._reported:
            self._reported.add(doubt)
            report_doubt(doubt)

    # Fetches.

    def before_waiting(self) -> None:
        """Settles what the time since the last batch was, before a wait is recorded after it."""
        if self._updated:
            self._finish(self._updated_ns)
        elif self._hint_ns is not None and not (self._saw_forward or self.steps.open):
            self._begin_if_trained_on_hint()

    @guarded
    def _begin_if_trained_on_hint(self) -> None:
        # With no hook on the model, only gradients tell a micro-batch from a skipped one.
        if self._is_training_mode() and any(map(has_gradients, self.live_optimizers())):
            self._begin(self._hint_ns)

    def batch_arrived(self, epoch: int) -> None:
        """Starts a step if the iterator is trusted, and otherwise takes the batch as a hint."""
        self.epoch = epoch
        self._fetch_count += 1
        if self.steps.open:
            return
        if self._trusted_epoch in (epoch, _NEXT_EPOCH) and self._is_training_mode():
            self._trusted_epoch = epoch
            self._blind_steps = 0
            self._hint_ns = None
            self.steps.begin()
        else:
            self.hooks.resume_forward_hook()
            self.numbers.look_up()  # With no model, the next sign of the step is its update.
            self._hint_ns = monotonic_ns()
            self._hint_is_weak = False

    def epoch_exhausted(self) -> None:
        """Hears that the latest iterator has run out."""
        if self.epoch == self._trusted_epoch and not self._saw_forward:
            # With no hook on the model, an update that is skipped leaves no other evidence.
            self._trusted_epoch = _NEXT_EPOCH
        self.pause()
        self.hooks.detach()

    def epoch_abandoned(self) -> None:
        """Hears that the loop has left the latest iterator part-way."""
        if self.epoch == self._trusted_epoch:
            self.pause()
            self.hooks.detach()
        else:  # It was a peek, or the loop makes an iterator for each batch.
            self._hint_is_weak = True

    # Phases, restores and the end.

    def phase_starting(self, name: str) -> None:
        """Settles the time before an outermost phase."""
        if name == "data_loading":
            self.before_waiting()
        elif name == "compilation":
            if self._hint_ns is not None and self._is_training_mode():
                self._begin(self._hint_ns)
        elif self._updated:
            self._finish(self._updated_ns)

    def optimizer_restored(self) -> None:
        """Stops trusting the iterator, since batches may now be skipped."""
        self._trusted_epoch = None
        self.hooks.resume_forward_hook()
        self.numbers.optimizer_restored()

    def attempt_failed(self) -> None:
        """Starts the step that the attempt died in, if only its batch has been seen."""
        if self._hint_ns is not None and not self._hint_is_weak and self.finished_steps:
            self._begin(self._hint_ns)

    def attempt_ended(self) -> None:
        """Takes back the step in progress. No update will come, so it was no step."""
        is_unseen = self._fetch_count > _MAX_FETCHES_WITHOUT_UPDATE and not self.finished_steps
        if is_unseen and (self.steps.open or self.steps.paused):
            self.report(doubts.NO_UPDATE)
        self.pause(at_ns=self.steps.began_ns)

    # Forward passes.

    def forward_started(self, model: torch.nn.Module) -> None:
        """Starts a step at a training pass, and pauses one at an evaluation."""
        steps = self.steps
        if not is_grad_enabled():
            if steps.open and not model.training and not self._trains_in_eval_mode:
                self._evaluation_started()
        elif not steps.open and (model.training or self._trains_in_eval_mode):
            self._saw_forward = True
            self._begin(None if self._hint_is_weak else self._hint_ns)

    def _evaluation_started(self) -> None:
        """Keeps an unmarked evaluation out of the step, unless the step before had one too."""
        number = self.steps.number
        if number - 1 not in self._evaluated_steps:
            self.pause()
        if number not in self._evaluated_steps:
            self._evaluated_steps.append(number)

    def plan_hooks(self) -> None:
        """Decides, between two steps, which hooks the model has in the next."""
        self.hooks.plan(needs_forward=self.steps.number < self._needs_forward_until)

    # Updates.

    def is_training_update(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns False for an update with no gradients, or one that only creates state."""
        if not (self.steps.open or has_gradients(optimizer)):
            return False
        if self._is_dummy(optimizer):
            self.numbers.dummy_updated()
            return False
        return True

    def begin_for_update(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns whether the update ends a step, and starts that step if nothing else has."""
        steps = self.steps
        if steps.open:
            return True
        if any(is_block for _, is_block in steps.events.open_phases):
            # The user has said that this time is something else, but the optimizer counts it.
            steps.number += optimizer is self._optimizers[0]()
            self._updates_in_phase += 1
            if self._updates_in_phase == _MAX_UPDATES_IN_PHASE:
                self.report(doubts.UPDATES_IN_PHASE)
            return False
        model = self.hooks.model
        self._trains_in_eval_mode = model is not None and not model.training
        self._begin(self._likely_start_ns(), is_blind=self._hint_ns is None)
        return True

    def updated(self, optimizer: torch.optim.Optimizer) -> None:
        """Ends the step when all have updated. If some sit it out, the next evidence ends it."""
        if len(self._optimizers) == 1:
            self._finish()
            return
        if id(optimizer) in self._updated:
            self._finish(self._updated_ns)
            self._begin(self._updated_ns)
        self._updated.add(id(optimizer))
        self._updated_ns = monotonic_ns()
        if len(self._updated) == len(self._optimizers):
            self._finish()

    def _is_dummy(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns whether the update was made only to create the optimizer's state."""
        if is_called_to_create_state():
            return True
        # A warm-up may start from a rate of 0 as well, but then a batch or a forward pass is seen.
        is_unannounced = not (self.steps.open or self.steps.paused) and self._hint_ns is None
        is_first = not self.finished_steps and self.has_loader and not self.epoch
        return is_unannounced and is_first and has_zero_rate(optimizer)

    def _likely_start_ns(self) -> int:
        """Returns when a step began that only its update has shown."""
        if self._hint_ns is not None and not self._hint_is_weak:
            return self._hint_ns
        boundary_ns = max(self.boundary_ns, self.steps.ended_ns)
        earliest_ns = boundary_ns if self._hint_ns is None else self._hint_ns
        usual_ns = self.steps.last_length_ns
        is_same_loop = self._trusted_epoch in (self.epoch, _NEXT_EPOCH)
        if usual_ns is None or self._blind_steps or not is_same_loop:
            return earliest_ns
        # The loop has changed its habit, perhaps after idling, so assume the usual length.
        return max(earliest_ns, monotonic_ns() - usual_ns)

    # Steps.

    def pause(self, at_ns: int | None = None) -> None:
        """Stops the step in progress unfinished, now or at an earlier time."""
        if self._updated:
            self._finish(self._updated_ns)
        self.steps.pause(at_ns)
        self.hooks.resume_forward_hook()
        self._hint_ns = None
        self.boundary_ns = monotonic_ns()

    def _is_training_mode(self) -> bool:
        model = self.hooks.model
        return is_grad_enabled() and (model is None or model.training or self._trains_in_eval_mode)

    @guarded
    def _begin(self, at_ns: int | None, *, is_blind: bool = False) -> None:
        """Starts a step on evidence other than a trusted fetch."""
        if not self._has_clock:
            self._choose_clock()
        self.numbers.step_beginning(at_ns)
        if self._hint_ns is not None:
            self._trusted_epoch = self.epoch
        else:
            # A loop that has once surprised the fast path keeps its hook.
            wait = math.inf if self.hooks.spare_hook else _STEPS_TO_RELY_ON_FETCHES
            until = self.steps.number + wait
            self._needs_forward_until = max(self._needs_forward_until, until)
            self.hooks.resume_forward_hook()
        self._hint_ns = None
        self._updates_in_phase = 0
        self._blind_steps = self._blind_steps + 1 if is_blind else 0
        # One such step is the last of an epoch that a prefetcher has read ahead of.
        if self._blind_steps > 1 or (is_blind and not self._fetch_count):
            self.hooks.attach()
        if self._blind_steps == _MAX_BLIND_STEPS:
            self.report(doubts.NO_START)
        self.steps.begin(at_ns)

    def _choose_clock(self) -> None:
        """Looks for the device. Only when a step begins is the model sure to be on it."""
        self._has_clock = True
        model = self.hooks.model
        tensors = [tensor for each in self.live_optimizers() for tensor in parameters_of(each)]
        tensors += model.parameters() if model is not None else ()
        self.steps.set_clock(clock_for(tensor.device for tensor in tensors))

    def _finish(self, at_ns: int | None = None) -> None:
        self._updated.clear()
        self.steps.finish(at_ns=at_ns)
        self.finished_steps += 1
        if self.finished_steps == 1:
            self.numbers.first_step_finished()
        self.plan_hooks()
        is_unread = self.has_loader and not self.epoch
        if is_unread and self.finished_steps == _MAX_STEPS_WITHOUT_LOADER:
            self.report(doubts.LOADER_NOT_READ)
