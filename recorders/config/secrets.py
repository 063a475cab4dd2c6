"""Keeps credentials among a recorder's options out of messages."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_SECRET_WORDS = ("url", "uri", "dsn", "token", "key", "secret", "pass", "auth", "cred", "header")
#: A user name, a query or a path in a URL may be a credential.
_SECRET_VALUE = re.compile(r"[@?]|https?://[^/]+/.")
#: Hiding a shorter value would hide parts of ordinary words.
_SHORTEST_SECRET = 4


def is_secret(key: str, value: object) -> bool:
    """Says whether an option's name or value suggests a credential."""
    option = key.rpartition(".")[2].lower()
    if any(word in option for word in _SECRET_WORDS):
        return True
    if isinstance(value, Mapping):
        return any(is_secret(str(inner), item) for inner, item in value.items())
    return bool(_SECRET_VALUE.search(str(value)))


def mask(text: str, spec: Mapping[str, Any]) -> str:
    """Hides the values of secret-looking options wherever someone else's message repeats them."""
    for key, value in spec.items():
        if is_secret(key, value):
            for part in value.values() if isinstance(value, Mapping) else (value,):
                if isinstance(part, str) and len(part) >= _SHORTEST_SECRET:
                    text = text.replace(part, "***")
    return text
