"""Measures `Model.fit` of Keras 3.

Keras's callbacks cannot see the loader, saves, restores or exceptions, and one that overrides
`on_train_batch_end` makes every step wait for the device. So for the length of one `fit`, this
callback wraps the methods that do that work, on that call's own objects.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import keras  # type: ignore[import-untyped]

from recorders import Event, measurement
from trainer_hooks import _jax
from trainer_hooks._common.device_clock import PolledClock
from trainer_hooks._common.patches import Patches
from trainer_hooks._common.session import Session, guarded, is_training
from trainer_hooks._common.steps import StepTracker
from trainer_hooks._torch.compile_events import watch_torch_compile

_MODEL_PHASES = {
    "evaluate": "evaluation",
    "save": "checkpoint_save",
    "save_weights": "checkpoint_save",
    "load_weights": "checkpoint_restore",
}
_CALLBACK_CALLS = (
    "on_train_begin",
    "on_epoch_begin",
    "on_train_batch_begin",
    "on_train_batch_end",
    "on_epoch_end",
)


class MeasurementCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Takes the arguments of `measurement.initialize`, or joins a measurement already started.

        model.fit(x, y, callbacks=[MeasurementCallback(run="llama")])

    Its place among the callbacks does not matter. Bad configuration raises `ConfigError` from
    `fit`, before the first step.
    """

    def __init__(self, config: Any = None, /, **keys: Any) -> None:
        super().__init__()
        self._session = Session(config, **keys)
        self._fit: _Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None, "_model": None}

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # This comes before any callback's `on_train_begin`, where a backup is restored.
        if _fit_frame() is not None and not is_training():
            self._attach()

    def on_train_begin(self, logs: Any = None) -> None:
        if self._calling_fit() is None:
            self._attach()
        if fit := self._calling_fit():
            fit.watch_steps()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if fit := self._calling_fit():
            fit.watch_steps()
            fit.begin_epoch(epoch, (self.params or {}).get("steps"))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs and (fit := self._calling_fit()):
            fit.log(logs)

    def on_train_end(self, logs: Any = None) -> None:
        if (fit := self._calling_fit()) and not fit.sees_callbacks:
            fit.end()

    def _calling_fit(self) -> _Fit | None:
        """Returns the measured call, if it is the one that is calling this callback."""
        fit = self._fit
        return fit if fit is not None and fit.running and fit.frame is _fit_frame() else None

    def _attach(self) -> None:
        if self._fit is not None and not is_training():
            self._fit.end(RuntimeError("fit() was left without finishing"))
        known = _jax.placement() if keras.backend.backend() == "jax" else {}
        if self._session.start_training(("fit",), **known):
            self._fit = _Fit(self._session, self._model, _fit_frame())
            self._fit.watch_callbacks(_calling_callback_list())


@dataclass(frozen=True, kw_only=True)
class _Progress:
    """How far a model had got when its latest `fit` returned."""

    run_dir: str
    steps: int
    #: Batches that the model has trained on and that its optimizer has not counted.
    uncounted_batches: int


_progress: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()


