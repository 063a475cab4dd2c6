"""A stand-in for Google Cloud Monitoring that the real client can talk to. Needs the `gcp` extra.

It follows Google's documentation and public error reports. It has not been compared with the
live service.
"""

from __future__ import annotations

import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import grpc
from google.cloud import monitoring_v3
from google.protobuf.empty_pb2 import Empty
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from grpc_status import rpc_status

from recorders.backends.cloud_monitoring.limits import MAX_SERIES_PER_REQUEST
from recorders.testing._cloud_monitoring_rules import Refusal, Store, StoredPoint, StoredSeries

__all__ = ["CloudMonitoringEmulator", "StoredPoint", "StoredSeries"]

_Code = grpc.StatusCode
_TERM = r'\s*(metric|resource)\.(type|labels?\.\w+)\s*=\s*"([^"]*)"\s*(?:AND\b)?'


@dataclass
class _Fault:
    #: None hangs.
    code: grpc.StatusCode | None
    message: str
    times: int | None
    only: str


class CloudMonitoringEmulator:
    """A gRPC server on loopback with `CreateTimeSeries` and a plain `ListTimeSeries`.

    It listens from construction until `close`, or the end of its `with` block. Give its `address`
    to the `gcp` recorder as the option `emulator`. All methods may be called from any thread.
    """

    def __init__(self, port: int = 0, *, clock: Callable[[], float] | None = None) -> None:
        """Port 0 takes a free one. `clock` gives the epoch seconds that points are judged by."""
        self._clock = clock or time.time
        self._changed = threading.Condition()
        self._store = Store()
        self._refusals: list[str] = []
        self._requests = 0
        self._faults: list[_Fault] = []
        self._per_second: int | None = None
        self._admitted: deque[float] = deque()
        methods: Any = {
            "CreateTimeSeries": grpc.unary_unary_rpc_method_handler(
                self._create,
                monitoring_v3.CreateTimeSeriesRequest.pb().FromString,
                Empty.SerializeToString,
            ),
            "ListTimeSeries": grpc.unary_unary_rpc_method_handler(
                self._list,
                monitoring_v3.ListTimeSeriesRequest.pb().FromString,
                monitoring_v3.ListTimeSeriesResponse.pb().SerializeToString,
            ),
        }
        service = grpc.method_handlers_generic_handler(
            "google.monitoring.v3.MetricService", methods
        )
        self._workers = ThreadPoolExecutor(64, "cloud-monitoring-emulator")
        self._server = grpc.server(self._workers, [service], options=[("grpc.so_reuseport", 0)])
        #: HOST:PORT.
        self.address = f"127.0.0.1:{self._server.add_insecure_port(f'127.0.0.1:{port}')}"
        self._server.start()

    def __enter__(self) -> CloudMonitoringEmulator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops listening. What was stored can still be read."""
        self.recover()
        # Without a grace period, gRPC prints a line in every client that is still connected.
        self._server.stop(grace=1).wait()
        self._workers.shutdown()

    @property
    def requests(self) -> int:
        """How many writes have arrived, whatever became of them."""
        return self._requests

    @property
    def refusals(self) -> list[str]:
        """A sentence for each series or request that broke a rule. Faults are not among them."""
        with self._changed:
            return list(self._refusals)

    def series(self, name: str = "", /, **labels: str) -> list[StoredSeries]:
        """The stored series whose type ends in `name`, with these metric or resource labels."""
        with self._changed:
            return [
                replace(series, points=list(series.points))
                for series in self._store.series.values()
                if (not name or f"/{series.type}".endswith(f"/{name}"))
                and labels.items() <= {**series.resource, **series.labels}.items()
            ]

    def latest(self, name: str, /, **labels: str) -> Any:
        """The newest value of the one series that matches, or None if none does."""
        found = self.series(name, **labels)
        if len(found) > 1:
            raise LookupError(f"{len(found)} series match {name!r}. Add labels or a prefix.")
        return found[0].value if found else None

    def fail(
        self,
        code: str = "UNAVAILABLE",
        message: str = "The emulator was told to fail.",
        *,
        times: int | None = None,
        only: str = "",
    ) -> None:
        """Answers writes with the gRPC status named `code`, `times` times or until `recover`.

        With `only`, just those writes that hold a metric type starting with it.
        """
        with self._changed:
            self._faults.append(_Fault(grpc.StatusCode[code], message, times, only))

    def hang(self, *, only: str = "") -> None:
        """Holds writes unanswered until `recover`. Those whose caller gave up are not stored."""
        with self._changed:
            self._faults.append(_Fault(None, "", None, only))

    def throttle(self, requests_per_second: int) -> None:
        """Answers writes beyond this rate with RESOURCE_EXHAUSTED, until `recover`."""
        self._per_second = requests_per_second

    def recover(self) -> None:
        """Ends all failing, hanging and throttling."""
        with self._changed:
            self._faults.clear()
            self._per_second = None
            self._changed.notify_all()

    def _create(self, request: Any, context: grpc.ServicerContext) -> Empty:
        with self._changed:
            self._requests += 1
            self._suffer(request, context)
            project = _project(request.name)
            if not project:
                self._refuse(context, "Name must be projects/{project_id_or_number}.")
            if not 0 < len(request.time_series) <= MAX_SERIES_PER_REQUEST:
                self._refuse(context, f"A request takes 1 to {MAX_SERIES_PER_REQUEST} TimeSeries.")
            now_ns = int(self._clock() * 1e9)
            seen: set[object] = set()
            refused = {}
            for index, message in enumerate(request.time_series):
                try:
                    self._store.add(project, message, now_ns, seen)
                except Refusal as refusal:
                    refused[index] = refusal
                    self._refusals.append(f"{message.metric.type}: {refusal}")
        if refused:
            context.abort_with_status(rpc_status.to_status(_partial_failure(request, refused)))
        return Empty()

    def _refuse(self, context: grpc.ServicerContext, message: str) -> NoReturn:
        self._refusals.append(message)
        context.abort(_Code.INVALID_ARGUMENT, message)

    def _suffer(self, request: Any, context: grpc.ServicerContext) -> None:
        for fault in list(self._faults):
            touched = any(s.metric.type.startswith(fault.only) for s in request.time_series)
            if not touched or fault.times == 0:
                continue
            if fault.code:
                fault.times = fault.times and fault.times - 1
                context.abort(fault.code, fault.message)
            while fault in self._faults and context.is_active():
                self._changed.wait(0.1)
            if not context.is_active():
                context.abort(_Code.CANCELLED, "The caller gave up.")
        if self._per_second is not None:
            now = time.monotonic()
            while self._admitted and self._admitted[0] <= now - 1:
                self._admitted.popleft()
            if len(self._admitted) >= self._per_second:
                message = "Quota exceeded for quota metric 'Time series ingestion requests'."
                context.abort(_Code.RESOURCE_EXHAUSTED, message)
            self._admitted.append(now)

    def _list(self, request: Any, context: grpc.ServicerContext) -> Any:
        if request.HasField("aggregation") or not re.fullmatch(f"({_TERM})+", request.filter):
            message = (
                'The emulator takes no aggregation, and only filters like a = "x" AND b = "y".'
            )
            context.abort(_Code.UNIMPLEMENTED, message)
        terms = re.findall(_TERM, request.filter)
        after = request.interval.start_time.ToNanoseconds()
        until = request.interval.end_time.ToNanoseconds()
        response = monitoring_v3.ListTimeSeriesResponse.pb()()
        for series in self.series():
            points = [point for point in series.points if after < point.end_ns <= until]
            wanted = all(_field(series, part, path) == text for part, path, text in terms)
            if points and wanted and series.project == _project(request.name):
                _fill(response.time_series.add(), series, points)
        return response


def _project(name: str) -> str:
    found = re.fullmatch(r"projects/([a-z0-9][a-z0-9.:-]*)", name)
    return found[1] if found else ""


def _field(series: StoredSeries, part: str, path: str) -> str | None:
    if path == "type":
        return series.type if part == "metric" else series.resource_type
    return (series.labels if part == "metric" else series.resource).get(path.partition(".")[2])


def _fill(message: Any, series: StoredSeries, points: list[StoredPoint]) -> None:
    message.metric.type = series.type
    message.resource.type = series.resource_type
    message.metric.labels.update(series.labels)
    message.resource.labels.update({**series.resource, "project_id": series.project})
    message.metric_kind = series.kind
    message.value_type = series.value_type
    for point in reversed(points):
        added = message.points.add(value={f"{series.value_type.lower()}_value": point.value})
        added.interval.start_time.FromNanoseconds(point.start_ns)
        added.interval.end_time.FromNanoseconds(point.end_ns)


def _partial_failure(request: Any, refused: dict[int, Refusal]) -> Status:
    """The error that the service gives when it has stored the rest of a request."""
    indices: dict[str, list[int]] = {}
    for index, refusal in refused.items():
        indices.setdefault(str(refusal), []).append(index)
    causes = (
        f"timeSeries[{_ranges(found)}] (example metric.type="
        f'"{request.time_series[found[0]].metric.type[:200]}"): {cause}'
        for cause, found in indices.items()
    )
    codes = Counter(refusal.code for refusal in refused.values())
    summary = monitoring_v3.CreateTimeSeriesSummary.pb()(
        total_point_count=len(request.time_series),
        success_point_count=len(request.time_series) - len(refused),
        errors=[{"status": {"code": code.value[0]}, "point_count": n} for code, n in codes.items()],
    )
    outer = next(iter(codes))
    if len(codes) > 1 or outer == _Code.FAILED_PRECONDITION:
        outer = _Code.INVALID_ARGUMENT
    text = f"One or more TimeSeries could not be written: {'; '.join(causes)}"
    status = Status(code=outer.value[0], message=text)
    status.details.add().Pack(summary)
    return status


def _ranges(indices: list[int]) -> str:
    """Rising numbers as `3,8-12`."""
    present = set(indices)
    firsts = [index for index in indices if index - 1 not in present]
    lasts = [index for index in indices if index + 1 not in present]
    return ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
