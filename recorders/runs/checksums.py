"""Checksums that tell whether two readers have the same code, or the same files."""

from __future__ import annotations

import functools
import hashlib
import json
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def checksum(*parts: object) -> str:
    """Return 32 hex digits that stand for these JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@functools.cache
def code_checksum() -> str:
    """Return a checksum of our source. Unlike the version, it changes with a checkout's edits."""
    digest = hashlib.sha256()
    # An installation without sources has the compiled files in their place.
    paths = sorted(_PACKAGE.rglob("*.py")) or sorted(_PACKAGE.rglob("*.pyc"))
    for path in paths:
        # An editor may leave a link that leads nowhere.
        if path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16] if paths else ""
