"""The callback for Hugging Face's trainer.

A callback hears nothing of data loading, restores, exceptions, or the start of an evaluation or a
save. So for the length of `train()` this one also wraps those methods of its trainer.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from transformers import TrainerCallback

from recorders import measurement
from trainer_hooks._callbacks.transformers_loader import LoaderTimer
from trainer_hooks._common.patches import Patches
from trainer_hooks._common.session import guarded, is_training
from trainer_hooks._common.steps import record_values
from trainer_hooks._torch.callback_base import Training, TrainingHook
from trainer_hooks._torch.rank_waits import known_rank

_PHASES = {
    "evaluate": "evaluation",
    "_save_checkpoint": "checkpoint_save",
    "_load_from_checkpoint": "checkpoint_restore",
    "_load_best_model": "checkpoint_restore",
}


class MeasurementCallback(TrainingHook, TrainerCallback):
    """Measures each `train()` as one attempt. Steps have the numbers of `global_step`.

    Takes the arguments of `measurement.initialize`, unless a measurement is running already.
    `train()` raises `ConfigError` at once if they cannot be used.
    """

    _TRAIN_FUNCTIONS = ("_train", "train")
    _SAVE_METHOD = "save_model"

    def __init__(self, config: Any = None, /, **keys: Any) -> None:
        super().__init__(config, **keys)
        self._call: _TrainCall | None = None
        #: True if the call began before this callback could wrap it.
        self._joined_late = False
        #: The trainers, by `id`, whose wrapped `train` is running, whether measured or not.
        self._inside_train: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_call": None, "_inside_train": set()}

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (trainer := self._find_trainer()) is not None:
            Patches().add(trainer, "train", partial(self._train, trainer))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._find_trainer()
        if trainer is not None and id(trainer) not in self._inside_train:
            self._join_late(trainer)
        if call := self._call_with(state):
            call.begin_steps()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if call := self._call_with(state):
            call.loader.begin_epoch()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if call := self._call_with(state):
            call.loader.end_wait(has_batch=True)
            call.training.steps.begin()

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if call := self._call_with(state):
            call.loader.expect_batch()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if call := self._call_with(state):
            call.finish_step()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if call := self._call_with(state):
            call.loader.end_epoch()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if call := self._call_with(state):
            call.log(kwargs.get("logs") or {})
        elif not is_training():
            record_values(state.global_step, _numbers(kwargs.get("logs") or {}))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._joined_late and self._call_with(state):
            self._end()

    def _call_with(self, state: Any) -> _TrainCall | None:
        """Returns the call that is being measured, if this is the state of its trainer."""
        call = self._call
        return call if call is not None and call.trainer.state is state else None

    def _train(self, trainer: Any, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self not in trainer.callback_handler.callbacks or id(trainer) in self._inside_train:
            return train(*args, **kwargs)
        self._inside_train.add(id(trainer))
        try:
            if not self._start(trainer):
                return train(*args, **kwargs)
            self._joined_late = False
            result = self._end_on_error(train, *args, **kwargs)
            self._end()
            return result
        finally:
            self._inside_train.discard(id(trainer))

    def _join_late(self, trainer: Any) -> None:
        """Measures a call whose trainer got this callback from `add_callback`, or as a copy."""
        if (training := self._training_of(trainer)) and is_training():  # It has started over.
            training.start_preparation()
            return
        if training := self._start(trainer):
            self._joined_late = True
            if not trainer.args.auto_find_batch_size:  # There an exception need not be the end.
                training.patches.add(trainer, "_run_epoch", self._end_on_error)

    def _start(self, trainer: Any) -> Training | None:
        training = self._begin(trainer, trainer.args.device, **known_rank())
        if training is not None:
            self._call = _TrainCall(training)
        return training

    def _end(self, error: BaseException | None = None) -> None:
        if self._call is not None:
            self._call.loader.close()
            self._call = None
        super()._end(error)

    @guarded
    def _find_trainer(self) -> Any:
        """Returns the trainer that is calling. It passes its callbacks everything but itself."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_varnames[:1] == ("self",):
                caller = frame.f_locals.get("self")
                handler = getattr(caller, "__dict__", {}).get("callback_handler")
                if self in getattr(handler, "callbacks", ()):
                    return caller
            frame = frame.f_back
        return None


class _TrainCall:
    """Follows the trainer through one call of `train`."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self.trainer = training.trainer
        self.loader = LoaderTimer(training)
        #: The trainer's count of tokens after the latest step. None if tokens come from elsewhere.
        self._tokens_seen: int | None = None
        self._wrap_methods()

    @guarded
    def begin_steps(self) -> None:
        steps_done = self.trainer.state.global_step
        self.training.end_preparation(steps_done + 1, self.trainer.model_wrapped)
        if steps_done:
            self.loader.watch_skipping()
        running = measurement.current()
        if running is not None and running.config.rates.tokens_per_step is None:
            self._tokens_seen = self._count_tokens()

    @guarded
    def finish_step(self) -> None:
        step = self.trainer.state.global_step
        if self.training.steps.open and step >= self.training.steps.number:
            self._record_tokens(step)
        self.training.finish_step(step)

    @guarded
    def log(self, logs: dict[str, Any]) -> None:
        if "tokens" in logs:
            self._tokens_seen = None
        self.training.steps.log(self.trainer.state.global_step, _numbers(logs))

    def _count_tokens(self) -> int:
        """Returns the tokens of all ranks so far, or 0 if the trainer does not count them."""
        # TRL's supervised trainers log the first as `num_tokens`. It leaves padding out.
        counts = (
            getattr(self.trainer, "_total_train_tokens", 0),
            getattr(self.trainer.state, "num_input_tokens_seen", 0),
        )
        # Reading a count that is a tensor would wait for the device.
        return next((count for count in counts if isinstance(count, int) and count), 0)

    def _record_tokens(self, step: int) -> None:
        before = self._tokens_seen
        if before is None:
            return
        self._tokens_seen = self._count_tokens()
        # After a resume TRL's count starts again from 0, and takes over from the restored one.
        tokens = self._tokens_seen - before if self._tokens_seen >= before else self._tokens_seen
        if self._tokens_seen:
            self.training.steps.log(step, {"tokens": tokens})

    @guarded
    def _wrap_methods(self) -> None:
        trainer = self.trainer
        training = self.training
        patches = training.patches
        for method, name in _PHASES.items():
            patches.add(trainer, method, partial(self._time_phase, name))
        patches.add(trainer, "_load_optimizer_and_scheduler", training.time_restore)
        patches.add(trainer, "_inner_training_loop", self._try_batch_size)
        # Ranks add up their token counts here, so it is where they wait for one with a slow loader.
        patches.add(trainer, "_get_num_items_in_batch", training.time_sync)
        for callback in trainer.callback_handler.callbacks:
            manager = getattr(callback, "jit_manager", None)
            patches.add(manager, "execute_jit_checkpoint", _save_on_sigterm)

    def _time_phase(
        self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        # Another callback may save or evaluate before this one hears that the step is over.
        self.finish_step()
        return self.training.time_phase(name, method, *args, **kwargs)

    def _try_batch_size(self, loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # `auto_find_batch_size` calls the loop again after it has run out of memory.
        self.loader.end_epoch()
        self.training.start_preparation()
        return loop(*args, **kwargs)


def _numbers(logs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in logs.items() if not isinstance(value, str)}


def _save_on_sigterm(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # After this save `train` returns as if it had finished.
    measurement.record_signal(signal.SIGTERM)
    return method(*args, **kwargs)
