"""Tells `break` from an exception, for a generator that is being closed.

Python closes it alike for both, before any handler runs, so `sys.exc_info()` shows nothing. But the
loop's frame is still at the instruction that let go of the iterator, or at the one that raised.
"""

from __future__ import annotations

import inspect
import opcode
import sys
from types import CodeType, FrameType

from trainer_hooks._common.session import guarded

_LETTING_GO = ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR", "STORE_", "DELETE_", "RETURN_")


def _loop_frame() -> FrameType | None:
    """The caller of the calling generator, past others that wrap it, such as tqdm's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


@guarded
def loop_code() -> CodeType | None:
    """The function that holds the loop. Call it from the generator, as it starts."""
    frame = _loop_frame()
    return frame.f_code if frame else None


@guarded
def raised_in(code: CodeType | None) -> bool:
    """Whether an exception is leaving that function's loop. Call it on `GeneratorExit`."""
    frame = _loop_frame()
    if frame is None or frame.f_code is not code:
        return False
    return not opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_LETTING_GO)
