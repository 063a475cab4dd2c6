"""The callback for Lightning's trainer.

A callback hears nothing of data loading, the end of a save or the start of a restore. So for the
length of `fit()` this one also wraps those methods of the trainer it is given to.
"""

from __future__ import annotations

import importlib
import importlib.util
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from recorders import Event, measurement
from trainer_hooks._common.session import guarded
from trainer_hooks._common.steps import record_values
from trainer_hooks._torch.callback_base import Training, TrainingHook

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # Lightning ships under two names, and each accepts only its own callbacks.
    _names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    if not _names:
        _only_old = importlib.util.find_spec("pytorch_lightning") and not importlib.util.find_spec(
            "lightning"
        )
        _names = ["pytorch_lightning" if _only_old else "lightning.pytorch"]
    _Callback = type("_Callback", tuple(importlib.import_module(n).Callback for n in _names), {})


class MeasurementCallback(TrainingHook, _Callback):
    """Measures each `fit()` as one attempt. Steps have the numbers of `global_step`.

    Takes the arguments of `measurement.initialize`, unless a measurement is running already.
    `fit()` raises `ConfigError` before it trains if they cannot be used.
    """

    _values: _Values | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_values": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._end()
        known = {"rank": trainer.global_rank, "world_size": trainer.world_size}
        training = self._begin(
            trainer.strategy.root_device, **known if trainer.world_size > 1 else {}
        )
        self._values = _Values()
        self._wrap(trainer, training)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if training := self._training:
            training.prepared((_steps_done(trainer) or 0) + 1, trainer.strategy.model)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if training := self._training:
            training.steps.begin()
            if self._values is not None:
                self._values.record_if_due(trainer, training.steps.number - 1)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if training := self._training:
            training.counted(_steps_done(trainer) or 0)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if training := self._training:
            training.steps.settle()
        measurement.record(Event.START_EVALUATION)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        measurement.record(Event.END_EVALUATION)
        if not trainer.sanity_checking:
            self.on_train_end(trainer, pl_module)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        measurement.record(Event.START_EVALUATION)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        measurement.record(Event.END_EVALUATION)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._training is not None and self._values is not None:
            self._values.record(trainer, self._training.steps.number - 1)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._end()

    @guarded
    def _wrap(self, trainer: Any, training: Training) -> None:
        patches = training.patches

        def save(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            # Another callback may save before this one hears that the batch is over.
            training.counted(_steps_done(trainer) or 0)
            return training.phase("checkpoint_save", method, *args, **kwargs)

        def restore_state(method: Callable[..., Any], /) -> Any:
            return method() if trainer.ckpt_path is None else training.restoring(method)

        def end(error: BaseException) -> None:
            # Lightning turns SIGTERM into a `SystemExit` that has the code for success.
            if type(error).__name__ == "SIGTERMException":
                measurement.record_signal(signal.SIGTERM)
            self._end(error)

        def interrupted(method: Callable[..., Any], exception: BaseException) -> Any:
            # This comes after every callback's `on_exception`, one of which may save.
            end(exception)
            return method(exception)

        def run_in_child(method: Callable[..., Any], /) -> Any:
            try:
                return method()
            except BaseException as error:
                end(error)
                raise

        patches.add(trainer.strategy, "on_exception", interrupted)
        if hasattr(trainer.strategy.launcher, "_start_method"):
            # Under ddp_spawn and ddp_fork, only the parent is told of an exception.
            patches.add(trainer, "_run_stage", run_in_child)
        patches.add(trainer, "save_checkpoint", save)
        waits, epoch = _Waits(training), trainer.fit_loop.epoch_loop
        patches.add(epoch, "on_run_start", waits.around_new_epoch)
        patches.add(epoch, "_on_before_fetch", waits.before_batch)
        patches.add(epoch, "_on_after_fetch", waits.after_batch)
        connector = trainer._checkpoint_connector
        patches.add(connector, "_restore_modules_and_callbacks", training.restoring)
        patches.add(connector, "restore_training_state", restore_state)


@guarded
def _steps_done(trainer: Any) -> int:
    if trainer.lightning_module.automatic_optimization:
        return int(trainer.global_step)
    # Here `global_step` counts each of several optimizers, or never moves. A batch is the step.
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


class _Waits:
    """Times the training loader where Lightning's own profilers do."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._in_new_epoch = False

    def around_new_epoch(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """This starts the loader's workers, and may fetch a batch ahead."""
        if self._training.preparing:
            return method(*args, **kwargs)
        self._training.steps.fetching()
        self._in_new_epoch = True
        try:
            return method(*args, **kwargs)
        finally:
            self._in_new_epoch = False
            self._training.steps.fetched(begin=False)

    def before_batch(self, method: Callable[[], None]) -> None:
        method()
        # The learning-rate and batch-size finders train during preparation, without callbacks.
        if not (self._in_new_epoch or self._training.preparing):
            self._training.steps.fetching()

    def after_batch(self, method: Callable[[], None]) -> None:
        if not (self._in_new_epoch or self._training.preparing):
            # It is called from a `finally`, so also when the loader has run out or raised.
            self._training.steps.fetched(begin=sys.exc_info()[1] is None)
        method()


class _Values:
    """Passes on what `self.log` was given, as often as the trainer logs."""

    def __init__(self) -> None:
        self._sent: dict[str, Any] = {}
        self._step: int | None = None

    def record_if_due(self, trainer: Any, step: int) -> None:
        every = trainer.log_every_n_steps
        if every and step % every == 0 and step != self._step:
            self.record(trainer, step)

    @guarded
    def record(self, trainer: Any, step: int) -> None:
        # The public `callback_metrics` computes them anew, which can wait for a device or a rank.
        latest = dict(trainer._logger_connector._callback_metrics)
        record_values(step, {k: v for k, v in latest.items() if self._sent.get(k) is not v})
        self._sent, self._step = latest, step
