"""Where a run's files are kept: a directory or a bucket."""

from __future__ import annotations

import os

from recorders.journal.stores.compacted import CompactedStore
from recorders.journal.stores.local import Directory
from recorders.journal.stores.locations import is_url

__all__ = ["open_store"]


def open_store(location: str | os.PathLike[str]) -> CompactedStore:
    """Returns the store of a run's directory, without any I/O.

    Args:
        location: A path, or a `file://`, `gs://` or `s3://` URL.

    Raises:
        ConfigError: The URL cannot be used, or its extra is not installed.
    """
    location = os.fspath(location)
    if is_url(location):
        # It imports asyncio, which a job that writes to a directory is spared.
        from recorders.journal.stores.bucket import Bucket

        return CompactedStore(Bucket(location))
    return CompactedStore(Directory(location))
