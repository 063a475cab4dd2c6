"""Talks to Cloud Monitoring: builds requests, sends them, and explains their errors."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import google.auth
import google.auth.exceptions
import google.auth.transport.requests
import grpc
from google.api.metric_pb2 import MetricDescriptor  # type: ignore[import-untyped]
from google.api_core.exceptions import GoogleAPICallError
from google.cloud.monitoring_v3 import (
    CreateTimeSeriesRequest,
    CreateTimeSeriesSummary,
    MetricServiceClient,
)
from google.cloud.monitoring_v3.services.metric_service.transports import (
    MetricServiceGrpcTransport,
)

from recorders._text import printable
from recorders.backends.cloud_monitoring.limits import MAX_SERIES_PER_REQUEST
from recorders.backends.cloud_monitoring.series import Batch, Distribution
from recorders.backends.grpc_errors import retry_delay_seconds, was_answered
from recorders.backends.grpc_limits import require_room_for_grpc
from recorders.backends.retry import DeliveryError
from recorders.errors import RecordersError
from recorders.metrics import STEP_SECONDS_BOUNDS

_SCOPES = ("https://www.googleapis.com/auth/monitoring.write",)
_SHARED_BYTES_PER_REQUEST = 2 << 20
_CHANNEL_OPTIONS = (
    # Errors travel in trailers, and long ones outgrow the default limit.
    ("grpc.max_metadata_size", 1 << 20),
    # Otherwise a new channel inherits the old one's wait before reconnecting, up to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
    # Answers are tiny, so pings that measure the bandwidth would only wake gRPC's threads.
    ("grpc.http2.bdp_probe", 0),
)
_Code = grpc.StatusCode
_UNREACHABLE = (_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED)
_TRANSIENT = (*_UNREACHABLE, _Code.INTERNAL, _Code.ABORTED)
_TOO_MANY_LABELS = re.compile(
    r"unrecognized metric label|(over \d+|too many) labels", re.IGNORECASE
)
_LOGIN = (
    "Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS to a key "
    "file, or give the VM or pod a service account."
)


class WriteError(DeliveryError):
    """A request was not stored in full.

    Args:
        message: The cause and the fix.
        points: How many points were not stored.
        refused: True if the service judged the points. False if it did not get that far.
        facts: As for `DeliveryError`.
    """

    def __init__(self, message: str, *, points: int, refused: bool, **facts: Any) -> None:
        super().__init__(message, **facts)
        self.points = points
        self.refused = refused
        #: Whether the message says that a metric has no room for more label keys.
        self.has_too_many_labels = False


def find_credentials() -> tuple[Any, str]:
    """Returns the default credentials, and their project or "". It may take seconds."""
    try:
        credentials, project = google.auth.default(scopes=_SCOPES)
    except google.auth.exceptions.GoogleAuthError as error:
        cause = printable(error).split(" To set up")[0]
        raise RecordersError(f"no usable Google Cloud credentials: {cause} {_LOGIN}") from None
    return credentials, project or ""


def _fill_distribution(distribution: Any, value: Distribution) -> None:
    steps = value.steps
    distribution.count = steps.count
    distribution.mean = mean = steps.total / steps.count
    distribution.sum_of_squared_deviation = sum(n * (s - mean) ** 2 for s, n in steps.buckets)
    distribution.bucket_options.explicit_buckets.bounds.extend(STEP_SECONDS_BOUNDS)
    distribution.bucket_counts.extend(value.counts)


def build_requests(project: str, batch: Batch, time_ns: int, since_ns: int) -> Iterator[Any]:
    """Yields the batch as raw protobuf requests, which cost a tenth of the SDK's own wrappers."""
    request_type: Any = CreateTimeSeriesRequest.pb()
    shared = request_type().time_series.add()
    shared.resource.type = batch.resource_type
    shared.resource.labels.update(batch.resource_labels)
    shared.metric.labels.update(batch.labels)
    shared.metric_kind = MetricDescriptor.GAUGE
    shared.points.add().interval.end_time.FromNanoseconds(time_ns)
    # Every series repeats the labels, and gRPC refuses a message over 4 MiB.
    most = min(MAX_SERIES_PER_REQUEST, _SHARED_BYTES_PER_REQUEST // shared.ByteSize())
    for first in range(0, len(batch.series), most):
        request = request_type(name=f"projects/{project}")
        for series in batch.series[first : first + most]:
            message = request.time_series.add()
            message.CopyFrom(shared)
            message.metric.type = series.type
            message.unit = series.unit
            for key, text in series.labels.items():
                message.metric.labels[key] = text
            point = message.points[0]
            value = series.value
            if isinstance(value, float):
                message.value_type = MetricDescriptor.DOUBLE
                point.value.double_value = value
            elif isinstance(value, bool):
                message.value_type = MetricDescriptor.BOOL
                point.value.bool_value = value
            elif isinstance(value, int):
                message.value_type = MetricDescriptor.INT64
                point.value.int64_value = value
            else:
                message.metric_kind = MetricDescriptor.CUMULATIVE
                message.value_type = MetricDescriptor.DISTRIBUTION
                point.interval.start_time.FromNanoseconds(since_ns)
                _fill_distribution(point.value.distribution_value, value)
        yield request


def _partial_failure(error: GoogleAPICallError) -> Any:
    """Returns the error's `CreateTimeSeriesSummary`, or None if it has none."""
    summary: Any = CreateTimeSeriesSummary.pb()()
    for detail in error.details:
        if hasattr(detail, "Unpack") and detail.Unpack(summary):
            return summary
    return None


def _keep_failed_series(request: Any, text: str) -> None:
    """Removes the series that were stored, which the service would refuse a second time.

    Only the error's text names the others, as in `timeSeries[0-3,7]`.
    """
    ranges = [
        range(int(first), int(last or first) + 1)
        for listed in re.findall(r"timeSeries\[([0-9,-]+)\]", text)
        for first, last in re.findall(r"([0-9]+)(?:-([0-9]+))?", listed)
    ]
    for index in reversed(range(len(request.time_series))):
        if ranges and not any(index in failed for failed in ranges):
            del request.time_series[index]


def _fix(code: grpc.StatusCode | None, text: str, project: str) -> str:
    """Returns what the user can do about an error, or ""."""
    text = text.lower()
    if code == _Code.UNAUTHENTICATED:
        return _LOGIN
    if code == _Code.RESOURCE_EXHAUSTED:
        return "Raise interval_seconds, or the project's Cloud Monitoring quota."
    if code in _UNREACHABLE:
        return "The next export tries again, with fresh values."
    if "unrecognized region or location" in text:
        return "Set the option zone= to a Google Cloud zone, such as us-central1-a."
    if code == _Code.NOT_FOUND:
        return f"Check that '{project}' is the project's ID, or set the option project=."
    if code != _Code.PERMISSION_DENIED:
        return ""
    if "billing" in text:
        return f"Enable billing on project {project}."
    if "has not been used" in text or "disabled" in text:
        return f"Run `gcloud services enable monitoring.googleapis.com --project={project}`."
    if "scope" in text:
        return "Give the VM the access scope monitoring.write or cloud-platform."
    return (
        f"Grant the job's service account roles/monitoring.metricWriter on project {project}. "
        "If it has that role and only workload metrics are refused, set the option workload=false."
    )


def _write_error(error: GoogleAPICallError, request: Any) -> WriteError:
    """Explains an error. After a partial failure, it leaves in the request only what to retry."""
    code = error.grpc_status_code
    text = printable(error.message)
    points = len(request.time_series)
    is_transient = code in _TRANSIENT
    if (summary := _partial_failure(error)) is not None:
        points -= summary.success_point_count
        transient_numbers = {transient.value[0] for transient in _TRANSIENT}
        is_transient = any(item.status.code in transient_numbers for item in summary.errors)
        if is_transient and summary.success_point_count:
            _keep_failed_series(request, text)
    fix = _fix(code, f"{text} {error.reason or ''}", request.name.removeprefix("projects/"))
    brief = text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
    name = code.name if code else type(error).__name__
    failure = WriteError(
        f"{name} from Cloud Monitoring: {brief.rstrip('.')}. {fix}".rstrip(),
        points=points,
        refused=not is_transient,
        retryable=is_transient or code == _Code.RESOURCE_EXHAUSTED,
        retry_after_seconds=retry_delay_seconds(error.response),
        answered=was_answered(name, text),
    )
    failure.has_too_many_labels = _TOO_MANY_LABELS.search(text) is not None
    return failure


class Client:
    """A connection to the service, with credentials, or to an emulator, without."""

    def __init__(self, *, credentials: Any = None, emulator: str | None = None) -> None:
        self._credentials = credentials
        self.emulator = emulator
        self._service: MetricServiceClient | None = None

    def write(self, request: Any, timeout: float) -> None:
        """Sends one request once, or raises `WriteError`."""
        points = len(request.time_series)
        try:
            self._refresh_token()
            wrapped = CreateTimeSeriesRequest.wrap(request)
            self._connect().create_time_series(wrapped, retry=None, timeout=timeout)
        except GoogleAPICallError as error:
            if error.grpc_status_code in _UNREACHABLE:
                self.close()
            raise _write_error(error, request) from None
        except google.auth.exceptions.RefreshError as error:
            cause = printable(error.args[0] if error.args else error).rstrip(".")
            message = f"Google did not accept the credentials: {cause}. {_LOGIN}"
            raise WriteError(message, points=points, refused=False) from None
        except Exception as error:
            # The SDK raises plain errors too, such as ValueError for an oversized trailer.
            message = f"{type(error).__name__}: {printable(error)}"
            raise WriteError(message, points=points, refused=False) from None

    def close(self) -> None:
        service = self._service
        self._service = None
        if service:
            service.transport.close()  # type: ignore[no-untyped-call]

    def _refresh_token(self) -> None:
        # Left to gRPC, a failure would log a traceback on every call and look like an outage.
        if self._credentials and not self._credentials.valid:
            self._credentials.refresh(google.auth.transport.requests.Request())

    def _connect(self) -> MetricServiceClient:
        if self._service is None:
            require_room_for_grpc()
            if self.emulator:
                options = (*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0))
                channel = grpc.insecure_channel(self.emulator, options)
            else:
                channel = MetricServiceGrpcTransport.create_channel(
                    credentials=self._credentials, scopes=_SCOPES, options=_CHANNEL_OPTIONS
                )
            transport = MetricServiceGrpcTransport(channel=channel)
            self._service = MetricServiceClient(transport=transport)
        return self._service
