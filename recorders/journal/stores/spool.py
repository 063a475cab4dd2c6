"""A copy, beside the ring, of the journal's bytes that are not yet uploaded. It outlives a kill.

The file holds the offset of its first byte in the journal, and then the bytes.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Callable

from recorders.journal import ring_file, ring_space
from recorders.journal.stores.segments import Segment

_OFFSET_BYTES = 8


def read_spool(data: bytes) -> tuple[Segment, bytes]:
    """Returns the range of the journal that a spool holds, and those bytes."""
    start = int.from_bytes(data[:_OFFSET_BYTES], "little")
    unpublished = data[_OFFSET_BYTES:]
    return Segment(start=start, end=start + len(unpublished)), unpublished


class Spool:
    """Writes a spool, within the budget of `ring_dir`. It never raises: uploads do not need it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._directory = os.path.dirname(path)
        #: Where in the journal the file begins, once there is a file.
        self._start: int | None = None

    def update(self, unpublished: Segment, read_from: Callable[[int], bytes]) -> None:
        """Makes the file hold that range of the journal. Failing that, it keeps what it has.

        Args:
            unpublished: The range that is not yet uploaded.
            read_from: Returns the journal's bytes from an offset to the end of that range.
        """
        with contextlib.suppress(OSError):
            if self._start != unpublished.start:
                self._start_again(unpublished.start)
            flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_CLOEXEC
            with open(os.open(self._path, flags), "ab") as file:
                # The file's own size is right even after a write that was cut short.
                size = file.tell()
                end = unpublished.start + size - _OFFSET_BYTES
                room_in_last_page = -size % mmap.PAGESIZE
                needed = unpublished.end - end - room_in_last_page
                if needed <= 0 or ring_space.has_room(self._directory, needed):
                    file.write(read_from(end))

    def _start_again(self, start: int) -> None:
        draft = self._path + ring_file.DRAFT
        try:
            ring_file.write_private(draft, start.to_bytes(_OFFSET_BYTES, "little"))
            os.replace(draft, self._path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise
        self._start = start
