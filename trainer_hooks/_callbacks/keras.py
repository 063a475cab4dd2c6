"""Measures `Model.fit` of Keras 3.

Keras's callbacks cannot see the loader, saves, restores or exceptions, and one that overrides
`on_train_batch_end` makes every step wait for the device. So for the length of one `fit`, this
callback wraps the methods that do that work, on that call's own objects.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import keras  # type: ignore[import-untyped]

from recorders import Event
from trainer_hooks import _jax
from trainer_hooks._common.deferred_events import Done, Timeline
from trainer_hooks._common.patches import Patches
from trainer_hooks._common.session import Session, guarded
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
        if (frame := _fit_frame()) is not None:
            self._attach(frame)

    def on_train_begin(self, logs: Any = None) -> None:
        self._attach(_fit_frame())
        if self._fit is not None:
            self._fit.watch_steps()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.find_position(epoch, (self.params or {}).get("steps"))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._fit is not None and logs:
            self._fit.log(logs)

    def on_train_end(self, logs: Any = None) -> None:
        if self._fit is not None and not self._fit.sees_callbacks:
            self._fit.end()

    def _attach(self, frame: FrameType | None) -> None:
        loader = frame.f_locals.get("epoch_iterator") if frame is not None else None
        if self._fit is not None and self._fit.running:
            if self._fit.loader is loader:
                return
            self._fit.end(RuntimeError("fit() was left without finishing"))
        self._fit = _Fit(self._session, self._model, loader)
        self._fit.watch_callbacks(_calling_callback_list())


class _Fit:
    """One call of `fit`."""

    def __init__(self, session: Session, model: Any, loader: Any) -> None:
        self.loader = loader
        self.running = True
        self.sees_callbacks = False
        self._session = session
        self._model = model
        self._backend = keras.backend.backend()
        self._timeline = Timeline()
        self._patches = Patches()
        self._thread = threading.get_ident()
        self._depth = 0
        #: Batches trained on over all attempts, how many make a step, and the step that is open.
        self._batches: int | None = None
        self._batches_per_step = 1
        self._open_step: int | None = None
        self._left_in_epoch = sys.maxsize
        self._outputs: _jax.Outputs | None = None
        if self._backend == "jax":
            session.start(**_jax.placement())
            _jax.watch_compiler(self._timeline)
            self._outputs = _jax.Outputs()
        else:
            session.start()
        for name, phase in _MODEL_PHASES.items():
            self._patches.add(model, name, functools.partial(self._timed, phase))
        if self._backend != "tensorflow":  # Its loader runs inside the compiled step.
            self._patches.add(loader, "_get_iterator", self._fetch)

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
        if self._backend == "torch":
            watch_torch_compile()
        self._patches.add(self._model, "train_function", self._execute)

    @guarded
    def find_position(self, epoch: int, epoch_batches: int | None) -> None:
        """Reads the optimizer's counter, once: after any restore, and before any step is queued."""
        self._left_in_epoch = epoch_batches or sys.maxsize
        if self._batches is not None:
            return
        self._batches = epoch * (epoch_batches or 0)
        optimizer = getattr(self._model.optimizer, "inner_optimizer", self._model.optimizer)
        self._batches_per_step = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        # `iterations` is rounded down to whole steps. Zero means it was not restored, or not used.
        if (counter := getattr(optimizer, "_iterations", None)) is not None:
            self._batches = int(keras.ops.convert_to_numpy(counter)) or self._batches

    def log(self, logs: Mapping[str, Any]) -> None:
        self._timeline.log((self._batches or 0) // self._batches_per_step, logs)

    def end(self, error: BaseException | None = None) -> None:
        if not self.running:
            return
        self.running = False
        self.loader = None
        self._patches.undo()
        self._timeline.finish(error)
        _jax.unwatch_compiler(self._timeline)
        self._session.end(error)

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
            with self._timeline.phase(phase):
                return function(*args, **kwargs)

        return self._call(timed)

    def _fetch(self, get_iterator: Callable[[], Any]) -> Iterator[Any]:
        # Keras opens the source here, and may draw on the global random state to do so.
        source = self._timed("data_loading", lambda: iter(get_iterator()))
        return _Fetching(functools.partial(self._call, self._timeline.fetch, source.__next__))

    def _execute(self, train_function: Callable[..., Any], /, *args: Any) -> Any:
        """Runs one execution: `steps_per_execution` batches, or what is left of the epoch."""
        count = 0

        def begin(batches: int) -> None:
            nonlocal count
            count += batches
            step = (self._batches or 0) // self._batches_per_step + 1
            if step != self._open_step:
                self._open_step = step
                self._timeline.record(Event.START_STEP, step)

        def announce(batches: Iterator[Any]) -> Iterator[Any]:
            for batch in batches:
                begin(self._count(batch) or 1)
                yield batch

        if self._backend == "jax":  # It fetches for itself, and may find the epoch over.
            result = self._call(train_function, args[0], announce(args[1]))
            logs = result[0]
        else:
            expected = max(1, min(self._model.steps_per_execution, self._left_in_epoch))
            begin(len(args[0]) if self._backend == "torch" else expected)
            logs = result = self._call(train_function, *args)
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
        before = self._batches or 0
        self._batches = before + count
        self._left_in_epoch -= count
        last = self._batches // self._batches_per_step
        values = logs if isinstance(logs, Mapping) else {}
        done = self._outputs.done(logs) if self._outputs is not None else self._cuda_done(values)
        if steps := last - before // self._batches_per_step:
            self._timeline.end_steps(last, done, values, steps)
        else:
            self._timeline.after(done)

    def _cuda_done(self, logs: Mapping[str, Any]) -> Done | None:
        for value in logs.values():
            if getattr(value, "is_cuda", False):
                done: Done = (
                    sys.modules["torch"].cuda.current_stream(value.device).record_event().query
                )
                return done
        return None


class _Fetching:
    """An iterator that calls a function for each item."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __iter__(self) -> _Fetching:
        return self

    def __next__(self) -> Any:
        return self._fetch()


def _keras_frames() -> Iterator[FrameType]:
    """The frames of Keras's own code that led to the running callback, innermost first."""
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
