"""What the emulator stores and what it refuses: the documented rules of `CreateTimeSeries`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import grpc
from google.api.metric_pb2 import MetricDescriptor  # type: ignore[import-untyped]

from recorders.backends.cloud_monitoring import limits

_SECOND = 10**9
_MILLISECOND = 10**6
_MAX_AGE_SECONDS = 24 * 3600
_MAX_BUCKETS = 200
_MAX_DESCRIPTORS = 10_000
_USER_TYPE = re.compile(r"(custom|workload)\.googleapis\.com(/[A-Za-z0-9][\w.:]*)+", re.ASCII)
_GAUGE = MetricDescriptor.GAUGE
_CUMULATIVE = MetricDescriptor.CUMULATIVE
_RESOURCES = {
    **limits.CUSTOM_RESOURCES,
    limits.WORKLOAD: ("location", "workload_id", "replica_id"),
    limits.WORKLOAD_PROCESS: ("location", "workload_id", "replica_id", "process_id"),
}


class StoredPoint(NamedTuple):
    """One accepted point. Times are epoch nanoseconds; a distribution stays Google's message."""

    start_ns: int
    end_ns: int
    value: Any


@dataclass(frozen=True)
class StoredSeries:
    """One series and its points, oldest first."""

    project: str
    type: str
    labels: Mapping[str, str]
    resource_type: str
    resource: Mapping[str, str]
    #: `GAUGE` or `CUMULATIVE`; and `BOOL`, `INT64`, `DOUBLE` or `DISTRIBUTION`.
    kind: str
    value_type: str
    points: list[StoredPoint] = field(default_factory=list)

    @property
    def value(self) -> Any:
        """The newest point's value."""
        return self.points[-1].value


class Refusal(Exception):
    """Why one series of a request is not stored."""

    def __init__(self, cause: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT):
        super().__init__(cause)
        self.code = code


class _Descriptor(NamedTuple):
    kind: int
    value_type: str
    labels: frozenset[str]
    #: The one resource of a metric of Google's. None for a user's, whose labels may also grow.
    resource_type: str | None = None


def _workload(value_type: str, *labels: str) -> _Descriptor:
    keys = frozenset({"accelerator_type", "cluster_name", *labels})
    return _Descriptor(_GAUGE, value_type, keys, limits.WORKLOAD)


_GOOGLE_METRICS = {
    f"compute.googleapis.com/{name}": descriptor
    for name, descriptor in {
        "workload/goodput_time": _workload("DOUBLE", "goodput_source"),
        "workload/badput_time": _workload("DOUBLE", "badput_source"),
        "workload/total_elapsed_time": _workload("DOUBLE", "window_type"),
        "workload/disruptions": _workload("INT64", "window_type"),
        "workload/max_productive_steps": _workload("INT64"),
        "workload/step_time_deviation": _workload("DOUBLE"),
        "workload/interval_goodput": _workload("DOUBLE", "goodput_source", "rolling_window_size"),
        "workload/interval_badput": _workload("DOUBLE", "badput_source", "rolling_window_size"),
        **dict.fromkeys(
            ("workload/stepping_slice_efficiency", "workload/available_slice_efficiency"),
            _workload("DOUBLE", "window_type", "rolling_window_size"),
        ),
        "workload/performance": _Descriptor(_GAUGE, "DOUBLE", frozenset(), limits.WORKLOAD),
        "workload_process/heartbeat": _Descriptor(
            _GAUGE,
            "BOOL",
            frozenset({"instance_id", "local_rank", "gpu_index"}),
            limits.WORKLOAD_PROCESS,
        ),
    }.items()
}


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise Refusal(cause)


