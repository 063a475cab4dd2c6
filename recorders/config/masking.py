"""Hides secrets in text that a job produced, such as an exception or its stderr."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

_MASK = "***"
#: Hiding a shorter value would hide parts of ordinary words and numbers.
_SHORTEST_SECRET = 6
# The patterns are compiled when first used: most jobs never need them.
_SECRET_WORDS = r"token|secret|passw(?:or)?d|passphrase|credentials?|signature"
#: The names of variables and flags whose values are secrets.
_SECRET_NAME = (
    rf"(?i)(?:{_SECRET_WORDS}|apikey|(?<![a-z])(?:key|pass|auth|dsn|webhook|headers))(?![a-z])"
)
_NAMES_A_FILE = r"(?i)[_-](file|path|dir|sock)$"
#: A setting such as `--input_key messages` names a column of the data, and is no secret.
_NAMES_A_COLUMN = (
    r"(?i:(?!.*(api|access|secret|private|account|license|pass|token|auth)).*[._-]key)=[a-z_]+"
)
#: In each, the first group stays and the rest is hidden.
_SECRET_SHAPES = (
    r"(://)[^\s/'\"]{1,2000}(?=@)",
    rf"(?i)(--[\w-]{{0,40}}(?:{_SECRET_WORDS}|api[_-]?key)(?: |', '))[^\s'\"-][^\s'\"]{{5,}}",
    r"(wandb login (?:--\w+ )*|WANDB_KEY=)[\w-]{16,}",
    r"(://[^\s?'\"]{1,2000}\?)[^\s'\"]+",
    r"(with url: /[^\s?]{0,2000}\?)\S+",
    r"(hooks\.slack\.com/|/api/webhooks/|webhook\.office\.com/)[^\s'\"]+",
    r"(?i)(authorization['\"]?\s?[=:]\s?['\"]?|\bbearer )[^\n'\"]{8,}",
    rf"(?i)((?:{_SECRET_WORDS}|(?:api|access|secret|private|account)[_-]?key)"
    r"['\"]? ?[=:] ?['\"]?)(?!None\b|True\b|False\b)[^\s'\",;)]+",
    r"(\b)(?:wandb_v1_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abps]-|AIza|ya29\.)[\w.-]{16,}",
    r"(\b)hf_[A-Za-z0-9]{16,}",
    r"(\b)(?:(?:AKIA|ASIA)[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
    r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----).*?(?=-----END|\Z)",
)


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
        if re.search(_SECRET_NAME, name)
        and not re.search(_NAMES_A_FILE, name)
        and not re.fullmatch(_NAMES_A_COLUMN, f"{name}={value}")
    }
    return sorted((v for v in values if len(v) >= _SHORTEST_SECRET), key=len, reverse=True)


def mask_secrets(text: str, secrets: Sequence[str]) -> str:
    """Return the text without the known secrets, and without what looks like one."""
    for secret in secrets:
        text = text.replace(secret, _MASK)
    for shape in _SECRET_SHAPES:
        text = re.sub(shape, rf"\1{_MASK}", text)
    return text
