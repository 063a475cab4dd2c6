"""The numbers that a config key accepts."""

from __future__ import annotations

import math
import sys
from typing import NamedTuple

from recorders.errors import ConfigError


class Range(NamedTuple):
    """Finite numbers above 0, unless it says otherwise."""

    allows_zero: bool = False
    least: float = 0.0
    #: Beyond the default, products such as seconds in nanoseconds could overflow.
    most: float = 1e100
    #: A number beyond these can only mean "as little as possible" or "as much", and is moved here.
    least_used: float = 0.0
    most_used: float = math.inf

    def nearest_used(self, number: float) -> float:
        """Returns what stands for a number that has passed `check`."""
        return min(max(number, self.least_used), self.most_used)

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
#: People write the largest float for "never".
SECONDS = Range(most=sys.float_info.max, most_used=POSITIVE.most)
SECONDS_OR_ZERO = SECONDS._replace(allows_zero=True)
#: A shorter interval would keep one of our threads, and so the GIL, busy all the time.
INTERVAL = SECONDS._replace(least_used=0.0001)
