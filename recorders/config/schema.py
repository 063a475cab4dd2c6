"""The effective configuration of one process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from recorders._text import printable
from recorders.analysis.timeline.settings import Rates, StallLimits
from recorders.errors import ConfigError


@dataclass(frozen=True)
class Config:
    """Every key, after sources and overlays. The fields of `limits` and `rates` are keys too."""

    recorder_type: tuple[str, ...] = ()
    #: Options as given, flat: `project` or `gcp.project`. They may hold secrets.
    recorder_spec: Mapping[str, Any] = field(default_factory=dict, repr=False)
    run: str | None = None
    dir: str = "runs"
    metadata: Mapping[str, Any] = field(default_factory=dict)
    rank: int | None = None
    world_size: int | None = None
    #: Only if it was set; otherwise the launcher's word counts.
    role: str | None = None
    #: The job's roles. Rank 0 of the first is the leader. Empty if not known.
    role_order: tuple[str, ...] = ()
    #: None leaves it to each recorder.
    interval_seconds: float | None = None
    shutdown_seconds: float = 10.0
    limits: StallLimits = field(default_factory=StallLimits)
    rates: Rates = field(default_factory=Rates)
    #: The lengths of the rolling windows. Google's dashboard shows the last three.
    window_seconds: tuple[int, ...] = (3600, 86400, 259200, 432000)
    #: End the process once it has been stalled this long, so that the scheduler restarts it.
    abort_after_seconds: float | None = None
    #: Record SIGTERM, then do what the process would have done.
    handle_sigterm: bool = False
    #: Save fatal signals' stacks even if faulthandler already writes them elsewhere.
    take_faulthandler: bool = False
    #: The time between drains of the ring, and between syncs of the journal.
    drain_seconds: float = 1.0
    #: How many events the ring holds; rounded up to a power of two. Each takes 32 bytes.
    ring_events: int = 131072
    ring_dir: str = "/dev/shm"
    #: Write the journal as immutable segments. None: only when `dir` is a URL.
    segments: bool | None = None
    #: The time between uploads of segments.
    upload_seconds: float = 60.0


def check_run_name(name: str) -> None:
    """Raises `ConfigError` unless the name is that of one directory directly inside `dir`."""
    if name.strip() in ("", ".", ".."):
        problem = "is not a directory's name"
    elif "/" in name or "\\" in name:
        problem = "has a slash in it"
    elif printable(name) != name:
        problem = "has a control character in it"
    elif len(name.encode()) > 255:
        problem = "is longer than 255 bytes"
    else:
        return
    raise ConfigError(
        f"The run name {name[:80]!r} {problem}. A run is one directory inside `dir`: "
        "set `run` to a plain name such as 'llama-7b', and put any path in `dir`."
    )
