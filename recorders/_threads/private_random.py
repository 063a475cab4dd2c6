"""Keeps vendors' SDKs from drawing on the global `random` while they work for us.

Most SDKs take their retry jitter, and some their ids, from `random`. On one of our threads that
would shift a seeded run, and only on the day a server is busy. Saving and restoring the state would
race with the trainer, so the SDK's own references to `random` are replaced instead, by stand-ins
that choose a generator by thread. The `random` module and the user's modules are left as they are,
and on the user's threads an SDK draws exactly what it drew before.

An `import random` inside a function is out of reach, and so is NumPy's generator. No call that we
make uses either, which the tests of each backend and store check under failures.
"""

from __future__ import annotations

import contextlib
import random
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from recorders._threads.background import THREAD_PREFIX

#: The SDKs of the built-in recorders and stores, and what they send requests and retry with.
_packages = {
    *("aiobotocore", "boto3", "botocore", "fsspec", "gcsfs", "s3fs"),
    *("google", "grpc", "opentelemetry", "prometheus_client"),
    *("databricks", "mlflow", "sentry_sdk", "tensorboard", "wandb"),
    *("aiohttp", "backoff", "httpx", "requests", "tenacity", "urllib3"),
}
#: It has no state, so threads and forked children can share it.
_PRIVATE = random.SystemRandom()
_GLOBAL = random.getstate.__self__  # type: ignore[attr-defined]
#: Our threads block these among others, and pass that on to the threads that an SDK starts.
_INHERITED_MARK = {signal.SIGTERM, signal.SIGURG, signal.SIGVTALRM, signal.SIGWINCH}

_checked_modules: set[str] = set()
_local = threading.local()


def isolate_sdk_random(*packages: str) -> None:
    """Gives SDKs a private generator on our threads, whether they are imported yet or not.

    Call it before using an SDK. Calling it again costs little.

    Args:
        packages: Top-level packages to cover besides those of the built-in recorders and stores.
    """
    _packages.update(packages)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    for name, module in sys.modules.copy().items():
        if name not in _checked_modules and _is_covered(name):
            _redirect(module)
            # Another thread may be half way through importing it.
            if not getattr(_namespace(module).get("__spec__"), "_initializing", False):
                _checked_modules.add(name)


def _is_covered(module_name: str) -> bool:
    return module_name.partition(".")[0] in _packages


def _works_for_us() -> bool:
    """Says whether this thread is ours, or was started from one of ours."""
    if not hasattr(_local, "works_for_us"):
        thread = threading.current_thread()
        _local.works_for_us = thread.name.startswith(THREAD_PREFIX) or (
            thread is not threading.main_thread()
            and _INHERITED_MARK.issubset(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        )
    return bool(_local.works_for_us)


class _Function:
    """Stands in for a function of `random`."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(_PRIVATE if _works_for_us() else random, self.__name__)(*args, **kwargs)


class _Module:
    """Stands in for the module `random`."""

    def __getattr__(self, name: str) -> Any:
        return _stand_in(getattr(random, name))


_MODULE = _Module()


def _stand_in(value: object) -> Any:
    """Returns what replaces a reference to the global generator. Any other value stays."""
    if value is random:
        return _MODULE
    # By its exact type, since `isinstance` would make a lazy proxy load what it stands for.
    if type(value) in (MethodType, BuiltinMethodType):
        method: Any = value
        if method.__self__ is _GLOBAL and method.__name__ not in ("getstate", "setstate"):
            return _Function(method.__name__)
    return value


def _namespace(module: object) -> dict[str, Any]:
    """Returns a module's globals, without making a lazy module load."""
    try:
        namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace


def _redirect(module: object) -> None:
    """Replaces the global generator in a module's globals, class attributes and defaults."""
    namespace = _namespace(module)
    if not _redirect_values(namespace, namespace.__setitem__):
        return
    for value in list(namespace.values()):
        members = [value]
        if issubclass(type(value), type) and value.__module__ == namespace.get("__name__"):
            with contextlib.suppress(AttributeError, TypeError):
                _redirect_values(vars(value), partial(setattr, value))
            members = list(vars(value).values())
        for member in members:
            if type(member) in (staticmethod, classmethod):
                member = member.__func__
            if type(member) is FunctionType and member.__globals__ is namespace:
                _redirect_defaults(member)


def _redirect_values(values: Mapping[str, Any], assign: Callable[[str, Any], object]) -> bool:
    """Replaces the references among the values, and says whether there were any."""
    found = False
    for name, value in list(values.items()):
        stand_in = _stand_in(value)
        if stand_in is not value:
            assign(name, stand_in)
        found = found or type(stand_in) in (_Module, _Function)
    return found


def _redirect_defaults(function: FunctionType) -> None:
    """Covers the likes of botocore's `def __init__(self, random=random.random)`."""
    if function.__defaults__:
        function.__defaults__ = tuple(map(_stand_in, function.__defaults__))
    if function.__kwdefaults__:
        _redirect_values(function.__kwdefaults__, function.__kwdefaults__.__setitem__)


class _Loader:
    """Loads a module with its own loader, and then redirects it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        # The module is to keep no trace of this class.
        if module.__spec__ and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = self._loader
            module.__loader__ = self._loader
        self._loader.exec_module(module)
        _redirect(module)


class _Finder:
    """Sees the modules of an SDK that are imported later, as some are only at its first failure."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other finders that wrap loaders may ask the whole list again.
        if not _is_covered(name) or getattr(_local, "finding", None) == name:
            return None
        _local.finding = name
        try:
            for finder in list(sys.meta_path):
                find_spec = getattr(finder, "find_spec", None)
                spec: ModuleSpec | None = find_spec(name, path, target) if find_spec else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                    return spec
        finally:
            _local.finding = None
        return None


_FINDER = _Finder()
