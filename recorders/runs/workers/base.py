"""What every kind of workers offers."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from recorders.errors import RecordersError
from recorders.samplers.kernel_files import read_number

Item = TypeVar("Item")
Result = TypeVar("Result")


class ClusterError(RecordersError):
    """The cluster cannot do the work, whichever run is read."""


def unseen_directory_error(location: str, node: str) -> ClusterError:
    """Return the error for a node that finds nothing where this host has a run."""
    return ClusterError(
        f"The Ray node {node} cannot see {location}. Every node needs the directory at the same "
        "path, or the credentials of its bucket. Mount it there, or leave out --ray."
    )


def work_clock() -> float:
    """Return a time in seconds that stands still while this thread is waiting for a CPU.

    Work that is slow only because the host is busy would not be quicker on more processes.
    """
    waited_ns = read_number("/proc/thread-self/schedstat", column=1) or 0
    return time.monotonic() - waited_ns / 1e9


class Workers(Protocol):
    """Other processes, which call functions that can be pickled. They start at their first use."""

    @property
    def is_remote(self) -> bool:
        """Whether they may be on other hosts."""

    def is_worthwhile(self, seconds: float, done: int, left: int) -> bool:
        """Return whether to hand over what is left, given the `work_clock` time of the rest."""

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        """Yield the index of each item with the function's result, in any order.

        An item whose worker died may be left out, and the caller then does it itself.
        """

    def close(self) -> None:
        """Drop the work that is left, and let go of the processes."""
