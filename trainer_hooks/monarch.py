"""Names the actor, endpoint and rank of every failure in a Monarch job, on both sides of a call."""

from __future__ import annotations

import copy
import functools
import inspect
import logging
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from recorders import ConfigError, measurement
from trainer_hooks._common.session import Session

__all__ = ["measured", "watched"]

_T = TypeVar("_T")
_log = logging.getLogger("recorders")


def measured(config: Any = None, /, **keys: Any) -> Callable[[type[_T]], type[_T]]:
    """Decorates an actor class, so that all its endpoints, inherited ones too, are marked.

        @measured(run="llama")
        class Trainer(Actor): ...

    Takes the arguments of `measurement.initialize`. A process's first actor starts the
    measurement, with its mesh's name as the role and its rank in that mesh; the others join it.
    Bad configuration fails the actor's `__init__`.
    """
    if isinstance(config, type) and issubclass(config, _monarch().Actor):
        raise ConfigError(f"Write @measured(), with parentheses, above class {config.__name__}.")
    session = Session(config, **keys)

    def decorate(cls: Any) -> Any:
        if not (isinstance(cls, type) and issubclass(cls, _monarch().Actor)):
            raise ConfigError(f"@measured() goes above a subclass of monarch's Actor, not {cls!r}.")
        endpoints = {
            name: member
            for name in dir(cls)
            if isinstance(member := getattr(cls, name, None), _monarch().EndpointProperty)
        }
        for name, member in endpoints.items():
            setattr(cls, name, _marked_endpoint(name, member))
        methods = [member._method for member in endpoints.values()]
        asynchronous = not methods or any(map(inspect.iscoroutinefunction, methods))
        _tie_to_lifetime(cls, session, asynchronous)
        return cls

    return decorate


def watched(mesh: _T) -> _T:
    """Wraps a spawned actor mesh, so that a failed call logs its actor and endpoint, then raises.

    Slices of the result are watched too. It may be passed to other actors.
    """
    if isinstance(mesh, _WatchedMesh):
        return mesh
    if not isinstance(mesh, _monarch().ActorMesh):
        raise ConfigError(
            f"watched() takes what procs.spawn(name, Class) returns, not a {type(mesh).__name__}."
        )
    return cast(_T, _WatchedMesh(mesh))


@functools.cache
def _monarch() -> SimpleNamespace:
    """Returns what this module needs of Monarch, part of which has no public name."""
    homes = {
        "monarch.actor": ("Actor", "ActorError", "context"),
        "monarch._src.actor.actor_mesh": ("ActorEndpoint", "ActorMesh"),
        "monarch._src.actor.endpoint": ("EndpointProperty",),
        "monarch._rust_bindings.monarch_hyperactor.supervision": ("SupervisionError",),
    }
    return SimpleNamespace(
        **{name: getattr(import_module(home), name) for home in homes for name in homes[home]}
    )


def _marked_endpoint(name: str, endpoint: Any) -> Any:
    method = endpoint._method
    if getattr(method, "_recorders_marked", False):  # From a base class that is measured.
        return endpoint
    if getattr(method, "_monarch_concurrent_endpoint_wrapper", False):
        # This method only starts a task. The body is what must be marked.
        body = method.__wrapped__
        has_port = len(inspect.signature(method).parameters) == len(
            inspect.signature(body).parameters
        )
        marked = type(endpoint)(
            _monarch().EndpointProperty(_marked(name, body), endpoint._propagator, has_port)
        )
        marked.__set_name__(None, name)
    else:
        marked = copy.copy(endpoint)  # A base class shares the original.
        marked._method = _marked(name, method)
    return marked


