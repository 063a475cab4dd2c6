"""Measures any plain loop: `for batch in measure(batches): ...`."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, TracebackType
from typing import Any, Generic, TypeVar

from recorders import ConfigError, measurement
from trainer_hooks._common.loop_exit import loop_code, raised_in
from trainer_hooks._common.session import Session
from trainer_hooks._common.steps import Steps, record_values
from trainer_hooks._torch.compile_events import watch_torch_compile

__all__ = ["Loop", "measure"]

_T = TypeVar("_T")
_L = TypeVar("_L", bound="Loop[Any]")


def measure(
    iterable: Iterable[_T], /, *, first_step: int | None = None, config: Any = None, **keys: Any
) -> Loop[_T]:
    """Makes each pass of the loop a step, and the wait for each item data loading.

    Steps are numbered from `first_step`, which a job that resumes must give, and count on over
    epochs. The items of a `range` are the step numbers themselves.

    `config` and `keys` go to `measurement.initialize`, unless a measurement is running already.
    Raises `ConfigError` if they cannot be used.
    """
    return Loop(iterable, first_step, Session(config, **keys))


class Loop(Generic[_T]):
    """What `measure` returns. It has the iterable's length and attributes.

    The job ends with the process. To end it sooner, or to record an exception that is caught
    further up, use this as a context manager around all the epochs.
    """

    def __init__(self, iterable: Iterable[_T], first_step: int | None, session: Session) -> None:
        if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
            raise ConfigError(
                f"measure() got {type(iterable).__name__}, which is not iterable."
                " Give it the batches, or a range of step numbers."
            )
        try:
            self._first_step = None if first_step is None else operator.index(first_step)
        except TypeError:
            raise ConfigError(f"first_step must be a whole number, not {first_step!r}.") from None
        self._iterable = iterable
        self._session = session
        self._steps: Steps | None = None
        self._start()

    @property
    def step(self) -> int | None:
        """The number of the latest step to have started, or None before the loop."""
        steps = self._steps
        return None if steps is None else steps.number - (not steps.open)

    def log(self, /, **values: Any) -> None:
        """Records the latest step's values, such as `loss`. A tensor is not waited for."""
        record_values(self.step, values)

    def __iter__(self) -> Iterator[_T]:
        return self._measured() if self._start() else iter(self._iterable)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._iterable)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterable, name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_steps": None}

    def __enter__(self: _L) -> _L:
        self._start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self._left()
        self._session.end(error)

    def _start(self, **known: Any) -> bool:
        if _in_loader_worker():
            return False
        self._session.start(**known)
        watch_torch_compile()
        return True

    def _measured(self) -> Iterator[_T]:
        steps = self._steps = _steps_of_this_measurement()
        if self._first_step is not None:
            steps.number, self._first_step = self._first_step, None
        numbers = isinstance(self._iterable, range) and self._iterable.step > 0
        items: Iterable[Any] = self._iterable if numbers else self._fetch(steps)
        steps.finish()
        code = loop_code()
        try:
            for item in items:
                if numbers:
                    steps.number = item
                    steps.begin()
                yield item
                steps.finish()
        except GeneratorExit:
            self._abandoned(code)
            raise

    def _fetch(self, steps: Steps) -> Iterator[_T]:
        """The items. Creating the iterator, which may start workers, is part of the first wait."""
        waiting = True
        steps.fetching()
        try:
            for item in self._iterable:
                waiting = False
                steps.fetched(begin=True)
                yield item
                waiting = True
                steps.fetching()
        finally:
            if waiting:
                steps.fetched(begin=False)

    def _abandoned(self, code: CodeType | None) -> None:
        # The step that an exception cuts short stays open: the attempt died in it.
        if self._session.active and not raised_in(code):
            self._left()

    def _left(self) -> None:
        if self._steps is not None:
            self._steps.finish()


_counters: weakref.WeakKeyDictionary[Any, Steps] = weakref.WeakKeyDictionary()


def _steps_of_this_measurement() -> Steps:
    """One count for all loops, so that `measure` can be called anew each epoch."""
    return _counters.setdefault(measurement.current(), Steps())


def _in_loader_worker() -> bool:
    """True in a PyTorch loader's worker, and while a spawned process imports the main script."""
    data, processes = sys.modules.get("torch.utils.data"), sys.modules.get("multiprocessing")
    if data is not None and data.get_worker_info() is not None:
        return True
    return processes is not None and hasattr(processes.current_process(), "_inheriting")
