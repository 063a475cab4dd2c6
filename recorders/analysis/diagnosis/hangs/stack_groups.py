"""Groups the ranks whose threads stand at the same lines."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from typing import TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_HEADING = re.compile(r"^(?:Current thread|Thread) 0x.*\n", re.MULTILINE)
#: A helper thread that stands in one of these has nothing to do.
_IDLE = re.compile(r'\s*File ".*/(threading|queue|selectors|connection|thread|socketserver)\.py"')
#: A thread of the library's own stands in one of these packages.
_OUR_THREAD = re.compile(r'\s*File ".*/recorders/(capture|_threads|journal)/')


def group_stacks(stacks: Mapping[_Key, str]) -> list[tuple[list[_Key], str]]:
    """Each group's keys and its first one's text, the largest group first."""
    groups: dict[frozenset[str], tuple[list[_Key], str]] = {}
    for key, text in stacks.items():
        groups.setdefault(_signature(text), ([], text))[0].append(key)
    return sorted(groups.values(), key=lambda group: -len(group[0]))


def _signature(text: str) -> frozenset[str]:
    """Threads' ids differ between ranks, and so do their idle helpers."""
    threads = [body.strip("\n") for body in _HEADING.split(text)[1:]] or [text]
    return frozenset(
        body
        for body in threads
        if "in _bootstrap_inner" not in body or not (_IDLE.match(body) or _OUR_THREAD.match(body))
    )
