"""The cache's directory, with one file for each run.

A file has a line for each of the run's latest answers: a checksum, then the question, the
conditions and the result, with tabs between them. The checksum also covers the run's files and our
code, so a stale line and a damaged one are passed over in the same way. A file is replaced whole,
so readers need no lock.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from recorders.journal.stores.base import Store
from recorders.runs.cache import codec
from recorders.runs.cache.conditions import Conditions, has_rings, has_slurm
from recorders.runs.checksums import checksum, code_checksum

MAX_BYTES = 256 << 20
_MAX_FILE_BYTES = 32 << 20
_MAX_ANSWERS_IN_FILE = 8
#: A file takes at least this much of a disk.
_BLOCK_BYTES = 4096
#: Nothing else in the directory is ever removed.
_OWN_NAME = re.compile(r"[0-9a-f]{32}\.answers(\.[0-9a-f]{8}\.draft)?")

#: Names a question, given a time before the run and one after it.
QuestionKey = Callable[[float, float], str]


class Cached(NamedTuple):
    """A result from the cache. The result itself may be None."""

    result: Any


class Cache:
    """This user's cache. Its directory is made when the first answer is kept."""

    def __init__(self) -> None:
        self.directory = _directory()
        self.has_grown = False

    def file_for(self, store: Store) -> CacheFile | None:
        """Look at a run's files. Do so before reading them, so that no change is missed.

        Returns None if the user has no home directory, or our code is not in files.

        Raises:
            OSError: The run cannot be listed.
        """
        return CacheFile(self, store) if os.path.isabs(self.directory) and code_checksum() else None

    def trim(self) -> None:
        """Remove the files that have been unused for longest, until the rest fit in `MAX_BYTES`."""
        if not self.has_grown:
            return
        files = []
        with contextlib.suppress(OSError), os.scandir(self.directory) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if _OWN_NAME.fullmatch(entry.name):
                        stat = entry.stat()
                        files.append((stat.st_mtime_ns, stat.st_size, entry.path))
        total_bytes = 0
        for _, size, path in sorted(files, reverse=True):
            total_bytes += max(size, _BLOCK_BYTES)
            if total_bytes > MAX_BYTES:
                with contextlib.suppress(OSError):
                    os.unlink(path)


class CacheFile:
    """The answers about one run, as its files were when this was made."""

    def __init__(self, cache: Cache, store: Store) -> None:
        # Recovering a dead process's ring adds a file, so that comes first.
        has_rings(store)
        location = store.location
        self._cache = cache
        self._store = store
        self._path = os.path.join(cache.directory, f"{checksum(location)}.answers")
        self._stamp = checksum(_software(), has_slurm(), location, store.versions()).encode()

    def load(self, key: QuestionKey) -> Cached | None:
        """Return the answer to a question, or None if there is none that is still true."""
        with contextlib.suppress(OSError, ValueError):
            for line in self._valid_lines():
                question, encoded_conditions, result = line.split(b"\t")
                conditions: Conditions = codec.decode(encoded_conditions)
                is_asked = question.decode() == key(conditions.start, conditions.end)
                if is_asked and conditions.hold_for(self._store):
                    with contextlib.suppress(OSError):
                        os.utime(self._path)
                    return Cached(codec.decode(result))
        return None

    def save(self, key: QuestionKey, conditions: Conditions, result: object) -> None:
        """Keep an answer, if it can be written."""
        draft = f"{self._path}.{os.urandom(4).hex()}.draft"
        question = key(conditions.start, conditions.end).encode()
        try:
            parts = (codec.encode(conditions.without_final_replies()), codec.encode(result))
            lines = [b"\t".join((question, *parts))]
            lines += [line for line in self._valid_lines() if not line.startswith(question)]
            del lines[_MAX_ANSWERS_IN_FILE:]
            while sum(map(len, lines)) > _MAX_FILE_BYTES:
                lines.pop()
            # Results hold tracebacks and metadata, which the run's own permissions may protect.
            os.makedirs(self._cache.directory, 0o700, exist_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.writelines(b"%b\t%b\n" % (self._checksum(line), line) for line in lines)
            os.replace(draft, self._path)
            self._cache.has_grown = True
        except (OSError, RecursionError, TypeError, ValueError):
            pass
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)

    def _valid_lines(self) -> Iterator[bytes]:
        try:
            with open(self._path, "rb") as file:
                is_ours = os.fstat(file.fileno()).st_uid == os.geteuid()
                data = file.read() if is_ours else b""
        except OSError:
            return
        for stored in data.split(b"\n"):
            expected, _, line = stored.partition(b"\t")
            if expected == self._checksum(line):
                yield line

    def _checksum(self, line: bytes) -> bytes:
        return hashlib.sha256(self._stamp + line).hexdigest().encode()


def _directory() -> str:
    if chosen := os.environ.get("RECORDERS_CACHE_DIR", "").strip():
        return os.path.abspath(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    return os.path.join(base, "recorders")


@functools.cache
def _software() -> str:
    """Return what stands for the code that works results out: ours, Python's and numpy's."""
    # Importing numpy, or the metadata that has its version, would take longer than the rest.
    numpy = importlib.util.find_spec("numpy")
    installed_ns = os.stat(numpy.origin).st_mtime_ns if numpy and numpy.origin else 0
    return checksum(code_checksum(), sys.version, installed_ns)
