"""The numbers that a config key accepts."""

from __future__ import annotations

import math
from dataclasses import dataclass

from recorders.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Range:
    """Finite numbers above 0, unless it says otherwise."""

    allows_zero: bool = False
    least: float = 0.0
    #: Beyond the default, products such as seconds in nanoseconds could overflow.
    most: float = 1e100

    def check(self, key: str, number: float) -> None:
        """Raises `ConfigError` unless the number is in the range."""
        if self.allows_zero and number == 0:
            return
        shown = f"{number:g}" if isinstance(number, float) or abs(number) < 10**300 else "huge"
        if not 0 < number < math.inf:
            least = "0 or more" if self.allows_zero else "above 0"
            raise ConfigError(f"{key} is {shown}. Give a finite number, {least}.")
        if number < self.least:
            raise ConfigError(f"{key} is {shown}, which cannot work. Give at least {self.least}.")
        if number > self.most:
            raise ConfigError(f"{key} is {shown}, which cannot work. Give at most {self.most}.")


POSITIVE = Range()
ZERO_OR_MORE = Range(allows_zero=True)
