"""Tells a directory of this machine from one in object storage. Nothing here does I/O.

A location is a path, a `file://` URL, which stands for a path, or the URL of a bucket.
"""

from __future__ import annotations

import os
import re

#: `file:///data` and `file://localhost/data` both mean `/data`.
_FILE_SCHEME = re.compile(r"\Afile://(?:localhost(?=/))?", re.IGNORECASE)


def is_url(location: str) -> bool:
    """Says whether the location is outside the file system. A `file://` URL is not."""
    return "://" in location and not _FILE_SCHEME.match(location)


def local_path(location: str) -> str | None:
    """Returns the location as an absolute path, or None if it is outside the file system."""
    return None if is_url(location) else absolute_path(location)


def absolute_path(path: str) -> str:
    """Returns a path or a `file://` URL as an absolute path, with `~` expanded."""
    return os.path.abspath(os.path.expanduser(_FILE_SCHEME.sub("", path)))


def run_location(directory: str, run: str) -> str:
    """Returns `DIR/RUN`, in a form that stays right if the working directory changes."""
    if is_url(directory):
        scheme, _, path = directory.partition("://")
        return f"{scheme}://{path.rstrip('/')}/{run}"
    return os.path.join(absolute_path(directory), run)


def last_part(location: str) -> str:
    """Returns the own name of the directory that a store's location stands for."""
    return location.rpartition("/")[2]
