"""Turns a command's last output into text that is fit to keep: plain, short and without secrets."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

from recorders.runs.stderr_relay import Chunk

SAVED_BYTES = 8192
_MASK = "***"
#: Hiding a shorter value would hide parts of ordinary words and numbers.
_SHORTEST_SECRET = 6
_SECRET_WORDS = r"token|secret|passw(?:or)?d|passphrase|credentials?|signature"
#: The names of variables and flags whose values are secrets.
_SECRET_NAME = re.compile(
    rf"(?:{_SECRET_WORDS}|apikey|(?<![a-z])(?:key|pass|auth|dsn|webhook|headers))(?![a-z])",
    re.IGNORECASE,
)
_NAMES_A_FILE = re.compile(r"[_-](file|path|dir|sock)$", re.IGNORECASE)
#: In each, the first group stays and the rest is hidden.
_SECRET_SHAPES = tuple(
    re.compile(pattern)
    for pattern in (
        r"(://)[^\s/@]+(?=@)",
        r"(://[^\s?'\"]{1,2000}\?)[^\s'\"]+",
        r"(with url: /[^\s?]{0,2000}\?)\S+",
        r"(hooks\.slack\.com/|/api/webhooks/|webhook\.office\.com/)[^\s'\"]+",
        r"(?i)(authorization['\"]?\s?[=:]\s?['\"]?|\bbearer )[^\n'\"]{8,}",
        rf"(?i)((?:{_SECRET_WORDS}|(?:api|access|secret|private|account)[_-]?key)"
        r"['\"]? ?[=:] ?['\"]?)(?!None\b|True\b|False\b)[^\s'\",;)]+",
        r"(\b)(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abps]-|AIza|ya29\.)[\w.-]{16,}",
        r"(\b)(?:(?:AKIA|ASIA)[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----).*?(?=-----END|\Z)",
    )
)
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")


def known_secrets(command: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    """Return the values of the variables and flags whose names suggest a secret, longest first."""
    named = list(environ.items())
    for word, following in itertools.zip_longest(command, command[1:], fillvalue=""):
        name, equals, value = word.partition("=")
        if equals or name.startswith("-"):
            named.append((name, value if equals else following))
    values = {
        value
        for name, value in named
        if _SECRET_NAME.search(name) and not _NAMES_A_FILE.search(name)
    }
    return sorted((v for v in values if len(v) >= _SHORTEST_SECRET), key=len, reverse=True)


def mask_secrets(text: str, secrets: Sequence[str]) -> str:
    """Return the text without the known secrets, and without what looks like one."""
    for secret in secrets:
        text = text.replace(secret, _MASK)
    for shape in _SECRET_SHAPES:
        text = shape.sub(rf"\1{_MASK}", text)
    return text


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
