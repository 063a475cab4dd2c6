"""The callback for Hugging Face's trainer.

A callback hears nothing of data loading, restores, exceptions, or the start of an evaluation or a
save. So for the length of `train()` this one also wraps those methods of its trainer.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

from transformers import TrainerCallback

from recorders import measurement
from trainer_hooks._common.patches import Patches
from trainer_hooks._common.session import guarded
from trainer_hooks._common.steps import Steps, record_values
from trainer_hooks._torch.callback_base import Training, TrainingHook
from trainer_hooks._torch.sections import known_rank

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

    _late = False

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (trainer := self._find_trainer()) is not None:
            Patches().add(trainer, "train", partial(self._train, trainer))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._find_trainer()
        if self._training is None or self._late:
            # Added with `add_callback`, or copied: `train` itself is past wrapping.
            self._end()
            self._start(trainer, args).patches.add(trainer, "_run_epoch", self._ending_on_error)
            self._late = True
        if training := self._training:
            training.prepared(state.global_step + 1, getattr(trainer, "model_wrapped", None))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._training:
            training.steps.begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if training := self._training:
            training.counted(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs.get("logs") or {}
        record_values(state.global_step, {k: v for k, v in logs.items() if not isinstance(v, str)})

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._late:
            self._end()

    def _train(self, trainer: Any, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self not in trainer.callback_handler.callbacks or self._training is not None:
            return train(*args, **kwargs)
        self._late = False
        self._start(trainer, trainer.args)
        result = self._ending_on_error(train, *args, **kwargs)
        self._end()
        return result

    def _start(self, trainer: Any, args: Any) -> Training:
        training = self._begin(args.device, **known_rank())
        if trainer is not None:
            _wrap(trainer, training)
        return training

    @guarded
    def _find_trainer(self) -> Any:
        """The trainer that is calling: it passes its callbacks everything but itself."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_varnames[:1] == ("self",):
                caller = frame.f_locals.get("self")
                handler = getattr(caller, "__dict__", {}).get("callback_handler")
                if self in getattr(handler, "callbacks", ()):
                    return caller
            frame = frame.f_back
        return None


@guarded
def _wrap(trainer: Any, training: Training) -> None:
    patches, steps = training.patches, training.steps

    def phase(name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Another callback may save or evaluate before this one hears that the step is over.
        training.counted(trainer.state.global_step)
        return training.phase(name, method, *args, **kwargs)

    def batches(method: Callable[..., Any], iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method(_Waits(iterator, steps), *args, **kwargs)

    def on_sigterm(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # After this save `train` returns as if it had finished.
        measurement.record_signal(signal.SIGTERM)
        return method(*args, **kwargs)

    for method, name in _PHASES.items():
        patches.add(trainer, method, partial(phase, name))
    patches.add(trainer, "_load_optimizer_and_scheduler", training.restoring)
    patches.add(trainer, "get_batch_samples", batches)
    # Ranks add up their token counts here, so it is where they wait for one with a slow loader.
    patches.add(trainer, "_get_num_items_in_batch", training.waiting)
    for callback in trainer.callback_handler.callbacks:
        patches.add(getattr(callback, "jit_manager", None), "execute_jit_checkpoint", on_sigterm)


class _Waits:
    """Times only the loader: `get_batch_samples` also waits for other ranks."""

    def __init__(self, iterator: Iterator[Any], steps: Steps) -> None:
        self._iterator = iterator
        self._steps = steps

    def __iter__(self) -> _Waits:
        return self

    def __next__(self) -> Any:
        arrived = False
        self._steps.fetching()
        try:
            batch = next(self._iterator)
            arrived = True
            return batch
        finally:
            self._steps.fetched(begin=arrived)
