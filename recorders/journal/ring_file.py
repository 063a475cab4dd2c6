"""A ring's file in `ring_dir`. Its lock, which the kernel drops at death, shows a live owner."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import stat
import zlib
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from recorders.journal.ring import MAGIC, Layout, Ring

#: The name of every file that we keep in `ring_dir` begins with this.
PREFIX = "recorders-"
RING = ".ring"
#: What lies beside a ring when the journal is written as segments.
SPOOL = ".spool"
STACKS = ".stacks"
#: A file that is being written, to replace the one without this suffix.
DRAFT = ".draft"
PRIVATE_MODE = 0o600

#: A dead process's ring may be replaced by its zlib stream, followed by this.
_COMPRESSED_MAGIC = b"RECRINGZ"
_MAX_RING_BYTES = 4 << 30
_WRITE_BYTES = 1 << 16
_OPEN_FLAGS = os.O_CLOEXEC | os.O_NOFOLLOW


class RingFile:
    """The owner's side of a ring on tmpfs."""

    def __init__(self, path: str, claim: Callable[[int], Layout]) -> None:
        """Creates, locks and maps the file.

        Args:
            path: Where the file is to be.
            claim: Takes the descriptor of the empty, locked file, and returns its layout.

        Raises:
            OSError: The directory is missing or full, or cannot lock or map.
        """
        self.path = path
        self._lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | _OPEN_FLAGS, PRIVATE_MODE)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self.ring = Ring(_fill_and_map(path, claim(self._lock)))
        except BaseException:
            self.release(remove=True)
            raise

    def release(self, *, remove: bool) -> None:
        """Drops the lock. Unless the file is removed, readers then recover what it holds."""
        if remove:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
        lock = self._lock
        self._lock = -1
        if lock >= 0:
            os.close(lock)


def _fill_and_map(path: str, layout: Layout) -> mmap.mmap:
    # The mapping has a descriptor of its own, or a forked child's copy of it would hold the lock.
    with open(os.open(path, os.O_RDWR | _OPEN_FLAGS), "r+b") as file:
        # Writing, unlike touching a mapping, fails cleanly when tmpfs is full.
        for offset in range(0, layout.zeros, _WRITE_BYTES):
            file.write(bytes(min(_WRITE_BYTES, layout.zeros - offset)))
        file.write(layout.end)
        file.flush()
        buffer = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
    # So that no `record` meets a page fault.
    pages = slice(0, layout.zeros, mmap.PAGESIZE)
    buffer[pages] = buffer[pages]
    return buffer


def beside(ring_path: str, suffix: str) -> str:
    """Returns the path of a file that belongs to a ring."""
    return ring_path.removesuffix(RING) + suffix


def remove(ring_path: str) -> None:
    """Deletes a ring and the files that belong to it."""
    for suffix in (SPOOL, SPOOL + DRAFT, STACKS, RING):
        with contextlib.suppress(OSError):
            os.unlink(beside(ring_path, suffix))


def open_private(path: str) -> BinaryIO:
    """Opens a file that only this user can write, since anyone can put a file in tmpfs.

    Raises FileNotFoundError for any other.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | _OPEN_FLAGS)
    except OSError as error:
        raise FileNotFoundError(path) from error
    info = os.fstat(descriptor)
    others_can_write = info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if info.st_uid != os.geteuid() or not stat.S_ISREG(info.st_mode) or others_can_write:
        os.close(descriptor)
        raise FileNotFoundError(path)
    return open(descriptor, "rb")


class OpenedRing(NamedTuple):
    """What a reader finds in a ring's file."""

    #: None if the file holds no ring: its owner is still making it, or died while it did.
    ring: Ring | None
    #: Whether its owner holds the lock.
    live: bool
    modified_ns: int


def open_ring(path: str) -> OpenedRing:
    """Opens any of this user's rings for reading. Raises OSError."""
    with open_private(path) as file:
        live = _is_locked(file)
        modified_ns = os.fstat(file.fileno()).st_mtime_ns
        try:
            return OpenedRing(ring=_read_ring(file), live=live, modified_ns=modified_ns)
        except (ValueError, zlib.error):
            return OpenedRing(ring=None, live=live, modified_ns=modified_ns)


def _is_locked(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _final_magic(file: BinaryIO) -> bytes:
    size = os.fstat(file.fileno()).st_size
    if size > _MAX_RING_BYTES:
        return b""
    return os.pread(file.fileno(), len(MAGIC), max(0, size - len(MAGIC)))


def _read_ring(file: BinaryIO) -> Ring | None:
    # Until its magic is written a file may still shrink, which under a mapping would be SIGBUS.
    magic = _final_magic(file)
    if magic == MAGIC:
        return Ring(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if magic == _COMPRESSED_MAGIC:
        return Ring(bytearray(zlib.decompressobj().decompress(file.read(), _MAX_RING_BYTES)))
    return None


def compress_if_dead(path: str) -> bool:
    """Shrinks a dead process's ring to what its journal lacks, usually a few kilobytes.

    It loses nothing and does not touch the run's directory, which may be slow or out of sight.
    Returns whether the ring is now smaller. Raises OSError.
    """
    with open_private(path) as file:
        if _is_locked(file) or _final_magic(file) != MAGIC:
            return False
        info = os.fstat(file.fileno())
        try:
            ring = Ring(bytearray(file.read()))
        except ValueError:
            return False
    data = zlib.compress(ring.without_saved_records(), level=1) + _COMPRESSED_MAGIC
    # Ranks that start together may all do this, and write the same bytes.
    draft = f"{path}.{os.urandom(4).hex()}{DRAFT}"
    try:
        write_private(draft, data)
        os.utime(draft, ns=(info.st_atime_ns, info.st_mtime_ns))
        # A reader may have recovered and removed it meanwhile.
        if os.path.exists(path):
            os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
    return True


def write_private(path: str, data: bytes) -> None:
    """Creates a file that only this user can read. Raises OSError."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _OPEN_FLAGS
    with open(os.open(path, flags, PRIVATE_MODE), "wb") as file:
        file.write(data)
