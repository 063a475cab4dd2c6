"""What commands share: options for times, rates and recorders, and their kinds of output."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, TypeVar

import click

from recorders.analysis.timeline.settings import Rates
from recorders.interchange.timestamps import parse_time

_Command = TypeVar("_Command", bound=Callable[..., None])

_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_AGE_PART = r"(\d{1,9}(?:\.\d+)?) ?(min|[smhdw]) ?"
_MAX_RATE = 1e30
_RATE_HELP = {
    "tokens_per_step": "Tokens in a step, over all ranks.",
    "samples_per_step": "Samples in a step, over all ranks.",
    "flops_per_step": "FLOPs in a step, over all ranks.",
    "flops_per_token": "FLOPs for each token, in place of --flops-per-step.",
    "peak_flops": "Peak FLOP/s of one accelerator, for MFU.",
    "accelerators_per_rank": "Accelerators that each rank drives.",
    "price_per_hour": "What the whole job costs an hour.",
    "price_per_accelerator_hour": "What one accelerator costs an hour.",
}

recorder_spec_option = click.option(
    "--recorder-spec",
    "--recorder_spec",
    multiple=True,
    metavar="KEY=VALUE",
    help="An option of a recorder. Repeat it for more.",
)


def time_option(flag: str, help_text: str) -> Callable[[_Command], _Command]:
    """Return a decorator for an option that takes a time or an age, and gives epoch seconds."""
    return click.option(flag, metavar="TIME", callback=_parse_moment, help=help_text)


def exclude_option(function: _Command) -> _Command:
    """Add `--exclude START END`, which gives pairs of epoch seconds."""
    option = click.option(
        "--exclude",
        nargs=2,
        multiple=True,
        metavar="START END",
        callback=_parse_intervals,
        help="Count this interval, such as planned maintenance, as no time. May be repeated.",
    )
    return option(function)


def rate_options(function: _Command) -> _Command:
    """Add an option for each field of `Rates`."""
    for item in reversed(fields(Rates)):
        flag = "--" + item.name.replace("_", "-")
        help_text = _RATE_HELP.get(item.name)
        option = click.option(flag, type=float, callback=_check_rate, metavar="N", help=help_text)
        function = option(function)
    return function


def check_window(since: float | None, until: float | None, suffix: str = "") -> None:
    """Refuse a window that ends before it begins. `suffix` ends the names of its two options."""
    if since is not None and until is not None and since >= until:
        raise click.UsageError(f"--since{suffix} must be before --until{suffix}.")


def print_json(data: dict[str, Any]) -> None:
    """Print one object of strict JSON."""
    click.echo(json.dumps(data, indent=2, allow_nan=False))


def _parse_intervals(
    context: click.Context, option: click.Parameter, texts: Sequence[tuple[str, str]]
) -> list[tuple[float, float]]:
    intervals = [(_epoch_seconds(start), _epoch_seconds(end)) for start, end in texts]
    if any(start >= end for start, end in intervals):
        raise click.BadParameter("START must be before END.")
    return intervals


def _parse_moment(
    context: click.Context, option: click.Parameter, text: str | None
) -> float | None:
    return None if text is None else _epoch_seconds(text)


def age_seconds(text: str) -> float | None:
    """Return the seconds in a length of time such as `1h30m`, or None if the text is not one."""
    age = text.strip().lower()
    if not re.fullmatch(f"(?:{_AGE_PART})+", age):
        return None
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_AGE_PART, age))


def _epoch_seconds(text: str) -> float:
    age = text.strip().lower().removesuffix(" ago")
    if age == "now":
        return time.time()
    if (seconds := age_seconds(age)) is not None:
        return time.time() - seconds
    try:
        return parse_time(text) / 1e9
    except ValueError as error:
        raise click.BadParameter(f"{text!r}: {error}. An age such as 24h works too.") from None


def _check_rate(
    context: click.Context, option: click.Parameter, value: float | None
) -> float | None:
    if value is not None and not (math.isfinite(value) and 0 <= value < _MAX_RATE):
        raise click.BadParameter(f"{value} is not an amount. Give a number, zero or more.")
    return value
