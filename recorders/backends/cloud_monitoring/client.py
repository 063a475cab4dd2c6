"""Talks to Cloud Monitoring: builds requests, sends them, and explains their errors."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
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
from recorders.errors import RecordersError
from recorders.metrics import STEP_SECONDS_BOUNDS

_SCOPES = ("https://www.googleapis.com/auth/monitoring.write",)
_SHARED_BYTES_PER_REQUEST = 2 << 20
_CHANNEL_OPTIONS = (
    # Errors travel in trailers, and long ones outgrow the default limit.
    ("grpc.max_metadata_size", 1 << 20),
    # Otherwise a new channel inherits the old one's wait before reconnecting, up to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
)
_Code = grpc.StatusCode
_UNREACHABLE = (_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED)
_CROWDED = re.compile(r"unrecognized metric label|(over \d+|too many) labels", re.IGNORECASE)
_LOGIN = (
    "Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS to a key "
    "file, or give the VM or pod a service account."
)


@dataclass(frozen=True)
class Failure:
    """Why a request was not stored in full."""

    message: str
    points: int
    #: True if the service judged the points. False if it did not get that far.
    refused: bool = True
    #: True if sending the same request again may work.
    transient: bool = False
    #: True if the message says that a metric has no room for more label keys.
    crowded: bool = False


def find_credentials() -> tuple[Any, str]:
    """The default credentials, and the project that goes with them or "". May take seconds."""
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
    """The batch as raw protobuf requests, which cost a tenth of the SDK's own wrappers."""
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
            message.metric.type, message.unit = series.type, series.unit
            for key, text in series.labels.items():
                message.metric.labels[key] = text
            point, value = message.points[0], series.value
            if isinstance(value, float):
                message.value_type, point.value.double_value = MetricDescriptor.DOUBLE, value
            elif isinstance(value, bool):
                message.value_type, point.value.bool_value = MetricDescriptor.BOOL, value
            elif isinstance(value, int):
                message.value_type, point.value.int64_value = MetricDescriptor.INT64, value
            else:
                message.metric_kind = MetricDescriptor.CUMULATIVE
                message.value_type = MetricDescriptor.DISTRIBUTION
                point.interval.start_time.FromNanoseconds(since_ns)
                _fill_distribution(point.value.distribution_value, value)
        yield request


def _stored_points(error: GoogleAPICallError) -> int | None:
    """How many points a partial failure stored. None if the error is not one."""
    summary: Any = CreateTimeSeriesSummary.pb()()
    for detail in error.details:
        if hasattr(detail, "Unpack") and detail.Unpack(summary):
            return int(summary.success_point_count)
    return None


def _fix(code: grpc.StatusCode | None, text: str, project: str) -> str:
    """What the user can do about an error, or ""."""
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


def _failure(error: GoogleAPICallError, request: Any) -> Failure:
    code, stored = error.grpc_status_code, _stored_points(error)
    transient = stored is None and code in (*_UNREACHABLE, _Code.INTERNAL, _Code.ABORTED)
    text = printable(error.message)
    fix = _fix(code, f"{text} {error.reason or ''}", request.name.removeprefix("projects/"))
    brief = text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
    name = code.name if code else type(error).__name__
    return Failure(
        f"{name} from Cloud Monitoring: {brief.rstrip('.')}. {fix}".rstrip(),
        points=len(request.time_series) - (stored or 0),
        refused=not transient,
        transient=transient,
        crowded=_CROWDED.search(text) is not None,
    )


class Client:
    """A connection to the service, with credentials, or to an emulator, without."""

    def __init__(self, *, credentials: Any = None, emulator: str | None = None) -> None:
        self._credentials = credentials
        self.emulator = emulator
        self._service: MetricServiceClient | None = None

    def write(self, request: Any, timeout: float) -> Failure | None:
        """Sends one request once. Never raises."""
        points = len(request.time_series)
        try:
            self._refresh_token()
            wrapped = CreateTimeSeriesRequest.wrap(request)
            self._connect().create_time_series(wrapped, retry=None, timeout=timeout)
        except GoogleAPICallError as error:
            if error.grpc_status_code in _UNREACHABLE:
                self.close()
            return _failure(error, request)
        except google.auth.exceptions.RefreshError as error:
            cause = printable(error.args[0] if error.args else error).rstrip(".")
            message = f"Google did not accept the credentials: {cause}. {_LOGIN}"
            return Failure(message, points, refused=False)
        except Exception as error:
            # The SDK raises plain errors too, such as ValueError for an oversized trailer.
            return Failure(f"{type(error).__name__}: {printable(error)}", points, refused=False)
        return None

    def close(self) -> None:
        service, self._service = self._service, None
        if service:
            service.transport.close()  # type: ignore[no-untyped-call]

    def _refresh_token(self) -> None:
        # Left to gRPC, a failure would log a traceback on every call and look like an outage.
        if self._credentials and not self._credentials.valid:
            self._credentials.refresh(google.auth.transport.requests.Request())

    def _connect(self) -> MetricServiceClient:
        if self._service is None:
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
