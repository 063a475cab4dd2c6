"""Measures a plain PyTorch loop: `loader = measure(loader, optimizer, model)`."""

from __future__ import annotations

import atexit
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from recorders import ConfigError, Event, measurement
from trainer_hooks._common.loop_exit import loop_code
from trainer_hooks._common.session import Session, guarded
from trainer_hooks._common.steps import Steps
from trainer_hooks.loop import Loop

if TYPE_CHECKING:
    import torch

    from trainer_hooks._torch.sections import Sections

__all__ = ["measure"]

_T = TypeVar("_T")
_log = logging.getLogger("recorders")


def measure(
    loader: Iterable[_T],
    optimizer: torch.optim.Optimizer,
    model: torch.nn.Module | None = None,
    *,
    first_step: int | None = None,
    config: Any = None,
    **keys: Any,
) -> Loop[_T]:
    """Returns the loader to iterate over. The optimizer and the model are used as before.

    A step runs from its first batch to `optimizer.step()`. With a model, it has the sections
    `forward` and `backward`, and under DDP `sync`. Steps are numbered from `first_step`. Without
    it they go on from the optimizer's own count, which Adam and its kin keep and SGD does not.

    `config` and `keys` go to `measurement.initialize`, unless a measurement is running already.
    Raises `ConfigError` if they cannot be used.
    """
    import torch

    # Accelerate's wrapper passes `step` on, but not the hooks.
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(_misplaced("optimizer", optimizer))
    if not isinstance(model, torch.nn.Module | None):
        raise ConfigError(_misplaced("model", model))
    return _Loader(loader, optimizer, model, first_step, Session(config, **keys))


def _misplaced(name: str, value: object) -> str:
    return (
        f"measure() got {type(value).__name__} as its {name}."
        " Call it as measure(loader, optimizer, model)."
    )


class _Loader(Loop[_T]):
    def __init__(
        self,
        loader: Iterable[_T],
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module | None,
        first_step: int | None,
        session: Session,
    ) -> None:
        self._optimizer = optimizer
        self._model = model
        super().__init__(loader, first_step, session)

    def _start(self, **known: Any) -> bool:
        from trainer_hooks._torch.sections import known_rank

        if not super()._start(**known_rank()):
            return False
        if self._optimizer not in _watches:
            _watches[self._optimizer] = _Watch(self._optimizer)
        return True

    def _measured(self) -> Iterator[_T]:
        watch = _watches[self._optimizer]
        self._steps = watch.attach(self._optimizer, self._model, self._first_step)
        self._first_step = None
        code = loop_code()
        try:
            yield from self._iterable if self._steps is None else self._fetch(self._steps)
        except GeneratorExit:
            self._abandoned(code)
            raise
        watch.detach()

    def _left(self) -> None:
        if watch := _watches.get(self._optimizer):
            watch.leave()


class _Watch:
    """Follows one optimizer for as long as it lives, through all the loaders that feed it."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._steps: Steps | None = None
        self._sections: Sections | None = None
        self._measurement: object = None
        #: True once the user has numbered the steps, perhaps not as the optimizer does.
        self._numbered = False
        self._first_of_epoch = 0
        self._listen(optimizer)

    @guarded
    def _listen(self, optimizer: torch.optim.Optimizer) -> None:
        import torch

        disable: Callable[..., Callable[[], None]] = torch.compiler.disable
        uncompiled = disable(self._stepped)
        is_compiling = torch.compiler.is_compiling

        def stepped(*_: object) -> None:
            (uncompiled if is_compiling() else self._stepped)()

        optimizer.register_step_post_hook(stepped)
        optimizer.register_state_dict_pre_hook(self._settle)
        optimizer.register_load_state_dict_pre_hook(self._loading)
        optimizer.register_load_state_dict_post_hook(self._loaded)

    @guarded
    def attach(
        self, optimizer: torch.optim.Optimizer, model: torch.nn.Module | None, first: int | None
    ) -> Steps:
        """Called at the start of each epoch, when the model is on its device and restored."""
        from trainer_hooks._torch.sections import ddp_of, known_rank, steps_on

        new = self._steps is None
        if self._steps is None or self._measurement is not measurement.current():
            self._measurement = measurement.current()
            self._drop_sections()
            tensors = [p for group in optimizer.param_groups for p in group["params"]]
            tensors += model.parameters() if model is not None else ()
            number = self._steps.number if self._steps else 1
            self._steps = steps_on((tensor.device for tensor in tensors), number)
            # Registered after the measurement's own shutdown, so it runs before it.
            atexit.unregister(_settle_all)
            atexit.register(_settle_all)
        steps = self._steps
        if first is not None:
            steps.renumber(first)
            self._numbered = True
        elif new:
            self._count_from(optimizer)
        self._first_of_epoch = steps.number
        if self._sections is not None and self._sections.model is model:
            self._sections.attach()
            return steps
        self._drop_sections()
        # Under FSDP and the like the ranks wait inside forward and backward, where it would pass
        # for their own work.
        if model is not None and (ddp_of(model) is not None or not known_rank()):
            self._add_sections(model, steps)
        return steps

    @guarded
    def _add_sections(self, model: torch.nn.Module, steps: Steps) -> None:
        import torch

        from trainer_hooks._torch.sections import Sections

        if not isinstance(model, torch.jit.ScriptModule):  # It takes no hooks.
            self._sections = Sections(model, steps)

    def leave(self) -> None:
        """The loop was left part-way through an epoch."""
        steps = self._steps
        if steps is not None and steps.open and steps.number > self._first_of_epoch:
            worked = self._sections is not None and self._sections.last_step == steps.number
            if not worked:
                # A `break` at the top of the body. What follows the loop is no part of a step.
                steps.finish()
                steps.number -= 1
        self.detach()

    def detach(self) -> None:
        """Leaves the model as it was, so that it can be exported, unless a step needs it."""
        self._settle()
        if self._sections is not None and self._steps is not None and not self._steps.open:
            self._sections.detach()

    def _drop_sections(self) -> None:
        if self._sections is not None:
            self._sections.detach()
            self._sections = None

    def _stepped(self) -> None:
        steps = self._steps
        if steps is not None and steps.open and self._measurement is measurement.current():
            steps.finish()
            if self._sections is not None:
                self._sections.plan()

    def _settle(self, *_: object) -> None:
        if self._steps is not None and self._measurement is measurement.current():
            self._steps.settle()

    def _loading(self, *_: object) -> None:
        self._settle()
        measurement.record(Event.START_CHECKPOINT_RESTORE)

    def _loaded(self, optimizer: torch.optim.Optimizer) -> None:
        measurement.record(Event.END_CHECKPOINT_RESTORE)
        if self._steps is not None and not self._numbered:
            self._count_from(optimizer)

    @guarded
    def _count_from(self, optimizer: torch.optim.Optimizer) -> None:
        assert self._steps is not None
        holders = [*optimizer.state.values(), *optimizer.param_groups]
        counts = [held["step"] for held in holders if isinstance(held, dict) and "step" in held]
        if counts:
            self._steps.renumber(max(map(int, counts)) + 1)
        elif optimizer.state:
            _log.warning(
                "%s was restored but does not count its steps, so they are numbered from %d and"
                " the report will misjudge which were done again. Pass first_step= to measure().",
                type(optimizer).__name__,
                self._steps.number,
            )


_watches: weakref.WeakKeyDictionary[Any, _Watch] = weakref.WeakKeyDictionary()


def _settle_all() -> None:
    for watch in list(_watches.values()):
        watch.detach()
