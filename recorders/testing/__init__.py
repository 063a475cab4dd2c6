"""Tools for testing training code, recorders and samplers. Each is imported when first used."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recorders.testing.capturing import CapturingRecorder
    from recorders.testing.cloud_monitoring import CloudMonitoringEmulator
    from recorders.testing.conformance import RecorderConformance
    from recorders.testing.sampler_conformance import SamplerConformance

__all__ = [
    "CapturingRecorder",
    "CloudMonitoringEmulator",
    "RecorderConformance",
    "SamplerConformance",
]

_MODULES = {
    "CapturingRecorder": "capturing",
    "CloudMonitoringEmulator": "cloud_monitoring",  # Needs the extra `gcp`.
    "RecorderConformance": "conformance",  # Needs pytest.
    "SamplerConformance": "sampler_conformance",  # Needs pytest.
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
