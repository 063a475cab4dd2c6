"""Where `recorders watch` sends what it finds, apart from the terminal."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from recorders.base import Recorder
from recorders.config.schema import Config
from recorders.registry import create_recorders
from recorders.runs.watching.finding_command import FindingCommand

if TYPE_CHECKING:
    from recorders.report.html.live_pages import LivePages

#: A watcher that ends by itself waits this long for its last pages.
_LAST_PAGES_SECONDS = 600.0


@dataclass(kw_only=True)
class Outputs:
    """The recorders and pages that the options ask for."""

    config: Config
    #: By name. The command of `--on-finding` is among them.
    recorders: dict[str, Recorder]
    pages: LivePages | None


@contextlib.contextmanager
def open_outputs(
    config: Config,
    *,
    html_dir: str | None,
    on_finding: str | None,
    command_timeout_seconds: float,
    interval_seconds: float,
) -> Iterator[Outputs]:
    """Check the options and yield the outputs. At the end, let them finish their work.

    After an interrupt or an error, they get only `shutdown_seconds` for that.

    Raises:
        RecordersError: An option cannot be used.
    """
    recorders = create_recorders(config)
    command = None
    if on_finding is not None:
        command = FindingCommand(on_finding, command_timeout_seconds)
        recorders["on_finding"] = command.recorder()
    pages = None
    if html_dir is not None:
        from recorders.report.html.live_pages import LivePages

        pages = LivePages(html_dir, interval_seconds)
    pages_deadline = math.inf
    try:
        yield Outputs(config=config, recorders=recorders, pages=pages)
        if command:
            command.wait()
        pages_deadline = time.monotonic() + _LAST_PAGES_SECONDS
    finally:
        deadline = time.monotonic() + config.shutdown_seconds
        if command:
            command.stop(config.shutdown_seconds)
        if pages:
            pages.close(deadline if pages_deadline == math.inf else pages_deadline)
