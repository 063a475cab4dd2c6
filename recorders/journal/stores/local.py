"""A run's directory on a local or shared file system."""

from __future__ import annotations

import contextlib
import errno
import os
import time

from recorders.journal.stores.base import Appender, Store, Vanished
from recorders.journal.stores.locations import absolute_path
from recorders.journal.stores.segments import SEGMENT_SUFFIX

#: The umask decides whether the group may write, so that a team can share a directory. Other users
#: never may, whatever the umask.
FILE_MODE = 0o664
DIRECTORY_MODE = 0o775
#: How often a writer checks that its file is still there.
CHECK_SECONDS = 5.0
_LISTING_TRIES = 3
#: How file systems say that they cannot rename or sync.
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)


class Directory:
    """A directory on a local or shared file system."""

    def __init__(self, path: str) -> None:
        self._path = absolute_path(path)

    @property
    def location(self) -> str:
        return os.path.realpath(self._path)

    def files(self, prefix: str = "") -> dict[str, int]:
        for _ in range(_LISTING_TRIES):
            sizes = {}
            is_outdated = False
            for entry in self._entries():
                try:
                    if entry.name.startswith(prefix) and entry.is_file():
                        sizes[entry.name] = entry.stat().st_size
                except FileNotFoundError:
                    is_outdated |= entry.name.endswith(SEGMENT_SUFFIX)
            # A segment goes once another file holds its bytes, which this listing may lack.
            if not is_outdated:
                break
        return sizes

    def versions(self) -> dict[str, str]:
        versions = {}
        for entry in self._entries():
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file():
                    stat = entry.stat()
                    # A copy can keep the size and the modification time, but not the change time.
                    versions[entry.name] = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        return versions

    def modified_times(self) -> dict[str, float]:
        times = {}
        for entry in self._entries():
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file():
                    times[entry.name] = entry.stat().st_mtime
        return times

    def read(self, name: str, offset: int, size: int) -> bytes:
        with open(self._join(name), "rb") as file:
            file.seek(offset)
            return file.read(size)

    def create(self, name: str, data: bytes) -> None:
        # A segment's name gives its length, so readers can tell one that is unfinished. That
        # spares a rename, which a mounted bucket does by copying, if at all.
        if name.endswith(SEGMENT_SUFFIX):
            self._write(name, data)
            return
        draft = f".{name}.{os.urandom(4).hex()}.draft"
        try:
            self._write(draft, data)
            try:
                os.replace(self._join(draft), self._join(name))
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
                self._write(name, data)
        finally:
            with contextlib.suppress(OSError):
                self.delete(draft)

    def delete(self, name: str) -> None:
        os.unlink(self._join(name))

    def appender(self, name: str, *, again: bool = False) -> Appender:
        """Starts a new file. Its writer opens it `again` to carry on with whatever is left."""
        return _FileAppender(self._open(name, 0 if again else os.O_EXCL), self._join(name))

    def replace_empty(self, old: str | None, new: str | None) -> None:
        """Keeps one empty file, whose name is its message. None stands for no file."""
        if old:
            with contextlib.suppress(FileNotFoundError):
                if new:
                    os.rename(self._join(old), self._join(new))
                    return
                self.delete(old)
        if new:
            os.close(self._open(new, 0))

    def _write(self, name: str, data: bytes) -> None:
        with open(self._open(name, os.O_TRUNC), "wb") as file:
            file.write(data)
            file.flush()
            sync(file.fileno())

    def children(self) -> list[Store]:
        return [Directory(path) for path in sorted(e.path for e in self._entries() if e.is_dir())]

    def _join(self, name: str) -> str:
        return os.path.join(self._path, name)

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self._path) as entries:
                return [entry for entry in entries if not _is_looping_link(entry)]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _open(self, name: str, flag: int) -> int:
        make_directories(self._path)
        flags = os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC | os.O_NOFOLLOW | flag
        return os.open(self._join(name), flags, FILE_MODE)


def make_directories(path: str) -> None:
    """Makes a directory and its parents, none of them writable by all. Raises OSError."""
    # `os.makedirs` gives its mode to the last level only.
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        if parent and parent != path:
            make_directories(parent)
        os.makedirs(path, DIRECTORY_MODE, exist_ok=True)


def sync(descriptor: int) -> None:
    """Syncs a file. Until then, a network file system hides both the data and a lack of room."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


class _FileAppender:
    """Appends to an open file, and syncs every write."""

    def __init__(self, descriptor: int, path: str) -> None:
        self._descriptor = descriptor
        self._path = path
        status = os.fstat(descriptor)
        self._size = status.st_size
        #: Some file systems give every file a count of zero.
        self._counts_links = status.st_nlink > 0
        self._checked = time.monotonic()

    def append(self, data: bytes) -> None:
        # Not at every write: on a cluster file system, looking up a name costs more than writing.
        if not data or time.monotonic() - self._checked > CHECK_SECONDS:
            self._checked = time.monotonic()
            self._check()
        done = 0
        try:
            while done < len(data):
                done += os.pwrite(self._descriptor, memoryview(data)[done:], self._size + done)
            sync(self._descriptor)
            # `recorders compact` replaces the file of a process that it has taken for dead.
            if self._counts_links and not os.fstat(self._descriptor).st_nlink:
                raise Vanished(f"{self._path} was deleted or replaced")
        except OSError:
            self._checked -= CHECK_SECONDS
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
            raise
        self._size += done

    def _check(self) -> None:
        try:
            size = os.stat(self._path).st_size
        except OSError as error:
            # After any other error the file is likely to be there, and the write will tell.
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                raise Vanished(f"{self._path} was deleted") from None
            return
        if size < self._size:
            raise Vanished(f"{self._path} was replaced or cut")

    def flush(self, deadline: float) -> None:
        """Does nothing, since every write is synced."""

    def close(self, deadline: float) -> None:
        os.close(self._descriptor)


def _is_looping_link(entry: os.DirEntry[str]) -> bool:
    """Says whether a link leads back to itself. Like a dangling one, it is no file or directory."""
    try:
        # This makes a system call only for a link.
        entry.is_dir()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False
