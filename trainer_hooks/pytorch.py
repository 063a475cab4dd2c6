"""Measures a plain PyTorch loop: `loader = measure(loader, optimizer, model)`."""

from __future__ import annotations

import multiprocessing.context
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from recorders import ConfigError
from trainer_hooks._common.measured_loop import FetchListener
from trainer_hooks._common.proxy import proxy_for, unwrap
from trainer_hooks._common.session import Session
from trainer_hooks.loop import Loop

if TYPE_CHECKING:
    import torch

    from trainer_hooks._torch.loop_observer import LoopObserver

__all__ = ["measure"]

_T = TypeVar("_T")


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
        first_step: The number of the first step. By default steps go on from the optimizer's own
            count, which Adam and similar optimizers keep and SGD does not.
        config: Goes to `measurement.initialize`, unless a measurement is running already.
        **keys: Go there too.

    Returns:
        The loader to iterate over. It passes for the original, and has `step` and `log` as well.

    Raises:
        ConfigError: The arguments cannot be used.
    """
    import torch

    given = optimizer if isinstance(optimizer, list | tuple) and optimizer else [optimizer]
    optimizers = [_innermost(each) for each in given]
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


def _innermost(optimizer: object) -> torch.optim.Optimizer:
    """Returns the optimizer inside wrappers, such as Accelerate's, that do not pass hooks on."""
    import torch

    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(_misplaced("optimizer", optimizer))
    return optimizer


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
        return None if self._observer is None else self._observer.latest_step

    def log(self, /, **values: Any) -> None:
        observer = self._observer
        if observer is not None:
            observer.steps.log(observer.latest_step, values)

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_observer": None}
        # A new process needs them, but a checkpoint of the loader must not hold the model.
        if multiprocessing.context.get_spawning_popen() is None:
            state.update(_optimizers=[], _model=None)
        return state

    def _start(self, **known: Any) -> bool:
        from trainer_hooks._torch.loop_observer import observe
        from trainer_hooks._torch.rank_waits import known_rank

        if not super()._start(**known_rank()):
            return False
        self._observer = observe(self._optimizers, self._model, self._first_step, self._has_loader)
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
