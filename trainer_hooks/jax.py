"""Measures a JAX training loop by the device's clock, without ever waiting for the device."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from recorders import ConfigError
from trainer_hooks._common.patches import Patches
from trainer_hooks._common.session import Session, guarded
from trainer_hooks._jax import JaxJob, Outputs

__all__ = ["MeasurementHook"]

_P = ParamSpec("_P")
_T = TypeVar("_T")

# The methods of Orbax's managers and checkpointers, in both generations of its API.
_SAVES = ("save", "save_async", "save_checkpointables", "save_checkpointables_async")
_WAITS = ("wait_until_finished", "wait", "close")
_RESTORES = ("restore", "load", "load_checkpointables")


class MeasurementHook:
    """Takes the arguments of `measurement.initialize`, or joins a measurement already started.

        with MeasurementHook(run="llama") as hook:
            manager = hook.checkpointer(ocp.CheckpointManager(directory))
            train_step = hook.step(train_step, first_step=restored + 1)
            for batch in hook.data(batches):
                state, loss = train_step(state, batch)

    It may be created before `jax.distributed.initialize`: it asks JAX for the rank only when the
    backend is first needed. Bad configuration raises `ConfigError` then, or from `with` if the
    backend is already up.
    """

    def __init__(self, config: Any = None, /, **keys: Any) -> None:
        self._job = JaxJob(Session(config, **keys))
        self._checkpointing: set[int] = set()
        #: The number of the next step. Set it after going back to a checkpoint in this process.
        self.next_step = 1

    def __enter__(self) -> MeasurementHook:
        if self._job.ended:
            self._job = self._job.successor()
        self._job.prepare()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._job.end(error)

    def step(self, function: Callable[_P, _T], *, first_step: int) -> Callable[_P, _T]:
        """Wraps the function that takes one optimizer step. Wrap it outside `jax.jit`.

        A step lasts from the call, or the end of the step before, until its results are ready.

        Args:
            function: Takes a step, and returns the arrays that it computes.
            first_step: One more than the steps that the restored checkpoint holds.
        """
        try:
            self.next_step = operator.index(first_step)
        except TypeError:
            raise ConfigError(
                f"first_step must be a whole number, not {first_step!r}. Give 1 for a new run, and"
                " one more than the restored checkpoint's step after a restart."
            ) from None
        self._job.prepare()
        done = guarded(Outputs().done)

        @functools.wraps(function, updated=())
        def measured(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            self._job.start()
            steps = self._job.steps
            step = self.next_step
            steps.renumber(step)
            steps.begin()
            result = function(*args, **kwargs)
            self.next_step = step + 1
            steps.finish(done(result))
            return result

        return measured

    def data(self, batches: Iterable[_T]) -> Iterator[_T]:
        """Yields the batches. Waiting for one is data loading, while the device waits too."""
        self._job.start()
        steps = self._job.steps
        next_batch = steps.fetch(lambda: iter(batches)).__next__
        with suppress(StopIteration):
            while True:
                yield steps.fetch(next_batch)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Like `measurement.phase`, less the time the device still spends on earlier steps."""
        self._job.start()
        with self._job.events.phase(name):
            yield

    def log(self, /, **values: Any) -> None:
        """Logs values for the latest step. Arrays are read later, on another thread."""
        self._job.steps.log(self.next_step - 1, values)

    def checkpointer(self, checkpointer: _T) -> _T:
        """Times the saves and restores of an Orbax manager or checkpointer, and returns it.

        An asynchronous save costs the time that it, or a later wait for it, blocks training.
        """
        if not hasattr(checkpointer, "save"):
            raise ConfigError(
                f"A {type(checkpointer).__name__} has no save method. Pass an Orbax"
                " CheckpointManager or Checkpointer, or use hook.phase('checkpoint_save')."
            )
        self._job.prepare()
        patches = Patches()
        # A manager is called every step and decides by itself whether to save.
        decides = hasattr(checkpointer, "should_save")
        for names, phase, doubtful in (
            (_SAVES, "checkpoint_save", decides),
            (_WAITS, "checkpoint_save", True),
            (_RESTORES, "checkpoint_restore", False),
        ):
            for name in names:
                patches.add(checkpointer, name, functools.partial(self._timed, phase, doubtful))
        return checkpointer

    def _timed(
        self, phase: str, doubtful: bool, method: Callable[..., _T], /, *args: Any, **kwargs: Any
    ) -> _T:
        thread = threading.get_ident()
        if thread in self._checkpointing:  # Orbax's methods call each other.
            return method(*args, **kwargs)
        self._job.start()
        events = self._job.events
        start = events.start(phase, doubtful=doubtful)
        result = None
        self._checkpointing.add(thread)
        try:
            result = method(*args, **kwargs)
            return result
        finally:
            self._checkpointing.discard(thread)
            events.end(start, happened=result if isinstance(result, bool) else None)
