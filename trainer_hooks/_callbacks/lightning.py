"""The callback for Lightning's trainer.

A callback hears nothing of data loading, the end of a save or the start of a restore. So for the
length of `fit()` this one also wraps those methods of the trainer it is given to.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from recorders import Event, measurement
from trainer_hooks._common.session import guarded, is_measuring, is_training
from trainer_hooks._torch.callback_base import Training, TrainingHook

#: The temporary checkpoints of Lightning's finders, from which no job resumes.
_FINDER_FILES = (".lr_find_", ".scale_batch_size_")


def _package_names() -> list[str]:
    """Returns the names of Lightning in use. Each of the two accepts only its own callbacks."""
    names = ["lightning.pytorch", "pytorch_lightning"]
    imported = [name for name in names if name in sys.modules]
    if imported:
        return imported
    if importlib.util.find_spec("pytorch_lightning") and not importlib.util.find_spec("lightning"):
        return ["pytorch_lightning"]
    return ["lightning.pytorch"]


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _bases = tuple(importlib.import_module(name).Callback for name in _package_names())
    _Callback = type("_Callback", _bases, {})


class MeasurementCallback(TrainingHook, _Callback):
    """Measures each `fit()` as one attempt. Steps have the numbers of `global_step`.

    Takes the arguments of `measurement.initialize`, unless a measurement is running already.
    `fit()` raises `ConfigError` before it trains if they cannot be used.
    """

    _TRAIN_FUNCTIONS = ("_run",)
    _SAVE_METHOD = "save_checkpoint"

    _call: _FitCall | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_call": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        # `Tuner` calls `fit` only to run a finder. That alone is no job.
        is_tuner = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
        if is_tuner and not is_measuring():
            return
        known = {}
        if trainer.world_size > 1:
            known = {"rank": trainer.global_rank, "world_size": trainer.world_size}
        if training := self._begin(trainer, trainer.strategy.root_device, **known):
            self._call = _FitCall(training)
            self._watch_exceptions(training)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if call := self._call_of(trainer):
            call.training.end_preparation((_steps_done(trainer) or 0) + 1, trainer.strategy.model)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if call := self._call_of(trainer):
            call.training.steps.begin()
            call.record_values_if_due()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if call := self._call_of(trainer):
            call.finish_step()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if call := self._call_of(trainer):
            call.training.steps.pause()  # The module may have skipped the batch that began a step.

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._record_evaluation(trainer, Event.START_EVALUATION)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._record_evaluation(trainer, Event.END_EVALUATION)
        if not trainer.sanity_checking and (call := self._call_of(trainer)):
            call.record_values()

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._record_evaluation(trainer, Event.START_EVALUATION)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._record_evaluation(trainer, Event.END_EVALUATION)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if call := self._call_of(trainer):
            call.record_values()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and self._call_of(trainer):
            self._end()

    def _call_of(self, trainer: Any) -> _FitCall | None:
        return self._call if self._training_of(trainer) else None

    def _end(self, error: BaseException | None = None) -> None:
        self._call = None
        super()._end(error)

    def _record_evaluation(self, trainer: Any, event: Event) -> None:
        if training := self._training_of(trainer):
            training.steps.settle()
            measurement.record(event)
        elif is_measuring() and not is_training():
            measurement.record(event)

    @guarded
    def _watch_exceptions(self, training: Training) -> None:
        def end(error: BaseException) -> None:
            # Lightning turns SIGTERM into a `SystemExit` that has the code for success.
            if type(error).__name__ == "SIGTERMException":
                measurement.record_signal(signal.SIGTERM)
            self._end(error)

        def on_exception(method: Callable[..., Any], exception: BaseException) -> Any:
            # This comes after every callback's `on_exception`, one of which may save.
            end(exception)
            return method(exception)

        def run_in_child(method: Callable[..., Any], /) -> Any:
            try:
                return method()
            except BaseException as error:
                end(error)
                raise

        trainer = training.trainer
        training.patches.add(trainer.strategy, "on_exception", on_exception)
        if hasattr(trainer.strategy.launcher, "_start_method"):
            # Under ddp_spawn and ddp_fork, only the parent is told of an exception.
            training.patches.add(trainer, "_run_stage", run_in_child)


@guarded
def _steps_done(trainer: Any) -> int:
    if trainer.lightning_module.automatic_optimization:
        return int(trainer.global_step)
    # Here `global_step` counts each of several optimizers, or never moves. A batch is the step.
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


class _FitCall:
    """Follows the trainer through one call of `fit`."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self._trainer = training.trainer
        #: True while an epoch starts or a finder runs. Fetches are then part of that.
        self._ignores_fetches = False
        self._in_fit_loop = False
        self._logged: dict[str, Any] = {}
        self._logged_step: int | None = None
        self._wrap_methods()

    def finish_step(self) -> None:
        self.training.finish_step(_steps_done(self._trainer) or 0)

    def record_values_if_due(self) -> None:
        every = self._trainer.log_every_n_steps
        step = self.training.steps.number - 1
        if every and step % every == 0 and step != self._logged_step:
            self.record_values()

    @guarded
    def record_values(self) -> None:
        """Passes on the values that `self.log` has been given since the last time."""
        # The public `callback_metrics` computes them anew, which can wait for a device or a rank.
        latest = dict(self._trainer._logger_connector._callback_metrics)
        new = {name: value for name, value in latest.items() if self._logged.get(name) is not value}
        self._logged = latest
        self._logged_step = self.training.steps.number - 1
        self.training.steps.log(self._logged_step, new)

    @guarded
    def _wrap_methods(self) -> None:
        trainer = self._trainer
        patches = self.training.patches
        patches.add(trainer, "save_checkpoint", self._save)
        patches.add(trainer.fit_loop, "run", self._run_fit_loop)
        # These are where Lightning's own profilers time the loader.
        epoch_loop = trainer.fit_loop.epoch_loop
        patches.add(epoch_loop, "on_run_start", self._start_epoch)
        patches.add(epoch_loop, "_on_before_fetch", self._before_fetch)
        patches.add(epoch_loop, "_on_after_fetch", self._after_fetch)
        connector = trainer._checkpoint_connector
        patches.add(connector, "_restore_modules_and_callbacks", self.training.time_restore)
        patches.add(connector, "restore_training_state", self._restore_state)

    def _save(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Another callback may save before this one hears that the batch is over.
        self.finish_step()
        is_finder = bool(args) and os.path.basename(str(args[0])).startswith(_FINDER_FILES)
        name = "tuning" if is_finder else "checkpoint_save"
        return self.training.time_phase(name, method, *args, **kwargs)

    def _restore_state(self, method: Callable[..., Any], /) -> Any:
        if self._trainer.ckpt_path is None or self._in_fit_loop:
            return method()
        return self.training.time_restore(method)

    def _run_fit_loop(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the loop for training or, before or inside that, for a finder."""
        callbacks = self._trainer.callbacks
        if any(isinstance(callback, MeasurementCallback) for callback in callbacks):
            self._in_fit_loop = True
            return run(*args, **kwargs)
        # A finder takes the callbacks away, trains for a while, and then undoes its steps.
        self._ignores_fetches = True
        try:
            return self.training.time_phase("tuning", run, *args, **kwargs)
        finally:
            self._ignores_fetches = False

    def _start_epoch(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Times the start of the loader's workers, which may also fetch a batch ahead."""
        if self._ignores_fetches:
            return method(*args, **kwargs)
        self.training.steps.fetching()
        self._ignores_fetches = True
        try:
            return method(*args, **kwargs)
        finally:
            self._ignores_fetches = False
            self.training.steps.fetched(begin=False)

    def _before_fetch(self, method: Callable[[], None]) -> None:
        method()
        if self._times_fetches():
            self.training.steps.fetching()

    def _after_fetch(self, method: Callable[[], None]) -> None:
        if self._times_fetches():
            # It is also called when the loader has run out or raised, from a `finally`.
            self.training.steps.fetched(begin=sys.exc_info()[1] is None)
        method()

    def _times_fetches(self) -> bool:
        return not (self._ignores_fetches or self.training.preparing)
