"""The settings that the ledger's arithmetic depends on. A journal's header keeps both."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from recorders._dataclasses import light_dataclass


@light_dataclass(frozen=True)
class StallLimits:
    """When a step or a phase counts as stalled."""

    stall_after_seconds: float = 60.0
    #: Seconds that replace the whole rule for one name: a phase, `step`, `first_step` or `other`.
    stall_limits: Mapping[str, float] = field(default_factory=dict)


@light_dataclass(frozen=True)
class Rates:
    """What turns time into throughput, utilisation and money. Amounts are the whole job's."""

    #: Used when steps carry no `tokens`, `samples` or `flops` value.
    tokens_per_step: float | None = None
    samples_per_step: float | None = None
    flops_per_step: float | None = None
    flops_per_token: float | None = None
    #: The peak FLOP/s of one accelerator.
    peak_flops: float | None = None
    #: One unless set.
    accelerators_per_rank: float | None = None
    price_per_hour: float | None = None
    price_per_accelerator_hour: float | None = None