def _marked(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _call(name):
            return method(*args, **kwargs)

    @functools.wraps(method)
    async def run_async(*args: Any, **kwargs: Any) -> Any:
        with _call(name):
            return await method(*args, **kwargs)

    marked = run_async if inspect.iscoroutinefunction(method) else run
    vars(marked)["_recorders_marked"] = True
    return marked


def _call(endpoint: str) -> Any:
    return measurement.call(actor=_monarch().context().actor_instance.name, endpoint=endpoint)


def _tie_to_lifetime(cls: Any, session: Session, asynchronous: bool) -> None:
    """Starts with the actor and ends with it: Monarch's processes exit without `atexit`."""
    initialize = cls.__init__
    cleanup = cls.__cleanup__

    @functools.wraps(initialize)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if not _register_actor(self, session):
            return initialize(self, *args, **kwargs)  # type: ignore[no-any-return]
        try:
            with _call("__init__"):
                initialize(self, *args, **kwargs)
        except BaseException as error:
            _unregister_actor(self, error)
            raise

    def clean_up(self: Any, error: Exception | None) -> None:
        try:
            cleanup(self, error)
        finally:
            _unregister_actor(self, error)

    async def clean_up_async(self: Any, error: Exception | None) -> None:
        try:
            if inspect.isawaitable(result := cleanup(self, error)):
                await result
        finally:
            _unregister_actor(self, error)

    cls.__init__ = init
    # Monarch wants it to be of the same kind as the endpoints.
    cls.__cleanup__ = clean_up_async if asynchronous else clean_up


_lock = threading.Lock()
#: The measured actors that live in this process, by `id`, and the session that they share.
_live_actors: dict[int, Session] = {}


def _register_actor(actor: object, session: Session) -> bool:
    """Starts or joins the measurement. Returns False if a measured subclass has done so."""
    with _lock:
        if id(actor) in _live_actors:
            return False
        instance = _monarch().context().actor_instance
        session = next(iter(_live_actors.values()), session)
        session.start(
            role=instance.name, rank=instance.rank.rank, world_size=instance.rank.extent.nelements
        )
        _live_actors[id(actor)] = session
        return True


def _unregister_actor(actor: object, error: BaseException | None) -> None:
    with _lock:
        session = _live_actors.pop(id(actor), None)
        if session is not None and not _live_actors:
            session.end(error)


class _Proxy:
    def __init__(self, wrapped: Any, actor: str = "", endpoint: str = "") -> None:
        self._wrapped = wrapped
        self._actor = actor
        self._endpoint_name = endpoint

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._wrapped, self._actor, self._endpoint_name)

    def __repr__(self) -> str:
        return repr(self._wrapped)


class _WatchedMesh(_Proxy):
    def __getattr__(self, name: str) -> Any:
        member = getattr(self._wrapped, name)
        if isinstance(member, _monarch().ActorEndpoint):
            return _WatchedEndpoint(member, self._wrapped._mesh_name, name)
        if not inspect.ismethod(member):
            return member

        def method(*args: Any, **kwargs: Any) -> Any:
            result = member(*args, **kwargs)
            return _WatchedMesh(result) if isinstance(result, _monarch().ActorMesh) else result

        return method

    def __len__(self) -> int:
        return len(self._wrapped)


class _WatchedEndpoint(_Proxy):
    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self._wrapped.call, args, kwargs)

    def call_one(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self._wrapped.call_one, args, kwargs)

    def choose(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self._wrapped.choose, args, kwargs)

    def stream(self, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with _logging_failure(self._actor, self._endpoint_name):
            futures = self._wrapped.stream(*args, **kwargs)
        return (_WatchedFuture(future, self._actor, self._endpoint_name) for future in futures)

    def _watch(self, send: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with _logging_failure(self._actor, self._endpoint_name):
            return _WatchedFuture(send(*args, **kwargs), self._actor, self._endpoint_name)


class _WatchedFuture(_Proxy):
    def get(self, timeout: float | None = None) -> Any:
        with _logging_failure(self._actor, self._endpoint_name):
            return self._wrapped.get(timeout)

    result = get

    def __await__(self) -> Generator[Any, Any, Any]:
        with _logging_failure(self._actor, self._endpoint_name):
            return (yield from self._wrapped.__await__())


@contextmanager
def _logging_failure(actor: str, endpoint: str) -> Iterator[None]:
    try:
        yield
    # By default Monarch tells the caller of an actor's death with a KeyboardInterrupt.
    except (_monarch().ActorError, _monarch().SupervisionError, KeyboardInterrupt) as error:
        cause = type(error).__name__
        if isinstance(error, _monarch().ActorError):
            cause += f" from {type(error.exception).__name__}"
        _log.error(
            "A call to actor %s, endpoint %s, ended in %s.",
            # Spelt as in a literal, so that a terminal acts on no escape in them.
            repr(str(actor))[1:-1],
            repr(str(endpoint))[1:-1],
            cause,
        )
        raise
