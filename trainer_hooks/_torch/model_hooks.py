"""All the hooks that the PyTorch hook puts on a model, which go on and come off together."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from trainer_hooks._common.steps import StepTracker
from trainer_hooks._torch.eval_mode import watch_eval_mode
from trainer_hooks._torch.module_hook import ModuleHook
from trainer_hooks._torch.rank_waits import known_rank, marks_waits
from trainer_hooks._torch.sections import Sections


class ModelHooks:
    """A hook before each forward pass, and the sections. With no model, this does nothing.

    Any hook, even an empty one, sends a model's call down PyTorch's slow path. So in the short
    steps whose sections are not timed, the fast path takes the forward hook off too, from the
    fetch until the update. Between steps it is on, since a pass there starts a step that has no
    fetch. It also comes back when the model goes into evaluation mode.
    """

    def __init__(self) -> None:
        self.model: torch.nn.Module | None = None
        self.attached = False
        #: The forward hook, while the fast path may take it off.
        self.spare_hook: ModuleHook | None = None
        self.sections: Sections | None = None
        self._forward_hook: ModuleHook | None = None
        self._watches_mode = False

    @classmethod
    def on(
        cls, model: torch.nn.Module, steps: StepTracker, forward_started: Callable[..., None]
    ) -> ModelHooks:
        """Returns the hooks of a model, detached.

        Args:
            model: The model. A scripted one takes no hooks.
            steps: The tracker of its steps.
            forward_started: Called with the model and its inputs before each pass.
        """
        hooks = cls()
        hooks.model = model
        if not isinstance(model, torch.jit.ScriptModule):
            hooks._forward_hook = ModuleHook(model, forward_started, before=True)
            # Where the waits for other ranks cannot be marked, they would pass for own work.
            if marks_waits(model) or not known_rank():
                hooks.sections = Sections(model, steps, hears_forward=False)
                hooks.sections.detach()
        return hooks

    def attach(self) -> None:
        """Puts the hooks on the model."""
        if self._forward_hook is not None and not self.attached:
            self.attached = True
            self._forward_hook.attach()
            if self.sections is not None:
                self.sections.attach()

    def detach(self) -> None:
        """Leaves the model as it was, so that it can be saved whole or exported."""
        self.attached = False
        self.spare_hook = None
        self._watches_mode = False
        if self._forward_hook is not None:
            self._forward_hook.detach()
        if self.sections is not None:
            self.sections.detach()

    def plan(self, *, needs_forward: bool) -> None:
        """Decides, between two steps, which hooks the next has."""
        sections = self.sections
        if not self.attached or sections is None:
            return
        sections.plan()
        self.resume_forward_hook()
        if not (needs_forward or sections.attached) and sections.model.training:
            self._spare_forward_hook()

    def next_planned_step(self) -> float:
        """Returns the next step before which `plan` must be called. Infinity stands for none."""
        sections = self.sections
        return sections.next_planned_step() if self.attached and sections else math.inf

    def resume_forward_hook(self) -> None:
        """Puts the forward hook back, and keeps it on until the next `plan`."""
        if (hook := self.spare_hook) is not None:
            self.spare_hook = None
            hook.suspend()  # The fast path puts it back last, and it must come first.
            hook.attach()

    def _spare_forward_hook(self) -> None:
        if not self._watches_mode:
            self._watches_mode = True
            watch_eval_mode(self._mode_changed)
        self.spare_hook = self._forward_hook

    def _mode_changed(self) -> None:
        if self.spare_hook is not None and self.model is not None and not self.model.training:
            self.resume_forward_hook()
