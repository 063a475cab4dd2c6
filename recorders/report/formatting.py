"""The number formats and short labels that all reports share. Everything is plain text."""

from __future__ import annotations

from datetime import datetime, timezone

from recorders._text import duration
from recorders.summary import Attempt, Incident

_SUFFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
#: A number from here to 1 would print as 1 with three digits.
_ROUNDS_TO_ONE = 0.9995
_ROUNDS_TO_A_MINUTE = 59.95


def percent(share: float) -> str:
    """Format a share with one decimal, never rounding it to nothing or to all."""
    if 0 < share < 1 - _ROUNDS_TO_ONE:
        return "<0.1%"
    if _ROUNDS_TO_ONE <= share < 1:
        return ">99.9%"
    return f"{share:.1%}"


def amount(number: float) -> str:
    """Format a number with three significant digits: `0.25`, `512`, `1.25M`."""
    for size, suffix in _SUFFIXES:
        if abs(number) >= size * _ROUNDS_TO_ONE:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def money(number: float) -> str:
    """Format a cost. It has no currency sign, since the price can be in any."""
    return f"{number:,.0f}" if number >= 1000 else f"{number:.2f}"


def count(number: int, noun: str) -> str:
    """Format a number with its noun: `1 step`, `1,200 steps`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def moment(epoch_s: float) -> str:
    """Format an instant in UTC, so that a report reads the same on every machine."""
    return datetime.fromtimestamp(epoch_s, timezone.utc).strftime("%Y-%m-%d %H:%M:%S")


def step_time(seconds: float) -> str:
    """Format a step's length, more finely than `duration` does."""
    if _ROUNDS_TO_ONE <= seconds < _ROUNDS_TO_A_MINUTE:
        return f"{seconds:.2f} s"
    return duration(seconds)


def signed(text: str, number: float) -> str:
    """Put the number's sign before the text of its size."""
    if not number:
        return text
    return ("+" if number > 0 else "-") + text


def shortened(text: str, limit: int) -> str:
    """Cut a text to at most that many characters, ending it with dots if it was longer."""
    return text if len(text) <= limit else text[: limit - 3] + "..."


def capitalized(text: str) -> str:
    """Make the first letter a capital, and leave the others as they are."""
    return text[:1].upper() + text[1:]


def attempt_outcome(attempt: Attempt) -> str:
    """Say how an attempt ended: `terminated (SIGTERM)`."""
    return f"{attempt.outcome} ({attempt.reason})" if attempt.reason else attempt.outcome


def attempt_steps(attempt: Attempt) -> str:
    """Give the steps that an attempt started: `501-1380`."""
    return "none" if attempt.first_step is None else f"{attempt.first_step}-{attempt.last_step}"


def incident_title(incident: Incident) -> str:
    """Say what an incident was, without its step."""
    if incident.kind == "restart":
        return incident.cause
    if incident.kind == "stall":
        return f"stall in {incident.cause}"
    return incident.kind
