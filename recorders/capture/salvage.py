"""Reads the rings that processes left on this host, and saves those of the dead."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import stat
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from recorders.analysis.timeline import Header
from recorders.capture.ring import Ring, file_prefix
from recorders.capture.uploader import read_spool
from recorders.errors import JournalError
from recorders.journal import format
from recorders.journal.store import Store, open_store
from recorders.journal.writer import write_tail
from recorders.records import FILLER, RECORD, Batch

#: What lies beside a ring when the journal is written as segments.
SPOOL, STACKS = ".spool", ".stacks"
_SWEEP_AFTER_SECONDS = 600
_GIVE_UP_AFTER_SECONDS = 7 * 86400
_MAX_RING_BYTES = 4 << 30


def ring_label(header: Header, location: str) -> bytes:
    return format.encode_header(header) + os.fsencode(location)


@dataclass(frozen=True)
class FoundRing:
    path: str
    ring: Ring
    header: Header
    location: str
    #: Whether its owner holds the lock.
    live: bool

    def read(self, sequence: int) -> Batch:
        """The records from that number on. The owner may be writing meanwhile."""
        ring = self.ring
        first, data = ring.take(sequence, ring.size)
        if self.live:
            # A slot may have been copied while it was written. One that was is whole by now.
            again, copy = ring.take(first, max(1, len(data) // RECORD.size))
            data = copy[: len(data)] if again == first else b""
        else:
            # Another thread's write may have been cut short, with later ones complete.
            head = ring.head()
            while (end := first + len(data) // RECORD.size) < head:
                data += ring.take(end, ring.size)[1] or RECORD.pack(0, 0, FILLER)
        return Batch(first, data, ring.names(), ring.notes()) if data else Batch(first, data)

    def save(self, store: Store) -> None:
        """Moves what a dead process left into the run's directory. Raises OSError."""
        stem = format.stem_of(self.header)
        segment, unpublished = read_spool(self._companion(SPOOL))
        if unpublished:
            store.create(segment.name_in(f"{stem}.journal"), unpublished)
        if stacks := self._companion(STACKS):
            store.create(f"{stem}.stacks", stacks)
        write_tail(store, self.header, self.read(self.ring.saved))
        self.remove()

    def _companion(self, suffix: str) -> bytes:
        try:
            with open(_open_own(beside(self.path, suffix)), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def remove(self) -> None:
        for suffix in (SPOOL, f"{SPOOL}.draft", STACKS, ".ring"):
            with contextlib.suppress(OSError):
                os.unlink(beside(self.path, suffix))


def beside(ring_path: str, suffix: str) -> str:
    return ring_path.removesuffix(".ring") + suffix


def _open_own(path: str) -> int:
    """Anyone can put a file in tmpfs, so only one that is ours and ours alone is opened."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise FileNotFoundError(path) from error
    info = os.fstat(descriptor)
    if info.st_uid != os.geteuid() or not stat.S_ISREG(info.st_mode) or info.st_mode & 0o022:
        os.close(descriptor)
        raise FileNotFoundError(path)
    return descriptor


def _load(path: str) -> FoundRing | None:
    try:
        with open(_open_own(path), "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                live = False
            except BlockingIOError:
                live = True
            info = os.fstat(file.fileno())
            try:
                if info.st_size > _MAX_RING_BYTES:
                    raise ValueError("too large")
                ring = Ring(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                if not (frame := format.frame_at(ring.label, 0)):
                    raise ValueError("no header")
                header = format.decode_header(frame.payload, path)
            except ValueError:
                # Its owner died while making it.
                if not live and time.time() - info.st_mtime > _GIVE_UP_AFTER_SECONDS:
                    os.unlink(path)
                return None
        return FoundRing(path, ring, header, os.fsdecode(ring.label[frame.end :]), live)
    except (OSError, JournalError):
        return None


def _rings(directories: Iterable[str], prefix: str) -> Iterator[FoundRing]:
    for directory in {os.path.realpath(directory) for directory in directories if directory}:
        try:
            names = sorted(os.listdir(directory))
        except (OSError, ValueError):
            continue
        for name in names:
            ours = name.startswith(prefix) and name.endswith(".ring")
            if ours and (found := _load(os.path.join(directory, name))):
                yield found


def rings_of(store: Store, directories: Iterable[str]) -> list[FoundRing]:
    """The run's rings. Those of the dead are saved and left out, if the store can be written."""
    location, left = store.location, []
    for found in _rings(directories, file_prefix(location)):
        if found.location != location:
            continue
        if not found.live:
            with contextlib.suppress(OSError):
                found.save(store)
                continue
        left.append(found)
    return left


def sweep(directory: str) -> None:
    """Frees the tmpfs that other runs' dead processes hold, saving what can still be saved."""
    for found in _rings([directory], "recorders-"):
        with contextlib.suppress(OSError, JournalError):
            age = time.time() - os.stat(found.path).st_mtime
            if found.live or age < _SWEEP_AFTER_SECONDS:
                continue
            # A directory that cannot be seen from here may be in another container.
            if os.path.isdir(found.location):
                found.save(open_store(found.location))
            elif age > _GIVE_UP_AFTER_SECONDS:
                found.remove()
