"""Metrics for Prometheus: a page to scrape, a file for node_exporter, or a Pushgateway."""

from __future__ import annotations

import logging
import os
import zlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from recorders._threads.recorder_log import recorder_log
from recorders.backends.http import Endpoint, NoAnswerError, send_request
from recorders.backends.labels import label_key
from recorders.backends.many_runs import ManyRunsRecorder
from recorders.backends.prometheus.families import Families, identity, merged
from recorders.backends.retry import DeliveryError, Message, Retrier, raise_failures
from recorders.base import DoctorCheck, Recorder, Update
from recorders.errors import ConfigError, RecordersError
from recorders.job.model import Job
from recorders.journal.stores.locations import absolute_path, is_url
from recorders.registry import importing_sdk, register_recorder

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric

    from recorders.backends.prometheus.server import ScrapeServer

__all__ = ["PrometheusRecorder"]


_DEFAULT_PORT = 9464
_PUSH_SECONDS = 10.0
#: A Pushgateway checks all that it holds on every push, so its work grows with the square of the
#: ranks. In a larger job than this, all but the leader push only what the alerts need, less often.
_MAX_RANKS_PUSHING_ALL = 32
_LIVENESS_METRICS = {
    f"recorders_{name}"
    for name in ("heartbeat", "stalled", "step", "since_step_seconds", "updated_timestamp_seconds")
}
#: A third of the silence after which the shipped alerts take a process for dead.
_LARGE_JOB_INTERVAL_SECONDS = 60.0
_MAX_GATEWAY_RANKS = 256


@register_recorder("prometheus")
class PrometheusRecorder(ManyRunsRecorder):
    """Publishes the metrics for Prometheus, from a registry of its own.

    Args:
        host: The address to listen on. Use 0.0.0.0 to be scraped from other hosts.
        port: The port of local rank 0; each process adds its local rank. 0 takes any free port.
            The default is 9464, or no port at all with `textfile` or `pushgateway`.
        textfile: The directory that node_exporter's textfile collector reads, or a `.prom` file.
        pushgateway: The address of a Pushgateway, such as http://gateway:9091.
    """

    reads_entries = False

    def __init__(
        self,
        *,
        host: str = "127.0.0.1",
        port: int | None = None,
        textfile: str | None = None,
        pushgateway: str | None = None,
    ) -> None:
        if port is not None and not 0 <= port <= 65535:
            raise ConfigError(f"prometheus.port is {port}. Use 1 to 65535, or 0 for any free port.")
        if not host.strip():
            raise ConfigError("prometheus.host is empty. Use 127.0.0.1, or 0.0.0.0 for all hosts.")
        if textfile and is_url(textfile):
            raise ConfigError("prometheus.textfile is a URL. Use a directory on this host.")
        self._host = host.strip().strip("[]")
        self._first_port = _DEFAULT_PORT if port is None and not (textfile or pushgateway) else port
        self._textfile = absolute_path(textfile) if textfile else None
        self._gateway = (
            Endpoint.parse(pushgateway, "prometheus.pushgateway") if pushgateway else None
        )
        self._families = Families()
        #: In `watch DIR`, the latest metrics of each run.
        self._families_by_run: dict[Recorder, list[Metric]] = {}
        self._server: ScrapeServer | None = None
        self._retrier = Retrier()
        self._warned = False
        self._warned_of_size = False

    @property
    def port(self) -> int | None:
        """The port it is listening on, if it is."""
        return self._server.port if self._server else None

    def export(self, update: Update) -> None:
        job = update.job
        families = self._families.read(update)
        if self._gateway:
            self._warn_of_size(job)
        self._publish(
            families,
            update,
            path=self._textfile and _process_path(self._textfile, job),
            group=identity(job),
        )

    def for_run(self) -> Recorder:
        return _RunRecorder(self._families_by_run)

    def flush(self, update: Update) -> None:
        # One file and one group hold all runs, so a run that is dropped leaves nothing behind.
        checksum = f"{zlib.crc32(ascii(update.run_dir).encode()):08x}"
        path = self._textfile
        if path and not path.endswith(".prom"):
            path = os.path.join(path, f"recorders-watch-{checksum}.prom")
        families = merged(self._families_by_run.values())
        self._publish(families, update, path=path, group={"recorders_watch": checksum})

    def close(self) -> None:
        if self._server:
            self._server.stop()
            self._server = None

    def default_interval_seconds(self, job: Job) -> float:
        if self._gateway and _pushes_less(job):
            return _LARGE_JOB_INTERVAL_SECONDS
        return super().default_interval_seconds(job)

    def doctor_check(self) -> DoctorCheck:
        directories = {}
        if place := self._textfile:
            directories["textfile"] = os.path.dirname(place) if place.endswith(".prom") else place
        return DoctorCheck(directories=directories, failure_counters=("listen_errors",))

    def _publish(
        self, families: list[Metric], update: Update, *, path: str | None, group: dict[str, str]
    ) -> None:
        """Puts the metrics on the page, in the textfile at `path`, and in the gateway's `group`."""
        registry = _registry_of(families)
        if self._first_port is not None:
            self._serve(registry, self._first_port, update)
        try:
            if path:
                _write(registry, path)
        finally:
            if self._gateway:
                self._push(families, self._gateway, group, update)
        if self._server and update.deadline is not None:
            self._server.wait_for_scrape(update.deadline)

    def _warn_of_size(self, job: Job) -> None:
        if job.leader and job.world_size > _MAX_GATEWAY_RANKS and not self._warned_of_size:
            self._warned_of_size = True
            recorder_log.warning(
                "prometheus: a Pushgateway may not keep up with %d ranks. Remove this recorder "
                "from the job, and run `recorders watch RUN_DIR --recorder-type prometheus`.",
                job.world_size,
            )

    def _push(
        self, families: list[Metric], gateway: Endpoint, group: dict[str, str], update: Update
    ) -> None:
        if _pushes_less(update.job):
            families = [family for family in families if family.name in _LIVENESS_METRICS]
        message = Message(partial(_push, _registry_of(families), gateway, group), _PUSH_SECONDS)
        self._retrier.deliver([message], update)
        raise_failures([message])

    def _serve(self, registry: CollectorRegistry, first_port: int, update: Update) -> None:
        from recorders.backends.prometheus.server import ScrapeServer

        if self._server:
            self._server.registry = registry
            return
        port = first_port and first_port + update.job.local_rank
        try:
            self._server = ScrapeServer(self._host, port, registry)
        except (OSError, OverflowError, UnicodeError) as error:
            # Tried again at every export: the last attempt's process may be about to let go.
            update.count("listen_errors", 1)
            if not self._warned:
                self._warned = True
                recorder_log.warning(
                    "prometheus: cannot listen on %r, port %d (%s), so there is nothing to scrape "
                    "until it is free. Set another `host` or `port`, or port=0 for any free one.",
                    *(self._host, port, error),
                )
            return
        # Unless it is the port that was asked for, at once, the user has to be told.
        level = logging.WARNING if self._warned or not port else logging.INFO
        recorder_log.log(level, "prometheus: serving %s", self._server.url)


