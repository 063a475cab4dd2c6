"""All the hooks that the PyTorch hook puts on a model, which go on and come off together."""

from __future__ import annotations

from collections.abc import Callable

import torch

from trainer_hooks._common.steps import StepTracker
from trainer_hooks._torch.rank_waits import known_rank, marks_waits
from trainer_hooks._torch.sections import ModelHook, Sections


class ModelHooks:
    """A hook before each forward pass, and the sections. They start detached.

    Args:
        model: The model. With None, or a scripted one, which takes no hooks, this does nothing.
        steps: The tracker of its steps.
        forward_started: Called with the model and its inputs before each pass.
    """

    def __init__(
        self,
        model: torch.nn.Module | None,
        steps: StepTracker,
        forward_started: Callable[..., None],
    ) -> None:
        self.attached = False
        self.sections: Sections | None = None
        self._forward_hook: ModelHook | None = None
        if model is not None and not isinstance(model, torch.jit.ScriptModule):
            self._forward_hook = ModelHook(model, forward_started, before=True)
            # Where the waits for other ranks cannot be marked, they would pass for own work.
            if marks_waits(model) or not known_rank():
                self.sections = Sections(model, steps, hears_forward=False)
                self.sections.detach()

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
        if self._forward_hook is not None:
            self._forward_hook.detach()
        if self.sections is not None:
            self.sections.detach()
