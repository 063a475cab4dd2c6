"""Delivers one OTLP request, once.

The SDK's exporters cannot be used in a training process: they draw from the global `random`
(over HTTP, on every export), log every failure, and retry with no regard to our deadline.
"""

from __future__ import annotations

import gzip
import re
import ssl
import urllib.error
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path
from typing import Any

from recorders.backends.http import patience
from recorders.backends.otel.settings import Destination
from recorders.base import Update
from recorders.errors import RecordersError
from recorders.registry import importing_sdk

_METHODS = {
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
}
# The answers after which OTLP allows the same data to be sent again.
_PASSING = (
    *(429, 502, 503, 504),
    *("ABORTED", "CANCELLED", "DATA_LOSS", "DEADLINE_EXCEEDED", "OUT_OF_RANGE", "UNAVAILABLE"),
)
_REFUSED_ACCESS = (401, 403, "UNAUTHENTICATED", "PERMISSION_DENIED")
_NOT_SERVED = (404, "UNIMPLEMENTED")


class SendError(RecordersError):
    """The collector did not take a request."""

    def __init__(self, to: Destination, status: int | str | None, cause: str) -> None:
        #: Whether the same request may succeed later.
        self.passing = status is None or status in _PASSING
        if status in _REFUSED_ACCESS:
            fix = "Check `headers` or OTEL_EXPORTER_OTLP_HEADERS"
        elif status in _NOT_SERVED:
            fix = f"If it takes no {to.signal}, set OTEL_{to.signal.upper()}_EXPORTER=none"
        else:
            fix = "Check that it is running, and `endpoint` (http:// or https://) and `protocol`"
        way = "gRPC" if to.grpc else "HTTP"
        super().__init__(f"OTLP over {way} to {to.endpoint} failed: {cause}. {fix}.")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with a GET, losing the data and handing the headers to another host."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


class Sender:
    """One signal's connection, opened on first use."""

    def __init__(self, to: Destination) -> None:
        self._to = to
        self._channel: Any = None
        self._opener: urllib.request.OpenerDirector | None = None

    def send(self, request: bytes, update: Update) -> bytes:
        """Returns the collector's answer, or raises `SendError`."""
        timeout = patience(update, self._to.timeout_seconds)
        try:
            return (self._call if self._to.grpc else self._post)(request, timeout)
        except urllib.error.HTTPError as error:
            error.close()
            raise SendError(self._to, error.code, f"status {error.code}") from None
        except OSError as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise SendError(self._to, None, str(cause)) from None
        except HTTPException:
            raise SendError(self._to, None, "the answer was not HTTP") from None

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _post(self, request: bytes, timeout: float) -> bytes:
        to = self._to
        if self._opener is None:
            handlers: list[urllib.request.BaseHandler] = [_NoRedirects()]
            if to.url.startswith("https:"):
                context = ssl.create_default_context(cafile=to.certificate or None)
                if to.client_certificate:
                    context.load_cert_chain(to.client_certificate, to.client_key or None)
                handlers.append(urllib.request.HTTPSHandler(context=context))
            self._opener = urllib.request.build_opener(*handlers)
        headers = {"user-agent": "recorders", **to.headers}
        headers["content-type"] = "application/x-protobuf"
        if to.compression != "none":
            headers["content-encoding"] = to.compression
            request = gzip.compress(request) if to.compression == "gzip" else zlib.compress(request)
        post = urllib.request.Request(to.url, request, headers)
        with self._opener.open(post, timeout=timeout) as answer:
            is_otlp = answer.headers.get_content_type() == "application/x-protobuf"
            return bytes(answer.read(1 << 20)) if is_otlp else b""

    def _call(self, request: bytes, timeout: float) -> bytes:
        with importing_sdk("otel"):
            import grpc

        to = self._to
        if self._channel is None:
            compression = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
            options: dict[str, Any] = {"compression": compression.get(to.compression)}
            if to.url.startswith("https:"):
                files = (to.certificate, to.client_key, to.client_certificate)
                credentials = grpc.ssl_channel_credentials(
                    *(Path(path).read_bytes() if path else None for path in files)
                )
                self._channel = grpc.secure_channel(str(to.endpoint), credentials, **options)
            else:
                self._channel = grpc.insecure_channel(str(to.endpoint), **options)
        export = self._channel.unary_unary(_METHODS[to.signal])
        try:
            return bytes(export(request, timeout=timeout, metadata=tuple(to.headers.items())))
        except grpc.RpcError as error:
            # A failed channel waits up to two minutes before it tries again; a new one does not.
            self.close()
            status, details = error.code().name, error.details() or ""
            for secret in to.headers.values():  # A server may quote the token it refused.
                details = re.sub(rf"(?<!\w){re.escape(secret.split()[-1])}(?!\w)", "***", details)
            raise SendError(to, status, f"{status}: {details[:300]}") from None
