"""Measures a plain PyTorch loop: `loader = measure(loader, optimizer, model)`."""

from __future__ import annotations

import multiprocessing.context
from collections.abc import Iterable, Sequence
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, TypeVar, cast

from recorders import ConfigError, Event, measurement
from trainer_hooks._common.event_queue import ARGUMENT_NAMES, loggable
from trainer_hooks._common.measured_loop import FetchListener
from trainer_hooks._common.proxy import proxy_for, unwrap
from trainer_hooks._common.session import Session, is_measuring
from trainer_hooks._torch.early_loads import EarlyLoads
from trainer_hooks.loop import Loop

if TYPE_CHECKING:
    import torch

    from trainer_hooks._torch.loop_observer import LoopObserver

__all__ = ["measure"]

_T = TypeVar("_T")

_early_loads = EarlyLoads()
_early_loads.watch()


def measure(
    loader: Iterable[_T] | None,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    model: torch.nn.Module | None = None,
    *,
    first_step: int | None = None,
    config: Any = None,
    **keys: Any,
) -> Loop[_T]:
    """Measures the loop that steps this optimizer. A step ends with `optimizer.step()`.

    Args:
        loader: The batches, whose wait is data loading. None for a loop that has no loader.
        optimizer: The optimizer, or a list of all those that share a step.
        model: The outermost model, as the loop calls it. It shows where a step starts, and gives
            the sections `forward`, `backward` and, under DDP or FSDP, `sync`.
        first_step: The number of the first step. By default steps go on from those that the
            restored checkpoint holds.
        config: Goes to `measurement.initialize`, unless a measurement is running already.
        **keys: Go there too.

    Returns:
        The loader to iterate over. It passes for the original, and has `step` and `log` as well.

    Raises:
        ConfigError: The arguments cannot be used.
    """
    import torch

    given = optimizer if isinstance(optimizer, list | tuple) and optimizer else [optimizer]
    optimizers = [inner for each in given for inner in _innermost(each)]
    if not isinstance(model, torch.nn.Module | None):
        raise ConfigError(_misplaced("model", model))
    earlier = unwrap(loader)
    if isinstance(earlier, _Loader):
        # A loader that is measured again, as each epoch or for a second optimizer, is timed once.
        loader = earlier._iterable
        if earlier._observer is not None and not earlier._observer.has_trained:
            optimizers = [*earlier._optimizers, *optimizers]
    unique = list({id(each): each for each in optimizers}.values())
    measured = _Loader(loader, unique, model, first_step, Session(config, **keys))
    return cast("Loop[_T]", measured if loader is None else proxy_for(measured))


def _innermost(optimizer: object) -> list[torch.optim.Optimizer]:
    """Returns the optimizers inside wrappers that keep no state or do not pass hooks on.

    Accelerate's wrapper, SAM and timm's Lookahead hold one optimizer. torchtitan's holds a list.
    """
    import torch

    for name in ("optimizer", "optimizers", "base_optimizer", "_base_optimizer"):
        held = getattr(optimizer, name, None)
        parts = held if isinstance(held, list | tuple) else [held]
        if parts and all(isinstance(part, torch.optim.Optimizer) for part in parts):
            return [inner for part in parts for inner in _innermost(part)]
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(_misplaced("optimizer", optimizer))
    return [optimizer]


def _moved_up_to_now(times_ns: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Returns one interval that ends now and is as long as all of those together."""
    now_ns = monotonic_ns()
    total_ns = sum(end - start for start, end in times_ns)
    return [(now_ns - total_ns, now_ns)] if times_ns else []


def _misplaced(name: str, value: object) -> str:
    return (
        f"measure() got {type(value).__name__} as its {name}."
        " Call it as measure(loader, optimizer, model)."
    )


class _Loader(Loop[_T]):
    """Reports its fetches to the observer of its optimizer, which decides what the steps are."""

    def __init__(
        self,
        loader: Iterable[_T] | None,
        optimizers: list[torch.optim.Optimizer],
        model: torch.nn.Module | None,
        first_step: int | None,
        session: Session,
    ) -> None:
        self._optimizers = optimizers
        self._model = model
        self._has_loader = loader is not None
        self._observer: LoopObserver | None = None
        super().__init__(() if loader is None else loader, first_step, session)

    @property
    def step(self) -> int | None:
        observer = self._observer
        step = None if observer is None else observer.rules.latest_step
        return None if observer is None or step is None else step - observer.numbers.correction

    def log(self, /, **values: Any) -> None:
        observer = self._observer
        if observer is not None and values:
            keywords = values if ARGUMENT_NAMES.isdisjoint(values) else loggable(values)
            observer.steps.events.log(observer.rules.latest_step, keywords)

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_observer": None}
        # A new process needs them, but a checkpoint of the loader must not hold the model.
        if multiprocessing.context.get_spawning_popen() is None:
            state.update(_optimizers=[], _model=None)
        return state

    def _start(self, began_ns: int | None = None, **known: Any) -> bool:
        from trainer_hooks._torch.observers import observe
        from trainer_hooks._torch.rank_waits import known_rank

        loads_ns = _early_loads.take()
        if loads_ns and not is_measuring():
            # The job starts earlier by the time of the loads, and by nothing that came between.
            loads_ns = _moved_up_to_now(loads_ns)
            began_ns = loads_ns[0][0]
        if not super()._start(began_ns=began_ns, **known_rank()):
            return False
        for start_ns, end_ns in loads_ns:
            measurement.record_at(start_ns, Event.START_CHECKPOINT_RESTORE)
            measurement.record_at(end_ns, Event.END_CHECKPOINT_RESTORE)
        self._observer = observe(self._optimizers, self._model, self._first_step, self._has_loader)
        if loads_ns and self._observer is not None:
            self._observer.numbers.checkpoint_loaded()
        self._first_step = None
        return True

    def _listener(self) -> FetchListener | None:
        if not self._has_loader:
            raise TypeError("measure() was given no loader, so there is nothing to iterate over.")
        if self._observer is not None:
            self._observer.attach()
        return self._observer

    def _block_ended(self, error: BaseException | None) -> None:
        if self._observer is not None:
            if error is not None:
                self._observer.attempt_ending(failed=True)
            self._observer.attempt_ending(failed=False)
            self._observer.steps.close(error)
