"""Puts a compacted journal's files in place in a directory, with no lock and at one stroke each."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import time
from collections.abc import Iterator
from typing import BinaryIO

from recorders.journal.stores.local import CHECK_SECONDS, UNSUPPORTED, sync

#: Files are written here first. It is apart from the run's files so that it is quick to list.
DRAFTS = ".compacting"
_ABANDONED_SECONDS = 3600
_POLL_SECONDS = 0.01


class Changed(OSError):
    """The journal changed while it was compacted. Nothing was lost, and another try may work."""


class LocalFiles:
    """The files of one journal in a directory."""

    def __init__(self, directory: str, journal: str, model: str) -> None:
        """New files get the owner, group, mode, ACL and times of the file named `model`."""
        self._directory = directory
        self._journal = journal
        self._model = os.path.join(directory, model)
        if os.path.islink(self._model):
            raise OSError("it is a symbolic link, so compact the run that it points into")
        self._model_status = os.stat(self._model)

    def create(self, name: str, data: bytes) -> None:
        """Write a file that no process appends to."""
        path = os.path.join(self._directory, name)
        with self._draft(data) as draft:
            try:
                os.replace(draft, path)
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
                # Some mounted buckets cannot rename. They show a file only once it is closed.
                shutil.copyfile(draft, path)
        self._sync_directory()

    def replace_journal(self, stub: bytes, size: int) -> None:
        """Put the stub in the place of the journal, unless that is no longer `size` bytes long."""
        path = os.path.join(self._directory, self._journal)
        with open(path, "rb") as old, self._draft(stub) as draft:
            if not os.path.samestat(os.fstat(old.fileno()), self._model_status):
                raise Changed("it was replaced")
            status = os.stat(path)
            if status.st_size != size or not os.path.samestat(status, self._model_status):
                raise Changed("it was written to")
            os.replace(draft, path)
            old.seek(size)
            _pass_on_late_writes(old, path)
        self._sync_directory()

    @contextlib.contextmanager
    def _draft(self, data: bytes) -> Iterator[str]:
        """Yield the path of a synced file, having deleted all other drafts for this journal.

        That takes the place of a lock. Of two compactions that both get this far, the earlier has
        either renamed its draft already, which the later then sees, or has none left to rename.
        """
        drafts = os.path.join(self._directory, DRAFTS)
        name = f"{self._journal}.{os.urandom(8).hex()}"
        path = os.path.join(drafts, name)
        with contextlib.suppress(FileExistsError):
            os.mkdir(drafts)
            with contextlib.suppress(OSError):
                _copy_owner(os.stat(self._directory), drafts)
                shutil.copymode(self._directory, drafts)
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
            with open(os.open(path, flags, 0o600), "wb") as file:
                file.write(data)
                file.flush()
                self._copy_permissions(path)
                sync(file.fileno())
            for other in os.listdir(drafts):
                if other != name and other.startswith(self._journal):
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(os.path.join(drafts, other))
            yield path
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _copy_permissions(self, path: str) -> None:
        """Raise PermissionError if someone could lose or gain access by the change of files."""
        wanted = self._model_status
        _copy_owner(wanted, path)
        # A mounted bucket refuses this, and gives all files one mode.
        with contextlib.suppress(OSError):
            shutil.copystat(self._model, path)
        got = os.stat(path)
        mode = stat.S_IMODE(wanted.st_mode)
        owner_bits, group_bits, other_bits = (mode >> shift & 0o6 for shift in (6, 3, 0))
        if (
            stat.S_IMODE(got.st_mode) != mode
            or (got.st_gid != wanted.st_gid and group_bits != other_bits)
            or (got.st_uid != wanted.st_uid and owner_bits != group_bits)
        ):
            raise PermissionError(
                errno.EPERM, "its permissions could not be kept, so run this as its owner"
            )

    def _sync_directory(self) -> None:
        """Make a rename outlast a power cut before anything that relies on it is done."""
        descriptor = os.open(self._directory, os.O_RDONLY | os.O_CLOEXEC)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def _copy_owner(wanted: os.stat_result, path: str) -> None:
    """Give a file the owner and the group, as far as this user may."""
    for owner, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(path, owner, group)


def _pass_on_late_writes(old: BinaryIO, path: str) -> None:
    """Append to the stub what a process wrote to its journal just as that was replaced.

    A writer of the first release notices the change only at its next check, so keep on until then.
    """
    deadline = None
    while True:
        try:
            late = old.read()
        except OSError:
            # On NFS the file is gone for its writer too, which then writes the same again.
            return
        if late:
            with open(path, "ab") as stub:
                stub.write(late)
            deadline = deadline or time.monotonic() + 2 * CHECK_SECONDS
        if deadline is None or time.monotonic() > deadline:
            return
        time.sleep(_POLL_SECONDS)


def remove_drafts(directory: str) -> None:
    """Remove the drafts that killed compactions left, and their folder if it is then empty."""
    drafts = os.path.join(directory, DRAFTS)
    with contextlib.suppress(OSError):
        for name in os.listdir(drafts):
            path = os.path.join(drafts, name)
            if time.time() - os.lstat(path).st_ctime > _ABANDONED_SECONDS:
                os.unlink(path)
        os.rmdir(drafts)
