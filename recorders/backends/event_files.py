"""Adds bytes to TensorBoard's event files, in a directory or in a bucket."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable

from recorders.journal.stores import open_store
from recorders.journal.stores.local import make_directories

#: An object in a bucket is uploaded whole each time it grows, so a new one begins at this size.
_OBJECT_BYTES = 256 * 1024


class LocalEventFiles:
    """Appends to one file, and begins another after a failure."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._path: str | None = None

    def append(self, data: bytes, header: bytes) -> None:
        """Adds the data, after `header` if it begins a file. Raises OSError."""
        path = self._path
        # Readers stop at a torn record, so nothing may follow a write that failed.
        self._path = None
        if path is None or not os.path.exists(path):
            make_directories(self._directory)
            path = os.path.join(self._directory, _next_name(os.listdir(self._directory)))
            data = header + data
        with open(path, "ab") as file:
            file.write(data)
        self._path = path


class BucketEventFiles:
    """Replaces an object with a longer one, which TensorBoard reads as a file that has grown."""

    def __init__(self, url: str) -> None:
        self._store = open_store(url)
        self._name: str | None = None
        self._content = b""

    def append(self, data: bytes, header: bytes) -> None:
        """Adds the data, after `header` if it begins an object. Raises OSError."""
        name = self._name
        content = self._content + data
        # A failed upload may have arrived all the same, so its object is not replaced again.
        self._name = None
        if name is None or len(self._content) >= _OBJECT_BYTES:
            name = _next_name(self._store.files())
            content = header + data
        self._store.create(name, content)
        self._name = name
        self._content = content


def _next_name(names: Iterable[str]) -> str:
    """Returns a name that sorts after the others, even if this host's clock is behind."""
    found = (re.match(r"events\.out\.tfevents\.(\d{10})\.(\d{9})\.", name) for name in names)
    stamp = max([time.time_ns(), *(int(name[1] + name[2]) + 1 for name in found if name)])
    seconds, nanos = divmod(stamp, 10**9)
    return f"events.out.tfevents.{seconds:010}.{nanos:09}.{os.getpid()}"
