"""The effective configuration of one process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any

from recorders._dataclasses import light_dataclass
from recorders.analysis.timeline.settings import Rates, StallLimits
from recorders.config.ranges import (
    INTERVAL,
    POSITIVE,
    SECONDS,
    SECONDS_OR_ZERO,
    ZERO_OR_MORE,
    Range,
)

#: A journal's header holds no larger rank.
_MAX_RANKS = 2**31 - 1


def _number(default: Any, accepted: Range) -> Any:
    """Declares a key whose range is not simply `POSITIVE`."""
    return field(default=default, metadata={"range": accepted})


@light_dataclass(frozen=True)
class Config:
    """Every key, after sources and overlays. The fields of `limits` and `rates` are keys too."""

    recorder_type: tuple[str, ...] = ()
    #: Options as given, flat: `project` or `gcp.project`. They may hold secrets.
    recorder_spec: Mapping[str, Any] = field(default_factory=dict, repr=False)
    run: str | None = None
    dir: str = "runs"
    metadata: Mapping[str, Any] = field(default_factory=dict)
    rank: int | None = _number(None, Range(allows_zero=True, most=_MAX_RANKS - 1))
    world_size: int | None = _number(None, Range(most=_MAX_RANKS))
    #: Only if it was set; otherwise the launcher's word counts.
    role: str | None = None
    #: The job's roles. Rank 0 of the first is the leader. Empty if not known.
    role_order: tuple[str, ...] = ()
    #: None leaves it to each recorder.
    interval_seconds: float | None = _number(None, INTERVAL)
    shutdown_seconds: float = _number(10.0, SECONDS_OR_ZERO)
    limits: StallLimits = field(default_factory=StallLimits)
    rates: Rates = field(default_factory=Rates)
    #: The lengths of the rolling windows. Google's dashboard shows the last three.
    window_seconds: tuple[int, ...] = (3600, 86400, 259200, 432000)
    #: End the process once it has been stalled this long, so that the scheduler restarts it.
    abort_after_seconds: float | None = _number(None, SECONDS_OR_ZERO)
    #: Record SIGTERM, then do what the process would have done.
    handle_sigterm: bool = False
    #: Save fatal signals' stacks even if faulthandler already writes them elsewhere.
    take_faulthandler: bool = False
    #: The time between drains of the ring, and between syncs of the journal.
    drain_seconds: float = _number(1.0, INTERVAL)
    #: How many events the ring holds; rounded up to a power of two. Each takes 32 bytes.
    ring_events: int = _number(131072, Range(most=2**32, most_used=2**26))
    ring_dir: str = "/dev/shm"
    #: Write the journal as immutable segments. None: only when `dir` is a URL.
    segments: bool | None = None
    #: The time between uploads of segments.
    upload_seconds: float = _number(60.0, INTERVAL)
    #: Maps a phrase in an error's message to the root cause that it means.
    root_cause_rules: Mapping[str, str] = field(default_factory=dict)
    #: None selects `host`, and `nvidia` where it can work.
    sampler_type: tuple[str, ...] | None = None
    #: Like `recorder_spec`.
    sampler_spec: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: The time between samples.
    sample_seconds: float = _number(10.0, Range(least=0.01))


_RANGES: Mapping[str, Range] = {
    **{key.name: key.metadata["range"] for key in fields(Config) if key.metadata},
    # The fields of `limits` and `rates`, which the analysis declares.
    "stall_after_seconds": SECONDS,
    "stall_limits": SECONDS,
    "accelerators_per_rank": ZERO_OR_MORE,
    "price_per_hour": ZERO_OR_MORE,
    "price_per_accelerator_hour": ZERO_OR_MORE,
}


def check_number(key: str, number: float) -> float:
    """Returns the number to use for a key, or for `key.entry`. Flags and `summarize` use it too.

    Raises:
        ConfigError: The key does not accept the number.
    """
    accepted = _RANGES.get(key.partition(".")[0], POSITIVE)
    accepted.check(key, number)
    return accepted.nearest_used(number)
