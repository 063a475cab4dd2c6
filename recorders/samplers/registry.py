"""Finds the samplers that `sampler_type` names, and builds them from `sampler_spec`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

from recorders.config.recorder_names import BUILT_IN_SAMPLERS
from recorders.config.schema import Config
from recorders.job.model import Job
from recorders.registry import Registry
from recorders.samplers.base import Sampler

_Class = TypeVar("_Class", bound=type[Sampler])
#: NVIDIA's driver makes the first of these on Linux, and the second under Windows.
_NVIDIA_DEVICES = ("/dev/nvidiactl", "/dev/dxg")

SAMPLERS: Registry[Sampler] = Registry(
    noun="sampler", base=Sampler, built_in=BUILT_IN_SAMPLERS, group="recorders.samplers"
)


def register_sampler(name: str) -> Callable[[_Class], _Class]:
    """Returns a class decorator that makes a `Sampler` selectable in `sampler_type`.

    Args:
        name: The name to select it by.

    Raises:
        ConfigError: The name is malformed or another class has it, or the class is no `Sampler`.
    """
    return SAMPLERS.register(name)


def selected_samplers(config: Config) -> tuple[str, ...]:
    """Returns `sampler_type`, or if that is not set, the built-in samplers that can work here."""
    if config.sampler_type is not None:
        return config.sampler_type
    if any(map(os.path.exists, _NVIDIA_DEVICES)) and SAMPLERS.has_extra("nvidia"):
        return ("host", "nvidia")
    return ("host",)


def create_samplers(config: Config, job: Job) -> dict[str, Sampler]:
    """Builds the samplers that this process runs, by name.

    Every rank checks the options of all of them, so that a mistake stops the whole job.

    Raises:
        ConfigError: As for recorders.
    """
    samplers = SAMPLERS.create(selected_samplers(config), config.sampler_spec)
    for sampler in samplers.values():
        sampler.job = job
    return {
        name: sampler
        for name, sampler in samplers.items()
        if job.local_rank == 0 or not sampler.per_host
    }
