"""Chooses the writer: the C extension where it is built and usable, and else the Python one."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import time
import zlib
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from recorders.capture import python_writer

_F = TypeVar("_F", bound=Callable[..., Any])
PURE_PYTHON_VARIABLE = "RECORDERS_PURE_PYTHON"
_EXTENSION = "recorders.capture._c_writer"
#: Only a checkout has these.
_SOURCES = os.path.join(os.path.dirname(__file__), "csrc")


def source_checksum() -> str | None:
    """Returns the C sources' checksum as tools/build_extension.py does, if they are present."""
    if not os.path.isdir(_SOURCES):
        return None
    checksum = 0
    for name in sorted(os.listdir(_SOURCES)):
        if name[0].islower() and name.endswith((".c", ".h")):
            with open(os.path.join(_SOURCES, name), "rb") as file:
                checksum = zlib.crc32(file.read(), checksum)
    return f"crc32:{checksum:08x}"


def load_extension() -> ModuleType:
    """Returns the C writer, or raises ImportError with the reason why it cannot be used."""
    spec = importlib.util.find_spec(_EXTENSION)
    if spec is None:
        raise ImportError("the C writer was not built when recorders was installed")
    # Some free-threaded Pythons would load such a file, and crash.
    if "t" in getattr(sys, "abiflags", "") and str(spec.origin).endswith(".abi3.so"):
        raise ImportError("the C writer was not built for a free-threaded Python")
    module = importlib.import_module(_EXTENSION)
    if source_checksum() not in (None, module.SOURCE_CHECKSUM):
        raise ImportError("the C writer's sources have changed since it was built")
    if not time.monotonic_ns() <= module.monotonic_ns() <= time.monotonic_ns():
        raise ImportError("the C writer's clock is not that of time.monotonic_ns")
    return module


def is_python_forced(environ: Mapping[str, str]) -> bool:
    """Says whether the environment asks for the Python writer."""
    return environ.get(PURE_PYTHON_VARIABLE, "").lower() not in ("", "0", "false", "no", "off")


def _choose() -> tuple[ModuleType | None, str | None]:
    if is_python_forced(os.environ):
        return None, f"{PURE_PYTHON_VARIABLE} is set"
    try:
        return load_extension(), None
    except (ImportError, OSError) as error:
        return None, str(error)


def _like(original: _F, wrapper: Any) -> _F:
    """Gives a C function the name, docstring and signature of the one that it stands for."""
    return cast(_F, functools.update_wrapper(wrapper, original))


def _traced_as(traced: Callable[..., Any], function: _F) -> _F:
    """Has `torch.compile` trace a Python function in place of the function, and returns that."""
    vars(function).update(__script_if_tracing_wrapper=True, __original_fn=traced)
    # Older releases of PyTorch read this name instead, and then look for the traced function's
    # closure on the function itself. A Python function cannot be given another closure.
    if not isinstance(function, FunctionType):
        vars(function).update(_torchdynamo_inline=traced, __closure__=traced.__closure__)
    return function


def _copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the same code as a function with none of the attributes."""
    return FunctionType(function.__code__, function.__globals__)


#: The reason is None while the C writer is in use.
_extension, python_reason = _choose()
record = python_writer.record
record_at = python_writer.record_at
# They pickle by these names, so a host with the other writer can load them.
record.__module__ = record_at.__module__ = __name__
if _extension:
    record = _traced_as(record, _like(record, _extension.wrap_record(record)))
    record_at = _traced_as(record_at, _like(record_at, _extension.wrap_record_at(record_at)))
if TYPE_CHECKING or not _extension:
    Cursor = python_writer.Cursor
    Marker = python_writer.Marker
else:
    Cursor = _extension.Cursor
    Marker = _extension.Marker


def attach(writer: python_writer.Writer | None) -> None:
    """Sends events to that writer's ring, or nowhere."""
    python_writer.attach(writer)
    if _extension:
        # Where a test has replaced the clock, events must agree with the rest of the library.
        is_replaced = not isinstance(time.monotonic_ns, BuiltinFunctionType)
        _extension.attach(writer, _read_present_clock if is_replaced else None)
        if writer and writer.observer is not None:
            expect_observer()


def _read_present_clock() -> int:
    """Looks the clock up each time, since the measurement may outlast its replacement."""
    return time.monotonic_ns()


def expect_observer() -> None:
    """Says that the attached writer has been given an observer. Until then C looks for none."""
    if _extension:
        _extension.expect_observer()


def cached_in(cache: dict[str, Any], *, idle: Callable[[], object]) -> Callable[[_F], _F]:
    """Decorates a function of a name that keeps its results in `cache`, so C looks there first.

    `torch.compile` can enter only a block that it has seen being made. So with no measurement it
    gets the result of `idle`, and a model with sections still compiles and exports as one graph.
    """

    def decorate(function: _F) -> _F:
        # A function of its own, or tracing it would lead back to `traced`.
        untraced = _extension.wrap_cached(function, cache) if _extension else _copy(function)

        def traced(name: str) -> object:
            return idle() if python_writer._writer is None else untraced(name)

        if _extension:
            function = _like(function, _extension.wrap_cached(function, cache))
        return _traced_as(traced, function)

    return decorate
