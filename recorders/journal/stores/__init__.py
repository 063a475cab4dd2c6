"""Where a run's files are kept: a directory or a bucket."""

from __future__ import annotations

import os

from recorders.journal.stores.base import Store
from recorders.journal.stores.local import Directory
from recorders.journal.stores.locations import is_url
from recorders.journal.stores.segments import SegmentedStore

__all__ = ["open_store"]


def open_store(location: str | os.PathLike[str]) -> Store:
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

        return SegmentedStore(Bucket(location))
    return SegmentedStore(Directory(location))
