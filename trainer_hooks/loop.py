"""Measures any plain loop: `for batch in measure(batches): ...`."""

from __future__ import annotations

import abc
import operator
import pkgutil
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any, Generic, TypeVar, cast

from recorders import ConfigError, measurement
from recorders.events import PHASES
from trainer_hooks._common.measured_loop import FetchListener, MeasuredIterator, measured_iterator
from trainer_hooks._common.optional_pickle import reduce_with_fallback
from trainer_hooks._common.proxy import Proxy, proxy_for
from trainer_hooks._common.session import Session
from trainer_hooks._common.steps import StepTracker, record_values
from trainer_hooks._torch.compile_events import watch_torch_compile

__all__ = ["Loop", "measure"]

_T = TypeVar("_T")
_L = TypeVar("_L", bound="Loop[Any]")


def measure(
    iterable: Iterable[_T], /, *, first_step: int | None = None, config: Any = None, **keys: Any
) -> Loop[_T]:
    """Makes each pass of the loop a step, and the wait for each item data loading.

    Args:
        iterable: The batches, or a `range` whose items are the step numbers.
        first_step: The number of the first step, which a job that resumes must give. Steps count
            on over epochs.
        config: Goes to `measurement.initialize`, unless a measurement is running already.
        **keys: Go there too.

    Returns:
        The iterable to loop over. It passes for the original, and has `step` and `log` as well.

    Raises:
        ConfigError: The arguments cannot be used.
    """
    return cast("Loop[_T]", proxy_for(Loop(iterable, first_step, Session(config, **keys))))


class Loop(Generic[_T], metaclass=abc.ABCMeta):
    """What `measure` returns. It has the iterable's type, length and attributes.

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
        self._steps: StepTracker | None = None
        #: The iterator that `next(loop)` reads, for an iterable that is its own iterator.
        self._own_iterator: Iterator[_T] | None = None
        self._start()

    @property
    def step(self) -> int | None:
        """The number of the latest step to have started, or None before the loop."""
        steps = self._steps
        if steps is None:
            return None
        return steps.number if steps.open else steps.number - 1

    def log(self, /, **values: Any) -> None:
        """Records the latest step's values.

        Args:
            **values: Numbers or tensors, such as `loss`. A tensor is not waited for.
        """
        record_values(self.step, values)

    def __iter__(self) -> Iterator[_T]:
        listener = self._listener() if self._start() else None
        if listener is None:
            return iter(self._iterable)
        return measured_iterator(self._iterable, listener)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._iterable)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterable, name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_steps": None, "_own_iterator": None}

    def __enter__(self: _L) -> _L:
        self._start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._session.active:
            self._block_ended(error)
        self._session.end(error)

    def _next(self) -> _T:
        if self._own_iterator is None:
            self._own_iterator = iter(self)
        return next(self._own_iterator)

    def _with_iterable(self: _L, iterable: Iterable[Any]) -> _L:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _iterable=iterable, _own_iterator=None)
        return twin

    def _reduce_proxy(self) -> tuple[Any, ...]:
        """Lets a checkpoint that holds the loader load where this package is not installed."""
        state = self.__getstate__()
        iterable = state.pop("_iterable")
        state["_session"] = self._session.__getstate__()
        class_name = f"{type(self).__module__}:{type(self).__qualname__}"
        return reduce_with_fallback(_restore_proxy, iterable, (class_name, state))

    def _start(self, began_ns: int | None = None, **known: Any) -> bool:
        """Opens the job. Returns False in a process that must record nothing."""
        if _in_loader_worker():
            return False
        self._session.start(began_ns, **known)
        watch_torch_compile()
        return True

    def _listener(self) -> FetchListener | None:
        """Returns what turns a new epoch's fetches into steps."""
        running = measurement.current()
        if running not in _trackers:
            _trackers[running] = StepTracker()
        steps = _trackers[running]
        steps.observe()
        self._steps = steps
        if self._first_step is not None:
            steps.finish()
            steps.renumber(self._first_step)
            self._first_step = None
        is_range = type(self._iterable) is range and self._iterable.step > 0
        return _StepPerItem(steps, items_are_numbers=is_range)

    def _block_ended(self, error: BaseException | None) -> None:
        if error is None and self._steps is not None:
            self._steps.finish()


Loop.register(Proxy)


def _restore_proxy(iterable: Iterable[Any], saved: tuple[str, dict[str, Any]]) -> Any:
    """Returns an unpickled loader, measured again. Pickles refer to this name."""
    class_name, state = saved
    session = Session()
    vars(session).update(state["_session"])
    loop = object.__new__(pkgutil.resolve_name(class_name))
    vars(loop).update(state, _iterable=iterable, _session=session)
    return proxy_for(loop)


class _StepPerItem:
    """Makes a step of the time from each item to the next fetch, outside the built-in phases."""

    iterator_type = MeasuredIterator

    def __init__(self, steps: StepTracker, *, items_are_numbers: bool) -> None:
        self._steps = steps
        self._items_are_numbers = items_are_numbers
        self._measurement = measurement.current()
        #: The built-in phase that the latest fetch was in.
        self._phase: str | None = None

    def fetching(self) -> None:
        steps = self._steps
        self._phase = None
        for name, is_block in steps.events.open_phases:
            if is_block and name in PHASES and self._phase in (None, "data_loading"):
                self._phase = name
        if self._phase in (None, "data_loading"):
            steps.finish()
        if self._phase is None and not self._items_are_numbers:
            steps.fetching()

    def fetched(self, epoch: int, item: Any) -> None:
        self.fetched_nothing()
        if self._items_are_numbers and not self._steps.open:
            self._steps.number = item
        if self._phase is None:
            self._steps.begin()
        elif self._phase == "data_loading":
            self._steps.listener = weakref.ref(self)  # The step starts when that phase ends.

    def fetched_nothing(self) -> None:
        if self._steps.is_fetching:
            self._steps.fetched(begin=False)

    def exhausted(self, epoch: int) -> None:
        pass

    def abandoned(self, epoch: int) -> None:
        if self._phase is None and self._measurement is measurement.current():
            self._steps.finish()

    def phase_starting(self, name: str) -> None:
        pass

    def phase_ended(self, name: str | None) -> None:
        if name == "data_loading":
            self._phase = None
            self._steps.listener = None
            self._steps.begin()

    def attempt_ending(self, failed: bool) -> None:
        pass


#: One tracker for all loops of a measurement, so that `measure` can be called anew each epoch.
_trackers: weakref.WeakKeyDictionary[Any, StepTracker] = weakref.WeakKeyDictionary()


def _in_loader_worker() -> bool:
    """Returns True in a PyTorch loader's worker, and while a spawned process imports its script."""
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        return True
    processes = sys.modules.get("multiprocessing")
    return processes is not None and hasattr(processes.current_process(), "_inheriting")
