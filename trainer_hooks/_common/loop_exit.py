"""Tells `break` from an exception, for an iterator that is being freed.

Python frees it alike for both, before any handler runs, so `sys.exc_info()` shows nothing. But the
loop's frame is still at the instruction that released the iterator, or at the one that raised.
"""

from __future__ import annotations

import inspect
import opcode
from types import CodeType, FrameType

from trainer_hooks._common.session import guarded

_RELEASING = ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR", "STORE_", "DELETE_", "RETURN_")


def _loop_frame(frame: FrameType | None) -> FrameType | None:
    """Returns the frame of the loop, past generators that wrap the iterator, such as tqdm's."""
    while frame is not None and (
        frame.f_code.co_flags & inspect.CO_GENERATOR
        or frame.f_globals.get("__name__", "").startswith("trainer_hooks.")
    ):
        frame = frame.f_back
    return frame


@guarded
def loop_code() -> CodeType | None:
    """Returns the function that holds the loop. Call it as the first item is fetched."""
    frame = _loop_frame(inspect.currentframe())
    return frame.f_code if frame else None


@guarded
def raised_in(code: CodeType | None) -> bool:
    """Returns whether an exception is leaving that function's loop, as the iterator is freed."""
    frame = _loop_frame(inspect.currentframe())
    if frame is None or frame.f_code is not code:
        return False
    return not opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_RELEASING)
