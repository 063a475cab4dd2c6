"""What one launcher says about this process, and the lenient reading of its variables."""

from __future__ import annotations

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

Environ = Mapping[str, str]


class LauncherInfo(NamedTuple):
    """One launcher's view. None or "" means that it does not say."""

    launcher: str
    #: A name for the job that all its ranks and restarts share. Not yet safe as a file name.
    run: str = ""
    job_id: str = ""
    rank: int | None = None
    world_size: int | None = None
    local_rank: int | None = None
    #: How many of its ranks are on this host.
    local_world_size: int | None = None
    replica: int | None = None
    role: str = ""
    #: The rank within `role`, where `rank` counts across roles.
    role_rank: int | None = None
    #: False if the launcher has several roles and this process is not in the first.
    first_role: bool = True
    host: str = ""
    #: How many hosts or pods it started processes on.
    host_count: int | None = None
    #: How many accelerators it gave this host or pod.
    host_accelerators: int | None = None
    metadata: Mapping[str, str] = MappingProxyType({})


def env_str(environ: Environ, *names: str) -> str:
    """Returns the first of these variables that is not blank, or ""."""
    return next((value for name in names if (value := environ.get(name, "").strip())), "")


def env_int(environ: Environ, *names: str) -> int | None:
    """Returns the first of these variables that holds a whole number from 0 to a billion."""
    for name in names:
        value = env_str(environ, name)
        if value.isascii() and value.isdigit() and len(value) <= 9:
            return int(value)
    return None


def env_json(environ: Environ, name: str) -> Any:
    """Returns the variable's JSON value, or None."""
    try:
        return json.loads(environ.get(name, ""))
    except (ValueError, RecursionError):
        return None
