"""What the callbacks for trainers built on PyTorch share: the state of one call that trains."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from recorders import Event, measurement
from trainer_hooks._common.patches import Patches
from trainer_hooks._common.session import Session, guarded, is_training, job_continued
from trainer_hooks._torch.checkpoints import CheckpointTimer
from trainer_hooks._torch.compile_events import watch_torch_compile
from trainer_hooks._torch.devices import steps_on
from trainer_hooks._torch.rank_waits import marks_waits
from trainer_hooks._torch.sections import Sections


class Training:
    """One call of `train` or `fit`. It opens with training preparation."""

    def __init__(self, trainer: Any, device: torch.device, *, follows_training: bool) -> None:
        self.trainer = trainer
        self.steps = steps_on([device])
        self.patches = Patches()
        self.preparing = False
        self._follows_training = follows_training
        self._sections: Sections | None = None
        # For what the user's own callbacks save and load.
        self._checkpoints = CheckpointTimer(self.steps)
        self.start_preparation()
        watch_torch_compile()

    def start_preparation(self) -> None:
        """Starts preparing, also when the trainer starts over after some steps."""
        if not self.preparing:
            self.preparing = True
            self.steps.pause()
            measurement.record(Event.START_TRAINING_PREPARATION)

    @guarded
    def end_preparation(self, first_step: int, model: Any) -> None:
        """Says that the model is ready, and that `first_step` is next."""
        self._record_end_of_preparation()
        if self._follows_training and first_step == 1:
            # Another trial or stage: it does not undo the steps of the one before.
            measurement.record(Event.RESET_STEPS)
        self._follows_training = False
        self.steps.renumber(first_step)
        watch_torch_compile()
        self._checkpoints.install()
        self._remove_sections()
        if marks_waits(model):
            self._sections = Sections(model, self.steps)
        _record_accelerators(model)

    def finish_step(self, steps_done: int) -> bool:
        """Finishes the step in progress if the trainer's count has reached it, and says so."""
        if not (self.steps.open and steps_done >= self.steps.number):
            return False
        self.steps.finish()
        self.steps.number = steps_done + 1
        if self._sections is not None:
            self._sections.plan()
        return True

    def time_sync(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method that waits for the other ranks."""
        if not (self.steps.open and self._sections is not None and self._sections.attached):
            return method(*args, **kwargs)
        self.steps.section("sync")
        result = method(*args, **kwargs)
        self.steps.section(None)
        return result

    def time_phase(
        self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls a method as the named phase."""
        self.steps.settle()
        with measurement.phase(name):
            return method(*args, **kwargs)

    def time_restore(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method that restores its first argument, which is None with no checkpoint."""
        if args and args[0] is None:
            return method(*args, **kwargs)
        return self.time_phase("checkpoint_restore", method, *args, **kwargs)

    @guarded
    def close(self, error: BaseException | None) -> None:
        self.patches.undo()
        self._checkpoints.remove()
        self._remove_sections()
        if error is None:
            self.steps.pause()  # A step that is still open never got its update.
            self._record_end_of_preparation()
        self.steps.close(error)

    def _record_end_of_preparation(self) -> None:
        if self.preparing:
            self.preparing = False
            measurement.record(Event.END_TRAINING_PREPARATION)

    def _remove_sections(self) -> None:
        if self._sections is not None:
            self._sections.detach()
            self._sections = None


@guarded
def _record_accelerators(model: Any) -> None:
    """Counts the devices of a model that one process copies or splits over several."""
    if not isinstance(model, torch.nn.Module):
        return
    devices = {p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")}
    count = len(devices)
    if isinstance(model, torch.nn.DataParallel):
        count = len(model.device_ids)
    if count > 1:
        measurement.record(Event.CAPACITY, accelerators_per_rank=count)


#: The trainers whose saves after training are timed.
_finished_trainers: weakref.WeakSet[Any] = weakref.WeakSet()


@guarded
def _watch_final_saves(trainer: Any, method: str) -> None:
    # The callback keeps no reference to the patch, which would keep the model in memory.
    if trainer not in _finished_trainers:
        _finished_trainers.add(trainer)
        Patches().add(trainer, method, _time_final_save)


def _time_final_save(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_training():
        return method(*args, **kwargs)
    with job_continued(), measurement.phase("checkpoint_save"):
        return method(*args, **kwargs)


class TrainingHook:
    """The base of a callback. A copy or a pickle keeps its arguments and nothing else."""

    #: The functions that last as long as a call that trains.
    _TRAIN_FUNCTIONS: tuple[str, ...]
    #: The trainer's method with which a program saves afterwards.
    _SAVE_METHOD: str

    def __init__(self, config: Any = None, /, **keys: Any) -> None:
        self._session = Session(config, **keys)
        self._training: Training | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_training": None}

    def _training_of(self, trainer: Any) -> Training | None:
        """Returns the call that is being measured, if it is this trainer's."""
        training = self._training
        return training if training is not None and training.trainer is trainer else None

    def _begin(self, trainer: Any, device: torch.device, **known: Any) -> Training | None:
        """Starts measuring a call. Returns None if another call is being measured."""
        if not is_training():
            self._end()  # An earlier call may have been left without a word.
        if not self._session.start_training(self._TRAIN_FUNCTIONS, **known):
            return None
        self._training = Training(trainer, device, follows_training=self._session.follows_training)
        return self._training

    def _end(self, error: BaseException | None = None) -> None:
        training = self._training
        if training is None:
            return
        self._training = None
        training.close(error)
        self._session.end_training(error)
        if error is None:
            _watch_final_saves(training.trainer, self._SAVE_METHOD)

    def _end_on_error(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self._end(error)
            raise
