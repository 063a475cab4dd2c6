"""Records exceptions, exit codes and signals as the way in which an attempt ends."""

from __future__ import annotations

import contextlib
import logging
import signal
from typing import Any

from recorders._encoding import clip
from recorders._text import printable
from recorders.capture import exception_details, ring_writer
from recorders.capture.collectives_thread import record_failed_collective
from recorders.capture.exception_details import origin
from recorders.capture.ring_writer import RingWriter
from recorders.events import Event

_log = logging.getLogger("recorders")
#: These steer a program; they do not say that anything broke.
CONTROL_FLOW = (StopIteration, StopAsyncIteration, GeneratorExit)
#: Optuna ends a trial early by raising this, and catches it.
_PRUNED_TRIAL = "TrialPruned"
#: After this many failures in calls, only the 100th, 1,000th and so on are written down.
_RECORDED_CALL_FAILURES = 20
_POWERS_OF_TEN = frozenset(10**exponent for exponent in range(2, 19))
#: A signal handler may raise in the middle of our work, as PyTorch's does when a worker dies.
_TRIES = 3


def is_control_flow(exception: BaseException) -> bool:
    """Says whether the exception is meant to be caught, and so is no failure."""
    if isinstance(exception, CONTROL_FLOW):
        return True
    return any(base.__name__ == _PRUNED_TRIAL for base in type(exception).__mro__)


def record_failure(exception: BaseException) -> None:
    """Records that an exception ends the attempt. Never raises, and records each exception once.

    Args:
        exception: `KeyboardInterrupt` counts as the signal that it is, and `SystemExit` by its
            code. `StopIteration`, `GeneratorExit` and Optuna's `TrialPruned` are no failures.
    """
    if not is_control_flow(exception):
        record_uncaught(exception)


def record_uncaught(exception: BaseException) -> None:
    """Records an exception of any kind as the attempt's end. Never raises."""
    writer = ring_writer.current()
    if not writer:
        return
    for _ in range(_TRIES):
        with contextlib.suppress(Exception):
            if origin(exception).get("recorded") != writer.id:
                _write_ending(writer, exception)
            return
    ring_writer.count("bad_events")


def _write_ending(writer: RingWriter, exception: BaseException) -> None:
    if isinstance(exception, KeyboardInterrupt):
        record_signal(signal.SIGINT)
    elif isinstance(exception, SystemExit):
        record_exit_code(exception.code)
    else:
        # Formatting reads source files and runs the user's `__str__`, which may hang or raise.
        details = {**exception_details.outline(exception), "fatal": True}
        draft = writer.note(Event.FAILURE, details, is_draft=True)
        try:
            origin(exception)["recorded"] = writer.id
            record_failed_collective(writer, details["message"])
            details = {**details, **_describe(exception)}
        finally:
            writer.complete(draft, details)
    origin(exception)["recorded"] = writer.id


def _describe(exception: BaseException) -> dict[str, Any]:
    for _ in range(_TRIES):
        with contextlib.suppress(Exception):
            return exception_details.describe(exception)
    return {}


def record_unwinding(writer: RingWriter, exception: BaseException) -> None:
    """Records an exception whose `except` or `finally` block is stuck. It may yet be survived."""
    with contextlib.suppress(Exception):
        details = {**exception_details.outline(exception), **_describe(exception)}
        writer.note(Event.FAILURE, {**details, "fatal": False, "unwinding": True})


def record_exit_code(code: object) -> None:
    """Records a failure, unless `sys.exit` would take the code for a success."""
    writer = ring_writer.current()
    if writer and code is not None and not (isinstance(code, int) and code == 0):
        writer.note(Event.EXIT, {"code": int(code) if isinstance(code, int) else 1})


def record_signal(number: int) -> None:
    """Records that the process was told to stop, so that its outcome is `terminated`.

    Args:
        number: The signal, such as `signal.SIGTERM`.
    """
    if writer := ring_writer.current():
        try:
            writer.announce_ending(failed=True)
            writer.note(Event.EXIT, {"signal": signal.Signals(number).name})
        except Exception:
            ring_writer.count("bad_events")


def call_failed(exception: Exception, actor: str, endpoint: str) -> None:
    """Names the call on the exception and, if it is the innermost, in the log and the journal."""
    where = f"actor {printable(actor)}, endpoint {printable(endpoint)}"
    known = origin(exception)
    is_innermost = "actor" not in known
    note = f"Raised in {where}." if is_innermost else f"Called from {where}."
    notes = getattr(exception, "__notes__", [])
    if note not in notes:
        # What `add_note` does, which Python 3.10 lacks.
        object.__setattr__(exception, "__notes__", [*notes, note])
    if not is_innermost:
        return
    known.update(actor=clip(actor), endpoint=clip(endpoint))
    writer = ring_writer.current()
    if writer:
        writer.counts["failed_calls"] += 1
        failures = writer.counts["failed_calls"]
        if failures > _RECORDED_CALL_FAILURES and failures not in _POWERS_OF_TEN:
            return
    details = {**exception_details.outline(exception), **_describe(exception), "fatal": False}
    if writer:
        writer.note(Event.FAILURE, details)
    _log.error("Failure in %s: %s: %s", where, details["type"], printable(details["message"]))
