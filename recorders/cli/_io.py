"""What the commands that read for a long time share: progress, and a file to write."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

from recorders.errors import JournalError
from recorders.journal.stores.locations import is_url

_BAR_DELAY_SECONDS = 0.5


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of done and total. A bar appears on a terminal once the work is slow."""
    due = time.monotonic() + _BAR_DELAY_SECONDS if sys.stderr.isatty() else float("inf")
    bar = None

    def advance(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and time.monotonic() >= due:
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            bar.add_task(description)
            bar.start()
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done, total=total or None)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()


@contextlib.contextmanager
def output(path: str) -> Iterator[BinaryIO]:
    """Open a file to write, or standard output for `-`.

    A file appears whole, and a failure leaves the old one as it was.
    """
    if path == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if is_url(path):
        raise JournalError(f"Cannot write {path}: give a local file, and copy it there.")
    # A device or a pipe cannot be replaced.
    special = os.path.exists(path) and not os.path.isfile(path)
    target = path if special else os.path.realpath(path)
    draft = target if special else f"{target}.{os.urandom(4).hex()}.draft"
    try:
        os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
        with open(draft, "wb") as file:
            yield file
        if not special:
            os.replace(draft, target)
    except OSError as error:
        raise JournalError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        if not special:
            with contextlib.suppress(OSError):
                os.unlink(draft)
