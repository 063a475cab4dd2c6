"""Times as people and programs write them, to and from exact epoch nanoseconds."""

from __future__ import annotations

import functools
import re
from datetime import datetime, timedelta
from decimal import Context, Decimal

_EPOCH = datetime(1970, 1, 1)
#: The year 2116. Nanoseconds are stored in 64 bits, and differences of them too.
LIMIT_NS = 2**62
_STAMP = re.compile(
    r"(\d{4}-\d\d-\d\d)(?:[Tt ](\d\d:\d\d)(?::(\d\d)(?:[.,](\d+))?)?)?"
    r" ?(?:[Zz]|UTC|GMT|([+-])(\d\d)(?::?([0-5]\d))?)?",
    re.ASCII,
)
NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,3})?", re.ASCII)
_EXACT = Context(prec=40)


@functools.lru_cache(maxsize=4096)
def _minute(date: str, clock: str | None, sign: str | None, hours: str, minutes: str) -> int:
    """Epoch seconds."""
    seconds = (datetime.fromisoformat(f"{date}T{clock or '00:00'}") - _EPOCH) // timedelta(0, 1)
    if sign:
        if int(hours) > 23:
            raise ValueError("the zone's offset is a day or more")
        seconds -= int(sign + "1") * (int(hours) * 3600 + int(minutes or 0) * 60)
    return seconds


def parse_time(text: str) -> int:
    """Reads epoch seconds or RFC 3339; with no zone, that is UTC. ValueError gives the cause."""
    whole, _, fraction = text.partition(".")
    if len(text) < 21 and len(fraction) < 10 and text.isascii() and (whole + fraction).isdigit():
        time = int(whole + fraction.ljust(9, "0"))
    elif stamp := _STAMP.fullmatch(text := text.strip()):
        date, clock, second, fraction, *zone = stamp.groups()
        if int(second or 0) > 60:
            raise ValueError("a minute has no such second")
        seconds = _minute(date, clock, *zone) + int(second or 0)
        time = seconds * 10**9 + int((fraction or "")[:9].ljust(9, "0"))
    elif len(text) < 64 and NUMBER.fullmatch(text):
        time = int(Decimal(text).scaleb(9, _EXACT))
    else:
        raise ValueError("give epoch seconds or RFC 3339, such as 2026-01-01T09:30:00Z")
    if not 0 <= time < LIMIT_NS:
        raise ValueError("it is outside the years 1970 to 2115; a number counts seconds")
    return time


def format_time(epoch_ns: int) -> str:
    """Epoch seconds as a JSON number, with every digit."""
    whole, fraction = divmod(abs(epoch_ns), 10**9)
    return f"{'-' * (epoch_ns < 0)}{whole}.{f'{fraction:09}'.rstrip('0') or '0'}"
