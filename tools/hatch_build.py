"""Hatchling's build hook. It adds the C writer if that compiles, and else leaves a pure wheel."""

from __future__ import annotations

import runpy
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

extension = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("build_extension.py"))))


class ExtensionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        try:
            if version == "editable":
                extension.build_in_place()
                return
            built = extension.build(Path(self._scratch.name))
        except extension.BuildError as error:
            self.app.display_warning(extension.explain(error))
            return
        build_data["force_include"][str(built)] = f"recorders/capture/{built.name}"
        build_data["pure_python"] = False
        if extension.IS_FREE_THREADED:
            build_data["infer_tag"] = True
        else:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["tag"] = f"cp310-abi3-{platform}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