class Store:
    """The series and descriptors of all projects. Not thread-safe."""

    def __init__(self) -> None:
        self.series: dict[object, StoredSeries] = {}
        self._descriptors: dict[str, dict[str, _Descriptor]] = {}

    def add(self, project: str, message: Any, now_ns: int, seen: set[object]) -> None:
        """Stores one `TimeSeries`, or raises `Refusal`. `seen` is shared within a request."""
        labels = dict(message.metric.labels)
        resource = dict(message.resource.labels)
        _require(
            resource.pop("project_id", project) == project,
            "The resource's project_id differs from the project of the request.",
        )
        _require(len(message.points) == 1, "Only one point can be written per TimeSeries.")
        _check_resource(message.resource.type, resource)
        _check_labels(labels)
        descriptor = self._describe(project, message)
        point = _read_point(message.points[0], descriptor.kind, now_ns)
        new = StoredSeries(
            project,
            message.metric.type,
            labels,
            message.resource.type,
            resource,
            MetricDescriptor.MetricKind.Name(descriptor.kind),
            descriptor.value_type,
        )
        # A label with no value is the same as no label.
        given = frozenset(item for item in labels.items() if item[1])
        key = (project, new.type, given, new.resource_type, frozenset(resource.items()))
        _require(key not in seen, "Duplicate TimeSeries encountered.")
        seen.add(key)
        if key in self.series:
            _check_order(self.series[key].points[-1], point)
        if descriptor.resource_type is None:
            self._descriptors[project][new.type] = descriptor
        self.series.setdefault(key, new).points.append(point)

    def _describe(self, project: str, message: Any) -> _Descriptor:
        """The metric's descriptor, as it will be once the series is stored."""
        name = message.metric.type
        keys = frozenset(message.metric.labels)
        value_type = (message.points[0].value.WhichOneof("value") or "").upper()
        value_type = value_type.removesuffix("_VALUE")
        _require(value_type, "The point has no value.")
        declared = MetricDescriptor.ValueType.Name(message.value_type)
        _require(not message.value_type or declared == value_type, f"The value is no {declared}.")
        known = _GOOGLE_METRICS.get(name)
        if known:
            _require(message.resource.type == known.resource_type, "Wrong resource for the metric.")
            _require(
                keys <= known.labels, f"Unrecognized metric label {sorted(keys - known.labels)}."
            )
            window = message.metric.labels.get("rolling_window_size", "0")
            _require(window.isdecimal(), "The label rolling_window_size must be an INT64.")
        else:
            known = self._describe_custom(project, message, value_type)
        _require(
            message.metric_kind in (0, known.kind),
            f"The metric kind must be {MetricDescriptor.MetricKind.Name(known.kind)}.",
        )
        _require(
            value_type == known.value_type,
            f"Value type for metric {name} must be {known.value_type}, but is {value_type}.",
        )
        return known

    def _describe_custom(self, project: str, message: Any, value_type: str) -> _Descriptor:
        name = message.metric.type
        kind = message.metric_kind or _GAUGE
        if re.match(r"(?!custom\.|workload\.)\w+\.googleapis\.com/", name):
            raise Refusal("The metric may not be written.", grpc.StatusCode.PERMISSION_DENIED)
        _require(len(name) <= 200 and _USER_TYPE.fullmatch(name), "The metric type is invalid.")
        _require(
            message.resource.type in limits.CUSTOM_RESOURCES,
            "Custom metrics cannot be written to this resource type.",
        )
        _require(value_type != "STRING", "A custom metric cannot be a STRING.")
        _require(kind in (_GAUGE, _CUMULATIVE), "A custom metric cannot be a DELTA.")
        _require(kind == _GAUGE or value_type != "BOOL", "A BOOL metric must be a GAUGE.")
        descriptors = self._descriptors.setdefault(project, {})
        if name not in descriptors and len(descriptors) >= _MAX_DESCRIPTORS:
            raise Refusal(
                "The metric descriptor quota is used up.", grpc.StatusCode.RESOURCE_EXHAUSTED
            )
        known = descriptors.get(name, _Descriptor(kind, value_type, frozenset()))
        labels = known.labels.union(message.metric.labels)
        _require(
            len(labels) <= limits.MAX_LABELS,
            f"The new labels would cause {name} to have over {limits.MAX_LABELS} labels.",
        )
        return known._replace(labels=labels)


