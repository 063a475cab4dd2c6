"""Chooses the writer: the C extension where it is built and usable, and else the Python one."""

from __future__ import annotations

import importlib.util
import os
import sys
import time
import zlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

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


#: The reason is None while the C writer is in use.
_extension, python_reason = _choose()
if TYPE_CHECKING:
    _chosen = python_writer
    from recorders.capture.python_writer import Cursor as Cursor
    from recorders.capture.python_writer import Marker as Marker
else:
    _chosen = _extension or python_writer
    Cursor = _chosen.Cursor
    Marker = _chosen.Marker
attach = _chosen.attach
record = _chosen.record
record_at = _chosen.record_at
# They pickle by these names, so a host with the other writer can load them.
record.__module__ = record_at.__module__ = __name__


def speed_up_blocks(
    phases: dict[str, Any], phase: _F, sections: dict[str, Any], section: _F
) -> tuple[_F, _F]:
    """Returns `phase` and `section`, or C functions that call them only if the caches miss."""
    if _extension is None:
        return phase, section
    _extension.use_blocks(phases, phase, sections, section)
    _extension.phase.__module__ = _extension.section.__module__ = phase.__module__
    return _extension.phase, _extension.section
