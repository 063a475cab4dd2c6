"""Turns a command's last output into text that is fit to keep: plain, short and without secrets."""

from __future__ import annotations

import re
from collections.abc import Sequence

from recorders.config.masking import mask_secrets
from recorders.runs.stderr_relay import Chunk

SAVED_BYTES = 8192
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")


def saved_text(
    chunks: Sequence[Chunk], secrets: Sequence[str], recent_mono_ns: int
) -> tuple[str, int]:
    """Return the last 8 KB, and how many of its lines had been written before a moment."""
    # Secrets go before the cut, which might leave half of one.
    whole = mask_secrets(_plain(b"".join(chunk.data for chunk in chunks)), secrets)
    text = whole.encode()[-SAVED_BYTES:].decode(errors="ignore")
    recent = b"".join(chunk.data for chunk in chunks if chunk.mono_ns >= recent_mono_ns)
    return text, max(0, text.count("\n") - recent.count(b"\n"))


def _plain(data: bytes) -> str:
    """Return what a terminal would show: no colours, and only the last state of a progress bar."""
    lines = _ESCAPES.sub("", data.decode(errors="replace")).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
