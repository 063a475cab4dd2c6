"""The files of one process: its ring, its journal and its stacks."""

from __future__ import annotations

import contextlib
import os
import time

from recorders.analysis.timeline.header import Header
from recorders.capture.log_thread import LogThread
from recorders.capture.stack_dumps import StackFile
from recorders.config.schema import Config
from recorders.journal import file_names, ring_file, ring_recovery, ring_space
from recorders.journal.ring import Ring, file_prefix
from recorders.journal.ring_file import RingFile
from recorders.journal.stores.base import Appender, Store
from recorders.journal.stores.local import FILE_MODE, Directory
from recorders.journal.stores.uploader import Uploader


class ProcessFiles:
    """Creates the ring at once, and the rest when the journal thread asks."""

    def __init__(
        self,
        *,
        config: Config,
        header: Header,
        run_dir: str,
        store: Store,
        location: str,
        uses_segments: bool,
        stacks: StackFile,
        log: LogThread,
    ) -> None:
        """`location` is the store's, which is the same for every spelling of `run_dir`."""
        self.header = header
        self.run_dir = run_dir
        self.store = store
        self.stacks = stacks
        self._log = log
        self._upload_seconds = config.upload_seconds
        self._uses_segments = uses_segments
        self._stem = file_names.stem_of(header)
        self._has_opened = False
        self._behind_marker: str | None = None
        self._ring_file: RingFile | None = None
        try:
            self._ring_file = ring_space.create_ring(
                header.ring_dir,
                file_prefix(location) + header.id,
                config.ring_events,
                ring_recovery.ring_label(header, location),
                local_ranks=_local_ranks(header),
            )
        except Exception as error:
            log.warning(
                "No ring in %s (%s). Events are kept in memory, so a kill can lose the last "
                "second. Set ring_dir to a tmpfs with room.",
                header.ring_dir,
                str(error),
            )
        self.is_ring_in_memory = self._ring_file is None
        self.ring = self._ring_file.ring if self._ring_file else Ring.in_memory(config.ring_events)

    def open_journal(self) -> Appender:
        """Opens the journal, and the file for stacks. May block, and raise OSError."""
        name = file_names.journal_name(self.header)
        journal: Appender
        if self._uses_segments:
            spool = self._beside_ring(ring_file.SPOOL)
            journal = Uploader(
                self.store, name, spool, self._upload_seconds, warn=self._log.warning
            )
            stacks_path = self._beside_ring(ring_file.STACKS)
            stacks_mode = ring_file.PRIVATE_MODE
        else:
            journal = Directory(self.run_dir).appender(name, again=self._has_opened)
            self._has_opened = True
            stacks_path = os.path.join(self.run_dir, self._stem + ring_file.STACKS)
            stacks_mode = FILE_MODE
        if stacks_path:
            with contextlib.suppress(OSError):
                self.stacks.open(stacks_path, stacks_mode)
        return journal

    def mark_behind(self, due_sequence: int | None) -> None:
        """Tells readers on other hosts what the journal lacks, or with None that it lacks nothing.

        It does so in the name of an empty file, which a full disk still takes. May block, and
        raise OSError.
        """
        if self._uses_segments or not (due_sequence or self._behind_marker):
            return
        name = None
        if due_sequence:
            name = file_names.behind_name(self._stem, due_sequence, time.monotonic_ns())
        Directory(self.run_dir).replace_empty(self._behind_marker, name)
        self._behind_marker = name

    def release_ring(self, *, is_saved: bool) -> None:
        """Gives back the ring's memory. Unless it is all saved, its file stays for a reader."""
        if self._ring_file:
            if is_saved:
                with contextlib.suppress(OSError):
                    os.unlink(ring_file.beside(self._ring_file.path, ring_file.SPOOL))
            self._ring_file.release(remove=is_saved)
        self.ring.close()

    def _beside_ring(self, suffix: str) -> str | None:
        return ring_file.beside(self._ring_file.path, suffix) if self._ring_file else None


def _local_ranks(header: Header) -> int:
    """Returns how many processes of the job run on this host, at least."""
    stated = os.environ.get("LOCAL_WORLD_SIZE", "")
    known = int(stated) if stated.isdecimal() and len(stated) < 6 else 1
    return max(known, header.job.local_rank + 1)
