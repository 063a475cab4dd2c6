"""Compacts one journal, in steps after each of which the run reads the same.

1. Write a data file, and read it back.
2. Put the stub in the journal's place.
3. Delete the segments and earlier data files that the new one makes redundant.

A data file is only ever deleted in favour of a greater one, which was begun later or holds more.
So any number of compactions may run at once, even in a bucket, where nothing can be locked.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

from recorders.journal import file_names
from recorders.journal.compacted.container import (
    STUB_BYTES,
    DataFile,
    DataName,
    Read,
    encode_data,
    encode_stub,
    parse_data_name,
)
from recorders.journal.compacted.local_files import Changed, LocalFiles
from recorders.journal.stores.base import Store
from recorders.journal.stores.compacted import CompactedStore
from recorders.journal.stores.locations import is_url
from recorders.journal.stores.segments import fewest_covering, segments_in

#: Takes the reader of a journal, and returns one that gives the bytes to store in its place.
Edit = Callable[[Read], Read]


def files_by_journal(listing: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """Return the sizes of the stored files that make up each journal."""
    found: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for name, size in sorted(listing.items()):
        stem, suffix, _ = name.partition(file_names.JOURNAL)
        journal = stem + suffix
        is_part = name == journal or parse_data_name(name) or segments_in({name: size})
        if suffix and is_part and file_names.parse_name(journal):
            found[journal][name] = size
    return found


class StoredJournal:
    """One journal, as a listing showed it."""

    def __init__(self, stored: Store, name: str, files: Mapping[str, int]) -> None:
        self.name = name
        self.files = dict(files)
        self._stored = stored
        self._view = CompactedStore(stored)
        #: How long it is to a reader.
        self.size = self._view.join(files).get(name, 0)
        #: Where the latest read began, which tells how far a compaction has got.
        self.position = 0
        self._compacted = self._view.compacted.get(name)
        self._segments = segments_in(files).get(name, [])
        self._data_names = [data for data in map(parse_data_name, files) if data]

    @property
    def stored_bytes(self) -> int:
        return sum(self.files.values())

    @property
    def is_compact(self) -> bool:
        """Whether it is one data file and a stub, and nothing else."""
        has_bare_stub = self.files.get(self.name) == STUB_BYTES
        return self._compacted is not None and has_bare_stub and len(self.files) == 2

    def read(self, offset: int, size: int) -> bytes:
        """Return bytes of the journal."""
        self.position = offset
        return self._view.read(self.name, offset, size)

    def compact(self, edit: Edit | None = None, *, dry_run: bool = False) -> int:
        """Compact it if that makes it smaller, and return how many bytes it takes afterwards.

        Args:
            edit: Changes the content, and must keep its length.
            dry_run: Work out the result, and write nothing.

        Raises:
            OSError: It could not be compacted, and reads as it did. After `Changed` or
                FileNotFoundError, a try with a new listing may work.
        """
        if not self.size or (self.is_compact and not edit):
            return self.stored_bytes
        self._check_sources()
        if (name := self._whole_data_name()) and not edit:
            if not dry_run:
                self._delete_redundant(name)
            return self.files[str(name)] + STUB_BYTES
        try:
            data = encode_data(edit(self.read) if edit else self.read, self.size)
        except ValueError as error:
            raise OSError(f"{error}, which is a fault in recorders") from error
        if self._view.compacted.get(self.name) != self._compacted:
            raise Changed("another compaction rewrote it")
        stored_bytes = len(data) + STUB_BYTES
        if not edit and not self._data_names and stored_bytes >= self.stored_bytes:
            return self.stored_bytes
        if not dry_run:
            self._install(data)
        return stored_bytes

    def _whole_data_name(self) -> DataName | None:
        """Return the data file that holds everything, if all that is left is to delete others."""
        if not self._compacted or self._compacted.later or self.files.get(self.name) != STUB_BYTES:
            return None
        return self._compacted.data if self._compacted.data == max(self._data_names) else None

    def _check_sources(self) -> None:
        """Raise OSError if a stored byte would not reach the new file, or may still be missing."""
        if self._compacted:
            name = self._compacted.data
            if not DataFile(name, partial(self._stored.read, str(name))).is_intact():
                raise OSError(f"{name} is damaged")
        elif self.name in self.files:
            if self._segments:
                raise OSError("it is stored both whole and in segments")
            if self.size == STUB_BYTES:
                raise Changed("its compacted data is missing")
        end = self._compacted.data.end if self._compacted else 0
        for segment in fewest_covering(self._segments, end):
            if segment.start > end:
                raise Changed(f"its segments lack the bytes from {end} to {segment.start}")
            end = segment.end

    def _install(self, data: bytes) -> None:
        generation = 1 + max((name.generation for name in self._data_names), default=0)
        name = DataName(self.name, generation, self.size, len(data))
        local = None
        if not is_url(self._stored.location):
            model = self.name if self.name in self.files else next(iter(self.files))
            local = LocalFiles(self._stored.location, self.name, model)
        (local or self._stored).create(str(name), data)
        # Each chunk was decoded and compared with its original when it was made.
        if self._stored.read(str(name), 0, len(data) + 1) != data:
            self._stored.delete(str(name))
            raise OSError(f"{name} did not read back as it was written")
        self._install_stub(local)
        self._delete_redundant(name)

    def _delete_redundant(self, name: DataName) -> None:
        redundant = [str(earlier) for earlier in self._data_names if earlier < name]
        redundant += [item.name_in(self.name) for item in self._segments if item.end <= name.end]
        for file in redundant:
            with contextlib.suppress(FileNotFoundError):
                self._stored.delete(file)

    def _install_stub(self, local: LocalFiles | None) -> None:
        size = self.files.get(self.name)
        stub = encode_stub(self.size)
        if size == STUB_BYTES:
            # It is never replaced by one of the same size, which its process might not notice.
            return
        if local and size:
            local.replace_journal(stub, size)
        elif size and self._stored.files(self.name).get(self.name) not in (size, STUB_BYTES):
            raise Changed("it was replaced")
        else:
            (local or self._stored).create(self.name, stub)
