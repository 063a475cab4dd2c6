"""`phase`, `section` and `call`: blocks that record their start and their end."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable
from time import monotonic_ns
from types import TracebackType
from typing import Any, TypeVar, cast

from recorders._encoding import call_name, clip
from recorders.capture import exceptions, hot_path, ring_writer
from recorders.capture.exception_details import origin
from recorders.events import PHASES, Event

_F = TypeVar("_F", bound=Callable[..., Any])
_CUSTOM = (Event.START_CUSTOM_BADPUT_EVENT, Event.END_CUSTOM_BADPUT_EVENT)
_CACHED_BLOCKS = 1024
_call_ids = itertools.count(1)
_phases: dict[str, Block] = {}
_sections: dict[str, Block] = {}


class Block(contextlib.AbstractContextManager[None]):
    """A context manager that also decorates plain and `async` functions."""

    __slots__ = ()

    def __call__(self, function: _F) -> _F:
        if inspect.iscoroutinefunction(function):

            @functools.wraps(function)
            async def awaited(*args: Any, **kwargs: Any) -> Any:
                with self:
                    return await function(*args, **kwargs)

            return cast(_F, awaited)

        @functools.wraps(function)
        def called(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(_F, called)


class _Span(hot_path.Marker, Block):
    def __init__(self, events: tuple[Event, Event], name: str | None, shown: str) -> None:
        super().__init__(events, name)
        self._shown = shown
        self._is_section = events[0] is Event.START_SECTION

    def __reduce__(self) -> tuple[Any, ...]:
        return section if self._is_section else phase, (self._shown,)

    def raised(self, exception: BaseException) -> None:
        if not isinstance(exception, exceptions.CONTROL_FLOW):
            origin(exception).setdefault("phase", clip(self._shown))


class _IdleBlock(Block):
    """What compiled code enters while nothing is measured."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, exception: object, traceback: object) -> None:
        return None


def _text(name: object) -> str:
    try:
        return str(getattr(name, "name", name))
    except Exception:
        return "unnamed"


def _new_phase(name: str) -> Block:
    if events := PHASES.get(name.lower()):
        return _Span(events, None, name.lower())
    return _Span(_CUSTOM, name, name)


def _new_section(name: str) -> Block:
    return _Span((Event.START_SECTION, Event.END_SECTION), name, name)


def _cached(cache: dict[str, Block], create: Callable[[str], Block], given: object) -> Block:
    name = given if type(given) is str else _text(given)
    block = cache.get(name)
    if block is None:
        if len(cache) >= _CACHED_BLOCKS:
            cache.clear()
        block = cache[name] = create(name)
    return block


@hot_path.cached_in(_phases, idle=_IdleBlock)
def phase(name: str) -> Block:
    """Returns a context manager and decorator that marks time that is not training.

    Args:
        name: A built-in phase, such as `data_loading`. Any other name makes a custom phase.
    """
    return _cached(_phases, _new_phase, name)


@hot_path.cached_in(_sections, idle=_IdleBlock)
def section(name: str) -> Block:
    """Returns a context manager and decorator that times a part of a step. It stays productive.

    Args:
        name: Any name. `sync` means waiting for other ranks.
    """
    return _cached(_sections, _new_section, name)


class _Call(Block):
    __slots__ = ("_actor", "_endpoint", "_name", "_open")

    def __init__(self, actor: str, endpoint: str) -> None:
        self._actor = actor
        self._endpoint = endpoint
        self._name = call_name(actor, endpoint)
        # Concurrent uses have the same name, so it does not matter which of them ends which id.
        self._open: list[int] = []

    def __enter__(self) -> None:
        number = next(_call_ids)
        self._open.append(number)
        self._write(Event.START_CALL, number)

    def __exit__(
        self, kind: object, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if isinstance(exception, Exception) and not isinstance(
                exception, exceptions.CONTROL_FLOW
            ):
                exceptions.call_failed(exception, self._actor, self._endpoint)
        except Exception:
            ring_writer.count("bad_events")
        self._write(Event.END_CALL, self._open.pop() if self._open else 0)

    def _write(self, event: Event, number: int) -> None:
        if writer := ring_writer.current():
            writer.cursor.write(monotonic_ns(), number, writer.tag(event, self._name))


def call(*, actor: str, endpoint: str) -> Block:
    """Returns a context manager and decorator, so that a failure inside names the call.

    Args:
        actor: Who is running, such as a class of workers.
        endpoint: What it is running, such as a method.
    """
    return _Call(_text(actor), _text(endpoint))
