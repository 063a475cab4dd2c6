"""Keeps the import paths of earlier releases working after their modules have moved."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

#: The present path of each module that a released program may import by its old one.
MOVED_MODULES = {
    "recorders.analysis.summary": "recorders.summary",
    "recorders.log": "recorders.backends.log",
    "recorders.mlflow": "recorders.backends.mlflow",
    "recorders.otel": "recorders.backends.otel",
    "recorders.prometheus": "recorders.backends.prometheus",
    "recorders.tensorboard": "recorders.backends.tensorboard",
    "recorders.wandb": "recorders.backends.wandb",
    "recorders.webhook": "recorders.backends.webhook",
}


class _MovedModuleImporter:
    """Answers an import of an old path with the module itself, so both paths give one object."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in MOVED_MODULES:
            return None
        # Subclassing importlib.abc.Loader would satisfy mypy, but that module is slow to import.
        return ModuleSpec(fullname, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python to make a placeholder, which `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED_MODULES[module.__name__])


def install() -> None:
    """Adds the importer last, so that it is asked only for modules that nothing else finds."""
    sys.meta_path.append(_MovedModuleImporter())
