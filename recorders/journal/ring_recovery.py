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

from recorders._encoding import RECORD, Batch
from recorders.analysis.timeline.timeline import Header
from recorders.errors import JournalError
from recorders.journal import format
from recorders.journal.ring import Ring, file_prefix
from recorders.journal.stores.local import Store, is_url, open_store
from recorders.journal.stores.uploader import read_spool
from recorders.journal.writer import write_tail

#: What lies beside a ring when the journal is written as segments.
SPOOL, STACKS = ".spool", ".stacks"
_SWEEP_AFTER_SECONDS = 600
_GIVE_UP_AFTER_SECONDS = 7 * 86400
#: Of the rings that can be saved nowhere, as in a crash loop on a read-only directory.
_MAX_UNSAVED_RINGS = 32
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
        if self.live:
            first, data = ring.take(sequence, ring.size)
            # A slot may have been copied while it was written. One that was is whole by now.
            again, copy = ring.take(first, max(1, len(data) // RECORD.size))
            first, data = again, copy[: len(data)] if again == first else b""
        else:
            first, data = ring.remains(sequence)
        if not data:
            return Batch(first, data)
        try:
            return format.loose_batch(first, data, ring.names(), ring.notes())
        except ValueError:
            return Batch(first, b"")

    def age(self) -> float:
        """Seconds since it was last written. Writes through a mapping leave no file time."""
        data = self.ring.remains(self.ring.saved - 1)[1][-RECORD.size :]
        last = (RECORD.unpack(data)[0] + self.header.offset_ns) / 1e9 if data else 0
        return time.time() - max(os.stat(self.path).st_mtime, min(last, time.time()))

    def disowned(self, store: Store) -> bool:
        """Whether its journal was deleted. The rest of it must not haunt a run of the same name."""
        published = self.ring.saved
        if spool := self._companion(SPOOL):
            published = read_spool(spool)[0].start
        elif is_url(self.location):
            published = 0
        return bool(published) and not store.files(format.stem_of(self.header) + ".journal")

    def save(self, store: Store) -> None:
        """Moves what a dead process left into the run's directory. Raises OSError."""
        stem = format.stem_of(self.header)
        segment, unpublished = read_spool(self._companion(SPOOL))
        if unpublished:
            store.create(segment.name_in(f"{stem}.journal"), unpublished)
        if stacks := self._companion(STACKS):
            store.create(f"{stem}.stacks", stacks)
        # The last saved record too: if the journal has lost its end, readers then see the gap.
        write_tail(store, self.header, self.read(max(0, self.ring.saved - 1)))
        _remove(self.path)

    def _companion(self, suffix: str) -> bytes:
        try:
            with open(_open_own(beside(self.path, suffix)), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return b""


def _remove(ring_path: str) -> None:
    for suffix in (SPOOL, f"{SPOOL}.draft", STACKS, ".ring"):
        with contextlib.suppress(OSError):
            os.unlink(beside(ring_path, suffix))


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
                if not format.parse_name(f"{format.stem_of(header)}.journal"):
                    raise ValueError("no file could have this name")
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


def _same_place(label: str, location: str) -> bool:
    """A process whose directory was slow to answer has not resolved its links."""
    if label == location or is_url(label) or "\0" in label:
        return label == location
    return os.path.realpath(label) == location


def _save_or_drop(found: FoundRing, store: Store) -> None:
    if not found.disowned(store):
        found.save(store)
    # A directory that is missing may only be unmounted.
    elif is_url(store.location) or os.path.isdir(store.location):
        _remove(found.path)


def rings_of(store: Store, directories: Iterable[str]) -> list[FoundRing]:
    """The run's rings. Those of the dead are saved and left out, if the store can be written."""
    location, left = store.location, []
    for found in _rings(directories, file_prefix(location)):
        if not _same_place(found.location, location):
            continue
        if not found.live:
            with contextlib.suppress(OSError):
                _save_or_drop(found, store)
                continue
        left.append(found)
    return left


def sweep(directory: str) -> None:
    """Frees the tmpfs that other runs' dead processes hold, saving what can still be saved."""
    left: list[tuple[float, str]] = []
    for found in _rings([directory], "recorders-"):
        with contextlib.suppress(OSError):
            if found.live:
                continue
            if (age := found.age()) < _SWEEP_AFTER_SECONDS or not _saved(found):
                left.append((age, found.path))
    for place, (age, path) in enumerate(sorted(left)):
        crowded = place >= _MAX_UNSAVED_RINGS and age > _SWEEP_AFTER_SECONDS
        if crowded or age > _GIVE_UP_AFTER_SECONDS:
            _remove(path)


def _saved(found: FoundRing) -> bool:
    # A directory that cannot be seen from here may be in another container.
    if os.path.isdir(found.location):
        with contextlib.suppress(OSError):
            _save_or_drop(found, open_store(found.location))
            return True
    return False
