"""Small files in the temporary directory, which outlive a process on one host."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
import time
from pathlib import Path


def notes_directory(recorder: str) -> Path | None:
    """Returns this user's private directory for a recorder, or None if there can be none."""
    try:
        path = Path(tempfile.gettempdir(), f"recorders-{recorder}-{os.getuid()}")
        try:
            found = path.lstat()
        except FileNotFoundError:
            path.mkdir(mode=0o700, exist_ok=True)
            found = path.lstat()
    except OSError:
        return None
    private = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
    return path if private and not found.st_mode & 0o022 else None


def delete_old_notes(recorder: str, max_age_seconds: float) -> None:
    """Deletes a recorder's notes that have not been written for that long."""
    if directory := notes_directory(recorder):
        for note in directory.glob("*"):
            with contextlib.suppress(OSError):
                if note.stat().st_mtime < time.time() - max_age_seconds:
                    note.unlink()
