"""What the callbacks for trainers built on PyTorch share: the state of one call that trains."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from recorders import Event, measurement
from trainer_hooks._common.patches import Patches
from trainer_hooks._common.session import Session, guarded
from trainer_hooks._torch.compile_events import watch_torch_compile
from trainer_hooks._torch.sections import Sections, ddp_of, steps_on


class Training:
    """Lasts from the call of `train` or `fit` to its end, and opens with training preparation."""

    def __init__(self, device: torch.device) -> None:
        self.steps = steps_on([device])
        self.patches = Patches()
        self.preparing = True
        self._sections: Sections | None = None
        measurement.record(Event.START_TRAINING_PREPARATION)
        watch_torch_compile()

    @guarded
    def prepared(self, first_step: int, model: Any) -> None:
        """The first step is next. The trainer may say so again when it starts over."""
        self._end_preparation()
        self.steps.renumber(first_step)
        watch_torch_compile()
        self._remove_sections()
        if ddp_of(model) is not None:
            self._sections = Sections(model, self.steps)

    def counted(self, steps_done: int) -> None:
        """Finishes the step in progress if the trainer's count has reached it."""
        if self.steps.open and steps_done >= self.steps.number:
            self.steps.finish()
            self.steps.number = steps_done + 1
            if self._sections is not None:
                self._sections.plan()

    def waiting(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Around a method that waits for the other ranks."""
        if not (self.steps.open and self._sections is not None and self._sections.attached):
            return method(*args, **kwargs)
        self.steps.section("sync")
        result = method(*args, **kwargs)
        self.steps.section(None)
        return result

    def phase(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.steps.settle()
        with measurement.phase(name):
            return method(*args, **kwargs)

    def restoring(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Around a method that is also called, with None first, when there is no checkpoint."""
        if args and args[0] is None:
            return method(*args, **kwargs)
        return self.phase("checkpoint_restore", method, *args, **kwargs)

    @guarded
    def close(self, failed: bool) -> None:
        self.patches.undo()
        self._remove_sections()
        self.steps.settle()
        if not failed:
            self._end_preparation()

    def _end_preparation(self) -> None:
        if self.preparing:
            self.preparing = False
            measurement.record(Event.END_TRAINING_PREPARATION)

    def _remove_sections(self) -> None:
        if self._sections is not None:
            self._sections.detach()
            self._sections = None


class TrainingHook:
    """The base of a callback. A copy or a pickle keeps its arguments and nothing else."""

    def __init__(self, config: Any = None, /, **keys: Any) -> None:
        self._session = Session(config, **keys)
        self._training: Training | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_training": None}

    def _begin(self, device: torch.device, **known: Any) -> Training:
        self._session.start(**known)
        self._training = Training(device)
        return self._training

    def _end(self, error: BaseException | None = None) -> None:
        training, self._training = self._training, None
        if training is not None:
            training.close(failed=error is not None)
            self._session.end(error)

    def _ending_on_error(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self._end(error)
            raise
