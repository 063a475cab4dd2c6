"""Fits users' names and the job's metadata into what a backend accepts."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable, Collection
from typing import Any

from recorders._text import printable
from recorders._threads.recorder_log import recorder_log
from recorders.analysis.metadata import flatten
from recorders.base import Update

_MAX_WARNINGS = 5


def label_key(name: str) -> str:
    """Returns the name as `[a-z][a-z0-9_]*`, which Cloud Monitoring and Prometheus both accept."""
    key = re.sub(r"[^a-z0-9_]", "_", name.lower())
    return key if key[:1].isalpha() else f"x{key}"


def label_value(value: Any, max_bytes: int = 1024) -> str:
    """Returns text as it is and anything else as JSON, cut to whole characters of UTF-8."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace")[:max_bytes].decode(errors="ignore")


class LabelNamer:
    """One namespace of a backend, such as its label keys. Two names never share a result.

    A name whose cleaned form is taken or reserved gets a suffix made from its own spelling. That
    is logged, and counted once as `<recorder>.renamed_labels`.
    """

    def __init__(
        self,
        recorder: str,
        clean: Callable[[str], str] = label_key,
        *,
        max_bytes: int = 100,
        reserved: Collection[str] = (),
    ) -> None:
        self._recorder = recorder
        self._clean = clean
        self._max_bytes = max_bytes
        self._given: dict[str, str] = {}
        self._owners: dict[str, str | None] = dict.fromkeys(reserved)
        self._dropped: set[str] = set()
        self._warnings = 0

    def get(self, name: str, update: Update) -> str:
        """Returns what the backend calls `name`: the same on every call."""
        if name not in self._given:
            wanted = given = label_value(self._clean(name), self._max_bytes)
            digest = zlib.crc32(name.encode(errors="backslashreplace"))
            while given in self._owners:
                given = f"{label_value(wanted, self._max_bytes - 5)}_{digest % 0x10000:04x}"
                digest += 1
            if given != wanted:
                owner = self._owners[wanted]
                rival = "is reserved" if owner is None else f"already stands for '{owner}'"
                update.count("renamed_labels", 1)
                self._warn(f"'{name}' is sent as '{given}', since '{wanted}' {rival}. Rename it.")
            self._given[name] = given
            self._owners[given] = name
        return self._given[name]

    def metadata(self, update: Update, *, limit: int, value_bytes: int = 1024) -> dict[str, str]:
        """Returns up to `limit` labels from the job's metadata, nested keys joined with dots.

        The rest are logged, and counted once as `<recorder>.dropped_labels`.
        """
        values = dict(flatten(update.job.metadata))
        names = sorted(values)
        if dropped := sorted(set(names[limit:]) - self._dropped):
            self._dropped.update(dropped)
            update.count("dropped_labels", len(dropped))
            self._warn(
                f"only {limit} metadata keys become labels; {len(dropped)} are left out, "
                f"from '{dropped[0]}' on. The journal keeps them all."
            )
        # A name that needs no cleaning keeps its spelling, in whatever order the keys were given.
        kept = sorted(names[:limit], key=lambda name: self._clean(name) != name)
        return {self.get(name, update): label_value(values[name], value_bytes) for name in kept}

    def _warn(self, message: str) -> None:
        self._warnings += 1
        if self._warnings <= _MAX_WARNINGS:
            recorder_log.warning("%s: %s", self._recorder, printable(message))
