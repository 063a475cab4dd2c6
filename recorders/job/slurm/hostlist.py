"""Expands Slurm's short form for lists of hosts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

MAX_HOSTS = 100_000

_MAX_NAME = 255
_NAME = re.compile(r"(?:[\w.-]|\[[0-9,-]+\])+", re.ASCII)
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def expand_hosts(text: str) -> tuple[str, ...]:
    """`n[01-02],m` gives n01, n02 and m. A malformed or absurdly long list gives no hosts."""
    names = _NAME.findall(text)
    if ",".join(names) != text:
        return ()
    hosts: list[str] = []
    try:
        for name in names:
            hosts += _expand_name(name, MAX_HOSTS - len(hosts))
    except ValueError:
        return ()
    return tuple(hosts)


def _expand_name(name: str, limit: int) -> list[str]:
    hosts = [""]
    # Splitting at the brackets leaves ranges at the odd places.
    for place, part in enumerate(re.split(r"[\[\]]", name)):
        endings = list(itertools.islice(_numbers(part), limit + 1)) if place % 2 else [part]
        if len(hosts) * len(endings) > limit or len(hosts[-1] + endings[-1]) > _MAX_NAME:
            raise ValueError("too many hosts, or too long a name")
        hosts = [host + ending for host in hosts for ending in endings]
    return hosts


def _numbers(ranges: str) -> Iterator[str]:
    for part in ranges.split(","):
        found = _RANGE.fullmatch(part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise ValueError("not a range")
        for number in range(int(found[1]), int(found[2] or found[1]) + 1):
            yield str(number).zfill(len(found[1]))
