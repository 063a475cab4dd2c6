"""Where a run's files live."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Protocol

from recorders.errors import JournalError

#: Others may read a journal, as the umask allows, but never write one.
FILE_MODE, DIRECTORY_MODE = 0o644, 0o755
_CHECK_SECONDS = 5.0


class Vanished(OSError):
    """The file was deleted under its writer, which should start it again."""


class Appender(Protocol):
    """The one writer of a file. Both methods may block, and raise OSError."""

    def append(self, data: bytes) -> None:
        """Adds all of the data, so that it outlives the process, or none of it.

        With no data, only checks that the file is still there.
        """

    def close(self, deadline: float) -> None:
        """Publishes what is left, trying until that `time.monotonic()`."""


class Store(Protocol):
    """A run's directory. Making one does no I/O; its methods may block, and raise OSError."""

    @property
    def location(self) -> str:
        """The same string for every spelling of this directory."""

    def files(self, prefix: str = "") -> dict[str, int]:
        """Sizes by name; empty if the directory does not exist."""

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Up to `size` bytes; fewer only at the end of the file."""

    def create(self, name: str, data: bytes) -> None:
        """Writes a whole file, which appears at once or not at all."""

    def appender(self, name: str) -> Appender:
        """Starts a new file."""

    def children(self) -> list[Store]:
        """The directories inside this one."""

    def local_path(self, name: str) -> str | None:
        """The path of a file here that can be written in place, if this store has such."""


def open_store(location: str | os.PathLike[str]) -> Store:
    """For reading, or for writing whole files."""
    location = os.fspath(location)
    if "://" in location:
        raise JournalError(f"Cannot open {location}: only local directories are supported.")
    return Directory(location)


class Directory:
    """A directory on a local or shared file system."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))

    @property
    def location(self) -> str:
        return os.path.realpath(self._path)

    def files(self, prefix: str = "") -> dict[str, int]:
        sizes = {}
        for entry in self._entries():
            with contextlib.suppress(FileNotFoundError):
                if entry.name.startswith(prefix) and entry.is_file():
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def read(self, name: str, offset: int, size: int) -> bytes:
        with open(self.local_path(name), "rb") as file:
            file.seek(offset)
            return file.read(size)

    def create(self, name: str, data: bytes) -> None:
        draft = f".{name}.{os.urandom(4).hex()}.draft"
        try:
            with open(self._open(draft), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(self.local_path(draft), self.local_path(name))
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(self.local_path(draft))
            raise

    def appender(self, name: str) -> Appender:
        return _File(self._open(name), self.local_path(name))

    def children(self) -> list[Store]:
        return [Directory(path) for path in sorted(e.path for e in self._entries() if e.is_dir())]

    def local_path(self, name: str) -> str:
        return os.path.join(self._path, name)

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self._path) as entries:
                return list(entries)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _open(self, name: str) -> int:
        # `makedirs` gives its mode to the last level only.
        for path in (os.path.dirname(self._path), self._path):
            os.makedirs(path, DIRECTORY_MODE, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
        return os.open(self.local_path(name), flags, FILE_MODE)


class _File:
    def __init__(self, descriptor: int, path: str) -> None:
        self._descriptor, self._path = descriptor, path
        self._size, self._checked = 0, time.monotonic()

    def append(self, data: bytes) -> None:
        # Not at every write: on a cluster file system, looking up a name costs more than writing.
        if not data or time.monotonic() - self._checked > _CHECK_SECONDS:
            self._checked = time.monotonic()
            if not os.path.exists(self._path):
                raise Vanished(f"{self._path} was deleted")
        done = 0
        try:
            while done < len(data):
                done += os.pwrite(self._descriptor, memoryview(data)[done:], self._size + done)
        except OSError:
            self._checked -= _CHECK_SECONDS
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
            raise
        self._size += done
        # Until it is synced, a network file system neither shows it to others nor keeps it when
        # the host is lost. Some file systems cannot sync; the data is written all the same.
        with contextlib.suppress(OSError):
            os.fsync(self._descriptor)

    def close(self, deadline: float) -> None:
        os.close(self._descriptor)
