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
_FRAME = re.compile(r'^ *File "(.*)", line (\d+),? in (.*)$', re.MULTILINE)
#: The standard library, installed packages, this library and generated code.
_LIBRARY = re.compile(
    r"/lib(64)?/python3[^/]*/|/(site|dist)-packages/|^<(?!string>|stdin>)|/trainer_hooks/|"
    r"/recorders/(capture/|_threads/|journal/|measurement\.py)"
)


def group_stacks(stacks: Mapping[_Key, str]) -> list[tuple[list[_Key], str]]:
    """Return each group's keys and its first one's text, the largest group first."""
    groups: dict[frozenset[str], tuple[list[_Key], str]] = {}
    for key, text in stacks.items():
        groups.setdefault(_signature(text), ([], text))[0].append(key)
    return sorted(groups.values(), key=lambda group: -len(group[0]))


def innermost_user_line(stacks: str) -> str | None:
    """Return the main thread's innermost line of the user's own code, as `path:line in name`."""
    for thread in reversed(_HEADING.split(stacks)):
        if "in _bootstrap_inner" in thread:
            continue
        for path, line, function in _FRAME.findall(thread):
            if not _LIBRARY.search(path):
                return f"{path}:{line} in {function}"
    return None


def _signature(text: str) -> frozenset[str]:
    """Return the stacks without what differs between ranks: threads' ids and idle helpers."""
    threads = [body.strip("\n") for body in _HEADING.split(text)[1:]] or [text]
    return frozenset(
        body
        for body in threads
        if "in _bootstrap_inner" not in body or not (_IDLE.match(body) or _OUR_THREAD.match(body))
    )
