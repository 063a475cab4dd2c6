"""The addresses of backends, which may carry a password, and one HTTP request to them."""

from __future__ import annotations

import base64
import contextlib
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, unquote, urlsplit

from recorders._text import printable
from recorders.errors import ConfigError

if TYPE_CHECKING:
    import ssl

_MAX_ANSWER_BYTES = 1 << 20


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

    @classmethod
    def parse_url(cls, text: str, setting: str) -> Endpoint:
        """Reads a whole URL that is used as given: with a scheme, in ASCII, and with no user."""
        with contextlib.suppress(ConfigError):
            endpoint = cls.parse(text, setting)
            is_verbatim = text.isascii() and text == text.strip()
            if is_verbatim and endpoint.parts.scheme and endpoint.parts.username is None:
                return endpoint
        raise ConfigError(
            f"{setting} must be an http:// or https:// address, with no spaces or user name in it. "
            "Copy the whole URL from the service."
        )

    def __str__(self) -> str:
        return self.parts.netloc.rpartition("@")[2]

    def url(self, default_scheme: str) -> str:
        """Returns the address without its user and password, which `headers` has."""
        scheme = self.parts.scheme or default_scheme
        return self.parts._replace(scheme=scheme, netloc=str(self)).geturl()

    def headers(self) -> dict[str, str]:
        """Returns the header for basic authentication, if the address names a user."""
        if self.parts.username is None:
            return {}
        pair = unquote(f"{self.parts.username}:{self.parts.password or ''}")
        return {"authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A server's answer to an HTTP request."""

    status: int
    content_type: str
    body: bytes
    retry_after_seconds: float | None

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_temporary_failure(self) -> bool:
        """Whether the status says that the server was busy or broken, not the request wrong."""
        return self.status in (408, 429) or (self.status >= 500 and self.status != 501)


class NoAnswerError(Exception):
    """A request got no HTTP answer. The message never holds the URL."""

    def __init__(self, cause: str, *, may_have_arrived: bool) -> None:
        super().__init__(cause)
        self.may_have_arrived = may_have_arrived


def send_request(
    url: str,
    body: bytes,
    headers: Mapping[str, str],
    timeout_seconds: float,
    *,
    method: str = "POST",
    tls: ssl.SSLContext | None = None,
) -> Answer:
    """Sends one request, and returns the answer whatever its status, or raises `NoAnswerError`.

    Redirects are not followed. urllib would follow with a GET, which loses the data, hides the loss
    and hands the headers to another host.
    """
    import http.client
    import urllib.error
    import urllib.request

    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    if url.lower().startswith("https:"):  # Loading the system's certificates takes a while.
        opener.add_handler(urllib.request.HTTPSHandler(context=tls))
    opener.add_handler(urllib.request.UnknownHandler())
    headers = {"user-agent": "recorders", **headers}
    request = urllib.request.Request(url, body, headers, method=method)
    try:
        response = opener.open(request, None, timeout_seconds)
    except (OSError, http.client.HTTPException) as error:
        # urllib wraps the errors of connecting and sending, but not those of waiting.
        reason = error.reason if isinstance(error, urllib.error.URLError) else error
        cause = str(reason) if isinstance(reason, OSError) else "the answer was not HTTP"
        raise NoAnswerError(
            printable(cause), may_have_arrived=isinstance(error, TimeoutError)
        ) from None
    with response:
        content = b""
        # The status has settled what became of the request, even if the body breaks off.
        with contextlib.suppress(OSError, http.client.HTTPException):
            content = response.read(_MAX_ANSWER_BYTES)
        return Answer(
            status=response.status,
            content_type=response.headers.get_content_type(),
            body=content,
            retry_after_seconds=_retry_after_seconds(response.headers.get("retry-after", "")),
        )


def _retry_after_seconds(header: str) -> float | None:
    """Reads a Retry-After header, which is a number of seconds or a date."""
    from email.utils import mktime_tz, parsedate_tz

    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", header.strip()):
        return float(header)
    with contextlib.suppress(ValueError, OverflowError):
        if date := parsedate_tz(header):
            return max(0.0, mktime_tz(date) - time.time())
    return None
