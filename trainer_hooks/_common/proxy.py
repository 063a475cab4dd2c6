"""Makes a measured loader pass for the original, to any code that checks, copies or rebuilds it."""

from __future__ import annotations

import abc
import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol


class Wrapper(Protocol):
    """The object behind a proxy, which does the measuring."""

    _iterable: Any

    def _with_iterable(self, iterable: Any) -> Any:
        """Returns a wrapper that measures another iterable in the same way."""

    def _reduce_proxy(self) -> tuple[Any, ...]:
        """Returns how the proxy is pickled."""


#: The attributes that the wrapper answers. All others are the original's.
_WRAPPER_NAMES = frozenset({"step", "log"})
_PROXY_NAMES = frozenset(
    {"__iter__", "__next__", "__enter__", "__exit__"}
    | {"__copy__", "__deepcopy__", "__reduce__", "__reduce_ex__"}
)
#: Python looks these up on the class, so a proxy's class has those that the original's has.
_SPECIAL_METHODS = (
    *("__len__", "__length_hint__", "__bool__", "__contains__", "__reversed__", "__call__"),
    *("__getitem__", "__setitem__", "__delitem__", "__add__", "__mul__"),
    *("__eq__", "__ne__", "__repr__", "__str__", "__dir__"),
)
#: Native classes of these modules check their arguments' real types, whatever `__class__` says.
_SAFE_NATIVE_MODULES = frozenset({"builtins", "collections", "itertools"})
_PLAIN_METACLASSES = (type, abc.ABCMeta, type(Protocol))


def _wrapper_of(proxy: object) -> Any:
    return object.__getattribute__(proxy, "_recorders_wrapper")


def unwrap(value: Any) -> Any:
    """Returns the wrapper behind a proxy, or any other value as it is."""
    return _wrapper_of(value) if issubclass(type(value), Proxy) else value


class Proxy:
    """Holds no state of the loader's: every attribute is read from and written to the original."""

    _recorders_has_class = False

    def __init_subclass__(cls) -> None:
        """Keeps the original class from hearing of its new subclass, which it might register."""

    def __getattribute__(self, name: str) -> Any:
        if name in _WRAPPER_NAMES:
            # `log` comes in every step, where a call of `_wrapper_of` would cost microseconds.
            return getattr(object.__getattribute__(self, "_recorders_wrapper"), name)
        if name in _PROXY_NAMES or (name == "__class__" and not type(self)._recorders_has_class):
            return object.__getattribute__(self, name)
        return getattr(_wrapper_of(self)._iterable, name)

    def __getattr__(self, name: str) -> Any:
        # Keeps the original class's own `__getattr__` from being run on the proxy.
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_wrapper_of(self)._iterable, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_wrapper_of(self)._iterable, name)

    def __del__(self) -> None:
        """Keeps the original class's finalizer from closing a loader that is still in use."""

    def __iter__(self) -> Any:
        return iter(_wrapper_of(self))

    def __enter__(self) -> Any:
        wrapper = _wrapper_of(self)
        wrapper.__enter__()
        if hasattr(type(wrapper._iterable), "__enter__"):
            wrapper._iterable.__enter__()
        return self

    def __exit__(self, *exception: Any) -> Any:
        wrapper = _wrapper_of(self)
        try:
            if hasattr(type(wrapper._iterable), "__exit__"):
                return wrapper._iterable.__exit__(*exception)
            return None
        finally:
            wrapper.__exit__(*exception)

    def __copy__(self) -> Any:
        wrapper = _wrapper_of(self)
        return proxy_for(wrapper._with_iterable(copy.copy(wrapper._iterable)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        wrapper = _wrapper_of(self)
        return proxy_for(wrapper._with_iterable(copy.deepcopy(wrapper._iterable, memo)))

    def __reduce__(self) -> Any:
        return _wrapper_of(self)._reduce_proxy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _wrapper_of(self)._reduce_proxy()


def proxy_for(wrapper: Wrapper) -> Any:
    """Returns an object that iterates through the wrapper, and is otherwise its iterable.

    Its class derives from the iterable's where that is harmless, and calling that class builds a
    new loader that is measured too.
    """
    original = type(wrapper._iterable)
    namespace = _namespace(original, weakref.ref(wrapper))
    try:
        bases = (Proxy, original) if _can_subclass(original) else (Proxy,)
        proxy: object = object.__new__(_new_class(original.__name__, bases, namespace))
    except TypeError:  # The class is final or abstract.
        proxy = object.__new__(_new_class(original.__name__, (Proxy,), namespace))
    object.__setattr__(proxy, "_recorders_wrapper", wrapper)
    return proxy


def can_claim_class(kind: type) -> bool:
    """Returns whether `__class__` may name this type without misleading native code."""
    return all(base.__module__ in _SAFE_NATIVE_MODULES for base in _native_bases(kind))


def _new_class(name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    return types.new_class(name, bases, exec_body=lambda body: body.update(namespace))


def _namespace(original: type, wrapper_ref: weakref.ref[Wrapper]) -> dict[str, Any]:
    """Returns the body of a proxy's class. It holds no loader, since classes are freed late."""

    def rebuild(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        iterable = original(*args, **kwargs)
        wrapper = wrapper_ref()
        return iterable if wrapper is None else proxy_for(wrapper._with_iterable(iterable))

    namespace: dict[str, Any] = {
        name: _forwarded(name) for name in _SPECIAL_METHODS if getattr(original, name, None)
    }
    if not any("__call__" in vars(base) for base in original.__mro__):
        del namespace["__call__"]  # That one was the metaclass's.
    if hasattr(original, "__next__"):
        namespace["__next__"] = lambda proxy: _wrapper_of(proxy)._next()
    namespace.update(
        __new__=functools.wraps(original.__init__)(rebuild),  # type: ignore[misc]
        __hash__=_forwarded("__hash__") if original.__hash__ is not None else object.__hash__,
        __module__=original.__module__,
        __qualname__=original.__qualname__,
        __doc__=original.__doc__,
        _recorders_has_class=can_claim_class(original),
    )
    return namespace


def _forwarded(name: str) -> Callable[..., Any]:
    def method(proxy: object, /, *args: Any, **kwargs: Any) -> Any:
        plain = [_wrapper_of(a)._iterable if issubclass(type(a), Proxy) else a for a in args]
        return getattr(_wrapper_of(proxy)._iterable, name)(*plain, **kwargs)

    return method


def _native_bases(kind: type) -> list[type]:
    return [
        base
        for base in kind.__mro__[:-1]
        if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    ]


def _can_subclass(kind: type) -> bool:
    """Returns False if a subclass would need native state, or a metaclass could register it."""
    is_plain = type(kind) in _PLAIN_METACLASSES and not issubclass(kind, Proxy)
    return is_plain and not _native_bases(kind)
