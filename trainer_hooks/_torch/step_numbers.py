"""Numbers the steps of a PyTorch loop, so that a resumed job goes on where it was.

The user's `first_step` comes first, then the step at which the restored values were saved, and then
the optimizer's own count.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from recorders import Event, measurement
from trainer_hooks._common.session import guarded
from trainer_hooks._common.steps import StepTracker, report_doubt
from trainer_hooks._torch import doubts
from trainer_hooks._torch.optimizers import update_count
from trainer_hooks._torch.saved_steps import SavedSteps, is_sharded

#: The measurements in which some loop has finished a step since the last failure.
_trained_in: weakref.WeakSet[measurement.Measurement] = weakref.WeakSet()


class StepNumbers:
    """Sets the number of a tracker's next step.

    Args:
        optimizers: The loop's optimizers, which this must not keep alive.
    """

    def __init__(self, optimizers: Sequence[weakref.ref[torch.optim.Optimizer]]) -> None:
        self._references = optimizers
        self._has_warned = False
        self._steps = StepTracker(held=True)
        self._saved: SavedSteps | None = None
        #: The recorded number less the one that the loop is shown. The loop may branch on that,
        #: so it rests only on the optimizer, which is the same on all ranks, and never on a file.
        self.correction = 0
        self._has_trained = False
        self._is_numbered_by_user = False
        self._dummy_updates = 0
        #: Whether an optimizer has been restored since a step last began, and if so, had a count.
        self._is_restored = False
        self._has_count = False
        self._was_ever_restored = False
        #: Whether the present values are yet to be looked up, and whether they were found.
        self._is_lookup_due = True
        self._is_recognised = False
        #: Whether a checkpoint of any kind has been loaded, so that the notes are worth a wait.
        self._has_loaded = False

    @guarded
    def follow(self, steps: StepTracker, running: measurement.Measurement) -> None:
        """Numbers that tracker's steps from now on."""
        self._steps = steps
        self._saved = SavedSteps(running)
        self._has_warned = False

    @guarded
    def joined(self, first_step: int | None) -> None:
        """Hears that the loop is measured, as at the start of each epoch."""
        if first_step is not None:
            self._is_numbered_by_user = True
            self._is_restored = False
            self.correction = 0
            self._steps.renumber(first_step)
        elif not self._has_trained:
            self._is_lookup_due = True
            is_untouched = not (self._dummy_updates or self._was_ever_restored)
            if is_untouched and any(optimizer.state for optimizer in self._optimizers()):
                self.optimizer_restored()

    def dummy_updated(self) -> None:
        """Hears of an update that the optimizer counts although it was no step."""
        self._dummy_updates += not self._has_trained

    def checkpoint_loaded(self) -> None:
        """Hears of a restore. Weights alone set the number only before the first step."""
        self._has_loaded = True
        self._is_lookup_due = self._is_lookup_due or not self._has_trained

    @guarded
    def optimizer_restored(self) -> None:
        """Numbers on from the optimizers' count, until the restored values are looked up."""
        if self._is_numbered_by_user:
            return
        count = update_count(self._optimizers())
        # A wrapper may load a fresh optimizer's own state back, to move it to a device.
        if count or any(optimizer.state for optimizer in self._optimizers()):
            self._is_restored = True
            self._was_ever_restored = True
        self._has_count = count is not None
        self._has_loaded = True
        self._is_lookup_due = True
        if not self._has_trained:
            self._dummy_updates = 0  # Those of the restored count are another process's.
        if count:
            self.correction = 0
            self._steps.renumber(max(count - self._dummy_updates, 0) + 1)

    @guarded
    def look_up(self) -> None:
        """Numbers on from the step that the present values were saved at, if they are new."""
        if not self._is_lookup_due or self._saved is None or self._is_numbered_by_user:
            return
        self._is_lookup_due = False
        if self._is_next_stage():
            return
        if self._has_loaded:
            self._saved.wait()
        step = self._saved.find(self._optimizers())
        self._is_recognised = step is not None
        if step is not None:
            self.correction += step + 1 - self._steps.number
            self._steps.renumber(step + 1)
        elif not self._has_trained:  # What was recognised before has been replaced.
            self._steps.renumber(self._steps.number - self.correction)
            self.correction = 0

    @guarded
    def step_beginning(self, at_ns: int | None) -> None:
        """Settles the number of a step that may be the first, or the first after a restore."""
        if self._has_trained and not (self._is_restored or self._is_lookup_due):
            return
        # Weights may have been loaded in a way that no hook sees.
        self._is_lookup_due = self._is_lookup_due or not self._is_recognised
        self.look_up()
        is_unknown = self._is_restored and not (self._has_count or self._is_recognised)
        if is_unknown and not self._has_warned:
            self._has_warned = True
            report_doubt(doubts.NO_COUNT.format(type(self._optimizers()[0]).__name__))
        if not self._has_trained and (is_unknown or self._is_next_stage()):
            # It starts at 1, but nothing shows that it does earlier work again.
            self._steps.events.add(Event.RESET_STEPS, at_ns=at_ns)
        self._is_restored = False

    def first_step_finished(self) -> None:
        """Hears that the loop has trained."""
        self._has_trained = True
        if (running := measurement.current()) is not None:
            _trained_in.add(running)

    @guarded
    def saving(self, optimizer: torch.optim.Optimizer | None, step: int) -> None:
        """Notes the step of a checkpoint that holds that optimizer or, with None, the weights."""
        if self._saved is None or self._is_numbered_by_user or self._is_restored:
            return
        if self._has_loaded and not self._has_trained:
            return  # These are the values of a checkpoint whose step may not be known yet.
        if optimizer is not None:
            self._saved.note(optimizer, step)
            return
        for each in self._optimizers():
            # Gathered shards are saved by one rank, and the ranks must not be numbered apart.
            if not is_sharded(each):
                self._saved.note(each, step)

    @guarded
    def attempt_ending(self, failed: bool) -> None:
        """Lets the last note be written. After a failure, a new loop does the same work again."""
        running = measurement.current()
        if failed and running is not None:
            _trained_in.discard(running)
        elif self._saved is not None and self._has_trained:
            self._saved.wait()

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for ref in self._references if (optimizer := ref()) is not None]

    def _is_next_stage(self) -> bool:
        """Returns whether this is a new optimizer after another's steps, as in the next trial."""
        is_new = not (self._has_trained or self._was_ever_restored or self._is_numbered_by_user)
        return is_new and measurement.current() in _trained_in
