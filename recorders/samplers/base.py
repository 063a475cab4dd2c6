"""What a sampler is, and what it returns."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from recorders.job.model import Job


@dataclass(frozen=True, slots=True)
class Reading:
    """One number that a sampler has just read.

    Args:
        name: What was measured, with its unit, such as `fan_rpm`.
        value: A finite number.
        device: What it was measured on, if the host can have several.
    """

    name: str
    value: float
    device: str | None = None


class Sampler(abc.ABC):
    """Reads something about the host or its devices, again and again.

    The constructor's keyword arguments are the sampler's options, converted by their annotations.
    It only validates them: it runs inside `initialize()`, so it must not open a device.
    """

    #: Set to True if every rank of a host would read the same. Only one of them then runs it.
    per_host: ClassVar[bool] = False
    #: The process that the sampler runs in. It is set before the first call of `sample`.
    job: Job = Job(run="")

    @abc.abstractmethod
    def sample(self) -> Iterable[Reading]:
        """Returns the present readings.

        It runs on this sampler's own thread, every `sample_seconds`, and may block or raise. What
        a generator has yielded is kept even if it then blocks or raises.
        """

    def close(self) -> None:  # noqa: B027
        """Releases what `sample` opened. It runs once, on the same thread."""