def _check_resource(kind: str, labels: Mapping[str, str]) -> None:
    _require(kind in _RESOURCES, "Unrecognized resource name.")
    missing = ", ".join(key for key in _RESOURCES[kind] if key not in labels)
    _require(not missing, f"The set of resource labels is incomplete. Missing labels: ({missing}).")
    _require(len(labels) == len(_RESOURCES[kind]), "Unrecognized resource label.")
    _check_labels(labels)
    if (location := labels.get("location", labels.get("zone"))) is not None:
        anywhere = location == "global" and kind.startswith("generic_")
        _require(
            anywhere or limits.LOCATION.fullmatch(location), "Unrecognized region or location."
        )


def _check_labels(labels: Mapping[str, str]) -> None:
    for key, text in labels.items():
        _require(limits.LABEL_KEY.fullmatch(key), f"The label key {key[:100]!r} is invalid.")
        _require(len(text.encode()) <= limits.MAX_LABEL_BYTES, f"The value of {key} is too long.")


def _read_point(point: Any, kind: int, now_ns: int) -> StoredPoint:
    interval = point.interval
    end_ns = interval.end_time.ToNanoseconds()
    start_ns = interval.start_time.ToNanoseconds() if interval.HasField("start_time") else end_ns
    _require(
        end_ns <= now_ns + limits.MAX_AHEAD_SECONDS * _SECOND,
        "Data points cannot be written more than 5m in the future.",
    )
    _require(
        end_ns >= now_ns - _MAX_AGE_SECONDS * _SECOND,
        "Data points cannot be written more than 24h in the past.",
    )
    if kind == _GAUGE:
        _require(start_ns == end_ns, "The start time must be equal to the end time for a GAUGE.")
    else:
        _require(start_ns <= end_ns - _MILLISECOND, "The start time must be before the end time.")
    value = getattr(point.value, point.value.WhichOneof("value"))
    if point.value.HasField("distribution_value"):
        _check_distribution(value)
    else:
        # The service's answer is not documented, so a writer had better not depend on it.
        _require(math.isfinite(value), "The value is not finite.")
    return StoredPoint(start_ns, end_ns, value)


def _check_distribution(value: Any) -> None:
    layout = value.bucket_options.WhichOneof("options")
    _require(layout, "A distribution needs bucket options.")
    options = getattr(value.bucket_options, layout)
    if layout == "explicit_buckets":
        _require(all(a < b for a, b in pairwise(options.bounds)), "Bucket bounds must rise.")
        buckets = len(options.bounds) + 1
    else:
        buckets = options.num_finite_buckets + 2
    _require(buckets <= _MAX_BUCKETS, f"A distribution has at most {_MAX_BUCKETS} buckets.")
    _require(len(value.bucket_counts) <= buckets, "There are more bucket counts than buckets.")
    _require(sum(value.bucket_counts) == value.count, "The bucket counts must add up to count.")
    _require(math.isfinite(value.mean), "The mean of a distribution must be finite.")
    _require(value.sum_of_squared_deviation >= 0, "The squared deviation must not be negative.")
    _require(
        value.count
        or not (value.mean or value.sum_of_squared_deviation or value.HasField("range")),
        "An empty distribution has no mean, deviation or range.",
    )


def _check_order(last: StoredPoint, point: StoredPoint) -> None:
    order = "Points must be written in order. One or more of the points specified had an older"
    _require(point.end_ns > last.end_ns, f"{order} end time than the most recent point.")
    _require(point.start_ns >= last.start_ns, f"{order} start time than the most recent point.")
    _require(
        point.start_ns in (last.start_ns, point.end_ns)
        or point.start_ns >= last.end_ns + _MILLISECOND,
        "A new start time must be at least 1 ms after the previous end time.",
    )
    if point.end_ns - last.end_ns < 5 * _SECOND:
        raise Refusal(
            "One or more points were written more frequently than the maximum sampling period "
            "configured for the metric.",
            grpc.StatusCode.FAILED_PRECONDITION,
        )
