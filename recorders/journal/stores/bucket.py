"""A run's directory in object storage, through fsspec."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from recorders._threads import BackgroundThread
from recorders._threads.private_random import isolate_sdk_random
from recorders.errors import ConfigError
from recorders.journal.stores.base import Store

#: By scheme: the extra, and the module that it installs.
_SCHEMES = {"gs": ("gcs", "gcsfs"), "s3": ("s3", "s3fs")}
_SYNONYMS = {"gcs": "gs", "s3a": "s3"}
#: What a listing says of an object's content, in Cloud Storage and in S3.
_VERSION_KEYS = ("size", "generation", "md5Hash", "ETag")


class _Inline(concurrent.futures.ThreadPoolExecutor):
    """Runs work at once. Python's own pools refuse it at exit, when the last upload needs one."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


#: By pid, since a forked child has no thread to run its parent's.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    """Returns our own event loop, so that our use of fsspec never holds up the job's.

    Raises RuntimeError or OSError at a limit on threads or descriptors. A later call tries again.
    """
    pid = os.getpid()
    if pid not in _loops:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(_Inline())
        try:
            BackgroundThread("storage", loop.run_forever).start()
        except RuntimeError:
            loop.close()
            raise
        if _loops.setdefault(pid, loop) is not loop:
            loop.call_soon_threadsafe(loop.stop)
    return _loops[pid]


class _Connection:
    """A file system that is made when first needed, and made again after a failure."""

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        self._lock = threading.Lock()
        # Now if possible: some versions of Python refuse to start a thread at exit.
        with contextlib.suppress(RuntimeError, OSError):
            _loop()
        self._system: Any = None

    @contextlib.contextmanager
    def use(self) -> Iterator[Any]:
        try:
            with self._lock:
                system = self._system or self._connect()
                self._system = system
            yield system
        except FileNotFoundError:
            raise
        except Exception as error:
            # At exit, the library may have closed its session before we are done with it.
            self._system = None
            raise OSError(f"{type(error).__name__}: {error}") from error

    def _connect(self) -> Any:
        isolate_sdk_random()
        options = {"loop": _loop(), "skip_instance_cache": True, "use_listings_cache": False}
        if self._scheme == "s3":
            return importlib.import_module("s3fs").S3FileSystem(**options)
        if os.environ.get("STORAGE_EMULATOR_HOST"):
            options["token"] = "anon"
        # Not the class at gcsfs's top level, which asks a second API about each bucket.
        return importlib.import_module("gcsfs.core").GCSFileSystem(**options)


def check_url(url: str) -> tuple[str, str]:
    """Returns a URL's scheme and path, without any I/O. Raises ConfigError if it is unusable."""
    scheme, _, path = url.partition("://")
    scheme = _SYNONYMS.get(scheme.lower(), scheme.lower())
    path = path.rstrip("/")
    bucket = path.partition("/")[0]
    if scheme not in _SCHEMES or not bucket or "@" in bucket:
        raise ConfigError(
            f"A directory that starts with {scheme}:// cannot be used. Give a path, "
            "gs://BUCKET/PATH or s3://BUCKET/PATH, with credentials in the environment."
        )
    extra, module = _SCHEMES[scheme]
    if not importlib.util.find_spec(module):
        raise ConfigError(
            f"{scheme}:// needs the extra {extra!r}, which is not installed. In a clone of "
            f'recorders, run: pip install ".[{extra}]"'
        )
    return scheme, path


class Bucket:
    """Objects under one prefix."""

    def __init__(self, url: str, connection: _Connection | None = None) -> None:
        """Checks the URL without any I/O. Raises ConfigError for one that cannot be used."""
        scheme, self._path = check_url(url)
        self._scheme = scheme
        self._connection = connection or _Connection(scheme)

    @property
    def location(self) -> str:
        return f"{self._scheme}://{self._path}"

    def files(self, prefix: str = "") -> dict[str, int]:
        listed = self._list(prefix).items()
        return {name: int(item["size"]) for name, item in listed if item["type"] == "file"}

    def versions(self) -> dict[str, str]:
        return {
            name: " ".join(str(item.get(key)) for key in _VERSION_KEYS)
            for name, item in self._list("").items()
            if item["type"] == "file"
        }

    def modified_times(self) -> dict[str, float]:
        times = {}
        for name, item in self._list("").items():
            # S3 gives a datetime, and Cloud Storage gives RFC 3339 text.
            moment = item.get("LastModified") or item.get("updated")
            with contextlib.suppress(ValueError):
                if isinstance(moment, str):
                    moment = datetime.fromisoformat(moment.replace("Z", "+00:00"))
                if isinstance(moment, datetime):
                    times[name] = moment.timestamp()
        return times

    def children(self) -> list[Store]:
        names = sorted(name for name, item in self._list("").items() if item["type"] != "file")
        return [Bucket(f"{self.location}/{name}", self._connection) for name in names]

    def read(self, name: str, offset: int, size: int) -> bytes:
        with self._connection.use() as system:
            data: bytes = system.cat_file(f"{self._path}/{name}", start=offset, end=offset + size)
        return data

    def create(self, name: str, data: bytes) -> None:
        with self._connection.use() as system:
            system.pipe_file(f"{self._path}/{name}", data)

    def delete(self, name: str) -> None:
        with self._connection.use() as system:
            system.rm_file(f"{self._path}/{name}")

    def _list(self, prefix: str) -> dict[str, Any]:
        """Lists what is directly inside. With a prefix, the store leaves other ranks' files out."""
        try:
            with self._connection.use() as system:
                if prefix:
                    items = system.find(self._path, prefix=prefix, detail=True).values()
                else:
                    items = system.ls(self._path, detail=True)
        except FileNotFoundError:
            return {}
        named = ((item["name"].rstrip("/").rpartition("/"), item) for item in items)
        return {name: item for (parent, _, name), item in named if parent == self._path}
