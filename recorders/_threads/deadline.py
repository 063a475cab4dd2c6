"""Runs work on a thread that can be given up on."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from recorders._threads.background import BackgroundThread

_Result = TypeVar("_Result")


def start_with_deadline(work: Callable[[], _Result], seconds: float) -> Callable[[], _Result]:
    """Starts the work on a thread of its own.

    Returns a function that waits for it, then returns or raises what it did, or raises
    `TimeoutError` once `seconds` have passed.
    """
    deadline = time.monotonic() + seconds
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = BackgroundThread("deadline", run)
    thread.start()

    def wait() -> _Result:
        # Work that gives up at the deadline has a better message than ours.
        thread.join(max(deadline - time.monotonic(), 0) + 0.5)
        if not outcome.done():
            raise TimeoutError(f"It did not finish within {seconds:g} s.")
        return outcome.result()

    return wait
