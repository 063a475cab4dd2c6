"""The addresses of backends, which may carry a password, and how long to wait for one."""

from __future__ import annotations

import base64
import time
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

from recorders._text import printable
from recorders.base import Update
from recorders.errors import ConfigError


@dataclass(frozen=True)
class Endpoint:
    """An HTTP or gRPC address. Its `str` is the host and port alone, which are safe to log."""

    parts: SplitResult = field(repr=False)

    @classmethod
    def parse(cls, text: str, setting: str) -> Endpoint:
        """Reads `[http[s]://][USER:PASSWORD@]HOST[:PORT][/PATH]`, or raises `ConfigError`."""
        text = text.strip()
        try:
            parts = urlsplit(text if "://" in text else f"//{text}")
            usable = parts.scheme in ("", "http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or " " in text or printable(text) != text:
            raise ConfigError(
                f"{setting} is not an address. Write it as http://HOST:PORT or https://HOST:PORT. "
                "(The value is not shown, since it may hold a secret.)"
            )
        return cls(parts)

    def __str__(self) -> str:
        return self.parts.netloc.rpartition("@")[2]

    def url(self, default_scheme: str) -> str:
        """The address without its user and password, which `headers` has."""
        scheme = self.parts.scheme or default_scheme
        return self.parts._replace(scheme=scheme, netloc=str(self)).geturl()

    def headers(self) -> dict[str, str]:
        """Basic authentication, if the address names a user."""
        if self.parts.username is None:
            return {}
        pair = unquote(f"{self.parts.username}:{self.parts.password or ''}")
        return {"authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


def patience(update: Update, seconds: float) -> float:
    """A request's timeout: `seconds`, or less if the update's deadline comes sooner."""
    if update.deadline is None:
        return seconds
    # Stopping a little early leaves time to say what went wrong.
    return max(0.01, min(seconds, 0.9 * (update.deadline - time.monotonic())))
