"""Records exceptions, with the phase and the call that they came from."""

from __future__ import annotations

import logging
import signal
from types import TracebackType
from typing import Any

from recorders._encoding import clip
from recorders._text import printable
from recorders.capture import ring_writer
from recorders.events import Event

_log = logging.getLogger("recorders")
#: These steer a program; they do not say that anything broke.
CONTROL_FLOW = (StopIteration, StopAsyncIteration, GeneratorExit)
#: After this many failures in calls, only the 100th, 1,000th and so on are written down.
_RECORDED_CALL_FAILURES = 20

#: What we know of an exception is kept on it, as plain values that pickle. A table beside it
#: would either keep it alive, with its frames and their tensors, or mistake a later exception at
#: the same address for it.
_ORIGIN = "_recorders_origin"


def _deepest(exception: BaseException) -> TracebackType | None:
    link = exception.__traceback__
    while link and link.tb_next:
        link = link.tb_next
    return link


def origin(exception: BaseException) -> dict[str, Any]:
    """What is known of it, for a phase or call to add to as the exception passes through."""
    known: dict[str, Any] = vars(exception).setdefault(_ORIGIN, {})
    return known


def _first_in_group(exception: BaseException) -> BaseException | None:
    """A task group raises its tasks' exceptions as one."""
    inner = getattr(exception, "exceptions", None)
    first = inner[0] if isinstance(inner, tuple) and inner else None
    return first if isinstance(first, BaseException) else None


def _details(exception: BaseException, *, fatal: bool) -> dict[str, Any]:
    import traceback

    try:
        message = str(exception)
    except Exception:
        message = "(its message could not be printed)"
    link = _deepest(exception)
    code = link and link.tb_frame.f_code
    place = f"{code.co_filename}:{link.tb_lineno} in {code.co_name}" if link and code else ""
    lines = "".join(traceback.format_exception(exception))
    if len(lines) > 8000:
        lines = f"{lines[:5000]}\n...\n{lines[-3000:]}"
    details: dict[str, Any] = {}
    cause: BaseException | None = exception
    for _ in range(8):
        if cause is not None:
            details = {**vars(cause).get(_ORIGIN, {}), **details}
            cause = cause.__cause__ or _first_in_group(cause) or cause.__context__
    details.pop("recorded", None)
    return {
        "type": clip(type(exception).__name__),
        "message": clip(message, 2000),
        "place": clip(place, 1000),
        "traceback": clip(lines, 12000),
        "fatal": fatal,
        **details,
    }


def record_failure(exception: BaseException) -> None:
    """Records that this exception ends the attempt. Never raises; once for each exception.

    `KeyboardInterrupt` counts as the signal that it is, and `SystemExit` by its code.
    """
    try:
        target = ring_writer.current()
        if not target or isinstance(exception, CONTROL_FLOW):
            return
        if origin(exception).get("recorded") == target.id:
            return
        origin(exception)["recorded"] = target.id
        if isinstance(exception, KeyboardInterrupt):
            record_signal(signal.SIGINT)
        elif isinstance(exception, SystemExit):
            record_exit_code(exception.code)
        else:
            target.note(Event.FAILURE, _details(exception, fatal=True))
    except Exception:
        ring_writer.count("bad_events")


def record_exit_code(code: object) -> None:
    """Takes what `sys.exit` takes."""
    if (target := ring_writer.current()) and code is not None and code != 0:
        target.note(Event.EXIT, {"code": int(code) if isinstance(code, int) else 1})


def record_signal(number: int) -> None:
    """Records that the process was told to stop, so that its outcome is `terminated`."""
    if target := ring_writer.current():
        try:
            target.note(Event.EXIT, {"signal": signal.Signals(number).name})
        except Exception:
            ring_writer.count("bad_events")


def call_failed(exception: Exception, actor: str, endpoint: str) -> None:
    """Names the call on the exception and, if it is the innermost, in the log and the journal."""
    where = f"actor {printable(actor)}, endpoint {printable(endpoint)}"
    known = origin(exception)
    innermost = "actor" not in known
    note = f"Raised in {where}." if innermost else f"Called from {where}."
    notes = getattr(exception, "__notes__", [])
    if note not in notes:
        # What `add_note` does, which Python 3.10 lacks.
        object.__setattr__(exception, "__notes__", [*notes, note])
    if not innermost:
        return
    known.update(actor=clip(actor), endpoint=clip(endpoint))
    target, seen = ring_writer.current(), 0
    if target:
        target.counts["failed_calls"] += 1
        seen = target.counts["failed_calls"]
    if seen <= _RECORDED_CALL_FAILURES or (seen >= 100 and str(seen).rstrip("0") == "1"):
        details = _details(exception, fatal=False)
        _log.error("Failure in %s: %s: %s", where, details["type"], printable(details["message"]))
        if target:
            target.note(Event.FAILURE, details)
