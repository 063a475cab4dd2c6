"""The absl flags `--recorder_type` and `--recorder_spec`."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable
from typing import Any

from recorders.errors import ConfigError

__all__ = ["define_flags"]


def define_flags(flag_values: Any = None) -> None:
    """Defines the two flags on `flag_values`, or on absl's global `FLAGS`.

    A flag that is there already, ours or another library's, is left as it is.
    """
    from absl import flags

    values = flags.FLAGS if flag_values is None else flag_values
    if "recorder_type" not in values:
        flags.DEFINE_string(
            "recorder_type",
            None,
            "Where measurements go besides the journal, such as gcp:gcp. Commas select several.",
            flag_values=values,
        )
    if "recorder_spec" not in values:
        flags.DEFINE_multi_string(
            "recorder_spec",
            [],
            "An option of a recorder, as key=value or recorder.key=value. Repeat it for more.",
            flag_values=values,
        )


def is_flag_values(value: object) -> bool:
    """Whether the value is absl's `FlagValues`. Does not import absl."""
    flags = sys.modules.get("absl.flags")
    return flags is not None and isinstance(value, flags.FlagValues)


def read_flags(flag_values: Any, keys: Iterable[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags named like the keys: those left at their defaults, and those that were set."""
    if "recorder_type" not in flag_values:
        raise ConfigError(
            "These flags have no --recorder_type. "
            "Call measurement.define_flags() before the flags are parsed."
        )
    if not flag_values.is_parsed():
        logging.getLogger("recorders").warning(
            "The flags are not parsed yet, so their defaults are used. "
            "Call measurement.initialize(FLAGS) inside the function given to app.run()."
        )
    defaults: dict[str, Any] = {}
    given: dict[str, Any] = {}
    for key in keys:
        if key in flag_values:
            flag = flag_values[key]
            (defaults if flag.using_default_value else given)[key] = flag.value
    return defaults, given
