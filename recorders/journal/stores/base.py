"""What every store of a run's files offers."""

from __future__ import annotations

from typing import Protocol


class Vanished(OSError):
    """The file was deleted, replaced or cut under its writer, which should start it again."""


class Appender(Protocol):
    """The one writer of a file. Its methods may block, and raise OSError."""

    def append(self, data: bytes) -> None:
        """Adds all of the data, so that it outlives the process, or none of it.

        With no data, it only checks that the file is still there.
        """

    def flush(self, deadline: float) -> None:
        """Publishes what was appended, waiting until `time.monotonic()` reaches the deadline."""

    def close(self, deadline: float) -> None:
        """Publishes what is left, trying until `time.monotonic()` reaches the deadline."""


class Store(Protocol):
    """A run's directory. Making one does no I/O; its methods may block, and raise OSError."""

    @property
    def location(self) -> str:
        """The same string for every spelling of this directory."""

    def files(self, prefix: str = "") -> dict[str, int]:
        """Returns the files' sizes by name, or nothing if the directory does not exist."""

    def versions(self) -> dict[str, str]:
        """Returns, by name, a text for each stored file that changes whenever the file does."""

    def modified_times(self) -> dict[str, float]:
        """Returns when each stored file was last written, in epoch seconds, where that is known."""

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Returns up to `size` bytes, and fewer only at the end of the file."""

    def create(self, name: str, data: bytes) -> None:
        """Writes a whole file, which appears at once or not at all."""

    def delete(self, name: str) -> None:
        """Removes a file."""

    def children(self) -> list[Store]:
        """Returns the directories inside this one."""