class _Fit:
    """One call of `fit`, in a session that has started."""

    def __init__(self, session: Session, model: Any, frame: FrameType | None) -> None:
        self.frame = frame
        self.running = True
        self.sees_callbacks = False
        self._session = session
        self._model = model
        self._backend = keras.backend.backend()
        self._steps = _tracker_for(self._backend)
        self._patches = Patches()
        self._thread = threading.get_ident()
        self._depth = 0
        self._train_function: Any = None
        self._is_executing = False
        running = measurement.current()
        self._run_dir = running.run_dir if running is not None else ""
        #: Batches trained on over all attempts. None until the first epoch begins.
        self._batches: int | None = None
        self._uncounted_batches = 0
        self._batches_per_step = 1
        self._left_in_epoch = sys.maxsize
        self._outputs: _jax.Outputs | None = None
        if self._backend == "jax":
            _jax.watch_compiler(self._steps.events)
            self._outputs = _jax.Outputs()
        for name, phase in _MODEL_PHASES.items():
            self._patches.add(model, name, functools.partial(self._timed, phase))
        # TensorFlow's loader runs inside the compiled step.
        if frame is not None and self._backend != "tensorflow":
            self._patches.add(frame.f_locals.get("epoch_iterator"), "_get_iterator", self._fetch)

    def watch_callbacks(self, callbacks: Any) -> None:
        if callbacks is None:
            return
        self.sees_callbacks = True
        for name in _CALLBACK_CALLS:
            self._patches.add(callbacks, name, self._call)
        self._patches.add(callbacks, "on_train_end", self._call_and_end)
        for callback in callbacks.callbacks:
            # It writes without the model's help, and its last save is awaited at the end.
            if isinstance(callback, getattr(keras.callbacks, "OrbaxCheckpoint", ())):
                save = functools.partial(self._timed, "checkpoint_save")
                self._patches.add(callback, "_save_checkpoint", save)
                self._patches.add(callback, "on_train_end", save)

    def watch_steps(self) -> None:
        """Wraps the function that trains, again if a callback has compiled the model anew."""
        if self._backend == "torch":
            watch_torch_compile()
        if self._model.train_function is not self._train_function:
            self._patches.add(self._model, "train_function", self._execute)
            self._train_function = self._model.train_function

    @guarded
    def begin_epoch(self, epoch: int, epoch_batches: int | None) -> None:
        self._left_in_epoch = epoch_batches or sys.maxsize
        if self._batches is None:
            self._find_position(epoch * (epoch_batches or 0))

    def _find_position(self, batches_before_epoch: int) -> None:
        """Reads the optimizer's counter, once: after any restore, and before any step is queued."""
        self._batches = batches_before_epoch
        optimizer = getattr(self._model.optimizer, "inner_optimizer", self._model.optimizer)
        self._batches_per_step = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        # `iterations` is rounded down to whole steps. Zero means it was not restored, or not used.
        counter = getattr(optimizer, "_iterations", None)
        counted = 0 if counter is None else int(keras.ops.convert_to_numpy(counter))
        earlier = _progress.pop(self._model, None)
        if earlier is None or earlier.run_dir != self._run_dir:
            self._uncounted_batches = max(0, batches_before_epoch - counted)
        elif counted:
            self._uncounted_batches = earlier.uncounted_batches
        else:  # A second `compile` has made a new optimizer, but the weights have kept their steps.
            self._uncounted_batches = earlier.steps * self._batches_per_step
        self._batches = self._uncounted_batches + counted
        if self._session.follows_training and not self._batches:
            measurement.record(Event.RESET_STEPS)

    def log(self, logs: Mapping[str, Any]) -> None:
        self._steps.log(self._steps_done(), logs)

    def end(self, error: BaseException | None = None) -> None:
        if not self.running:
            return
        self.running = False
        self.frame = None
        self._patches.undo()
        if error is None:
            self._steps.pause()  # Gradients that are still being accumulated make no step.
        self._steps.close(error)
        _jax.unwatch_compiler(self._steps.events)
        if error is None and self._batches is not None:
            _progress[self._model] = _Progress(
                run_dir=self._run_dir,
                steps=self._steps_done(),
                uncounted_batches=self._uncounted_batches,
            )
        self._session.end_training(error)

    def _steps_done(self) -> int:
        return (self._batches or 0) // self._batches_per_step

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function. An exception that goes straight back to `fit` ends the attempt."""
        if threading.get_ident() != self._thread:
            return function(*args, **kwargs)
        self._depth += 1
        try:
            return function(*args, **kwargs)
        except StopIteration:  # How `fit` learns that an epoch is over.
            raise
        except BaseException as error:
            if self._depth == 1:
                self.end(error)
            raise
        finally:
            self._depth -= 1

    def _call_and_end(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._call(function, *args, **kwargs)
        self.end()

    def _timed(self, phase: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def timed() -> Any:
            with self._steps.events.phase(phase):
                return function(*args, **kwargs)

        return self._call(timed)

    def _fetch(self, get_iterator: Callable[[], Any]) -> Iterator[Any]:
        # Keras opens the source here, and may draw on the global random state to do so.
        source = self._timed("data_loading", lambda: iter(get_iterator()))
        return _Fetching(functools.partial(self._call, self._steps.fetch, source.__next__))

    def _execute(self, train_function: Callable[..., Any], /, *args: Any) -> Any:
        """Runs one execution: `steps_per_execution` batches, or what is left of the epoch."""
        if self._is_executing:  # The user's own wrapper lies between two of ours.
            return train_function(*args)
        count = 0

        def begin(batches: int) -> None:
            nonlocal count
            count += batches
            self._steps.renumber(self._steps_done() + 1)
            self._steps.begin()

        def announce(batches: Iterator[Any]) -> Iterator[Any]:
            for batch in batches:
                begin(self._count(batch) or 1)
                yield batch

        self._is_executing = True
        try:
            if self._backend == "jax":  # It fetches for itself, and may find the epoch over.
                result = self._call(train_function, args[0], announce(args[1]))
            else:
                expected = max(1, min(self._model.steps_per_execution, self._left_in_epoch))
                begin(len(args[0]) if self._backend == "torch" else expected)
                result = self._call(train_function, *args)
        finally:
            self._is_executing = False
        logs = result[0] if self._backend == "jax" else result
        self._executed(count, logs)
        return result

    @guarded
    def _count(self, batch: Any) -> int:
        if self._model.steps_per_execution == 1:
            return 1
        if type(batch).__name__ == "PartialBatchList":
            return len(batch)
        return len(keras.tree.flatten(batch)[0])  # The batches come stacked.

    @guarded
    def _executed(self, count: int, logs: Any) -> None:
        steps_before = self._steps_done()
        self._batches = (self._batches or 0) + count
        self._left_in_epoch -= count
        work = None if self._outputs is None else self._outputs.done(logs)
        if steps := self._steps_done() - steps_before:
            self._steps.finish(work, logs if isinstance(logs, Mapping) else None, steps)
        else:
            self._steps.events.after(work)


def _tracker_for(backend: str) -> StepTracker:
    if backend == "jax":
        return StepTracker(PolledClock())
    if backend == "torch":
        from trainer_hooks._torch.devices import steps_on

        # The model may have no weights yet, so a new tensor shows which device Keras uses.
        return steps_on([keras.ops.zeros(()).device])
    return StepTracker()


class _Fetching:
    """An iterator that calls a function for each item."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __iter__(self) -> _Fetching:
        return self

    def __next__(self) -> Any:
        return self._fetch()


def _keras_frames() -> Iterator[FrameType]:
    """Yields the frames of Keras's own code that led to the running callback, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("keras."):
            yield frame
        frame = frame.f_back


def _fit_frame() -> FrameType | None:
    for frame in _keras_frames():
        if frame.f_code.co_name in ("fit", "evaluate", "predict"):
            return frame if frame.f_code.co_name == "fit" else None
    return None


def _calling_callback_list() -> Any:
    for frame in _keras_frames():
        caller = frame.f_locals.get("self")
        return caller if isinstance(caller, keras.callbacks.CallbackList) else None
    return None
