"""Where a signal goes, from the recorder's options and the standard `OTEL_*` variables."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

from recorders.backends.http import Endpoint
from recorders.errors import ConfigError

_PROTOCOLS = ("grpc", "http/protobuf", "http")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Destination:
    """How to reach the collector for `metrics` or `traces`."""

    signal: str
    grpc: bool
    endpoint: Endpoint
    #: In full, with a scheme, and for HTTP with the signal's path.
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    timeout_seconds: float
    compression: str
    #: Paths of PEM files, or "".
    certificate: str
    client_certificate: str
    client_key: str


def destination(
    signal: str,
    environ: Mapping[str, str],
    endpoint: str | None,
    protocol: str | None,
    headers: str | Mapping[str, str] | None,
) -> Destination | None:
    """Returns None if the signal is switched off. Raises `ConfigError` for an unusable setting."""
    if (
        environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
        or environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower() == "none"
    ):
        return None
    own_prefix = f"OTEL_EXPORTER_OTLP_{signal.upper()}_"

    def setting(key: str, option: str | None = None) -> tuple[str, str]:
        """A value, and the name of the place it came from."""
        for name in (own_prefix + key, f"OTEL_EXPORTER_OTLP_{key}"):
            if not option and (value := environ.get(name, "").strip()):
                return value, name
        return option or "", f"otel.{key.lower()}"

    def choice(key: str, choices: tuple[str, ...], option: str | None = None) -> str:
        value, name = setting(key, option)
        if value and value.lower() not in choices:
            raise ConfigError(f"{name} is {value!r}. Use one of: {', '.join(choices)}.")
        return value.lower()

    protocol = choice("PROTOCOL", _PROTOCOLS, protocol)
    address, source = setting("ENDPOINT", endpoint)
    default = f"http://localhost:{4318 if protocol.startswith('http') else 4317}"
    place = Endpoint.parse(address or default, source)
    parts = place.parts
    grpc = protocol == "grpc" if protocol else parts.port != 4318 and not parts.path.strip("/")
    if not source.startswith(own_prefix):
        base = re.sub(r"(/v1/(metrics|traces))?/*$", "", parts.path)
        place = Endpoint(parts._replace(path=f"{base}/v1/{signal}"))
    insecure = setting("INSECURE")[0].lower()
    plain = insecure == "true" if insecure else parts.hostname in _LOOPBACK
    return Destination(
        signal=signal,
        grpc=grpc,
        endpoint=place,
        url=place.url("http" if plain else "https"),
        headers={
            **place.headers(),
            **_headers(*setting("HEADERS")),
            **_headers(headers or "", "otel.headers"),
        },
        timeout_seconds=_seconds(*setting("TIMEOUT")),
        compression=choice("COMPRESSION", ("none", "gzip", "deflate")) or "none",
        certificate=setting("CERTIFICATE")[0],
        client_certificate=setting("CLIENT_CERTIFICATE")[0],
        client_key=setting("CLIENT_KEY")[0],
    )


def _headers(given: str | Mapping[str, str], source: str) -> dict[str, str]:
    if isinstance(given, str):
        items = [item.partition("=") for item in given.split(",") if item.strip()]
        given = {unquote(name): unquote(value) for name, _, value in items}
    headers = {name.strip().lower(): value.strip() for name, value in given.items()}
    # Checked here because HTTP and gRPC libraries quote a bad header in their errors.
    for name, value in headers.items():
        if not (re.fullmatch(r"[a-z0-9_.-]+", name) and re.fullmatch(r"[ -~]+", value)):
            raise ConfigError(
                f"{source} has a malformed header. Write name=value,name=value in printable "
                "ASCII. (The value is not shown, since it may hold a secret.)"
            )
    return headers


def _seconds(text: str, source: str) -> float:
    try:
        number = float(text or 10)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ConfigError(f"{source} is {text!r}. Use a number of seconds, such as 10.")
    # The specification says milliseconds and Python's SDK seconds, so both are met in the wild.
    # Zero means no limit, but an export that never returned would end all later ones.
    return number / 1000 if number >= 500 else number or 600
