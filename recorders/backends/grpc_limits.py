"""Keeps gRPC from aborting a process that is at its limit of threads or open files."""

from __future__ import annotations

import contextlib
import os
import threading

from recorders._threads import BackgroundThread
from recorders.errors import RecordersError

#: gRPC starts a thread for each core, up to this many, and a few more besides.
_MAX_POOL_THREADS = 16
_OTHER_THREADS = 12
_DESCRIPTORS = 16


def require_room_for_grpc() -> None:
    """Raises `RecordersError` unless gRPC could start. Call it just before making a channel."""
    release = threading.Event()
    count = min(os.cpu_count() or _MAX_POOL_THREADS, _MAX_POOL_THREADS) + _OTHER_THREADS
    with contextlib.ExitStack() as stack:
        try:
            for _ in range(count):
                thread = BackgroundThread("grpc-probe", release.wait)
                thread.start()
                stack.callback(thread.join)
            for _ in range(_DESCRIPTORS):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except (RuntimeError, OSError) as error:
            if "shutdown" in str(error):
                return  # Python 3.12 starts no thread at exit. That is no limit on gRPC's own.
            raise RecordersError(
                "gRPC was not started, because it aborts a process that is at its limit of threads "
                f"or open files ({error}). Raise `ulimit -u`, `ulimit -n` or the pod's pid limit."
            ) from None
        finally:
            release.set()
