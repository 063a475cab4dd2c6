"""What went wrong in a run, and on which process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    """A crash, a hang or a straggler, pinned on a process."""

    kind: Literal["crash", "hang", "straggler"]
    #: Stays the same while the finding's seconds and message change.
    id: str
    message: str
    rank: int | None = None
    role: str | None = None
    host: str | None = None
    step: int | None = None
    phase: str | None = None
    actor: str | None = None
    endpoint: str | None = None
    #: How long it hung, or what the straggler cost. Zero for a crash.
    seconds: float = 0.0
    #: When it began, in epoch seconds.
    time: float | None = None
    #: True for a hang that is still going on.
    ongoing: bool = False
    #: Further evidence as JSON values: a traceback, stacks, the ranks that waited.
    details: Mapping[str, Any] = field(default_factory=dict)
