"""Where a run's files are kept: a directory or a bucket."""

from recorders.journal.stores.local import open_store

__all__ = ["open_store"]
