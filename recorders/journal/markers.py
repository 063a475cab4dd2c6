"""Keeps `import` and `compact` from replacing the same journals at once.

Nothing can be locked in a bucket. So each writes an empty file and then looks for the other's, and
at least one of the two gives way.
"""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections.abc import Iterator
from typing import Literal

from recorders.journal import host
from recorders.journal.stores.base import Store

_PREFIX = "busy."
#: The command, its host, its pid, and the two parts of its start id.
_NAME = re.compile(r"busy\.(import|compact)\.(\w+)\.(\d{1,9})\.([\d-]*)\.\w+", re.ASCII)


@contextlib.contextmanager
def marked_busy(store: Store, command: Literal["import", "compact"]) -> Iterator[None]:
    """Keep the other command out of a run.

    Raises:
        OSError: It is there already, or the run cannot be written.
    """
    pid = os.getpid()
    start_id = host.process_start_id(pid).replace("/", "-")
    own = f"{_PREFIX}{command}.{_host_id()}.{pid}.{start_id}.{os.urandom(4).hex()}"
    try:
        store.create(own, b"")
        for other in filter(None, map(_NAME.fullmatch, store.files(_PREFIX))):
            if _is_abandoned(other):
                with contextlib.suppress(OSError):
                    store.delete(other[0])
            elif other[1] != command:
                raise OSError(
                    f"`recorders {other[1]}` is at work on it. Try again when that has ended, or "
                    f"if it was killed, delete {store.location}/{other[0]}"
                )
        yield
    finally:
        with contextlib.suppress(OSError):
            store.delete(own)


def _host_id() -> str:
    return f"{zlib.crc32(host.clock().encode()):08x}"


def _is_abandoned(name: re.Match[str]) -> bool:
    """Return whether its process is known to be dead, which only its own host can tell."""
    state = host.process_state(int(name[3]), name[4].replace("-", "/"))
    return name[2] == _host_id() and state == "dead"
