"""What a sampler is, and what it returns."""

from __future__ import annotations

import abc
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from recorders.errors import RecordersError
from recorders.job.model import Job

#: How many different readings one sampler may give. One sample must fit a note of the ring.
MAX_READINGS = 128
_MAX_CHARACTERS = 100
_NAME = r"[A-Za-z][A-Za-z0-9_]*"
_MAX_VALUE = 1e30


@dataclass(frozen=True, slots=True)
class Reading:
    """One number that a sampler has just read.

    Args:
        name: What was measured, with its unit, such as `fan_rpm`. A name that ends in `_ratio`
            is a share of the time since the previous sample.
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

    def next_sample_seconds(self, usual_seconds: float) -> float:
        """Returns how long to wait after a sample. It may shorten the wait, but not lengthen it."""
        return usual_seconds

    def prepare_for_doctor(self) -> None:  # noqa: B027
        """Is called before `recorders doctor` tries the sampler, with no job around it."""

    def close(self) -> None:  # noqa: B027
        """Releases what `sample` opened. It runs once, on the same thread."""


def checked(reading: object) -> Reading:
    """Returns what a sampler gave, with its value as a float and its device as text.

    Raises:
        RecordersError: It cannot be stored. The message says why.
    """
    if not isinstance(reading, Reading):
        raise RecordersError(
            f"It gave a {type(reading).__name__}. Yield recorders.Reading(name, value) instead."
        )
    name = reading.name
    if not isinstance(name, str) or not re.fullmatch(_NAME, name) or len(name) > _MAX_CHARACTERS:
        raise RecordersError(
            f"{str(name)[:_MAX_CHARACTERS]!r} cannot be a reading's name. Use up to "
            f"{_MAX_CHARACTERS} letters, digits and _, beginning with a letter."
        )
    try:
        value = float(reading.value)
    except (TypeError, ValueError, OverflowError):
        value = float("nan")
    if not abs(value) < _MAX_VALUE:
        raise RecordersError(
            f"The reading {name} is not a finite number. Leave a reading out when it has no value."
        )
    if reading.device is None:
        return Reading(name, value)
    device = str(reading.device).encode(errors="replace")[-_MAX_CHARACTERS:]
    return Reading(name, value, device.decode(errors="ignore"))
