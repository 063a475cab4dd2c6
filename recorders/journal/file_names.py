"""The names of the files in a run's directory.

All files of one process share a stem, `ROLE.RANK.ID`. docs/journal.md lists what follows it.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from recorders.analysis.timeline.header import Header
from recorders.job.model import Job

JOURNAL = ".journal"
STACKS = ".stacks"
TAIL = ".tail"
BEHIND = ".behind"

_MAX_ROLE_CHARACTERS = 40
_FILE_NAME = re.compile(
    r"""
    (?P<stem> (?P<role>[\w-]+) \. (?P<rank>\d{1,18}) \.
              (?P<id>(?P<offset>[0-9a-f]{1,16})-[0-9a-f]+) )
    \. (?: (?P<first>\d{1,19}) \.tail
         | (?P<due>\d{1,18}) - (?P<time>\d{1,18}) \.behind
         | journal
         | stacks )
    """,
    re.ASCII | re.VERBOSE,
)


class FileName(NamedTuple):
    """What the name of a process's file says."""

    stem: str
    role: str
    rank: int
    process_id: str
    #: What turns the process's monotonic clock into epoch nanoseconds.
    offset_ns: int
    #: For a tail, the sequence number of its first record.
    first_sequence: int | None
    #: For a marker made by `behind_name`, its sequence number and monotonic time.
    behind: tuple[int, int] | None


def new_id(offset_ns: int, suffix: str | None = None) -> str:
    """Returns a process's id. It holds the clock's offset, so records outlive a damaged header."""
    return f"{offset_ns % 2**64:x}-{suffix or os.urandom(6).hex()}"


def prefix_of(job: Job) -> str:
    """Returns how the names of all files of this rank begin."""
    role = re.sub(r"[^A-Za-z0-9_-]", "_", job.role)[:_MAX_ROLE_CHARACTERS]
    return f"{role or '_'}.{job.rank}."


def stem_of(header: Header) -> str:
    """Returns how the names of all files of this process begin."""
    return prefix_of(header.job) + header.id


def journal_name(header: Header) -> str:
    """Returns the name of the process's journal."""
    return stem_of(header) + JOURNAL


def tail_name(header: Header, first_sequence: int) -> str:
    """Returns the name of a file of records that were recovered after the process died."""
    return f"{stem_of(header)}.{first_sequence}{TAIL}"


def behind_name(stem: str, due: int, mono_ns: int) -> str:
    """Returns the name of an empty marker file for a journal that cannot be written.

    The name says that the process was alive at `mono_ns`, with records before `due` unwritten.
    """
    return f"{stem}.{due}-{mono_ns}{BEHIND}"


def parse_name(name: str) -> FileName | None:
    """Returns what a file's name says, or None if the file is not a process's."""
    parts = _FILE_NAME.fullmatch(name)
    if not parts:
        return None
    unsigned_offset = int(parts["offset"], 16)
    return FileName(
        stem=parts["stem"],
        role=parts["role"],
        rank=int(parts["rank"]),
        process_id=parts["id"],
        offset_ns=unsigned_offset - 2**64 if unsigned_offset >= 2**63 else unsigned_offset,
        first_sequence=int(parts["first"]) if parts["first"] else None,
        behind=(int(parts["due"]), int(parts["time"])) if parts["due"] else None,
    )


def header_from_name(name: str, run: str) -> Header:
    """Returns the header that a file's name alone implies, for when the real one is damaged."""
    parsed = parse_name(name)
    assert parsed
    job = Job(
        run=run,
        rank=parsed.rank,
        world_size=parsed.rank + 1,
        role=parsed.role,
        leader=parsed.rank == 0,
    )
    return Header(id=parsed.process_id, job=job, offset_ns=parsed.offset_ns)
