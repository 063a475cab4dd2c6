"""How a process tells `recorders run` where its journal is, which its own code may have decided."""

from __future__ import annotations

import contextlib
import json
import os
from typing import NamedTuple

from recorders.analysis.timeline.header import Header
from recorders.journal import file_names

#: Names a file on this host that the supervisor has made. It is no key, hence the underscore.
REGISTER_VARIABLE = "_RECORDERS_REGISTER"


class Registration(NamedTuple):
    run_dir: str
    #: How the names of the process's files begin.
    stem: str
    ring_dir: str
    pid: int
    process_start_id: str


def register(header: Header, run_dir: str) -> None:
    """Tells `recorders run` of this process, if it runs under one on this host. Never raises."""
    if not (path := os.environ.get(REGISTER_VARIABLE)):
        return
    entry = (run_dir, file_names.stem_of(header), header.ring_dir, header.job.pid, header.birth)
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            # On another host, someone else may have made a file of that name.
            if os.fstat(descriptor).st_uid == os.geteuid():
                os.write(descriptor, json.dumps(entry).encode() + b"\n")
        finally:
            os.close(descriptor)


def registrations(descriptor: int) -> list[Registration]:
    """Returns the registrations in the supervisor's open file, oldest first."""
    found = []
    for line in os.pread(descriptor, os.fstat(descriptor).st_size, 0).splitlines():
        with contextlib.suppress(ValueError, TypeError):
            found.append(Registration(*json.loads(line)))
    return found
