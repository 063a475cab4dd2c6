"""Reads what a failed gRPC call says about trying again."""

from __future__ import annotations

import re
from typing import Any

#: gRPC gives the client's own failure to connect the same code as a server's UNAVAILABLE.
_NOT_CONNECTED = re.compile(r"failed to connect|resol(ution|ving)", re.IGNORECASE)


def was_answered(code_name: str, details: str) -> bool:
    """Says whether the status came from a server, and not from the client's own gRPC."""
    if code_name == "UNAVAILABLE":
        return not _NOT_CONNECTED.search(details)
    return code_name != "DEADLINE_EXCEEDED"


def retry_delay_seconds(error: Any) -> float | None:
    """Returns the delay in the `RetryInfo` of a `grpc.RpcError`, or None if it has none."""
    from google.protobuf.duration_pb2 import Duration
    from google.protobuf.message import DecodeError

    trailers = dict(getattr(error, "trailing_metadata", tuple)() or ())
    try:
        # The fields of google.rpc.Status, Any and RetryInfo. Their classes are an extra package.
        for detail in _fields(trailers.get("grpc-status-details-bin", b""), 3):
            if b"".join(_fields(detail, 1)).endswith(b"/google.rpc.RetryInfo"):
                retry_info = b"".join(_fields(detail, 2))
                delay = Duration.FromString(b"".join(_fields(retry_info, 1)))
                return max(0.0, float(delay.seconds + delay.nanos / 1e9))
    except DecodeError:
        pass
    return None


def status_message(data: bytes) -> str:
    """Returns the message of a serialised google.rpc.Status, or "" if the data is not one."""
    from google.protobuf.message import DecodeError

    try:
        return b"".join(_fields(data, 2)).decode(errors="replace")
    except DecodeError:
        return ""


def _fields(data: bytes, number: int) -> list[bytes]:
    """Returns each text or message that a serialised message has in the numbered field."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    fields: Any = UnknownFieldSet(Empty.FromString(data))
    return [f.data for f in fields if f.field_number == number and isinstance(f.data, bytes)]
