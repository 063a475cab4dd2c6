"""Reads the rings that processes left on this host, and recovers those of the dead."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from recorders._encoding import RECORD, Batch
from recorders.analysis.timeline.header import Header
from recorders.errors import JournalError
from recorders.journal import file_names, format, ring_file, ring_space
from recorders.journal.ring import Ring, file_prefix
from recorders.journal.ring_file import SPOOL, STACKS, beside
from recorders.journal.stores import open_store
from recorders.journal.stores.base import Store
from recorders.journal.stores.locations import is_url
from recorders.journal.stores.spool import read_spool
from recorders.journal.writer import write_tail

#: A dead ring is left to its own run for this long, unless room is short.
_SWEEP_AFTER_SECONDS = 600
_GIVE_UP_AFTER_SECONDS = 7 * 86400
#: A file that is still unfinished after this long was left by a process that died writing it.
_UNFINISHED_SECONDS = 600
#: Of the rings that can be saved nowhere, as in a crash loop on a read-only directory.
_MAX_UNSAVED_RINGS = 32


def ring_label(header: Header, location: str) -> bytes:
    """Returns what tells a reader whose ring it has found, and where the run's directory is."""
    return format.encode_header(header) + os.fsencode(location)


class FoundRing(NamedTuple):
    """Another process's ring."""

    path: str
    ring: Ring
    header: Header
    location: str
    #: Whether its owner holds the lock.
    live: bool

    def read(self, sequence: int) -> Batch:
        """Returns the records from that number on. The owner may be writing meanwhile."""
        first, data = self._read_live(sequence) if self.live else self.ring.remains(sequence)
        if not data:
            return Batch(first, data)
        try:
            return format.loose_batch(first, data, self.ring.names(), self.ring.notes())
        except ValueError:
            return Batch(first, b"")

    def _read_live(self, sequence: int) -> tuple[int, bytes]:
        first, data = self.ring.take(sequence, self.ring.size)
        # A slot may have been copied while it was written. One that was is whole by now.
        first_again, copy = self.ring.take(first, max(1, len(data) // RECORD.size))
        return first_again, copy[: len(data)] if first_again == first else b""

    def age_seconds(self) -> float:
        """Returns how long ago it was last written. Writes through a mapping leave no file time."""
        now = time.time()
        written = os.stat(self.path).st_mtime
        last_record = self.ring.remains(self.ring.saved - 1)[1][-RECORD.size :]
        if last_record:
            epoch_s = (RECORD.unpack(last_record)[0] + self.header.offset_ns) / 1e9
            written = max(written, min(epoch_s, now))
        return now - written

    def journal_was_deleted(self, store: Store) -> bool:
        """Says whether the run was deleted. The ring then must not join a run of the same name."""
        published = self.ring.saved
        spool = self._read_beside(SPOOL)
        if spool:
            published = read_spool(spool)[0].start
        elif is_url(self.location):
            published = 0
        return bool(published) and not store.files(file_names.journal_name(self.header))

    def save(self, store: Store) -> None:
        """Moves what a dead process left into the run's directory. Raises OSError."""
        segment, unpublished = read_spool(self._read_beside(SPOOL))
        if unpublished:
            store.create(segment.name_in(file_names.journal_name(self.header)), unpublished)
        stacks = self._read_beside(STACKS)
        if stacks:
            store.create(file_names.stem_of(self.header) + file_names.STACKS, stacks)
        # The last saved record too: if the journal has lost its end, readers then see the gap.
        write_tail(store, self.header, self.read(max(0, self.ring.saved - 1)))
        ring_file.remove(self.path)

    def _read_beside(self, suffix: str) -> bytes:
        try:
            with ring_file.open_private(beside(self.path, suffix)) as file:
                return file.read()
        except FileNotFoundError:
            return b""


def _load(path: str) -> FoundRing | None:
    """Returns the ring at that path, if it is this user's and is whole."""
    try:
        ring, live, modified_ns = ring_file.open_ring(path)
        age_seconds = time.time() - modified_ns / 1e9
        if ring:
            with contextlib.suppress(ValueError):
                header, location = _parse_label(ring.label, path)
                return FoundRing(path=path, ring=ring, header=header, location=location, live=live)
        # It may be a later release's, whose own readers should have the time to recover it.
        if not live and age_seconds > _GIVE_UP_AFTER_SECONDS:
            os.unlink(path)
    except (OSError, JournalError):
        pass
    return None


def _parse_label(label: bytes, path: str) -> tuple[Header, str]:
    frame = format.frame_at(label, 0)
    if not frame:
        raise ValueError("no header")
    header = format.decode_header(frame.payload, path)
    if not file_names.parse_name(file_names.journal_name(header)):
        raise ValueError("no file could have this name")
    return header, os.fsdecode(label[frame.end :])


def _paths(directory: str, prefix: str, suffix: str) -> list[str]:
    try:
        names = sorted(os.listdir(directory))
    except (OSError, ValueError):
        return []
    wanted = (name for name in names if name.startswith(prefix) and name.endswith(suffix))
    return [os.path.join(directory, name) for name in wanted]


def _rings(directories: Iterable[str], prefix: str) -> Iterator[FoundRing]:
    for directory in {os.path.realpath(directory) for directory in directories if directory}:
        yield from filter(None, map(_load, _paths(directory, prefix, ring_file.RING)))


def _is_same_place(labelled: str, location: str) -> bool:
    if labelled == location or is_url(labelled) or "\0" in labelled:
        return labelled == location
    # A process whose directory was slow to answer has not resolved its links.
    return os.path.realpath(labelled) == location


def _recover(found: FoundRing, store: Store) -> None:
    """Saves a dead ring, or drops it if its run was deleted. Raises OSError."""
    if not found.journal_was_deleted(store):
        found.save(store)
    # A directory that is missing may only be unmounted.
    elif is_url(store.location) or os.path.isdir(store.location):
        ring_file.remove(found.path)


def rings_of(store: Store, directories: Iterable[str]) -> list[FoundRing]:
    """Returns the run's rings, less the dead ones that it could recover into the store."""
    location = store.location
    left = []
    for found in _rings(directories, file_prefix(location)):
        if not _is_same_place(found.location, location):
            continue
        if not found.live:
            with contextlib.suppress(OSError):
                _recover(found, store)
                continue
        left.append(found)
    return left


def sweep(directory: str) -> None:
    """Frees the tmpfs that other runs' dead processes hold, recovering what can be recovered."""
    _remove_unfinished_drafts(directory)
    room_is_short = _is_half_used(directory)
    left: list[tuple[float, str]] = []
    for found in _rings([directory], ring_file.PREFIX):
        if found.live:
            continue
        with contextlib.suppress(OSError):
            age = found.age_seconds()
            due = room_is_short or age >= _SWEEP_AFTER_SECONDS
            if not (due and _recover_to_own_run(found)):
                left.append((age, found.path))
    for newer_rings, (age, path) in enumerate(sorted(left)):
        too_many = newer_rings >= _MAX_UNSAVED_RINGS and age > _SWEEP_AFTER_SECONDS
        if too_many or age > _GIVE_UP_AFTER_SECONDS:
            ring_file.remove(path)


def _is_half_used(directory: str) -> bool:
    try:
        return ring_space.used_bytes(directory) > ring_space.budget_bytes(directory) / 2
    except (OSError, ValueError):
        return False


def _remove_unfinished_drafts(directory: str) -> None:
    for path in _paths(directory, ring_file.PREFIX, ring_file.DRAFT):
        with contextlib.suppress(OSError), ring_file.open_private(path) as file:
            if time.time() - os.fstat(file.fileno()).st_ctime > _UNFINISHED_SECONDS:
                os.unlink(path)


def _recover_to_own_run(found: FoundRing) -> bool:
    # A directory that cannot be seen from here may be in another container.
    if os.path.isdir(found.location):
        with contextlib.suppress(OSError):
            _recover(found, open_store(found.location))
            return True
    return False
