"""What every background thread of the library is built from."""

from recorders._threads.background import THREAD_PREFIX, BackgroundThread, signals_blocked

__all__ = ["THREAD_PREFIX", "BackgroundThread", "signals_blocked"]
