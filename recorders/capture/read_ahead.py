"""Modules that are imported late, and must load even if no file can be opened by then."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import CodeType
from typing import Any


class ReadAhead:
    """Holds the code of some modules. Reading it is quick, and running it is what takes time."""

    def __init__(self, *names: str) -> None:
        """Takes the modules' names, each after those that it imports."""
        specs: list[Any] = [importlib.util.find_spec(name) for name in names]
        self._modules = [(spec, _code_of(spec)) for spec in specs]

    def ensure_imported(self) -> None:
        """Imports them as usual, or else from the code that was read."""
        for spec, code in self._modules:
            try:
                importlib.import_module(spec.name)
            except (ImportError, OSError):
                if code is None:
                    raise
                module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
                exec(code, vars(module))
                package, _, name = spec.name.rpartition(".")
                setattr(sys.modules[package], name, module)


def _code_of(spec: Any) -> CodeType | None:
    """Returns None if the loader gives no code, as those of bundlers and import hooks need not."""
    get_code = getattr(spec.loader, "get_code", None)
    return get_code(spec.name) if get_code else None
