"""Turns an exception into the details of a `FAILURE` event."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Any

from recorders._encoding import clip
from recorders.config.masking import known_secrets, mask_secrets

#: What we know of an exception is kept on it, as plain values that pickle. A table beside it
#: would either keep it alive, with its frames and their tensors, or mistake a later exception at
#: the same address for it.
_ORIGIN = "_recorders_origin"
_ORIGIN_DETAILS = ("phase", "actor", "endpoint")
_MAX_CHAIN = 8
_SHOWN_CAUSES = 4
_MESSAGE_BYTES = 2000
_CAUSE_MESSAGE_BYTES = 1000
_PLACE_BYTES = 1000
_TRACEBACK_BYTES = 8000
#: Secrets are looked for in this much of a text, so that the last cut leaves no half of one.
_MASKED_BYTES = 32_000
_ELLIPSIS = "\n...\n"
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/")
_OUR_PACKAGES = ("recorders", "trainer_hooks")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def origin(exception: BaseException) -> dict[str, Any]:
    """Returns what is known of an exception, for a phase or call to add to as it passes."""
    known: dict[str, Any] = vars(exception).setdefault(_ORIGIN, {})
    return known


def outline(exception: BaseException) -> dict[str, Any]:
    """Returns the details that take no I/O and run none of the user's code."""
    texts = [argument for argument in exception.args if type(argument) is str]
    links = list(_traceback_links(exception))
    details: dict[str, Any] = {
        "type": clip(type(exception).__name__),
        "module": clip(str(type(exception).__module__)),
        "message": _fit_to_keep(" ".join(texts), _MESSAGE_BYTES, secrets=()),
        "place": _place(links[-1]) if links else "",
    }
    if users := [link for link in links if _is_users_code(link)]:
        details["user_line"] = _place(users[-1])
    for chained in (exception, *_causes(exception, suppressed=True)):
        known = vars(chained).get(_ORIGIN, {})
        for key in _ORIGIN_DETAILS:
            if key in known:
                details.setdefault(key, known[key])
    return details


def describe(exception: BaseException) -> dict[str, Any]:
    """Returns the message, the traceback and the causes. May block or raise."""
    import traceback

    secrets = known_secrets([str(word) for word in getattr(sys, "argv", ())], os.environ)
    formatted = "".join(traceback.format_exception(exception))
    details: dict[str, Any] = {
        "message": _message(exception, _MESSAGE_BYTES, secrets),
        "traceback": _fit_to_keep(formatted, _TRACEBACK_BYTES, secrets),
    }
    if causes := _causes(exception, suppressed=False)[:_SHOWN_CAUSES]:
        details["chain"] = [
            {
                "type": clip(type(cause).__name__),
                "message": _message(cause, _CAUSE_MESSAGE_BYTES, secrets),
            }
            for cause in causes
        ]
    return details


def _message(exception: BaseException, max_bytes: int, secrets: Sequence[str]) -> str:
    try:
        return _fit_to_keep(str(exception), max_bytes, secrets)
    except Exception:
        return "(its message could not be printed)"


def _fit_to_keep(text: str, max_bytes: int, secrets: Sequence[str]) -> str:
    """Masks secrets and shortens the text. It goes to the journal and to every recorder."""
    return _shorten(mask_secrets(_shorten(text, _MASKED_BYTES), secrets), max_bytes)


def _shorten(text: str, max_bytes: int) -> str:
    """Cuts out the middle. An error that was passed on from a worker has the real one last."""
    data = text.encode(errors="replace")
    if len(data) > max_bytes:
        tail = max_bytes * 3 // 8
        head = max_bytes - tail - len(_ELLIPSIS)
        data = data[:head] + _ELLIPSIS.encode() + data[-tail:]
    return data.decode(errors="ignore")


def _traceback_links(exception: BaseException) -> Iterator[TracebackType]:
    link = exception.__traceback__
    while link:
        yield link
        link = link.tb_next


def _place(link: TracebackType) -> str:
    code = link.tb_frame.f_code
    return clip(f"{code.co_filename}:{link.tb_lineno} in {code.co_name}", _PLACE_BYTES)


def _is_users_code(link: TracebackType) -> bool:
    path = link.tb_frame.f_code.co_filename
    package = str(link.tb_frame.f_globals.get("__name__")).partition(".")[0]
    return not (
        package in _OUR_PACKAGES
        or path.startswith((_STANDARD_LIBRARY, "<frozen"))
        or any(folder in path for folder in _LIBRARY_FOLDERS)
    )


def _causes(exception: BaseException, *, suppressed: bool) -> list[BaseException]:
    """Returns the exceptions behind this one, outermost first.

    With `suppressed`, that includes those that `raise ... from None` hides.
    """
    chain = [exception]
    while len(chain) < _MAX_CHAIN:
        last = chain[-1]
        context = last.__context__ if suppressed or not last.__suppress_context__ else None
        candidates = (last.__cause__, _first_in_group(last), context)
        cause = next((found for found in candidates if found is not None), None)
        if cause is None or any(cause is seen for seen in chain):
            break
        chain.append(cause)
    return chain[1:]


def _first_in_group(exception: BaseException) -> BaseException | None:
    """Returns the first of the exceptions that a task group raised as one."""
    try:
        first = exception.exceptions[0]  # type: ignore[attr-defined]
    except Exception:
        return None
    return first if isinstance(first, BaseException) else None
