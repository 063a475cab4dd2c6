"""Reads the fields of an imported object. Each function's ValueError names the field and cause."""

from __future__ import annotations

import difflib
import json
import re
import signal
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from recorders._encoding import NO_STEP, clip
from recorders.events import Event
from recorders.interchange.json_stream import Digits, plain
from recorders.interchange.timestamps import NUMBER, parse_time


def shown(value: Any) -> str:
    """Returns the value for a message: short, and with nothing that a terminal acts on."""
    text = str(value) if isinstance(value, Digits) else json.dumps(plain(value))
    return text if len(text) <= 60 else text[:57] + "..."


def shown_list(values: Iterable[str]) -> str:
    """Returns the first few values, in order, for a message."""
    return ", ".join(map(shown, sorted(values)[:10]))


def absent(value: Any) -> bool:
    """Says whether a field counts as left out."""
    return value is None or value == ""


def time(value: Any, field: str = "time") -> int:
    """Reads a time, as epoch nanoseconds."""
    if absent(value):
        raise ValueError(f'"{field}" is missing')
    try:
        return parse_time(str(value))
    except ValueError as error:
        raise ValueError(f'"{field}" cannot be {shown(value)}: {error}') from None


def whole(value: Any, field: str, low: int = NO_STEP + 1, high: int = -NO_STEP - 1) -> int:
    """Reads a whole number from `low` to `high`."""
    number = value
    if isinstance(value, str) and len(value) < 64 and NUMBER.fullmatch(value.strip()):
        exact = Decimal(value)
        number = int(exact) if exact == int(exact) else None
    if type(number) is not int:
        raise ValueError(f'"{field}" must be a whole number, not {shown(value)}')
    if not low <= number <= high:
        raise ValueError(f'"{field}" must be from {low} to {high}, not {shown(value)}')
    return number


def number(value: Any, field: str) -> float:
    """Reads a float, and also NaN and the infinities, which strict JSON has only as strings."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{shown(field)} must be a number, not {shown(value)}") from None


def seconds(value: Any, field: str) -> float:
    """Reads a length of time."""
    if not 0 <= (amount := number(value, field)) < 1e9:
        raise ValueError(f'"{field}" must be a length of time in seconds, not {shown(value)}')
    return amount


def text(value: Any, field: str) -> str:
    """Reads text exactly as it is."""
    if isinstance(value, dict | list | bool):
        raise ValueError(f'"{field}" must be text, not {shown(value)}')
    return "" if value is None else clip(str(value), 1024)


def tidy(value: Any, field: str) -> str:
    """Reads text that may have been typed. Outer spaces and the form of accents do not count."""
    return unicodedata.normalize("NFC", text(value, field)).strip()


def mapping(value: Any, field: str) -> dict[str, Any]:
    """Reads a JSON object."""
    if not (absent(value) or isinstance(value, dict)):
        raise ValueError(f'"{field}" must be a JSON object, not {shown(value)}')
    return value or {}


def signal_name(value: Any, field: str) -> str:
    """Reads a signal, such as `SIGTERM`, `term`, 15 or `subprocess`'s -15, and returns its name."""
    given = text(value, field).strip()
    if not NUMBER.fullmatch(given):
        name = "SIG" + given.upper().removeprefix("SIG")
        return name if name in signal.Signals.__members__ else given
    number = abs(whole(given, field))
    if number not in signal.valid_signals():
        raise ValueError(f'"{field}" cannot be {shown(value)}: give a name such as "SIGTERM"')
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def event(value: Any) -> Event:
    """Reads the name of an event, in any letter case."""
    if absent(value):
        raise ValueError('"event" is missing')
    name = re.sub("[- ]", "_", text(value, "event").strip().upper().removeprefix("EVENT."))
    if name not in Event.__members__:
        close = difflib.get_close_matches(name, list(Event.__members__), 1)
        hint = (
            f"did you mean {close[0]}?" if close else "events are START_JOB, START_STEP and so on"
        )
        raise ValueError(f"unknown event {shown(value)} ({hint})")
    return Event[name]
