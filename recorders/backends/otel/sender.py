"""Sends one OTLP request once, and classifies the answer as the specification says.

The SDK's exporters cannot be used in a training process: they draw from the global `random`
(over HTTP, on every export), log every failure, and retry with no regard to our deadline.
"""

from __future__ import annotations

import gzip
import re
import ssl
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from recorders._text import printable
from recorders._threads.recorder_log import recorder_log
from recorders.backends.grpc_errors import retry_delay_seconds, status_message, was_answered
from recorders.backends.grpc_limits import require_room_for_grpc
from recorders.backends.http import NoAnswerError, send_request
from recorders.backends.otel.settings import Destination
from recorders.backends.retry import DeliveryError, Message
from recorders.errors import RecordersError
from recorders.registry import importing_sdk

_METHODS = {
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
}
_PROTOBUF = "application/x-protobuf"
#: OTLP allows a retry after these alone, and after RESOURCE_EXHAUSTED with a `RetryInfo`.
_RETRYABLE = (
    *(429, 502, 503, 504),
    *("ABORTED", "CANCELLED", "DATA_LOSS", "DEADLINE_EXCEEDED", "OUT_OF_RANGE", "UNAVAILABLE"),
)
_REFUSED_ACCESS = (401, 403, "UNAUTHENTICATED", "PERMISSION_DENIED")
_NOT_SERVED = (404, "UNIMPLEMENTED")
_OVERLOADED = (429, "RESOURCE_EXHAUSTED")
_MAX_REASON_CHARACTERS = 300
_MAX_LOGGED_REASONS = 3


class Sender:
    """One signal's connection, opened on first use."""

    def __init__(self, to: Destination) -> None:
        self._to = to
        self._channel: Any = None
        self._tls: ssl.SSLContext | None = None
        self._logged_reasons: set[str] = set()

    def message(self, send: Callable[[float], None]) -> Message:
        """Returns a message with this signal's timeout, which calls `send`."""
        return Message(send, self._to.timeout_seconds, channel=self._to.signal)

    def send(self, request: Any, response_type: Any, timeout_seconds: float) -> Any:
        """Returns the `partial_success` of the collector's answer, or raises `DeliveryError`."""
        transport = self._call if self._to.grpc else self._post
        try:
            answer = transport(request.SerializeToString(), timeout_seconds)
        except OSError as error:  # A certificate cannot be read.
            raise self._error(None, str(error), retryable=True, answered=False) from None
        try:
            partial_success = response_type.FromString(answer).partial_success
        except DecodeError:  # The status said that the data was taken.
            return response_type().partial_success
        reason = self._clean(partial_success.error_message)
        is_new = reason and reason not in self._logged_reasons
        if is_new and len(self._logged_reasons) < _MAX_LOGGED_REASONS:
            self._logged_reasons.add(reason)
            recorder_log.warning(
                "otel: the collector says of the %s it was sent: %s", self._to.signal, reason
            )
        return partial_success

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _post(self, request: bytes, timeout_seconds: float) -> bytes:
        to = self._to
        if self._tls is None and to.url.startswith("https:"):
            tls = ssl.create_default_context(cafile=to.certificate or None)
            if to.client_certificate:
                tls.load_cert_chain(to.client_certificate, to.client_key or None)
            self._tls = tls
        headers = {**to.headers, "content-type": _PROTOBUF}
        if to.compression != "none":
            headers["content-encoding"] = to.compression
            request = gzip.compress(request) if to.compression == "gzip" else zlib.compress(request)
        try:
            answer = send_request(to.url, request, headers, timeout_seconds, tls=self._tls)
        except NoAnswerError as error:
            raise self._error(None, str(error), retryable=True, answered=False) from None
        body = answer.body if answer.content_type == _PROTOBUF else b""
        if answer.is_success:
            return body
        raise self._error(
            answer.status,
            f"status {answer.status} {self._clean(status_message(body))}".strip(),
            retryable=answer.status in _RETRYABLE,
            retry_after_seconds=answer.retry_after_seconds,
        )

    def _call(self, request: bytes, timeout_seconds: float) -> bytes:
        with importing_sdk("otel"):
            import grpc

        to = self._to
        if self._channel is None:
            try:
                require_room_for_grpc()
            except RecordersError as error:
                raise DeliveryError(str(error), retryable=True, answered=False) from None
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
            return bytes(
                export(request, timeout=timeout_seconds, metadata=tuple(to.headers.items()))
            )
        except grpc.RpcError as error:
            # A failed channel waits up to two minutes before it tries again; a new one does not.
            self.close()
            status = error.code().name
            details = error.details() or ""
            delay = retry_delay_seconds(error)
            can_recover = status == "RESOURCE_EXHAUSTED" and delay is not None
            raise self._error(
                status,
                f"{status}: {self._clean(details)}",
                retryable=status in _RETRYABLE or can_recover,
                retry_after_seconds=delay,
                answered=was_answered(status, details),
            ) from None

    def _clean(self, text: str) -> str:
        """Returns a server's words, fit to log. A server may quote the token that it refused."""
        for secret in self._to.headers.values():
            text = re.sub(rf"(?<!\w){re.escape(secret.split()[-1])}(?!\w)", "***", text)
        return printable(text[:_MAX_REASON_CHARACTERS])

    def _error(self, status: int | str | None, cause: str, **facts: Any) -> DeliveryError:
        to = self._to
        if status in _REFUSED_ACCESS:
            fix = "Check `headers` or OTEL_EXPORTER_OTLP_HEADERS"
        elif status in _NOT_SERVED:
            fix = f"If it takes no {to.signal}, set OTEL_{to.signal.upper()}_EXPORTER=none"
        elif status in _OVERLOADED:
            fix = "Raise `interval_seconds` or `sample_steps`, or the collector's limits"
        else:
            fix = "Check that it is running, and `endpoint` (http:// or https://) and `protocol`"
        way = "gRPC" if to.grpc else "HTTP"
        return DeliveryError(f"OTLP over {way} to {to.endpoint} failed: {cause}. {fix}.", **facts)
