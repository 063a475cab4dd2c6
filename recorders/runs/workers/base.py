"""What every kind of workers offers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from recorders.errors import RecordersError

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


class Workers(Protocol):
    """Other processes, which call functions that can be pickled. They start at their first use."""

    @property
    def is_remote(self) -> bool:
        """Whether they may be on other hosts."""

    def is_worthwhile(self, seconds: float, done: int, left: int) -> bool:
        """Return whether to hand over the items left, now that those done here took that long."""

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        """Yield the index of each item with the function's result, in any order.

        An item whose worker died may be left out, and the caller then does it itself.
        """

    def close(self) -> None:
        """Drop the work that is left, and let go of the processes."""