class _RunRecorder(Recorder):
    """Keeps one run's latest metrics among those of all runs, until it is closed."""

    reads_entries = False

    def __init__(self, families_by_run: dict[Recorder, list[Metric]]) -> None:
        self._families_by_run = families_by_run
        self._families = Families()

    def export(self, update: Update) -> None:
        self._families_by_run[self] = self._families.read(update)

    def close(self) -> None:
        self._families_by_run.pop(self, None)


class _Readings:
    """A collector whose answer is fixed, so that a scrape sees one summary whole."""

    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _registry_of(families: list[Metric]) -> CollectorRegistry:
    with importing_sdk("prometheus"):
        from prometheus_client import CollectorRegistry

    registry = CollectorRegistry()
    registry.register(_Readings(families))  # type: ignore[arg-type, unused-ignore]
    return registry


def _pushes_less(job: Job) -> bool:
    return not job.leader and job.world_size > _MAX_RANKS_PUSHING_ALL


def _process_path(place: str, job: Job) -> str:
    """Returns the textfile of one process."""
    process = f"{label_key(job.role)[:40]}-{job.rank}"
    if place.endswith(".prom"):
        return place if job.leader else f"{place.removesuffix('.prom')}-{process}.prom"
    # Cleaning could give two runs one name; the checksum keeps them apart.
    checksum = zlib.crc32(ascii((job.run, job.role)).encode())
    name = f"recorders-{label_key(job.run)[:100]}-{process}-{checksum:08x}.prom"
    return os.path.join(place, name)


def _write(registry: CollectorRegistry, path: str) -> None:
    from prometheus_client import write_to_textfile

    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_to_textfile(path, registry)
    except OSError as error:
        raise RecordersError(
            f"Cannot write {path}: {error.strerror}. Set `textfile` to a writable directory."
        ) from error


def _push(
    registry: CollectorRegistry, gateway: Endpoint, group: dict[str, str], timeout_seconds: float
) -> None:
    from prometheus_client.exposition import push_to_gateway

    def put(url: str, body: bytes, headers: dict[str, str]) -> None:
        failed = f"The Pushgateway at {gateway} did not take the metrics"
        fix = "Check `pushgateway`, and that it is running"
        try:
            answer = send_request(url, body, headers, timeout_seconds, method="PUT")
        except NoAnswerError as error:
            raise DeliveryError(
                f"{failed}: {error}. {fix}.", retryable=True, answered=False
            ) from None
        if not answer.is_success:
            raise DeliveryError(
                f"{failed}: status {answer.status}. {fix}.",
                retryable=answer.is_temporary_failure,
                retry_after_seconds=answer.retry_after_seconds,
            )

    def handler(*, url: str, data: bytes, headers: Any, **unused: Any) -> Callable[[], None]:
        return partial(put, url, data, {**dict(headers), **gateway.headers()})

    push_to_gateway(
        gateway.url("http"),
        job="recorders",
        registry=registry,
        grouping_key=group,
        handler=handler,
    )
